"""The CPU backend."""

from .launch import prepare
from .settings import cpu_info, get_num_threads, release_memory, set_num_threads

__all__ = ["cpu_info", "get_num_threads", "prepare", "release_memory", "set_num_threads"]
