"""Scales gradients by their joint norm, on their own devices."""

import numpy as np

from ..core.dispatch import plumbing
from ..core.dispatch.arrays import device_context, device_of, full, is_array, namespace, to_device
from ..core.spec import dtypes
from ..core.spec.hints import Array
from .options import NORM_EPS
from .slots import Work


def clipping_scales(work: Work, limit: float) -> list[Array]:
    """For each param, the factor that brings the gradients' norm down to `limit`, as an array of rank 0."""
    if not work:
        return []
    keys = [(device_of(param), dtypes.arithmetic(param.dtype)) for _, param, _ in work]
    groups: dict[tuple[int, dtypes.DType], list[Array]] = {}
    for key, (_, param, grad) in zip(keys, work, strict=True):
        groups.setdefault(key, []).append(grad if is_array(grad) else full(param, (), grad, key[1]))
    home = max((grads[0] for grads in groups.values()), key=device_of)  # a GPU, if there is one
    with device_context(home), np.errstate(all="ignore"):
        xp = namespace(home)
        squares = [plumbing.squared_norms(grads, dtype) for (_, dtype), grads in groups.items()]
        norm = xp.sqrt(sum(to_device(part, device_of(home)).sum(dtype=np.float64) for part in squares))
        scale = xp.minimum(limit / (norm + NORM_EPS), 1)
        scales = {(device, dtype): to_device(xp.asarray(scale, dtype), device) for device, dtype in groups}
    return [scales[key] for key in keys]
