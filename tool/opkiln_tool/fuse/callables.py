"""What `fuse` returns: a function, a method or a module."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

import torch
from torch import fx, nn

from . import private
from .captures import Traces, inside_a_graph, schema

M = TypeVar("M", bound=nn.Module)
P = ParamSpec("P")
R = TypeVar("R")


@overload
def fuse(function: M) -> M: ...  # type: ignore[overload-overlap]
@overload
def fuse(function: Callable[P, R]) -> "Fused[P, R]": ...
def fuse(function: Any) -> Any:
    """The function, the method or the module, with its forward in one kernel and its backward in another."""
    if isinstance(function, Fused | _Method | _FusedModule):
        return function
    if isinstance(function, nn.Module):
        return _fused_module(function)
    if isinstance(function, types.MethodType):
        return _Method(Fused(function.__func__), function.__self__)
    if isinstance(function, type) or not callable(function):
        got = f"the class {function.__name__}" if isinstance(function, type) else type(function).__name__
        raise TypeError(f"fuse: expected a function, a method or a module, got {got}")
    return Fused(function)


def _name_of(function: Callable[..., Any]) -> str:
    """A module's `forward` goes by the name of its class."""
    function = getattr(function, "func", function)
    *scopes, name = getattr(function, "__qualname__", type(function).__name__).split(".")
    name = "fused" if name == "<lambda>" else name
    return str(scopes[-1] if name == "forward" and scopes and scopes[-1].isidentifier() else name)


class Fused(Generic[P, R]):
    """A fused function."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = name = _name_of(function)
        self._call: Callable[..., R] = private.disable_dynamo(Traces.of(function).call)

        def traced(graph: Any) -> Callable[..., Any]:
            if isinstance(graph, fx.GraphModule):
                return inside_a_graph(name, function, graph)
            return lambda *args, **kwargs: self._call(name, function, args, kwargs)  # the graph broke here

        self._inside_a_graph = traced

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling():
            result: R = private.traced_apart(self._inside_a_graph, self.__wrapped__, *args, **kwargs)
            return result
        if private.is_fx_tracing():
            for proxy in (item for item in private.leaves((args, kwargs)) if isinstance(item, fx.Proxy)):
                return cast(R, proxy.tracer.create_proxy("call_function", self, args, kwargs))
        return self._call(self._name, self.__wrapped__, args, kwargs)

    def schema(self, /, *args: Any, **kwargs: Any) -> str:
        """The schema of the op that a call with these arguments runs, as YAML for `opkiln generate`."""
        return schema(self._name, self.__wrapped__, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        """Where it has taken the function's name, it is pickled by that name."""
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        return self.__qualname__ if found is self else (fuse, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"<fused function {self._name}>"


class _Method:
    def __init__(self, function: Fused[..., Any], instance: object) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def schema(self, /, *args: Any, **kwargs: Any) -> str:
        return self.__func__.schema(self.__self__, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return types.MethodType(self.__func__.__wrapped__, self.__self__)


class _FusedModule:
    """Comes before a module's own class. An instance shares all of its state with the module."""

    __slots__ = ()
    _original: nn.Module

    def schema(self, /, *args: Any, **kwargs: Any) -> str:
        return str(Fused(type(self._original).forward).schema(self, *args, **kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return fuse, (self._original,)


@functools.cache
def _fused_class(base: Any) -> Any:
    fused = Fused(base.forward)

    @functools.wraps(base.forward)  # `Trainer` and `torch.export` read its signature
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        current = fused if base.forward is fused.__wrapped__ else Fused(base.forward)
        return current(self, *args, **kwargs)

    members = {"__slots__": ("_original",), "__module__": __name__, "forward": forward}
    return type(base)(f"Fused{base.__name__}", (_FusedModule, base), members)


def _fused_module(module: nn.Module) -> nn.Module:
    if "forward" in vars(module):
        raise TypeError(
            f"fuse: this {type(module).__name__} has had its forward replaced; fuse that function instead"
        )
    fused: nn.Module = object.__new__(_fused_class(cast(Any, type(module))))
    object.__setattr__(fused, "__dict__", vars(module))
    object.__setattr__(fused, "_original", module)
    return fused
