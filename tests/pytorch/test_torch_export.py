"""An exported program calls each op by a stable name, and outlives changes to the op."""

import json
import subprocess
import sys

import pytest
from torch_cases import close, torch

import opkiln.torch as ot
from opkiln_tool.cli import main


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def called(program):
    return [str(node.target) for node in program.graph.nodes if "opkiln" in str(node.target)]


def model(x, weight, target):
    y, _ = ot.add_rms_norm(ot.gelu(ot.sub(2.0, x), "tanh"), x, weight)
    y = ot.dropout(ot.softmax(y, 0), 0.25, seed=2**63 + 1) * ot.sum(y, (0, 1), keepdim=True)
    return ot.cross_entropy(y, target, ignore_index=2, reduction="sum")


@pytest.mark.parametrize("strict", [False, True])
def test_the_names_survive_decomposition_and_a_file(tmp_path, strict):
    inputs = torch.randn(3, 4, requires_grad=True), torch.randn(4), torch.tensor([0, 2, 3])
    program = torch.export.export(Function(model), inputs, strict=strict).run_decompositions()
    names = ["sub", "gelu", "add_rms_norm", "softmax", "dropout", "sum", "cross_entropy"]
    assert called(program) == [f"opkiln.{name}.default" for name in names]
    torch.export.save(program, tmp_path / "program.pt2")
    losses = torch.export.load(tmp_path / "program.pt2").module()(*inputs), model(*inputs)
    close(*[(loss, torch.autograd.grad(loss, inputs[0])) for loss in losses])


EXPORT = """
class Model(torch.nn.Module):
    def forward(self, x):
        return mine.torch.norm(x, eps=0.5), mine.torch.cube(x)

torch.export.save(torch.export.export(Model(), (x,)), "program.pt2")
"""
LOAD = """
expected = x * (x.square().mean() + 0.5).rsqrt(), x**3
torch.testing.assert_close(torch.export.load("program.pt2").module()(x), expected)
"""


def test_a_program_outlives_a_new_docstring_input_param_and_choice(tmp_path):
    def run(ops, program):
        (tmp_path / "ops.json").write_text(json.dumps({"schema_version": 1, "package": "mine", "ops": ops}))
        assert main(["generate", str(tmp_path / "ops.json"), "--out", str(tmp_path)]) == 0
        start = "import torch, mine.torch\nx = torch.arange(4.0)\n"
        subprocess.run([sys.executable, "-c", start + program], cwd=tmp_path, check=True)

    norm = {"params": {"eps": 0.25}, "formula": "x * rsqrt(mean(x * x) + eps)"}
    run({"norm": norm, "cube": {"formula": "x ** 3"}}, EXPORT)
    norm = {
        "inputs": ["x", {"name": "weight", "kind": "weight", "default": 1}],
        "params": {"gain": 1, "negated": False, "eps": 0.125},
        "formula": "(-gain if negated else gain) * weight * x / sqrt(mean(x * x) + eps)",
    }
    run({"norm": norm, "cube": {"doc": "Changed.", "formula": "x ** 3"}}, LOAD)
