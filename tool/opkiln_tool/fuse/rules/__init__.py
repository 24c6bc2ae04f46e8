"""How each of ATen's operations is said in a formula.

A rule takes the call's result as a fake tensor, and then its arguments in the order of ATen's schema, with a
`Value` for each tensor. It gives a `Value` for each result.
"""

from collections.abc import Callable
from typing import Any

from . import elementwise, rows, views
from .decompositions import decomposition

RULES: dict[str, Callable[..., Any]] = {**elementwise.RULES, **rows.RULES, **views.RULES}

__all__ = ["RULES", "decomposition"]
