"""What the generator tells the planner about a kernel."""

import importlib
from operator import attrgetter

import pytest


@pytest.mark.parametrize(
    ("op", "kernel", "terms", "unread"),
    [
        ("relu", "steps", 0, []),
        ("add", "backward.steps", 0, [0, 1]),  # both slopes are 1
        ("sum", "steps", 1, []),
        ("sum", "backward.steps", 0, [0]),
        ("layer_norm", "steps", 2, []),  # the residue and the variance share a pass
        ("layer_norm", "saving.backward.steps", 2, [2]),  # no slope depends on the bias
    ],
)
def test_an_entry_states_its_widest_pass_and_the_operands_that_it_ignores(op, kernel, terms, unread):
    entry = attrgetter(kernel)(importlib.import_module(f"opkiln._ops.{op}")._OP)[-1].entry
    assert (entry.terms, list(entry.unread)) == (terms, unread)


def test_a_backward_leaves_out_the_inputs_that_the_wanted_gradients_do_not_read():
    mul = importlib.import_module("opkiln._ops.mul")._OP
    assert [mul.unsaved(needed) for needed in ([1, 0], [0, 1], [1, 1])] == [[0], [1], []]
