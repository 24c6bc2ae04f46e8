"""The headers in include/, which hold the kernels' loops and maths."""

import os
from functools import cache
from pathlib import Path

from ..cache.store import fingerprint

INCLUDE = Path(__file__).with_name("include")


@cache
def read(target: str) -> dict[str, bytes]:
    """The headers that a target's kernels may include, by the names under which they do."""
    other = "cuda" if target == "cpu" else "cpu"
    found = {}
    for parent, folders, files in os.walk(INCLUDE):
        folders[:] = [name for name in folders if name != other]
        prefix = parent[len(str(INCLUDE)) + 1 :]
        for name in files:
            with open(f"{parent}/{name}", "rb") as file:  # noqa: PTH123 - pathlib is slow for a first call
                found[f"{prefix}/{name}".lstrip("/")] = file.read()
    return dict(sorted(found.items()))


@cache
def digest(target: str) -> str:
    return fingerprint(*read(target), *read(target).values())
