"""The Python function that stands in for a traced graph: it views the operands, and calls the ops."""

import json
import linecache
import math
import operator
import re
import threading
import warnings
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch

from ..loading import load_text
from ..schema.load import SCHEMA_VERSION
from ..schema.problems import SchemaError
from ..schema.read import NamedText
from . import private
from .axes import Dims, flat, resolved, size_of
from .entry import Context, Entry, Operand, Result
from .names import Names
from .nodes import Array, Value
from .origins import FuseError, Origin
from .rules.rows import HELPERS
from .stages import Call, Stages

_PACKAGE = "fused"
_lock = threading.Lock()


class Graph(NamedTuple):
    """A traced function."""

    name: str
    inputs: Sequence[tuple[str, Any]]  # each with its name: arrays, sizes and other numbers
    outputs: Sequence[Any]
    checks: Sequence[Array]  # of indices, which PyTorch makes


def schema_of(graph: Graph) -> str:
    """As YAML, under a comment that shows the call."""
    from .yaml_text import as_yaml  # a call needs no PyYAML

    program = _Program(
        graph, [(name, item) for name, item in graph.inputs if name and isinstance(item, private.SYMBOLS)]
    )
    if not program.entries:
        return ""
    comment = [f"With ops = {_PACKAGE}.torch, the function is:", *program.body()]
    return "".join(f"# {line}\n" for line in comment) + as_yaml(program.schema())


def function_of(graph: Graph) -> Callable[..., tuple[Any, ...]]:
    """It takes the graph's inputs. A float may come as a tensor of rank 0."""
    program = _Program(graph)
    scope = {**program.constants, "torch": torch, "math": math}
    if program.entries:
        scope["ops"] = _ops(json.dumps(program.schema(), indent=2))
    source = "\n".join([f"def run({', '.join(program.arguments)}):", *program.body(), ""])
    file = f"<fused {graph.name} {zlib.crc32(source.encode()):08x}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for tracebacks
    exec(compile(source, file, "exec"), scope)
    return cast(Callable[..., tuple[Any, ...]], scope["run"])


class _Program:
    def __init__(self, graph: Graph, numbers: Sequence[tuple[str, Any]] | None = None) -> None:
        self._name, self._names = graph.name, Names.for_python()
        self._texts: dict[Array | Value, str] = {}
        self._symbols: dict[Any, str] = {}
        self._assigned: dict[str, str] = {}  # the variable that holds each expression
        self._returned = {array for output in graph.outputs for array in _bases(output)}
        self._lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.entries: list[Entry] = []
        self.arguments = [self._take(*item) for item in graph.inputs]
        arrays = [item for _, item in graph.inputs if isinstance(item, Array)]
        for array in reversed(arrays):
            for index, size in enumerate(array.shape):
                self._symbols |= dict.fromkeys(private.forms_of(size), f"{self._texts[array]}.size({index})")
        self._may_be_permuted = not all(array.is_in_order for array in arrays)
        self._stages = Stages([output for output in graph.outputs if isinstance(output, Array)])
        self._context = Context(self._key, self._stages.is_read_once, numbers)
        self._op_names = Names.for_ops(len({*map(id, self._stages.calls.values())}))
        for check in graph.checks:
            self._text(check)
        self._lines.append(f"return ({''.join(f'{self._text(item)}, ' for item in graph.outputs).strip()})")

    def body(self) -> list[str]:
        return [f"    {line}" for line in self._lines]

    def schema(self) -> dict[str, Any]:
        ops = {entry.name: entry.fields() for entry in self.entries}
        helpers = {name: fields for name, fields in HELPERS.items() if f"{name}(" in str(ops)}
        return {"schema_version": SCHEMA_VERSION, "package": _PACKAGE, "ops": ops | helpers}

    def _take(self, wish: str, item: Any) -> str:
        name = self._names.new(wish, "x" if isinstance(item, Array) else "n")
        if isinstance(item, Array):
            self._texts[item] = name
        elif isinstance(item, private.SYMBOLS):
            text = f"float({name})" if isinstance(item, torch.SymFloat) else name
            self._symbols |= dict.fromkeys(private.forms_of(item), text)
        return name

    def _text(self, item: Any) -> str:
        if isinstance(item, Array):
            if item not in self._texts:
                self._texts[item] = self._computed(item)
            return self._texts[item]
        if isinstance(item, private.SYMBOLS):
            return private.python_text(item, self._symbols)
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(self._text, item))}]"
        if isinstance(item, torch.device) or (isinstance(item, float) and not math.isfinite(item)):
            return repr(str(item)) if isinstance(item, torch.device) else f"float('{item}')"
        return repr(item)

    def _computed(self, array: Array) -> str:
        if array.stage:
            value = array.stage[array.index]
            if value not in self._texts:
                self._call(self._stages.calls[value])
            return self._texts[value]
        if array.function is operator.getitem:
            return "{}[{}]".format(*map(self._text, array.args))
        name = self._names.new(array.name, "t")
        if array.function is None:
            self.constants[name] = array.constant
            return name
        arguments = [*map(self._text, array.args), *(f"{k}={self._text(v)}" for k, v in array.kwargs.items())]
        text = f"{private.path_of(array.function)}({', '.join(arguments)})"
        if array in self._returned or private.is_random(array.function) or text not in self._assigned:
            self._assigned[text] = name
            self._lines.append(f"{name} = {text}")
        return self._assigned[text]

    def _key(self, array: Array) -> Hashable:
        """Random numbers that the kernel may draw itself are not computed just to be compared."""
        return array if array.function is torch.rand else self._text(array)

    def _call(self, call: Call) -> None:
        entry = Entry(self._op_names.new(self._name, "fused"), call, self._context)
        self.entries.append(entry)
        detached = entry.detached()
        arguments = [
            self._operand(operand, call.results[0].device, operand.leaf.array in detached)
            for operand in entry.operands.values()
        ]
        arguments += [f"{name}={self._param(value)}" for name, value in entry.params.values()]
        arguments += [f"dim={entry.dim}"] * entry.takes_dim
        arguments += [f"reduction={call.reduction!r}"] * bool(call.reduction)
        names = [self._names.new(value.node.name, "y") for value in call.results]
        line = f"{', '.join(names)} = ops.{entry.name}({', '.join(arguments)})"
        device = call.results[0].device.type
        if entry.has_product and entry.is_autocast:  # the factors have been cast already
            line = f"with torch.autocast({device!r}, enabled=False): {line}"
        self._lines.append(line)
        for name, result, value in zip(names, entry.results, call.results, strict=True):
            self._texts[value] = name
            if (text := self._finished(name, result, value)) != name:
                self._lines.append(f"{name} = {text}")

    def _param(self, value: Any) -> str:
        """Under a compiler a size is symbolic, and a param must be a number."""
        text = self._text(value)
        is_plain = not private.symbols(value) or re.fullmatch(r"float\(\w+\)", text)
        return text if is_plain else f"{'int' if isinstance(value, torch.SymInt) else 'float'}({text})"

    def _operand(self, operand: Operand, device: torch.device, is_detached: bool) -> str:
        array = operand.leaf.array
        text = self._text(array) + ".detach()" * is_detached
        if array.device != device:  # PyTorch lets a tensor of rank 0 stay on the CPU
            text += f".to({self._text(device)})"
        text = self._viewed(text, operand.leaf.dims, operand.dims)
        if operand.expanded and operand.expanded != operand.dims:
            text += f".expand({self._text([*map(size_of, operand.expanded)])})"
        return text

    def _finished(self, name: str, result: Result, value: Value) -> str:
        text = self._viewed(name, result.dims, value.dims)
        if result.dtype != value.dtype:
            text += f".to({value.dtype})"
        is_permuted = self._may_be_permuted or re.search(
            r"permute|transpose|aten\.t\.", "".join([*self._lines, text])
        )
        if is_permuted and value.order and value.order == tuple(sorted(value.order)):
            text += ".contiguous()"
        if result.name and result.dtype.is_floating_point and not result.has_gradient:
            text += ".detach()"  # the op's other results have one
        return text

    def _viewed(self, text: str, old: Dims, new: Dims) -> str:
        old, new = tuple(map(resolved, old)), tuple(map(resolved, new))
        if flat(old) != flat(new):
            if sorted(map(_identities, old)) != sorted(map(_identities, new)):
                apart = tuple((axis,) for axis in flat(old))
                ordered = self._viewed(
                    self._viewed(text, old, apart), apart, tuple((axis,) for axis in flat(new))
                )
                return self._viewed(ordered, tuple((axis,) for axis in flat(new)), new)
            places = {dim: [at for at, other in enumerate(old) if other == dim] for dim in old}
            return f"{text}.permute({[places[dim].pop(0) for dim in new]})"
        for method, shorter, longer in (("unsqueeze", old, new), ("squeeze", new, old)):
            for at, dim in enumerate(longer):
                if not dim and shorter == longer[:at] + longer[at + 1 :]:
                    return f"{text}.{method}({at})"
        return text if old == new else f"{text}.reshape({self._text([*map(size_of, new)])})"


def _bases(item: Any) -> Iterator[Array]:
    """An array, and those whose memory it may share. Two results that are only equal must not share any."""
    if isinstance(item, Array):
        yield item
        yield from _bases(item.args[0] if item.args else None)


def _identities(dim: Sequence[object]) -> list[int]:
    return [*map(id, dim)]


@lru_cache(maxsize=1024)
def _ops(schema: str) -> Any:
    """The PyTorch functions of a schema. A new trace mostly gives the schema of an earlier one."""
    try:
        with _lock, warnings.catch_warnings(action="ignore", category=UserWarning):
            return load_text(NamedText("fused.json", schema)).torch
    except SchemaError as error:
        raise FuseError(error.problems[0].message, Origin("it")) from error
