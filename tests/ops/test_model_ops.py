"""rope, packed_glu, dropout, group_norm and kl_divergence, against their definitions and PyTorch."""

import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose, assert_array_equal

import opkiln as ok
from devices import host

slow = pytest.mark.slow


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def close(got, expected):
    assert_allclose(host(got), expected, rtol=2e-5, atol=2e-5)


def agrees_with_pytorch(device, name, peer, inputs, **keywords):
    """In the value and every gradient. `peer` takes `torch.nn.functional` and then the inputs."""
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs]
    expected = peer(torch.nn.functional, *tensors)
    grad, inputs = np.cos(normal(*expected.shape)), [*map(device.put, inputs)]
    close(getattr(ok, name)(*inputs, **keywords), expected.detach())
    got = getattr(ok, f"{name}_backward")(*inputs, device.put(grad), **keywords)
    wanted = torch.autograd.grad(expected, tensors, torch.tensor(grad))
    for pair in zip(got if len(inputs) > 1 else [got], wanted, strict=True):
        close(*pair)


@pytest.mark.parametrize(
    ("interleaved", "n"),
    [(False, 20), (True, 7), pytest.param(False, 7, marks=slow), pytest.param(True, 1, marks=slow)],
)
def test_rope_multiplies_each_pair_as_a_complex_number(device, interleaved, n):
    x, grad, cos, sin = normal(2, 3, 40), np.cos(normal(2, 3, 40)), normal(3, n), np.sin(normal(3, n))
    a, b = (
        (np.s_[..., : 2 * n : 2], np.s_[..., 1 : 2 * n : 2])
        if interleaved
        else (np.s_[..., :n], np.s_[..., n : 2 * n])
    )

    def turned(values, factor):
        result, product = values.copy(), (values[a] + 1j * values[b]) * factor
        result[a], result[b] = product.real, product.imag
        return result

    inputs = [*map(device.put, (x, cos, sin))]
    close(ok.rope(*inputs, interleaved=interleaved), turned(x, cos + 1j * sin))
    dx, dcos, dsin = ok.rope_backward(*inputs, device.put(grad), interleaved=interleaved)
    close(dx, turned(grad, cos - 1j * sin))
    close(host(dcos) + 1j * host(dsin), ((x[a] - 1j * x[b]) * (grad[a] + 1j * grad[b])).sum(0))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("width", "cos", "sin"),
    [*((width, 2, 2) for width in range(4)), (0, 1, 1), (1, 1, 1), (8, 1, 2), (8, 2, 1)],
)
def test_rope_refuses_a_row_that_is_too_short_and_unequal_tables(interleaved, width, cos, sin):
    with pytest.raises(ValueError, match=r"^rope: .* length"):
        ok.rope(np.ones((3, width)), np.ones(cos), np.ones(sin), interleaved=interleaved)


@pytest.mark.parametrize(
    ("activation", "axis"),
    [("silu", -1), pytest.param("gelu", 0, marks=slow), pytest.param("gelu_tanh", -1, marks=slow)],
)
def test_packed_glu_gates_its_second_half_by_its_first(device, activation, axis):
    def peer(f, x):
        gate, up = x.chunk(2, axis)
        return up * (
            f.silu(gate) if activation == "silu" else f.gelu(gate, approximate=activation[5:] or "none")
        )

    agrees_with_pytorch(device, "packed_glu", peer, [normal(6, 42)], activation=activation, axis=axis)


def test_dropout_zeroes_a_share_of_p_and_keeps_the_mean():
    x = np.ones(1 << 16, np.float32)
    y = ok.dropout(x, 0.2, seed=1)
    assert np.unique(y).tolist() == [0, 1.25]
    assert abs((y == 0).mean() - 0.2) < 4 * np.sqrt(0.2 * 0.8 / x.size)
    assert_array_equal(ok.dropout(x, 0), x)
    assert not ok.dropout(inf * x, 1).any()
    assert not ok.dropout_backward(x, inf * x, p=1, seed=1).any()
    with pytest.raises(ValueError, match=r"dropout: p must meet 0 <= p <= 1, got 1\.5"):
        ok.dropout(x, 1.5)


@pytest.mark.parametrize(
    ("x", "groups"),
    [
        pytest.param(normal(2, 6, 5, 7), 3, id="channels first"),
        pytest.param(normal(2, 5, 7, 6).transpose(0, 3, 1, 2), 2, id="channels last", marks=slow),
        pytest.param(normal(5, 6), 2, id="no later axis", marks=slow),
        pytest.param(normal(2, 6, 9), 6, id="a group for each channel", marks=slow),
        pytest.param(normal(1, 6, 9), 1, id="one group", marks=slow),
    ],
)
def test_group_norm_is_pytorchs(device, x, groups):
    inputs = [x, normal(6), np.cos(normal(6))]
    agrees_with_pytorch(
        device, "group_norm", lambda f, x, *rest: f.group_norm(x, groups, *rest), inputs, groups=groups
    )


@pytest.mark.parametrize(
    ("shape", "weight", "groups", "message"),
    [
        ((2, 6, 3), None, 4, "groups must be positive and divide the 6 channels, got 4"),
        ((2, 6, 3), None, 0, "groups must meet groups >= 1, got 0"),
        ((2, 6, 3), None, 1.5, "groups must be a whole number, got 1.5"),
        ((6,), None, 2, r"x must have channels on axis 1, got shape \(6,\)"),
        ((2, 6, 3), np.ones(3), 2, r"weight must have length 1 or 6 \(x.shape\[1\]\), got shape \(3,\)"),
    ],
)
def test_group_norm_refuses_groups_that_do_not_fit(shape, weight, groups, message):
    with pytest.raises(ValueError, match=f"group_norm: {message}"):
        ok.group_norm(np.ones(shape), weight, groups=groups)


def test_kl_divergence_is_pytorchs(device):
    def peer(f, logits, target):
        return f.kl_div(
            logits.log_softmax(-1), target.log_softmax(-1), reduction="batchmean", log_target=True
        )

    agrees_with_pytorch(device, "kl_divergence", peer, [normal(4, 9), 3 * np.sin(normal(4, 9))])


def test_a_target_logit_of_minus_infinity_adds_nothing_to_the_divergence(device):
    logits = device.put([[0, 0, 0, 0, *[-inf] * 5]] * 4, np.float32)
    target = device.put([[0, 0, *[-inf] * 7]] * 4, np.float32)
    close(ok.kl_divergence(logits, target), np.log(2))
    dlogits, dtarget = ok.kl_divergence_backward(logits, target, device.put(4, np.float32))
    close(dlogits, [[-0.25, -0.25, 0.25, 0.25, *[0] * 5]] * 4)
    close(dtarget, np.zeros((4, 9)))


def test_cross_entropy_gives_its_loss_in_the_dtype_that_is_asked_for():
    loss = ok.cross_entropy(np.zeros((2, 3), np.float16), [0, 1], dtype="float32")
    assert_allclose(loss, np.float32(np.log(3)), 1e-6, strict=True)
