"""Swaps modules, and undoes it.

A module is not replaced: its class becomes a subclass of the same name. So its params, hooks and place in the
`state_dict` stay, a shared module stays shared, and code that goes by its class or the class's name finds it.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.jit import ScriptModule
from torch.nn import Module

from ..core.spec.description import kind_of
from . import activations, experts, functions, fused, gated, loss, norms, projection, recurrences, rotary
from .forms import Form, Op, Ops, Unrecognised, calls, fallbacks, form_of, require_own_forward


def _recognise_function(name: str, function: functions.Function, ops: Ops) -> functions.Swap | None:
    return rotary.recognise(name, function, ops) or recurrences.recognise_function(name, function, ops)


def _recognise_caller(module: Module, ops: Ops) -> Form | None:
    if form := functions.redirect(type(module).forward, _recognise_function, ops):
        require_own_forward(module)
    return form


_RECOGNISERS: list[Callable[[Module, Ops], Form | None]] = [
    projection.recognise,
    activations.recognise,
    loss.recognise,
    experts.recognise,
    norms.recognise,
    gated.recognise,
    _recognise_caller,
    recurrences.recognise,
    fused.recognise,
]
_NO_HEAD = (
    "patch: fuse_head=True found no head to fuse. It needs a transformers model that takes labels, and "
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
    convolutions: set[Module] = set()  # whose weights a swapped function reads, with no call of theirs
    for module in before:
        with contextlib.suppress(Unrecognised):
            is_done = before[module] or module in convolutions
            if form := _extra_form(module, extra) or (None if is_done else recognise(module, ops)):
                _swap(module, form, ops)
        convolutions |= recurrences.convolutions_of(module)
    if fuse_head:
        for module in filter(loss.takes_labels, before):
            with contextlib.suppress(Unrecognised):
                _fuse_head(module, ops)
        if not any(isinstance(form_of(module), loss.Head) for module in before):
            warnings.warn(_NO_HEAD, stacklevel=3)
    changed = {name: m for name, m in named_modules("patch", model) if form_of(m) != before[m]}
    return _op_names(changed)


def _fuse_head(model: Module, ops: Ops) -> None:
    head_form, owner_form = loss.fused_forms(ops["linear_cross_entropy"])
    for head in loss.heads_of(model):
        _swap(head, head_form, ops)
    if not form_of(model):
        _swap(model, owner_form, ops)


def unpatch(model: Module) -> dict[str, str]:
    """The op that each restored module called, by the module's name."""
    ops = _op_names(dict(named_modules("unpatch", model)))
    for module in model.modules():
        if form_of(module):
            module.__class__ = unpatched_class(type(module))
            for table in (calls, fallbacks, fused.refusals):
                table.pop(module, None)
    return ops


def _op_names(modules: Mapping[str, Module]) -> dict[str, str]:
    forms = {name: form_of(module) for name, module in modules.items()}
    return {name: ", ".join(form.op_names) for name, form in forms.items() if form and form.op_names}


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
            reasons.append(str(reason))
    if reasons:
        raise Unrecognised("; ".join(dict.fromkeys(reasons)))
    return None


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


def _swap(module: Module, form: Form, ops: Ops) -> None:
    base: Any = unpatched_class(type(module))
    module.__class__ = _patched_class(base, form, ops["unpickle_patched"])


# What a pickle says of the forms that depend on the arguments of `patch`. The others are recognised again.
_ROLES = {Extra: "extra", loss.Head: "head", loss.Owner: "owner"}


@functools.cache
def _patched_class(base: Any, form: Form, unpickle: Op) -> type[Module]:
    def reduce(module: Module, protocol: int) -> object:
        arguments = base, _ROLES.get(type(form)), form.op if isinstance(form, Extra) else None
        return unpickle, arguments, module.__getstate__()  # type: ignore[no-untyped-call]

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


def unpickle_patched(ops: Ops, base: Any, role: str | None, forward: Op | None) -> Module:
    """An empty module, which is swapped once it has its state."""
    if (key := (id(ops), base, role, forward)) not in _loading_classes:

        def set_state(module: Module, state: Any) -> None:
            module.__class__ = base
            module.__setstate__(state)  # type: ignore[no-untyped-call]
            head, owner = loss.fused_forms(ops["linear_cross_entropy"])
            given = Extra(forward) if forward else {"head": head, "owner": owner}.get(role or "")
            with contextlib.suppress(Unrecognised):
                if form := given or recognise(module, ops):
                    _swap(module, form, ops)

        _loading_classes[key] = type(base.__name__, (base,), {"__setstate__": set_state})
    return object.__new__(_loading_classes[key])


_loading_classes: dict[tuple[object, ...], type[Module]] = {}
