"""What the rounding of a formula's own steps can do to its results, however good the kernel."""

from collections.abc import Callable, Sequence

import numpy as np

from opkiln_runtime.core.spec.dtypes import DType

from .arithmetic import Arithmetic, Array, Machine, Perturbed


def rounding_changes(
    evaluate: Callable[[Arithmetic], Sequence[Array]], real: DType, trials: int = 24
) -> list[Array]:
    """The most that each array moves when each step is as far off as arithmetic in `real` could leave it.

    A step that overflows is the formula's fault, and counts for nothing.
    """
    exact, m = evaluate(Machine(np.float64)), Perturbed(float(np.finfo(real).eps))
    changes = [np.zeros(values.shape) for values in exact]
    for _ in range(trials):
        for change, values, centre in zip(changes, evaluate(m), exact, strict=True):
            np.fmax(change, np.nan_to_num(abs(values - centre), posinf=0), out=change)
    return changes
