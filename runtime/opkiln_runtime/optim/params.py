"""An optimiser's params as a tree of arrays or Tensors, and a step on them."""

from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any

import numpy as np

from ..core.dispatch import arrays, plumbing
from ..core.dispatch.arguments import plain_operand
from ..core.dispatch.array_launcher import ArrayLauncher
from ..core.dispatch.arrays import device_context, device_of, extent, is_array, is_cupy
from ..core.dispatch.batches import Batcher
from ..core.dispatch.guards import check_writable
from ..core.spec import dtypes
from ..core.spec.description import InputSpec, kind_of
from ..core.spec.hints import Array, Tree
from ..tape.autograd import trees
from ..tape.autograd.traced import data_of
from .options import MASTER
from .rule import Rule
from .step import Item, Place, State, Step, Work

Params = dict[trees.Path, Any]


def label(path: trees.Path) -> str:
    return ".".join(map(str, path)) or "0"


def flatten(op: str, tree: Tree) -> tuple[Params, set[trees.Path]]:
    """The params, and the paths that hold None, such as a layer's absent bias."""
    leaves = dict(trees.items(trees.listed(tree)))
    params = {path: param for path, param in leaves.items() if param is not None}
    if not params:
        raise ValueError(f"{op}: params must hold at least one array or Tensor, got none")
    labelled = {label(path): _plain_param(op, path, data_of(param)) for path, param in params.items()}
    if len(labelled) < len(params):
        raise ValueError(f"{op}: the params' keys must differ once they are joined with dots")
    # In the order of their addresses, a param can overlap only those that have not yet ended.
    unfinished: list[tuple[tuple[int, int], str]] = []
    for device, (low, high), name in sorted((device_of(x), extent(x), name) for name, x in labelled.items()):
        unfinished = [(end, other) for end, other in unfinished if end > (device, low)]
        for _, other in unfinished:
            if arrays.overlap(labelled[name], labelled[other]):
                raise ValueError(f"{op}: params {other} and {name} share memory; list a shared param once")
        unfinished.append(((device, high), name))
    return params, leaves.keys() - params.keys()


def match(op: str, params: Params, absent: Set[trees.Path], grads: Tree) -> list[Any]:
    """A gradient or None for each param, from a tree with the params' structure or from a flat list."""
    if type(grads) is list and len(grads) == len(params) and trees.are_leaves(grads):
        return grads
    grads = trees.listed(grads)
    given = dict(trees.items(grads))
    is_flat = not isinstance(grads, Mapping) and all(len(path) <= 1 for path in given)
    if is_flat and len(given) == len(params):
        return list(given.values())
    missing = [path for path in params if path not in given]
    extra = [path for path in given if path not in params and (path not in absent or given[path] is not None)]
    if not (missing or extra):
        return [given[path] for path in params]
    if not is_flat:
        problem = f"lacks {label(missing[0])}" if missing else f"has an extra {label(extra[0])}"
        raise ValueError(f"{op}: grads must have the params' structure, but {problem}")
    raise ValueError(f"{op}: grads must have {len(params)} entries, one for each param, got {len(given)}")


def allocate(rule: Rule, param: Array, state: State, names: Iterable[str]) -> None:
    """Adds those arrays to a param's state, unless it has them."""
    for name in (name for name in names if name not in state):
        array = arrays.full(param, param.shape, 0, dtypes.arithmetic(param.dtype))
        is_copy = name == MASTER and MASTER in rule.options
        state[name] = plumbing.convert(param, dtypes.FLOAT32, array) if is_copy else array


def _plain_param(op: str, path: trees.Path, data: Any) -> Array:
    what = f"param {label(path)}"
    if not (is_array(data) and dtypes.is_float(data.dtype) and data.dtype.isnative):
        got = f"dtype {data.dtype}" if is_array(data) else kind_of(data)
        raise TypeError(f"{op}: {what} must be an array or Tensor of {dtypes.FLOAT_NAMES}, got {got}")
    return _exact(plain_operand(op, InputSpec(what), data))


def _exact(array: Array) -> Array:
    """Of the library's own class."""
    kind = arrays.namespace(array).ndarray
    return array if type(array) is kind else array.view(type=kind)


class ArrayStep(Step):
    """An item's owner is its path."""

    batcher = staticmethod(cache(lambda kernel: Batcher(ArrayLauncher(kernel))))

    def label(self, item: Item) -> str:
        return label(item.owner)

    def plain(self, item: Item) -> Item:
        op, what = self.rule.name, f"param {label(item.owner)}"
        param = _plain_param(op, item.owner, item.param)
        grad = plain_operand(op, InputSpec(f"the gradient of {what}"), item.grad)
        grad = _exact(grad) if is_array(grad) else arrays.full(param, (), grad, self.place(param)[1])
        return item._replace(param=param, grad=arrays.aligned(grad))

    def allocate(self, item: Item, keys: Sequence[str]) -> None:
        check_writable(self.rule.name, f"param {label(item.owner)}", item.param)
        allocate(self.rule, item.param, item.state, keys)

    def place(self, array: Array) -> Place:
        return device_of(array), dtypes.arithmetic(array.dtype)

    def empty(self, like: Array, shape: tuple[int, ...]) -> Array:
        return arrays.full(like, shape, 0, dtypes.arithmetic(like.dtype))

    def copy(self, array: Array, like: Array) -> Array:
        with device_context(like):
            return arrays.to_device(array if is_array(array) else np.asarray(array), device_of(like)).copy()

    def total(self, sums: Array, item: Item) -> Array:
        with device_context(sums):
            return sums.sum(dtype=np.float64)

    def on_device(self, array: Array) -> AbstractContextManager[Any]:
        contexts = ExitStack()
        contexts.enter_context(device_context(array))
        contexts.enter_context(np.errstate(all="ignore"))
        return contexts

    def is_capturing(self, work: Work) -> bool:
        on_gpus = (i.param for _, items in work for i in items if type(i.param) is not np.ndarray)
        for param in {param.device.id: param for param in on_gpus if is_cupy(param)}.values():
            with param.device:
                if arrays.namespace(param).cuda.get_current_stream().is_capturing():
                    return True
        return False
