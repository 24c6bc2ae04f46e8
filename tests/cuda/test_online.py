"""Sums that are taken while their max still rises, and picks that are loads, against float64."""

import numpy as np
import pytest
from cuda_checks import assert_close, normal, softmax

import opkiln as ok
from opkiln_runtime.core.backends.cuda import geometry

pytestmark = pytest.mark.launch_strategy

WIDTH = 40_003


@pytest.fixture(params=["one block", "a cluster", "two launches"])
def strategy(request, cupy, planning, monkeypatch):
    if request.param == "a cluster" and int(cupy.cuda.Device().compute_capability) < 90:
        pytest.skip("this GPU has no clusters")
    if request.param != "a cluster":
        monkeypatch.setattr(geometry, "_CLUSTER_ARCH", 1000)
    planning.hardware = {"processors": 1 if request.param == "one block" else 16, "shared_bytes": 40 << 10}
    yield
    step = planning.steps[0]
    assert not step.variant.held and step.source.entry.merged
    found = "a cluster" if step.variant.cluster > 1 else ["one block", "two launches"][len(step.launches) - 1]
    assert found == request.param


def awkward_rows():
    ramp = np.linspace(0, 1, WIDTH)
    rows = [ramp, 30 * ramp, 3000 * ramp, -30 * ramp, 0 * ramp, np.floor(4 * ramp), *[normal(WIDTH)] * 5]
    rows = np.array(rows, np.float32)
    rows[-4, 30_000] = 31.7  # all the other terms add up to under 1e-9
    rows[-3, :25_000] = -np.inf
    rows[-2, :25_000] = np.finfo(np.float32).min
    rows[-1] -= 1e4
    return rows


def log_total(x):
    """logsumexp(x) - max(x), with its digits where it is small."""
    z = x.astype(np.float64) - x.max(-1, keepdims=True)
    return np.log1p(np.where(z == 0, 0, np.exp(z)).sum(-1) + ((z == 0).sum(-1) - 1))


def test_each_rows_loss_keeps_its_digits_however_its_max_rises(cupy, strategy):
    x = awkward_rows()
    loss = ok.cross_entropy(cupy.asarray(x), cupy.asarray(x.argmax(-1)), reduction="none")
    # In the row with one large logit, the rounding of x - max(x) alone is worth up to 8 ULP in each term.
    np.testing.assert_allclose(loss.get(), log_total(x), rtol=3 * np.finfo(np.float32).eps)


def test_the_smoothing_term_follows_the_max(cupy, strategy):
    x, target = np.delete(awkward_rows(), -2, axis=0), np.arange(10) * 4444
    x[-2, :25_000] = -1e4
    z = x.astype(np.float64) - x.max(-1, keepdims=True)
    expected = log_total(x) - 0.75 * z[range(10), target] - 0.25 * z.mean(-1)
    loss = ok.cross_entropy(cupy.asarray(x), cupy.asarray(target), label_smoothing=0.25, reduction="none")
    np.testing.assert_allclose(loss.get(), expected, rtol=3 * np.finfo(np.float32).eps)


def test_infinities_and_nan_give_what_two_passes_give(cupy, strategy):
    x = normal(6, WIDTH)
    x[0], x[1, 20_000], x[2, 0], x[3, 20_000], x[4, :-1] = -np.inf, np.inf, np.inf, np.nan, -np.inf
    total = ok.logsumexp(cupy.asarray(x))
    assert_close(total, [-np.inf, np.inf, np.inf, np.nan, x[4, -1], x[5].max() + log_total(x[5])])
    with np.errstate(invalid="ignore"):
        assert_close(ok.softmax(cupy.asarray(x)), softmax(x))


def test_a_max_that_rises_a_thousand_times_leaves_no_drift(cupy, planning):
    planning.hardware = {"processors": 0, "shared_bytes": 20 << 10}
    x = np.linspace(0, np.linspace(0.5, 4, 32), 65_536).astype(np.float32)
    total = ok.softmax(cupy.asarray(x), axis=0).get()[-1]
    np.testing.assert_allclose(total, softmax(x, 0)[-1], rtol=2 * np.finfo(np.float32).eps)
    assert planning.steps[0].launches[0].team_size * 4 * 1000 < len(x)


def test_a_formulas_own_sums_are_taken_online(cupy, strategy):
    op = pytest.importorskip("opkiln_tool").op(
        ["z = x - max(x)", "sum(where(y > 0, exp(z) * z, z / y)) / sum(1 - exp(z) * sin(y)) - min(y)"]
    )
    x, y = awkward_rows()[:7], normal(WIDTH, seed=1)
    y = np.where(y > 0, y, y - 1)
    z = x.astype(np.float64) - x.max(-1, keepdims=True)
    expected = np.where(y > 0, np.exp(z) * z, z / y).sum(-1) / (1 - np.exp(z) * np.sin(y)).sum(-1) - y.min()
    np.testing.assert_allclose(op(cupy.asarray(x), cupy.asarray(y)).get(), expected, rtol=1e-6)


def test_an_empty_row_has_the_identities(cupy):
    assert ok.logsumexp(cupy.empty((2, 0), np.float32)).get().tolist() == [-np.inf] * 2


@pytest.mark.parametrize("axis", [2, 0, (0, 2)])
def test_a_pick_loads_its_element_from_any_layout(cupy, axis):
    inputs = ["x", "y", {"name": "target", "kind": "index"}]
    op = pytest.importorskip("opkiln_tool").op("pick(x * y, target)", inputs=inputs)
    base, y = normal(6, 5, 7), normal(7, 1, 1)
    x = base.transpose(2, 1, 0)[::-1]
    axes = np.atleast_1d(axis)
    rows = np.moveaxis(x * y, axes, range(-len(axes), 0))
    rows = rows.reshape(*rows.shape[: -len(axes)], -1)
    target = np.random.default_rng(0).integers(rows.shape[-1], size=rows.shape[:-1])
    expected = np.take_along_axis(rows, target[..., None], -1)[..., 0]
    target.flat[:2], expected.flat[:2] = (-1, rows.shape[-1]), np.nan
    got = op(cupy.asarray(base).transpose(2, 1, 0)[::-1], cupy.asarray(y), cupy.asarray(target), axis=axis)
    np.testing.assert_array_equal(got.get(), expected)
