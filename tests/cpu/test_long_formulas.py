"""A long formula compiles to code of about its own length, and has the right values and gradients."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opkiln_tool
from devices import host
from opkiln_runtime.core.cache import store as cache
from opkiln_tool.generate import generate

LINES = 60
OPS = {
    # `positive` is a condition that the first part hands to the last.
    "chain": {
        "formula": [
            "positive = x > 0",
            "y = where(positive, x, 0.5 * x)",
            *["y = tanh(y) * 0.5 + x"] * LINES,
            "where(positive, y, -y)",
        ]
    },
    "per_row": {
        "axis": "last",
        "formula": ["m = mean(x)", "y = m", *["y = tanh(y) * 0.5 + m"] * (2 * LINES), "x * y"],
    },
}
X = np.random.default_rng(0).standard_normal((3, 75)).astype(np.float32)


def iterate(y, slope, x, lines):
    for _ in range(lines):
        y, slope = np.tanh(y) * 0.5 + x, slope * 0.5 / np.cosh(y) ** 2 + 1
    return y, slope


@pytest.fixture(scope="module")
def ops():
    return opkiln_tool.load({"schema_version": 1, "package": "long_formulas", "ops": OPS})


def test_a_long_backward(ops, device):
    x = X.astype(float)
    _, slope = iterate(np.where(x > 0, x, 0.5 * x), np.where(x > 0, 1, 0.5), x, LINES)
    gradient = ops.chain_backward(device.put(X), device.put(np.ones_like(X)))
    assert_allclose(host(gradient).reshape(X.shape), np.sign(x) * slope, 1e-5)


def test_a_long_formula_of_a_rows_mean(ops, device):
    mean = X.astype(float).mean(1, keepdims=True)
    assert_allclose(host(ops.per_row(device.put(X))), X * iterate(mean, 1, mean, 2 * LINES)[0], 1e-4)


def test_no_function_grows_with_the_formula():
    def longest(lines):
        formula = ["y = x", *["y = tanh(y) * 0.5 + x"] * lines, "y"]
        files = generate({"schema_version": 1, "package": "p", "ops": {"f": {"formula": formula}}}).files
        return max(text.count(";") for text in re.split(r"\[&\]|\}\);", files["_cpu/f.cpp"]))

    assert longest(2 * LINES) < 150


def test_a_long_kernel_has_one_copy_of_its_steps(ops, device, monkeypatch):
    entries, fetch = {}, cache.fetch
    monkeypatch.setattr(cache, "fetch", lambda name, *rest: entries.setdefault(name, fetch(name, *rest)))
    ops.chain(device.put(X, np.float64))
    (size,) = (path.stat().st_size for name, path in entries.items() if name.startswith("chain"))
    assert size < {"cpu": 40_000, "cuda": 450_000}[device.name]  # about twice what one copy takes
