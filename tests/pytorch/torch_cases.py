"""A call of every built-in op and of a user's ops, on small tensors away from kinks and poles."""

import importlib
from functools import cache, partial
from typing import NamedTuple

import pytest

import opkiln as ok
import opkiln_tool
from op_arguments import KEYWORDS, arguments
from opkiln_tool.schema import load

torch = pytest.importorskip("torch")

USER_SCHEMA = """
schema_version: 1
package: bridged
ops:
  bias_gelu:
    inputs: [x, bias]
    formula: gelu(x + bias)
  z_loss:
    inputs: [logits, {name: target, kind: index}]
    params: {z: 0.1, ignore_index: -100}
    loss: {ignore: target == ignore_index}
    formula: logsumexp(logits) - pick(logits, target) + z * logsumexp(logits) ** 2
  add_layer_norm:
    inputs: [x, residual, {name: weight, kind: weight, default: 1}]
    outputs: [y, h]
    formula:
      - h = x + residual
      - y = layer_norm(h, weight)
  cube:
    formula: x * x * x
    backward: {x: 3 * x * x * grad}
  ramped_cube:
    formula: sin(cube(x)) * position / width
optimizers:
  Lion:
    params: {lr: 1e-4, beta1: 0.9, beta2: 0.99}
    state: [m]
    update:
      - p = p - lr * sign(beta1 * m + (1 - beta1) * grad)
      - m = beta2 * m + (1 - beta2) * grad
"""


@cache
def user_package():
    return opkiln_tool.load(USER_SCHEMA)


class Case(NamedTuple):
    name: str
    is_builtin: bool = True

    @property
    def package(self):
        return ok if self.is_builtin else user_package()

    @property
    def function(self):
        keywords = {"dim" if key == "axis" else key: v for key, v in KEYWORDS.get(self.name, {}).items()}
        return partial(getattr(self.package.torch, self.name), **keywords)

    @property
    def spec(self):
        return importlib.import_module(f"{self.package.__name__}._ops.{self.name}")._SPEC

    def inputs(self, dtype=torch.float64, shape=(3, 6), seed=0, device="cpu"):
        tensors = []
        for array in arguments(self.spec, shape, "float64", seed).inputs:
            tensor = torch.tensor(array, device=device)
            if tensor.is_floating_point():
                tensor = tensor.to(dtype).requires_grad_()
            elif tensor.dtype != torch.bool:
                tensor[seed % 2 :: 3] = -100
            tensors.append(tensor)
        return tensors

    @property
    def total(self):
        """A function to a scalar that every result matters to, and not linearly."""
        function = self.function  # found here, or a compiler would trace the loading of the package
        return lambda *inputs: sum(result.sin().sum() for result in as_tuple(function(*inputs)))


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def floats(tensors):
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def cases(*quick, recurrences=True):
    """Every op but those over `linear`. Those that are not named are slow."""
    ops = load.builtin().ops
    every = [Case(n) for n, op in ops.items() if (recurrences if op.state else not n.startswith("linear_"))]
    every += [Case(name, False) for name in ("bias_gelu", "z_loss", "add_layer_norm", "cube", "ramped_cube")]
    assert set(quick) <= {case.name for case in every}
    marked = [
        pytest.param(case, id=case.name, marks=[] if case.name in quick else [pytest.mark.slow])
        for case in every
    ]
    return pytest.mark.parametrize("case", marked)


# One of each kind of op.
KINDS = ("gelu", "prelu", "layer_norm", "cross_entropy", "mse_loss", "max", "z_loss", "add_layer_norm")

close = partial(torch.testing.assert_close, equal_nan=True)
