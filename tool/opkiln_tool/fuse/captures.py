"""Has Dynamo trace a function, and keeps each trace for the calls that pass its guards."""

import re
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from . import private
from .origins import Frame, FuseError, Origin, users_frame
from .program import Program
from .tracing import Source, translate

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_MOST_TRACES = 64  # of one function; the one that was used longest ago is then dropped
_BRANCH = "it branches on a tensor's value; write torch.where, or branch outside"


class Trace(NamedTuple):
    check: Callable[[Mapping[str, Any]], bool]
    guards: private.Guards
    run: Callable[[Callable[..., Any], Arguments, Keywords], Any]


# The instances of a module's class share their traces, and so do the closures of one `def`.
_traces = weakref.WeakKeyDictionary[Any, dict[int, "Traces"]]()


def _enter(function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
    """What Dynamo traces. It guards the function, its closure and its defaults like any other argument."""
    return function(*args, **kwargs)


class Traces:
    def __init__(self) -> None:
        self._kept: tuple[Trace, ...] = ()

    @staticmethod
    def of(function: Callable[..., Any]) -> "Traces":
        if not isinstance(function, types.FunctionType):
            return Traces()
        return _traces.setdefault(function.__code__, {}).setdefault(id(function.__globals__), Traces())

    def call(self, name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        frame = {"function": function, "args": args, "kwargs": kwargs}
        if private.is_eager():
            return self._find(name, frame).run(function, args, kwargs)
        is_transformed = private.is_transformed()
        with private.unobserved():
            found = self._find(name, _with_plain_tensors(frame, is_transformed))
        if torch.compiler.is_compiling():
            found.guards.hand_on(frame)
        return found.run(function, args, kwargs)

    def _find(self, name: str, frame: dict[str, Any]) -> Trace:
        kept = self._kept
        for found in kept:
            if found.check(frame) and not found.guards.is_stale:
                if found is kept[0]:
                    return found
                break
        else:
            traced = trace(name, frame, Program.compiled)
            found = Trace(traced.guards.guard_manager.root.check, traced.guards, traced.function)
        self._kept = found, *[other for other in kept if other is not found][: _MOST_TRACES - 1]
        return found


def trace(name: str, frame: dict[str, Any], finish: Callable[[Program], Any]) -> private.Traced:
    def backend(graph: fx.GraphModule) -> Any:
        placeholders = graph.graph.find_nodes(op="placeholder")
        names = [_input_name(private.origin_of(node), frame["function"]) for node in placeholders]
        floats = {index: private.example(item) for index, item in _float_inputs(graph)}
        return finish(
            translate(graph, [*map(private.example, placeholders)], floats, _source(name, names, graph))
        )

    try:
        return private.trace(_enter.__code__, frame, backend)
    except FuseError as error:
        raise NotImplementedError(f"{name}: {error}") from error.__cause__
    except private.TracingError as error:
        failure = error
    if private.is_users_mistake(failure):
        _enter(**frame)  # raises it as PyTorch would
    raise NotImplementedError(f"{name}: {_refusal(failure)}") from failure


def _refusal(error: Exception) -> FuseError:
    frame = users_frame(Frame(item.filename, item.lineno, item.name) for item in private.stack_of(error))
    summary, *details = str(error).strip().splitlines()
    explanation = next((line.partition(": ")[2] for line in details if "Explanation: " in line), summary)
    reason = f"{explanation.rstrip('.')}; do that outside the fused function"
    if re.search(r"data.dependent", summary, re.IGNORECASE):
        reason = _BRANCH
    return FuseError(reason, Origin("this line", frame))


def _float_inputs(graph: fx.GraphModule) -> Iterator[tuple[int, fx.Node]]:
    """Dynamo passes a float as a tensor, whose `item` it knows, unlike that of a tensor of the user's."""
    for index, placeholder in enumerate(graph.graph.find_nodes(op="placeholder")):
        for user in placeholder.users:
            if user.target == "item" and private.has_hint(private.example(user)):
                yield index, user
            elif user.target is private.traced_apart:
                inner = _float_inputs(getattr(graph, user.args[1].target))
                yield from ((index, item) for at, item in inner if user.args[2 + at] is placeholder)


def _source(name: str, inputs: Sequence[str], graph: fx.GraphModule) -> Source:
    codes = [code for code in private.traced_code() if code is not _enter.__code__]
    constants = [code.co_consts for code in codes] or [(node.args, node.kwargs) for node in graph.graph.nodes]
    literals = {item for item in private.leaves(constants) if type(item) in (int, float)}
    return Source(name, inputs, literals, {local for code in codes for local in code.co_varnames})


def _input_name(origin: str, function: Any) -> str:
    """That of the argument, the attribute or the variable."""
    if code := getattr(function, "__code__", None):
        positional = code.co_varnames[: code.co_argcount]
        lists = {
            "['args']": positional,
            ".__defaults__": positional[len(positional) - len(function.__defaults__ or ()) :],
            ".__closure__": code.co_freevars,
        }
        for path, names in lists.items():
            for index, name in enumerate(names):
                origin = re.sub(rf"^L(\['function'\])?{re.escape(path)}\[{index}\]", f"L.{name}", origin)
    if ".size()" in origin or ".stride()" in origin:
        return "n"
    words = re.findall(r"[^\W\d]\w*", origin)
    return str(next((word for word in reversed(words) if word != "cell_contents"), ""))


def _with_plain_tensors(frame: dict[str, Any], is_transformed: bool) -> dict[str, Any]:
    """The arguments as Dynamo can trace and guard them. The trace then runs on the real ones.

    Under a transform any float tensor may be differentiated, and Dynamo drops the backward of an
    `autograd.Function` whose inputs require no gradient.
    """
    copies: dict[int, Any] = {}

    def plain(item: Any) -> Any:
        if id(item) not in copies:
            if isinstance(item, torch.nn.Module):
                copies[id(item)] = copy = object.__new__(type(item))
                vars(copy).update({name: plain(value) for name, value in vars(item).items()})
            elif not isinstance(item, Tensor | torch.SymInt | torch.SymFloat):
                copies[id(item)] = _mapped(plain, item)
            elif not isinstance(item, Tensor):
                return private.hint(item)
            elif is_transformed or not private.is_plain(item):
                sizes, strides = ([*map(private.hint, numbers)] for numbers in (item.shape, item.stride()))
                copy = torch.empty_strided(sizes, strides, dtype=item.dtype, device=item.device)
                copies[id(item)] = copy.requires_grad_(
                    item.requires_grad or (is_transformed and item.is_floating_point())
                )
        return copies.get(id(item), item)

    return {**frame, "args": plain(frame["args"]), "kwargs": plain(frame["kwargs"])}


def _mapped(change: Callable[[Any], Any], item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(change, item))
    return {key: change(value) for key, value in item.items()} if type(item) is dict else item


def inside_a_graph(name: str, graph: fx.GraphModule) -> Callable[..., Any]:
    """What a fused function's graph becomes when another trace of Dynamo's holds it."""

    def run(*inputs: Any) -> Any:
        is_real = all(private.has_values(item) for item in inputs if isinstance(item, Tensor))
        floats = {
            i: inputs[i].item() if is_real else float(private.example(item))
            for i, item in _float_inputs(graph)
        }
        last = graph.meta.setdefault("opkiln", {}) if is_real else {}
        key = [(item.shape, item.stride()) if isinstance(item, Tensor) else item for item in inputs], floats
        if last.get("key") != key:
            names = [re.sub(r"^[lg]_", "", node.name) for node in graph.graph.find_nodes(op="placeholder")]
            try:
                with private.unobserved():
                    program = translate(graph, inputs, floats, _source(name, names, graph)).compiled()
            except FuseError as error:
                raise NotImplementedError(f"{name}: {error}") from error.__cause__
            last.update(key=key, program=program)
        return last["program"](*inputs)

    return run
