"""Gradients on NumPy and CuPy arrays: the tape, the Tensor, and the transforms of functions."""
