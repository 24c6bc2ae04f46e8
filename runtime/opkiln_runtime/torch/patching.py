"""Pickles of patched models from opkiln 0.1 and 0.2 name this module."""

from importlib import import_module

_unpickle = import_module("opkiln_runtime.patching")._unpickle
