"""From a call's shapes and strides to the loops that a backend runs."""
