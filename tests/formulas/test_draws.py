"""`rand()` and seeds."""

import numpy as np
import pytest
from formula_reference import package
from numpy.testing import assert_array_equal
from row_reference import draws, philox

import opkiln as ok
from devices import host

SEED = 0xFEDCBA98_76543210
slow = pytest.mark.slow


def op(formula, **fields):
    return package({"f": {"formula": formula, **fields}}).f


def expected(shape, stream=0, seed=SEED):
    return draws(seed, np.arange(np.prod(shape, dtype=int)).reshape(shape), stream)


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ([0] * 4, [0] * 2, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_the_reference_gives_the_known_answers_of_philox(counter, key, answer):
    assert " ".join(f"{word:08x}" for word in philox(counter, key)) == answer


def test_the_first_draws_of_seed_zero_are_philoxs_first_known_answer(device):
    got = host(op("rand()")(device.put(np.zeros(4), np.float32), seed=0))
    assert (got * 2**24).tolist() == [0x6627E8, 0xE169C5, 0xBC57AC, 0x9B00DB]


LAYOUTS = {
    "dense": lambda xp: xp.zeros((3, 8, 20), "f"),
    "transposed": lambda xp: xp.zeros((21, 5, 3), "f").T,
    "broadcast": lambda xp: xp.broadcast_to(xp.zeros(1, "f"), (7, 41)),
    "reversed": lambda xp: xp.zeros((5, 150), "f")[::-1, ::-2],
    "rank 0": lambda xp: xp.zeros((), "f"),
    "float16": lambda xp: xp.zeros(131, "e"),
    "float64": lambda xp: xp.zeros(131, "d"),
}


@pytest.mark.parametrize(
    "layout",
    [name if name in ("dense", "transposed") else pytest.param(name, marks=slow) for name in LAYOUTS],
)
def test_a_draw_depends_only_on_the_seed_and_the_index_in_c_order(device, layout):
    x = LAYOUTS[layout](device.xp)
    f = op("rand()", dtype="float32") if layout == "float16" else op("rand()")
    assert_array_equal(host(f(x, seed=SEED)), expected(x.shape))


def test_the_threads_draw_what_one_would():
    got = op("rand()")(np.zeros((40, 50_001), np.float32), seed=SEED)
    indices = np.arange(0, got.size, 4999)
    assert_array_equal(got.ravel()[indices], draws(SEED, indices))


@pytest.mark.parametrize(
    ("formula", "axis"),
    [
        ("concat(u[:3], u[3:])", 1),
        pytest.param("concat(u[:3], u[3:])", -1, marks=slow),
        pytest.param("interleave(u[::2], u[1::2])", 0, marks=slow),
        pytest.param("u + max(x)", 1, marks=slow),
        pytest.param("u + max(x)", (0, 2), marks=slow),
    ],
)
def test_an_op_along_any_axis_draws_what_an_elementwise_one_does(device, formula, axis):
    got = op(["u = rand()", formula])(
        device.put(np.zeros((2, 70, 3 + 4 * (axis == -1))), np.float32), axis, seed=SEED
    )
    assert_array_equal(host(got), expected(got.shape))


def test_each_place_has_a_stream_and_an_inlined_op_draws_for_its_own_row():
    lines = ["a, b = rand(), noise(x)", "c = noise(x[:3])"]
    ops = package({"noise": "x + rand()", "f": {"outputs": ["a", "b", "c"], "formula": lines}})
    a, b, c = ops.f(np.zeros((2, 5)), seed=SEED)
    assert_array_equal([a, b], [expected((2, 5), 0), expected((2, 5), 1)])
    assert_array_equal(c, expected((2, 3), 2))


def test_the_backward_draws_again_and_the_tape_saves_nothing(device):
    x, kept = device.tensor(np.ones((3, 50)), np.float32), expected((3, 50)) >= 0.75
    with ok.GradientTape() as tape:
        y = ok.dropout(x, 0.75, seed=SEED)
    assert_array_equal(host(y), 4 * kept)
    ok.neg(x.data, out=x.data)  # which a saved value refuses
    assert_array_equal(host(tape.gradient(y, x, grad=-x)), 4 * kept)
    assert_array_equal(host(ok.dropout_backward(x.data, -x.data, p=0.75, seed=SEED)), 4 * kept)
    with pytest.raises(TypeError, match="seed"):
        ok.dropout_backward(x.data, x.data)


def test_manual_seed_repeats_the_fresh_seeds_on_arrays_and_on_the_tape():
    x = np.ones((3, 50), np.float32)
    ok.manual_seed(5)
    first, second = ok.dropout(x), ok.dropout(x)
    assert (first != second).any()
    ok.manual_seed(5)
    assert_array_equal(ok.dropout(x), first)
    assert_array_equal(ok.grad(lambda x: ok.dropout(x).sum())(x), second)
    ok.manual_seed(6)
    assert (ok.dropout(x) != first).any()


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, True, "7", np.ones(2, int)])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(ValueError, match=r"dropout: seed must be a whole number from 0 to 2\*\*64 - 1, got"):
        ok.dropout(np.ones(3), seed=seed)
    with pytest.raises(ValueError, match="manual_seed: seed must be"):
        ok.manual_seed(seed)
