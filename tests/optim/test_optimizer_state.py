import numpy as np
import pytest

import opkiln as ok
from autograd_peer import normal
from devices import host


def make(device, dtype=np.float64):
    return {"w": device.put(normal(2, 3), dtype), "layers": [device.tensor(normal(4), dtype)]}


def train(optimizer, device, steps, dtype=np.float64):
    for step in steps:
        w, layer = (device.put(normal(*shape, seed=step), dtype) for shape in [(2, 3), (4,)])
        optimizer.step([w, layer if step % 2 else None])
        optimizer.lr *= 0.9


def bits(params, optimizer):
    arrays = {"w": params["w"], "layer": params["layers"][0], **optimizer.state_dict()}
    return {name: host(array).tobytes() for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("name", "settings", "dtype"),
    [("SGD", {"momentum": 0.9}, "f8"), ("Adam", {"beta2": 0.9}, "f4"), ("AdamW", {"eps": 1e-4}, "f2")],
)
def test_a_run_resumed_from_a_file_is_bit_identical(device, tmp_path, name, settings, dtype):
    params = make(device, dtype)
    unbroken = getattr(ok.optim, name)(params, lr=0.1, **settings)
    train(unbroken, device, range(5), dtype)
    state, copies = unbroken.state_dict(), {"w": params["w"].copy(), "layers": [params["layers"][0] * 1]}
    train(unbroken, device, range(5, 10), dtype)  # which must not reach the state that was taken
    np.savez(tmp_path / "state.npz", **state)

    resumed = getattr(ok.optim, name)(copies, lr=123.0)
    with np.load(tmp_path / "state.npz") as file:
        resumed.load_state_dict(file)
    train(resumed, device, range(5, 10), dtype)
    assert bits(copies, resumed) == bits(params, unbroken)


def test_training_does_not_change_a_state_that_was_loaded(device):
    optimizer = ok.optim.Adam(make(device))
    state = optimizer.state_dict()
    optimizer.load_state_dict(state)
    train(optimizer, device, [1])
    assert not state["state.m.w"].any()


def test_a_state_moves_between_devices(cpu, cuda):
    first, second = ok.optim.Adam(make(cpu)), ok.optim.Adam(make(cuda))
    train(first, cpu, range(3))
    second.load_state_dict(first.state_dict())
    train(first, cpu, [3])
    train(second, cuda, [3])
    np.testing.assert_allclose(second.state_dict()["state.v.w"], first.state_dict()["state.v.w"], rtol=1e-14)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "the state's format_version must be 1, got 2"),
        ({"format_version": None}, "the state's format_version must be 1, got None"),
        ({"optimizer": "AdamW"}, "the state's optimizer must be 'Adam', got 'AdamW'"),
        ({"state.v.layers.0": None}, "the state must be of the same params, but lacks state.v.layers.0"),
        ({"setting.learning_rate": 0.1}, "the state .* but has an extra setting.learning_rate"),
        ({"state.v.layers.0": np.ones(1)}, r"state.v.layers.0 must be floats of shape \(4,\)"),
        ({"state.v.layers.0": np.arange(4)}, "state.v.layers.0 must be floats .* got int64"),
        ({"step.layers.0": -1}, "step.layers.0 must be a count, got -1"),
        ({"step.layers.0": 1.5}, "step.layers.0 must be a count, got 1.5"),
        ({"setting.beta2": 1.0}, "beta2 must meet 0 <= beta2 < 1, got 1.0"),
        ({"setting.beta2": np.ones(2)}, "beta2 must be a number, got list"),
    ],
)
def test_a_refused_state_changes_nothing(device, change, message):
    other = ok.optim.Adam(make(device), lr=0.5)
    train(other, device, range(2))
    state = {key: value for key, value in (other.state_dict() | change).items() if value is not None}
    params = make(device)
    optimizer = ok.optim.Adam(params)
    before = bits(params, optimizer)
    with pytest.raises((TypeError, ValueError), match=f"Adam: {message}"):
        optimizer.load_state_dict(state)
    assert bits(params, optimizer) == before
