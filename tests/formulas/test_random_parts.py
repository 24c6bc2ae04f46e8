"""Random formulas with parts of rows, draws, positions and dtypes, against NumPy. Each seed gives one."""

import random

import numpy as np
import pytest
from formula_reference import package
from interpreter import Interpreted
from row_reference import evaluate

from devices import host
from opkiln_runtime.core.jobs import sweeps

# Ops for the formulas to call. Their written gradients are the true ones.
HELPERS = {
    "cube": {"formula": "x * x * x / 8", "backward": {"x": "3 * grad * x * x / 8"}},
    "centre": {"formula": "x - mean(x)", "backward": {"x": "grad - mean(grad)"}},
    "rotate": {"formula": "concat(x[1:], x[:1])", "backward": {"x": "concat(grad[-1:], grad[:-1])"}},
    "twice": {"formula": "concat(x, x * x)", "backward": {"x": "grad[:len(x)] + 2 * x * grad[len(x):]"}},
    "ramp": {"formula": "x * (position + 1) / width"},
    "drop": {"formula": "where(rand() < 0.3, 0, x)"},
}
FUNCTIONS = {name: (["x"], op["formula"]) for name, op in HELPERS.items()}
INPUTS = [
    "x",
    "y",
    {"name": "w", "kind": "weight"},
    {"name": "r", "kind": "row"},
    {"name": "k", "kind": "index"},
]
STEP = 1e-100  # along the imaginary axis, so that it gives a derivative with no cancellation
SEED = 0xFEDCBA98_76543210

BOUNDS = ["", "", "", "1", "2", "-1", "-3", "n", "-n", "2 * n", "width // 2", "len(w)", "len(y) - n", "99"]
# The lengths in most of these fit whatever their arguments' are.
SHAPES = [
    *["{0}[{a}:{b}]", "{0}[{a}:{b}:{step}]", "concat({0}, {1})"] * 3,
    *["concat({0}, 0.5, {1})", "interleave({0}, sin({0}))", "interleave({0}, {1})", "split({0}, 2)[1]"],
    *["({0} * {1})", "({0} + {1})", "({0} * {1}[:1])", "({0}[1:] - {0}[:-1])", "({0}[:len({1})] * {1})"],
    *["sin({0})", "tanh({0})", "({0} * r)", "({0} / (1 + len({1})))", "where({0} > 0.1, sqrt({0}), {1})"],
    *["({0} * sum({1}))", "({0} - mean({0}))", "max({0})", "({0} * pick({1}, k))", "sum({0} * {1})"],
    *["({0} * argmax({1}))", "where(position == argmin({0}), x, 0)", "({0} + int8(90 * {0} + 0.01))"],
    *["gather(concat({0}, {1}, r), (position * position + k) % (len({0}) + 1))"] * 2,
    *[
        "gather(concat(1, {0}, 2)[::2], position[1:] % (1 + len({0}) // 2))",
        "pick(concat({0}, r), argmax(concat({0})))",
    ],
    *[f"{name}({{0}})" for name in HELPERS],
]


def random_formula(seed):
    rng, names = random.Random(seed), ["x", "x", "x", "y", "w", "position", "rand()", "r"]

    def expression(depth):
        if depth == 0:
            return rng.choice(names)
        bounds = {"a": rng.choice(BOUNDS), "b": rng.choice(BOUNDS), "step": rng.choice([2, 2, 3])}
        return rng.choice(SHAPES).format(expression(depth - 1), expression(rng.randrange(depth)), **bounds)

    first = f"u, v = {expression(2)}, {expression(1)}"
    names += ["u", "v"]
    whole = rng.choice(["concat(u, {})", "concat({}, u) * sum(v)", "sum(concat(u, v)) * sum({})"])
    return [
        first,
        f"first = {whole.format(expression(2))}",
        f"second = {rng.choice(['v', 'sum(v)', 'u[1:] + sum(v)'])}",
    ]


def schema(formula):
    f = {"inputs": INPUTS, "params": {"n": 2}, "outputs": ["first", "second"], "formula": formula}
    ops = {name: op for name, op in HELPERS.items() if name in str(formula)}
    ops |= {"int8": {"dtype": "int8", "formula": "x"}} if "int8" in str(formula) else {}
    return {"schema_version": 1, "package": "mine", "ops": ops | {"f": f}}


def check_calls(forward, backward, formula, calls, longest):
    """A call whose lengths NumPy refuses must be refused."""
    rng = np.random.default_rng(0)
    for _ in range(calls):
        width = rng.integers(longest) + 1
        lengths = {"x": width} | {
            name: rng.choice([width, width, 1, rng.integers(longest) + 1]) for name in "yw"
        }
        arrays = {name: rng.standard_normal((2, length)) for name, length in lengths.items()}
        arrays |= {"r": rng.standard_normal(2), "k": np.array([0, 0])}
        params = {"n": int(rng.integers(5))}
        seed = {"seed": SEED} if "rand" in str(formula) or "drop" in str(formula) else {}
        context = f"{formula}, lengths {lengths}, {params}"

        def reference(arrays, params=params):
            return [
                evaluate([*formula, name], arrays, params, FUNCTIONS, SEED) for name in ("first", "second")
            ]

        try:
            expected = reference(arrays)
        except ValueError:
            with pytest.raises(ValueError, match=r"^f: "):
                forward(*arrays.values(), **params, **seed)
                pytest.fail(context)
            continue
        if not all(np.isfinite(value).all() for value in expected):  # a reduction over an empty part
            continue
        for got, value in zip(forward(*arrays.values(), **params, **seed), expected, strict=True):
            np.testing.assert_allclose(1.0 * got, 1.0 * value, 1e-9, 1e-9, err_msg=context, strict=True)
        grads = [rng.standard_normal(value.shape) for value in expected]
        for name, gradient in zip("xywr", backward(*arrays.values(), grads, **params, **seed), strict=True):
            direction = rng.standard_normal(arrays[name].shape)
            moved = reference(arrays | {name: arrays[name] + 1j * STEP * direction})
            terms = np.hstack([np.ravel(y.imag / STEP * grad) for y, grad in zip(moved, grads, strict=True)])
            assert gradient.shape == direction.shape
            error = (gradient * direction).sum() - terms.sum()
            assert abs(error) <= 1e-9 * (1 + np.abs(terms).sum()), f"d{name} of {context}"


def seeds(quick, count):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, count))]


@pytest.mark.parametrize("seed", seeds(12, 400))
def test_value_and_gradients_of_a_random_formula_on_the_graph(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(sweeps, "_FEW_PIECES", 0)  # so that every pass is merged
    formula = random_formula(seed)
    f = Interpreted(schema(formula))
    check_calls(f, f.backward, formula, calls=12, longest=9)


@pytest.mark.parametrize("seed", seeds(0, 12))
def test_value_and_gradients_of_a_compiled_random_formula(device, seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(sweeps, "_FEW_PIECES", 0)
    formula = random_formula(seed)
    ops = package(schema(formula)["ops"])

    def forward(*arrays, **settings):
        return map(host, ops.f(*map(device.put, arrays), **settings))

    def backward(*operands, **settings):
        *inputs, grads = operands
        return map(host, ops.f_backward(*map(device.put, inputs), tuple(map(device.put, grads)), **settings))

    check_calls(forward, backward, formula, calls=3, longest=70)
