"""Derivatives as functions of plain arrays, as in JAX.

Forward mode has no rules of its own. A backward is linear in its `grad`, so differentiating it in `grad`
transposes it, and the transpose of a vector-Jacobian product is a Jacobian-vector product.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ...core.dispatch.arrays import device_context
from ...core.spec.description import kind_of
from ...core.spec.hints import Operand, Tree
from ..array_ops import joining, structure
from ..autograd import trees
from ..autograd.tape import GradientTape
from ..autograd.traced import data_of
from ..tensor.base import TensorBase
from .trace import Argnums, Function, Trace, check, filled, gradients

Tensors = Sequence[TensorBase]
LinearMap = Callable[[Mapping[int, Operand]], Tensors]  # its inputs by index; an absent one is zero

_FORWARD_COST = 8  # a pass in forward mode costs about as much as this many backwards


def grad(cls: type[TensorBase], f: Function, argnums: Argnums, has_aux: bool) -> Function:
    both = value_and_grad(cls, f, argnums, has_aux)

    @functools.wraps(f)
    def differentiated(*args: Any, **options: Any) -> Tree:
        value, grads = both(*args, **options)
        return (grads, value[1]) if has_aux else grads

    return differentiated


def value_and_grad(cls: type[TensorBase], f: Function, argnums: Argnums, has_aux: bool) -> Function:
    check("grad", f, argnums)

    @functools.wraps(f)
    def differentiated(*args: Any, **options: Any) -> Tree:
        with Trace("grad", cls, argnums, args, options) as trace:
            trace.run(f, has_aux)
            value = trace.value
            if not isinstance(value, TensorBase):
                raise TypeError(f"grad: f must return one number, got {kind_of(value)}")
            if value.shape:
                raise ValueError(
                    f"grad: f must return one number, got shape {value.shape}; take its sum() or mean()"
                )
            grads = trees.refill(trace.inputs, trace.pull_back({0: None}))
        return trace.answer(((value, trace.aux) if has_aux else value, grads))

    return differentiated


def vjp(cls: type[TensorBase], f: Function, primals: Sequence[Tree], has_aux: bool) -> tuple[Any, ...]:
    check("vjp", f, ())
    trace = Trace("vjp", cls, range(len(primals)), primals, {})
    trace.tape.persistent = True
    trace.run(f, has_aux)

    def pull_back(cotangent: Tree) -> Tree:
        grads = _matched("vjp", "the cotangent", cotangent, "the result", trace.value)
        return trace.answer(trees.refill(trace.inputs, trace.pull_back(grads)), *grads.values())

    value, aux = trace.answer((trees.map_leaves(structure.identity, trace.value), trace.aux))
    return (value, pull_back, aux) if has_aux else (value, pull_back)


def jvp(
    cls: type[TensorBase], f: Function, primals: Sequence[Tree], tangents: Sequence[Tree], has_aux: bool
) -> tuple[Any, ...]:
    check("jvp", f, ())
    for name, value in (("primals", primals), ("tangents", tangents)):
        if not isinstance(value, tuple | list):
            raise TypeError(f"jvp: {name} must be a tuple or a list, got {kind_of(value)}")
    with Trace("jvp", cls, range(len(primals)), primals, {}) as trace:
        given = _matched("jvp", "tangents", tangents, "primals", trace.inputs)
        trace.run(f, has_aux)
        pushed = trees.refill(trace.value, _forward_mode(trace)(given))
    return trace.answer(
        (trace.value, pushed, trace.aux) if has_aux else (trace.value, pushed), *given.values()
    )


def jacobian(op: str, cls: type[TensorBase], f: Function, argnums: Argnums, has_aux: bool) -> Function:
    check(op, f, argnums)

    @functools.wraps(f)
    def differentiated(*args: Any, **options: Any) -> Tree:
        with Trace(op, cls, argnums, args, options) as trace:
            trace.tape.persistent = True
            trace.run(f, has_aux)
            rows = [trees.refill(trace.inputs, row) for row in _jacobian_blocks(trace)]
        blocks = trees.refill(trace.value, rows)
        return trace.answer((blocks, trace.aux) if has_aux else blocks)

    return differentiated


def _forward_mode(trace: Trace) -> LinearMap:
    """The map from the sources' tangents to the outputs'."""
    # Any values will do for a linear backward. Small ones also pass through one that clips its `grad`.
    cotangents = [filled(output, 2**-14) for output in trace.outputs]
    for cotangent in cotangents:
        cotangent._key = object()
    with GradientTape(persistent=True) as tape:
        grads = trace.pull_back(dict(enumerate(cotangents)))
    return lambda tangents: gradients(tape, [(grads[i], v) for i, v in tangents.items()], cotangents)


def _jacobian_blocks(trace: Trace) -> Sequence[Tensors]:
    """For each output and each source, a block with the axes of both."""
    outputs, sources = trace.outputs, trace.sources
    if sum(y.size for y in outputs) > _FORWARD_COST * (1 + sum(x.size for x in sources)):
        # Reverse mode defines the result, and raises any error that is not forward mode's alone.
        with suppress(Exception):
            columns = list(_on_basis(_forward_mode(trace), sources, len(outputs)))
            blocks = [
                [_block(column[i], -1, y, x) for column, x in zip(columns, sources, strict=True)]
                for i, y in enumerate(outputs)
            ]
            if all(_agrees_with_backward(trace, blocks, scale) for scale in (1, -64)):
                return blocks
    rows = _on_basis(trace.pull_back, outputs, len(sources))
    return [
        [_block(row[i], 0, y, x) for i, x in enumerate(sources)] for row, y in zip(rows, outputs, strict=True)
    ]


@np.errstate(all="ignore")
def _agrees_with_backward(trace: Trace, blocks: Sequence[Tensors], scale: float) -> bool:
    """Whether a backward of random cotangents, of about this size, gives what the blocks predict.

    It does not if some backward is not linear in its `grad`, as one that clips is not, or if anything is not
    finite: the two modes spread a NaN differently.
    """
    rng, outputs = np.random.default_rng(0), trace.outputs
    weights = {i: scale * rng.normal(size=(y.size, 1)) for i, y in enumerate(outputs) if y.requires_grad}
    seeds = {i: trace.cls(w).astype(outputs[i].dtype).to(outputs[i].device) for i, w in weights.items()}
    grads = trace.pull_back({i: seed.reshape(outputs[i].shape) for i, seed in seeds.items()})
    for j, grad in enumerate(grads):
        terms = np.vstack([w * blocks[i][j].numpy().reshape(len(w), grad.size) for i, w in weights.items()])
        tolerance = 2.0 ** (-3 * min(x.dtype.itemsize for x in (grad, *seeds.values())))  # half the digits
        error = abs(terms.sum(0) - grad.numpy().ravel())
        if not (np.isfinite(error) & (error <= tolerance * np.linalg.norm(terms, axis=0))).all():
            return False
    return True


def _on_basis(linear: LinearMap, inputs: Tensors, count: int) -> Iterator[Sequence[Tensors]]:
    """Applies the map, which has `count` results, to each unit vector. Indexed by input, result, vector."""
    for index, x in enumerate(inputs):
        results = []
        for element in np.ndindex(x.shape):
            unit = filled(x, 0)
            with device_context(array := data_of(unit)):
                array[element] = 1
            results.append(linear({index: unit}))
        yield [[result[i] for result in results] for i in range(count)]


def _block(vectors: Tensors, axis: int, y: TensorBase, x: TensorBase) -> TensorBase:
    shape = (*y.shape, *x.shape)
    block = joining.stack(vectors, axis) if vectors else filled(x[None][:0], 0)
    return (block if block.dtype == x.dtype else block.astype(x.dtype)).reshape(shape)


def _matched(op: str, name: str, tree: Tree, other: str, reference: Tree) -> dict[int, Operand]:
    """The leaves of `tree`, by the index of the leaf of `reference` that has the same path."""
    given, expected = ({path: x for path, x in trees.items(t) if x is not None} for t in (tree, reference))
    if given.keys() != expected.keys():
        raise TypeError(f"{op}: {name} must have the structure of {other}: the same lists, tuples and dicts")
    for path, leaf in expected.items():
        if (shape := np.shape(data_of(given[path]))) != leaf.shape:
            raise ValueError(f"{op}: {name} must have the shapes of {other}, got {shape} for {leaf.shape}")
    return {index: given[path] for index, path in enumerate(expected)}
