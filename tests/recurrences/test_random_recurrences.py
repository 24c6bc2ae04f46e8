"""Random recurrences and named axes in random calls, against a plain loop in float64."""

import random
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from random_entries import RandomEntry
from recurrence_cases import listed

import opkiln as ok
from devices import host
from opkiln_runtime.core.spec.recurrence import CHUNK
from opkiln_tool import load, op

torch = pytest.importorskip("torch")
from loop_reference import loop  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*is never used")

QUICK = {"cpu": [0, 7], "cuda": [5]}
SEEDS = {"cpu": 300, "cuda": 100}
STEPS = [1, 2, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK - 1, 2 * CHUNK, 2 * CHUNK + 1]


class Call:
    """Arguments for an entry. Each axis has its length in one input, and may be 1 in the others."""

    def __init__(self, drawn, seed):
        self._random = rng = random.Random(seed)
        self.entry, self.axes, self._values = drawn.entry, drawn.axes, np.random.default_rng(seed)
        self.dtype, self.reverse = rng.choice(["float32", "float64"]), rng.random() < 0.4
        self.states = [state["name"] for state in self.entry.get("state", [])]
        widths = [3, 4, 5, 16, 19, 40] if drawn.has_parts else [1, 2, 3, 8, 16, 19, 40]
        self.lengths = dict(zip(rng.sample("abc", 3), (rng.choice([1, 5, 16, 37, 70]), 3, 2), strict=True))
        self.lengths |= {"time": rng.choice(STEPS), "n": rng.choice(widths)}
        self._batch, self._measured = rng.choice([(), (), (2,), (2, 3)]), set()
        self.inputs = [*map(self._array, self.entry["inputs"])]
        self.firsts = [*map(self._array, self.states)] if rng.random() < 0.6 else []
        floats = [slot for slot, x in enumerate([*self.inputs, *self.firsts]) if x.dtype != bool]
        self.wanted = floats if rng.random() < 0.6 else rng.sample(floats, rng.randint(1, len(floats)))

    def _array(self, name):
        rng, axes = self._random, self.axes[name]
        named = [1 if axis in self._measured and rng.random() < 0.2 else self.lengths[axis] for axis in axes]
        self._measured |= {*axes}
        batch = [1 if rng.random() < 0.2 else n for n in self._batch[rng.choice([0, 0, 1, 2]) :]]
        values = self._values.standard_normal([*batch, *named])
        return values > 1 if name == "reset" else np.asarray(values, self.dtype)

    def laid_out(self, device, x):
        """The same values, with the axes in any order in memory, and some with gaps or backwards."""
        rng = self._random
        if not x.ndim or rng.random() < 0.4:
            return device.put(x)
        order, steps = rng.sample(range(x.ndim), x.ndim), rng.choices([1, 1, 1, 2, -1], k=x.ndim)
        window = tuple(slice(None, None, step) for step in steps)
        memory = np.zeros(
            [x.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)], x.dtype
        )
        memory[window] = x.transpose(order)
        return device.put(memory)[window].transpose(*np.argsort(order).tolist())

    def run(self, function, inputs, firsts):
        """The results, and then the last states."""
        if not self.states:
            return listed(function(*inputs))
        state = tuple(firsts) if len(firsts) > 1 else firsts[0] if firsts else None
        results, lasts = function(*inputs, state=state, return_state=True, reverse=self.reverse)
        return [*listed(results), *listed(lasts)]

    def steps(self, inputs, part):
        """The inputs for a slice of time."""

        def cut(name, x):
            axes = self.axes[name]
            if "time" not in axes or x.shape[axes.index("time") - len(axes)] != self.lengths["time"]:
                return x
            return x[(..., *(part if axis == "time" else slice(None) for axis in axes))]

        return [*map(cut, self.entry["inputs"], inputs)]

    def in_two(self, function, inputs, firsts, at):
        """As `run`, from two calls that hand the state on."""
        parts, count, order = [], len(self.states), -1 if self.reverse else 1
        for part in (slice(at), slice(at, None))[::order]:
            found = self.run(function, self.steps(inputs, part), firsts)
            parts.append(found[:-count])
            firsts = found[-count:]
        axes = [self.axes[name] for name in self.entry.get("outputs", ["result"])]
        joined = zip(axes, *parts[::order], strict=True)
        return [*(np.concatenate(pair, own.index("time") - len(own)) for own, *pair in joined), *firsts]


def expected(call, weights):
    wide = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in (*call.inputs, *call.firsts)]
    count = len(call.inputs)
    found = [y for part in loop(call.entry, wide[:count], wide[count:], reverse=call.reverse) for y in part]
    assert [y.shape for y in found] == [weight.shape for weight in weights]
    sum((y * torch.tensor(weight)).sum() for y, weight in zip(found, weights, strict=True)).backward()
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in wide]
    return [y.detach().numpy() for y in (*found, *(grads[slot] for slot in call.wanted))]


def check(device, function, call, at):
    given, count = [call.laid_out(device, x) for x in (*call.inputs, *call.firsts)], len(call.inputs)

    def on_tape(run):
        def of_wanted(*sources):
            arrays = [*(dict(enumerate(given)) | dict(zip(call.wanted, sources, strict=True))).values()]
            return run(function, arrays[:count], arrays[count:])

        return ok.vjp(of_wanted, *(given[slot] for slot in call.wanted))

    plain = call.run(function, given[:count], given[count:])
    weights = [np.asarray(np.random.default_rng(0).standard_normal(y.shape), call.dtype) for y in plain]
    exact = expected(call, weights)
    routes = {"plain": plain}
    for name, run in {
        "whole": call.run,
        **({"in two": partial(call.in_two, at=at)} if call.states else {}),
    }.items():
        found, pull = on_tape(run)
        routes[name] = [*found, *pull([call.laid_out(device, weight) for weight in weights])]
    for name, arrays in routes.items():
        for index, (got, wanted) in enumerate(zip(arrays, exact, strict=name != "plain")):
            limit = (1e-4 if call.dtype == "float32" else 1e-11) * max(abs(wanted).max(), 1)
            assert (got.shape, got.dtype) == (wanted.shape, call.dtype)
            assert_allclose(host(got), wanted, rtol=0, atol=limit, err_msg=f"{name}, array {index}")

    if call.states:  # with no steps, the last states are the first
        lasts = plain[-len(call.states) :]
        found = call.run(function, call.steps(given[:count], slice(0)), lasts)
        assert not any(y.size for y in found[: -len(lasts)])
        for got, first in zip(found[-len(lasts) :], lasts, strict=True):
            assert_array_equal(host(got), host(first))


@pytest.mark.parametrize(
    ("device", "seed"),
    [
        pytest.param(device, seed, marks=[] if seed in QUICK[device] else [pytest.mark.slow])
        for device, count in SEEDS.items()
        for seed in range(count)
    ],
    indirect=["device"],
    scope="function",
)
def test_a_random_entry_follows_the_plain_loop(device, seed):
    drawn = RandomEntry(seed)
    call = Call(drawn, seed)
    print(drawn.entry, call.dtype, [x.shape for x in (*call.inputs, *call.firsts)], call.wanted, call.reverse)
    package = load({"schema_version": 1, "package": "drawn", "ops": {"f": drawn.entry}})
    check(device, package.f, call, at=random.Random(seed).randint(0, call.lengths["time"]))


def test_a_row_of_length_one_is_broadcast_before_it_is_sliced():
    axes = {"x": "n", "y": "n", "result": ""}
    f = op("sum(x[1:]) + sum(y)", inputs=["x", "y"], axes=axes, row="n")
    total, pull = ok.vjp(f, np.array([2.0]), np.ones(5))
    assert (total, pull(np.array(1.0))[0].tolist()) == (13, [4])
