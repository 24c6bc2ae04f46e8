"""Masks and indices: where no operand is a float, a Tensor gives what an array gives."""

import numpy as np
import pytest

import opkiln as ok
from devices import host

X = np.array([0.5, -1.0, 2.0])

# m and n are boolean, i is int64 and too large for a float64, and u is uint8.
CALLS = """
m + n; m * n; m + 1; 2 * m; i - 1; 1 - i; i * m; -i; abs(i); +i; i // 2; 7 // u; i % 2; u ** 2; 2 ** u
u / 2; u + u; u << 1; 8 >> u; ~u; i + u.data; u.data + i; m @ n; u @ u; u.data @ u; m.sum()
i.sum(0, keepdims=True); m.mean(); i.max(); m.min(); i.round(); i.clip(0); i.cumsum(); u.prod()
u.dot(u); np.add(m, n); np.maximum(i, 0); np.sign(i); np.square(u); np.where(m, i, 0); np.sum(m)
np.ptp(i); np.diff(m); np.concatenate([m, n]); np.stack([i, u]); np.outer(m, n); np.einsum('i,i', u, u)
np.sort(i); np.pad(i, 1); np.trace(np.diag(i))
"""
ON_CUDA = {"m + n", "1 - i", "m.sum()", "np.where(m, i, 0)"}


def cases():
    for call in CALLS.strip().replace("\n", "; ").split("; "):
        yield "cpu", call
        if call in ON_CUDA:
            yield "cuda", call


@pytest.mark.parametrize(("device", "call"), list(cases()), indirect=["device"])
def test_a_call_on_integers_is_numpys(device, call):
    arrays = {"m": X > 0, "n": X > 1, "i": np.array([2**60 + 1, -3, 2]), "u": np.uint8([200, 1, 3])}
    expected = eval(call.replace(".data", ""), {"np": np, **arrays})
    found = eval(call, {"np": np, **{name: ok.Tensor(device.xp.asarray(a)) for name, a in arrays.items()}})
    assert type(found) is ok.Tensor
    np.testing.assert_array_equal(host(found), expected, strict=True)


def test_a_float_operand_keeps_its_dtype():
    x = ok.Tensor(np.float32(X))
    assert (x.argmax() * x).dtype == (x.data * (x > 0)).dtype == (x / (x > 0).sum()).dtype == np.float32
    assert ((x > 0) * 0.5).tolist() == np.where(x > 0, 0.5, 0).tolist() == [0.5, 0, 0.5]


def with_a_counter(x):
    best = first = x.argmax()
    best -= 1
    total = (x > 0).sum()
    total += x[best] * x[first]
    return total


def with_an_updated_mask(x):
    mask = same = x > 1
    total = (x * mask).sum()
    mask |= x < 0
    return total + (x * same).sum()


def with_updated_indices(x):
    order = (x > 0) * 1
    head, total = order[:1], x[order].sum()
    order += 1
    return total + x[head].sum()


@pytest.mark.parametrize(
    ("f", "gradient"),
    [
        (lambda x: np.sum(((x > 0) + (x > 1)) * x), [1, 0, 1]),
        (lambda x: x[x.argmax() - 1], [0, 1, 0]),
        (lambda x: x[: (x > 0).sum()].sum(), [1, 1, 0]),
        (lambda x: x[divmod(x.argmax(), 2)[0]], [0, 1, 0]),
        (with_a_counter, [0, 2, -1]),
        (with_an_updated_mask, [0, 1, 2]),
        (with_updated_indices, [1, 2, 1]),
    ],
)
def test_grad_does_not_change_a_functions_value(f, gradient):
    value, found = ok.value_and_grad(f)(X)
    assert (value, found.tolist()) == (f(X), gradient)


def test_an_update_changes_the_array_unless_numpy_refuses_it():
    counts = np.arange(3)
    t = ok.Tensor(counts)
    t *= 2
    with pytest.raises(TypeError, match="/=: a Tensor of dtype int64 cannot hold a float64 result"):
        t /= 2
    assert counts.tolist() == [0, 2, 4]
