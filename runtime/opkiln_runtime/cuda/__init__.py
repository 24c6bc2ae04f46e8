"""The CUDA launcher. Importing it imports neither CuPy nor NVRTC."""

from .alignment import aligned, assign
from .devices import allocator, choose_device, describe, upload
from .launch import launch
from .scatter import scatter_add

__all__ = ["aligned", "allocator", "assign", "choose_device", "describe", "launch", "scatter_add", "upload"]
