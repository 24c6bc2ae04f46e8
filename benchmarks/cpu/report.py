"""Turns the measurements into the docs' tables and plot."""

import platform
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import opkiln as ok
from opkiln_runtime.backends.cpu import compiler

Result = dict[str, Any]

ROOT = Path(__file__).parent.parent.parent
PEERS = {"eager": "PyTorch eager", "compile": "torch.compile", "jax": "jax.jit"}
# The title of each group, and its targets for the geometric mean and for the least ratio.
GROUPS = {
    "1K": ("1K elements: forward, and forward plus backward through the tape", 2, 1.2),
    "256K": ("256K elements", 1.7, 0.95),
    "16M installed": ("16M elements, each library as installed", 4, 2),
    "16M": ("16M elements, the peers' page faults tuned away", 1.5, 0.95),
}


def best_peer(result: Result) -> str:
    return min((name for name in PEERS if name in result["times"]), key=result["times"].get)


def ratio(result: Result) -> float:
    return result["times"][best_peer(result)] / result["times"]["opkiln"]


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


def _grouped(results: Iterable[Result]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[result["group"]].append(result)
    return {name: groups[name] for name in GROUPS if name in groups}


def summary(results: Iterable[Result], brief: bool = False) -> str:
    rows = []
    for name, group in _grouped(results).items():
        title, mean_target, least_target = GROUPS[name]
        ratios = list(map(ratio, group))
        mean, least = f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"
        under = f"{sum(r < least_target for r in ratios)} of {len(ratios)}"
        rows.append([title, mean, least] if brief else [title, mean, mean_target, least, least_target, under])
    full = ["geometric mean", "target", "least", "target", "rows under it"]
    return table(["work", *(["geometric mean", "least"] if brief else full)], rows)


def _label(result: Result) -> list[str]:
    width = f", rows of {result['width']}" if result["width"] not in (128, 1024) else ""
    return [result["op"] + width, result["dtype"], result["direction"].replace("both", "forward + backward")]


def details(results: Iterable[Result]) -> str:
    sections = []
    for name, group in _grouped(results).items():
        columns = [c for c in ("opkiln", *PEERS, "numpy", "copy") if any(c in r["times"] for r in group)]
        rows = [
            [
                *_label(result),
                *(_microseconds(result["times"].get(column)) for column in columns),
                f"{ratio(result):.2f}" if ratio(result) >= 1 else f"**{ratio(result):.2f}**",
            ]
            for result in group
        ]
        head = ["op", "dtype", "direction", *(PEERS.get(column, column) for column in columns), "ratio"]
        sections.append(f"## {GROUPS[name][0]}\n\n{table(head, rows)}")
    return "\n\n".join(sections)


def _microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:.{int(seconds < 1e-4)}f}"


def extras(rows: Iterable[Sequence[Any]]) -> str:
    cells = ([what, result if met else f"**{result}**", target] for what, result, target, met in rows)
    return table(["measure", "result", "target"], cells)


def plot(results: Sequence[Result], path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    ops = list(dict.fromkeys(result["op"] for result in results))
    groups = _grouped(results)
    figure, panels = pyplot.subplots(1, len(groups), figsize=(11, 6.5), sharey=True, layout="constrained")
    for panel, (name, group) in zip(panels, groups.items(), strict=True):
        for dtype, colour in (("float32", "tab:blue"), ("bfloat16", "tab:orange")):
            for forward, marker in ((True, "o"), (False, "x")):
                chosen = [
                    r for r in group if r["dtype"] == dtype and (r["direction"] == "forward") == forward
                ]
                label = f"{dtype} {'forward' if forward else 'backward (at 1K, both)'}"
                places = [ops.index(result["op"]) for result in chosen]
                panel.scatter(list(map(ratio, chosen)), places, s=16, c=colour, marker=marker, label=label)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(xscale="log", xlim=(0.25, 32), title={"16M": "16M tuned"}.get(name, name))
        panel.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
        panel.minorticks_off()
        panel.grid(alpha=0.25)
    panels[0].set_yticks(range(len(ops)), ops)
    panels[0].invert_yaxis()
    figure.suptitle("The best peer's time over opkiln's (right of the line, opkiln is faster)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def write(results: Sequence[Result], extra_rows: Sequence[Sequence[Any]]) -> None:
    fill("README.md", summary=summary(results, brief=True))
    fill("docs/performance.md", machine=machine(), summary=summary(results), extras=extras(extra_rows))
    fill("docs/timings.md", details=details(results))
    plot(results, ROOT / "docs/images/speed.png")


def fill(name: str, **parts: str) -> None:
    text = (ROOT / name).read_text()
    for part, content in parts.items():
        begin, end = f"<!-- {part}:begin -->", f"<!-- {part}:end -->"
        text = f"{text[: text.index(begin)]}{begin}\n{content}\n{text[text.index(end) :]}"
    (ROOT / name).write_text(text)
