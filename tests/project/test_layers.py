"""Imports run one way, those inside functions too."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Each folder may import only those before it.
LAYERS = [f"core.{name}" for name in ("spec", "cache", "jobs", "backends", "dispatch", "ops")]
LAYERS += [f"tape.{name}" for name in ("autograd", "array_ops", "tensor", "transforms")]
LAYERS += ["tape.launch", "tape.ops", "optim", "torch", "patching"]


def import_graph(folder):
    """For each module under a package's folder, the modules there that it imports."""
    paths = {".".join(p.relative_to(folder.parent).with_suffix("").parts): p for p in folder.rglob("*.py")}
    graph = {name.removesuffix(".__init__"): set() for name in paths}
    for name, path in paths.items():
        found = graph[name.removesuffix(".__init__")]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                found |= {f"{base}.{a.name}" if f"{base}.{a.name}" in graph else base for a in node.names}
            elif isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
    return {name: imported & graph.keys() for name, imported in graph.items()}


@pytest.mark.parametrize("package", ["runtime/opkiln_runtime", "tool/opkiln_tool"])
def test_no_module_is_in_an_import_circle(package):
    graph = import_graph(ROOT / package)
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_a_folder_of_the_runtime_imports_only_those_below_it():
    def layer(module):
        inside = (
            rank for rank, name in enumerate(LAYERS) if f"{module}.".startswith(f"opkiln_runtime.{name}.")
        )
        return next(inside, len(LAYERS))

    # A migration belongs to whichever layer reads what was stored.
    graph = import_graph(ROOT / "runtime/opkiln_runtime")
    graph = {
        name: {m for m in graph[name] if ".migrations" not in m}
        for name in graph
        if ".migrations" not in name
    }
    assert {layer(name) for name in graph if name.count(".") > 1} == set(range(len(LAYERS)))
    assert [(name, other) for name in graph for other in graph[name] if layer(other) > layer(name)] == []
    for one, other in (("cpu", "cuda"), ("cuda", "cpu")):
        assert not any(f".{other}" in module for name in graph if f".{one}" in name for module in graph[name])
