"""PyTorch's private names are in one file of each package, and one that only saves time may be missing."""

import importlib.util
import re
from pathlib import Path

import pytest
from torch_cases import torch

import scripts
from opkiln_runtime.torch import private


@pytest.mark.parametrize("package", ["opkiln_runtime.torch", "opkiln_tool.fuse"])
def test_no_other_file_has_a_private_name(package):
    pattern = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[A-Za-z]|\._is_zerotensor")
    folder = Path(importlib.util.find_spec(package).origin).parent
    files = [path for path in folder.rglob("*.py") if pattern.search(path.read_text())]
    assert {path.name for path in files} - {"private_guards.py"} == {"private.py"}


def test_the_bridge_works_without_the_names_that_only_save_time():
    assert private.dlpack_exchange_api and torch._C._dynamo.guards._empty_strided_cpu
    scripts.run("""
        import torch
        del torch.Tensor.__dlpack_c_exchange_api__, torch._C._dynamo.guards._empty_strided_cpu
        del torch._C._is_any_autocast_enabled
        x = torch.randn(3, 5, requires_grad=True)
        for _ in range(2):
            ours, theirs = ok.torch.softmax(x), x.softmax(1)
            torch.testing.assert_close(ours, theirs)
            torch.testing.assert_close(*(torch.autograd.grad(y[0, 0], x) for y in (ours, theirs)))
    """)
