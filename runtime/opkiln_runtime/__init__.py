"""What generated packages run on: the tape, array handling, the kernel cache and the launchers.

The names below are for generated code, and stay as they are for as long as the generator's version is served.
Programs should import `opkiln`, or their own generated package.
"""

from math import inf as INF
from math import nan as NAN

from . import scalars
from .anomaly import detect_anomaly
from .arrays import like
from .cpu import cpu_info, get_num_threads, release_memory, set_num_threads
from .custom import custom_gradient
from .description import Choices, Entry, Op, Result, limit
from .description import schema_input as Input
from .higher import record_backward
from .hints import ArrayT, Axes, DTypeLike, Dynamic, Operand, Operands, Tree, Wanted
from .joining import concatenate, stack
from .op_launchers import Kernels
from .optimizer import Optimizer
from .products import matmul
from .recomputation import Recomputation
from .sources import require_generator
from .tape import GradientTape, forwarding, frozen, record, snapshot, unwrap
from .tensor import TensorBase
from .traced import any_tensor, wrap
from .transforms import grad, value_and_grad
from .update_rule import Rule

__all__ = [
    "INF",
    "NAN",
    "ArrayT",
    "Axes",
    "Choices",
    "DTypeLike",
    "Dynamic",
    "Entry",
    "GradientTape",
    "Input",
    "Kernels",
    "Op",
    "Operand",
    "Operands",
    "Optimizer",
    "Recomputation",
    "Result",
    "Rule",
    "TensorBase",
    "Tree",
    "Wanted",
    "any_tensor",
    "concatenate",
    "cpu_info",
    "custom_gradient",
    "detect_anomaly",
    "forwarding",
    "frozen",
    "get_num_threads",
    "grad",
    "like",
    "limit",
    "matmul",
    "record",
    "record_backward",
    "release_memory",
    "require_generator",
    "scalars",
    "set_num_threads",
    "snapshot",
    "stack",
    "unwrap",
    "value_and_grad",
    "wrap",
]
