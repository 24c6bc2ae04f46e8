"""Calls on tensors run on PyTorch's own threads, so that two pools do not compete for the cores."""

import sys

import pytest
from torch_cases import torch

import scripts


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.backends.openmp.is_available(), reason="it needs OpenMP"
)
def test_calls_follow_pytorchs_setting_on_its_threads_and_a_forked_child_does_not_wait_for_them():
    code = """
        import os, signal, torch
        from concurrent.futures import ThreadPoolExecutor

        def threads_started(x):
            before = set(os.listdir("/proc/self/task"))
            assert np.array_equal(ok.torch.relu(x).numpy(), x.numpy().clip(0))
            return len(set(os.listdir("/proc/self/task")) - before)

        x = torch.from_numpy(np.linspace(-1, 1, 1 << 21, dtype=np.float32))
        ok.set_num_threads(4)
        torch.set_num_threads(1)
        threads_started(x[:64])  # compiles
        assert [threads_started(x), threads_started(x)] == [0, 0]  # a first call is planned in Python
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(threads_started, x).result() == 0

        ok.set_num_threads(1)
        torch.set_num_threads(3)
        assert [threads_started(x[64:]), threads_started(x)] == [2, 0]
        before = os.listdir("/proc/self/task")
        x.relu()
        assert set(os.listdir("/proc/self/task")) <= set(before)  # so those two were PyTorch's

        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(threads_started(x) != 2)
        assert os.waitpid(child, 0)[1] == 0
    """
    scripts.run(code, OPENBLAS_NUM_THREADS=1, MKL_DYNAMIC="false")
