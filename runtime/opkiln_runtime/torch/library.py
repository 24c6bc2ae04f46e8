"""Defines overloads in PyTorch's `opkiln` namespace."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .call import SCHEMA

# PyTorch aborts if overloads that share a name and a signature are removed in any order but last to first.
# At exit it removes libraries in that order, so each overload has a library of its own.
_libraries: dict[tuple[str, str], torch.library.Library] = {}


def signature(reads: int, writes: int) -> str:
    operands = ", ".join(f"Tensor? operand{slot}" for slot in range(reads))
    results = f"({', '.join(['Tensor'] * writes)})" if writes > 1 else "Tensor"
    return f"({operands}, {SCHEMA}) -> {results}"


def is_defined(op: str, overload: str) -> bool:
    return (_stem(op), overload) in _libraries


def define(
    op: str,
    overload: str,
    signature: str,
    by_key: Mapping[str, Callable[..., Any]],
    fake: Callable[..., Any] | None = None,
) -> Any:
    """The new overload. `by_key` has its implementation for each dispatch key."""
    stem = _stem(op)
    library: Any = torch.library.Library("opkiln", "FRAGMENT")  # type: ignore[no-untyped-call]
    _libraries[stem, overload] = library
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    library.define(f"{stem}.{overload}{signature}", tags=tags)
    for key, function in by_key.items():
        library.impl(f"{stem}.{overload}", function, key)
    defined = getattr(getattr(torch.ops.opkiln, stem), overload)
    if fake is not None:
        torch.library.register_fake(defined, fake, lib=library)
    return defined


def _stem(op: str) -> str:
    """PyTorch has its own meaning for these names, and a final underscore is its mark of in place."""
    return f"{op}_op" if op in ("name", "Ellipsis", "NoneType") or op.endswith("_") else op
