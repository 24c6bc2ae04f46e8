"""Programs exported with a release keep running after the built-in ops change."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opkiln_tool.generate import generate
from opkiln_tool.output import write
from opkiln_tool.schema.validate import data_file

pytest.importorskip("torch")

SCRIPT = """
import torch, opkiln, test_release

assert opkiln.torch.gelu.__doc__.startswith("Changed.")
test_release.test_every_released_overload_is_registered(torch, test_release.RELEASE)
test_release.test_an_exported_program_loads_and_has_gradients(torch)

# A graph that holds a backward hands the forward's statistics to it.
x, weight, grad = torch.randn(3, 3, 4).unbind()
released, call = torch.ops.opkiln.layer_norm, ([0.0, 0.0, 0.0, 0.25], [-1], False, None, "none")
y, *statistics = released.forward_ef09e3af(x, weight[0], None, *call, [])
assert [(value.shape, value.dtype) for value in statistics] == [((3,), torch.float32)] * 3
*gradients, _ = released.BACKWARD(x, weight[0], None, grad, *statistics, *call, [1, 1, 0])
expected, pull_back = torch.func.vjp(lambda x, w: torch.layer_norm(x, [4], w, eps=0.25), x, weight[0])
torch.testing.assert_close((y, *gradients), (expected, *pull_back(grad)))

def loss(x):
    return (released.forward_ef09e3af(x, weight[0], None, *call, [])[0] * grad).sum()

torch.testing.assert_close(torch.func.grad(loss)(x), gradients[0])

# Compilers see the current overloads alone.
program = torch.export.load(test_release.RELEASE / "program.pt2").module()
traced = torch.fx.experimental.proxy_tensor.make_fx(program)(x, weight[0], torch.tensor([0, 2, 3]))
called = [{str(node.target) for node in module.graph.nodes} for module in (program, traced)]
old, new = ({name for name in names if name.startswith("opkiln.")} for names in called)
assert len(old) == len(new) == 4 and old.isdisjoint(new)
"""


def test_released_overloads_outlive_new_fields_arguments_and_statistics(tmp_path):
    schema = json.loads(data_file("ml_training.json").read_bytes())
    ops = schema["ops"]
    for entry in ops.values():
        entry["doc"] = "Changed."
    ops["cross_entropy"]["dtype_argument"] = True
    ops["gelu"]["params"]["negated"] = False
    ops["gelu"]["formula"][-1] += " * (-1 if negated else 1)"
    norm = ops["layer_norm"]
    norm["inputs"].append({"name": "gate", "kind": "weight", "default": 1})
    norm["params"] = {"gain": 1, **norm["params"]}
    norm["formula"] = ["d = x - mean(x)", "gain * gate * d * rsqrt(mean(d * d) + eps) * weight + bias"]
    write(generate(schema).files, tmp_path / "opkiln")

    records = json.loads(data_file("released_overloads.json").read_bytes())
    backward = next(r["overloads"]["backward_saved"] for r in records if r["op"] == "layer_norm")
    folders = [tmp_path, Path(__file__).parents[1] / "formats", os.environ["PYTHONPATH"]]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT.replace("BACKWARD", backward)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
