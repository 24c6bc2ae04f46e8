"""Sums and conversions for the tape and the optimisers. They round as ops do, which NumPy's would not."""

from pathlib import Path

from ..jobs.job import ADD, COPY, SQUARE
from ..spec import dtypes
from ..spec.description import InputSpec, OpSpec, OutputKind, OutputSpec
from ..spec.dtypes import DType
from ..spec.hints import Array, Shape
from ..spec.kernel import Kernel, Source
from .array_launcher import ArrayLauncher


def _launcher(source: Source, *names: str, is_batched: bool = False) -> ArrayLauncher:
    inputs = [InputSpec(name) for name in names]
    op = OpSpec(source.stem, str(Path(source.folder, "_ops", source.stem)), inputs, [])
    return ArrayLauncher(
        Kernel(op, source.entry, inputs, [OutputSpec(OutputKind.COPY)], is_batched=is_batched)
    )


_COPY, _ADD = _launcher(COPY, "x"), _launcher(ADD, "x", "y")
SQUARED_NORM = _launcher(SQUARE, "x", is_batched=True).kernel
KERNELS = (_COPY.kernel, _ADD.kernel, SQUARED_NORM)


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
