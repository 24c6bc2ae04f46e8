"""The norms and the losses through the tape, against PyTorch, to second order."""

import numpy as np
import pytest

import opkiln as ok
from autograd_peer import assert_close, assert_like_torch, both_orders, normal
from devices import host
from sampling import only

torch = pytest.importorskip("torch")
F = torch.nn.functional

every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
X, WEIGHT, BIAS = normal(2, 3, 5), normal(5), normal(5, seed=3)


@pytest.mark.parametrize("weights", [(), (WEIGHT,), (WEIGHT, BIAS)], ids=["plain", "weight", "both"])
@both_orders
def test_layer_norm(device, order, weights):
    ours, theirs = (lambda *a: ok.layer_norm(*a, eps=0.1)), (lambda x, *w: F.layer_norm(x, [5], *w, eps=0.1))
    assert_like_torch(device, ours, X, *weights, theirs=theirs, order=order)


@pytest.mark.parametrize("weights", [(), (WEIGHT,)], ids=["plain", "weight"])
@both_orders
def test_rms_norm(device, order, weights):
    assert_like_torch(
        device, ok.rms_norm, X, *weights, theirs=lambda x, *w: F.rms_norm(x, [5], *w, eps=1e-6), order=order
    )


@pytest.mark.parametrize("use", [lambda y, h: y * h, lambda y, h: y], ids=["both results", "one result"])
@both_orders
def test_add_rms_norm(device, order, use):
    def theirs(x, residual, weight):
        return use(F.rms_norm(x + residual, [5], weight, eps=1e-6), x + residual)

    assert_like_torch(
        device, lambda *a: use(*ok.add_rms_norm(*a)), X, X[::-1] ** 2, WEIGHT, theirs=theirs, order=order
    )


@pytest.mark.parametrize("reduction", only(["mean"], ["mean", "sum", "none"]))
@pytest.mark.parametrize("name", ["mse_loss", "huber_loss", "binary_cross_entropy_with_logits"])
@both_orders
def test_elementwise_losses_in_both_inputs(device, order, name, reduction):
    ours, theirs = (lambda *a, of=of: getattr(of, name)(*a, reduction=reduction) for of in (ok, F))
    assert_like_torch(device, ours, 2 * X, 1 / (1 + np.exp(X[::-1])), theirs=theirs, order=order)


def cross_entropies(device, target, **options):
    """Ours and PyTorch's, which has its classes on axis 1."""
    return (
        lambda logits: ok.cross_entropy(logits, device.put(target), **options),
        lambda logits: F.cross_entropy(logits.movedim(-1, 1), torch.tensor(target), **options),
    )


@every_reduction
@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
@pytest.mark.parametrize("ignored", [-100, 2])
@both_orders
def test_cross_entropy_with_ignored_targets(device, order, reduction, label_smoothing, ignored):
    options = {"reduction": reduction, "label_smoothing": label_smoothing, "ignore_index": ignored}
    ours, theirs = cross_entropies(device, np.array([[0, ignored, 4], [1, 1, ignored]]), **options)
    assert_like_torch(device, ours, X, theirs=theirs, order=order)


@every_reduction
@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
def test_masked_logits_ignored_targets_and_smoothing_together(device, reduction, label_smoothing):
    # Smoothing gives a masked class some weight, so its row's loss is infinite. Its gradient is not.
    logits, target = X.copy(), np.array([[0, -100, 4], [1, 1, -100]])
    logits[0, :, 2:4] = -np.inf
    ours, theirs = cross_entropies(device, target, reduction=reduction, label_smoothing=label_smoothing)
    peer = torch.tensor(logits, requires_grad=True)
    expected = theirs(peer)
    expected.backward(torch.ones_like(expected))

    logits[1, 2] = [np.nan, np.inf, -np.inf, 0, 0]  # an ignored row may hold anything
    t = device.tensor(logits)
    with ok.GradientTape() as tape:
        loss = ours(t)
    gradient = tape.gradient(loss, t, grad=device.put(np.ones(loss.shape)))
    assert_close(loss, expected)
    assert np.isfinite(host(gradient)).all()
    assert_close(gradient, peer.grad)


def test_if_every_target_is_ignored_the_mean_is_nan_and_the_gradient_zero(device):
    loss, gradient = ok.value_and_grad(ok.cross_entropy)(device.put(X), device.put(np.full((2, 3), -100)))
    assert np.isnan(host(loss))
    assert not host(gradient).any()


@pytest.mark.parametrize("bad", [5, -1, 2**40])
def test_a_target_out_of_range_is_refused_on_the_cpu(bad):
    with pytest.raises(
        ValueError, match=f"cross_entropy: target must be from 0 to 4 or be ignored, got {bad}"
    ):
        ok.grad(ok.cross_entropy)(X[0], np.array([0, bad, 1]))


@pytest.mark.parametrize("bad", [5, -1, 2**40])
def test_a_target_out_of_range_makes_its_row_nan_on_cuda(cuda, bad):
    with ok.GradientTape():
        losses = ok.cross_entropy(cuda.tensor(X[0]), cuda.put([0, bad, 1]), reduction="none")
    assert np.isnan(host(losses)).tolist() == [False, True, False]
