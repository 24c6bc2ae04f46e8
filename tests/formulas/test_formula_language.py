"""Each part of the formula language, compiled, against mathematics."""

import inspect

import numpy as np
import pytest
from formula_reference import check, package

import opkiln as ok
from devices import host

INF, NAN = np.inf, np.nan
INDEX = {"name": "k", "kind": "index"}
X = np.array([[-1.3, 0.4, 2.1, -0.2], [0.7, -0.9, -1.6, 0.35], [1.2, 0.05, -0.6, 1.9]])
slow = pytest.mark.slow


def same(got, expected):
    np.testing.assert_allclose(host(got), expected, rtol=1e-12, atol=1e-14, strict=np.ndim(expected) > 0)


def derivative(function, order=1):
    """Of an elementwise function, element by element; of any other, that of its sum."""
    return ok.grad(lambda x: (derivative(function, order - 1) if order > 1 else function)(x).sum())


EVERY_FUNCTION = [
    "abs(x) * sign(x - 1) + (floor(x) + round(x) + minimum(x, x * x) + maximum(x, 0.3) + clip(x, -1, 1)) * x",
    "sqrt(x + 2) + rsqrt(x + 3) + exp(x) + expm1(x / 2) + log(x + 2) + log1p(x * x) + sin(x) + cos(pi * x)",
    "tanh(x) + sigmoid(2 * x) + softplus(3 * x) + erf(x) + erfc(x / 2) + ndtr(x) + 2 ** x + (x + 2) ** x",
]


@pytest.mark.parametrize("formula", EVERY_FUNCTION)
def test_every_function_has_its_value_and_gradient(device, formula):
    check(device, package({"f": formula}).f, formula, {"x": X}, order=1)


@slow
@pytest.mark.parametrize("formula", EVERY_FUNCTION)
def test_every_function_has_three_derivatives(device, formula):
    check(device, package({"f": formula}).f, formula, {"x": X}, order=3)


BRANCHES = [
    "where(x > 0, sqrt(x), 0)",
    "where(x > 5, x * sqrt(mean(x) - 9), x ** 3)",
    *(
        pytest.param(formula, marks=slow)
        for formula in [
            "x * x * sqrt(relu(x))",
            "where(sqrt(x) > 0.5, sqrt(x) * x, x * x)",
            "log(x) * x if x > 0 else log(-x) * x * x",
            "where(x > 0, where(x > 1, log(x - 1), sqrt(1 - x) * sqrt(x)), x * x)",
            "where(x > 0, x, x * sin(where(x > 0, sqrt(x), x)))",
            "x * sum(where(x > 0, log(x), 0))",
            "x * x * maximum(sqrt(relu(x)), 0.5)",
            "x * x * floor(sqrt(relu(x)))",
            "x * x * sqrt(sum(relu(x - 1)))",
        ]
    ),
]


@pytest.mark.parametrize("formula", BRANCHES)
def test_the_branch_not_taken_reaches_no_derivative(cpu, formula):
    check(cpu, package({"f": formula}).f, formula, {"x": X}, order=3)


@pytest.mark.parametrize(
    "formula",
    [
        "1",
        "x",
        "width",
        *(
            pytest.param(f, marks=slow)
            for f in ["position", "sum(1)", "x > 0", "max(max(x))", "sum(x) ** 2 * x ** 0", "exp(1) * x"]
        ),
    ],
)
def test_a_degenerate_formula_is_an_op_like_any_other(cpu, formula):
    ops = package({"f": {"inputs": ["x", "unused"], "formula": formula}})
    check(cpu, ops.f, formula, {"x": X, "unused": X[0]})


@pytest.mark.parametrize("axis", [1, pytest.param(0, marks=slow), pytest.param(-1, marks=slow)])
def test_rows_lie_along_any_axis_and_a_per_row_result_drops_it(device, axis):
    formula = "pick(x * y, k) * max(x) + sum(position * y) / width - min(x * y)"
    rng = np.random.default_rng(1)
    arrays = {"x": rng.standard_normal((2, 3, 4)), "y": rng.standard_normal((3, 1))}
    arrays["k"] = rng.integers(2, size=np.delete((2, 3, 4), axis))
    check(
        device,
        package({"f": {"inputs": ["x", "y", INDEX], "formula": formula}}).f,
        formula,
        arrays,
        axis=axis,
        order=1,
    )


def test_axis_any_reduces_as_numpy_does():
    norm = package({"norm": {"axis": "any", "formula": "sqrt(sum(x * x))"}}).norm
    x = np.random.default_rng(2).standard_normal((2, 3, 4))
    for axis in (None, (0, 2)):
        expected = np.sqrt((x * x).sum(axis, keepdims=True))
        same(norm(x, axis, keepdims=True), expected)
        same(derivative(lambda x, axis=axis: norm(x, axis))(x), x / expected)
    same(derivative(norm, 2)(x), 1 / np.linalg.norm(x) - x * x.sum() / np.linalg.norm(x) ** 3)


def test_weights_keep_the_dtype_and_absent_inputs_take_their_default(device):
    inputs = ["x", {"name": "c", "kind": "channel"}, {"name": "w", "kind": "weight", "default": 2}]
    ops = package({"f": {"inputs": inputs, "formula": "x * c * w"}})
    x, c = device.put(np.ones((2, 3, 4)), np.float16), device.put([1, 2, 3], np.float32)
    same(ops.f(x, c), np.full((2, 3, 4), [[2], [4], [6]], np.float16))
    dx, dc, dw = ops.f_backward(x, c, None, x)
    assert dx.dtype == np.float16 and dw is None
    same(dc, np.full(3, 16, np.float32))


def test_several_results_take_none_for_a_zero_gradient(device):
    ops = package({"f": {"outputs": ["root", "total"], "formula": ["root = sqrt(x)", "total = sum(x ** 3)"]}})
    x = device.put(X)
    same(ops.f(x)[1], (X**3).sum(-1))
    same(ops.f_backward(x, (None, device.put(np.ones(3)))), 3 * X * X)  # though root is NaN below 0
    same(derivative(lambda x: ops.f(x)[1], 2)(x), 6 * X)


def test_kinks_and_ties_follow_pytorch():
    formula = "abs(x) + 10 * maximum(x, 1) + 100 * clip(x, 0, 2) + 1000 * max(x)"
    x = np.array([0.0, 1, 2, 3, 3])
    same(package({"f": formula}).f_backward(x, np.ones(5)), np.array([100.0, 106, 111, 2511, 2511]))


@pytest.mark.parametrize(
    ("formula", "x", "value", "slope"),
    [
        ("x * sigmoid(x)", [-INF, INF, NAN], [0, INF, NAN], [0, 1, NAN]),
        ("x ** 3 * exp(-x * x) + x * 2 ** -abs(x)", [-INF, 1e200], [0, 0], [0, 0]),
        ("zero * x ** 2 + (x < 0) * x", [INF, NAN], [0, NAN], [0, NAN]),
        ("x * (1 / x)", [INF], [NAN], [NAN]),
    ],
)
def test_only_a_tail_a_zero_param_or_a_zero_branch_beats_infinity(formula, x, value, slope):
    ops, x = package({"f": {"params": {"zero": 0}, "formula": formula}}), np.array(x)
    same(ops.f(x), np.array(value, float))
    same(ops.f_backward(x, np.ones_like(x)), np.array(slope, float))


def test_a_product_is_fused_into_a_sum_unless_something_else_reads_it():
    ops = package({"fused": "x * x - 1", "shared": ["p = x * x", "where(p > 0, p - 1, 0)"]})
    x = np.array([1 + 2.0**-30])
    assert ops.shared(x) == 2.0**-29
    assert ops.fused(x) in (2.0**-29 + 2.0**-60, 2.0**-29)  # the second on a processor with no such step


def test_stop_gradient_holds_at_every_order():
    f = package({"f": "x * x * stop_gradient(x)"}).f
    same(derivative(f)(X), 2 * X * X)
    same(derivative(f, 2)(X), 2 * X)
    steep = package({"f": "x * x * stop_gradient(sqrt(x))"}).f
    same(derivative(steep, 2)(np.array([0.0, 4])), np.array([0.0, 4]))


def test_choices_and_limits_are_checked_at_the_call_and_pass_to_inlined_ops():
    params = {
        "how": {"default": "none", "choices": ["none", "tanh"]},
        "flip": False,
        "a": {"default": 1, "limit": "a > 0"},
    }
    f = package(
        {"f": {"params": params, "formula": "gelu(-x if flip else x, approximate=how) + elu(x, alpha=a)"}}
    ).f
    inner = np.sqrt(2 / np.pi) * (-X - 0.044715 * X**3)
    same(f(X, "tanh", True, 3), -0.5 * X * (1 + np.tanh(inner)) + np.where(X > 0, X, 3 * np.expm1(X)))
    with pytest.raises(ValueError, match="f: how must be 'none' or 'tanh', got 'erf'"):
        f(X, "erf")
    with pytest.raises(ValueError, match="f: a must meet a > 0, got 0"):
        f(X, a=0)


def test_names_shadow_ops_and_ops_shadow_built_in_names():
    ops = package(
        {
            "exp": "exp(x) + 1",
            "relu": "2 * relu(x)",
            "f": ["pi = 3", "silu = exp(x) + relu(x)", "silu * pi + selu(x)"],
        }
    )
    selu = np.where(X > 0, 1.0507009873554805 * X, 1.7580993408473768 * np.expm1(X))
    same(ops.f(X), 3 * (np.exp(X) + 1 + 2 * np.maximum(X, 0)) + selu)


def test_a_row_op_has_an_axis_unless_it_inlines_a_pinned_one():
    ops = package(
        {"plain": "gelu(x)", "free": "softmax(x)", "pinned": "softmax(rms_norm(x))", "through": "pinned(x)"}
    )
    has_axis = {
        name: "axis" in inspect.signature(getattr(ops, name)).parameters
        for name in ("plain", "free", "pinned", "through")
    }
    assert has_axis == {"plain": False, "free": True, "pinned": False, "through": False}


def test_an_inlined_loss_is_unreduced_and_still_ignores(device):
    ops = package({"f": {"inputs": ["x", INDEX], "formula": "2 * cross_entropy(x, k)"}})
    x = np.where([[False], [True], [False]], NAN, X)
    losses = 2 * (np.log(np.exp(X).sum(-1)) - X[:, 1]) * [1, 0, 1]
    same(ops.f(device.put(x), device.put([1, -100, 1])), losses)
    assert not host(ops.f_backward(device.put(x), device.put([1, -100, 1]), device.put(np.ones(3))))[1].any()


def test_a_loss_leaves_ignored_results_out_of_its_mean_and_every_derivative(device):
    loss = {"inputs": ["x", "t"], "loss": {"ignore": "t < 0"}, "formula": "sqrt(t) * x ** 3"}
    f, t = package({"f": loss}).f, np.array([4.0, -1, 1, -1])
    x, scale = device.put(X), np.array([2.0, 0, 1, 0])
    same(f(x, device.put(t)), (scale * X**3).sum() / 6)
    same(derivative(lambda x: f(x, device.put(t)))(x), scale * X * X / 2)
    same(derivative(lambda x: f(x, device.put(t)), 2)(x), scale * X)


def test_a_bad_index_counts_only_where_it_is_picked():
    f = package({"f": {"inputs": ["x", INDEX], "formula": "where(k < 0, 0, pick(x, k))"}}).f
    same(f(X, [-1, 0, 3]), np.array([0, 0.7, 1.9]))
    with pytest.raises(ValueError, match="k must be from 0 to 3"):
        f(X, [0, 0, 4])


def test_the_reverse_mode_of_large_formulas_gives_the_same_gradient(cpu, monkeypatch):
    monkeypatch.setattr("opkiln_tool.graph.derive._MOST_VISITS", 0)
    formula = "where(x > 0, sqrt(x), 0) * mean(sin(x)) * max(x * x)"
    check(cpu, package({"f": formula}).f, formula, {"x": X}, order=1)


@slow
def test_a_formula_with_very_many_reductions_has_the_same_gradient(cpu):
    formula = [
        "s = x",
        *(f"s = s * 0.9 + where(x > 0, sqrt(x), 0) * mean(sin(x * {n / 10})) * cos(s)" for n in range(24)),
    ]
    check(cpu, package({"f": formula}).f, formula, {"x": X}, order=1)


def test_the_ops_of_a_users_first_schema(device):
    weight = {"name": "weight", "kind": "weight", "default": 1}
    z_loss = {
        "inputs": ["logits", {"name": "target", "kind": "index"}],
        "params": {"z": 1e-4, "ignore_index": -100},
        "loss": {"ignore": "target == ignore_index"},
        "formula": "logsumexp(logits) - pick(logits, target) + z * logsumexp(logits) ** 2",
    }
    add_norm = {
        "inputs": ["x", "residual", weight],
        "outputs": ["y", "h"],
        "formula": ["h = x + residual", "y = layer_norm(h, weight)"],
    }
    ops = package(
        {
            "z_loss": z_loss,
            "add_norm": add_norm,
            "bias_gelu": {"inputs": ["x", "bias"], "formula": "gelu(x + bias)"},
        }
    )
    check(device, ops.bias_gelu, "gelu(x + bias)", {"x": X, "bias": X[0]}, order=1)

    def both(*inputs):
        y, h = ops.add_norm(*inputs)
        return y * h

    normed = ["h = x + r", "d = h - mean(h)", "d * rsqrt(mean(d * d) + 1e-5) * w * h"]
    check(device, both, normed, {"x": X, "r": np.cos(X), "w": X[0]}, order=1)

    x, target, total = device.put(X), device.put([2, -100, 0]), np.log(np.exp(X).sum(-1))
    same(ops.z_loss(x, target, z=0.5), (total - X[[0, 1, 2], [2, 0, 0]] + 0.5 * total**2)[[0, 2]].mean())
    slopes = np.exp(X - total[:, None]) * (1 + total[:, None]) - np.eye(4)[[2, 0, 0]]
    same(derivative(lambda x: ops.z_loss(x, target, z=0.5))(x), slopes * [[0.5], [0], [0.5]])


# ---- Written gradients. Most are wrong on purpose, so that only the written one can pass.

ROUND = {"formula": "round(x)", "backward": {"x": "grad * x"}}


def test_a_written_backward_replaces_only_its_own_input(device):
    op = {"inputs": ["x", "grad"], "formula": ["s = sin(x)", "s * grad"], "backward": {"x": "upstream * s"}}
    ops, x = package({"f": op}), device.put(X)
    dx, dgrad = ops.f_backward(x, device.put(X[0]), upstream=2 * x)
    same(dx, 2 * X * np.sin(X))
    same(dgrad, (2 * X * np.sin(X)).sum(0))
    same(derivative(lambda x: ops.f(x, 1.0), 2)(x), np.cos(X))


def test_an_input_may_refuse_to_broadcast():
    ops = package({"f": {"inputs": ["x", {"name": "y", "broadcast": False}], "formula": "x * y"}})
    same(ops.f(X[0], X), X[0] * X)
    with pytest.raises(ValueError, match=r"f: y must have shape \(3, 4\), and does not broadcast"):
        ops.f(X, X[0])


def test_a_written_backward_reads_each_results_gradient():
    op = {
        "outputs": ["a", "b"],
        "formula": ["a = x", "b = sum(x)"],
        "backward": {"x": "2 * grad[0] + grad[1] * x"},
    }
    ops = package({"f": op})
    same(ops.f_backward(X, (X, np.ones(3))), 3 * X)
    same(ops.f_backward(X, (None, np.ones(3))), X)


def test_a_written_backward_of_a_loss_gets_the_share_of_results_that_count():
    loss = {"inputs": ["x", "t"], "loss": {"ignore": "t < 0"}, "formula": "x - mean(x)"}
    ops = package(
        {
            "f": loss | {"backward": {"x": "grad - mean(grad)"}},
            "g": loss | {"formula": "x", "backward": {"x": "grad * sqrt(t)"}},
        }
    )
    t = np.array([4.0, -1, 1, -1])
    same(ops.f_backward(X[0], t, 1.0)[0], np.array([0.25, -0.25, 0.25, -0.25]))
    same(ops.g_backward(X[0], t, 1.0)[0], np.array([1, 0, 0.5, 0]))


def test_an_inlined_written_backward_holds_at_every_order(device):
    f = package({"rounded": ROUND, "f": "rounded(2 * x) ** 2"}).f
    x, r = device.put(X), np.round(2 * X)
    same(derivative(f)(x), 8 * r * X)
    same(derivative(f, 2)(x), 8 * r + 32 * X * X)


def test_an_inlined_op_with_one_written_gradient_has_its_mixed_derivatives(cpu):
    half = {"inputs": ["a", "b"], "formula": "a * sin(b)", "backward": {"a": "grad * sin(b)"}}
    f = package({"half": half, "f": "half(x * x, x)"}).f
    check(cpu, f, "x * x * sin(x)", {"x": X}, order=3)


def test_a_written_backward_may_call_an_op_that_has_one():
    outer = {"formula": "x", "backward": {"x": "rounded(grad * x)"}}
    f = package({"rounded": ROUND, "outer": outer, "f": "outer(x) * 3"}).f
    same(derivative(f)(X), np.round(3 * X))
    same(derivative(f, 2)(X), 9 * X)
    same(derivative(f, 3)(X), np.full_like(X, 9))


def test_an_inlined_constant_still_has_a_gradient_for_each_element():
    f = package({"ghost": {"formula": "0", "backward": {"x": "grad * x"}}, "f": "ghost(x) * width"}).f
    same(f(X), np.zeros_like(X))
    same(derivative(f)(X), 4 * X)


@pytest.mark.parametrize("shape", [(3, 4), (3, 1)])
def test_an_inlined_per_row_op_sees_its_argument_at_the_rows_width(cpu, shape):
    functions = {"power": (["x"], "mean(x * x)")}
    power = {"formula": "mean(x * x)", "backward": {"x": "2 * grad * x / width"}}
    formula = "power(y) ** 2 * x + power(max(x)) ** 2"
    f = package({"power": power, "f": {"inputs": ["x", "y"], "formula": formula}}).f
    check(cpu, f, formula, {"x": X, "y": np.cos(X)[:, : shape[1]]}, functions=functions)


def test_a_gradient_that_lies_in_one_branch_does_not_leak_through_the_other(cpu):
    formula = "sin(where(x > 0, sqrt(x), y))"
    f = package({"f": {"inputs": ["x", "y"], "formula": formula}}).f
    check(cpu, f, formula, {"x": X, "y": np.cos(X)})


def test_a_written_backward_in_a_branch_not_taken_does_not_leak(cpu):
    root = {"formula": "sqrt(x)", "backward": {"x": "0.5 * grad / sqrt(x)"}}
    formula = "where(x > mean(x), x * root(x - mean(x)), 0)"
    check(
        cpu,
        package({"root": root, "f": formula}).f,
        formula,
        {"x": X},
        functions={"root": (["x"], "sqrt(x)")},
        order=3,
    )


# ---- Optimisers


def test_lion_follows_its_update(device):
    update = ["p = p - lr * sign(beta1 * m + (1 - beta1) * grad)", "m = beta2 * m + (1 - beta2) * grad"]
    lion = {"params": {"lr": 1e-4, "beta1": 0.9, "beta2": 0.99}, "state": ["m"], "update": update}
    p, expected, m = device.put(X), X, 0
    optimizer = package(optimizers={"Lion": lion}).optim.Lion([p], lr=0.1)
    for grad in (20 * X, -X, np.cos(X)):
        optimizer.step([device.put(grad)])
        expected, m = expected - 0.1 * np.sign(0.9 * m + 0.1 * grad), 0.99 * m + 0.01 * grad
    same(p, expected)


def test_an_optimiser_may_have_no_state_and_branch_on_its_step_and_choices():
    update = [
        "rate = rounded(lr * sigmoid(step)) if step > 1 and not step == 3 else 0",
        "p = p - rate * (sign(grad) if signed else grad)",
    ]
    ops = package({"rounded": ROUND}, {"Warm": {"params": {"lr": {}, "signed": False}, "update": update}})
    p = np.zeros(2)
    optimizer = ops.optim.Warm([p], 100, signed=True)
    for _ in range(4):
        optimizer.step([np.array([5.0, -5])])
    same(p, np.array([-186.0, 186]))  # 88 on the second step and 98 on the fourth
