"""Makes a PyTorch model call the built-in ops. No other part of the runtime knows an op by name.

A *form* is a computation that an op can replace, such as an RMS norm. activations.py, norms.py, gated.py,
rotary.py and loss.py each recognise one, mostly by running a module's `forward` on small tensors
(probing.py). swapping.py then gives the module a subclass that calls the op.
"""

from .report import patch_report
from .swapping import _unpickle, patch, unpatch

__all__ = ["_unpickle", "patch", "patch_report", "unpatch"]
