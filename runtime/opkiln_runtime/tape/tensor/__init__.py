"""The Tensor, and what NumPy's functions do with one."""
