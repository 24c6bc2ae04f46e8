"""A user's schema with parts of rows, random numbers and dtypes generates, verifies and trains."""

import numpy as np
import pytest

import opkiln as ok
import opkiln_tool
from opkiln_tool.cli import main

SCHEMA = """
schema_version: 1
package: myops
ops:
  half_rope:
    inputs: [x, {name: cos, kind: weight}, {name: sin, kind: weight}]
    formula:
      - n = len(cos)
      - a, b = x[:n], x[n:2 * n]
      - concat(a * cos - b * sin, b * cos + a * sin, x[2 * n:])
  packed_reglu:
    formula:
      - gate, up = split(x, 2)
      - relu(gate) * up
  noisy_norm:
    inputs: [x, residual]
    params: {p: 0.1}
    outputs: [y, h]
    formula:
      - y, h = add_rms_norm(where(rand() < p, 0, x / (1 - p)), residual)
  quantize:
    outputs: [{name: q, dtype: int8}, {name: scale, dtype: float32}]
    formula:
      - scale = max(abs(x)) / 127
      - q = x / scale
"""


@pytest.mark.parametrize(
    "options",
    [["--dtype", "float32", "--op", "packed_reglu"], pytest.param([], marks=pytest.mark.slow)],
    ids=str,
)
def test_it_verifies(tmp_path, options):
    (tmp_path / "ops.yaml").write_text(SCHEMA)
    assert main(["verify", str(tmp_path / "ops.yaml"), *options]) == 0


def test_it_learns_a_task_that_needs_the_rotation():
    """The target is the token plus its position, which only `half_rope` tells the model."""
    ops, rng = opkiln_tool.load(SCHEMA), np.random.default_rng(0)
    shapes = {"table": (5, 32), "gate_up": (32, 64), "head": (32, 5)}
    params = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    angles = np.float32(np.outer(np.arange(4), np.linspace(0.5, 2, 12)))
    tokens = np.tile(np.arange(5)[:, None], (4, 4))
    targets = (tokens + np.arange(4)) % 5

    def logits(params, p):
        x = ops.half_rope(params["table"][tokens], np.cos(angles), np.sin(angles))
        y, _ = ops.noisy_norm(ops.packed_reglu(x @ params["gate_up"]), x, p=p)
        q, scale = ops.quantize(y)
        return (y + ok.stop_gradient(ok.mul(q, scale[..., None]) - y)) @ params["head"]

    ok.manual_seed(0)
    optimizer = ok.optim.Adam(params, lr=0.02)
    for _ in range(100):
        optimizer.step(ok.grad(lambda params: ok.cross_entropy(logits(params, 0.1), targets))(params))
    assert (logits(params, 0).argmax(-1) == targets).all()
