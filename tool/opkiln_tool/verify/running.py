"""Calls the compiled kernels as a user would, on one device."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from opkiln_runtime.core.dispatch.array_launcher import ArrayLauncher
from opkiln_runtime.core.spec.dtypes import DType

from ..schema.model import Optimizer
from .arithmetic import Array
from .draws import SEED
from .subjects import Subject

Function = Callable[..., Any]


def find_device(name: str) -> ModuleType:
    """The array module of a device. Raises LookupError, with the reason, if it is not present."""
    if name == "cpu":
        return np
    try:
        import cupy

        count = cupy.cuda.runtime.getDeviceCount()
    except ImportError:
        raise LookupError("CuPy is not installed") from None
    except RuntimeError as error:
        raise LookupError(f"CuPy finds no GPU ({error})") from None
    if not count:
        raise LookupError("CuPy finds no GPU")
    module: ModuleType = cupy
    return module


def _host(array: Array) -> Array:
    return None if array is None else np.asarray(array.get() if hasattr(array, "get") else array, np.float64)


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _flat(forward: Function, backward: Function, count: int) -> tuple[Function, Function]:
    """A recurrence's functions, with its `count` states after the inputs and after the results."""

    def packed(arrays: Sequence[Any]) -> Any:
        return None if all(x is None for x in arrays) else tuple(arrays) if len(arrays) > 1 else arrays[0]

    def flat_forward(*arrays: Any, **options: Any) -> tuple[Any, ...]:
        results, lasts = forward(
            *arrays[:-count], state=packed(arrays[-count:]), return_state=True, **options
        )
        return *_listed(results), *_listed(lasts)

    def flat_backward(*arguments: Any, **options: Any) -> Any:
        *arrays, grads = arguments
        states = {"state": packed(arrays[-count:]), "grad_state": packed(grads[-count:])}
        grad = grads[:-count] if len(grads) > count + 1 else grads[0]
        return backward(*arrays[:-count], grad, **states, **options)

    return flat_forward, flat_backward


@dataclass(frozen=True)
class Runner:
    package: ModuleType
    xp: ModuleType
    subject: Subject
    dtype: DType

    def routes(
        self, inputs: Mapping[str, Array], grads: Sequence[Array], settings: Mapping[str, Any]
    ) -> dict[str, list[Array]]:
        """Every quantity as float64: from plain calls, under "", and from the tape. None if it is absent."""
        if isinstance(self.subject.entry, Optimizer):
            return {"": self._update(self.subject.entry, inputs, dict(settings))}
        if self.subject.is_linear:
            return self._between_products(inputs, grads, settings)
        import opkiln

        subject, name = self.subject, self.subject.entry.name
        options = {**settings, **subject.choices, **({"seed": SEED} if subject.is_random else {})}
        forward, backward = getattr(self.package, name), getattr(self.package, f"{name}_backward")
        if subject.states:
            forward, backward = _flat(forward, backward, len(subject.states))
        real = subject.arithmetic(self.dtype)
        arrays = {
            key: self._put(x, real if key in subject.states else self.dtype) for key, x in inputs.items()
        }
        direct = _listed(forward(*arrays.values(), **options))
        if not subject.differentiated:
            return {"": list(map(_host, direct))}
        incoming = self._incoming(grads)
        grad = incoming if len(incoming) > 1 else incoming[0]
        direct += _listed(backward(*arrays.values(), grad, **options))

        floats = [item.name for item in subject.floats]
        sources = {
            key: opkiln.Tensor(arrays[key], requires_grad=True) for key in floats if arrays[key] is not None
        }
        with opkiln.GradientTape() as tape:
            results = forward(*(arrays | sources).values(), **options)
            target, upstream = results, grad
            if len(incoming) > 1:  # a tape takes one target; this one hands each result its gradient exactly
                pairs = zip(results, incoming, strict=True)
                target, upstream = sum((y * g).sum() for y, g in pairs if g is not None), None
        found = dict(zip(sources, tape.gradient(target, list(sources.values()), grad=upstream), strict=True))
        taped = [result.data for result in _listed(results)]
        for key in floats:
            unreached = None if arrays[key] is None else np.zeros(arrays[key].shape)
            taped.append(unreached if found.get(key) is None else found[key].data)
        return {"": list(map(_host, direct)), "on the tape": list(map(_host, taped))}

    def _between_products(
        self, inputs: Mapping[str, Array], grads: Sequence[Array], settings: Mapping[str, Any]
    ) -> dict[str, list[Array]]:
        """The kernels of an op over `linear`, on chosen logits, since a product would spread their NaN."""
        subject = self.subject
        op = importlib.import_module(f"{self.package.__name__}._ops.{subject.entry.name}")._OP
        choices = tuple(subject.choices.values())
        rows = (op[choices if len(choices) > 1 else choices[0]] if choices else op).steps[0].rows
        spec, arrays = rows.spec, [self._put(values, self.dtype) for values in inputs.values()]
        arrays += [None] * (len(rows.reads) - len(arrays))
        params = [settings[name] for name in spec.params]
        options = (
            {"sizes": tuple(int(settings[name]) for name in spec.size_params)} if spec.size_params else {}
        )
        options |= {"reduction": settings["reduction"]} if spec.loss else {}
        written = _listed(rows.saving.runner(ArrayLauncher).run(tuple(arrays), params, None, **options))
        results, residuals = written[: len(rows.writes)], written[len(rows.writes) :]
        routes = {"": (rows.backward, []), "with saved values": (rows.saving.backward, residuals)}
        found = {}
        for route, (backward, saved) in routes.items():
            operands = (*arrays, *self._incoming(grads), *saved)
            gradients = (
                backward.runner(ArrayLauncher).run(operands, params, None, **options)
                if subject.differentiated
                else ()
            )
            found[route] = [*map(_host, [*results, *_listed(gradients)])]
        return found

    def _incoming(self, grads: Sequence[Array]) -> tuple[Array, ...]:
        triples = zip(grads, self.subject.dtypes(self.dtype), self.subject.differentiable, strict=False)
        return tuple(self._put(values if flag else None, dtype) for values, dtype, flag in triples)

    def _put(self, values: Array, dtype: DType) -> Array:
        if values is None:
            return None
        return self.xp.asarray(np.array(values, dtype if values.dtype.kind == "f" else None, order="C"))

    def _update(self, rule: Optimizer, inputs: Mapping[str, Array], settings: dict[str, Any]) -> list[Array]:
        param, step = self._put(inputs["p"], self.dtype), settings.pop("step")
        if not rule.uses("stochastic_rounding"):  # the reference rounds to the nearest number
            settings["stochastic_rounding"] = False
        optimizer = getattr(self.package.optim, rule.name)([param], **settings, **self.subject.choices)
        state = {
            f"state.{name}.0": inputs[name].astype(self.subject.arithmetic(self.dtype)) for name in rule.state
        }
        optimizer.load_state_dict(optimizer.state_dict() | state | {"step.0": np.array(step - 1)})
        optimizer.step([self._put(inputs["grad"], self.dtype)])
        after = optimizer.state_dict()
        return [_host(param), *(_host(after[key]) for key in state)]
