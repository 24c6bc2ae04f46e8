"""Pickles of optimisers from opkiln 0.2 name this module."""

from ..migrations.optimizers import Slot

__all__ = ["Slot"]
