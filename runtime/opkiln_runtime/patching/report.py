"""Says what was swapped, what was left and why, and which calls fell back."""

import re
from collections import defaultdict

from torch.nn import Module

from . import loss
from .forms import Ops, Unrecognised, fallbacks, form_of
from .swapping import named_modules, op_name, recognise


def patch_report(model: Module, ops: Ops) -> str:
    # For each section, the modules' counts by their name without its numbers, their class and a remark.
    sections: dict[str, dict[tuple[str, str, str], int]] = defaultdict(lambda: defaultdict(int))
    for name, module in named_modules("patch_report", model):
        where = re.sub(r"(?<=\.)\d+\b", "*", name) or "(the model)", type(module).__name__
        if form := form_of(module):
            sections["swapped"][*where, op_name(form)] += 1
        if reason := _why_left(module, ops):
            sections["left"][*where, reason] += 1
        for reason, calls in fallbacks.get(module, {}).items():
            sections["calls that fell back"][*where, reason] += calls
    lines = []
    for title in ("swapped", "left", "calls that fell back"):
        rows = sections[title]
        lines.append(f"{title}: {sum(rows.values()) or 'none'}")
        lines += [f"{count:6} {name} ({cls}): {remark}" for (name, cls, remark), count in rows.items()]
    return "\n".join(lines)


def _why_left(module: Module, ops: Ops) -> str | None:
    form = form_of(module)
    try:
        if isinstance(form, loss.Loss):
            is_fused = all(map(form_of, loss.heads_of(module)))
            return None if is_fused else "its head is not fused yet: patch it with fuse_head=True"
        return "not patched yet" if not form and recognise(module, ops) else None
    except Unrecognised as reason:
        return str(reason)
