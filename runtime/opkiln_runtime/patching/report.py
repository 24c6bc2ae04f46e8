"""Says what was swapped and how often it ran, what was left and why, and which calls fell back."""

import re
from collections import Counter
from collections.abc import Iterator

from torch.nn import Module

from . import activations, experts, functions, fused, gated, loss, recurrences
from .forms import Ops, Unrecognised, calls, fallbacks, form_of
from .logits import READ
from .projection import ONEDNN
from .swapping import named_modules, recognise

Row = tuple[str, str, str]  # a module's name without its numbers, its class, and an op or a reason

_IDLE = {
    loss.Head: "its model was never called with labels. A trainer with a head of its own goes round it",
    experts.Experts: "its experts_implementation does not call its gate, or it has only decoded",
}


def patch_report(model: Module, ops: Ops) -> str:
    swapped, runs, left, fell_back = Counter[Row](), Counter[Row](), Counter[Row](), Counter[Row]()
    modules = list(named_modules("patch_report", model))
    covered = {part for _, module in modules for part in _covered_by(module) if part not in calls}
    has_run, notes = any(module in calls for _, module in modules), []
    for name, module in modules:
        where = re.sub(r"(?<=\.)\d+\b", "*", name) or "(the model)", type(module).__name__
        form, counts = form_of(module), calls.get(module, Counter())
        if module not in covered and module not in fused.refusals:
            for op_name in form.op_names if form else ():
                swapped[*where, op_name] += 1
                runs[*where, op_name] += counts[op_name] + _fused_losses(module)
        if reason := _why_left(module, ops, module in covered):
            left[*where, reason] += 1
        fell_back.update({(*where, reason): number for reason, number in fallbacks.get(module, {}).items()})
        if counts[READ]:
            notes.append(
                f"{where[0]}: a caller read the logits, and so they were made, in {_calls(counts[READ])}"
            )
        if has_run and form and type(form) in _IDLE and not (counts[form.op_names[0]] or module in fallbacks):
            notes += [] if module in fused.refusals else [f"{where[0]} has not run: {_IDLE[type(form)]}"]
    if products := sum(calls[module][ONEDNN] for module in model.modules() if module in calls):
        notes.append(f"oneDNN made the matrix products of {_calls(products)}")

    with_runs = {(*row[:2], f"{row[2]}, {_calls(runs[row])}"): number for row, number in swapped.items()}
    lines = [*_section("swapped", with_runs), *(f"note: {note}" for note in dict.fromkeys(notes))]
    return "\n".join([*lines, *_section("left", left), *_section("calls that fell back", fell_back)])


def _calls(number: int) -> str:
    return f"{number} call{'s' * (number != 1)}"


def _section(title: str, rows: dict[Row, int]) -> Iterator[str]:
    yield f"{title}: {sum(rows.values()) or 'none'}"
    yield from (f"{number:6} {name} ({cls}): {remark}" for (name, cls, remark), number in rows.items())


def _covered_by(module: Module) -> Iterator[Module]:
    """The modules whose work is a part of this one's op."""
    form = form_of(module)
    if isinstance(form, (gated.Gated, experts.Experts, functions.Redirected, fused.Fused)):
        yield from (
            child for child in module.children() if isinstance(form_of(child), activations.Activation)
        )
        yield from recurrences.convolutions_of(module)


def _fused_losses(module: Module) -> int:
    """A model's loss runs inside its head's op, where that is fused."""
    if not (isinstance(form_of(module), loss.Owner) and _why_head_is_left(module) is None):
        return 0
    return sum(calls[head]["linear_cross_entropy"] for head in loss.heads_of(module) if head in calls)


def _why_left(module: Module, ops: Ops, is_covered: bool) -> str | None:
    if loss.takes_labels(module):
        return _why_head_is_left(module)
    if form_of(module) or is_covered:
        return fused.refusals.get(module)
    try:
        form = recognise(module, ops)
    except Unrecognised as reason:
        return str(reason)
    return "not patched yet" if form and form.op_names else None


def _why_head_is_left(model: Module) -> str | None:
    try:
        is_fused = all(isinstance(form_of(head), loss.Head) for head in loss.heads_of(model))
    except Unrecognised as reason:
        return str(reason)
    return None if is_fused else "its head is not fused yet: patch it with fuse_head=True"
