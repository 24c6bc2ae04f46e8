"""Pickles of optimisers from opkiln 0.1 name this module."""

from .optim.slots import Slot

__all__ = ["Slot"]
