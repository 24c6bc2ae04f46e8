"""The CUDA launcher. Importing it imports neither CuPy nor NVRTC."""

from .devices import allocator, choose_device, describe, upload
from .launch import launch
from .scatter import scatter_add

__all__ = ["allocator", "choose_device", "describe", "launch", "scatter_add", "upload"]
