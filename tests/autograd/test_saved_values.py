"""A value that a tape has saved cannot be changed under it, and is free again when the tape ends."""

import operator

import numpy as np
import pytest

import opkiln as ok
from devices import host

WRITES = {
    "out": lambda w: ok.neg(w.data, out=w.data),
    "out, a Tensor": lambda w: w.neg(out=w),
    "out, a part": lambda w: ok.neg(w.data[1:], out=w.data[1:]),
    "out of a backward": lambda w: ok.neg_backward(w.data, w.data, out=w.data),
    "out of a NumPy function": lambda w: np.negative(w, out=w),
    "out of a comparison": lambda w: np.less(w, 0, out=w),
    "an optimiser": lambda w: ok.optim.SGD([w], lr=1.0).step([w.data * 2]),
    "augmented assignment": lambda w: operator.isub(w, 1),
    "item assignment": lambda w: operator.setitem(w, 0, 5),
    "item assignment to a view": lambda w: operator.setitem(w.detach()[::-1], 0, 5),
}


def squares(w, persistent=False):
    with ok.GradientTape(persistent) as tape:
        return tape, (w * w).sum()


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_refused_until_the_tape_is_spent(device, name):
    WRITES[name](device.tensor([1.0, 2.0]))  # from now on the call may take a launcher's short cut
    w = device.tensor([1.0, 2.0])
    tape, total = squares(w)
    with pytest.raises(ValueError, match="a tape has saved"):
        WRITES[name](w)
    assert tape.gradient(total, w).tolist() == [2, 4]
    WRITES[name](w)
    assert w.tolist() != [1, 2]


def test_out_is_refused_through_a_view_that_is_older_than_the_tape(device):
    w = device.tensor([1.0, 2.0])
    older = w.data[:]
    ok.neg(older, out=older)
    tape, total = squares(w)
    with pytest.raises(ValueError, match="a tape has saved"):
        ok.neg(older, out=older)
    assert tape.gradient(total, w).tolist() == [-2, -4]


def test_saving_a_view_guards_the_array_under_it(device):
    w = device.tensor([[1.0, 2.0]])
    with ok.GradientTape() as tape:
        total = w.T.exp().sum()
    with pytest.raises(ValueError, match="a tape has saved"):
        w -= 1
    tape.gradient(total, w)
    w -= 1
    assert w.tolist() == [[0, 1]]


def test_out_is_refused_in_a_recorded_call(device):
    w = device.tensor([1.0])
    with ok.GradientTape(), pytest.raises(ValueError, match="neg: out cannot be used while a tape records"):
        ok.neg(w, out=device.put([0.0]))


@pytest.mark.parametrize(
    "write", [lambda a: a.fill(0), lambda a: np.negative(a, out=a), lambda a: operator.setitem(a[1:], 0, 5)]
)
def test_numpy_itself_cannot_write_a_saved_array(cpu, write):
    w = cpu.tensor([1.0, 2.0])
    tape, total = squares(w)
    with pytest.raises(ValueError, match="read-only"):
        write(w.data)
    assert tape.gradient(total, w).tolist() == [2, 4]


def test_plain_operands_targets_and_indices_are_guarded_too(cpu):
    w, batch, rows, labels = cpu.tensor(np.eye(2)), np.eye(2), np.array([0, 1]), np.array([1, 1])
    with ok.GradientTape() as tape:
        loss = ok.cross_entropy((batch @ w)[rows], labels)
    assert [array.flags.writeable for array in (batch, rows, labels)] == [False] * 3
    tape.gradient(loss, w)
    assert [array.flags.writeable for array in (batch, rows, labels)] == [True] * 3


def test_a_list_that_changes_later_does_not_change_the_gradient(cpu):
    w, factors, rows = cpu.tensor([1.0, 2.0]), [3.0, 4.0], [0, 0]
    with ok.GradientTape() as tape:
        total = (w * factors)[rows].sum()
    factors[0], rows[0] = 100.0, 1
    assert tape.gradient(total, w).tolist() == [6, 0]


def test_a_host_index_that_changes_later_does_not_change_a_gradient_on_the_gpu(cuda):
    w, rows = cuda.tensor([1.0, 2.0]), np.array([0, 0])
    with ok.GradientTape() as tape:
        total = w[rows].sum()
    rows[0] = 1
    assert tape.gradient(total, w).tolist() == [2, 0]


def test_new_data_in_a_tensor_does_not_change_the_gradient(device):
    w = device.tensor([1.0, 2.0])
    tape, total = squares(w)
    w.data = w.data * 0
    assert tape.gradient(total, w).tolist() == [2, 4]


def is_free(w):
    try:
        w *= 1
    except ValueError:
        return False
    return True


def test_a_value_is_free_when_the_last_of_its_tapes_is_dropped(device):
    w = device.tensor([1.0, 2.0])
    (first, total), (second, _) = squares(w, persistent=True), squares(w)
    first.gradient(total, w)
    del second
    assert not is_free(w)
    del first
    assert is_free(w)


def test_a_value_is_free_when_its_block_fails(device):
    w = device.tensor([1.0, 2.0])
    with pytest.raises(ValueError, match="matmul") as kept, ok.GradientTape() as tape:
        (w * w) @ w[:1]
    assert kept.traceback and tape
    assert is_free(w)


def test_every_value_is_free_when_a_backward_fails(device):
    @ok.custom_gradient
    def broken(x):
        return x * 1, lambda grad: 1 / 0

    before, at = device.tensor([1.0]), device.tensor([2.0])
    with ok.GradientTape() as tape:
        total = before * before + broken(at)
    with pytest.raises(ZeroDivisionError) as kept:
        tape.gradient(total, [before, at])
    assert kept.traceback
    assert is_free(before) and is_free(at)


def test_a_value_that_the_target_does_not_need_is_freed_too(device):
    w, other = device.tensor([1.0]), device.tensor([2.0])
    with ok.GradientTape() as tape:
        other * other
        total = w * w
    assert host(tape.gradient(total, w)) == 2
    assert is_free(other)


def test_an_array_that_was_read_only_stays_so(cpu):
    w = cpu.tensor([1.0, 2.0])
    w.data.flags.writeable = False
    tape, total = squares(w)
    assert tape.gradient(total, w).data.flags.writeable
    assert not w.data.flags.writeable


def test_an_array_over_borrowed_memory_is_writeable_again():
    w = ok.Tensor(np.frombuffer(bytearray(16)), requires_grad=True)
    tape, total = squares(w)
    assert not is_free(w)
    tape.gradient(total, w)
    assert is_free(w)
