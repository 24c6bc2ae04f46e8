"""What the traced tensors hold, so that a write to one shows in all of its views."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from . import origins, private
from .nodes import Array, Value
from .origins import FuseError, Origin
from .rules import RULES
from .rules.views import written_through
from .values import leaf, step


@dataclass(eq=False)
class Memory:
    """A view has a `base`, and is worked out again whenever it is read."""

    value: Value | Array | None = None
    base: Memory | None = None
    function: Any = None
    args: Sequence[Any] = ()
    origin: Origin = field(default_factory=origins.current.get)
    like: Any = None  # a fake tensor
    name: str = ""
    is_argument: bool = False
    is_untracked: bool = False  # it was made inside `no_grad`

    @property
    def root(self) -> Memory:
        return self.base.root if self.base else self

    def read(self) -> Value:
        if not self.base:
            assert self.value
            return leaf(self.value) if isinstance(self.value, Array) else self.value
        base = self.base.read()
        with origins.at(self.origin):
            value: Value = RULES[private.name_of(self.function)](self.like, base, *self.args)
            if value.node is not base.node:
                value.node.name = value.node.name or self.name
            if self.is_untracked:
                return step("stop_gradient(a)", value)
        return replace(value, array=self.viewed(base.array)) if base.array else value

    def viewed(self, array: Array) -> Array:
        return array.view([*self.like.shape], self.function, *private.positional(self.function, self.args))

    def write(self, value: Value) -> None:
        if self.is_argument:
            raise FuseError(
                "it writes to an argument, a parameter or a buffer; compute a new tensor, and return it"
            )
        if not self.base:
            self.value = value
        else:
            self.base.write(
                written_through(private.name_of(self.function), self.base.read(), value, *self.args)
            )
