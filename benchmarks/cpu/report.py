"""Turns the measurements into the docs' tables and plot."""

import platform
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import opkiln as ok
from opkiln_runtime.core.backends.cpu import compiler

Result = dict[str, Any]
Sizes = Mapping[str, Sequence[Result]]

ROOT = Path(__file__).parent.parent.parent
PEERS = {"eager": "PyTorch eager", "compile": "torch.compile", "jax": "jax.jit"}
COLUMNS = {"opkiln": "opkiln", "bridge": "bridge", **PEERS, "numpy": "numpy"}
SIZES = {"1K": "1K elements", "256K": "256K to 1M elements", "16M": "16M elements"}
# Ops that PyTorch runs as several kernels, or slowly.
FUSED = ["rope", "rope_interleaved", "norm_rope", "packed_glu", "dropout", "dropout_add_norm"]
FUSED += ["group_norm", "group_norm_channels_last", "quantize"]


def ratio(result: Result, ours: str = "opkiln", peers: Iterable[str] = PEERS) -> float:
    times = result["times"]
    return min(times[name] for name in peers if name in times) / times[ours]


def _held(results: Iterable[Result]) -> list[Result]:
    """Training pays for both directions and inference for the forward. Nothing pays for a backward alone."""
    return [result for result in results if result["direction"] != "backward"]


def _is_lost(value: float) -> bool:
    return round(value, 2) < 1


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def machine(*libraries: str) -> str:
    info = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", info.read_text())) if info.exists() else {}
    name = facts.get("model name", platform.machine())
    if "cpu family" in facts:
        name += f", family {facts['cpu family']} model {facts['model']}"
    versions = ", ".join(f"{title} {version(_LIBRARIES[title])}" for title in libraries or _LIBRARIES)
    return f"{name} ({ok.cpu_info()}); {compiler.version()}; Python {platform.python_version()}, {versions}."


_LIBRARIES = {"NumPy": "numpy", "PyTorch": "torch", "JAX": "jax"}


def summary(sizes: Sizes, brief: bool = False) -> str:
    rows = []
    for size, results in sizes.items():
        for ours in [name for name in ("opkiln", "bridge") if name in results[0]["times"]]:
            ratios = [ratio(result, ours) for result in _held(results)]
            figures = f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"
            lost = f"{sum(map(_is_lost, ratios))} of {len(ratios)}"
            rows.append(
                [SIZES[size], "NumPy" if ours == "opkiln" else "PyTorch", *figures, *[lost] * (not brief)]
            )
    return table(
        ["size", "our arrays", "geometric mean", "least", *["rows that a peer wins"] * (not brief)], rows
    )


def fused(sizes: Sizes) -> str:
    columns = [(size, dtype) for size in ("256K", "16M") for dtype in ("float32", "bfloat16")]
    # An op's last direction is forward plus backward, if it has a gradient.
    last = {(r["op"], size, r["dtype"]): r for size in sizes for r in sizes[size] if not r["shape"]}
    rows = [
        [op, *(f"{ratio(last[op, *column], peers=['eager', 'compile']):.2f}" for column in columns)]
        for op in FUSED
    ]
    return table(["op", *map(" ".join, columns)], rows)


def _label(result: Result) -> list[str]:
    name = ", ".join(filter(None, [result["op"], result["shape"]]))
    return [name, result["dtype"], result["direction"].replace("both", "forward + backward")]


def _ratios(result: Result) -> list[str]:
    return [f"{ratio(result, ours):.2f}" if ours in result["times"] else "" for ours in ("opkiln", "bridge")]


def losses(sizes: Sizes) -> str:
    """The held rows that a peer wins."""
    rows = [
        [
            size,
            *_label(result),
            PEERS[min(PEERS.keys() & result["times"], key=result["times"].get)],
            *_ratios(result),
        ]
        for size, results in sizes.items()
        for result in _held(results)
        if any(_is_lost(float(cell)) for cell in _ratios(result) if cell)
    ]
    head = ["size", "op", "dtype", "direction", "best peer", "ratio", "bridge's ratio"]
    return table(head, rows) if rows else "No peer wins a forward, or a forward plus backward."


def details(sizes: Sizes) -> str:
    sections = []
    for size, results in sizes.items():
        columns = [name for name in COLUMNS if any(name in result["times"] for result in results)]
        ratios = ["ratio", "bridge's ratio"][: 1 + ("bridge" in columns)]
        rows = [
            [
                *_label(result),
                *(_microseconds(result["times"].get(name)) for name in columns),
                *_ratios(result)[: len(ratios)],
            ]
            for result in results
        ]
        head = ["op", "dtype", "direction", *(COLUMNS[name] for name in columns), *ratios]
        sections.append(f"## {SIZES[size]}\n\n{table(head, rows)}")
    return "\n\n".join(sections)


def _microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:.{int(seconds < 1e-4)}f}"


def plot(sizes: Sizes, path: Path) -> None:
    from matplotlib.figure import Figure

    ops = list(dict.fromkeys(result["op"] for results in sizes.values() for result in results))
    figure = Figure(figsize=(11, 8), layout="constrained")
    panels = figure.subplots(1, len(sizes), sharey=True)
    for panel, (size, results) in zip(panels, sizes.items(), strict=True):
        for dtype, colour in (("float32", "tab:blue"), ("bfloat16", "tab:orange")):
            for forward, marker in ((True, "x"), (False, "o")):
                chosen = [
                    r for r in _held(results) if (r["dtype"], r["direction"] == "forward") == (dtype, forward)
                ]
                label = f"{dtype} {'forward' if forward else 'forward + backward'}"
                places = [ops.index(result["op"]) for result in chosen]
                panel.scatter(list(map(ratio, chosen)), places, s=16, c=colour, marker=marker, label=label)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(xscale="log", xlim=(0.4, 40), title=SIZES[size])
        panel.set_xticks([0.5, 1, 2, 4, 8, 16, 32], ["0.5", "1", "2", "4", "8", "16", "32"])
        panel.minorticks_off()
        panel.grid(alpha=0.25)
    panels[0].set_yticks(range(len(ops)), ops)
    panels[0].invert_yaxis()
    figure.suptitle("The best peer's time over opkiln's (right of the line, opkiln is faster)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def write(sizes: Sizes) -> None:
    fill("README.md", summary=summary(sizes, brief=True))
    tables = {"summary": summary(sizes), "fused": fused(sizes), "losses": losses(sizes)}
    fill("docs/performance.md", machine=machine(), **tables)
    fill("docs/timings.md", details=details(sizes))
    plot(sizes, ROOT / "docs/images/speed.png")


def fill(name: str, **parts: str) -> None:
    text = (ROOT / name).read_text()
    for part, content in parts.items():
        begin, end = f"<!-- {part}:begin -->", f"<!-- {part}:end -->"
        text = f"{text[: text.index(begin)]}{begin}\n{content}\n{text[text.index(end) :]}"
    (ROOT / name).write_text(text)
