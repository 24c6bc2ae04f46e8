"""Ops over `linear(h, w)`: BLAS makes a chunk of rows of the product, and the op's kernels run on it."""

from .launchers import LinearLaunchers

__all__ = ["LinearLaunchers"]  # for generated code
