"""Sums and conversions for the tape and the optimisers. They round as ops do, which NumPy's would not."""

from pathlib import Path

from ..jobs.job import ADD, COPY, SQUARE
from ..spec import dtypes
from ..spec.description import InputSpec, OpSpec, OutputKind, OutputSpec
from ..spec.dtypes import DType
from ..spec.hints import Array, Shape
from ..spec.kernel import Kernel, Source
from .array_launcher import ArrayLauncher


def _kernel(source: Source, *names: str, is_batched: bool = False) -> Kernel:
    inputs = [InputSpec(name) for name in names]
    op = OpSpec(source.stem, str(Path(source.folder, "_ops", source.stem)), inputs, [])
    return Kernel(op, source.entry, inputs, [OutputSpec(OutputKind.COPY)], is_batched=is_batched)


SQUARED_NORM = _kernel(SQUARE, "x", is_batched=True)
KERNELS = (_kernel(COPY, "x"), _kernel(ADD, "x", "y"), SQUARED_NORM)
_COPY, _ADD = map(ArrayLauncher, KERNELS[:2])


def convert(array: Array, dtype: DType, out: Array | None = None) -> Array:
    """A copy in a float dtype, rounded once."""
    return _COPY.run((array,), (), out, dtype=dtype)


def sum_to(array: Array, shape: Shape) -> Array:
    """Undoes broadcasting from `shape`."""
    return _COPY.run((array,), (), None, shape=shape)


def add(a: Array, b: Array, overwrite: bool = False) -> Array:
    """The sum of two gradients, left in the arithmetic's precision for whatever is added next."""
    dtype = dtypes.arithmetic(a.dtype, b.dtype)
    return _ADD.run((a, b), (), b if overwrite and b.dtype == dtype else None, dtype=dtype)
