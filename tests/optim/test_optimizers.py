import copy
import pickle

import numpy as np
import pytest

import opkiln as ok
from autograd_peer import assert_close, normal
from devices import float_type, host

SETTINGS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"beta1": 0.5, "beta2": 0.5, "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("AdamW", {"beta1": 0.5, "beta2": 0.5, "amsgrad": True, "maximize": True}),
    ("Adam", {"lr": 0.02, "beta1": 0.5, "beta2": 0.9, "eps": 1e-3, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.02, "beta1": 0.0, "beta2": 0.9, "eps": 1e-3, "weight_decay": 0.3}),
]


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_a_hundred_steps_follow_pytorch_through_a_schedule_and_skipped_params(device, name, settings):
    torch = pytest.importorskip("torch")
    starts = [normal(3, 5), normal(7), normal()]
    params = [device.tensor(starts[0]), *map(device.put, starts[1:])]
    optimizer = getattr(ok.optim, name)(params, **settings)
    peers, peer_settings = list(map(torch.tensor, starts)), dict(settings)
    if "beta1" in settings:
        peer_settings["betas"] = (peer_settings.pop("beta1"), peer_settings.pop("beta2"))
    peer = getattr(torch.optim, name)(peers, **peer_settings)
    for step in range(100):
        grads = [normal(*start.shape, seed=step + 1) for start in starts]
        if step % 3 == 0:
            grads[1] = None
        optimizer.step([grad if grad is None else device.put(grad) for grad in grads])
        for param, grad in zip(peers, grads, strict=True):
            param.grad = grad if grad is None else torch.tensor(grad)
        peer.step()
        optimizer.lr *= 0.99
        peer.param_groups[0]["lr"] *= 0.99
    for param, expected in zip(params, peers, strict=True):
        assert_close(param, expected, 1e-12)


@pytest.mark.parametrize("dtype", [np.float16, "bfloat16"])
def test_half_params_have_float32_state_and_survive_zero_gradients(device, dtype):
    dtype = float_type(dtype)
    w = device.put([1.0, 0.0, -3.0], dtype)
    optimizer = ok.optim.AdamW([w], lr=0.25, weight_decay=1.0)
    for _ in range(3):
        optimizer.step([device.put([0, 0, 0], dtype)])
    assert_close(w, np.array([1.0, 0.0, -3.0]) * 0.75**3)
    assert optimizer.state_dict()["state.v.0"].dtype == np.float32


def test_a_half_gradient_whose_square_is_below_float16_still_moves_its_param(device):
    w = device.put([1.0], np.float16)
    ok.optim.AdamW([w], lr=0.25, weight_decay=0.0).step([device.put([1e-4], np.float16)])
    assert w == 0.75


def test_gradients_are_matched_by_structure_or_as_a_flat_list(device):
    params = {"a": device.put([1.0]), "layer": {"w": device.tensor([1.0]), "bias": None}}
    optimizer = ok.optim.SGD(params, lr=1.0)
    optimizer.step({"layer": {"bias": None, "w": device.put([10.0])}, "a": ok.Tensor(device.put([1.0]))})
    optimizer.step(device.put([value]) for value in (2.0, 20.0))
    optimizer.step(ok.grad(lambda p: (p["a"] * 3 + p["layer"]["w"] * 30).sum())(params))
    assert (params["a"], params["layer"]["w"]) == (-5, -59)


def test_a_param_may_be_a_view_and_its_gradient_of_any_layout_and_dtype(device):
    whole = device.put(np.zeros((2, 4)))
    ok.optim.SGD(whole[:, :2].T, lr=1.0).step(device.put([[1, 2], [3, 4]], np.float32)[::-1])
    assert host(whole).tolist() == [[-3, -1, 0, 0], [-4, -2, 0, 0]]


def test_a_tensor_whose_data_was_replaced_is_still_trained(device):
    w = device.tensor([1.0])
    optimizer = ok.optim.SGD([w], lr=1.0)
    w.data = device.put([5.0])
    optimizer.step([device.put([1.0])])
    assert w == 4


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:], lambda x: x[::-1][::-1]])
def test_a_gradient_that_is_another_param_is_read_before_the_step(device, view):
    a, b = device.put([1.0, 2.0]), device.put([10.0, 20.0])
    ok.optim.SGD([a, b], lr=0.5).step([view(b), view(a)])  # the gradients of sum(a * b)
    assert (host(a).tolist(), host(b).tolist()) == ([-4, -8], [9.5, 19])


def test_a_gradient_may_be_a_param_seen_through_another_library():
    a, b = np.array([1.0, 2.0]), np.array([10.0, 20.0])
    ok.optim.SGD([a, b], lr=0.5).step([b, np.from_dlpack(a)])
    assert b.tolist() == [9.5, 19]


def test_a_gradient_may_be_its_own_param_reversed(device):
    w = device.put(np.arange(100.0))
    ok.optim.SGD(w, lr=1.0).step(w[::-1])
    assert_close(w, 2 * np.arange(100.0) - 99)


def started(device):
    params = {"a": device.tensor([1.0, 2.0]), "b": device.tensor([3.0, 4.0])}
    optimizer = ok.optim.Adam(params, lr=0.1)
    optimizer.step([device.put([1.0, -1.0])] * 2)
    return params, optimizer


def everything(params, optimizer):
    state = {key: value.tolist() for key, value in optimizer.state_dict().items()}
    return state, [param.tolist() for param in params.values()]


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        (lambda g: [g], ValueError, "grads must have 2 entries, one for each param, got 1"),
        (lambda g: [g, g, None], ValueError, "grads must have 2 entries, one for each param, got 3"),
        (lambda g: None, ValueError, "grads must have 2 entries"),
        (lambda g: {"a": g}, ValueError, "grads must have the params' structure, but lacks b"),
        (lambda g: {"a": g, "b": g, "c": g}, ValueError, "grads must .* but has an extra c"),
        (lambda g: [g, g[:1]], ValueError, r"the gradient of param b must have shape \(2,\), got \(1,\)"),
        (lambda g: [g, 1.0], ValueError, r"the gradient of param b must have shape \(2,\), got \(\)"),
        (lambda g: [g, "text"], TypeError, "the gradient of param b must be .* got str"),
        (lambda g: [g, np.ones(2, complex)], TypeError, "the gradient of param b must be .* complex128"),
    ],
)
def test_a_step_on_bad_gradients_changes_nothing(device, grads, error, message):
    params, optimizer = started(device)
    before = everything(params, optimizer)
    with pytest.raises(error, match=f"Adam: {message}"):
        optimizer.step(grads(device.put([1.0, 1.0])))
    assert everything(params, optimizer) == before


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:1], "must keep its shape"),
        (lambda data: data.astype(int), "must be an array or Tensor of float16"),
        (lambda data: np.broadcast_to(data[:1], 2), "must have memory for each element"),
    ],
)
def test_a_step_on_a_spoilt_param_changes_nothing(device, spoil, message):
    params, optimizer = started(device)
    params["b"].data = spoil(params["b"].data)
    before = everything(params, optimizer)
    with pytest.raises((TypeError, ValueError), match=f"Adam: param b {message}"):
        optimizer.step([device.put([1.0, 1.0])] * 2)
    assert everything(params, optimizer) == before


def test_a_step_on_a_saved_param_changes_nothing(device):
    params, optimizer = started(device)
    before = everything(params, optimizer)
    with ok.GradientTape():
        params["b"].exp()
        with pytest.raises(ValueError, match="Adam: param b holds a value that a tape has saved"):
            optimizer.step([device.put([1.0, 1.0])] * 2)
    assert everything(params, optimizer) == before


def test_a_step_on_a_gradient_from_another_device_changes_nothing(cuda):
    params, optimizer = started(cuda)
    before = everything(params, optimizer)
    with pytest.raises(ValueError, match="Adam: the gradient of param b must be on cuda:0, as that"):
        optimizer.step([cuda.put([1.0, 1.0]), np.ones(2)])
    assert everything(params, optimizer) == before


@pytest.mark.parametrize("lr", [-1.0, float("nan"), "0.1", None])
def test_a_step_with_a_bad_setting_changes_nothing(cpu, lr):
    params, optimizer = started(cpu)
    before = everything(params, optimizer)
    optimizer.lr = lr
    with pytest.raises((TypeError, ValueError), match="Adam: lr must"):
        optimizer.step([np.ones(2)] * 2)
    optimizer.lr = 0.1
    assert everything(params, optimizer) == before


def test_a_misspelt_setting_is_refused():
    optimizer = ok.optim.SGD([np.ones(1)], lr=0.1)
    with pytest.raises(AttributeError, match="SGD: there is no setting 'learning_rate'; it has lr, momentum"):
        optimizer.learning_rate = 0.01
    assert repr(optimizer) == "SGD(1 param(s), lr=0.1, momentum=0.0, weight_decay=0.0)"


def test_a_subclass_may_have_attributes_of_its_own():
    class Halving(ok.optim.SGD):
        def step(self, grads):
            super().step(grads)
            self.previous, self.lr = self.lr, self.lr / 2

    w = np.zeros(1)
    optimizer = Halving([w], lr=1.0)
    for _ in range(2):
        optimizer.step([np.ones(1)])
    assert (w, optimizer.previous) == (-1.5, 0.5)


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        (lambda w: [], ValueError, "params must hold at least one"),
        (lambda w: [w, 1.0], TypeError, "param 1 must be an array or Tensor .* got float"),
        (lambda w: {"ids": w.astype(int)}, TypeError, "param ids must be .* got dtype int64"),
        (lambda w: [w, np.ma.ones(2)], TypeError, "param 1 must be .* got numpy.MaskedArray"),
        (lambda w: [w, ok.Tensor(w)], ValueError, "params 0 and 1 share memory"),
        (lambda w: [w[:3], w.copy(), w[2:]], ValueError, "params 0 and 2 share memory"),
        (lambda w: {"a.b": w[:2], "a": {"b": w[2:]}}, ValueError, "the params' keys must differ"),
    ],
)
def test_bad_params_are_refused(device, params, error, message):
    with pytest.raises(error, match=f"AdamW: {message}"):
        ok.optim.AdamW(params(device.put(np.ones(4))))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_params_and_optimiser_trains_on_by_itself(device, clone):
    original = started(device)
    twin, before = clone(original), everything(*original)
    twin[1].step([device.put([2.0, 1.0])] * 2)
    assert everything(*original) == before != everything(*twin)
    original[1].step([device.put([2.0, 1.0])] * 2)
    assert everything(*original) == everything(*twin)
