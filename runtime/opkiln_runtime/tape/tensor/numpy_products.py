"""`einsum`, `tensordot` and NumPy's other products, written on Tensors."""

import math
from collections.abc import Sequence

import numpy as np

from ...core.spec import dtypes
from ...core.spec.hints import Operand
from ..array_ops.joining import to_tensors
from ..array_ops.products import matmul
from ..array_ops.structure import check_axis
from .numpy_maths import Tensor, cast

Labels = Sequence[str | int]  # letters; the axes of an ellipsis count back from -1


def dot(a: Operand, b: Operand) -> Tensor:
    if np.ndim(a) and 0 < np.ndim(b) <= 2:
        return matmul(a, b)
    return tensordot(a, b, (-1, -2) if np.ndim(a) and np.ndim(b) else 0)


def tensordot(a: Operand, b: Operand, axes: int | Sequence[int | Sequence[int]] = 2) -> Tensor:
    a, b = to_tensors(a, b)
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    left, right = (
        [check_axis("tensordot", axis, x.ndim) for axis in np.ravel(chosen)]
        for x, chosen in zip((a, b), pair, strict=True)
    )
    if [a.shape[i] for i in left] != [b.shape[i] for i in right]:
        raise ValueError(f"tensordot: axes {left} of {a.shape} must match axes {right} of {b.shape}")
    rows, columns = ([i for i in range(x.ndim) if i not in summed] for x, summed in ((a, left), (b, right)))
    shape = [a.shape[i] for i in rows] + [b.shape[i] for i in columns]
    return (_grouped(a, rows, left) @ _grouped(b, right, columns)).reshape(shape)


def kron(a: Operand, b: Operand) -> Tensor:
    a, b = to_tensors(a, b)
    rank = max(a.ndim, b.ndim)
    a, b = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, b))
    return _grouped(tensordot(a, b, 0), *([axis, rank + axis] for axis in range(rank)))


def cross(a: Operand, b: Operand) -> Tensor:
    a, b = to_tensors(a, b)
    if not a.shape[-1:] == b.shape[-1:] == (3,):
        raise ValueError(f"cross: the last axes must have length 3, got shapes {a.shape} and {b.shape}")
    return a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]


def convolve(a: Operand, v: Operand, mode: str = "full") -> Tensor:
    long, short = sorted(map(np.atleast_1d, to_tensors(a, v)), key=len, reverse=True)
    extra = len(short) - 1
    widths = {"full": (extra, extra), "same": (extra - extra // 2, extra // 2), "valid": (0, 0)}
    if mode not in widths or not long.ndim == short.ndim == 1 or not short.size:
        got = f"shapes {np.shape(a)} and {np.shape(v)}, and mode {mode!r}"
        raise ValueError(f"convolve: a and v must be non-empty vectors and mode in {[*widths]}, got {got}")
    windows, inside = (
        np.lib.stride_tricks.sliding_window_view(np.pad(x, widths[mode]), len(short))
        for x in (long, np.ones_like(long, bool))
    )
    if mode == "valid":
        return windows @ short[::-1]
    return einsum("ij,ij->i", windows, np.where(inside, short[::-1], 0))  # 0 * NaN must not come of padding


def einsum(subscripts: str, *operands: Operand, optimize: object = False) -> Tensor:
    """Contracts the operands two at a time, from the left."""
    if not isinstance(subscripts, str):
        raise TypeError("np.einsum takes a Tensor only with its subscripts in a string")
    tensors = to_tensors(*operands)
    np.einsum(subscripts, *(np.empty([1] * x.ndim) for x in tensors))  # NumPy checks the subscripts
    inputs, output = _parse(subscripts, [x.ndim for x in tensors])
    order = [*dict.fromkeys([*output, *(label for labels in inputs for label in labels)])]
    dtype = dtypes.promote(x.dtype for x in tensors)  # two masks must not be contracted as booleans
    aligned = [_aligned(cast(x, dtype), labels, order) for x, labels in zip(tensors, inputs, strict=True)]
    for label, sizes in zip(order, zip(*(x.shape for x in aligned), strict=True), strict=True):
        if len({*sizes} - {1}) > 1:
            raise ValueError(f"einsum: subscript {label!r} must have one size, got {sorted({*sizes} - {1})}")
    result, summed = aligned[0], range(len(output), len(order))
    for index, x in enumerate(aligned[1:], 2):
        result = _contract(result, x, [i for i in summed if all(y.shape[i] == 1 for y in aligned[index:])])
    return _summed(result, summed).reshape(result.shape[: len(output)])


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    def labels(term: str, rank: int) -> Labels:
        before, _, after = term.partition("...")
        return [*before, *range(len(before + after) - rank, 0), *after]

    terms, arrow, output = subscripts.replace(" ", "").partition("->")
    inputs = [labels(term, rank) for term, rank in zip(terms.split(","), ranks, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    broadcast = {label for term in inputs for label in term if isinstance(label, int)}
    return inputs, labels(output, len(output.replace("...", "")) + len(broadcast))


def _aligned(x: Tensor, labels: Labels, order: Labels) -> Tensor:
    """`x` with an axis for each label in `order`. A repeated label takes the diagonal."""
    labels = list(labels)
    for label in order:
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            if x.shape[first] != x.shape[second]:
                raise ValueError(f"einsum: subscript {label!r} must have one size, got shape {x.shape}")
            x = np.diagonal(x, 0, first, second)
            labels = [*(other for i, other in enumerate(labels) if i not in (first, second)), label]
    return _grouped(x, *([labels.index(label)] if label in labels else [] for label in order))


def _contract(a: Tensor, b: Tensor, summed: Sequence[int]) -> Tensor:
    """`(a * b).sum(summed, keepdims=True)`, without the whole of `a * b`."""
    a = _summed(a, [i for i in summed if b.shape[i] == 1])
    b = _summed(b, [i for i in summed if a.shape[i] == 1])
    inner = [i for i in summed if a.shape[i] != 1]
    # A batch of dot products is slow as matrix products. Halves need those, to be rounded only once.
    if not inner or (a.shape == b.shape and a.dtype.itemsize > 2):
        return _summed(a * b, inner)
    kept = [i for i in range(a.ndim) if i not in inner]
    batch = [i for i in kept if a.shape[i] == b.shape[i]]
    rows, columns = ([i for i in kept if i not in batch and x.shape[i] == 1] for x in (b, a))
    product = _grouped(a, batch + columns, rows, inner) @ _grouped(b, batch + rows, inner, columns)
    shape = [a.shape[i] for i in batch + rows] + [b.shape[i] for i in columns] + [1] * len(inner)
    return product.reshape(shape).transpose(np.argsort(batch + rows + columns + inner))


def _summed(x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = tuple(i for i in axes if x.shape[i] != 1)
    return x.sum(axes, True) if axes else x


def _grouped(x: Tensor, *groups: Sequence[int]) -> Tensor:
    """`x` with each group of axes merged into one."""
    shape = [math.prod(x.shape[i] for i in group) for group in groups]
    return x.transpose([i for group in groups for i in group]).reshape(shape)
