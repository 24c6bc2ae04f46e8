"""A tape from its block to its end: what it gives, what it keeps, and whose it is."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import opkiln as ok
from devices import host


@pytest.fixture(autouse=True)
def no_collector():
    """Memory must go when its last reference does, not when a collection happens to run."""
    gc.disable()
    yield
    gc.enable()


def test_sources_give_gradients_in_their_own_structure(device):
    a, b, unused = (device.tensor(value) for value in (2.0, 3.0, 4.0))
    with ok.GradientTape(persistent=True) as tape:
        middle = a * b
        target = middle * middle
    assert tape.gradient(target, a).item() == 36
    assert tape.gradient(target, [middle, b, unused, target]) == [12, 24, None, 1]
    assert tape.gradient(target, {"pair": (a, a)}) == {"pair": (36, 36)}
    assert tape.gradient(middle, a, grad=10) == 30


def test_gradients_share_memory_with_nothing(device):
    a, b, upstream = device.tensor([1.0]), device.tensor([2.0]), device.put([5.0])
    with ok.GradientTape() as tape:
        total = (a + b).reshape(1)
    da, db = tape.gradient(total, [a, b], grad=upstream)
    da *= 2
    db *= 3
    assert (da, db, upstream) == (10, 15, 5)


def test_a_half_gradient_is_summed_before_it_is_rounded(device):
    x = device.tensor(1, np.float16)
    with ok.GradientTape() as tape:
        total = x + x + x * 2048
    gradient = tape.gradient(total, x)
    assert (gradient.dtype, gradient.item()) == (np.float16, 2050)


def test_a_second_gradient_needs_a_persistent_tape(device):
    x = device.tensor(2.0)
    with ok.GradientTape() as tape:
        y = x * x
    assert tape.gradient(y, x) == 4
    with pytest.raises(RuntimeError, match="persistent=True"):
        tape.gradient(y, x)


def test_a_persistent_tape_differentiates_its_own_gradient(device):
    x = device.tensor(2.0)
    with ok.GradientTape(persistent=True) as tape:
        first = tape.gradient(x * x * x, x)
    assert (first, tape.gradient(first, x)) == (12, 12)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda tape, y, x: tape.gradient(y, x), ValueError, r"a target of shape \(2,\) needs grad"),
        (lambda tape, y, x: tape.gradient(y, x, grad=np.ones(1)), ValueError, "the target's shape"),
        (lambda tape, y, x: tape.gradient(y.data, x), TypeError, "target must be a Tensor"),
        (lambda tape, y, x: tape.gradient(y, [x.data]), TypeError, "a source must be a Tensor"),
        (lambda tape, y, x: tape.gradient(y, x.detach()), ValueError, "requires_grad=True"),
    ],
)
def test_a_refused_call_does_not_spend_the_tape(cpu, call, error, message):
    x = cpu.tensor([1.0, 2.0])
    with ok.GradientTape() as tape:
        y = x * x
    with pytest.raises(error, match=f"gradient: .*{message}"):
        call(tape, y, x)
    assert tape.gradient(y, x, grad=[1, 1]).tolist() == [2, 4]


def test_an_exception_ends_its_tape_and_spares_an_outer_one(device):
    x = device.tensor(2.0)
    with ok.GradientTape() as outer:
        with pytest.raises(KeyError), ok.GradientTape() as inner:
            y = x * x
            raise KeyError
        z = y * x
    with pytest.raises(RuntimeError, match="an exception left this tape's block"):
        inner.gradient(y, x)
    assert outer.gradient(z, x) == 12
    assert not (x * x).requires_grad


def test_fifty_thousand_ops_deep(cpu):
    x = cpu.tensor(1.0)
    with ok.GradientTape() as tape, ok.GradientTape() as dropped:
        y = x
        for _ in range(50_000):
            y = y * 1.0001
    del dropped
    assert tape.gradient(y, x).item() == pytest.approx(1.0001**50_000, rel=1e-10)


@pytest.mark.parametrize("fails", [False, True])
def test_long_tapes_postpone_full_collections_only_until_they_end(cpu, fails):
    x, before, seen = cpu.tensor(1.0), gc.get_threshold(), []

    def backward(grad):
        seen.append(gc.get_threshold())
        return grad / 0 if fails else grad

    with ok.GradientTape(persistent=True) as outer, ok.GradientTape():
        y = ok.custom_gradient(lambda x: (x, backward))(x)
        for _ in range(2500):
            y = y * 1.0001
        seen.append(gc.get_threshold())
    assert gc.get_threshold() == before
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError) if fails else nullcontext() as _kept:
        outer.gradient(y, x)
    assert gc.get_threshold() == before
    assert [(now[:2], now[2] > 10**6) for now in seen] == [(before[:2], True)] * 2


USES = {
    "exp": (lambda t: t.exp(), True),
    "a product of two": (lambda t: t * t, True),
    "a matrix product of two": (lambda t: t @ t, True),
    "a sum": (lambda t: (t + t - 1).sum(), False),
    "a product with a constant": (lambda t: t * 2, False),
    "a matrix product with a constant": (lambda t: t @ (t.data * 0), False),
    "a lookup": (lambda t: t[[0, 0]], False),
    "a stack": (lambda t: ok.stack([t, t]), False),
}


@pytest.mark.parametrize("name", USES)
def test_a_tape_keeps_only_what_the_backward_reads(device, name):
    use, is_read = USES[name]
    x = device.tensor([1.0, 2.0])
    with ok.GradientTape() as tape:
        middle = -x
        result = use(middle)
    input_, output = weakref.ref(middle.data), weakref.ref(result.data)
    del middle, result
    assert (input_() is not None, output()) == (is_read, None)
    del tape
    assert input_() is None


def test_outside_a_tape_nothing_is_kept(device):
    middle = -device.tensor([1.0, 2.0])
    alive = weakref.ref(middle.data)
    result = middle.exp()
    del middle
    assert (alive(), result.requires_grad) == (None, False)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_value_goes_as_soon_as_the_backward_has_passed_it(device, persistent):
    seen = []

    @ok.custom_gradient
    def probe(x):
        def backward(grad):
            seen.append(later() is not None)
            return grad

        return x, backward

    x = device.tensor([1.0, 2.0])
    with ok.GradientTape(persistent) as tape:
        middle = -probe(x)
        total = middle.exp().sum()
    later = weakref.ref(middle.data)
    del middle
    tape.gradient(total, x)
    assert seen == [persistent]


def test_a_tape_records_only_its_own_thread(device):
    x = device.tensor(2.0)
    with ok.GradientTape(), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(lambda: x * x).result().requires_grad


def test_threads_differentiate_one_param_at_once(cpu):
    w, together = cpu.tensor([1.0, 2.0]), threading.Barrier(4, timeout=60)

    def work(scale):
        for _ in range(50):
            with ok.GradientTape() as tape:
                total = (w * w * scale).sum()
                together.wait()
            assert tape.gradient(total, w).tolist() == [2 * scale, 4 * scale]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert w.data.flags.writeable


def test_tasks_that_take_turns_have_their_own_tapes(device):
    x = device.tensor(2.0)

    async def power(exponent):
        with ok.GradientTape() as tape:
            y = x
            for _ in range(exponent - 1):
                await asyncio.sleep(0)
                y = y * x
        gradient = tape.gradient(y, x)
        assert not gradient.requires_grad  # it would, if another task's open tape had recorded it
        return host(gradient)

    async def main():
        return await asyncio.gather(power(2), power(3), power(5))

    assert asyncio.run(main()) == [4, 12, 80]


def test_a_task_that_outlives_the_block_is_no_longer_recorded(cpu):
    x = cpu.tensor(2.0)

    async def square():
        return x * x

    async def main():
        with ok.GradientTape():
            task = asyncio.create_task(square())
        return await task

    assert not asyncio.run(main()).requires_grad
