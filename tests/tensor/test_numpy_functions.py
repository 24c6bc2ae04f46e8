"""NumPy's everyday functions on Tensors: NumPy's values, and PyTorch's first and second derivatives."""

import numpy as np
import pytest

import cuda_on_host
import opkiln as ok
from autograd_peer import assert_close, assert_like_torch, normal
from devices import host

torch = pytest.importorskip("torch")
special = pytest.importorskip("scipy.special")

X, Y = 0.5 + 0.15 * normal(2, 3, 4), normal(4, 3)  # X is between 0 and 1

# A call on NumPy's arrays or on Tensors, and the same on PyTorch's if `np` cannot be replaced by `torch`.
CALLS = {
    "np.var(x, axis=(0, 2), ddof=1)": "x.var((0, 2))",
    "x.std(1, keepdims=True)": "x.std(1, correction=0, keepdim=True)",
    "x.prod((0, 1))": "x.prod(0).prod(0)",
    "np.prod(np.tril(y[1:]) + np.eye(3, k=1), 1)": "torch.prod(torch.tril(y[1:]) + eye.roll(1, 1).triu(), 1)",
    "x.cumsum(-2)": None,
    "np.cumsum(y)": "y.ravel().cumsum(0)",
    "np.cumprod(x, 1)": None,
    "np.logaddexp.accumulate(y)": "y.logcumsumexp(0)",
    "np.add.reduce(x)": "x.sum(0)",
    "np.diff(x, 2)": None,
    "np.diff(y, axis=0, prepend=0, append=y[:1])": "torch.diff(y, dim=0, prepend=0 * y[:1], append=y[:1])",
    "np.sort(x, 1)": "x.sort(1).values",
    "np.sort(y, None)": "y.ravel().sort().values",
    "np.median(x, -1)": "x.quantile(0.5, -1)",
    "np.percentile(y, [10, 100])": "y.quantile(torch.tensor([0.1, 1], dtype=y.dtype))",
    "np.average(x, 1, y[0])": "(x * y[0, :, None]).sum(1) / y[0].sum()",
    "np.nanmean(np.where(y > 1, np.nan, y), 0)": "torch.nanmean(torch.where(y > 1, torch.nan, y), 0)",
    "np.linalg.norm(x)": None,
    "np.linalg.norm(y, 3, 0, True)": None,
    "np.linalg.norm(y, 1) + np.linalg.norm(y, -np.inf) + np.linalg.norm(y, 'fro')": None,
    "np.linalg.norm(y, np.inf, 1) + np.linalg.norm(y, 1, 1)": None,
    "np.einsum('bij,jk->kbi', x, y)": None,
    "np.einsum('...i,ij,...i', x, y, x[0])": None,
    "np.einsum('bij, bkj, ji -> bk', x, x, y)": None,
    "np.einsum('iji->j', x[:, :, :2]) + np.einsum('ii', y[:3])": None,
    "np.einsum('ij,ij->j', y, y[:1])": None,
    "np.tensordot(x, y, ([1, 2], [1, 0])) + np.tensordot(x, y.T)": None,
    "np.dot(y, x)": "torch.einsum('ij,bjk->ibk', y, x)",
    "x.dot(y) + np.dot(y[0, 0], y[1])": "x @ y + y[0, 0] * y[1]",
    "np.outer(y, x[0, 0])": "torch.outer(y.ravel(), x[0, 0])",
    "np.subtract.outer(y[0], y)": "y[0, :, None, None] - y",
    "np.inner(x, y.T)": None,
    "np.kron(y[0], x)": None,
    "np.cross(y, y[0] ** 2)": "torch.linalg.cross(y, y[:1] ** 2)",
    "np.convolve(y[0, :2], y[1], 'same')": "y[0, 0] * y[1] + y[0, 1] * torch.cat([eye[0, 1:2], y[1, :2]])",
    "np.cov(y, rowvar=False)": "y.T.cov()",
    "np.trapezoid(x, y[0], axis=1)": "torch.trapezoid(x, y[0], dim=1)",
    "np.block([[y, y], [y[0], -y[1]]])": "torch.vstack([torch.hstack([y, y]), torch.hstack([y[0], -y[1]])])",
    "np.block([[x, x], [2 * x, x]])": "torch.cat([torch.cat([x, x], 2), torch.cat([2 * x, x], 2)], 1)",
    "np.block([[[y[0]]], [[y[1, :2], 1.0]]])": "torch.hstack([y[0], y[1, :2], eye[0, 0]]).view(2, 1, 3)",
    "np.stack([y[0, :2], [y[1, 1], 1.0]])": "torch.hstack([y[0, :2], y[1, 1], eye[0, 0]]).view(2, 2)",
    "np.stack(np.meshgrid(y[0], y[:, 0], indexing='xy'))": None,
    "np.trace(x, 1, 1, 2)": "x.diagonal(1, 1, 2).sum(-1)",
    "np.diag(y[0], 1) + np.diag(y)[0]": None,
    "x.diagonal(-1, 2, 1)": None,
    "np.tril(x, -1) - 2 * np.triu(x, 1)": None,
    "np.stack(np.split(x, 2, -1))": "torch.stack(x.chunk(2, -1))",
    "np.vstack(np.array_split(y, 3)[::-1])": "torch.vstack(y.tensor_split(3)[::-1])",
    "np.hstack([y, y[:, :1]])": None,
    "np.hstack([y[0], 2.0, [y[1, 1], 3.0]])": "torch.hstack([y[0], 2 * eye[0, 0], y[1, 1], 3 * eye[0, 0]])",
    "np.column_stack([y[:, 0], y])": None,
    "np.append(x, y)": "torch.cat([x.ravel(), y.ravel()])",
    "np.tile(y, (2, 1, 2))": None,
    "y.repeat([1, 0, 3], axis=1)": "y[:, [0, 2, 2, 2]]",
    "np.roll(x, (1, -1), (1, 2))": None,
    "np.flip(x, (0, 2))": None,
    "np.pad(y, ((1, 0), (2, 1)), constant_values=7)": "torch.nn.functional.pad(y, (2, 1, 1, 0), value=7)",
    "np.pad(y[0], 2, 'reflect')": "y[0, [2, 1, 0, 1, 2, 1, 0]]",
    "np.take(x, [[3, 0], [0, -1]], 2)": "x[..., torch.tensor([[3, 0], [0, -1]])]",
    "np.take_along_axis(y, y.argmax(1, keepdims=True), 1)": "y.amax(1, True)",
    "np.atleast_2d(y[0]) + np.atleast_1d(y[1, 1])": None,
    "x.flatten() + x.copy().ravel('F')": "x.flatten() + x.permute(2, 1, 0).ravel()",
    "x[:1, :, :1].squeeze(2)": None,
    "np.moveaxis(x, (0, 1), (2, 0))": None,
    "y.clip(-0.5, x[0].T)": "y.clip(min=-0.5).clip(max=x[0].T)",
    "np.hypot(x, y.T)": None,
    "y.T % x": None,
    "np.polyval(y[0], x)": "y[0, 0] * x * x + y[0, 1] * x + y[0, 2]",
    "special.logit(x) + special.expit(x)": None,
    "special.gammaln(x + 30) + special.xlogy(y.T, x)": None,  # near 0, PyTorch's trigamma has 9 digits
    "special.log_ndtr(y) + special.xlog1py(y, x[0].T) + special.entr(x[1].T)": None,
    "special.betaln(x + 30, 40)": "(x + 30).lgamma() + (0 * x + 40).lgamma() - (x + 70).lgamma()",
}
ON_CUDA = ("cumsum(-2)", "np.tile", "tril(x", "bij,jk", "hstack([y[0]", "np.var")  # one of each mechanism


def function(text, **names):
    return lambda x, y: eval(text, {"np": np, "special": special, "x": x, "y": y, **names})


def with_both_inputs(f):
    return lambda x, y: f(x, y) + x[0, 0, 0] * y[0, 0]


def cases():
    for call in CALLS:
        yield "cpu", call
        is_sample = any(part in call for part in ON_CUDA)
        yield pytest.param("cuda", call, marks=[] if is_sample else [pytest.mark.slow])


@pytest.mark.parametrize(("device", "call"), list(cases()), indirect=["device"])
def test_a_call_has_numpys_value_and_pytorchs_derivatives(device, call, monkeypatch):
    if device.name == "cuda" and not cuda_on_host.has_real_gpu():  # the stand-in cannot run Thrust's sort
        monkeypatch.setattr(
            device.xp, "argsort", lambda a, *args, **kind: device.put(a.get().argsort(*args, **kind))
        )
    ours = function(call.replace("np.eye", "xp.eye"), xp=device.xp)
    peer = {"np": torch, "torch": torch, "special": torch.special, "eye": torch.eye(3, dtype=torch.float64)}
    assert_close(ours(device.tensor(X), device.tensor(Y)), function(call)(X, Y))
    theirs = with_both_inputs(function(CALLS[call] or call, **peer))
    assert_like_torch(
        device, with_both_inputs(ours), X, Y, theirs=theirs, order=2 if device.name == "cpu" else 1
    )


@pytest.mark.parametrize("f", [np.linalg.norm, np.std, lambda x: np.hypot(x[0], x[1])])
def test_a_root_of_zero_has_a_gradient_of_zero(f):
    assert [np.asarray(x).tolist() for x in ok.value_and_grad(f)(np.zeros(2))] == [0, [0, 0]]


@pytest.mark.parametrize("f", [np.linalg.norm, np.std, lambda x: np.hypot(x[0], x[1])])
def test_a_root_of_zero_has_no_second_derivative(f):
    def square(x):
        return f(x) ** 2

    assert np.isnan(np.diag(ok.hessian(square)(np.zeros(2)))).all()
    assert ok.jvp(square, (np.zeros(2),), (np.array([1.0, 2.0]),)) == (0, 0)


def test_a_points_distance_from_itself_spoils_no_hessian():
    everything = ok.hessian(lambda y: np.linalg.norm(y[:, None] - y, axis=-1).sum())(Y[:2])
    assert_close(everything, ok.hessian(lambda y: 2 * np.sqrt(((y[0] - y[1]) ** 2).sum()))(Y[:2]))


def test_hypot_and_logit_keep_their_digits_and_their_limits():
    a, b = np.array([[3e200, 3e-200, np.inf, np.nan, 0], [4e200, 4e-200, np.nan, 1, 0]])
    np.testing.assert_allclose(host(np.hypot(ok.Tensor(a), b)), np.hypot(a, b), rtol=1e-15)
    p = np.array([0, 1e-300, 0.5 + 1e-12, 1])
    np.testing.assert_allclose(host(special.logit(ok.Tensor(p))), special.logit(p), rtol=1e-15)


@pytest.mark.parametrize("f", [np.var, np.linalg.norm, np.cumsum])
def test_halves_are_summed_in_float32(f):
    x = np.tile(np.float16([300, -290, 0, 0]), 500)
    result = f(ok.Tensor(x))
    assert result.dtype == np.float16
    np.testing.assert_allclose(host(result), f(x.astype(np.float64)).astype(np.float16), rtol=1e-3)


def test_a_sum_takes_a_dtype():
    x = ok.Tensor(np.float32([1, 2**-30]))
    assert np.sum(x, dtype=np.float64).item() == x.sum(dtype="float64").item() == 1 + 2**-30
    assert np.cumsum(x, dtype=np.float64)[1].item() == 2 * np.mean(x, 0, np.float64).item() == 1 + 2**-30
    assert (x > 0).sum(dtype=int).dtype == np.cumsum(x > 0).dtype == int
    assert ok.grad(lambda x: np.sum(x, dtype=np.float64))(x.data).dtype == np.float32


def test_masks_and_indices_keep_numpys_meaning():
    x = ok.Tensor([1.0, -1.0, 2.0])
    assert np.diff(x > 0).sum() == 2
    assert x[np.append(x.argmax(), 0)].tolist() == [2, 1]
    assert np.bincount(x > 0).tolist() == [1, 2]


def test_views_and_copies_are_numpys():
    def f(x):
        h = 2 * x
        views = [np.flip(h), h.diagonal(), np.split(h, 2)[1], np.atleast_3d(h), np.einsum("ij->ji", h)]
        copies = [
            h.copy(),
            h.flatten(),
            np.roll(h, 0),
            np.tile(h, 1),
            np.take(h, 1),
            np.sort(h),
            h.cumprod(0),
        ]
        h *= x
        h.sort(0)
        return sum((part * part).sum() for part in views + copies)

    steps = 1e-6 * np.eye(Y.size).reshape(-1, *Y.shape)
    value, gradient = ok.value_and_grad(f)(Y)
    assert_close(value, f(Y))
    assert_close(gradient.ravel(), [(f(Y + step) - f(Y - step)) / 2e-6 for step in steps], 1e-6)
