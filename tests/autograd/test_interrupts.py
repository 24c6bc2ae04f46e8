"""Ctrl-C at any moment leaves no tape open, no array read-only and no anomaly check on."""

import contextlib
import itertools
import sys

import numpy as np
import pytest

import opkiln as ok
from opkiln_runtime.core.dispatch import anomaly


def in_a_tape(w):
    with ok.GradientTape():
        (w * w).sum()
        raise KeyboardInterrupt  # so that the second one falls into the clean-up too


def a_step(w):
    tape = ok.GradientTape()
    try:
        with tape:
            loss = (w * w)[:1].sum()
        tape.gradient(loss, w)
    finally:
        del tape  # one that is unspent guards its values until it is dropped


def in_grad(w):
    ok.grad(lambda x: (x * x).sum())(w.data)


def watched(w):
    with ok.detect_anomaly():
        in_grad(w)


def interrupted(work, w, moment):
    """Raises where Python looks for signals: as a function starts, and as a built-in one returns."""
    moments = itertools.count()

    def profile(frame, event, method):
        del method  # the traceback would keep its object
        is_generator = frame.f_code.co_flags & 0x20  # an error while one is finalised would only be printed
        if event in ("call", "c_return") and not is_generator and next(moments) == moment:
            raise KeyboardInterrupt("Ctrl-C")

    try:
        sys.setprofile(profile)
        work(w)
    except KeyboardInterrupt as error:
        return error if error.args else None
    finally:
        sys.setprofile(None)
    return None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("work", [in_a_tape, a_step, in_grad, watched])
def test_nothing_is_left_open(cpu, work):
    w = cpu.tensor([1.0, 2.0])
    interrupted(work, w, -1)  # compiles
    for moment in itertools.count():
        error = interrupted(work, w, moment)  # kept, as a notebook keeps it
        assert not (w * w).requires_grad, moment
        assert not anomaly.open_blocks, moment
        assert not anomaly.is_watching(), moment
        if work is a_step and not w.data.flags.writeable:
            error.__traceback__ = None  # its frames may hold the unspent tape
        assert w.data.flags.writeable, moment
        if error is None:
            break
    assert moment > 20


def test_a_tape_opens_in_the_other_ways_of_a_context_manager(cpu):
    w, tape = cpu.tensor(3.0), ok.GradientTape()
    with contextlib.ExitStack() as stack:
        stack.enter_context(tape)
        assert hasattr(tape, "__exit__")
        square = w * w
    tape.__enter__()
    cube = square * w
    tape.__exit__(None, None, None)
    assert tape.gradient(cube, w) == 27


def test_detect_anomaly_decorates_a_function_that_calls_itself():
    @ok.detect_anomaly()
    def root(x, depth):
        if depth:
            root(np.ones(1), depth - 1)
        return ok.sqrt(x)

    with pytest.raises(FloatingPointError):
        root(-np.ones(1), 1)
    assert not anomaly.is_watching()
