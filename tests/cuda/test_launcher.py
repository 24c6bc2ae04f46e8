"""Streams, graphs, devices, the short cut, and what a call must never do."""

import numpy as np
import pytest
from cuda_checks import assert_close, normal, softmax

import opkiln as ok
from opkiln_runtime.core.dispatch.array_launcher import ArrayLauncher


@pytest.fixture
def arrays(cupy):
    return [cupy.asarray(array) for array in (normal(40, 64), normal(64), np.arange(40) % 7)]


@pytest.fixture
def checked_calls(monkeypatch):
    """The calls that take no short cut."""
    calls, plain = [], ArrayLauncher.plain
    monkeypatch.setattr(ArrayLauncher, "plain", lambda self, *rest: calls.append(self) or plain(self, *rest))
    return calls


@pytest.fixture
def second_device(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is one GPU")
    return cupy.cuda.Device(1)


def gradients(x, weight, target):
    """A row op with weights, indexing with repeats, and a loss that counts its targets."""

    def loss(x, weight):
        return ok.cross_entropy(ok.layer_norm(x, weight, weight)[target], target)

    return ok.grad(loss, argnums=(0, 1))(x, weight)


def test_a_training_step_never_waits_and_stays_on_the_current_stream(stand_in, cupy, arrays):
    optimizer = ok.optim.AdamW(arrays[:2])
    with cupy.cuda.Stream(non_blocking=True) as stream, stand_in.record() as record:
        for _ in range(2):
            optimizer.step(gradients(*arrays))
    assert record.syncs == []
    assert {launch.stream for launch in record.launches} == {stream.ptr}
    assert any(launch.kernel.startswith("opkiln_AdamW_update") for launch in record.launches)


def test_a_captured_graph_replays_on_new_values(cupy, arrays):
    x, weight, target = arrays
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        gradients(x, weight, target)  # compiles, and fills the memory pool
        stream.begin_capture()
        captured = gradients(x, weight, target)
        graph = stream.end_capture()
        ok.relu(x, out=x)
        graph.launch(stream)
        for got, expected in zip(captured, gradients(x, weight, target), strict=True):
            np.testing.assert_array_equal(got.get(), expected.get())


def test_gradients_repeat_bit_for_bit(arrays):
    first = [array.get().tobytes() for array in gradients(*arrays)]
    for _ in range(3):
        assert [array.get().tobytes() for array in gradients(*arrays)] == first


def test_a_call_runs_on_its_arrays_device_and_leaves_the_current_one(cupy, arrays, second_device):
    with second_device:
        moved = [cupy.asarray(array.get()) for array in arrays]
    for _ in range(2):
        for got, expected in zip(gradients(*moved), gradients(*arrays), strict=True):
            assert (got.device.id, expected.device.id, cupy.cuda.runtime.getDevice()) == (1, 0, 0)
            np.testing.assert_array_equal(got.get(), expected.get())


def test_an_overlapping_out_is_filled_on_its_own_device(cupy, second_device):
    x = normal(9)
    array = ok.Tensor(x).to("cuda:1").data
    ok.neg(array[:8], out=array[:0:-1])
    np.testing.assert_array_equal(array.get()[:0:-1], -x[:8])


def test_operands_on_two_devices_are_refused_after_a_planned_call(cupy, second_device):
    x = cupy.asarray(normal(8))
    ok.mul(x, x)
    with pytest.raises(ValueError, match=r"mul: .* must be on cuda:0, as .* is, got an array on cuda:1"):
        ok.mul(x, ok.Tensor(x).to("cuda:1").data)


def test_a_tensor_moves_between_devices(second_device):
    x = normal(3, 4)
    moved = ok.Tensor(x.astype(">f4").T).to("cuda").to("cuda:1")
    assert moved.device == "cuda:1"
    np.testing.assert_array_equal(moved.to("cpu").data, x.T)
    with pytest.raises(ValueError, match=r"to: device must be from cuda:0 to cuda:\d+, got cuda:99"):
        moved.to("cuda:99")


def test_an_empty_call_launches_nothing(stand_in, cupy):
    with stand_in.record() as record:
        assert ok.relu(cupy.empty((0, 3), np.float32)).shape == (0, 3)
    assert record.launches == []


# The short cut


def test_a_repeated_call_skips_its_checks_and_takes_new_numbers(cupy, checked_calls):
    x = normal(64)
    array, out = cupy.asarray(x), cupy.empty(64, np.float32)
    ok.leaky_relu(array, 0.5), ok.leaky_relu(array, 0.5, out=out), ok.mul(array, 2.0)
    checked_calls.clear()
    np.testing.assert_array_equal(ok.leaky_relu(array, 0.25).get(), np.maximum(x, x / 4))
    assert ok.leaky_relu(array, 2, out=out) is out
    np.testing.assert_array_equal(out.get(), np.where(x > 0, x, 2 * x))
    np.testing.assert_array_equal(ok.mul(array, 3).get(), 3 * x)
    assert checked_calls == []


def test_the_two_devices_short_cuts_share_a_kernel(stand_in, cupy, checked_calls):
    pairs = [(x, cupy.asarray(x)) for x in (normal(12), normal(20))]
    for is_repeat in (False, True):
        checked_calls.clear()
        for x, array in pairs:
            np.testing.assert_array_equal(ok.relu(array).get(), ok.relu(x))
        assert not (is_repeat and checked_calls)


def test_a_plan_for_aligned_arrays_does_not_serve_a_misaligned_one(cupy):
    x = normal(65)
    array = cupy.asarray(x)
    for part in (np.s_[:64], np.s_[1:], np.s_[:64]):
        np.testing.assert_array_equal(ok.relu(array[part]).get(), np.maximum(x[part], 0))


@pytest.mark.parametrize("shift", [0, 4, -4, 8188, -8188, 8192])
def test_an_out_that_overlaps_its_input_is_noticed_in_a_planned_call(cupy, shift):
    x = normal(3 * 8192)
    array = cupy.asarray(x)
    ok.neg(array[:8192], out=cupy.empty(8192, np.float32))
    ok.neg(array[8192:16384], out=array[8192 + shift : 16384 + shift])
    x[8192 + shift : 16384 + shift] = -x[8192:16384]
    np.testing.assert_array_equal(array.get(), x)


def test_a_planned_call_still_refuses_what_is_wrong(cupy):
    x, y, z = (cupy.asarray(normal(4, 8)) for _ in range(3))
    ok.softmax(x, axis=1), ok.leaky_relu(x, 0.5), ok.mul_backward(x, x, x, out=(y, z))
    with pytest.raises(TypeError, match="softmax: axis must be an integer"):
        ok.softmax(x, axis=1.0)
    with pytest.raises(TypeError, match="leaky_relu: negative_slope must be a number"):
        ok.leaky_relu(x, x[0, 0])
    with pytest.raises(ValueError, match="too large for a float"):
        ok.leaky_relu(x, 10**400)
    with pytest.raises(ValueError, match="must not share memory"):
        ok.mul_backward(x, x, x, out=(y, y))


def test_a_planned_call_does_not_overwrite_a_saved_value(cupy):
    x = cupy.asarray(normal(8))
    ok.neg(x, out=x)
    with ok.GradientTape() as tape:
        y = ok.relu(source := ok.Tensor(x, requires_grad=True))
    with pytest.raises(ValueError, match="a tape has saved"):
        ok.neg(x, out=x)
    tape.gradient(y, source, grad=x)
    ok.neg(x, out=x)


def test_a_planned_call_is_still_watched_for_anomalies(cupy):
    x = cupy.asarray(np.array([1, np.nan], np.float32))
    ok.relu(x)
    with ok.detect_anomaly(), pytest.raises(FloatingPointError, match="relu"):
        ok.relu(x)


def test_a_subclass_of_cupys_array_is_an_array(cupy):
    class Marked(cupy.ndarray):
        pass

    x = normal(4, 8)
    for _ in range(2):
        assert_close(ok.softmax(cupy.asarray(x).view(type=Marked)), softmax(x))
