"""Makes a PyTorch model call the built-in ops. No other part of the runtime knows an op by name.

A *form* is a computation that an op can replace, such as an RMS norm. Most files here recognise one, by
running a module's `forward` or a function of its family on small tensors (probing.py). swapping.py then gives
the module a subclass that calls the op.
"""

from .report import patch_report
from .swapping import patch, unpatch, unpickle_patched

__all__ = ["patch", "patch_report", "unpatch", "unpickle_patched"]
