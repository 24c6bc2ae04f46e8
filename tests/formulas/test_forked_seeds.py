"""Forked workers draw their own masks, and a seeded run repeats."""

import os

import numpy as np
import pytest

import opkiln as ok


def mask():
    return ok.dropout(np.ones((3, 50), np.float32)).tobytes()


def in_a_child(work):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writer, work())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with os.fdopen(reader, "rb") as pipe:
        return pipe.read()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_each_child_has_a_stream_that_the_seed_decides():
    def run(seed):
        ok.manual_seed(seed)
        return [mask(), in_a_child(mask), in_a_child(mask), in_a_child(lambda: in_a_child(mask)), mask()]

    masks = run(0)
    assert all(masks) and run(0) == masks
    assert len({*masks, *run(1)}) == 10
    ok.manual_seed(0)
    assert [mask(), mask()] == [masks[0], masks[-1]]  # forking takes nothing from the parent's stream
