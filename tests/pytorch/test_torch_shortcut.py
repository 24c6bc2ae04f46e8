"""The second call of a layout on the CPU skips Python's launcher, and must not differ from the first."""

import sys

import pytest
from torch_cases import close, torch

import opkiln as ok
from opkiln_runtime.core.dispatch.launcher import Launcher

F, ot = torch.nn.functional, ok.torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_a_repeated_call_is_not_planned_again_forwards_or_backwards(monkeypatch):
    def compare():
        x, weight = torch.randn(3, 11, requires_grad=True), torch.nn.Parameter(torch.randn(11))
        target = torch.randint(11, (3,))
        ours = ot.cross_entropy(ot.add(ot.layer_norm(x, weight), 2), target)
        theirs = F.cross_entropy(F.layer_norm(x, [11], weight) + 2, target)
        close(ours, theirs)
        close(torch.autograd.grad(ours, (x, weight)), torch.autograd.grad(theirs, (x, weight)))

    compare()
    monkeypatch.delattr(Launcher, "_describe")
    compare()


def test_tensors_of_one_shape_are_told_apart():
    base = torch.randn(8, 8)
    whole = (base * 3).int()
    views = [base[:4, :4], base[4:, 3:7], base[:4, :4].T, base[::2, ::2], torch._neg_view(base[:4, :4])]
    views += [
        x[:4, :4] for x in (base.half(), base.bfloat16(), base.double(), whole, whole.abs().byte(), base > 0)
    ]
    for x in views * 2:
        close(ot.mul(x, base[:4, :4]).double(), x.double() * base[:4, :4], rtol=1e-6, atol=0)


def test_a_slice_of_a_gradient_that_has_no_memory_is_not_read():
    x = torch.randn(4, requires_grad=True)
    torch.autograd.grad(ot.silu(x), x, torch.ones(4))
    for parts in ([x, ot.silu(x)], [ot.silu(x), x]):
        close(torch.autograd.grad(torch.cat(parts).sgn().sum(), x)[0], torch.zeros(4))


def test_settings_numbers_and_params_are_read_at_each_call():
    x = torch.randn(5, 5)
    for _ in range(2):
        for dim, number in ((0, 2), (1, 0.25)):
            close(ot.softmax(x, dim=dim), x.softmax(dim))
            close(ot.softmax(x, dim=dim, dtype=torch.float64), x.double().softmax(dim))
            close(ot.mul(x, number), x * number)
            close(ot.leaky_relu(x, number), F.leaky_relu(x, number))


def test_what_a_first_call_refuses_a_later_one_refuses():
    x = torch.randn(2, 7)
    ot.cross_entropy(x, torch.tensor([0, 6])), ot.elu(x), ot.log(x)
    with pytest.raises(ValueError, match="target must be from 0 to 6"):
        ot.cross_entropy(x, torch.tensor([0, 7]))
    with pytest.raises(ValueError, match="alpha is too large"):
        ot.elu(x, 10**400)
    for other in [x.to_sparse(), *([x.to_mkldnn()] if torch.backends.mkldnn.is_available() else [])]:
        with pytest.raises(TypeError, match="must be a dense tensor"):
            ot.elu(other)
    with ok.detect_anomaly(), pytest.raises(FloatingPointError, match="log"):
        ot.log(x)


def test_results_are_as_pytorch_would_make_them():
    x = torch.randn(3, 4).T
    for inference in (False, True, False):
        with torch.inference_mode(inference):
            y = ot.silu(x)
        assert (y.is_inference(), y.stride()) == (inference, x.stride())
    assert y.resize_(100).shape == (100,)
    assert ot.silu(x.to("meta")).is_meta


def test_no_reference_is_leaked():
    x = torch.randn(6)
    ot.silu(x)
    counts = sys.getrefcount(x), sys.getrefcount(x.untyped_storage())
    results = [ot.silu(x) for _ in range(10)]
    assert counts == (sys.getrefcount(x), sys.getrefcount(x.untyped_storage()))
    ours, theirs = results.pop(), F.silu(x)
    assert sys.getrefcount(ours) == sys.getrefcount(theirs)
