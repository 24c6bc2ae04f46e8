"""Follows `np.matrix` through a function that `grad` runs, and refuses a step that would mean something else.

NumPy's results of a matrix are matrices too: `*` and `**` are matrix products, and the rank stays 2.
"""

from ...core.spec.hints import Array
from .backprop import Record

OPERAND = object()  # in a tape's `_matrices`, it marks that the next recorded call has an np.matrix operand


def follow(matrices: set[object], call: Record, result: Array) -> None:
    """Adds a recorded call's outputs to `matrices`, the keys of the values that would be matrices."""
    if OPERAND not in matrices and matrices.isdisjoint(call.inputs):
        return
    matrices.discard(OPERAND)
    has_axes = [bool(getattr(value, "shape", ())) for value in call.saved[: len(call.inputs)]]
    is_product = (call.name == "mul" and all(has_axes)) or (call.name == "pow" and has_axes[0])
    if is_product or result.ndim not in (0, 2):
        raise TypeError(
            f"grad: {call.name} means something else for an np.matrix, and for what is computed from one, "
            "than for a Tensor; convert the matrix with np.asarray, and write @ for a matrix product"
        )
    if result.ndim:
        matrices.update(call.outputs)
