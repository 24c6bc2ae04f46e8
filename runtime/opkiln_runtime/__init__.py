"""What generated packages run on: the tape, array handling, the kernel cache and the launchers.

The names below are for generated code, and stay as they are for as long as the generator's version is served.
Programs should import `opkiln`, or their own generated package.
"""

from math import inf as INF
from math import nan as NAN

from .core.backends.cpu import cpu_info, get_num_threads, release_memory, set_num_threads
from .core.dispatch.anomaly import detect_anomaly
from .core.dispatch.arrays import like
from .core.spec.description import (
    SAVE,
    SAVED,
    SEED_FOR_ELEMENTS,
    SEED_FOR_ROWS,
    Axis,
    Choices,
    Entry,
    InputKind,
    InputSpec,
    OpSpec,
    OutputKind,
    OutputSpec,
    limit,
)
from .core.spec.hints import ArrayT, Axes, DTypeLike, Dynamic, Operand, Operands, RowAxes, Tree, Wanted
from .core.spec.kernel import Higher, Kernel
from .core.spec.parts import COVERS, POSITION, Measures, Parts, Pass, Rows, Size
from .core.spec.seeds import fresh_seed, manual_seed, seed_operands
from .core.spec.sources import require_generator
from .optim import scalars
from .optim.optimizer import Optimizer
from .optim.rule import Rule
from .tape.array_ops.joining import concatenate, stack
from .tape.array_ops.products import matmul
from .tape.autograd.op_launchers import Launchers
from .tape.autograd.tape import GradientTape, forwarding, frozen, record, snapshot, unwrap
from .tape.autograd.traced import any_tensor, wrap
from .tape.tensor.base import TensorBase
from .tape.transforms.custom import custom_gradient
from .tape.transforms.gradients import grad, jacobian, jvp, value_and_grad, vjp
from .tape.transforms.higher import record_backward
from .tape.transforms.recomputation import Recomputation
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
    "InputKind",
    "InputSpec",
    "Kernel",
    "Kernels",
    "Launchers",
    "Measures",
    "Op",
    "OpSpec",
    "Operand",
    "Operands",
    "Optimizer",
    "OutputKind",
    "OutputSpec",
    "Parts",
    "Pass",
    "Recomputation",
    "Result",
    "RowAxes",
    "Rows",
    "Rule",
    "Size",
    "TensorBase",
    "Tree",
    "Wanted",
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

Read, Write, Writes, Kind = InputSpec, OutputSpec, OutputKind, InputKind
