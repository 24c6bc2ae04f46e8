"""Where a test's arrays live."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import numpy as np

import opkiln as ok

FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")


def float_type(dtype):
    """Call it inside the test: the CUDA tests are also collected where there is no ml_dtypes."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        return np.dtype(import_module("ml_dtypes").bfloat16)
    return np.dtype(dtype)


# Those that this machine has.
FLOATS = [float_type(name) for name in FLOAT_NAMES if name != "bfloat16" or find_spec("ml_dtypes")]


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
