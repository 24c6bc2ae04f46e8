"""Every test that takes `device` runs on the CPU and on CUDA: a real GPU, or else the stand-in."""

import os
from pathlib import Path

import pytest

import cuda_on_host
from cuda_on_host.models import MODEL
from devices import Device

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: run by tool/check_gpu; implied by the CUDA fixtures")
    config.addinivalue_line("markers", "launch_strategy: run by tool/check_gpu under compute-sanitizer")
    # Kernels are kept from run to run, but apart from the user's own.
    os.environ.setdefault("OPKILN_CACHE_DIR", str(config.cache.mkdir("kernels")))
    # Tests that start a Python of their own find the checkout's packages, installed or not.
    folders = [str(ROOT / name) for name in ("generated", "runtime", "tool")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if params.get("device") == "cuda" or {"cuda", "stand_in"} & set(item.fixturenames):
            item.add_marker("cuda")


def pytest_report_header():
    import opkiln as ok

    gpu = "a real GPU" if cuda_on_host.has_real_gpu() else f"the stand-in, as sm_{MODEL.arch}"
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
