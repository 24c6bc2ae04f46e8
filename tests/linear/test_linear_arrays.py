"""Ops over `linear` on arrays and on the tape."""

import tracemalloc

import numpy as np
import pytest
from linear_cases import (
    as_tuple,
    cross_entropy,
    every_case,
    head,
    normal,
    package_of,
    targets,
    top_k_loss,
    top_words,
    torch,
    use_small_chunks,
    with_gradients,
)

import opkiln as ok
from devices import host
from opkiln_runtime.core.dispatch.array_launcher import ArrayLauncher
from opkiln_runtime.core.ops import chunks
from opkiln_runtime.tape import launch


@pytest.fixture
def products(monkeypatch):
    """The multiplications of the matrix products so far."""
    counts, matmul = [], launch._Arrays.matmul

    def counted(self, a, b, out=None):
        counts.append(a.size * b.shape[1])
        return matmul(self, a, b, out)

    monkeypatch.setattr(launch._Arrays, "matmul", counted)
    return counts


def arrays(dtype=np.float64):
    return [*(x.numpy().astype(dtype) for x in head()), targets().numpy()]


@every_case
def test_values_and_gradients_are_those_of_pytorch(name, peer, inputs, options, monkeypatch):
    use_small_chunks(monkeypatch)
    expected, gradients = with_gradients(peer, inputs, **options)
    function, given = getattr(package_of(name), name), [x.numpy() for x in inputs]
    tensors = [ok.Tensor(x, requires_grad=True) if x.dtype.kind == "f" else x for x in given]
    sources = [x for x in tensors if isinstance(x, ok.Tensor)]
    with ok.GradientTape(persistent=True) as tape:
        results = as_tuple(function(*tensors, **options))
        total = sum(result.sin().sum() for result in results if result.dtype.kind == "f")
    first, second = tape.gradient(total, sources), tape.gradient(total, sources)
    for ours, plain, theirs in zip(results, as_tuple(function(*given, **options)), expected, strict=True):
        np.testing.assert_allclose(ours.data, theirs.detach().numpy(), rtol=1e-12, strict=True)
        np.testing.assert_array_equal(plain, ours.data, strict=True)
    for ours, again, theirs in zip(first, second, gradients, strict=True):
        np.testing.assert_allclose(ours.data, theirs.numpy(), rtol=1e-9, atol=1e-13, strict=True)
        np.testing.assert_array_equal(again.data, ours.data)


def test_an_ignored_row_adds_nothing_whatever_it_holds(device, monkeypatch):
    use_small_chunks(monkeypatch)
    (loss,), gradients = with_gradients(cross_entropy, [*head(), targets()])
    h, w, target = arrays()
    h[target < 0] = np.nan
    inputs = [*map(device.put, (h, w, target))]
    np.testing.assert_allclose(host(ok.linear_cross_entropy(*inputs)), loss.item(), rtol=1e-12)
    dh, dw, dbias = ok.linear_cross_entropy_backward(*inputs, None, 1.0)
    assert dbias is None
    for ours, theirs in zip((dh, dw), gradients, strict=True):
        np.testing.assert_allclose(host(ours) * np.cos(loss.item()), theirs, rtol=1e-9, atol=1e-13)


def test_gathered_results_take_no_second_buffer_of_logits(device, monkeypatch):
    """The gradient of the logits overwrites them. A call that could not would copy it back."""
    use_small_chunks(monkeypatch)
    monkeypatch.setattr(ArrayLauncher, "assign", None)
    inputs = [*head(), top_words(), normal(3)]
    h, w = (x.requires_grad_() for x in inputs[:2])
    expected = torch.autograd.grad(top_k_loss(*inputs), (h, w))
    arrays = [device.put(x.detach().numpy()) for x in inputs]
    found = package_of("top_k_loss").top_k_loss_backward(*arrays, 1.0, wanted=(True, True, False))
    for ours, theirs in zip(found, expected, strict=False):
        np.testing.assert_allclose(host(ours), theirs, rtol=1e-9, atol=1e-13)


def test_loss_scaling_reaches_float16_gradients_before_they_are_rounded(device):
    """Unscaled, each gradient here is below the smallest float16."""
    h, w, target = np.full((8, 4), 2.0**-12), np.zeros((8192, 4)), np.arange(8)
    inputs = [device.put(x) for x in (h.astype(np.float16), w.astype(np.float16), target)]
    assert ok.linear_cross_entropy(*inputs).dtype == np.float32
    _, dw, _ = ok.linear_cross_entropy_backward(*inputs, None, 2.0**15, wanted=(False, True, False))
    np.testing.assert_array_equal(host(dw)[8:], np.float16(2.0**15 * 2.0**-12 / 8192), strict=False)
    assert dw.dtype == np.float16


def test_the_weights_gradient_is_summed_in_float32(monkeypatch):
    """In bfloat16, a sum of ones stops at 256."""
    use_small_chunks(monkeypatch)
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    h, w = np.ones((2048, 1), bfloat16), np.zeros((2, 1), bfloat16)
    _, dw, _ = ok.linear_cross_entropy_backward(h, w, np.zeros(2048, int), None, 1.0, reduction="sum")
    np.testing.assert_array_equal(dw, np.array([[-1024], [1024]], bfloat16), strict=True)


@pytest.mark.parametrize(
    ("learns", "reduction", "count"),
    [((0, 1), "mean", 3), ((0,), "sum", 2), ((1,), "mean", 2), ((), "mean", 1), ((0, 1), "none", 4)],
)
def test_only_the_needed_products_run_and_only_on_kept_rows(learns, reduction, count, products):
    h, w, target = arrays()
    tensors = [ok.Tensor(x, requires_grad=index in learns) for index, x in enumerate((h, w))]
    with ok.GradientTape() as tape:
        loss = ok.linear_cross_entropy(*tensors, target, reduction=reduction).sum()
    tape.gradient(loss, [tensors[index] for index in learns])
    assert sum(products) == count * (target >= 0).sum() * w.size


def test_a_half_weight_is_never_widened_whole():
    rng = np.random.default_rng(0)
    h, w = (rng.standard_normal((rows, 64)).astype(np.float16) / 4 for rows in (3, 20000))
    target = np.array([0, 2048, 19999])
    expected = ok.linear_cross_entropy(h.astype(np.float32), w.astype(np.float32), target)
    ok.linear_cross_entropy(h, w, target)
    tracemalloc.start()
    found = ok.linear_cross_entropy(h, w, target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(found, expected, 1e-6)
    assert peak < w.nbytes


def test_the_logits_never_exist_whole():
    h, w, target = np.ones((8192, 2)), np.ones((2048, 2)), np.zeros(8192, int)
    ok.linear_cross_entropy_backward(h[:2], w, target[:2], None, 1.0)
    tracemalloc.start()
    ok.linear_cross_entropy_backward(h, w, target, None, 1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 << 20 < peak < len(h) * len(w) * 8 / 10


@pytest.mark.parametrize(
    ("rows", "classes", "width", "expected"),
    [(4096, 32000, 512, 512), (600, 32000, 512, 300), (4096, 128256, 4096, 512), (4096, 1 << 20, 8, 16)],
)
def test_chunks_are_equal_and_sized_by_bytes(rows, classes, width, expected):
    assert chunks.chunk_rows(rows, 4 * classes, 4 * classes * width, on_host=True) == expected


@pytest.mark.parametrize("target", [np.full(3, -100), np.zeros(0, int)], ids=["all ignored", "no rows"])
def test_the_mean_of_nothing_is_nan_with_gradient_zero(target):
    inputs = np.ones((len(target), 2)), np.ones((5, 2)), target
    assert np.isnan(ok.linear_cross_entropy(*inputs))
    assert ok.linear_cross_entropy(*inputs, reduction="sum") == 0
    dh, dw, _ = ok.linear_cross_entropy_backward(*inputs, None, 1.0)
    assert (dh.shape, dw.shape, dh.any(), dw.any()) == ((len(target), 2), (5, 2), False, False)


def test_out_is_filled():
    out = np.zeros(targets().shape)
    assert ok.linear_cross_entropy(*arrays(), reduction="none", out=out) is out
    np.testing.assert_allclose(out, cross_entropy(*head(), targets(), reduction="none"), rtol=1e-12)
    with pytest.raises(ValueError, match=r"out must have shape \(\), got \(2, 7\)"):
        ok.linear_cross_entropy(*arrays(), out=out)


def test_a_second_derivative_raises():
    h, w, target = arrays()
    gradient = ok.grad(lambda h: ok.linear_cross_entropy(h, w, target))
    with pytest.raises(
        NotImplementedError, match="linear_cross_entropy: an op over linear has first derivatives"
    ):
        ok.grad(lambda h: gradient(h).sum())(h)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda h, w, t: (h, w.T, t),
            ValueError,
            r"hidden must have shape \(..., H\) and weight .* \(6, 37\)",
        ),
        (lambda h, w, t: (h, w, t[0]), ValueError, r"target must have shape \(2, 7\)"),
        (lambda h, w, t: (h, w, t + 200), ValueError, "target must be from 0 to 36 or be ignored"),
        (lambda h, w, t: (h, w, t, w[0]), ValueError, r"bias must broadcast to shape \(2, 7, 37\)"),
        (lambda h, w, t: (h.astype(int), w, t), TypeError, "hidden must be a float16, .* got dtype int64"),
        (lambda h, w, t: (h, 2.0, t), TypeError, "weight must be .* got a number"),
    ],
)
def test_a_bad_call_names_its_fault(change, error, message):
    with pytest.raises(error, match=f"linear_cross_entropy: {message}"):
        ok.linear_cross_entropy(*change(*arrays()))
