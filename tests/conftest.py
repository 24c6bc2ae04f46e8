"""Every test that takes `device` runs on the CPU and on CUDA: a real GPU, or else the stand-in."""

import os
from pathlib import Path

import pytest

import cuda_on_host
from cuda_on_host.models import MODEL
from devices import Device

ROOT = Path(__file__).parent.parent
# What a real GPU can show and the stand-in cannot: machine code, the driver, cuBLAS and PyTorch on CUDA.
# The other CUDA tests are mostly of the host's logic, which is the same on both.
GPU_VERDICT = ("tests/cuda/", "tests/linear/", "tests/optim/", "tests/pytorch/")
GPU_VERDICT += ("tests/ops/test_schema_precision.py",)


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: run by tool/check_gpu; implied by the CUDA fixtures")
    config.addinivalue_line("markers", "slow_on_cuda: only the CPU's case of `device` is in the default run")
    config.addinivalue_line("markers", "gpu_verdict: the CUDA tests that tool/check_gpu runs by default")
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
        if params.get("device") == "cuda" and item.get_closest_marker("slow_on_cuda"):
            item.add_marker("slow")
        marks = {mark.name for mark in item.iter_markers()}
        is_chosen = "launch_strategy" in marks or item.nodeid.startswith(GPU_VERDICT)
        if is_chosen and "cuda" in marks and "slow" not in marks:
            item.add_marker("gpu_verdict")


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
