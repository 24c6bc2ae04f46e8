"""A step is whole or not taken, and its defaults train every dtype."""

import pickle
import pickletools
import signal
import threading

import numpy as np
import pytest

import opkiln as ok
from devices import float_type, host
from opkiln_runtime.core.dispatch.launcher import Launcher
from opkiln_runtime.optim.step import Step


def counts(optimizer):
    return [int(value) for key, value in optimizer.state_dict().items() if key.startswith("step.")]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_updates_below_half_a_gap_add_up_unless_rounding_at_random_is_off(device, dtype):
    def mean_after_training(**options):
        w = device.put(np.ones(4096), float_type(dtype))
        grad, optimizer = w.copy(), ok.optim.SGD([w], lr=2**-13, **options)
        for _ in range(32):
            optimizer.step([grad])
        return host(w).astype(float).mean()

    assert 1 - mean_after_training() == pytest.approx(2**-8, rel=0.1)
    assert mean_after_training(stochastic_rounding=False) == 1


@pytest.mark.parametrize(("dtype", "half_gap"), [("float16", 2**-12), ("bfloat16", 2**-9)])
def test_roundings_are_unbiased_for_each_element_and_unrelated_to_their_neighbours(dtype, half_gap):
    params = [np.ones(512, float_type(dtype)) for _ in range(2)]
    optimizer, grads, fell = ok.optim.SGD(params, lr=half_gap), [param.copy() for param in params], []
    for _ in range(1024):  # each step ends halfway between two numbers
        optimizer.step(grads)
        fell.append(np.array(params) < 1)
        for param in params:
            param[:] = 1
    signs = 2.0 * np.array(fell) - 1
    assert np.abs(signs.mean(0)).max() < 5 / np.sqrt(1024)
    for axis, distance in [(0, 1), (0, 2), (1, 1), (2, 1), (2, 2), (2, 16), (2, 256)]:
        assert abs((signs * np.roll(signs, distance, axis)).mean()) < 5 / np.sqrt(signs.size / 2)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "gap"), [("float16", 2**-11), ("bfloat16", 2**-8)])
def test_a_float64_gradient_is_rounded_at_random_too(device, dtype, gap):
    w = device.put(np.ones(4000), float_type(dtype))
    ok.optim.SGD([w], lr=gap / 4).step([device.put(np.ones(4000))])
    values = host(w).astype(float)
    assert set(values) == {1, 1 - gap} and (values < 1).mean() == pytest.approx(0.25, abs=0.03)


def test_a_checkpoint_keeps_rounding_at_random_off():
    resumed = ok.optim.SGD([np.ones(1)], lr=1.0)
    resumed.load_state_dict(ok.optim.SGD([np.ones(1)], lr=1.0, stochastic_rounding=False).state_dict())
    assert resumed.stochastic_rounding is False


def test_sgd_has_no_velocity_at_momentum_0_and_leaves_one_that_it_has(device):
    w, grad = device.put([0.0]), device.put([1.0])
    optimizer, path = ok.optim.SGD([w], lr=1.0), []
    for optimizer.momentum in (0, 0.5, 0.5, 0, 0.5):
        optimizer.step([grad])
        path.append((host(w).item(), optimizer.state_dict().get("state.velocity.0")))
    assert path == [(-1, None), (-2, 1), (-3.5, 1.5), (-4.5, 1.5), (-6.25, 1.75)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_between_the_kernels_and_the_count_waits_for_the_end(device, monkeypatch, number):
    params = [device.put([0.0]), device.put([0.0])]
    optimizer, seen, finish = ok.optim.SGD(params, lr=1.0), [], Step.finish

    def stop(*_):
        seen.append(([host(param).item() for param in params], counts(optimizer)))
        raise KeyboardInterrupt

    monkeypatch.setattr(Step, "finish", lambda *arguments: (signal.raise_signal(number), finish(*arguments)))
    before = signal.signal(number, stop)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step([device.put([1.0])] * 2)
        assert signal.getsignal(number) is stop
    finally:
        signal.signal(number, before)
    assert seen == [([-1, -1], [1, 1])]


def test_a_step_may_be_taken_in_any_thread():
    w = np.zeros(1)
    thread = threading.Thread(target=ok.optim.SGD([w], lr=1.0).step, args=[[np.ones(1)]])
    thread.start()
    thread.join()
    assert w == -1


def test_no_param_moves_if_the_kernel_of_a_later_one_cannot_be_compiled(device, monkeypatch):
    params = [device.put([0.0]), device.put(np.zeros((1, 2, 1, 3, 1)))]  # a layout that has no plan yet
    optimizer, grads = ok.optim.SGD(params, lr=1.0), [param + 1 for param in params]
    optimizer.step([grads[0], None])
    monkeypatch.setattr(Launcher, "_plan", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(grads)
    assert (params[0], counts(optimizer)) == (-1, [1, 0])


def test_a_thousand_shapes_are_planned_and_checked_once(monkeypatch):
    params = [np.zeros(size) for size in range(1, 1001)]
    optimizer, grads = ok.optim.SGD(params, lr=1.0), [param + 1 for param in params]
    optimizer.step(grads)
    monkeypatch.setattr(Launcher, "_plan", None)
    monkeypatch.setattr(Step, "_checked", None)
    optimizer.step([grad.copy() for grad in grads])
    assert all((param == -2).all() for param in params)


def test_a_gradient_that_becomes_another_param_after_the_checks_is_still_read_first(device):
    a, b = device.put([1.0, 2.0]), device.put([10.0, 20.0])
    optimizer = ok.optim.SGD([a, b], lr=0.5)
    optimizer.step([a * 0, b * 0])
    optimizer.step([b, a])
    assert (host(a).tolist(), host(b).tolist()) == ([-4, -8], [9.5, 19])


def test_a_pickle_names_nothing_of_the_runtime():
    optimizer = ok.optim.AdamW({"w": ok.Tensor(np.ones(2)), "layers": [np.ones(1), None]})
    words = [word for _, word, _ in pickletools.genops(pickle.dumps(optimizer)) if isinstance(word, str)]
    assert "AdamW" in words and not [word for word in words if word.startswith("opkiln_runtime")]
