"""A stored pickle of what `opkiln_tool.op` and `opkiln_tool.load` return."""

import pickle
from pathlib import Path


def test_the_stored_pickle_opens_and_runs():
    product, package, cube = pickle.loads(Path(__file__).with_name("notebook_v1.pickle").read_bytes())
    assert product(2.0, 3.0) == 6 and cube(2.0) == 8 and package.cube is cube
