"""The CUDA backend. Importing it imports neither CuPy nor NVRTC."""

from .devices import choose_device, describe
from .plans import prepare

__all__ = ["choose_device", "describe", "prepare"]
