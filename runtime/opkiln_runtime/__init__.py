"""What generated packages run on: the tape, array handling, the kernel cache and the launchers.

The names below are for generated code, and stay as they are for as long as the generator's version is served.
Programs should import `opkiln`, or their own generated package.
"""

from math import inf as INF
from math import nan as NAN

from .array_ops.joining import concatenate, stack
from .array_ops.products import matmul
from .autograd.op_launchers import Kernels
from .autograd.tape import GradientTape, forwarding, frozen, record, snapshot, unwrap
from .autograd.traced import any_tensor, wrap
from .backends.cpu import cpu_info, get_num_threads, release_memory, set_num_threads
from .dispatch.anomaly import detect_anomaly
from .dispatch.arrays import like
from .optim import scalars
from .optim.optimizer import Optimizer
from .optim.rule import Rule
from .spec.description import Choices, Entry, Op, Result, limit
from .spec.description import schema_input as Input
from .spec.hints import ArrayT, Axes, DTypeLike, Dynamic, Operand, Operands, Tree, Wanted
from .spec.sources import require_generator
from .tensor.base import TensorBase
from .transforms.custom import custom_gradient
from .transforms.gradients import grad, jacobian, jvp, value_and_grad, vjp
from .transforms.higher import record_backward
from .transforms.recomputation import Recomputation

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
    "jacobian",
    "jvp",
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
    "vjp",
    "wrap",
]
