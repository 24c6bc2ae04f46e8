"""Parts of rows, several axes, groups and `kind: row`, compiled, against NumPy."""

import numpy as np
import pytest
from formula_reference import package
from interpreter import Interpreted
from numpy.testing import assert_allclose, assert_array_equal

from devices import host

slow = pytest.mark.slow
INDEX, ROW = {"name": "k", "kind": "index"}, {"name": "r", "kind": "row"}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def same(got, expected):
    assert_allclose(host(got), expected, rtol=1e-12, atol=1e-13, strict=True)


def interpreted(formula, **fields):
    return Interpreted({"schema_version": 1, "package": "mine", "ops": {"f": {"formula": formula, **fields}}})


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_slice_follows_python(step):
    f = interpreted(f"x[a:b:{step}]", params={"a": 0, "b": 0})
    for width in (0, 1, 5):
        for a, b in np.array([*np.ndindex(15, 15)]) - 7:
            x, grad = normal(2, width), np.zeros((2, width))
            assert_array_equal(f(x, a=a, b=b), x[:, a:b:step], strict=True)
            grad[:, a:b:step] = x[:, a:b:step]
            assert_array_equal(f.backward(x, x[:, a:b:step], a=a, b=b)[0], grad, strict=True)


def test_a_reduction_runs_over_its_arguments_length():
    f = interpreted("concat(mean(x[1:]), len(x[1:]), width, sum(position[::2]), argmax(x[2:]), max(x[9:]))")
    assert f(np.array([[9.0, 1, 2, 6, 3]])).tolist() == [[3, 4, 5, 6, 1, -np.inf]]


def test_an_empty_part_adds_nothing_to_a_gradient():
    f = interpreted("concat(x, rms_norm(x[3:]) * r)", inputs=["x", ROW])
    assert f.backward(normal(2, 3), normal(2), normal(2, 3))[1].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("formula", "keywords", "message"),
    [
        ("x[:2] + x[:3]", {}, "rows that meet in a step must have one length, or 1, got lengths 2 and 3"),
        ("interleave(x, y)", {}, "got lengths 5 and 4"),
        ("sum(x[1:] * y[1:])", {}, "got lengths 4 and 3"),
        ("split(x, 3)[0]", {}, "a row of length 5 cannot be split into 3 equal parts"),
        ("x[:n]", {"n": 1.5}, "n must be a whole number, got 1.5"),
        ("x[:n]", {"n": np.inf}, "n must be a whole number, got inf"),
        ("x[:width // n]", {"n": 0}, r"a bound of a slice divides by 0, for rows of lengths \[5, 4\]"),
        ("x[1:]", {"axis": (0, 1)}, r"axis must be one axis, .* got \(0, 1\)"),
        ("x[1:]", {"axis": 0}, r"x and y must broadcast together, got shapes \(2, 5\) and \(2, 4\)"),
        ("x[1:]", {"out": np.ones((2, 5))}, r"out must have shape \(2, 4\), got \(2, 5\)"),
    ],
)
def test_lengths_that_do_not_fit_are_refused(formula, keywords, message):
    f = package({"f": {"inputs": ["x", "y"], "params": {"n": 1}, "formula": formula}}).f
    with pytest.raises(ValueError, match=f"^f: .*{message}"):
        f(np.ones((2, 5)), np.ones((2, 4)), **keywords)


def shifted(x, w, axis):
    x, w = np.moveaxis(x, axis, -1), np.moveaxis(w, axis, -1)
    return np.moveaxis(np.concatenate([x[..., 1::2] * w, x[..., ::2]], -1), -1, axis)


@pytest.fixture(scope="module")
def shift():
    inputs = ["x", {"name": "w", "kind": "weight"}]
    return package({"f": {"inputs": inputs, "formula": "concat(x[1::2] * w, x[::2])"}})


@pytest.mark.parametrize(
    ("make", "axis", "w_shape"),
    [
        pytest.param(lambda put: put(normal(3, 4, 43)), -1, (1, 4, 21), id="dense"),
        pytest.param(lambda put: put(normal(3, 43, 4)), 1, (1, 21, 1), id="a middle axis"),
        pytest.param(lambda put: put(normal(3, 90))[::-1, ::-2], 1, (3, 22), id="reversed", marks=slow),
        pytest.param(lambda put: put(normal(43, 70)).T, 1, (1, 1), id="one weight", marks=slow),
        pytest.param(lambda put: put(normal(300, 2)), 1, (1, 1), id="pairs", marks=slow),
        pytest.param(lambda put: put(normal(2, 40_001)), 1, (1, 20_000), id="long", marks=slow),
        pytest.param(lambda put: put(normal(3, 1)), 1, (1, 1), id="one element", marks=slow),
        pytest.param(lambda put: put(normal(3, 0)), 1, (1, 1), id="empty rows", marks=slow),
        pytest.param(lambda put: put(normal(0, 6)), 1, (1, 3), id="no rows"),
    ],
)
def test_parts_take_any_layout_and_the_other_axes_broadcast(device, shift, make, axis, w_shape):
    x, w = make(device.put), normal(*w_shape)
    same(shift.f(x, device.put(w), axis=axis), shifted(host(x), w, axis))
    grad, along_x, along_w = np.cos(host(x)), np.sin(host(x)), np.sin(w)
    dx, dw = map(host, shift.f_backward(x, device.put(w), device.put(grad), axis=axis))
    assert (dx.shape, dw.shape) == (x.shape, w.shape)
    same((dx * along_x).sum(), (grad * shifted(along_x, w, axis)).sum())
    change = shifted(host(x), along_w, axis) - shifted(host(x), 0 * w, axis)
    same((dw * along_w).sum(), (grad * change).sum())


def test_an_op_that_moves_elements_is_right_when_out_is_its_input(device, shift):
    x, w = normal(3, 4, 43), normal(1, 4, 21)
    for _ in range(2):  # the second call finds its plan
        y, grad = device.put(x), device.put(np.cos(x))
        expected = host(shift.f_backward(y, device.put(w), grad)[0])
        assert shift.f_backward(y, device.put(w), grad, out=(grad, None))[0] is grad
        assert shift.f(y, device.put(w), out=y) is y
        same(y, shifted(x, w, -1))
        same(grad, expected)


def test_an_index_is_checked_against_the_length_in_which_it_picks():
    f = package({"f": {"inputs": ["x", INDEX], "formula": "pick(x[2:], k)"}}).f
    same(f(normal(2, 5), [0, 2]), normal(2, 5)[[0, 1], [2, 4]])
    with pytest.raises(ValueError, match="f: k must be from 0 to 2, got 3"):
        f(normal(2, 5), [0, 3])


@pytest.mark.parametrize("rows", [3, 200])  # one tile, and several
@pytest.mark.parametrize("reduction", ["mean", pytest.param("none", marks=slow)])
def test_a_loss_over_parts_counts_its_own_results(device, reduction, rows):
    loss = {"inputs": ["x", "t"], "loss": {"ignore": "t < 0"}, "formula": "(x[1:] - x[:-1]) * t"}
    ops, x, t = package({"f": loss}), normal(rows, 20), normal(rows, 19)
    losses, share = np.diff(x) * t * (t >= 0), 1 / (t >= 0).sum() if reduction == "mean" else 1
    got = ops.f(device.put(x), device.put(t), reduction=reduction)
    same(got, losses.sum() * share if reduction == "mean" else losses)
    dx, dt = ops.f_backward(device.put(x), device.put(t), device.put(np.ones(got.shape)), reduction=reduction)
    same(dx, -np.diff(t * (t >= 0) * share, prepend=0, append=0))
    same(dt, np.diff(x) * (t >= 0) * share)


def test_a_written_backward_may_take_parts():
    """It is wrong on purpose, so that a derived one cannot pass."""
    backward = {"x": "concat(grad[-n:], 2 * grad[:-n])"}
    rotate = {"params": {"n": 1}, "formula": "concat(x[n:], x[:n])", "backward": backward}
    ops = {"rotate": rotate, "f": {"formula": "rotate(x[1:], width // 2)"}}
    x, grad = np.zeros((1, 4)), np.array([[1.0, 2, 3]])
    assert interpreted(**rotate).backward(x[:, 1:], grad, n=1)[0].tolist() == [[3, 2, 4]]
    inlining = Interpreted({"schema_version": 1, "package": "mine", "ops": ops})
    assert inlining.backward(x, grad)[0].tolist() == [[0, 2, 3, 2]]


@pytest.mark.parametrize("axis", [(2, 0), pytest.param((1, 2), marks=slow), pytest.param([-1], marks=slow)])
def test_several_axes_make_one_row_in_c_order(device, axis):
    formula = "softmax(x) * position * r + pick(x, k) / width"
    ops = package({"f": {"inputs": ["x", INDEX, ROW], "formula": formula}})
    x, grad, axes = normal(3, 2, 19), np.cos(normal(3, 2, 19)), sorted(np.mod(axis, 3))

    def as_rows(array):
        moved = np.moveaxis(host(array), axes, range(-len(axes), 0))
        return moved.reshape(*moved.shape[: -len(axes)], -1)

    rows, rows_grad = as_rows(x), as_rows(grad)
    width, r = rows.shape[-1], normal(*rows.shape[:-1])
    k = np.arange(r.size).reshape(r.shape) * 17 % width
    shares, picked = np.exp(rows) / np.exp(rows).sum(-1, keepdims=True), np.arange(width) == k[..., None]
    value = shares * np.arange(width) * r[..., None] + (rows * picked).sum(-1, keepdims=True) / width
    same(as_rows(ops.f(*map(device.put, (x, k, r)), axis=axis)), value)
    dx, dr = ops.f_backward(*map(device.put, (x, k, r, grad)), axis=axis)
    weighted = rows_grad * np.arange(width) * shares
    through_softmax = r[..., None] * (weighted - shares * weighted.sum(-1, keepdims=True))
    same(as_rows(dx), through_softmax + picked * rows_grad.sum(-1, keepdims=True) / width)
    same(dr, weighted.sum(-1))


def test_a_row_input_has_an_indexs_shape_and_leaves_the_dtype_alone():
    ops = package({"f": {"inputs": ["x", ROW | {"default": 2}], "formula": "x * r"}})
    x, r = np.ones((2, 3), np.float16), np.float32([1, 3])
    assert_array_equal(ops.f(x, r), np.float16([[1] * 3, [3] * 3]), strict=True)
    assert_array_equal(ops.f_backward(x, r, x)[1], np.float32([3, 3]), strict=True)
    assert_array_equal([ops.f(x), ops.f(x, 2)], [2 * x] * 2)
    with pytest.raises(
        ValueError, match=r"f: r must have shape \(2,\) \(one for each row\), got shape \(2, 1\)"
    ):
        ops.f(x, r[:, None])


@pytest.mark.parametrize("shape", [(3, 1), (3,), ()])
@pytest.mark.parametrize("formula", ["-w * pick(log_softmax(x), k)", "w * cross_entropy(x / w, k)"])
def test_a_loss_is_not_counted_once_for_each_element_of_its_row(formula, shape):
    f = package(
        {"f": {"inputs": ["x", INDEX, {"name": "w", "kind": "weight"}], "loss": True, "formula": formula}}
    ).f
    with pytest.raises(
        ValueError, match=r"f: w spreads .* must have shape \(3, 3\), got .* give it kind: row"
    ):
        f(normal(3, 3), [0, 1, 2], np.ones(shape), reduction="sum")


def test_a_spread_loss_is_computed_where_that_is_right():
    f = package({"f": {"inputs": ["x", "y"], "loss": True, "formula": "abs(y - mean(x))"}}).f
    x, y = normal(3, 4), normal(1, 3, 4)[0]
    errors = abs(y - x.mean(1, keepdims=True))
    same(f(x, y, reduction="sum"), errors.sum())
    same(f(x, y[:, :1]), errors[:, 0].mean())
    with pytest.raises(ValueError, match="y spreads each row's loss"):
        f(x, y[:, :1], reduction="none")


def test_a_param_takes_the_limit_of_the_op_that_it_is_passed_to():
    ops = package(
        {
            "f": {"params": {"rate": 0.1}, "formula": "2 * dropout(x, rate)"},
            "guarded": {"params": {"a": 1}, "formula": "celu(x, a) if a != 0 else x"},
        }
    )
    with pytest.raises(ValueError, match=r"f: rate must meet 0 <= rate <= 1, got 1\.5"):
        ops.f(np.ones(3), 1.5)
    assert ops.guarded(-1.0, 0) == -1


def test_a_schema_may_use_the_languages_names_as_its_own():
    own = {name: f"x + {n}" for n, name in enumerate(["len", "split", "rand", "concat", "argmax", "dropout"])}
    f = {
        "inputs": ["x", "interleave", {"name": "sizes", "kind": "weight"}],
        "params": {"seed": 2, "groups": 3, "dtype": 4},
        "formula": [
            "argmin = len(split(rand(concat(argmax(dropout(x))))))",
            "argmin * interleave + sizes * seed * groups * dtype",
        ],
    }
    ops = package(own | {"f": f})
    arrays = {"x": normal(3), "interleave": normal(2, 3), "sizes": normal(1)}
    same(ops.f(*arrays.values(), seed=0.5), (arrays["x"] + 15) * arrays["interleave"] + 6 * arrays["sizes"])


@slow
def test_a_users_op_runs_over_groups(device):
    op = {"params": {"count": {}}, "groups": "count", "formula": "sum(x * position) / width"}
    ops, x = package({"f": op}), normal(2, 6, 5)
    same(ops.f(device.put(x), 3), (x.reshape(2, 3, 10) * np.arange(10)).mean(-1))
    dx = ops.f_backward(device.put(x), device.put(np.ones((2, 3))), count=3)
    same(dx, np.tile(np.arange(10) / 10, (2, 3)).reshape(x.shape))
