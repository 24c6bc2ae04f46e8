"""Swaps modules, and undoes it.

A module is not replaced: its class becomes a subclass of the same name. So its params, hooks and place in the
`state_dict` stay, a shared module stays shared, and code that goes by its class or the class's name finds it.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.jit import ScriptModule
from torch.nn import Module

from ..core.spec.description import kind_of
from . import activations, gated, loss, norms, rotary
from .forms import Form, Op, Ops, Unrecognised, fallbacks, form_of, require_own_forward

_RECOGNISERS: list[Callable[[Module, Ops], Form | None]] = [
    activations.recognise,
    loss.recognise,
    norms.recognise,
    gated.recognise,
    rotary.recognise,
]
_NO_HEAD = (
    "patch: fuse_head=True found no head to fuse. It needs a transformers model with a next-token loss, and "
    "patch_report says why one was left. In another model, call linear_cross_entropy yourself."
)


@dataclass(frozen=True)
class Extra(Form):
    """A user's own `forward`, which is not probed."""

    def members(self, base: type[Module]) -> dict[str, object]:
        @functools.wraps(base.forward)
        def forward(module: Module, /, *args: object, **keywords: object) -> object:
            return self.op(module, *args, **keywords)

        return {"forward": forward}


def patch(
    model: Module, ops: Ops, *, fuse_head: bool = False, extra: Mapping[type[Module], Op] | None = None
) -> dict[str, str]:
    """The op that each swapped module now calls, by the module's name."""
    before = {module: form_of(module) for _, module in named_modules("patch", model)}
    extra = _checked_extra({} if extra is None else extra)
    for module in before:
        with contextlib.suppress(Unrecognised):
            if form := _extra_form(module, extra) or (None if before[module] else recognise(module, ops)):
                _swap(module, form)
    for module in before:
        if fuse_head and isinstance(form_of(module), loss.Loss):
            with contextlib.suppress(Unrecognised):
                for head in loss.heads_of(module):
                    _swap(head, loss.head_form(ops["linear_cross_entropy"]))
    if fuse_head and not any(isinstance(form_of(module), loss.Head) for module in before):
        warnings.warn(_NO_HEAD, stacklevel=3)
    forms = {name: form_of(m) for name, m in named_modules("patch", model) if form_of(m) != before[m]}
    return {name: op_name(form) for name, form in forms.items() if form}


def unpatch(model: Module) -> dict[str, str]:
    """The op that each restored module called, by the module's name."""
    ops = {name: op_name(form) for name, m in named_modules("unpatch", model) if (form := form_of(m))}
    for module in model.modules():
        if form_of(module):
            module.__class__ = unpatched_class(type(module))
            fallbacks.pop(module, None)
    return ops


def recognise(module: Module, ops: Ops) -> Form | None:
    """The module's form, or None. Raises `Unrecognised` if it resembles a form but does not match."""
    if isinstance(module, ScriptModule):  # its forward is not Python
        return None
    reasons = []
    for recogniser in _RECOGNISERS:
        try:
            if form := recogniser(module, ops):
                return form
        except Unrecognised as reason:
            reasons.append(reason)
    if reasons:
        raise reasons[0]
    return None


def op_name(form: Form) -> str:
    return getattr(form.op, "__name__", type(form.op).__name__)


def named_modules(caller: str, model: Module) -> Iterator[tuple[str, Module]]:
    if not isinstance(model, Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, got {kind_of(model)}")
    return model.named_modules(remove_duplicate=False)


def _checked_extra(extra: object) -> Mapping[type[Module], Op]:
    if not isinstance(extra, Mapping):
        raise TypeError(f"patch: extra must map classes of modules to functions, got {kind_of(extra)}")
    for cls, forward in extra.items():
        if not (isinstance(cls, type) and issubclass(cls, Module)):
            raise TypeError(f"patch: a key of extra must be a subclass of torch.nn.Module, got {cls!r}")
        if not callable(forward):
            raise TypeError(f"patch: extra[{cls.__name__}] must be a function, got {kind_of(forward)}")
    return extra


def _extra_form(module: Module, extra: Mapping[type[Module], Op]) -> Extra | None:
    """A class's entry also serves those of its subclasses that inherit its `forward`."""
    base = unpatched_class(type(module)) if extra else type(module)
    for cls in base.__mro__:
        if cls in extra and base.forward is cls.forward:  # type: ignore[attr-defined]
            require_own_forward(module)
            return Extra(extra[cls])
    return None


def _swap(module: Module, form: Form) -> None:
    base: Any = unpatched_class(type(module))
    module.__class__ = _patched_class(base, form)


@functools.cache
def _patched_class(base: Any, form: Form) -> type[Module]:
    def reduce(module: Module, protocol: int) -> object:
        role = "extra" if isinstance(form, Extra) else "head" if isinstance(form, loss.Head) else None
        return _unpickle, (base, form.op, role), module.__getstate__()  # type: ignore[no-untyped-call]

    body = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(
        base.__name__, (base,), body | form.members(base) | {"_opkiln_form": form, "__reduce_ex__": reduce}
    )


def unpatched_class(cls: type[Module]) -> type[Module]:
    if not hasattr(cls, "_opkiln_form"):
        return cls
    if "_opkiln_form" in vars(cls):
        return cls.__bases__[0]
    # Parametrizations and sharding give a module a subclass of its own, as `patch` does.
    return type(cls.__name__, tuple(map(unpatched_class, cls.__bases__)), dict(vars(cls)))


def _unpickle(base: Any, op: Op, role: str | None = None) -> Module:
    """A pickle holds no form: the module is recognised again once it has its state."""
    return object.__new__(_loading_class(base, op, role))


_unpickle.__module__ = __package__  # the name that pickles hold


@functools.cache
def _loading_class(base: Any, op: Op, role: str | None) -> type[Module]:
    def set_state(module: Module, state: Any) -> None:
        module.__class__ = base
        module.__setstate__(state)  # type: ignore[no-untyped-call]
        with contextlib.suppress(Unrecognised):
            if role:
                form: Form | None = Extra(op) if role == "extra" else loss.head_form(op)
            else:
                form = recognise(module, vars(sys.modules[op.__module__.partition("._ops.")[0]]))
            if form:
                _swap(module, form)

    return type(base.__name__, (base,), {"__setstate__": set_state})
