"""A Tensor as a Python object."""

import copy
import inspect
import math
import operator
import pickle

import numpy as np
import pytest

import opkiln as ok
from devices import float_type, host


def test_a_tensor_shares_its_arrays_memory(device):
    array = device.put([[1, 2, 3]], np.float32)
    t = ok.Tensor(array, requires_grad=True)
    assert t.data is array is t.detach().data
    assert (t.shape, t.ndim, t.size, t.dtype, len(t)) == ((1, 3), 2, 3, np.float32, 1)
    assert t.device == {"cpu": "cpu", "cuda": "cuda:0"}[device.name]
    assert type(t.numpy()) is np.ndarray
    assert not t.detach().requires_grad


def test_a_param_stays_a_param_on_another_device(cuda):
    moved = ok.Tensor(np.ones(2), requires_grad=True).to("cuda")
    assert isinstance(moved.data, cuda.xp.ndarray)
    assert moved.requires_grad
    assert moved.to("cuda:0") is moved


def test_every_op_of_one_input_is_a_method():
    ops = [name for name in ok.__all__ if f"{name}_backward" in ok.__all__]
    for name in ops:
        backward = inspect.signature(getattr(ok, f"{name}_backward")).parameters.values()
        inputs = sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in backward) - 1
        assert hasattr(ok.Tensor, name) == (inputs == 1 or hasattr(np.ndarray, name)), name


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_comparisons_give_truths_with_no_gradient(device, name):
    compare, values = getattr(operator, name), np.array([1.0, 2.0, np.nan])
    t = device.tensor(values)
    with ok.GradientTape():
        results = [compare(t, 2), compare(device.put(2.0), t)]
    assert [result.tolist() for result in results] == [
        compare(values, 2).tolist(),
        compare(2, values).tolist(),
    ]
    assert not any(result.requires_grad for result in results)


def test_truths_combine_and_reduce(device):
    t = device.tensor([[1.0, 5.0], [4.0, 2.0]])
    assert ((t > 1) & ~(t > 4) | (t == 1)).tolist() == [[True, False], [True, True]]
    assert ((t > 1) ^ (t > 4)).any(1).tolist() == [False, True]
    assert not (t > 1).all()
    assert (t.argmax(1) == device.put([1, 1])).mean().item() == 0.5
    assert t.argmin().item() == 0
    assert t != "a string"


def test_one_element_converts_to_a_number(device):
    t = device.tensor([2.5])
    assert (float(t), int(t), bool(t), t.item(), f"{t:.2f}") == (2.5, 2, True, 2.5, "2.50")
    assert "abc"[ok.Tensor(device.put(1))] == "b"
    with pytest.raises(ValueError, match="ambiguous"):
        bool(device.tensor([1.0, 2.0]))


@pytest.mark.parametrize(
    "convert",
    [
        float,
        complex,
        math.exp,
        np.float64,
        np.float32,
        lambda t: math.fsum([t]),
        lambda t: np.zeros(1).__setitem__(0, t),
        lambda t: np.zeros(1).__setitem__(..., t),
        lambda t: np.zeros(1).fill(t),
        lambda t: np.full(2, t),
    ],
)
def test_a_number_made_of_a_recorded_tensor_raises(cpu, convert):
    with ok.GradientTape(), pytest.raises((TypeError, ValueError)) as caught:
        convert(cpu.tensor(1.0))
    # NumPy wraps the error of an assignment in its own.
    assert "t.item()" in str(caught.value.__cause__ or caught.value)


def test_a_loss_can_be_logged(cpu):
    t = cpu.tensor(1.0)
    with ok.GradientTape():
        assert (t.item(), f"{t:.1f}") == (1, "1.0")
    assert float(t) == 1


def test_outside_a_tape_augmented_assignment_changes_the_memory(device):
    w = same = device.tensor([1.0, 2.0])
    array = w.data
    w += 3
    w *= 2
    w -= device.put([4.0, 4.0])
    w /= 2
    w **= 2
    w[0] = -1
    assert w is same
    assert w.requires_grad
    assert host(array).tolist() == [-1, 9]


def test_inside_a_tape_augmented_assignment_is_recorded(device):
    def f(x):
        total = x
        total *= x
        total += x
        return total

    x = device.put(3.0)
    assert ok.grad(f)(x) == 12  # as for an array, total is x itself, so f is 2 x^2
    assert x == 3


@pytest.mark.parametrize(
    ("tensor", "text"),
    [
        (ok.Tensor(np.float32([1, 2.5]), True), "Tensor([1. , 2.5], dtype=float32, requires_grad=True)"),
        (ok.Tensor(np.eye(2, dtype=np.int8)), "Tensor([[1, 0],\n        [0, 1]], dtype=int8)"),
        (ok.Tensor(2), "Tensor(2., dtype=float64)"),
        (ok.Tensor(np.zeros((0, 3))), "Tensor([], shape=(0, 3), dtype=float64)"),
        (ok.Tensor(np.ones(2000)), "Tensor([1., 1., 1., ..., 1., 1., 1.], shape=(2000,), dtype=float64)"),
    ],
)
def test_repr(tensor, text):
    assert repr(tensor) == text


def test_repr_of_bfloat16():
    assert repr(ok.Tensor(np.array([1, 2.5], float_type("bfloat16")))) == "Tensor([1. , 2.5], dtype=bfloat16)"


def test_repr_names_a_gpu(cuda):
    assert repr(ok.Tensor(cuda.put([1.0]))) == "Tensor([1.], dtype=float64, device='cuda:0')"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t, protocol=5))])
def test_a_copy_of_a_saved_param_is_a_free_param_of_its_own(device, clone):
    w = device.tensor([1.0, 2.0])
    with ok.GradientTape() as tape:
        total = (w * w).sum()
    twin = clone(w)
    twin += 1
    assert (type(twin), twin.device, twin.tolist(), w.tolist()) == (ok.Tensor, w.device, [2, 3], [1, 2])
    assert tape.gradient(total, twin) is None


@pytest.mark.parametrize(
    "drop",
    [
        ok.Tensor,
        copy.copy,
        copy.deepcopy,
        lambda t: ok.add(t, [t[0], t[1]]),
        lambda t: t.__setitem__(0, 1),
        lambda t: ok.Tensor(t.data * 0).__setitem__(..., t),
    ],
)
def test_whatever_would_drop_a_gradient_is_refused(device, drop):
    with ok.GradientTape(), pytest.raises(TypeError, match="would drop the gradient"):
        drop(device.tensor([1.0, 2.0]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: ok.Tensor("text"), TypeError, "Tensor: data must be .* got str"),
        (lambda t: ok.Tensor(np.arange(2), True), TypeError, "requires_grad needs .* got dtype int64"),
        (lambda t: t.to("gpu"), ValueError, "to: device must be .* got 'gpu'"),
        (lambda t: t.astype(complex), TypeError, "astype: dtype must be"),
        (lambda t: t.reshape(4), ValueError, r"reshape: shape must hold the 6 elements of \(2, 3\)"),
        (lambda t: t.reshape(1.5, 4), TypeError, r"reshape: shape must be integers, got \(1.5, 4\)"),
        (lambda t: t.transpose(0, 0), ValueError, "transpose: axes must name each of the 2 axes once"),
        (lambda t: t.swapaxes(0, 2), ValueError, "swapaxes: axis must be from -2 to 1, got 2"),
        (lambda t: t @ t, ValueError, r"matmul: .* got shapes \(2, 3\) and \(2, 3\)"),
        (lambda t: t @ 2, ValueError, "matmul: a and b must have at least one axis"),
        (lambda t: t[:, None] @ t.T[:, :, None][:, [0, 1, 1]], ValueError, "matmul: the batches"),
        (lambda t: t + "text", TypeError, "add: y must be .* got str"),
        (lambda t: t[0].__iadd__(t), ValueError, r"\+=: the result must keep the Tensor's shape"),
        (lambda t: ok.concatenate([]), ValueError, "concatenate: arrays must hold at least one"),
        (lambda t: ok.concatenate(t), TypeError, "concatenate: arrays must be a list or a tuple"),
        (lambda t: ok.concatenate([t, t.T]), ValueError, "concatenate: shapes must agree outside axis 0"),
        (lambda t: ok.concatenate([t[0, 0]]), ValueError, "concatenate: arrays must have at least one axis"),
        (lambda t: ok.stack([t, t.T]), ValueError, "stack: shapes must be the same"),
        (lambda t: ok.stack([t], 3), ValueError, "stack: axis must be from -3 to 2, got 3"),
    ],
)
def test_a_bad_call_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(ok.Tensor(np.ones((2, 3))))


@pytest.mark.parametrize("mix", [operator.add, operator.matmul, operator.lt, lambda a, b: ok.stack([a, b])])
def test_nothing_moves_between_devices_unasked(cuda, mix):
    with pytest.raises(ValueError, match="must be on cuda:0"):
        mix(cuda.tensor([1.0]), np.ones(1))
