"""examples/paper_ops, used as its README says."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import opkiln_tool
from opkiln_tool.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "paper_ops"


def test_the_ops_are_those_of_the_papers():
    ops, x = opkiln_tool.load(EXAMPLE / "ops.yaml"), np.linspace(-2, 2, 8, dtype=np.float32)
    assert_allclose(ops.dyt(x, 0.5, 2, 1), 2 * np.tanh(0.5 * x) + 1, atol=1e-6)
    assert_allclose(
        ops.xielu(x, 2, 3), np.where(x > 0, 2 * x * x, 3 * (np.exp(x) - 1 - x)) + x / 2, atol=1e-6
    )
    assert_allclose(ops.ssmax(x, 0.4), 8 ** (0.4 * x) / np.sum(8 ** (0.4 * x)), atol=1e-6)


def test_the_model_learns(tmp_path):
    assert main(["generate", str(EXAMPLE / "ops.yaml"), "--out", str(tmp_path)]) == 0
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])}
    done = subprocess.run(
        [sys.executable, EXAMPLE / "train.py"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"sets of 16: (.*)", done.stdout)[1]) > 0.9  # chance is 1 in 8
