"""`opkiln.torch.fuse`: a PyTorch function becomes a schema entry, and from there an ordinary op.

| step | in |
|---|---|
| Dynamo traces the Python, and guards what it read | captures.py |
| its graph runs on fake tensors, and each ATen call becomes a node | tracing.py, with the rules of rules/ |
| the nodes are cut into ops, each with at most one row | stages.py, layout.py |
| each op is written as a schema entry | entry.py |
| a Python function lines the operands up and calls the ops | program.py |
"""

from .callables import fuse

__all__ = ["fuse"]
