"""Draws an op's value, gradient and error."""

from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from opkiln_runtime.core.spec.dtypes import DType

from .arithmetic import Array
from .check import cases as checks
from .domains import domain_of
from .measure import HELD_UP_TO, stored
from .point_check import PointCheck
from .running import Runner
from .subjects import Subject

_SHOWN = 6  # values are drawn for inputs up to this size
_OFF_THE_CHART = 1e9  # ULP
_OTHER_INPUTS = 0.75


def draw(
    package: ModuleType, subject: Subject, dtype: DType, device: str, xp: ModuleType, path: Path
) -> None:
    figure = Figure(figsize=(14, 4.2), layout="constrained")
    figure.suptitle(f"{subject.label}, {dtype.name} on {device}")
    values, gradients, errors = panels = figure.subplots(1, 3)
    with np.errstate(all="ignore"):
        fill = _along_input if subject.is_elementwise else _by_width
        fill(Runner(package, xp, subject.in_precision(dtype), dtype), values, gradients, errors)
    errors.set_yscale("symlog", linthresh=1)
    errors.set_ylim(bottom=0)
    for panel, title in zip(
        panels, ("value", "gradient" if subject.grads else "state", "error"), strict=True
    ):
        panel.set_title(title)
        panel.grid(alpha=0.3)
        if panel.lines:
            panel.legend(fontsize="small")
    figure.savefig(path, dpi=110)


def _along_input(runner: Runner, values: Any, gradients: Any, errors: Any) -> None:
    subject, dtype = runner.subject, runner.dtype
    name = subject.inputs[0].name if subject.grads else "grad"
    sizes = np.geomspace(1e-6, HELD_UP_TO, 400)
    x = np.unique(stored([*np.linspace(-_SHOWN, _SHOWN, 601), *sizes, *-sizes], dtype))
    columns = {item.name: np.full(len(x), _OTHER_INPUTS) for item in subject.inputs} | {name: x}
    for item in subject.inputs:
        if domain := domain_of(item, dtype):
            columns[item.name] = np.clip(columns[item.name], domain.low, domain.high)
    x = columns[name]
    columns |= {
        grad.value: np.full(len(x), float(flag))
        for grad, flag in zip(subject.grads, subject.differentiable, strict=False)
    }
    points = PointCheck(subject, dtype, subject.settings[0], columns)
    arrays = points.run(runner)[""]
    points.settle()
    shown = abs(x) <= _SHOWN
    for index, (quantity, got) in enumerate(zip(subject.quantities, arrays, strict=True)):
        curve, colour = points.curve(index, got), f"C{index}"
        panel = values if index < (len(subject.results) if subject.grads else 1) else gradients
        panel.plot(x[shown], curve.expected[shown], color=colour, linewidth=5, alpha=0.25, label="exact")
        panel.plot(x[shown], got[shown], color=colour, linewidth=1, label=quantity)
        errors.plot(x, np.fmin(curve.error, _OFF_THE_CHART), ".", color=colour, markersize=3, label=quantity)
        errors.plot(x, np.fmin(curve.limit, _OFF_THE_CHART), color=colour, linewidth=0.7, label="its limit")
    errors.set_xscale("symlog", linthresh=1e-2)
    errors.set_xticks([-1e4, -1e2, -1, 0, 1, 1e2, 1e4])
    errors.set_ylabel("ULP")
    for panel in (values, gradients, errors):
        panel.set_xlabel(f"{name} (other inputs {_OTHER_INPUTS})" if len(subject.inputs) > 1 else name)


def _by_width(runner: Runner, values: Any, gradients: Any, errors: Any) -> None:
    """Results against the first input in one batch, and the worst error of each batch."""
    subject = runner.subject
    cases = [case for case in checks(subject, runner.dtype) if not isinstance(case, PointCheck)]
    name = subject.first.name
    x: Array = cases[0].batch.inputs[name]
    for index, got in enumerate(cases[0].run(runner)[""]):
        if got.shape in (x.shape, x.shape[:-1]):
            panel = values if index < len(subject.results) else gradients
            along, label = (x, name) if got.shape == x.shape else (x.max(-1), f"the row's largest {name}")
            style = {"color": f"C{index}", "markersize": 2, "label": subject.quantities[index]}
            panel.plot(along.ravel(), got.ravel(), ".", **style)
            panel.set_xlabel(label)
    found = [case.findings(runner) for case in cases]
    for index, quantity in enumerate(subject.quantities):
        shares = [max((f.share for f in each if f.quantity == quantity), default=np.nan) for each in found]
        errors.plot(np.minimum(shares, _OFF_THE_CHART), "o", color=f"C{index}", label=quantity)
    errors.axhline(1, color="black", linewidth=0.7, label="the limit")
    labels = [case.batch.description.removeprefix("shape ") for case in cases]
    errors.set_xticks(range(len(cases)), labels, rotation=40, ha="right", fontsize="xx-small")
    errors.set_ylabel("share of the limit")
