"""Each library's fastest way through a case, on its own array type."""

import math
import types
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
from cases import Case, Function
from opkiln_runtime.tape.autograd.backprop import Record

Calls = dict[str, Callable[[], Any]]

DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)

torch.set_num_threads(ok.get_num_threads())
torch._functorch.config.donated_buffer = False  # a backward is run again and again
_compiled: dict[str, Function] = {}


@cache
def _noise(dtype: str) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(2**24 + 2**16, np.float32).astype(DTYPES[dtype])


def noise(shape: Sequence[int], dtype: str, seed: int) -> np.ndarray:
    return _noise(dtype)[seed * 1001 :][: math.prod(shape)].reshape(shape).copy()


def to_torch(array: np.ndarray, has_rows: bool = True) -> torch.Tensor:
    """NumPy makes the copy, so that it has huge pages if ours has."""
    if array.dtype == ml_dtypes.bfloat16:
        tensor = torch.from_numpy(array.view(np.int16).copy("K")).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array.copy("K"))
    if has_rows and tensor.ndim:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def compiled(name: str, function: Function) -> Function:
    """Specialised on all but the number of rows, so that one compilation serves each size."""
    if name not in _compiled:

        def call(*arguments: Any) -> Any:
            return function(*arguments)

        # Dynamo goes by the code object and its name, and would take each case for a change in the last.
        code = call.__code__.replace(co_name=f"case{len(_compiled)}")
        _compiled[name] = torch.compile(types.FunctionType(code, globals(), closure=call.__closure__))
    return _compiled[name]


def _finished(results: Any) -> Any:
    """JAX returns before it has computed. Waiting for one result of a call waits for all."""
    (results[0] if type(results) is tuple else results).block_until_ready()
    return results


class Contest:
    """A case on one shape and dtype. Of several results, only the first has a gradient."""

    def __init__(self, name: str, case: Case, shape: tuple[int, ...], dtype: str, with_compile: bool) -> None:
        self.case, self.shape, self.dtype = case, shape, dtype
        self.is_large = math.prod(shape) > 1024
        self.arrays = [self._array(letter, shape, seed) for seed, letter in enumerate(case.arguments)]
        self.count = len(case.arguments.rstrip("thq"))  # of the arguments that have a gradient
        pairs = zip(self.arrays, case.arguments, strict=True)
        self.tensors = [to_torch(array, letter in "xt") for array, letter in pairs]
        self.in_jax = [*map(self._to_jax, self.arrays), *[jax.random.key(0)] * case.is_random]

        result = case.ours()(*self.arrays)
        self.several = isinstance(result, tuple)
        self.grad = self._array("x", self._first(result).shape, seed=9)
        self.torch_grad, self.jax_grad = to_torch(self.grad), self._to_jax(self.grad)

        # At 1K the bridge has a table of its own, and torch.compile's guards alone would lose.
        self.on_tensors = {"bridge": case.ours(on_tensors=True)} if self.is_large else {}
        self.on_tensors["eager"] = case.torch
        if with_compile and self.is_large:
            function = _first_with_gradient(case.torch) if self.several else case.torch
            self.on_tensors["compile"] = compiled(f"{name} {dtype} {shape[1:]}", function)

        self.jax_forward = jax.jit(case.jax)
        self.jax_saving = jax.jit(self._vjp)
        self.jax_pulling = jax.jit(lambda pull, grad: pull(grad))
        self.jax_recomputing = jax.jit(lambda grad, *values: self._vjp(*values)[1](grad))

    def forward(self) -> Calls:
        calls: Calls = {"opkiln": partial(self.case.ours(), *self.arrays)}
        calls |= {name: partial(function, *self.tensors) for name, function in self.on_tensors.items()}
        forward, values = self.jax_forward, self.in_jax
        calls["jax"] = lambda: _finished(forward(*values))
        if self.case.numpy and self.dtype == "float32" and math.prod(self.shape) <= 2**18:
            calls["numpy"] = partial(self.case.numpy, *self.arrays)
        return calls

    def backward(self) -> Calls:
        """The backward alone, from whatever each library's forward has saved."""
        with ok.GradientTape() as tape:
            self.case.ours()(*self._sources(), *self.arrays[self.count :])
        entry = Record(*tape._records[0])  # it is called directly, as PyTorch's node is
        grad, wanted = (self.grad, None) if self.several else self.grad, tuple(map(bool, entry.inputs))
        calls: Calls = {"opkiln": partial(entry.backward, grad, wanted, *entry.saved)}
        for name in [name for name in self.on_tensors if name != "bridge"]:
            calls[name] = self._torch_backward(self.on_tensors[name])
        pull = self.jax_saving(*self.in_jax)[1]
        calls["jax"] = lambda: _finished(self.jax_pulling(pull, self.jax_grad))
        calls["jax recomputing"] = lambda: _finished(self.jax_recomputing(self.jax_grad, *self.in_jax))
        return calls

    def both(self) -> Calls:
        """Forward and backward, through each library's own autodiff."""
        op, grad, several, sources = self.case.ours(), self.grad, self.several, self._sources()
        arguments, wanted = [*sources, *self.arrays[self.count :]], sources if self.count > 1 else sources[0]

        def ours() -> Any:
            with ok.GradientTape() as tape:
                result = op(*arguments)
            return tape.gradient(result[0] if several else result, wanted, grad)

        leaves = self._leaves()
        tensors = [*leaves, *self.tensors[self.count :]]

        def through_autograd(function: Function) -> Callable[[], Any]:
            return lambda: torch.autograd.grad(self._first(function(*tensors)), leaves, self.torch_grad)

        calls: Calls = {name: through_autograd(function) for name, function in self.on_tensors.items()}
        return {"opkiln": ours} | calls | self._both_in_jax()

    def _both_in_jax(self) -> Calls:
        """Two calls, since in a model other layers come between them. At 1K it is spared one's overhead."""
        grad, values = self.jax_grad, self.in_jax

        def at_once(grad: Any, *values: Any) -> Any:
            result, pull, others = self._vjp(*values)
            return *pull(grad), result, *others

        if not self.is_large:
            jitted = jax.jit(at_once)
            return {"jax": lambda: _finished(jitted(grad, *values))}

        def recomputing() -> Any:
            _finished(self.jax_forward(*values))
            return _finished(self.jax_recomputing(grad, *values))

        return {
            "jax": lambda: _finished(self.jax_pulling(self.jax_saving(*values)[1], grad)),
            "jax recomputing": recomputing,
        }

    def _array(self, letter: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
        if letter == "t":
            return np.random.default_rng(seed).integers(shape[1], size=shape[0])
        if letter in "hq":
            return noise((shape[1], shape[2] // (2 if letter == "h" else 4)), self.dtype, seed)
        if letter == "w":
            return noise([shape[-1 if self.case.layout == "heads" else 1]], self.dtype, seed)
        if self.case.layout == "channels last":
            in_memory = [shape[axis] for axis in _TO_CHANNELS_LAST]
            return noise(in_memory, self.dtype, seed).transpose(_TO_CHANNELS_FIRST)
        return noise(shape, self.dtype, seed)

    def _to_jax(self, array: np.ndarray) -> Any:
        is_turned = self.case.layout == "channels last" and array.ndim == 4
        return jax.device_put(array.transpose(_TO_CHANNELS_LAST) if is_turned else array, may_alias=False)

    def _first(self, result: Any) -> Any:
        return result[0] if self.several else result

    def _sources(self) -> list[ok.Tensor]:
        """With their own memory, like an op's inputs inside a model, they need no fingerprint."""
        return [ok.Tensor(array.copy("K"), requires_grad=True) for array in self.arrays[: self.count]]

    def _leaves(self) -> list[torch.Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in self.tensors[: self.count]]
        for leaf in leaves[: self.case.arguments.count("x")]:
            torch._dynamo.maybe_mark_dynamic(leaf, 0)
        return leaves

    def _vjp(self, *values: Any) -> Any:
        def function(*floats: Any) -> Any:
            result = self.case.jax(*floats, *values[self.count :])
            return (result[0], result[1:]) if self.several else (result, ())

        return jax.vjp(function, *values[: self.count], has_aux=True)

    def _torch_backward(self, function: Function) -> Callable[[], Any]:
        """A backward that is one node is called directly, which spares PyTorch its engine's overhead."""
        leaves = self._leaves()
        result = self._first(function(*leaves, *self.tensors[self.count :]))
        node: Any = result.grad_fn
        reached = [getattr(parent, "variable", parent) for parent, _ in node.next_functions if parent]
        if self.several or list(map(id, reached)) != list(map(id, leaves)):
            return partial(torch.autograd.grad, result, leaves, self.torch_grad, retain_graph=True)
        others = [] if hasattr(node, "apply") else [None] * (len(node._input_metadata) - 1)  # of statistics
        return partial(getattr(node, "apply", node), self.torch_grad, *others)


def _first_with_gradient(function: Function) -> Function:
    def call(*arguments: Any) -> Any:
        first, second = function(*arguments)
        return first, second.detach()

    return call


def adamw(param: np.ndarray, grad: np.ndarray, is_large: bool, with_compile: bool) -> Calls:
    """One step, large enough to show in bfloat16. Each call gives the param."""
    ours = param.copy()
    optimizer = ok.optim.AdamW([ours], lr=0.125)
    calls: Calls = {"opkiln": lambda: optimizer.step([grad]) or ours}

    bridged, theirs = to_torch(param), to_torch(param)
    bridged.grad = theirs.grad = to_torch(grad)
    if is_large:
        on_tensors = ok.torch.optim.AdamW([bridged], lr=0.125)
        calls["bridge"] = lambda: on_tensors.step() or bridged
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

        calls["compile"] = partial(compiled(f"AdamW {param.dtype}", in_place), *own, theirs.grad)

    def in_jax(p: Any, *rest: Any) -> Any:
        new, *state = update(jnp, p, *rest)
        return new.astype(p.dtype), *state

    jitted, jax_grad = jax.jit(in_jax, donate_argnums=(0, 1, 2, 3)), jnp.array(grad)
    state = [jnp.array(param), jnp.zeros(param.shape), jnp.zeros(param.shape), jnp.float32(0)]

    def donated() -> Any:
        state[:] = jitted(*state, jax_grad)
        return state[0].block_until_ready()

    return calls | {"jax": donated}


def check_agreement(calls: Calls, dtype: str, case: Case | None) -> None:
    """Makes each call once, and compares a sample of each of its results with ours."""
    is_turned = case is not None and case.layout == "channels last"
    results = {name: _samples(call(), is_turned and "jax" not in name) for name, call in calls.items()}
    is_random = case is not None and case.is_random
    # In bfloat16 the peers also sum a weight's gradient in bfloat16, which can leave no digit of it.
    expected = results.pop("opkiln")[: 1 if dtype == "bfloat16" or is_random else None]
    for name, samples in results.items():
        for ours, theirs in zip(expected, samples[: len(expected)], strict=True):
            if is_random:  # the draws differ, so only the distributions can agree
                ours, theirs = np.sort(ours), np.sort(theirs)
            # Without the worst hundredth: inputs may fall on a kink, where the libraries' slopes differ.
            differences = np.sort(np.abs(theirs - ours))[: len(ours) - len(ours) // 100]
            error = np.linalg.norm(differences) / np.linalg.norm(ours)
            if not error <= (6 / len(ours) ** 0.5 if is_random else 5e-2 if dtype == "bfloat16" else 1e-4):
                raise AssertionError(
                    f"{case.op if case else 'AdamW'}: {name} differs from opkiln by {error:.1e}"
                )


def _samples(result: Any, is_turned: bool) -> list[np.ndarray]:
    samples = []
    for part in result if isinstance(result, tuple | list) else [result]:
        if part is not None:
            whole = part.detach() if isinstance(part, torch.Tensor) else np.asarray(part)
            if is_turned and whole.ndim == 4:
                whole = whole.swapaxes(1, 2).swapaxes(2, 3)
            flat = whole.reshape(-1)
            some = flat[:: len(flat) // 4096 | 1]
            samples.append(some.double().numpy() if isinstance(some, torch.Tensor) else some.astype(float))
    return samples
