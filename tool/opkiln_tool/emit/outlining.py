"""Cuts a long run of C++ assignments into chunks, each of which a compiler may take as a function.

Register allocation takes more than linear time in a function's length, so that length is bounded.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..graph.nodes import DType
from .printer import Assignment

_CHUNK_LINES = 128


class Chunk(NamedTuple):
    name: str
    lines: list[Assignment]
    results: list[str]  # what it returns to the code after it


def split(lines: Sequence[Assignment], uses: Iterable[str], names: Iterator[str]) -> list[Assignment | Chunk]:
    """Code that gives the variables in the expressions `uses` the values that `lines` give them.

    The last lines are in no chunk, so a compiler can drop a chunk whose results they do not need.
    """
    runs = [lines[max(end - _CHUNK_LINES, 0) : end] for end in range(len(lines), 0, -_CHUNK_LINES)][::-1]
    if len(runs) < 3 or any(line.node.dtype in (DType.EXACT, DType.BITS) for line in lines):
        return list(lines)
    read = [_variables(line.text for line in run) for run in runs]
    read[-1] |= _variables(uses)
    last_reader = {name: number for number, variables in enumerate(read) for name in variables}
    returned: dict[str, Assignment] = {}  # how later code gets each result back

    def with_inputs(number: int) -> list[Assignment]:
        return [*(returned[name] for name in read[number] if name in returned), *runs[number]]

    chunks = []
    for number, run in enumerate(runs[:-1]):
        chunk = Chunk(next(names), with_inputs(number), [])
        for line in run:
            if last_reader.get(line.name, number) > number:
                result, text = line.name, f"{chunk.name}[{len(chunk.results)}]"
                if line.node.is_condition:  # a chunk returns numbers
                    result, text = f"where({result}, num(1.0), num(0.0))", f"{text} != num(0.0)"
                chunk.results.append(result)
                returned[line.name] = line._replace(text=text)
        chunks.append(chunk)
    return [*chunks, *with_inputs(len(chunks))]


def _variables(texts: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys(word for text in texts for word in re.findall(r"\w+", text))
