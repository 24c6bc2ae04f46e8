"""The opkiln generator and the `opkiln` command. Its modules are private: use the command."""
