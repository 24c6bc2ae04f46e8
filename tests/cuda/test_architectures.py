"""The stand-in runs the PTX of the oldest and the newest architecture, in a process for each."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
@pytest.mark.parametrize(
    "selection",
    [
        "other_widths_of_pack and float16",
        pytest.param(
            "launch_strategy or test_stand_in_instructions or within_the_limits", marks=pytest.mark.slow
        ),
    ],
    ids=["a norm", "strategies and precision"],
)
def test_kernels_for_another_architecture_give_the_right_values(stand_in, arch, selection):
    files = ["tests/cuda/test_strategies.py"] if "pack" in selection else []
    command = [sys.executable, "-m", "pytest", "-m", "cuda and not slow", "-k", selection, *files]
    environment = os.environ | {"CUDA_ON_HOST_ARCH": arch}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"the stand-in, as {arch}" in done.stdout and " passed" in done.stdout
