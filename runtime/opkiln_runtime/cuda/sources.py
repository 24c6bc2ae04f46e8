"""What planning needs to know of a kernel's text."""

import re
from functools import cache
from typing import NamedTuple

from ..job import Source


class Outline(NamedTuple):
    terms: int  # the most reductions that one pass makes at once
    unread: frozenset[int]  # operands that it ignores, and which therefore make no difference to its variant


@cache
def outline(source: Source) -> Outline:
    text = (source.folder / "_cuda" / f"{source.stem}.cu").read_text(encoding="utf-8")
    found = re.search(rf"^#ifdef OK_ENTRY_{source.entry.name}$(.*?)^#endif", text, re.MULTILINE | re.DOTALL)
    if found is None:  # one of the runtime's own, in plumbing.h
        return Outline(1, frozenset())
    terms = [reducers.count(",") + 1 for reducers in re.findall(r"\.reduce<([^>]*)>", found[1])]
    read = map(int, re.findall(r"\.(?!param<)\w+<(\d+)>\(\)", found[1]))
    return Outline(max(terms, default=1), frozenset(range(source.reads)).difference(read))
