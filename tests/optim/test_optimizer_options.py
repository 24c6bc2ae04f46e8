"""Master weights, stochastic rounding, clipping, choices of state, and launches that params share."""

import numpy as np
import pytest

import opkiln as ok
from autograd_peer import assert_close, normal
from devices import float_type, host

HALVES = [("float16", 2.0**-10, 2.0**-24), ("bfloat16", 2.0**-7, 2.0**-133)]  # with the gaps above 1 and 0


def wide(array):
    return host(array).astype(np.float64)


@pytest.mark.parametrize("dtype", [pytest.param("float16", marks=pytest.mark.slow), "bfloat16"])
def test_master_weights_follow_a_float32_run_and_the_param_is_their_rounding(device, dtype):
    start = normal(70).astype(float_type(dtype))
    half, single = device.put(start), device.put(start, np.float32)
    optimizer = ok.optim.AdamW([half, single], lr=1e-4, master_weights=True)
    assert optimizer.state_dict()["state.master_weights.0"].tolist() == wide(start).tolist()
    for step in range(30):
        grad = (normal(70, seed=step) + 1).astype(start.dtype)
        optimizer.step([device.put(grad), device.put(grad, np.float32)])
    state = optimizer.state_dict()
    assert "state.master_weights.1" not in state
    assert state["state.master_weights.0"].tobytes() == host(single).tobytes()
    assert host(half).tobytes() == host(single).astype(start.dtype).tobytes() != start.tobytes()


def test_a_write_to_the_param_replaces_its_master_weight(device):
    w = device.put([1, 1], np.float16)
    optimizer = ok.optim.SGD([w], lr=2**-14, master_weights=True)
    optimizer.step([device.put([1, 1], np.float16)])
    w[1] = 3
    optimizer.step([device.put([1, 1], np.float16)])
    assert optimizer.state_dict()["state.master_weights.0"].tolist() == [1 - 2**-13, 3 - 2**-14]


@pytest.mark.parametrize(("dtype", "eps", "least"), HALVES)
def test_stochastic_rounding_takes_a_neighbour_with_the_right_chance(device, dtype, eps, least):
    dtype, count = float_type(dtype), 4000
    ends = (0, -least), (least / eps - least, least), (-least / eps, least)  # of the subnormals
    for start, gap in ((1, eps), (-6, -4 * eps), (2 - eps, eps), (3 * least, least), *ends):
        w = device.put(np.full(count, start), dtype)
        ok.optim.SGD([w], lr=0.25, stochastic_rounding=True).step([device.put(np.full(count, -gap), dtype)])
        assert set(wide(w)) == {start, start + gap}
        assert abs((wide(w) != start).mean() - 0.25) < 4 * np.sqrt(0.25 * 0.75 / count)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_stochastic_rounding_leaves_every_value_that_needs_no_rounding(device, dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(float_type(dtype))
    w = device.put(values)
    ok.optim.SGD([w], lr=0.0, stochastic_rounding=True).step([device.put(np.zeros_like(values))])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide(w), wide(values))


def test_roundings_differ_by_param_and_step_but_not_by_layout_or_device(cpu, device):
    def run(device, transposed):
        params = [device.put(np.ones((9, 40)), np.float16) for _ in range(2)]
        if transposed:
            params = [device.put(np.ones((40, 9)), np.float16).T for _ in range(2)]
        optimizer = ok.optim.SGD(params, lr=2**-12, stochastic_rounding=True)
        for _ in range(2):
            optimizer.step([device.put(np.ones((9, 40)), np.float16)] * 2)
        return [wide(param).tolist() for param in params]

    first, second = run(cpu, False)
    assert first != second and set(np.ravel(first)) == {1, 1 - 2**-11, 1 - 2**-10}
    assert run(device, False) == run(device, True) == [first, second]


@pytest.mark.parametrize("option", ["master_weights", "stochastic_rounding"])
def test_a_resumed_run_has_the_option_and_repeats_the_unbroken_one(device, option):
    def train(optimizer, steps):
        for step in steps:
            optimizer.step([device.put(normal(70, seed=step), np.float16)])

    w = device.put(normal(70), np.float16)
    unbroken = ok.optim.AdamW([w], lr=1e-4, **{option: True})
    train(unbroken, range(3))
    resumed = ok.optim.AdamW([copy := w.copy()])
    resumed.load_state_dict(unbroken.state_dict())
    for optimizer in (unbroken, resumed):
        train(optimizer, range(3, 9))
    assert host(copy).tobytes() == host(w).tobytes()


def test_a_state_without_master_weights_takes_them_from_the_params(device):
    w = device.put([1], np.float16)
    optimizer = ok.optim.SGD([w], lr=1.0, master_weights=True)
    optimizer.load_state_dict(ok.optim.SGD([w], lr=2**-14).state_dict())
    optimizer.step([device.put([1], np.float16)])
    assert optimizer.state_dict()["state.master_weights.0"] == 1 - 2**-14


@pytest.mark.parametrize(("limit", "scale"), [(13.0, 13 / (1300 + 1e-6)), (2000.0, 1)])
def test_gradients_are_scaled_by_their_joint_norm_and_left_as_they_are(device, limit, scale):
    # The squares of the first overflow float16.
    given = [np.float16([300, -400]), np.full((100, 100), 12.0), None]
    params = [device.put([0, 0], np.float16), device.put(np.zeros((100, 100))), device.put([0.0])]
    grads = [grad if grad is None else device.put(grad) for grad in given]
    optimizer = ok.optim.SGD(params, lr=1.0, max_grad_norm=limit)
    optimizer.step(grads)
    np.testing.assert_allclose(wide(params[0]), -scale * wide(given[0]), rtol=1e-3)
    np.testing.assert_allclose(host(params[1]), -scale * given[1], rtol=1e-13)
    assert host(grads[0]).tolist() == [300, -400] and (host(grads[1]) == 12).all() and params[2] == 0
    optimizer.step([None] * 3)


@pytest.mark.slow
def test_the_norm_spans_devices_and_numbers(cuda):
    params = [cuda.put([0.0]), np.zeros(1), cuda.put(0.0)]
    ok.optim.SGD(params, lr=1.0, max_grad_norm=1).step([cuda.put([2.0]), np.array([3.0]), 6.0])
    np.testing.assert_allclose([host(param).item() for param in params], [-2 / 7, -3 / 7, -6 / 7], rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_grad_norm": 0}, "max_grad_norm must be positive or None, got 0"),
        ({"max_grad_norm": np.nan}, "max_grad_norm must be positive or None, got nan"),
        ({"max_grad_norm": "1"}, "max_grad_norm must be a number, got str"),
        ({"master_weights": "no"}, "master_weights must be False or True, got 'no'"),
        ({"amsgrad": "no"}, "amsgrad must be False or True, got 'no'"),
    ],
)
def test_a_bad_option_is_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=f"Adam: {message}"):
        ok.optim.Adam([np.ones(1)], **settings)


def test_state_is_allocated_once_a_choice_uses_it():
    optimizer = ok.optim.Adam([np.ones(1)], beta2=0.5)
    optimizer.step([np.array([4.0])])
    assert "state.v_max.0" not in optimizer.state_dict()
    optimizer.amsgrad = True
    for _ in range(2):
        optimizer.step([np.zeros(1)])
    state = optimizer.state_dict()
    assert (state["state.v.0"], state["state.v_max.0"], state["setting.amsgrad"]) == (2, 4, True)


def test_a_schemas_own_name_takes_the_place_of_an_option():
    loading = pytest.importorskip("opkiln_tool.loading")
    package = loading.load("""
        schema_version: 1
        package: own_options
        optimizers:
          Clamped:
            params: {max_grad_norm: 1.0, fused: 2.0}
            state: [master_weights]
            update:
              - master_weights = master_weights + fused
              - p = p - clip(grad, -max_grad_norm, max_grad_norm)
    """)
    w = np.zeros(2, np.float16)
    optimizer = package.optim.Clamped([w], max_grad_norm=2, stochastic_rounding=True)
    optimizer.step([np.float16([3, -1])])
    assert w.tolist() == [-2, 1] and optimizer.state_dict()["state.master_weights.0"].tolist() == [2, 2]


SHAPES = [(), (0,), (1,), (5, 3), (4096,), (4097,), (130, 131), *[(7,)] * 90]


def test_many_params_of_any_size_and_layout_each_get_their_own_step(device):
    starts = [normal(*shape, seed=seed).astype(np.float32) for seed, shape in enumerate(SHAPES)]
    params = [device.put(start) for start in starts]
    params[3], params[5] = device.put(starts[3].T.copy()).T, device.put([0, *starts[5]], np.float32)[1:]
    optimizer = ok.optim.SGD(params, lr=0.5, momentum=0.5, max_grad_norm=1.0)
    for _ in range(3):
        optimizer.step([device.put(start) for start in starts])
    norm = np.sqrt(sum(np.square(wide(start)).sum() for start in starts))
    for param, start in zip(params, starts, strict=True):
        assert_close(param, start * (1 - 0.5 * (1 + 1.5 + 1.75) / norm), 1e-6)


def test_a_launch_for_many_params_rounds_as_one_for_each_does(device):
    def run(one_by_one):
        params = [device.put(np.ones(size), np.float16) for size in (9000, 70, 70)]
        optimizer = ok.optim.SGD(params, lr=2**-12, stochastic_rounding=True)
        grads = [param.copy() for param in params]
        alone = [[grad if grad is own else None for grad in grads] for own in grads]
        for given in (alone if one_by_one else [grads]) * 2:
            optimizer.step(given)
        return [wide(param).tolist() for param in params]

    assert run(True) == run(False)


def test_on_the_cpu_planned_params_share_one_launch(monkeypatch):
    params = [np.ones(size, np.float32) for size in (3, 20_000, 70)]
    grads, optimizer = [param.copy() for param in params], ok.optim.SGD(params, lr=0.25)
    optimizer.step(grads)
    monkeypatch.setattr("opkiln_runtime.core.dispatch.batches.Batcher._describe", None)  # Python's path
    optimizer.step(grads)
    assert all((param == 0.5).all() for param in params)


def test_params_share_launches_and_clipping_does_not_wait(stand_in, cuda):
    params = [cuda.put(np.ones(2 + size), np.float32) for size in range(30)]
    grads, optimizer = [param.copy() for param in params], ok.optim.AdamW(params, max_grad_norm=1.0)
    optimizer.step(grads)
    with stand_in.record() as record:
        optimizer.step(grads)
    ours = [launch.kernel for launch in record.launches if launch.kernel.startswith("opkiln_")]
    assert ours == ["opkiln_plumbing_square", "opkiln_plumbing_fold", "opkiln_AdamW_update_False_False"]
    assert record.syncs == []


def test_stochastic_rounding_is_not_captured_in_a_graph(cuda):
    param = cuda.put([1.0, 1.0], np.float16)
    grad, optimizer = param.copy(), ok.optim.SGD([param], lr=0.5, stochastic_rounding=True)
    with cuda.xp.cuda.Stream() as stream:
        stream.begin_capture()
        try:
            with pytest.raises(RuntimeError, match="SGD: a step cannot be captured"):
                optimizer.step([grad])
        finally:
            stream.end_capture()
