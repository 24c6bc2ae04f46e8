"""A write that no flag can refuse gives the right gradient or an error, never a wrong gradient."""

import contextlib

import numpy as np
import pytest

import opkiln as ok
from devices import host
from opkiln_runtime.core.dispatch.arrays import namespace

SMALL, LARGE = 6, 40_000  # float64s, on either side of the guards' limits


def changed(op):
    return pytest.raises(RuntimeError, match=f"a value that {op} saved for its backward has changed")


def right_or_changed(device, op, size):
    """A GPU keeps a copy of a small value."""
    return contextlib.nullcontext() if device.name == "cuda" and size == SMALL else changed(op)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_buffer_that_is_refilled_and_ends_as_it_began(device, size):
    buffer = device.put(np.zeros(size))
    view = buffer[:]

    def f(w):
        total = 0
        for value in (1, 2, 1):
            view[:] = value
            total = total + buffer * w
        return total.sum()

    with right_or_changed(device, "mul", size):
        assert (host(ok.grad(f)(device.put(np.ones(size)))) == 4).all()


WAYS_OUT = {
    "data": lambda t: t.data,
    "a detached Tensor": lambda t: t.detach().data,
    "a view": lambda t: t[1:].data,
    "the array that grad returns": lambda t: ok.grad(lambda x: (x * 1, t), has_aux=True)(1.0)[1],
}


@pytest.mark.parametrize("way", WAYS_OUT)
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_computed_value_that_is_handed_out_after_it_was_saved(device, size, way):
    w = device.tensor(np.ones(size))
    with ok.GradientTape() as tape:
        h = w * 2
        total = (h * h).sum()
    array = WAYS_OUT[way](h)
    if device.name == "cpu":
        (array if array.base is None else array.base).flags.writeable = True
        array.flags.writeable = True
    array[-1] = 7
    with right_or_changed(device, "mul", size):
        assert (host(tape.gradient(total, w)) == 8).all()


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_computed_value_with_a_view_from_before_it_was_saved(device, size):
    w = device.tensor(np.ones(size))
    with ok.GradientTape() as tape:
        h = w * 2
        h + 1  # the tape now takes it for private
        view = h.data[1:]
        total = (h * h).sum()
        view[0] = 7
    with right_or_changed(device, "mul", size):
        assert (host(tape.gradient(total, w)) == 8).all()


def test_reading_a_saved_value_raises_nothing(device):
    w = device.tensor(np.ones(LARGE))
    with ok.GradientTape(persistent=True) as tape:
        h = w * 2
        total = (h * h).sum()
    for _ in range(2):
        assert host(h.data)[0] == 2
        assert (host(tape.gradient(total, w)) == 8).all()


def test_memory_that_another_library_owns():
    memory = bytearray(8 * LARGE)
    w = ok.Tensor(np.frombuffer(memory), requires_grad=True)
    with ok.GradientTape() as tape:
        total = (w * w).sum()
    memory[-1] = 1
    with changed("mul"):
        tape.gradient(total, w)


def test_an_index(device):
    w, rows = device.tensor([1.0, 2.0]), device.put([0, 0], np.int64)
    view = rows[:]
    with ok.GradientTape() as tape:
        total = w[rows].sum()
    view[0] = 1
    with right_or_changed(device, "indexing", SMALL):
        assert tape.gradient(total, w).tolist() == [2, 0]


@pytest.mark.parametrize("by_keyword", [False, True])
def test_an_argument_that_a_backward_of_ones_own_closes_over(device, by_keyword):
    scaled = ok.custom_gradient(lambda x, by: (x * by, lambda grad: [grad * by, None][: 2 - by_keyword]))
    w, factor = device.tensor([1.0]), device.put([3.0])
    view = factor[:]
    with ok.GradientTape() as tape:
        y = scaled(w, by=factor) if by_keyword else scaled(w, factor)
    view[0] = 4
    with changed("<lambda>"):
        tape.gradient(y, w)


LAYOUTS = {
    "dense": lambda a: a,
    "transposed and reversed": lambda a: a.T[::-1],
    "long rows with gaps": lambda a: a[1:, 3:],
    "every other element": lambda a: a[:, 1::2],
    "broadcast": lambda a: a[2:, 5:],
}


@pytest.mark.launch_strategy
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fingerprint_covers_the_saved_elements_and_no_others(device, layout):
    base = device.put(np.zeros((3, 30_001)))
    everything, saved = base.view(np.int64).ravel(), LAYOUTS[layout](base)
    if layout == "broadcast":
        saved = namespace(saved).broadcast_to(saved, (2, saved.size))
    covered = set(LAYOUTS[layout](np.arange(base.size).reshape(base.shape)).ravel().tolist())
    w = device.tensor([1.0])
    with ok.GradientTape(persistent=True) as tape:
        y = ok.custom_gradient(lambda x, _: (x, lambda grad: (grad, None)))(w, saved)
    for place in (0, 1, 8191, 30_003, 30_004, 60_001, 77_777, base.size - 2, base.size - 1):
        everything[place] = 1  # one bit
        with changed("<lambda>") if place in covered else contextlib.nullcontext():
            tape.gradient(y, w)
        everything[place] = 0


@pytest.mark.parametrize("size", [3, 100, 1000, LARGE])
def test_a_fingerprint_sees_a_change_of_order_or_of_signs(cpu, size):
    mask = np.arange(size) % 3.0
    view, w = mask[:], cpu.tensor(np.ones(size))
    with ok.GradientTape(persistent=True) as tape:
        total = (w * mask).sum()
    for values in (-mask, mask[::-1].copy(), np.roll(mask, 64)):
        view[:] = values
        if not np.array_equal(values, np.arange(size) % 3):
            with changed("mul"):
                tape.gradient(total, w)


def test_private_values_cost_no_launch_and_others_one_wait_in_the_backward(stand_in, cuda):
    def step(w):
        with stand_in.record() as forward, ok.GradientTape() as tape:
            h = (w * w).reshape(2, -1)
            total = (h * h).sum()
        with stand_in.record() as backward:
            tape.gradient(total, w)
        hashes = sum("fingerprint" in launch.kernel for launch in forward.launches + backward.launches)
        return hashes, len(forward.syncs), bool(backward.syncs)

    w = cuda.tensor(np.ones(LARGE))
    assert step(w) == (0, 0, False)
    shared = w.data
    assert step(w) == (2, 0, True)
    del shared
    assert step(w) == (0, 0, False)


def test_an_update_in_place_reaches_a_bare_array_if_its_own_memory_is_not_saved(device):
    w, array = device.tensor([1.0, 2.0]), device.put([0.0, 0.0])
    with ok.GradientTape():
        total = ok.Tensor(array)
        total += w * w
    assert array.tolist() == [1, 4]


def test_training_the_params_of_tensors_never_waits(stand_in, cuda):
    w = ok.Tensor(np.ones(LARGE), requires_grad=True).to("cuda")
    optimizer = ok.optim.SGD([w], lr=0.25)
    with stand_in.record() as record:
        for _ in range(2):
            with ok.GradientTape() as tape:
                total = (w * w).sum()
            optimizer.step(tape.gradient(total, [w]))
    assert record.syncs == []
    assert (host(w) == 0.25).all()


def test_a_large_value_is_copied_under_graph_capture(cuda):
    cupy = cuda.xp
    x, gradient = cupy.asarray(np.ones(LARGE)), ok.grad(lambda x: (x * x).sum())
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        gradient(x)  # compiles
        stream.begin_capture()
        captured = gradient(x)
        graph = stream.end_capture()
        x[...] = 3
        graph.launch(stream)
        assert (captured.get() == 6).all()


def test_a_fingerprint_follows_random_views_of_any_dtype(cpu):
    rng, w = np.random.default_rng(0), cpu.tensor([1.0])
    passing = ok.custom_gradient(lambda x, _: (x, lambda grad: (grad, None)))
    for _ in range(60):
        shape = rng.permutation([rng.choice([1, 3]), rng.choice([2, 7]), rng.choice([5, 300, 20_000])])
        base = np.zeros(shape, rng.choice(["u1", "u2", "u4", "u8"]))
        index = tuple(slice(None, None, rng.choice([1, 1, -1, 2])) for _ in shape)
        view, saved = base[index], base[index].transpose(rng.permutation(3))
        with ok.GradientTape(persistent=True) as tape:
            y = passing(w, saved)
        for place in ((0, 0, 0), (-1, -1, -1), tuple(rng.integers(view.shape))):
            tape.gradient(y, w)
            view[place] = 1
            with changed("<lambda>"):
                tape.gradient(y, w)
            view[place] = 0
