"""Any `Op` as a `torch.library` op, for compilers, tracers and function transforms.

The overload ``opkiln::<op>.run_<reads>_<writes>`` serves all the ops of that name with so many operands and
results: every version, case and derivative. Its argument `key` says which is meant.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from ..core.jobs.space import Options
from ..core.ops.op import Op, as_tuple
from . import library
from .call import SCHEMA, Call, pack
from .launch import TensorLauncher
from .layout import empty_results

# Operands past this many go in a list. `is_grads_batched` cannot batch an op that takes one.
_MOST_OPERANDS = library.MOST_ARGUMENTS - len(Call._fields) - 2
_ABSENT = torch.int16  # an op cannot return None, so it returns an empty tensor of a dtype that no result has


class Adapter(Protocol):
    op: Op

    def differentiably(
        self, operands: tuple[Any, ...], params: tuple[float, ...], options: Options
    ) -> tuple[Any, ...]: ...


# By the op's name and the first part of a key. Each gives the op at the path that is the key's second part.
roots: dict[tuple[str, str], Callable[[str], Adapter]] = {}


class Registered(NamedTuple):
    overload: Any
    op: Op
    key: str

    def __call__(self, operands: Sequence[Any], params: Sequence[float], options: Options) -> tuple[Any, ...]:
        """Dynamo traces this."""
        tensors, call = pack(self.op.spec, operands, params, options)
        if len(tensors) > _MOST_OPERANDS:
            tensors = [*tensors[:_MOST_OPERANDS], tensors[_MOST_OPERANDS:]]
        results = self.overload(*tensors, self.key, *call)
        results = results if len(self.op.writes) > 1 else [results]
        return tuple([None if result.dtype == _ABSENT else result for result in results])


def register(op: Op, key: str) -> Registered:
    return Registered(_overload(op.spec.name, len(op.reads), len(op.writes)), op, key)


def _overload(name: str, reads: int, writes: int) -> Any:
    overload = f"run_{reads}_{writes}"
    operands = [f"Tensor? operand{slot}" for slot in range(min(reads, _MOST_OPERANDS))]
    operands += ["Tensor?[] others"] * (reads > _MOST_OPERANDS)
    signature = f"({', '.join(operands)}, str key, {SCHEMA}) -> {library.returns(writes)}"
    methods = (partial(_implementation, name, len(operands), method) for method in (_run, _fake, _record))
    return library.find(name, overload) or library.define_differentiable(name, overload, signature, *methods)


def _implementation(name: str, count: int, method: Callable[..., Any], *arguments: Any) -> Any:
    tensors, (key, *rest) = [*arguments[:count]], arguments[count:]
    if count > _MOST_OPERANDS:
        tensors += tensors.pop()
    root, _, path = key.rpartition(" ")
    # A stored program, or a compiler's cache, may name another version of the op. It gets the current one.
    find = roots.get((name, root)) or roots.get((name, root.partition(" ")[2]))
    if find is None:
        raise RuntimeError(f"{name}: this program calls {root.partition(' ')[2]}; import that package first")
    adapter = find(path)
    results = method(adapter, *Call(*rest).unpack(adapter.op.spec, tensors))
    device = next(tensor.device for tensor in tensors if tensor is not None)
    filled = [torch.empty(0, dtype=_ABSENT, device=device) if r is None else r for r in results]
    return tuple(filled) if len(filled) > 1 else filled[0]


def _run(adapter: Adapter, operands: Any, params: Any, options: Options) -> Sequence[Any]:
    return as_tuple(adapter.op.runner(TensorLauncher).run(operands, params, None, **options))


def _fake(adapter: Adapter, operands: Any, params: Any, options: Options) -> Sequence[Any]:
    return as_tuple(adapter.op.runner(_Fakes).run(operands, params, None, **options))


def _record(adapter: Adapter, operands: Any, params: Any, options: Options) -> Sequence[Any]:
    return adapter.differentiably(operands, params, options)


class _Fakes(TensorLauncher):
    def _run(self, operands: Sequence[Any], params: Sequence[Any], out: Any, **options: Any) -> Any:
        return empty_results(self.kernel, operands, options)


def _resolve(name: str, overload: str) -> object:
    match = re.fullmatch(r"run_(\d+)_(\d+)", overload)
    return match and _overload(name, *map(int, match.groups()))


library.resolvers.append(_resolve)
