"""The name and the signature under which an exported program calls an op. Later releases keep both.

A built-in op is ``opkiln::<op>``, and any other ``opkiln::<op>.of_<package>``. The arguments have the
schema's names. All but the required inputs are optional keywords, so an op may gain arguments that have
defaults.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..core.jobs.space import Options
from ..core.spec.description import Choices, OpSpec
from . import library
from .call import Call, pack

# No name in a schema starts with an underscore. `_numbers` has the values of the inputs that are no tensors.
_OPTIONS = {"dim": "int[]", "keepdim": "bool", "dtype": "ScalarType", "reduction": "str", "reverse": "bool"}
_LAST = {"_numbers": "float[]", "_seed": "Tensor", **{f"_{name}": kind for name, kind in _OPTIONS.items()}}

# By op, overload and signature. A package that is generated and imported again takes over its own.
_current: dict[tuple[str, str, str], "PublicOp"] = {}


class PublicOp:
    """An op in all of its cases."""

    def __init__(self, spec: OpSpec, function: Callable[..., Any], cases: Choices[Any]) -> None:
        self.spec, self.function, self.cases = spec, function, cases
        self.package = function.__module__.rsplit(".", 3)[0]  # the function is three modules below it
        first = next(iter(cases.table))
        choices = zip(cases.names, first if type(first) is tuple else [first], strict=True)
        self._types = {
            **{read.name: "Tensor" for read in spec.inputs},
            **dict.fromkeys(spec.params, "float"),
            **{name: type(choice).__name__ for name, choice in choices},
            **_LAST,
        }
        self._required = sum(read.default is None for read in spec.inputs)
        arguments = [f"{kind}? {_spelled(name)}=None" for name, kind in self._types.items()]
        arguments.insert(self._required, "*")
        signature = f"({', '.join(arguments)}) -> {library.returns(len(spec.results))}"
        self._keywords = [*map(_spelled, self._types)][self._required :]
        overload = "default" if self.package == "opkiln" else f"of_{self.package.replace('.', '_')}"
        while (spec.name, overload, signature) not in _current and library.find(spec.name, overload):
            overload += "_again"
        self.overload, key = library.find(spec.name, overload), (spec.name, overload, signature)
        if self.overload is None and len(self._types) <= library.MOST_ARGUMENTS:
            run = partial(_run_current, key)
            self.overload = library.define_differentiable(spec.name, overload, signature, run, run, run)
        if key in _current:
            _current[key].overload = None  # a program that holds the old op records its own version
        _current[key] = self

    def record(
        self,
        inputs: Sequence[Any],
        seed: Tensor | None,
        params: Sequence[float],
        choices: Sequence[str | bool],
        options: Options,
    ) -> Any:
        """Dynamo traces this."""
        tensors, call = pack(self.spec, inputs, (), options)
        values = [*tensors, *params, *choices, call.numbers, seed]
        values += [getattr(call, name) for name in _OPTIONS]
        keywords = dict(zip(self._keywords, values[self._required :], strict=True))
        return self.overload(*values[: self._required], **keywords)

    def bind(
        self, given: dict[str, Any], call: Call
    ) -> tuple[Any, tuple[Any, ...], tuple[float, ...], Options]:
        """The `TorchOp` with its operands, params and options. A param that is not given has its default."""
        spec, defaults = self.spec, inspect.signature(self.function).parameters
        params, choices = (
            [defaults[name].default if given.get(name) is None else given[name] for name in names]
            for names in (spec.params, self.cases.names)
        )
        operator = self.cases[choices[0] if len(choices) == 1 else tuple(choices)]
        numbers = [*call.numbers, *[0.0] * len(spec.inputs)][: len(spec.inputs)]
        tensors = operator.operands([given.get(read.name) for read in spec.inputs], given.get("_seed"))
        return operator.root, *call._replace(numbers=[*numbers, *map(float, params)]).unpack(spec, tensors)

    def run(self, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """The dispatcher leaves out the arguments that are None."""
        given = dict(zip(self._types, inputs, strict=False))
        given |= {name: keywords[_spelled(name)] for name in self._types if _spelled(name) in keywords}
        options: dict[str, Any] = {name: given.get(f"_{name}") for name in _OPTIONS}
        op, *call = self.bind(given, Call(given["_numbers"], wanted=[], **options))
        results = op.registered(*call)
        return results if len(results) > 1 else results[0]


def named(name: str) -> list[PublicOp]:
    return [*{op.package: op for op in _current.values() if op.spec.name == name}.values()]


def _run_current(key: tuple[str, str, str], /, *inputs: Any, **keywords: Any) -> Any:
    return _current[key].run(inputs, keywords)


def _spelled(name: str) -> str:
    """These two are words of PyTorch's language of signatures."""
    return f"{name}_" if name in ("Ellipsis", "NoneType") else name
