"""From a call's arguments to a backend. This and the folders below it are the runtime's core."""
