"""Calls on tensors run on PyTorch's own threads, so that two pools do not compete for the cores."""

import sys

import pytest
from torch_cases import torch

import scripts


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.backends.openmp.is_available(), reason="it needs OpenMP"
)
def test_pytorchs_threads_do_the_work_and_a_forked_child_does_not_wait_for_them():
    code = """
        import os, signal, torch
        torch.set_num_threads(2)
        x = torch.randn(1 << 20)
        expected = x.relu()
        ok.set_num_threads(1)
        ok.torch.relu(x)  # the first call is planned in Python
        ok.set_num_threads(2)
        before = os.listdir("/proc/self/task")
        assert all(torch.equal(ok.torch.relu(x), expected) for _ in range(5))
        assert set(os.listdir("/proc/self/task")) <= set(before)

        if not (child := os.fork()):
            signal.alarm(60)
            is_right = np.array_equal(ok.torch.relu(x).numpy(), expected.numpy())
            os._exit(not (is_right and len(os.listdir("/proc/self/task")) == 2))
        assert os.waitpid(child, 0)[1] == 0
    """
    scripts.run(code, OPENBLAS_NUM_THREADS=1)
