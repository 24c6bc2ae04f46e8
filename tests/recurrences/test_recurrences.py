"""Recurrences and named axes on arrays and on the tape, against a plain loop in float64."""

from functools import partial
from itertools import compress

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from recurrence_cases import ENTRIES, draw, inputs, listed, mine, package_of, states

import opkiln as ok
from devices import float_type, host
from opkiln_tool import op

torch = pytest.importorskip("torch")
from loop_reference import loop  # noqa: E402

slow = pytest.mark.slow


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def close(got, expected, tolerance=3e-6):
    expected = np.asarray(expected.detach() if isinstance(expected, torch.Tensor) else expected)
    assert host(got).shape == expected.shape
    scale = np.abs(expected).max(initial=0)
    assert_allclose(host(got).astype(np.float64), expected, rtol=0, atol=tolerance * scale)


def check(device, name, arrays, firsts=(), reverse=False, tolerance=3e-6, **params):
    """Every result, last state and gradient."""
    entry, given = ENTRIES[name], [*arrays, *firsts]
    is_float = [x is not None and x.dtype != bool for x in given]
    placed = [x if x is None else device.xp.asarray(x) for x in given]

    def run(*floats):
        rest = iter(floats)
        values = [next(rest) if flag else x for x, flag in zip(placed, is_float, strict=True)]
        function = partial(getattr(package_of(name), name), *values[: len(arrays)], **params)
        if "state" not in entry:
            return listed(function())
        state = tuple(values[len(arrays) :]) if len(firsts) > 1 else values[-1] if firsts else None
        results, lasts = function(state=state, return_state=True, reverse=reverse)
        return [*listed(results), *listed(lasts)]

    found, pull = ok.vjp(run, *compress(placed, is_float))
    weights = [normal(*y.shape).astype(y.dtype) for y in found]
    grads = pull([*map(device.put, weights)])

    wide = [x if x is None else torch.tensor(x.astype(np.float64), requires_grad=True) for x in given]
    defaults = {k: v["default"] if isinstance(v, dict) else v for k, v in entry.get("params", {}).items()}
    results, lasts = loop(
        entry, wide[: len(arrays)], wide[len(arrays) :], reverse=reverse, **defaults | params
    )
    pairs = zip([*results, *lasts], weights, strict=True)
    sum((y * torch.tensor(weight.astype(np.float64))).sum() for y, weight in pairs).backward()
    expected = [*results, *lasts, *(x.grad for x in compress(wide, is_float))]
    for got, wanted in zip([*found, *grads], expected, strict=True):
        close(got, wanted, tolerance)
    return found


@pytest.mark.parametrize(
    ("name", "params"),
    [
        pytest.param("selective_scan", {}, marks=pytest.mark.launch_strategy),
        pytest.param("causal_conv", {"activation": "silu"}, marks=pytest.mark.launch_strategy),
        ("gated_delta_rule", {"normalize": True, "scale": 0.3}),
        pytest.param("mlstm", {}, marks=pytest.mark.slow_on_cuda),
        pytest.param("mlstm_scan", {}, marks=slow),
        pytest.param("rg_lru", {}, marks=slow),
        pytest.param("wkv", {}, marks=slow),
        pytest.param("gated_delta_rule", {}, marks=slow),
        pytest.param("selective_scan", {"dt_softplus": True}, marks=slow),
        pytest.param("mamba2_scan", {}, marks=slow),
        pytest.param("every_state", {}, marks=slow),
    ],
)
def test_values_and_gradients_follow_a_plain_loop(device, name, params):
    check(device, name, inputs(name, (2,)), **params)
    check(device, name, inputs(name, (2,)), states(name), reverse=True, **params)


def test_an_axis_of_length_one_is_broadcast_and_its_gradient_summed(device):
    x, dt, a, b, c, _, _ = inputs("mamba2_scan")
    check(device, "mamba2_scan", [x, dt[:1], a, b[:, :1], c[:, :, :1]], [normal(1, 18)])


@slow
@pytest.mark.parametrize("seed", range(14))
def test_any_mixture_of_lengths_broadcasts_and_layouts(device, seed):
    names = [
        "selective_scan",
        "mamba2_scan",
        "gated_delta_rule",
        "causal_conv",
        "mlstm",
        "every_state",
        "with_norm",
    ]
    rng, name = np.random.default_rng(seed), names[seed % len(names)]
    choices = {"time": [1, 5, 32, 65], "channel": [1, 3, 70], "n": [1, 3, 16, 33], "head": [1, 3]}
    choices |= {"key": [1, 5, 40], "value": [1, 2, 70], "tap": [1, 2, 9]}
    lengths = {axis: int(rng.choice(options)) for axis, options in choices.items()}

    def mixed(x):
        x = x[tuple(slice(1 if rng.random() < 0.15 else None) for _ in x.shape)]
        return np.asfortranarray(x) if rng.random() < 0.5 else x

    arrays = inputs(name, [(), (3,), (2, 1, 3)][rng.integers(3)], **lengths)
    firsts = states(name, **lengths) if rng.random() < 0.6 else []
    check(device, name, [*map(mixed, arrays)], [*map(mixed, firsts)], bool(seed % 2), tolerance=2e-5)


@slow
def test_the_longest_row(device):
    check(device, "gated_delta_rule", inputs("gated_delta_rule", time=3, key=1024, value=9), tolerance=1e-4)


@slow
def test_a_very_long_step(device):
    lines = ["a = x", *(f"a = a / 2 + tanh(a * h + {number} / 200) / 3" for number in range(110))]
    axes = {"x": "time n", "h": "n", "result": "time"}
    entry = {
        "inputs": ["x"],
        "formula": [*lines, "h = h / 2 + a", "sum(h)"],
        "state": ["h"],
        "axes": axes,
        "row": "n",
    }
    x = normal(5, 12).astype(np.float64)
    wide = torch.tensor(x, requires_grad=True)
    loop(entry, [wide])[0][0].sum().backward()
    close(op(**entry).backward(device.put(x), device.put(np.ones(5))), wide.grad, 1e-11)


def test_a_step_may_give_positions_and_take_bounds_from_params():
    axes, x = {"x": "time n", "h": "n", "result": "time"}, normal(9, 7)
    lines = ["h = concat(h[k:], x[:k])", "argmax(h)"]
    got = op(lines, params={"k": 2}, state=[{"name": "h", "default": "-inf"}], axes=axes, row="n")(x, 3)
    stream = np.concatenate([np.full(7, -np.inf), x[:, :3].ravel()])
    assert_array_equal(
        got, np.int64([stream[3 * t + 3 : 3 * t + 10].argmax() for t in range(9)]), strict=True
    )


def test_whole_rows_may_come_and_go_at_each_step(cpu):
    x, a, b = inputs("every_state")
    check(cpu, "every_state", [x, a[..., :1], b], states("every_state"))


def test_shared_gradients_over_several_slabs_are_the_same_at_any_thread_count(cpu):
    arrays = inputs("selective_scan", (3,), channel=150, time=70)
    check(cpu, "selective_scan", arrays)
    usual, found = ok.get_num_threads(), []
    try:
        for count in (1, 3):
            ok.set_num_threads(count)
            found.append(ok.selective_scan_backward(*arrays, arrays[0])[:-1])
    finally:
        ok.set_num_threads(usual)
    for one, other in zip(*found, strict=True):
        assert_array_equal(one, other)


def test_any_layout_gives_the_same_bits_and_results_follow_it(cpu):
    x, *others = inputs("selective_scan", (2,))
    expected = ok.selective_scan(x, *others)
    time_last = x.transpose(0, 2, 1).copy().transpose(0, 2, 1)
    for view in (time_last, x[:, ::-1, ::-1].copy()[:, ::-1, ::-1], np.repeat(x, 2, -1)[..., ::2]):
        assert_array_equal(ok.selective_scan(view, *map(np.asfortranarray, others)), expected)
    assert ok.selective_scan(time_last, *others).strides == time_last.strides
    check(cpu, "selective_scan", [time_last, *map(np.asfortranarray, others)])


@pytest.mark.parametrize("cut", [0, 1, 32, 37])
def test_two_calls_that_hand_the_state_on_give_what_one_gives(device, cut):
    x, weight, bias, reset = map(device.put, inputs("causal_conv", (2,)))
    whole, last = ok.causal_conv(x, weight, bias, reset, activation="silu", return_state=True)
    state, parts = None, []
    for steps in (slice(cut), slice(cut, None)):
        arguments = x[:, steps], weight, bias, reset[:, steps]
        part, state = ok.causal_conv(*arguments, activation="silu", state=state, return_state=True)
        parts.append(host(part))
    assert_array_equal(np.concatenate(parts, 1), host(whole))
    assert_array_equal(host(state), host(last))


def test_the_convolution_is_pytorchs_and_a_reset_starts_a_sequence():
    x, weight, bias, _ = inputs("causal_conv", (2,))
    got = ok.causal_conv(x, weight, bias, np.broadcast_to(np.arange(37) == 20, (2, 37)), activation="silu")
    for steps in (slice(20), slice(20, None)):
        padded = torch.nn.functional.pad(torch.tensor(x[:, steps]).mT, (3, 0))
        y = torch.conv1d(padded, torch.tensor(weight)[:, None], torch.tensor(bias), groups=len(weight))
        close(got[:, steps], torch.nn.functional.silu(y).mT)


@pytest.mark.slow_on_cuda
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_without_named_axes_a_call_says_which_axis_is_time(device, axis):
    x, grad = normal(35, 3, 40), normal(35, 3, 40)[::-1].copy()
    y, last = ok.linear_recurrence(device.put(x), 1.0, axis=axis, return_state=True)
    close(y, np.cumsum(x, axis, np.float64))
    close(last, x.sum(axis, np.float64))
    dx, *others = ok.linear_recurrence_backward(device.put(x), 1.0, None, device.put(grad), axis=axis)
    close(dx, np.flip(np.cumsum(np.flip(grad, axis), axis, np.float64), axis))
    assert others == [None, None]


def test_the_backward_function_gives_the_states_gradients_if_it_is_given_states():
    arrays, [first] = inputs("selective_scan", (2,)), states("selective_scan")
    tensors = [ok.Tensor(x, requires_grad=x.dtype != bool) for x in (*arrays, first)]
    with ok.GradientTape() as tape:
        y, last = ok.selective_scan(*tensors[:-1], state=tensors[-1], return_state=True)
        grad, grad_state = normal(*y.shape), normal(*last.shape)
        total = (y * grad).sum() + (last * grad_state).sum()
    *expected, of_state = tape.gradient(total, [*tensors[:7], tensors[-1]])
    got = ok.selective_scan_backward(*arrays, grad, state=first, grad_state=grad_state)
    assert len(got) == 9 and got[7] is None
    for one, other in zip([*got[:7], got[8]], [*expected, of_state], strict=True):
        assert_array_equal(one, host(other))
    out = np.empty((2, 21, 37), np.float32).transpose(0, 2, 1)
    assert ok.selective_scan(*arrays, state=first, out=out) is out
    assert_array_equal(out, y.data)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        ("bfloat16", 2**-8),
        pytest.param("float16", 2**-11, marks=slow),
        pytest.param("float64", 1e-14, marks=pytest.mark.slow_on_cuda),
    ],
)
def test_results_are_rounded_once_and_a_state_is_never_half(device, dtype, tolerance):
    arrays = [x if x.dtype == bool else x.astype(float_type(dtype)) for x in inputs("selective_scan", (2,))]
    y, last = check(device, "selective_scan", arrays, tolerance=tolerance)
    assert (y.dtype, last.dtype) == (float_type(dtype), np.float64 if dtype == "float64" else np.float32)


def test_a_sum_over_thousands_of_steps_keeps_its_digits():
    ones = np.ones((300_000, 1), np.float32)
    _, grad, _ = ok.linear_recurrence_backward(ones, np.zeros(1, np.float32), None, ones / 10, axis=0)
    assert_allclose(grad, 29_999.9, rtol=1e-6)


@pytest.mark.parametrize("lengths", [{"time": 0}, {"channel": 0}])
def test_with_no_steps_or_no_rows_the_state_stays_and_gradients_are_zero(device, lengths):
    arrays = [*map(device.put, inputs("selective_scan", (2,), **lengths))]
    first = device.put(draw("selective_scan", "h", **lengths))
    y, last = ok.selective_scan(*arrays, state=first, return_state=True)
    assert y.shape == arrays[0].shape
    assert_array_equal(host(last), np.stack([host(first)] * 2))
    *grads, _, of_state = ok.selective_scan_backward(*arrays, y, state=first, grad_state=last)
    assert all(grad.shape == x.shape and not host(grad).any() for grad, x in zip(grads, arrays, strict=False))
    assert_array_equal(host(of_state), 2 * host(first))


def test_a_step_keeps_the_written_backward_of_an_op_that_it_calls():
    def spike(x):
        return (x > 0) + torch.atan(x) - torch.atan(x).detach()

    current = normal(40, 3).astype(np.float64) + 0.5
    wide, axes = (
        torch.tensor(current, requires_grad=True),
        {"current": "time i", "v": "i", "result": "time i"},
    )
    [fired], _ = loop(ENTRIES["neuron"] | {"axes": axes}, [wide], leak=0.9, spike=spike)
    fired.sum().backward()
    close(mine().neuron(current, 0.9, 0), fired, 1e-14)
    close(mine().neuron_backward(current, np.ones_like(current), leak=0.9, axis=0), wide.grad, 1e-14)


def test_a_branch_that_is_not_taken_does_not_reach_a_value_that_is_computed_ahead():
    x, a, skip = normal(5, 2), np.float32([0, -1]), np.ones(5, bool)
    assert not mine().masked_log(x, a, skip).any()
    assert not any(grad.any() for grad in mine().masked_log_backward(x, a, skip, x)[:2])


def test_a_step_draws_what_the_op_that_it_calls_draws(device):
    x = device.put(normal(3, 40))
    close(mine().noisy_sum(x, axis=1, seed=2**40 + 5), host(ok.dropout(x, 0.5, seed=2**40 + 5)).cumsum(1))


def test_a_step_picks_by_index_and_checks_it():
    x, at = normal(4, 3), np.array([2, 0, 1, 2])
    close(mine().lookup(x, at), x.cumsum(0)[range(4), at])
    with pytest.raises(ValueError, match="lookup: at must be from 0 to 2, got 3"):
        mine().lookup(x, at + 1)


@pytest.mark.slow_on_cuda
@pytest.mark.parametrize("name", ["scores", "outer", "with_norm"])
def test_named_axes_need_no_state(device, name):
    first, *others = inputs(name)
    for y in check(device, name, [np.stack([first, 2 * first]), *others]):
        assert host(y).flags.c_contiguous


def test_named_axes_without_state_have_higher_derivatives():
    q, k, bias = (x.astype(np.float64) for x in inputs("scores"))
    got = ok.hessian(lambda q: mine().scores(q, k, bias).sum())(q)
    wide = [*map(torch.tensor, (q, k, bias))]
    close(got, torch.func.hessian(lambda q: torch.tanh(q @ wide[1] + wide[2].T).sum())(wide[0]), 1e-13)


def test_a_recurrence_refuses_higher_derivatives_and_forward_mode():
    def total(x):
        return (ok.linear_recurrence(x, x) ** 2).sum()

    for transform in (ok.hessian(total), lambda x: ok.jvp(total, (x,), (x,))):
        with pytest.raises(NotImplementedError, match="linear_recurrence: a recurrence"):
            transform(normal(3))


def test_what_is_saved_is_a_small_share_of_the_states():
    import tracemalloc

    tensors = [ok.Tensor(x, requires_grad=x.dtype != bool) for x in inputs("selective_scan", (2,), time=1024)]
    for _ in range(2):  # the first call plans
        tracemalloc.start()
        with ok.GradientTape() as tape:
            y = ok.selective_scan(*tensors)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert tape and 0 < held - y.data.nbytes <= y.data.nbytes * 18 / 16


def call(name, **replaced):
    arrays = dict(
        zip(
            (e if isinstance(e, str) else e["name"] for e in ENTRIES[name]["inputs"]),
            inputs(name),
            strict=True,
        )
    )
    return getattr(package_of(name), name)(**arrays | replaced)


@pytest.mark.parametrize(
    ("run", "error", "message"),
    [
        (lambda: call("selective_scan", dt=normal(37, 5)), ValueError, '"channel" .* 21 in x and 5 in dt'),
        (lambda: call("selective_scan", state=normal(21, 5)), ValueError, '"n" .* 18 in A and 5 in h'),
        (lambda: call("selective_scan", A=normal(18)), ValueError, r"A must end in the axes \(channel, n\)"),
        (lambda: call("selective_scan", x=normal(2, 37, 21), D=normal(3, 21)), ValueError, r"\(3,\) in D"),
        (lambda: call("causal_conv", weight=normal(21, 1025)), ValueError, '"tap" may be at most 1024 long'),
        (lambda: call("causal_conv", reverse="yes"), TypeError, "reverse must be True or False"),
        (lambda: call("mlstm", state=normal(2)), TypeError, "state must be a tuple, for c, n, m"),
        (lambda: call("selective_scan", state=(1, 2)), ValueError, "an entry for each of h, got 2"),
        (lambda: call("shrinking"), ValueError, "one length, or 1, got lengths 18 and 17"),
        (lambda: call("shrinking", x=normal(3, 1)), ValueError, 'h must keep the length 1 of the axis "n"'),
        (lambda: mine().min_gru(normal(2, 3), 1.0), ValueError, "axis must say which axis"),
        (lambda: mine().min_gru(normal(2, 3), 1.0, axis=2), ValueError, "axis must be from -2 to 1"),
        (
            lambda: mine().min_gru(normal(2, 3), 1.0, axis=0, state=normal(2)),
            ValueError,
            r"h must broadcast to shape \(3,\)",
        ),
    ],
)
def test_a_bad_call_says_what_is_wrong(run, error, message):
    with pytest.raises(error, match=message):
        run()


def test_one_state_may_come_in_a_tuple():
    y = ok.linear_recurrence(np.float32([[1, 2]]), 0.5, axis=1, state=(np.float32([4]),))
    assert y.tolist() == [[3, 3.5]]


def test_a_new_length_of_sequence_compiles_nothing(device, tmp_path, monkeypatch):
    from opkiln_runtime.core.cache import store

    def train(steps):
        tensors = [
            ok.Tensor(device.put(x), requires_grad=x.dtype != bool)
            for x in inputs("selective_scan", (2,), time=steps)
        ]
        with ok.GradientTape() as tape:
            y = ok.selective_scan(*tensors)
        return tape.gradient(y, tensors[:-1], y.data)

    train(37)
    monkeypatch.setattr(store, "fetch", None)
    for steps in (1, 2, 31, 64, 100):
        assert train(steps)[0].shape[1] == steps


def test_a_gate_of_zero_shuts_out_an_infinity_and_not_a_nan(device):
    z, candidate = device.put([0, -200, -200], np.float32), device.put([2, np.inf, np.nan], np.float32)
    assert_array_equal(host(mine().min_gru(z, candidate)), [1, 1, np.nan])


def test_results_too_large_for_the_cache_are_whole():
    x = np.ones((65, 65536 + 48), np.float32)
    assert (ok.linear_recurrence(x, 1.0, axis=0) == np.arange(1, 66)[:, None]).all()
