"""One run of a function on a tape, with Tensors for the arguments in which it is differentiated."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ...core.dispatch.arguments import plain_operand
from ...core.dispatch.arrays import full, is_array, is_cupy
from ...core.spec import dtypes
from ...core.spec.description import InputSpec, kind_of
from ...core.spec.hints import Operand, Tree
from ..array_ops import structure
from ..autograd import aliases, trees
from ..autograd.tape import GradientTape
from ..autograd.traced import Traced, any_tensor, bare, is_recording, traced
from ..tensor import in_place
from ..tensor.base import TensorBase

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def check(op: str, f: Function, argnums: Argnums) -> None:
    if not callable(f):
        raise TypeError(f"{op}: f must be a function, got {kind_of(f)}")
    numbers = argnums if isinstance(argnums, Sequence) else [argnums]
    if not all(isinstance(number, int | np.integer) and not isinstance(number, bool) for number in numbers):
        raise TypeError(f"{op}: argnums must be an integer or a tuple of integers, got {argnums!r}")


class Trace:
    """`sources` and, after `run`, `outputs` are the leaves of the chosen arguments and of the result."""

    def __init__(
        self,
        op: str,
        cls: type[TensorBase],
        argnums: Argnums,
        args: Sequence[Any],
        options: Mapping[str, Any],
    ) -> None:
        self.op, self.cls, self._args, self._options = op, cls, list(args), options
        numbers = argnums if isinstance(argnums, Sequence) else [argnums]
        if not all(-len(args) <= number < len(args) for number in numbers):
            raise ValueError(f"{op}: argnums is {argnums}, but f got {len(args)} positional argument(s)")
        chosen = [operator.index(number) % len(args) for number in numbers]
        for index in set(chosen):
            self._args[index] = trees.map_leaves(lambda x: self._source(x, (args, options)), args[index])
        # A copy, because f may change the lists, dicts and Tensors that it is given.
        copies = trees.map_leaves(_shallow_copy, tuple(self._args[index] for index in chosen))
        self.inputs = copies if isinstance(argnums, Sequence) else copies[0]
        self.sources = trees.present(copies)
        given = trees.present([args[index] for index in chosen])
        self._has_tensors = any_tensor(*given)
        self.tape = GradientTape()
        self.tape._for_numpy = not (self._has_tensors or any(map(is_cupy, given)))
        pairs = zip(self.sources, given, strict=True)
        self.tape._matrices = {source._key for source, leaf in pairs if isinstance(leaf, np.matrix)}

    def run(self, f: Function, has_aux: bool) -> None:
        with self.tape:
            result = f(*self._args, **self._options)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    f"{self.op}: with has_aux, f must return a pair (value, aux), got {kind_of(result)}"
                )
            self.aux: Tree = result[1] if has_aux else None
            self.value = trees.map_leaves(self._output, result[0] if has_aux else result)
            self.outputs = trees.present(self.value)

    def pull_back(self, grads: Mapping[int, Operand]) -> list[TensorBase]:
        """The sources' gradients, given those of some outputs by their index."""
        return gradients(self.tape, [(self.outputs[i], grad) for i, grad in grads.items()], self.sources)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A traceback would keep the tape, and with it the guards."""
        self.tape._records.clear()

    def answer(self, tree: Tree, *given: Operand) -> Tree:
        """Plain arrays, unless the caller gave Tensors or a tape is recording."""
        keeps_tensors = self._has_tensors or is_recording() or any_tensor(*given)
        return tree if keeps_tensors else trees.map_leaves(bare, tree)

    def _source(self, leaf: Operand, arguments: Tree) -> TensorBase | None:
        """A Tensor with a new key, so that an enclosing differentiation is not confused with this one."""
        if leaf is None:
            return None
        if isinstance(leaf, Traced):
            source = structure.identity(leaf)
        else:
            source = self.cls(plain_operand(self.op, InputSpec("an argument in argnums"), leaf))
        if not dtypes.is_float(source.dtype):
            raise TypeError(
                f"{self.op}: an argument in argnums must be {dtypes.FLOAT_NAMES}, got dtype {source.dtype}"
            )
        source._key = source._key or object()  # no Leaf, so f may use `+=` on it, as it could on an array
        if is_array(leaf) or (isinstance(leaf, Traced) and not in_place.may_be_scalar(leaf)):
            aliases.views_of(source).memory.arguments = arguments
        return source

    def _output(self, leaf: object) -> TensorBase | None:
        if leaf is None or isinstance(leaf, TensorBase):
            return leaf
        if not (isinstance(leaf, float | int | np.generic) or is_array(leaf)):
            raise TypeError(f"{self.op}: f must return numbers or arrays, got {kind_of(leaf)}")
        return self.cls(leaf)


def gradients(
    tape: GradientTape, seeds: Sequence[tuple[TensorBase, Operand]], sources: Sequence[TensorBase]
) -> list[TensorBase]:
    """A gradient for each source, with zeros for one that is unused. A seed is a target and its gradient."""
    seeds = [seed for seed in seeds if seed[0].requires_grad]  # the others are constants
    found = tape._gradients(seeds, sources) if seeds else [None] * len(sources)
    return [filled(x, 0) if grad is None else grad for x, grad in zip(sources, found, strict=True)]


def filled(like: TensorBase, value: float) -> TensorBase:
    return traced(type(like), full(like._data, like.shape, value, like.dtype))


def _shallow_copy(tensor: Traced | None) -> Traced | None:
    return tensor if tensor is None else traced(type(tensor), tensor._data, tensor._key)
