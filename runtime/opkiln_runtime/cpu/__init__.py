"""The CPU launcher."""

from .launch import launch
from .settings import cpu_info, get_num_threads, release_memory, set_num_threads

__all__ = ["cpu_info", "get_num_threads", "launch", "release_memory", "set_num_threads"]
