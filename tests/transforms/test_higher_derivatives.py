"""Derivatives to the third order, on the tape and through the bridge, against PyTorch's own ops."""

import functools

import numpy as np
import pytest

import opkiln as ok
import opkiln_tool
from autograd_peer import assert_close, normal
from opkiln_runtime.core.dispatch.launcher import Launcher

torch = pytest.importorskip("torch")
F = torch.nn.functional

OPS = {
    "noisy": {"formula": ["a, b = split(x, 2)", "concat(a, b * a) * where(rand() < 0.4, 0, sin(x))"]},
    "noise": {"formula": ["a, b = split(x, 2)", "concat(a, b) * (rand() >= 0.4)"]},
    "roots": {"formula": "concat(sqrt(x)[1::2] * mean(x), x[:1] * (position[:1] + len(x)))"},
    "weighted": {
        "inputs": ["x", {"name": "target", "kind": "index"}, {"name": "scale", "kind": "row"}],
        "loss": {"ignore": "target < 0"},
        "formula": "scale * scale * pick(log_softmax(x[1:]), target)",
    },
    "after_peak": {"formula": "where(position >= argmax(x), x * x, sin(x))"},
    "cube": {"formula": "x * x * x", "backward": {"x": "3 * grad * x * x"}},
    "cubed_half": {"formula": ["a, b = split(x, 2)", "cube(a) * b"]},
}
TARGET = np.array([2, -1, 0])


@functools.cache
def mine():
    return opkiln_tool.load({"schema_version": 1, "package": "higher", "ops": OPS})


class OnTape:
    def __init__(self, device):
        self.ops, self.put, self.axis, self.grad = ok, device.put, "axis", ok.grad

    @property
    def mine(self):
        return mine()


class InPyTorch:
    axis, put = "dim", staticmethod(torch.tensor)

    @property
    def ops(self):
        return ok.torch

    @property
    def mine(self):
        return mine().torch

    @staticmethod
    def grad(f):
        def gradient(values):
            values = [x if x.requires_grad else x.detach().requires_grad_() for x in values]
            return torch.autograd.grad(f(values), values, create_graph=True)

        return gradient


def rope(x, cos, sin, interleaved=False):
    n = cos.shape[-1]
    a, b = (x[..., : 2 * n : 2], x[..., 1 : 2 * n : 2]) if interleaved else (x[..., :n], x[..., n : 2 * n])
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), x[..., 2 * n :]], -1)


def dropped(x):
    return torch.tensor(ok.dropout(np.ones(x.shape), 0.25, seed=2**63 + 5)) * x


def noisy(x):
    kept = torch.tensor(mine().noise(np.ones(x.shape), axis=0, seed=7))
    a, b = x.chunk(2)
    return torch.cat([a, b * a]) * kept * x.sin()


def weighted(x, scale):
    losses = F.cross_entropy(x[:, 1:], torch.tensor(TARGET), ignore_index=-1, reduction="none")
    return -(scale * scale * losses).sum() / 2


def after_peak(x):
    return torch.where(torch.arange(x.shape[1]) >= x.argmax(1, keepdim=True), x * x, x.sin())


def with_zeros_between(array):
    return np.abs(array) * (np.arange(array.shape[-1]) % 2)


# Ours, PyTorch's, and the inputs.
CASES = {
    "rope": (lambda w, *xs: w.ops.rope(*xs), rope, [normal(3, 7), normal(3, 2), normal(2)]),
    "rope of pairs, with one row of sines for all": (
        lambda w, *xs: w.ops.rope(*xs, interleaved=True),
        functools.partial(rope, interleaved=True),
        [normal(2, 3, 6), normal(3, 3), normal(1, 3)],
    ),
    "packed_glu": (
        lambda w, x: w.ops.packed_glu(x, **{w.axis: 0}),
        lambda x: F.silu(x[:2]) * x[2:],
        [normal(4, 3)],
    ),
    "dropout": (lambda w, x: w.ops.dropout(x, 0.25, seed=2**63 + 5), dropped, [normal(3, 7)]),
    "group_norm": (
        lambda w, *xs: w.ops.group_norm(*xs, groups=2),
        lambda x, *affine: F.group_norm(x, 2, *affine),
        [normal(2, 6, 3), normal(6), normal(6, seed=1)],
    ),
    "several axes": (
        lambda w, x: w.ops.softmax(x, **{w.axis: (0, 2)}),
        lambda x: (x - x.logsumexp((0, 2), keepdim=True)).exp(),
        [normal(2, 3, 4)],
    ),
    "random parts": (lambda w, x: w.mine.noisy(x, **{w.axis: 0}, seed=7), noisy, [normal(6, 3)]),
    "infinite derivatives outside a slice": (
        lambda w, x: w.mine.roots(x),
        lambda x: torch.cat([x[:, 1::2].sqrt() * x.mean(1, keepdim=True), 5 * x[:, :1]], 1),
        [with_zeros_between(normal(3, 5))],
    ),
    "a float for each row": (
        lambda w, x, scale: w.mine.weighted(x, w.put(TARGET), scale),
        weighted,
        [normal(3, 4), normal(3)],
    ),
    "exact positions": (lambda w, x: w.mine.after_peak(x), after_peak, [normal(3, 5)]),
    "a written backward on a part": (
        lambda w, x: w.mine.cubed_half(x),
        lambda x: x[:, :2] ** 3 * x[:, 2:],
        [normal(3, 4)],
    ),
}
QUICK = ("rope", "dropout")
cases = pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)


def derivatives(way, f, arrays):
    """The first three gradients of the sum of f cubed, each after contracting the last with noise."""

    def scalar(depth, values):
        if depth == 0:
            result = f(*values)
            return (result * result * result).sum()
        grads = way.grad(functools.partial(scalar, depth - 1))(values)
        return sum((grad * way.put(normal(*grad.shape, seed=depth))).sum() for grad in grads)

    return [way.grad(functools.partial(scalar, depth))([*map(way.put, arrays)]) for depth in range(3)]


def check(way, name):
    ours, theirs, arrays = CASES[name]
    found = derivatives(way, functools.partial(ours, way), arrays)
    for grads, expected in zip(found, derivatives(InPyTorch(), theirs, arrays), strict=True):
        for grad, peer in zip(grads, expected, strict=True):
            assert_close(grad.detach().numpy() if isinstance(grad, torch.Tensor) else grad, peer, 1e-8)


@cases
def test_three_derivatives_on_the_tape(cpu, name):
    check(OnTape(cpu), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_three_derivatives_on_cuda(cuda, name):
    check(OnTape(cuda), name)


@cases
def test_three_derivatives_through_the_bridge(name):
    check(InPyTorch(), name)


def nth_derivative(f, order):
    for _ in range(order):
        f = ok.grad(lambda x, f=f: f(x).sum())
    return f


@pytest.mark.parametrize(
    "name",
    [
        "gelu_tanh",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in "gelu silu mish tanh sigmoid softplus log_sigmoid softsign erf".split()  # noqa: SIM905
        ),
    ],
)
@pytest.mark.parametrize("order", [2, 3])
def test_an_activations_higher_derivatives_vanish_far_out(name, order):
    f = functools.partial(ok.gelu, approximate="tanh") if name == "gelu_tanh" else getattr(ok, name)
    x = np.array([1e14, 1e20, 3e38, np.inf], np.float32)
    np.testing.assert_allclose(nth_derivative(f, order)(np.concatenate([-x, x])), 0, atol=1e-37)


def test_pytorchs_hessian_of_tanh_gelu_is_0_far_out():
    def f(x):
        return ok.torch.gelu(x, approximate="tanh").sum()

    x = torch.tensor([-1e20, 1e14, torch.inf])
    assert not torch.func.hessian(f)(x).any()
    assert not torch.autograd.functional.hessian(f, x).any()


def test_the_backward_of_a_backward_is_one_kernel(monkeypatch):
    x, weight, grad = sources = [ok.Tensor(normal(*shape), True) for shape in [(3, 5), (5,), (3, 5)]]
    with ok.GradientTape() as outer:
        with ok.GradientTape() as inner:
            y = ok.layer_norm(x, weight)
        dx = inner.gradient(y, x, grad)
    launched, launch = [], Launcher.launch
    monkeypatch.setattr(
        Launcher, "launch", lambda self, *rest: launched.append(self.kernel) or launch(self, *rest)
    )
    with ok.detect_anomaly():  # which sends every call through `launch`
        outer.gradient(dx, sources, normal(3, 5, seed=1))
    assert [(kernel.op.name, kernel.entry.name) for kernel in launched] == [("layer_norm", "backward2")]


def test_a_source_that_a_backward_does_not_depend_on_has_no_gradient():
    x, grad = sources = [ok.Tensor(normal(4, seed=seed), True) for seed in range(2)]
    with ok.GradientTape() as tape:
        dx = ok.relu_backward(x, grad)
    in_x, in_grad = tape.gradient(dx, sources, np.ones(4))
    assert in_x is None
    assert in_grad.tolist() == (x.data > 0).tolist()


@pytest.mark.parametrize("name", ["packed_glu", "several axes"])
def test_a_graph_that_is_too_large_for_one_kernel_is_cut_into_steps(name, monkeypatch):
    for budget in ("DEPTH", "ACCESSES"):
        monkeypatch.setattr(f"opkiln_tool.graph.higher._MOST_{budget}", 1)
    formula = {"packed_glu": "packed_glu(x)", "several axes": "softmax(x)"}[name]
    ours, theirs = (
        opkiln_tool.op(formula, doc="With small kernels."),
        {"packed_glu": lambda x: F.silu(x[:, :2]) * x[:, 2:]},
    )
    x, cotangent = normal(3, 4), normal(3, 4, seed=1)
    grad = normal(*ours(x).shape, seed=2)
    launched, launch = [], Launcher.launch
    monkeypatch.setattr(Launcher, "launch", lambda self, *rest: launched.append(self) or launch(self, *rest))
    found = ok.vjp(lambda x: ours.backward(x, grad), x)[1](cotangent)[0]
    assert sum(launcher.kernel.entry.name.startswith("backward2") for launcher in launched) > 1
    peer = theirs.get(name, lambda x: x.softmax(-1))
    point = torch.tensor(x), torch.tensor(cotangent)
    assert_close(
        found, torch.autograd.functional.vhp(lambda x: (peer(x) * torch.tensor(grad)).sum(), *point)[1], 1e-10
    )
