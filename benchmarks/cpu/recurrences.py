"""Times recurrences from a user's schema beside `jax.lax.scan` and PyTorch, and prints Markdown tables.

    python benchmarks/cpu/recurrences.py [--write] [--only OP] [--dtype DTYPE]

All results and gradients are compared first. Then the contenders take turns, and each is given its best
time. A peer that takes over twice as long as another is timed only once.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import opkiln as ok
import report
from contenders import DTYPES, Calls, compiled, to_torch
from opkiln_tool import load
from recurrence_peers import CASES, Case, Function
from timing import race

STEPS = 512
SCANS = {"`lax.scan`": 0, "checkpoint each step": 1, "checkpoint each 32": 32}  # steps between checkpoints
OURS = ("arrays", "bridge")

myops = load(Path(__file__).with_suffix(".yaml"))


def scan(case: Case, stride: int, *inputs: jax.Array) -> jax.Array:
    """Time is the first axis."""

    def step(state: jax.Array, now: Sequence[jax.Array | None]) -> tuple[jax.Array, jax.Array]:
        values = [whole if part is None else part for part, whole in zip(now, inputs, strict=True)]
        return case.step(jnp, state, *values)

    first = jnp.zeros(case.batch + case.state)
    series = [array if spec.has_time else None for spec, array in zip(case.inputs, inputs, strict=True)]
    if stride <= 1:
        return jax.lax.scan(jax.checkpoint(step, prevent_cse=False) if stride else step, first, series)[1]
    chunks = jax.tree.map(lambda array: array.reshape(-1, stride, *array.shape[1:]), series)
    results = jax.lax.scan(jax.checkpoint(partial(jax.lax.scan, step), prevent_cse=False), first, chunks)[1]
    return results.reshape(-1, *results.shape[2:])


class Contest:
    """One recurrence, length and dtype. Each contender's call gives the result, then the gradients."""

    def __init__(self, name: str, steps: int, dtype: str) -> None:
        self.case, self.dtype = CASES[name], dtype
        self.on_arrays, self.on_tensors = getattr(myops, name), getattr(myops.torch, name)
        normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        self.inputs = [
            spec.values(normal((*self.case.batch, steps) * spec.has_time + spec.shape)).astype(DTYPES[dtype])
            for spec in self.case.inputs
        ]
        self.grad = normal(self.on_arrays(*self.inputs).shape).astype(DTYPES[dtype])
        self.time_axis = len(self.case.batch)
        self.has_time = [True, *(spec.has_time for spec in self.case.inputs)]

    def ours(self) -> Calls:
        sources = [ok.Tensor(array.copy(), requires_grad=True) for array in self.inputs]

        def on_the_tape() -> list[Any]:
            with ok.GradientTape() as tape:
                result = self.on_arrays(*sources)
            return [result, *tape.gradient(result, sources, self.grad)]

        return {"arrays": on_the_tape, "bridge": self._in_torch(self.on_tensors, self.time_axis)}

    def times(self) -> dict[str, float]:
        calls, times = self.ours(), {}
        expected = [np.asarray(value, np.float32) for value in calls["arrays"]()]
        self._compare("the bridge", calls["bridge"](), self.time_axis, expected)
        peers = {name: (self._in_jax(stride), 0) for name, stride in SCANS.items()}
        for name, peer in self.case.peers.items():
            time_axis = -1 if peer.is_time_last else self.time_axis
            function = compiled(f"{name} {self.dtype}", peer.function) if peer.is_compiled else peer.function
            peers[name] = self._in_torch(function, time_axis), time_axis
        for name, (call, time_axis) in peers.items():
            if name not in self.case.peers or not self.case.peers[name].is_slow:
                call()
            start = time.perf_counter()
            results = call()
            times[name] = time.perf_counter() - start
            self._compare(name, results, time_axis, expected)
        calls |= {name: call for name, (call, _) in peers.items() if times[name] < 2 * min(times.values())}
        return times | race(calls, rounds=6)

    def saved_bytes(self) -> int:
        """What autograd holds between the forward and the backward, besides the inputs."""
        leaves, saved = [to_torch(array, False).requires_grad_() for array in self.inputs], []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            self.on_tensors(*leaves)
        return sum(t.nbytes for t in saved if t.data_ptr() not in [leaf.data_ptr() for leaf in leaves])

    def decoding_times(self) -> dict[str, float]:
        """Of a contest with one step. Each call is given a state, and gives the result and the next state."""
        state = np.random.default_rng(1).standard_normal(self.case.batch + self.case.state, np.float32)
        first, *tensors = (to_torch(array, False) for array in (state, *self.inputs))
        now = [
            t.squeeze(self.time_axis) if spec.has_time else t
            for spec, t in zip(self.case.inputs, tensors, strict=True)
        ]
        calls: Calls = {
            "arrays": partial(self.on_arrays, *self.inputs, state=state, return_state=True),
            "bridge": partial(self.on_tensors, *tensors, state=first, return_state=True),
            "eager": partial(self.case.step, torch, first, *now),
        }
        last, result = calls["eager"]()
        for name in OURS:
            for found, expected in zip(calls[name](), (result.unsqueeze(self.time_axis), last), strict=True):
                np.testing.assert_allclose(np.asarray(found), expected.numpy(), rtol=1e-4, atol=1e-4)
        return race(calls, rounds=10)

    def _arranged(self, time_axis: int) -> list[np.ndarray]:
        """The result's gradient and the inputs, laid out as a contender likes them."""
        pairs = zip([self.grad, *self.inputs], self.has_time, strict=True)
        return [
            np.moveaxis(array, self.time_axis, time_axis).copy() if has_time else array
            for array, has_time in pairs
        ]

    def _in_torch(self, function: Function, time_axis: int) -> Callable[[], list[Any]]:
        grad, *leaves = (to_torch(array, False) for array in self._arranged(time_axis))
        leaves = [leaf.requires_grad_() for leaf in leaves]
        return lambda: [result := function(*leaves), *torch.autograd.grad(result, leaves, grad)]

    def _in_jax(self, stride: int) -> Callable[[], list[Any]]:
        def in_float32(*inputs: jax.Array) -> jax.Array:
            """As our state is. XLA is several times slower if each step converts its own values."""
            return scan(self.case, stride, *(x.astype(jnp.float32) for x in inputs)).astype(inputs[0].dtype)

        @jax.jit
        def both(grad: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
            result, pull = jax.vjp(in_float32, *inputs)
            return [result, *pull(grad)]

        arrays = jax.device_put(self._arranged(time_axis=0))
        return lambda: jax.block_until_ready(both(*arrays))

    def _compare(self, who: str, results: list[Any], time_axis: int, expected: list[np.ndarray]) -> None:
        for place, (result, ours, has_time) in enumerate(zip(results, expected, self.has_time, strict=True)):
            # In bfloat16 the peers also sum a weight's gradient in bfloat16, which can leave no digit of it.
            if self.dtype == "bfloat16" and not has_time:
                continue
            theirs = np.asarray(result.detach().float() if torch.is_tensor(result) else result, np.float32)
            difference = (np.moveaxis(theirs, time_axis, self.time_axis) if has_time else theirs) - ours
            error = np.linalg.norm(difference) / np.linalg.norm(ours)
            if not error <= (5e-2 if self.dtype == "bfloat16" else 1e-4):
                what = f"gradient {place}" if place else "the result"
                raise AssertionError(f"{self.case.title}: {what} of {who} differs from ours by {error:.1e}")


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{int(seconds < 0.1)}f}"


def speed_row(name: str, dtype: str) -> list[str]:
    times = Contest(name, STEPS, dtype).times()
    plain, *checkpointed = (times[scan] for scan in SCANS)
    best = min(seconds for who, seconds in times.items() if who not in OURS)
    in_torch = "; ".join(f"{milliseconds(times[who])} ({who})" for who in CASES[name].peers)
    return [
        CASES[name].title,
        dtype,
        *map(milliseconds, (plain, min(checkpointed))),
        in_torch,
        *(milliseconds(times[who]) for who in OURS),
        *(f"{best / times[who]:.2f}" for who in OURS),
    ]


def length_row(name: str) -> list[str]:
    short, long = (Contest(name, steps, "float32") for steps in (STEPS, 10 * STEPS))
    calls = {"short": short.ours()["arrays"], "long": long.ours()["arrays"]}
    for call in calls.values():
        call()
    times, case = race(calls, rounds=3), CASES[name]
    sizes = short.saved_bytes(), 4 * STEPS * np.prod(case.batch + case.state)
    return [case.title, f"{times['long'] / times['short']:.1f}", *(f"{size / 1e6:.1f} MB" for size in sizes)]


def decoding_row(name: str) -> list[str]:
    times = Contest(name, 1, "float32").decoding_times()
    cells = [f"{times[who] * 1e6:.0f}" for who in ("eager", *OURS)]
    return [CASES[name].title, *cells, *(f"{times['eager'] / times[who]:.2f}" for who in OURS)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--write", action="store_true", help="put the tables into docs/recurrences.md")
    parser.add_argument("--only", action="append", choices=CASES, help="only this op; may be repeated")
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    options = parser.parse_args()
    if options.write and (options.only or options.dtype):
        parser.error("--write needs whole tables")
    names, dtypes = options.only or list(CASES), options.dtype or list(DTYPES)
    ours = [*(f"opkiln, {who}" for who in OURS), *(f"speed-up, {who}" for who in OURS)]
    head = ["forward and backward, in ms", "dtype", "`lax.scan`", "with checkpoints", "PyTorch", *ours]
    rows = {(name, dtype): speed_row(name, dtype) for dtype in dtypes for name in names}
    speeds = report.table(head, rows.values())
    head = ["float32", "time for ten times the steps", "saved for the backward", "all the states"]
    lengths = report.table(head, map(length_row, names))
    decoding = report.table(["one step in float32, in µs", "PyTorch eager", *ours], map(decoding_row, names))
    print(text := "\n\n".join([report.machine(), speeds, lengths, decoding]))
    if options.write:
        report.fill("docs/recurrences.md", recurrences=text)
        gain = min(map(float, rows["mamba", "float32"][-len(OURS) :]))
        headline = (
            f"Forward plus backward, that is **{gain:.1f} times as fast** as the best of `jax.lax.scan` and "
            "`transformers` ([method](docs/recurrences.md#speed-and-memory))."
        )
        report.fill("README.md", recurrence=headline)


if __name__ == "__main__":
    main()
