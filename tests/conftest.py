"""Every test that takes `device` runs on the CPU and on CUDA: a real GPU, or else the stand-in."""

import os
from pathlib import Path

import pytest

import cuda_on_host
from devices import Device

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    # Kernels are kept from run to run, but apart from the user's own.
    os.environ.setdefault("OPKILN_CACHE_DIR", str(config.cache.mkdir("kernels")))
    # Tests that start a Python of their own find the checkout's packages, installed or not.
    folders = [str(ROOT / name) for name in ("generated", "runtime", "tool")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))


def pytest_report_header():
    import opkiln as ok

    gpu = "a real GPU" if cuda_on_host.has_real_gpu() else "the stand-in (no GPU here)"
    return [f"kernels: {ok.cpu_info()}", f"cuda: {gpu}"]


@pytest.fixture(scope="session")
def stand_in(request):
    if cuda_on_host.has_real_gpu():
        pytest.skip("there is a real GPU")
    pytest.importorskip("cuda.bindings", reason="CUDA's wheels are not installed")
    return cuda_on_host.install(request.config.cache.mkdir("cuda_on_host"))


@pytest.fixture(scope="session")
def cuda(request):
    if not cuda_on_host.has_real_gpu():
        request.getfixturevalue("stand_in")
    import cupy

    return Device("cuda", cupy)


@pytest.fixture(scope="session")
def cpu():
    import numpy

    return Device("cpu", numpy)


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue(request.param)
