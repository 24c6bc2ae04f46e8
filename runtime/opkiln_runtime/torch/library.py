"""Defines overloads in PyTorch's `opkiln` namespace."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import private

MOST_ARGUMENTS = 64  # the dispatcher's limit

# PyTorch aborts if overloads that share a name and a signature are removed in any order but last to first.
# At exit it removes libraries in that order, so each overload has a library of its own.
_libraries: dict[tuple[str, str], torch.library.Library] = {}

# Each is given an op's name and that of an overload which it lacks, and defines the overload if it knows it.
# A stored program may call one that this process has not needed yet.
resolvers: list[Callable[[str, str], object]] = []


class _Packet(private.OpOverloadPacket):  # type: ignore[misc]
    def __getattr__(self, overload: str) -> Any:
        if not overload.startswith("_") and (self.__name__, overload) not in _libraries:
            any(resolve(self.op_name, overload) for resolve in resolvers)
        return super().__getattr__(overload)


def find(op: str, overload: str) -> Any:
    """The overload, or None if it is not defined."""
    stem = _stem(op)
    return getattr(getattr(torch.ops.opkiln, stem), overload) if (stem, overload) in _libraries else None


def define(
    op: str,
    overload: str,
    signature: str,
    by_key: Mapping[str, Callable[..., Any]],
    fake: Callable[..., Any] | None = None,
) -> Any:
    """The new overload. `by_key` has its implementation for each dispatch key."""
    stem = _stem(op)
    name = stem if overload == "default" else f"{stem}.{overload}"
    library: Any = torch.library.Library("opkiln", "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _libraries[stem, overload] = library
    for key, function in by_key.items():
        library.impl(name, function, key)
    packet = getattr(torch.ops.opkiln, stem)
    packet.__class__, packet.op_name = _Packet, op
    if fake is not None:
        torch.library.register_fake(getattr(packet, overload), fake, lib=library)
    return getattr(packet, overload)


def define_differentiable(
    op: str,
    overload: str,
    signature: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    differentiable: Callable[..., Any],
) -> Any:
    """An overload that calls `differentiable` wherever a derivative or a function transform may follow it.

    `register_autograd` does not work under torch.func, and silently drops forward-mode tangents.
    """

    def with_autograd(*arguments: Any, **keywords: Any) -> Any:
        values = (
            value
            for item in (*arguments, *keywords.values())
            for value in (item if type(item) is list else [item])
        )
        is_recorded = torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)
        if is_recorded or private.forward_mode_is_active():
            return differentiable(*arguments, **keywords)
        with private.below_autograd():
            return defined(*arguments, **keywords)

    by_key = {
        "CompositeExplicitAutograd": kernel,
        "Autograd": with_autograd,
        "FuncTorchDynamicLayerFrontMode": differentiable,
    }
    defined = define(op, overload, signature, by_key, fake)
    return defined


def returns(count: int) -> str:
    return f"({', '.join(['Tensor'] * count)})" if count > 1 else "Tensor"


def _stem(op: str) -> str:
    """PyTorch has its own meaning for these names, and a final underscore is its mark of in place."""
    return f"{op}_op" if op in ("name", "Ellipsis", "NoneType") or op.endswith("_") else op
