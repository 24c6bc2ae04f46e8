"""What generated packages run on: the tape, array handling, the kernel cache and the launchers.

The names below are for generated code, and stay as they are for as long as the generator's version is served.
Programs should import `opkiln`, or their own generated package.
"""

from math import inf as INF
from math import nan as NAN

from .array_ops.joining import concatenate, stack
from .array_ops.products import matmul
from .autograd.op_launchers import Launchers
from .autograd.tape import GradientTape, forwarding, frozen, record, snapshot, unwrap
from .autograd.traced import any_tensor, wrap
from .backends.cpu import cpu_info, get_num_threads, release_memory, set_num_threads
from .dispatch.anomaly import detect_anomaly
from .dispatch.arrays import like
from .optim import scalars
from .optim.optimizer import Optimizer
from .optim.rule import Rule
from .spec.description import (
    SAVE,
    SAVED,
    SEED_FOR_ELEMENTS,
    SEED_FOR_ROWS,
    Axis,
    Choices,
    Entry,
    Kind,
    OpSpec,
    Read,
    Write,
    Writes,
    limit,
)
from .spec.hints import ArrayT, Axes, DTypeLike, Dynamic, Operand, Operands, RowAxes, Tree, Wanted
from .spec.kernel import Higher, Kernel
from .spec.parts import COVERS, POSITION, Measures, Parts, Pass, Rows, Size
from .spec.seeds import fresh_seed, manual_seed, seed_operands
from .spec.sources import require_generator
from .tensor.base import TensorBase
from .transforms.custom import custom_gradient
from .transforms.gradients import grad, jacobian, jvp, value_and_grad, vjp
from .transforms.higher import record_backward
from .transforms.recomputation import Recomputation
from .version1 import Result
from .version1 import input_ as Input
from .version1 import kernels as Kernels
from .version1 import op as Op

__all__ = [
    "COVERS",
    "INF",
    "NAN",
    "POSITION",
    "SAVE",
    "SAVED",
    "SEED_FOR_ELEMENTS",
    "SEED_FOR_ROWS",
    "ArrayT",
    "Axes",
    "Axis",
    "Choices",
    "DTypeLike",
    "Dynamic",
    "Entry",
    "GradientTape",
    "Higher",
    "Input",
    "Kernel",
    "Kernels",
    "Kind",
    "Launchers",
    "Measures",
    "Op",
    "OpSpec",
    "Operand",
    "Operands",
    "Optimizer",
    "Parts",
    "Pass",
    "Read",
    "Recomputation",
    "Result",
    "RowAxes",
    "Rows",
    "Rule",
    "Size",
    "TensorBase",
    "Tree",
    "Wanted",
    "Write",
    "Writes",
    "any_tensor",
    "concatenate",
    "cpu_info",
    "custom_gradient",
    "detect_anomaly",
    "forwarding",
    "fresh_seed",
    "frozen",
    "get_num_threads",
    "grad",
    "jacobian",
    "jvp",
    "like",
    "limit",
    "manual_seed",
    "matmul",
    "record",
    "record_backward",
    "release_memory",
    "require_generator",
    "scalars",
    "seed_operands",
    "set_num_threads",
    "snapshot",
    "stack",
    "unwrap",
    "value_and_grad",
    "vjp",
    "wrap",
]
