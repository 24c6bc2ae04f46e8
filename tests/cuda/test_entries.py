"""What the generator tells the planner about a kernel."""

import importlib

import pytest


@pytest.mark.parametrize(
    ("op", "kernel", "terms", "unread"),
    [
        ("relu", "forward", 0, []),
        ("add", "backward", 0, [0, 1]),  # both slopes are 1
        ("sum", "forward", 1, []),
        ("sum", "backward", 0, [0]),
        ("layer_norm", "forward", 2, []),  # the residue and the variance share a pass
        ("layer_norm", "backward_saved", 2, [2]),  # no slope depends on the bias
    ],
)
def test_an_entry_states_its_widest_pass_and_the_operands_that_it_ignores(op, kernel, terms, unread):
    entry = getattr(importlib.import_module(f"opkiln._ops.{op}")._KERNELS.spec, kernel).entry
    assert (entry.terms, list(entry.unread)) == (terms, unread)


def test_a_backward_leaves_out_the_inputs_that_the_wanted_gradients_do_not_read():
    backward = importlib.import_module("opkiln._ops.mul")._KERNELS.spec.backward
    assert [backward.unread(wanted) for wanted in ([1, 0], [0, 1], [1, 1])] == [{0}, {1}, set()]
