"""Large calls on 16-bit arrays look costly values up. They give the bits of small ones, which compute."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

import opkiln as ok
import opkiln_tool

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on converting NaN
each_half = pytest.mark.parametrize("dtype", [np.float16, bfloat16])


def every_value(dtype, seed=0):
    return np.random.default_rng(seed).permutation(2**16).astype(np.uint16).view(dtype)


def assert_same(got, expected):
    """Bit for bit, except that any NaN equals any other: processors differ in which bits they keep."""
    got, expected = (np.asarray(array).astype(np.float32) for array in (got, expected))
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def assert_same_as_in_pieces(function, *arrays):
    pieces = [function(*parts) for parts in zip(*(np.split(array, 64) for array in arrays), strict=True)]
    assert_same(function(*arrays), np.concatenate(pieces, axis=-1))


@each_half
@pytest.mark.parametrize("name", ["gelu", "softplus", "sin"])
def test_one_input(name, dtype):
    x, grad = every_value(dtype), every_value(dtype, seed=1)
    assert_same_as_in_pieces(getattr(ok, name), x)
    assert_same_as_in_pieces(getattr(ok, f"{name}_backward"), x, grad)


@each_half
def test_two_values_in_one_entry(dtype):
    assert_same_as_in_pieces(ok.swiglu_backward, *(every_value(dtype, seed) for seed in range(3)))


def test_a_wider_result_gets_every_digit():
    up = np.random.default_rng(0).standard_normal(2**16, np.float32)
    assert_same_as_in_pieces(ok.swiglu, every_value(bfloat16), up)


def test_odd_lengths_strides_addresses_and_writing_in_place():
    x = every_value(bfloat16)
    expected = ok.gelu(x)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), bfloat16, offset=1)
    for pick in (lambda a: a[3:-4], lambda a: a[::-3], lambda a: a.reshape(256, 256)[:, :203].T):
        assert_same(ok.gelu(pick(misaligned)), pick(expected))
    assert_same(ok.gelu(x, out=x), expected)


def test_threads_with_more_params_than_there_are_tables_each_get_their_own_values():
    op = {"params": {"a": 1, "b": 0}, "formula": "b * tanh(a * x)"}
    f = opkiln_tool.load({"schema_version": 1, "package": "tabled", "ops": {"f": op}}).f
    x = every_value(bfloat16)
    settings = [(1, 0.0), (1, -0.0), (2, 1), (1, 2), (1, 1), (3, 1), (4, 1)] * 3
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda params: assert_same_as_in_pieces(lambda x: f(x, *params), x), settings))
