"""A stored pickle of what `opkiln_tool.op` and `opkiln_tool.load` return."""

import pickle
from pathlib import Path

import pytest


@pytest.mark.parametrize("file", ["notebook_v1.pickle", "release_0_3/notebook.pickle"])
def test_the_stored_pickle_opens_and_runs(file):
    product, package, cube = pickle.loads((Path(__file__).parent / file).read_bytes())
    assert product(2.0, 3.0) == 6 and cube(2.0) == 8 and package.cube is cube
