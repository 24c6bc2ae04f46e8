"""Splits a formula's text into its lines, so that none is lost to a comment or read apart from its start."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import limits
from .document import DataNode
from .problems import Report

STRING = r""""[^"\n]*"|'[^'\n]*'"""
_LAYOUT = re.compile(rf"{STRING}|#[^\n]*|\\ *\n|[][(){{}}\n]")
_KEYWORD = r"(?:if|else|and|or|not)\b"
_ENDS_UNFINISHED = re.compile(rf"(?:[-+*/<>=]|\b{_KEYWORD})$")
_STARTS_MIDWAY = re.compile(r"[*/<>=]|!=|(?:if|else|and|or)\b")
_TARGET = re.compile(r"(\w+)\s*=(?!=)")
_TWO_WORDS = re.compile(rf"\b(?!{_KEYWORD})[A-Za-z]\w*[.:]? +(?!{_KEYWORD})[A-Za-z]")


class RawLine(NamedTuple):
    """One line. Comments and inner line breaks are spaces, so that every character keeps its offset."""

    node: DataNode
    start: int  # in the node's text
    text: str
    indent: int


def split_lines(items: Sequence[DataNode], report: Report) -> list[RawLine]:
    lines: list[RawLine] = []
    for raw in itertools.chain.from_iterable(_raw_lines(item, report) for item in items):
        if lines and _continues(lines, raw, report):
            last = lines.pop()
            raw = last._replace(text=last.text.ljust(raw.start - last.start) + raw.text)
        lines.append(raw)
        if len(lines) > limits.FORMULA_LINES or len(raw.text) > limits.LINE_CHARACTERS:
            break  # the parser refuses these
    return lines


def _raw_lines(node: DataNode, report: Report) -> Iterator[RawLine]:
    """As in Python, a line goes on inside brackets and after a backslash."""
    text = str(node.value).replace("\r\n", " \n").replace("\r", "\n")
    open_brackets = 0

    def flatten(match: re.Match[str]) -> str:
        nonlocal open_brackets
        token = match[0]
        open_brackets += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token[0] == "#":
            _check_comment(node, match, report)
        is_blank = token[0] in "#\\" or (token == "\n" and open_brackets > 0)
        return " " * len(token) if is_blank else token

    for line in re.finditer(r"^([^\S\n]*)(\S.*)", _LAYOUT.sub(flatten, text), re.MULTILINE):
        yield RawLine(node, line.start(2), line[2].rstrip(), len(line[1].expandtabs()))


def _check_comment(node: DataNode, comment: re.Match[str], report: Report) -> None:
    """YAML joins the lines under `>` and inside quotes. Only prose may so become part of a comment."""
    text = comment.string
    words = re.compile(r"\S+").finditer(text, *comment.span())
    for _, group in itertools.groupby(words, key=lambda word: node.locate(word.start()).line):
        line = list(group)
        joined = text[line[0].start() : line[-1].end()].partition("#")[0].strip()
        lone_word = re.fullmatch(r"([A-Za-z]\w*)\W?", joined)
        is_prose = (
            not re.search(rf"\b{lone_word[1]}\b", text[: comment.start()])
            if lone_word
            else _TWO_WORDS.search(joined)
        )
        if joined and not is_prose:
            message = 'YAML joins this line to the comment above it; write the formula under "|"'
            report(node.locate(line[0].start()), message)
            return


def _continues(lines: Sequence[RawLine], raw: RawLine, report: Report) -> bool:
    """Whether `raw` continues the last of the lines."""
    last, text = lines[-1], raw.text
    can_join = raw.node is last.node
    if _ENDS_UNFINISHED.search(last.text) or _STARTS_MIDWAY.match(text):
        return can_join
    if text[0] not in "+-":
        return False
    assignment = _TARGET.match(last.text)
    if not assignment:
        return can_join
    # After an assignment, a sign may also begin the formula's result.
    target = re.compile(rf"\b{assignment[1]}\b")
    is_indented = can_join and raw.indent > last.indent
    is_unary = re.match(r"-\S", text) is not None
    is_new = sum(len(target.findall(line.text)) for line in lines) == 1
    if text[0] == "-" and target.search(text) and (is_unary or is_new or not is_indented):
        return False
    if not (is_indented or is_unary):
        message = (
            f'this line starts with "{text[0]}" and may continue the one above; put that whole expression'
            " in brackets, or write a negation with no space after its sign"
        )
        report(raw.node.locate(raw.start), message)
    return is_indented
