"""What generated packages run on: the tape, array handling, the kernel cache and the launchers.

The names below are for generated code, and change with the generator. Programs should import `opkiln`, or
their own generated package.
"""

from math import inf as INF
from math import nan as NAN

from .core.backends.cpu import cpu_info, get_num_threads, release_memory, set_num_threads
from .core.dispatch.anomaly import detect_anomaly
from .core.jobs.axes import NamedSpace
from .core.ops.op import Op
from .core.ops.packages import derivatives, publish, require_generator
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
from .core.spec.hints import Axes, DTypeLike, Dynamic, Operand, Operands, RowAxes, Tree, Wanted
from .core.spec.kernel import Kernel
from .core.spec.parts import COVERS, POSITION, Measures, Parts, Pass, Rows, Size
from .core.spec.recurrence import RecurrenceSpec, Stage, Stages
from .core.spec.seeds import fresh_seed, manual_seed, seed_operands
from .migrations import modules as _modules
from .optim import scalars
from .optim.optimizer import Optimizer
from .optim.rule import Rule
from .tape.array_ops.joining import concatenate, stack
from .tape.array_ops.products import matmul
from .tape.autograd.tape import GradientTape
from .tape.autograd.traced import any_tensor
from .tape.ops import on_tape
from .tape.tensor.base import TensorBase
from .tape.transforms.custom import custom_gradient
from .tape.transforms.gradients import grad, jacobian, jvp, value_and_grad, vjp

__all__ = [
    "COVERS",
    "INF",
    "NAN",
    "POSITION",
    "SAVE",
    "SAVED",
    "SEED_FOR_ELEMENTS",
    "SEED_FOR_ROWS",
    "Axes",
    "Axis",
    "Choices",
    "DTypeLike",
    "Dynamic",
    "Entry",
    "GradientTape",
    "InputKind",
    "InputSpec",
    "Kernel",
    "Measures",
    "NamedSpace",
    "Op",
    "OpSpec",
    "Operand",
    "Operands",
    "Optimizer",
    "OutputKind",
    "OutputSpec",
    "Parts",
    "Pass",
    "RecurrenceSpec",
    "RowAxes",
    "Rows",
    "Rule",
    "Size",
    "Stage",
    "Stages",
    "TensorBase",
    "Tree",
    "Wanted",
    "any_tensor",
    "concatenate",
    "cpu_info",
    "custom_gradient",
    "derivatives",
    "detect_anomaly",
    "fresh_seed",
    "get_num_threads",
    "grad",
    "jacobian",
    "jvp",
    "limit",
    "manual_seed",
    "matmul",
    "on_tape",
    "publish",
    "release_memory",
    "require_generator",
    "scalars",
    "seed_operands",
    "set_num_threads",
    "stack",
    "value_and_grad",
    "vjp",
]

_modules.install()
