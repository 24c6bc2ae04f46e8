"""Swaps the functions that a `forward` finds in its Python module, such as a rotation or a recurrence.

Replacing such a function would change every model of the family. Instead the subclass's `forward` is a copy
of the original's bytecode, which looks that global up under another name. So are the helpers on the way.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from .forms import (
    Call,
    Form,
    Ops,
    Unfit,
    Unrecognised,
    calls,
    count,
    fallbacks,
    is_hooked,
    is_small_inference,
    thread,
)

Function = Callable[..., Any]


class Swap(NamedTuple):
    """What to call in place of a function."""

    op_name: str  # empty if it calls no op
    run: Function  # takes the function's arguments, and may raise `Unfit`
    is_always_faster: bool = False  # else the original does as well under `torch.compile`, and in decoding


# Given a global's name and function: its swap, or None. May raise `Unrecognised`.
Recogniser = Callable[[str, Function, Ops], Swap | None]


@dataclass(frozen=True, eq=False)
class Redirected(Form):
    """Its `op` is the copy of the `forward`."""

    swaps: tuple[Swap, ...]

    @property
    def op_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(swap.op_name for swap in self.swaps if swap.op_name))

    def members(self, base: type[Module]) -> dict[str, object]:
        original, is_always_faster = base.forward, any(swap.is_always_faster for swap in self.swaps)

        @functools.wraps(original)
        def forward(module: Module, /, *args: Any, **keywords: Any) -> Any:
            x = args[0] if args else keywords.get("hidden_states")
            gains = is_always_faster or not (is_small_inference(x, True) or torch.compiler.is_compiling())
            if not gains or base.forward is not original:
                return base.forward(module, *args, **keywords)
            outer, thread.call = thread.call, Call(module, args, keywords)
            try:
                return self.op(module, *args, **keywords)
            finally:
                thread.call = outer

        return {"forward": forward}


def stand_in(namespace: Mapping[str, Any], name: str, swap: Swap) -> Function:
    """Runs a swap in place of `namespace[name]`, and counts its calls for the module that is running."""
    stock = namespace[name]

    def call(*args: Any, **keywords: Any) -> Any:
        module, reason = thread.call.module, "it was replaced"
        if namespace[name] is stock and not _is_kernelized(module, stock):
            try:
                result = swap.run(*args, **keywords)
                count(calls, module, swap.op_name)
                return result
            except Unfit as error:
                reason = error.args[0]
        count(fallbacks, module, f"{name}: {reason}")
        return namespace[name](*args, **keywords)

    return call


def _is_kernelized(module: Module, stock: Function) -> bool:
    """The `kernels` package makes a module of a function, and later gives that a `forward` of its own."""
    if not isinstance(stock, Module):
        return False
    for own in module.__dict__.get("_kernel_funcs", {}).values():
        if type(own) is type(stock) and "forward" in own.__dict__:
            return True
    return is_hooked(stock)


def _plain(function: Function) -> Any:
    """The function that the `kernels` package made into this module, if it is one."""
    if isinstance(function, Module):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return function


_known: dict[tuple[object, ...], Redirected | None] = {}


def redirect(forward: Function, recogniser: Recogniser, ops: Ops) -> Redirected | None:
    """The form that swaps each function that the recogniser knows, if the `forward` calls any."""
    key = forward, recogniser, id(ops)
    if key not in _known:
        swaps: list[Swap] = []
        copy = _redirected(forward, functools.partial(recogniser, ops=ops), swaps, ())  # type: ignore[call-arg]
        _known[key] = Redirected(copy, tuple(swaps)) if swaps else None
    return _known[key]


def _redirected(
    function: Function, recognise: Function, swaps: list[Swap], callers: tuple[Any, ...]
) -> Function:
    """A copy that calls the swaps, which join `swaps`. Where there are none, the function itself."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType) or inner in callers:
        return function
    namespace, aliases = inner.__globals__, {}
    for name in _global_names(inner.__code__):
        found = _plain(namespace.get(name))  # type: ignore[arg-type]
        if not isinstance(found, FunctionType):
            continue
        if swap := recognise(name, found):
            swaps.append(swap)
            replacement = stand_in(namespace, name, swap)
        elif found.__module__ != inner.__module__:
            continue
        elif (helper := _redirected(found, recognise, swaps, (*callers, inner))) is not found:
            replacement = _unless_replaced(namespace, name, helper)
        else:
            continue
        aliases[name] = f"_opkiln_{name}_{id(replacement)}"
        namespace[aliases[name]] = replacement
    return _with_globals_renamed(function, aliases) if aliases else function


def _unless_replaced(namespace: Mapping[str, Any], name: str, helper: Function) -> Function:
    stock = namespace[name]

    def call(*args: Any, **keywords: Any) -> Any:
        if namespace[name] is stock and not _is_kernelized(thread.call.module, stock):
            return helper(*args, **keywords)
        count(fallbacks, thread.call.module, f"{name}: it was replaced")
        return namespace[name](*args, **keywords)

    return call


@functools.cache
def _global_names(code: CodeType) -> list[str]:
    """A name also used for an attribute is left out: renaming would change both."""
    uses = [use for use in dis.get_instructions(code) if use.opcode in dis.hasname]
    return sorted({use.argval for use in uses} - {use.argval for use in uses if use.opname != "LOAD_GLOBAL"})


def _with_globals_renamed(function: Any, aliases: Mapping[str, str]) -> Function:
    """A copy of a function, and of the decorators' wrappers around it."""
    code, cells = getattr(function, "__code__", None), getattr(function, "__closure__", None)
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in cells or ()):
            raise Unrecognised("its forward has a decorator that cannot be copied")
        renamed = CellType(_with_globals_renamed(inner, aliases))
        cells = tuple(renamed if cell.cell_contents is inner else cell for cell in function.__closure__)
    else:
        code = function.__code__.replace(
            co_names=tuple(aliases.get(n, n) for n in function.__code__.co_names)
        )
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)  # type: ignore[arg-type]
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
