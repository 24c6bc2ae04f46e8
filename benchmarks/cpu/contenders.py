"""Each library's fastest way through a case, on its own array type."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import torch
import torch._dynamo
import torch._functorch.config

import opkiln as ok
from cases import Case

Calls = dict[str, Callable[[], Any]]

DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}

torch.set_num_threads(ok.get_num_threads())
torch._functorch.config.donated_buffer = False  # a backward is run again and again


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(2**24 + 2**16, np.float32)


def make_array(letter: str, shape: tuple[int, ...], dtype: str, seed: int) -> np.ndarray:
    if letter == "t":
        return np.random.default_rng(seed).integers(shape[1], size=shape[0])
    shape = shape[1:] if letter == "w" else shape
    return _noise()[seed * 1001 :][: int(np.prod(shape))].reshape(shape).astype(DTYPES[dtype])


def to_torch(array: np.ndarray) -> torch.Tensor:
    """NumPy makes the copy, so that it has huge pages if ours has."""
    if array.dtype == ml_dtypes.bfloat16:
        return _any_rows(torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16))
    return _any_rows(torch.from_numpy(array.copy()))


def _any_rows(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim == 2 or not tensor.is_floating_point():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Specialised on all but the number of rows, so that the larger size finds it in PyTorch's cache."""
    torch.compiler.reset()
    return torch.compile(lambda *arguments: function(*arguments))


def _finished(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """JAX returns before it has computed. Waiting for one result of a call waits for all."""
    if isinstance(function(*arguments), jax.Array):
        return lambda: function(*arguments).block_until_ready()

    def call() -> Any:
        results = function(*arguments)
        results[0].block_until_ready()
        return results

    return call


def forward(case: Case, arrays: Sequence[np.ndarray], with_compile: bool) -> Calls:
    tensors = list(map(to_torch, arrays))
    calls: Calls = {"opkiln": partial(case.ours, *arrays), "eager": partial(case.torch, *tensors)}
    if with_compile:
        calls["compile"] = partial(compiled(case.torch), *tensors)
    calls["jax"] = _finished(jax.jit(case.jax), *map(jnp.array, arrays))
    if arrays[0].dtype == np.float32:
        calls["numpy"] = partial(case.numpy, *arrays)
    return calls


class _Differentiated:
    """A case's arguments and incoming gradient in every library. Of several results, the first is used."""

    def __init__(self, case: Case, arrays: Sequence[np.ndarray], dtype: str) -> None:
        count = len(case.arguments.rstrip("t"))
        self.several = isinstance(result := case.ours(*arrays), tuple)
        self.grad = make_array("x", self.first(result).shape, dtype, seed=9)
        self.sources = [ok.Tensor(array, requires_grad=True) for array in arrays[:count]]
        self.ours = [*self.sources, *arrays[count:]]
        self.torch = [to_torch(array).requires_grad_(place < count) for place, array in enumerate(arrays)]
        self.leaves, self.torch_grad = self.torch[:count], to_torch(self.grad)
        self.jax_grad, self.jax = jnp.array(self.grad), list(map(jnp.array, arrays))

        def vjp(*values: Any) -> Any:
            return jax.vjp(lambda *floats: self.first(case.jax(*floats, *values[count:])), *values[:count])

        self.vjp = vjp

    def first(self, result: Any) -> Any:
        return result[0] if self.several else result


def backward(case: Case, arrays: Sequence[np.ndarray], dtype: str, with_compile: bool) -> Calls:
    """The backward alone, from whatever each library's forward has saved."""
    it = _Differentiated(case, arrays, dtype)
    calls: Calls = {"opkiln": _our_backward(case, it)}
    calls["eager"] = _torch_backward(it.first(case.torch(*it.torch)), it)
    if with_compile:
        calls["compile"] = _torch_backward(compiled(lambda *a: it.first(case.torch(*a)))(*it.torch), it)
    calls["jax"] = _finished(jax.jit(lambda pull, g: pull(g)), jax.jit(it.vjp)(*it.jax)[1], it.jax_grad)
    calls["jax recomputing"] = _finished(jax.jit(lambda g, *a: it.vjp(*a)[1](g)), it.jax_grad, *it.jax)
    return calls


def _our_backward(case: Case, it: _Differentiated) -> Callable[[], Any]:
    """The tape's one record is called directly, as PyTorch's node is. `round_trip` times the engines."""
    with ok.GradientTape() as tape:
        case.ours(*it.ours)
    ((_, inputs, _, backward, saved, *_),) = tape._records
    return partial(backward, (it.grad, None) if it.several else it.grad, (True,) * len(inputs), *saved)


def _torch_backward(result: torch.Tensor, it: _Differentiated) -> Callable[[], Any]:
    """A backward that is one node is called directly, which spares PyTorch its engine's overhead."""
    node: Any = result.grad_fn
    reached = [getattr(parent, "variable", parent) for parent, _ in node.next_functions if parent]
    if list(map(id, reached)) != list(map(id, it.leaves)):
        return partial(torch.autograd.grad, result, it.leaves, it.torch_grad, retain_graph=True)
    return partial(getattr(node, "apply", node), it.torch_grad)


def round_trip(case: Case, arrays: Sequence[np.ndarray], dtype: str, with_compile: bool) -> Calls:
    """Forward and backward, through each library's own autodiff."""
    it = _Differentiated(case, arrays, dtype)
    op, arguments, grad, several = case.ours, it.ours, it.grad, it.several
    sources = it.sources if len(it.sources) > 1 else it.sources[0]

    def ours() -> Any:
        with ok.GradientTape() as tape:
            result = op(*arguments)
        return tape.gradient(result[0] if several else result, sources, grad)

    def through_autograd(function: Callable[..., Any]) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(it.first(function(*it.torch)), it.leaves, it.torch_grad)

    def in_jax(g: Any, *values: Any) -> Any:
        result, pull = it.vjp(*values)
        return *pull(g), result

    calls: Calls = {"opkiln": ours, "eager": through_autograd(case.torch)}
    if with_compile:
        calls["compile"] = through_autograd(compiled(case.torch))
    calls["jax"] = _finished(jax.jit(in_jax), it.jax_grad, *it.jax)
    return calls


def adamw(param: np.ndarray, grad: np.ndarray, with_compile: bool) -> Calls:
    """One step, large enough to show in bfloat16. Each call gives the param."""
    ours = param.copy()
    optimizer = ok.optim.AdamW([ours], lr=0.125)
    calls: Calls = {"opkiln": lambda: optimizer.step([grad]) or ours}

    theirs = to_torch(param)
    theirs.grad = to_torch(grad)
    fused = torch.optim.AdamW([theirs], lr=0.125, fused=True)
    calls["eager"] = lambda: fused.step() or theirs

    def update(xp: Any, p: Any, m: Any, v: Any, step: Any, g: Any) -> Any:
        m, v, step = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g, step + 1
        change = 0.125 / (1 - 0.9**step) * m / (xp.sqrt(v / (1 - 0.999**step)) + 1e-8)
        return p * (1 - 0.125 * 0.01) - change, m, v, step

    if with_compile:
        own = [*map(to_torch, [param, *np.zeros((2, *param.shape), np.float32)]), torch.tensor(0.0)]

        def in_place(*tensors: Any) -> Any:
            for tensor, value in zip(tensors, update(torch, *tensors), strict=False):
                tensor.copy_(value)
            return tensors[0]

        calls["compile"] = partial(compiled(in_place), *own, theirs.grad)

    def in_jax(p: Any, *rest: Any) -> Any:
        new, *state = update(jnp, p, *rest)
        return new.astype(p.dtype), *state

    jitted, jax_grad = jax.jit(in_jax, donate_argnums=(0, 1, 2, 3)), jnp.array(grad)
    state = [jnp.array(param), jnp.zeros(param.shape), jnp.zeros(param.shape), jnp.float32(0)]

    def donated() -> Any:
        state[:] = jitted(*state, jax_grad)
        return state[0].block_until_ready()

    return calls | {"jax": donated}


def check_agreement(calls: Calls, dtype: str) -> None:
    """Makes each call once, and compares a sample of each of its results with ours."""
    results = {name: _samples(call()) for name, call in calls.items()}
    # In bfloat16 the peers also sum a weight's gradient in bfloat16, which can leave no digit of it.
    expected = results.pop("opkiln")[: 1 if dtype == "bfloat16" else None]
    for name, samples in results.items():
        for ours, theirs in zip(expected, samples[: len(expected)], strict=True):
            # Without the worst hundredth: inputs may fall on a kink, where the libraries' slopes differ.
            differences = np.sort(np.abs(theirs - ours))[: len(ours) - len(ours) // 100]
            error = np.linalg.norm(differences) / np.linalg.norm(ours)
            if not error <= {"float32": 1e-4, "bfloat16": 5e-2}[dtype]:
                raise AssertionError(f"{name} differs from opkiln by {error:.1e}")


def _samples(result: Any) -> list[np.ndarray]:
    samples = []
    for part in result if isinstance(result, tuple | list) else [result]:
        if part is not None:
            flat = part.detach().flatten() if isinstance(part, torch.Tensor) else np.asarray(part).ravel()
            some = flat[:: len(flat) // 4096 | 1]
            samples.append(some.double().numpy() if isinstance(some, torch.Tensor) else some.astype(float))
    return samples
