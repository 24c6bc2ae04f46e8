"""Lists, tuples and dicts of arrays, to any depth."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np

from .traced import Traced

Path = tuple[Any, ...]

_USUAL_LEAVES = (Traced, np.ndarray)  # tested first, because `isinstance(x, Mapping)` is slow


def listed(tree: Any) -> Any:
    """Makes a list of an iterator or of a dict's values, and leaves any other tree as it is."""
    return list(tree) if type(tree) is not list and isinstance(tree, Iterator | ValuesView) else tree


def are_leaves(values: Iterable[Any]) -> bool:
    for value in values:  # noqa: SIM110 - a generator would cost more than the check
        if not isinstance(value, _USUAL_LEAVES):
            return False
    return True


def items(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf with the keys that lead to it. None is a leaf too."""
    if isinstance(tree, _USUAL_LEAVES):
        yield path, tree
    elif type(tree) is not list and isinstance(tree, Mapping):
        for key, branch in tree.items():
            yield from items(branch, (*path, key))
    elif isinstance(tree, list | tuple):
        for index, branch in enumerate(tree):
            yield from items(branch, (*path, index))
    else:
        yield path, tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, _USUAL_LEAVES):
        return function(tree)
    if type(tree) is list:
        return [map_leaves(function, branch) for branch in tree]
    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, dict) else {}  # a subclass of dict keeps its class
        for key, branch in tree.items():
            mapped[key] = map_leaves(function, branch)
        return mapped
    if isinstance(tree, list | tuple):
        branches = [map_leaves(function, branch) for branch in tree]
        make = getattr(tree, "_make", list if isinstance(tree, list) else tuple)
        return make(branches)
    return function(tree)


def present(tree: Any) -> list[Any]:
    """The leaves that are not None."""
    return [leaf for _, leaf in items(tree) if leaf is not None]


def refill(tree: Any, leaves: Iterable[Any]) -> Any:
    """The same tree, with `leaves` for those that are not None."""
    remaining = iter(leaves)
    return map_leaves(lambda leaf: None if leaf is None else next(remaining), tree)
