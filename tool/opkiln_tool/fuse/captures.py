"""Has Dynamo trace a function, and keeps each trace for the calls that pass its guards."""

import contextlib
import re
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import has_torch_function

from opkiln_runtime.patching.logits import DeferredLogits, compute

from . import private
from .origins import Frame, FuseError, Origin, users_frame
from .program import Graph, function_of, schema_of
from .stand_ins import with_plain_tensors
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
        # By what Dynamo has no guard on: forward mode, and hooks on every module.
        self._kept: dict[tuple[bool, bool], tuple[Trace, ...]] = {}

    @staticmethod
    def of(function: Callable[..., Any]) -> "Traces":
        if not isinstance(function, types.FunctionType):
            return Traces()
        return _traces.setdefault(function.__code__, {}).setdefault(id(function.__globals__), Traces())

    def call(self, name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        if has_torch_function((*args, *kwargs.values())):  # a patched model's logits may be unread
            args, kwargs = private.map_only(DeferredLogits, lambda x: compute(x, name), (args, kwargs))
        frame = {"function": function, "args": args, "kwargs": kwargs}
        try:
            found = self._find(name, frame) if private.is_eager() else self._find_unobserved(name, frame)
        except private.TracingError as error:
            failure = error
        else:
            return found.run(function, args, kwargs)
        raise _refusal(name, frame, failure) from failure

    def _find_unobserved(self, name: str, frame: dict[str, Any]) -> Trace:
        is_transformed = private.is_transformed()
        with private.unobserved():
            found = self._find(
                name, with_plain_tensors(frame, is_transformed), private.forward_mode_is_active()
            )
        if torch.compiler.is_compiling():
            found.guards.hand_on(frame)
        return found

    def _find(self, name: str, frame: dict[str, Any], is_forward_mode: bool = False) -> Trace:
        key = is_forward_mode, private.has_global_hooks()
        kept = self._kept.get(key, ())
        for found in kept:
            if found.check(frame) and not found.guards.is_stale:
                if found is kept[0]:
                    return found
                break
        else:
            found = _trace(name, frame, function_of)
        self._kept[key] = found, *[other for other in kept if other is not found][: _MOST_TRACES - 1]
        return found


def schema(name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> str:
    frame, texts = {"function": function, "args": args, "kwargs": kwargs}, [""]

    def note(graph: Graph) -> Callable[..., None]:
        texts.append(schema_of(graph))
        return lambda *inputs: None

    try:
        _trace(name, frame, note)
    except private.TracingError as error:
        raise _refusal(name, frame, error) from error
    if not texts[-1]:
        raise ValueError(f"{name}: with these arguments it computes nothing, so it has no schema")
    return texts[-1]


def _trace(name: str, frame: dict[str, Any], finish: Callable[[Graph], Any]) -> Trace:
    def backend(graph: fx.GraphModule) -> Any:
        placeholders = graph.graph.find_nodes(op="placeholder")
        names = [_input_name(private.origin_of(node), frame["function"]) for node in placeholders]
        floats = {index: private.example(item) for index, item in _float_inputs(graph)}
        source = _source(name, frame["function"], names, graph)
        return finish(translate(graph, [*map(private.example, placeholders)], floats, source))

    with _refusing(name):
        run, guards = private.trace(
            _enter.__code__, frame, getattr(frame["function"], "__globals__", {}), backend
        )
    return Trace(guards.checker(), guards, run)


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except FuseError as error:
        raise NotImplementedError(f"{name}: {error}") from error.__cause__


def _refusal(name: str, frame: dict[str, Any], error: Exception) -> NotImplementedError:
    """Where Dynamo gave up. If that was at a mistake, the function itself raises, as it would unfused."""
    if private.is_users_mistake(error):
        _enter(**frame)
    line = users_frame(Frame(item.filename, item.lineno, item.name) for item in private.stack_of(error))
    summary, *details = str(error).strip().splitlines()
    explanation = (
        next((text.partition(": ")[2] for text in details if "Explanation: " in text), "") or summary
    )
    reason = f"{explanation.rstrip('.')}; do that outside the fused function"
    if re.search(r"data.dependent", summary, re.IGNORECASE):
        reason = _BRANCH
    return NotImplementedError(f"{name}: {FuseError(reason, Origin('this line', line))}")


def _float_inputs(graph: fx.GraphModule) -> Iterator[tuple[int, fx.Node]]:
    """Dynamo passes a float as a tensor, whose `item` it knows, unlike that of a tensor of the user's."""
    for index, placeholder in enumerate(graph.graph.find_nodes(op="placeholder")):
        for user in placeholder.users:
            if user.target == "item" and private.has_hint(private.example(user)):
                yield index, user
            elif user.target is private.traced_apart:
                inner = _float_inputs(getattr(graph, user.args[1].target))
                yield from ((index, item) for at, item in inner if user.args[2 + at] is placeholder)


def _source(name: str, function: Any, inputs: Sequence[str], graph: fx.GraphModule) -> Source:
    codes = [code for code in private.traced_code() if code is not _enter.__code__]
    constants = [code.co_consts for code in codes] or [(node.args, node.kwargs) for node in graph.graph.nodes]
    literals = {item for item in private.leaves(constants) if type(item) in (int, float)}
    own = getattr(function, "__code__", None)
    parameters = own.co_varnames[: own.co_argcount + own.co_kwonlyargcount] if own else ()
    variables = {local for code in codes for local in code.co_varnames}
    return Source(name, inputs, parameters, literals, variables, private.is_transformed())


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
        return ""
    words = re.findall(r"[^\W\d]\w*", origin)
    return str(next((word for word in reversed(words) if word != "cell_contents"), ""))


def inside_a_graph(name: str, function: Any, graph: fx.GraphModule) -> Callable[..., Any]:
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
            placeholders = graph.graph.find_nodes(op="placeholder")
            names = [re.sub(r"^[lg]_|^s\d+$", "", node.name) for node in placeholders]
            source = _source(name, function, names, graph)._replace(is_compiled=True)
            with _refusing(name), private.unobserved():
                program = function_of(translate(graph, inputs, floats, source))
            last.update(key=key, program=program)
        return last["program"](*inputs)

    return run
