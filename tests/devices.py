"""Where a test's arrays live."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

import opkiln as ok

try:
    from ml_dtypes import bfloat16
except ImportError:  # tests/cuda/ also runs where there is only CuPy
    FLOATS = [np.dtype(kind) for kind in (np.float16, np.float32, np.float64)]
else:
    FLOATS = [np.dtype(kind) for kind in (np.float16, bfloat16, np.float32, np.float64)]


class Device(NamedTuple):
    name: str
    xp: ModuleType

    def put(self, values, dtype=None):
        """A copy on this device."""
        return self.xp.asarray(np.array(values, dtype))

    def tensor(self, values, dtype=None):
        return ok.Tensor(self.put(values, dtype), requires_grad=True)


def host(value):
    """An array or a Tensor as a NumPy array."""
    data = value.data if isinstance(value, ok.Tensor) else value
    return data.get() if hasattr(data, "get") else np.asarray(data)
