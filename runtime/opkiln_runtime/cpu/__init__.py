"""The CPU launcher."""

from .launch import kept_plan, launch
from .settings import cpu_info, get_num_threads, release_memory, set_num_threads

__all__ = ["cpu_info", "get_num_threads", "kept_plan", "launch", "release_memory", "set_num_threads"]
