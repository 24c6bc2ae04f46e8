"""Random formulas, compiled, against an independent evaluation. Each seed gives one formula."""

import random

import numpy as np
import pytest
from formula_reference import check, package

from sampling import only

ANYWHERE = "abs sin cos tanh sigmoid softplus erf erfc ndtr relu silu gelu mish cube ramp".split()  # noqa: SIM905
# Ops for the formulas to call. Their written gradients are the true ones, so differences check them too.
HELPERS = {
    "cube": {"formula": "x ** 3 / 8", "backward": {"x": "3 * grad * x * x / 8"}},
    "blend": {"inputs": ["a", "b"], "formula": "a * tanh(b)", "backward": {"a": "blend_once(grad, b)"}},
    "blend_once": {
        "inputs": ["a", "b"],
        "formula": "a * tanh(b)",
        "backward": {"b": "grad * a * (1 - tanh(b) ** 2)"},
    },
    "centre": {"formula": "x - mean(x)", "backward": {"x": "grad - mean(grad)"}},
    "power": {"formula": "mean(x * x)", "backward": {"x": "2 * grad * x / width"}},
    "ramp": {"formula": "where(x > 0, x, 0)", "backward": {"x": "grad * (x > 0)"}},
    "root": {"formula": "sqrt(x)", "backward": {"x": "0.5 * grad / sqrt(x)"}},
    "lift": {"formula": "sqrt(x) + mean(x)", "backward": {"x": "0.5 * grad / sqrt(x) + mean(grad)"}},
    "shares": {
        "formula": ["e = exp(x - max(x))", "y = e / sum(e)", "y"],
        "backward": {"x": "y * (grad - sum(grad * y))"},
    },
}
FUNCTIONS = {name: (op.get("inputs", ["x"]), op["formula"]) for name, op in HELPERS.items()}
# Each is finite for any argument, though the branch that it does not take need not be.
SHAPES = [
    *["({} + {})", "({} - {})", "({} * {})", "({} * {} + {})"] * 2,
    *["({} / (1 + {} ** 2))", "(-{})", "({} ** 2)", "blend({}, {})", "exp(sin({}))", "expm1(cos({}))"],
    *["minimum({}, {})", "maximum({}, {})", "clip({}, -0.71, 0.93)", "rsqrt(0.5 + abs({}))"],
    *["((1.5 + sin({})) ** tanh({}))", "(2 ** sin({}))", "((2 + cos({})) ** -3)", "log1p(sigmoid({}))"],
    *["(floor({} + 0.37) * {})", "(round({} + 0.11) + {})", "(sign({} + 0.013) * {})"],
    *["where({} > 0.13, {}, {})", "({} if {} < 0.17 and not {} > 0.61 else {})", "(({} >= 0.23) * {})"],
    *["where({0} > 0.03, sqrt({0}), {1})", "where({0} <= 0.07 or {1} > 0.9, {1}, {1} * log({0}))"],
    *["(sqrt(relu({0} - 0.019)) * {1})", "where(sqrt({0} + 0.029) > 0.2, sqrt({0} + 0.029) * {1}, 0)"],
    *["where({0} > 0.05, root({0}), {1})", "(sqrt(ramp({0} - 0.023)) * {1})", "(ramp({}) ** 2)"],
    *["atan({})", "asinh({})", "log_ndtr({})", "logaddexp({}, {})", "atan2({} + 0.07, {})", "tan(sin({}))"],
    *["asin(tanh({}) / 2)", "acos(cos({}) / 2)", "atanh(sin({}) / 2)", "acosh(2 + {} ** 2)", "exp2(sin({}))"],
    *["sinh(sin({}))", "cosh(cos({}))", "lgamma(0.5 + {} ** 2)", "digamma(sin({}) / 3 - 1.5)"],
    *["log2(1 + {} ** 2)", "where({0} > 0.04, xlogy({1}, {0}) + log10({0}), {1})", "(ceil({} + 0.41) * {})"],
    *["(({} + 0.21) % (2 + sin({})))", "(({} + 0.31) // 0.83 * {})"],
]
ROW_SHAPES = [
    *["(sum({}) / 3)", "mean({})", "max({})", "min({})", "softmax({})", "logsumexp({})", "pick({}, k)"],
    *["centre({})", "power({})", "({} * (position + 0.3) / width)", "({0} * rsqrt(mean({0} ** 2) + 0.1))"],
    *["shares({})", "relu(centre({}))", "where({} > 0.11, shares({}), {})", "centre(max({}))"],
    *["blend(position, mean({}))", "blend(max({}), position)", "where({0} > 0.09, lift({0}), {1})"],
]


def random_formula(seed, rows):
    rng = random.Random(seed)
    names = ["x", "y", "w"]

    def expression(depth):
        if depth == 0:
            return rng.choice([*names, *names[3:], "x", "a", f"{rng.uniform(0.2, 2):.4f}"])
        if rng.random() < 0.25:
            return f"{rng.choice(ANYWHERE)}({expression(depth - 1)})"
        shape = rng.choice(ROW_SHAPES if rows and rng.random() < 0.45 else SHAPES)
        return shape.format(*(expression(rng.randrange(depth) if place else depth - 1) for place in range(4)))

    lines = []
    for name in "uv":
        lines.append(f"{name} = {expression(2)}")
        names.append(name)
    return [*lines, f"{expression(2)} + {rng.choice(['u * v', 'mean(u * v)' if rows else 'sin(u) * v'])}"]


def check_seed(device, seed, order=2):
    rows, rng = seed % 2 == 1, np.random.default_rng(seed)
    formula = random_formula(seed, rows)
    inputs = ["x", "y", {"name": "w", "kind": "weight"}, *[{"name": "k", "kind": "index"}] * rows]
    ops = package({**HELPERS, "f": {"inputs": inputs, "params": {"a": 1}, "formula": formula}})
    axis = int(rng.integers(2)) if rows else None
    arrays = {"x": rng.standard_normal((3, 4)), "y": rng.standard_normal((3, 1)), "w": rng.standard_normal(4)}
    if rows:
        arrays["k"] = rng.integers(3, size=4 - axis)
    check(device, ops.f, formula, arrays, order=order, axis=axis, params={"a": 0.8317}, functions=FUNCTIONS)


@pytest.mark.parametrize("seed", only([0], range(60)))
def test_value_and_two_derivatives_of_a_random_formula(device, seed):
    check_seed(device, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60, 80))
def test_three_derivatives_of_a_random_formula(cpu, seed):
    check_seed(cpu, seed, order=3)
