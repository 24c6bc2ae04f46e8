"""From a schema's text to a frozen model that remembers where everything was written."""
