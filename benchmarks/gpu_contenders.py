"""The work that gpu.py times: each op's forward and backward, or AdamW's step, in each library."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import cupy as cp
import numpy as np
from gpu_cases import CASES, STEPS, unit
from gpu_tasks import Task

import opkiln as ok

Array = Any  # CuPy has no types
Work = Callable[[], Sequence[Array]]
OURS = ("opkiln", "opkiln.torch")
PEERS = ("PyTorch", "torch.compile", "CuPy")
LEARNING_RATE = 0.25  # large, so that a step shows in bfloat16
_PERIOD = 1_000_003  # a prime, so that no two rows of a tiled array are alike


class Problem(NamedTuple):
    task: Task
    inputs: list[Array]
    grads: list[Array]  # of the first result, or of each param
    moves: dict[str, int]  # the bytes that each timed phase must read and write


def listed(result: Any) -> list[Array]:
    return list(result) if isinstance(result, tuple) else [result]


@cache
def _normal_values(seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal(_PERIOD, np.float32)


def normal(
    shape: Sequence[int], dtype: str, seed: int, values: Callable[[Array], Array] = np.positive
) -> Array:
    """Random values that repeat, since the host would take seconds to draw a full array."""
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401, which gives NumPy the name
    result = cp.empty(tuple(shape), dtype)
    flat, filled = result.reshape(-1), min(result.size, _PERIOD)
    flat[:filled].set(values(_normal_values(seed)[:filled]).astype(dtype))
    while count := min(filled, flat.size - filled):
        flat[filled:].data.copy_from_device_async(flat.data, count * flat.itemsize)
        filled += count
    return result


def _inputs(task: Task) -> list[Array]:
    case, length = CASES[task.op], unit(task.width)
    if case.sequences:
        steps = min(task.rows, STEPS)
        drawn = case.sequences((task.rows // steps, steps), task.width)
        return [normal(shape, task.dtype, seed, values) for seed, (shape, values) in enumerate(drawn)]
    shapes = {
        "x": (task.rows, task.width),
        "w": (task.width,),
        "c": (length,),
        "a": (task.rows, 1, length // 2),
    }
    return [
        cp.asarray(np.random.default_rng(seed).integers(task.width, size=task.rows))
        if letter == "t"
        else normal(shapes[letter], task.dtype, seed)
        for seed, letter in enumerate(case.inputs)
    ]


def pose(task: Task) -> Problem:
    shape = (task.rows, task.width)
    if task.op == "AdamW":
        params, grads = (cp.array_split(normal(shape, task.dtype, seed), task.tensors) for seed in (0, 1))
        moved = sum(3 * param.nbytes + 4 * 4 * param.size for param in params)  # the state is float32
        return Problem(task, params, grads, {"step": moved})
    case, inputs = CASES[task.op], _inputs(task)
    results = listed(_our_op(ok, task.op)(*inputs))
    grad = normal(results[0].shape, results[0].dtype.name, len(inputs))
    read = sum(array.nbytes for array in inputs)
    forward = read + sum(array.nbytes for array in results)
    backward = case.backward_moves * inputs[0].nbytes if case.backward_moves else 2 * read + grad.nbytes
    return Problem(task, inputs, [grad], {"forward": forward, "backward": backward})


def can_run(who: str, op: str) -> bool:
    if op in CASES and CASES[op].sequences:  # a compiler would unroll a peer's loop, for many minutes
        return who != "CuPy" and (who != "torch.compile" or op == "causal_conv")
    # Random numbers from CuPy need cuRAND, which opkiln's extras do not install.
    return not (who == "CuPy" and op in CASES and CASES[op].drops)


def prepare(who: str, problem: Problem, torch_device: str = "cuda") -> list[Work]:
    """A contender's work for each phase. A forward saves what its backward needs, as in training."""
    op, inputs, grads = problem.task.op, problem.inputs, problem.grads
    if who == "opkiln":
        return _adamw_with_opkiln(inputs, grads) if op == "AdamW" else _with_opkiln(op, inputs, *grads)
    if who == "CuPy":
        return _adamw_with_cupy(inputs, grads) if op == "AdamW" else _with_cupy(op, inputs, *grads)
    inputs, grads = ([_to_torch(array, torch_device) for array in arrays] for arrays in (inputs, grads))
    return _adamw_with_torch(who, inputs, grads) if op == "AdamW" else _with_torch(who, op, inputs, *grads)


def _our_op(library: Any, name: str) -> Callable[..., Any]:
    ours = CASES[name].ours
    return partial(ours, library) if ours else getattr(library, name)


def _with_opkiln(name: str, inputs: Sequence[Array], grad: Array) -> list[Work]:
    op = _our_op(ok, name)
    tensors = [
        ok.Tensor(array, requires_grad=of not in "ta")
        for of, array in zip(CASES[name].inputs, inputs, strict=True)
    ]
    sources = [tensor for tensor in tensors if tensor.requires_grad]

    def forward() -> list[Array]:
        with ok.GradientTape():
            return listed(op(*tensors))

    with ok.GradientTape(persistent=True) as tape:
        result = listed(op(*tensors))[0]
    return [forward, lambda: tape.gradient(result, sources, grad=grad)]


def _with_cupy(name: str, inputs: Sequence[Array], grad: Array) -> list[Work]:
    return [lambda: listed(CASES[name].value(*inputs)), lambda: CASES[name].gradients(*inputs, grad)]


def _to_torch(array: Array, device: str) -> Any:
    import torch

    bits = array.view(np.int16) if array.dtype.name == "bfloat16" else array
    tensor = torch.from_dlpack(bits) if device == "cuda" else torch.from_numpy(bits.get())
    return tensor.view(getattr(torch, array.dtype.name))


def _with_torch(who: str, name: str, inputs: Sequence[Any], grad: Any) -> list[Work]:
    import torch

    op = _our_op(ok.torch, name) if who in OURS else partial(CASES[name].torch, torch.nn.functional)
    if who == "torch.compile":
        from torch._functorch import config

        config.donated_buffer = False  # or a backward could run only once
        torch.compiler.reset()
        op = torch.compile(op, dynamic=False)
    sources = [
        tensor.requires_grad_()
        for of, tensor in zip(CASES[name].inputs, inputs, strict=True)
        if of not in "ta"
    ]
    result = listed(op(*inputs))[0]
    return [
        lambda: listed(op(*inputs)),
        lambda: torch.autograd.grad(result, sources, grad, retain_graph=True),
    ]


def _stepping(step: Callable[[], object], params: Sequence[Array]) -> list[Work]:
    def work() -> Sequence[Array]:
        step()
        return params

    return [work]


def _adamw_with_opkiln(params: Sequence[Array], grads: Sequence[Array]) -> list[Work]:
    params = [param.copy() for param in params]
    return _stepping(partial(ok.optim.AdamW(params, lr=LEARNING_RATE).step, grads), params)


def _adamw_with_torch(who: str, params: Sequence[Any], grads: Sequence[Any]) -> list[Work]:
    import torch

    params = [param.clone().requires_grad_() for param in params]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    if who in OURS:
        return _stepping(ok.torch.optim.AdamW(params, LEARNING_RATE).step, params)
    step = torch.optim.AdamW(params, LEARNING_RATE, fused=True if who == "PyTorch" else None).step
    return _stepping(step if who == "PyTorch" else torch.compile(step), params)


def _adamw_with_cupy(params: Sequence[Array], grads: Sequence[Array]) -> list[Work]:
    states = [(p.copy(), cp.zeros(p.shape, np.float32), cp.zeros(p.shape, np.float32)) for p in params]

    def step() -> None:  # late in a run, when the corrections have become 1
        for (p, m, v), grad in zip(states, grads, strict=True):
            m[...] = 0.9 * m + 0.1 * grad
            v[...] = 0.999 * v + 0.001 * grad * grad
            p[...] = p * (1 - 0.01 * LEARNING_RATE) - LEARNING_RATE * m / (cp.sqrt(v) + 1e-8)

    return _stepping(step, [p for p, _, _ in states])
