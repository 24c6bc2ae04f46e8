"""What users can ask of the CPU launcher, and tell it."""

import operator

from . import native
from .processor import instruction_set


def set_num_threads(count: int) -> None:
    """Sets how many threads CPU kernels may use on NumPy arrays. Results do not depend on it."""
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"set_num_threads: count must be an integer, got {count!r}")
    if count < 1:
        raise ValueError(f"set_num_threads: count must be at least 1, got {count}")
    native.threads = operator.index(count)
    if native.loaded:
        native.loaded.set_threads(min(native.threads, 1 << 20))


def get_num_threads() -> int:
    """How many threads CPU kernels may use on NumPy arrays."""
    return native.thread_count()


def release_memory() -> int:
    """Frees the spare buffers that are kept for large CPU results. Returns how many bytes they were."""
    return int(native.loaded.release_memory()) if native.loaded else 0


def cpu_info() -> str:
    """Which CPU kernels run here, such as ``"cpu, avx2, 2 threads"``."""
    count = get_num_threads()
    return f"cpu, {instruction_set().name}, {count} thread{'s' * (count > 1)}"
