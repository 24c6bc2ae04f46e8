"""What lets the main kernels reach an H100's bandwidth, in bfloat16: their traffic and their machine code."""

from typing import NamedTuple

import numpy as np
import pytest
from cuda_checks import normal

import opkiln as ok
from cuda_on_host import sass
from devices import float_type
from opkiln_runtime.core.backends.cuda import compiler
from sampling import only

H100 = {"processors": 132, "shared_bytes": 227 << 10}
# 132 processors with 128 lanes at 1.755 GHz, against 3 TB/s.
INSTRUCTIONS_A_BYTE = 132 * 128 * 1.755e9 / 3e12
# For each processor: 3 TB/s over 132 of them, for a latency of 700 ns.
BYTES_IN_FLIGHT = 3e12 / 132 * 700e-9


class Case(NamedTuple):
    op: str
    arguments: str  # x is a whole array, w a weight and t a class for each row
    rows: int
    width: int
    launches: tuple[int, int]  # forward and backward
    processors: int = 1  # fewer than an H100 has, so that a few rows stand for thousands

    def __str__(self):
        return f"{self.op}-{self.width}-{self.processors}"


CASES = [
    Case("gelu", "x", 8, 4096, (1, 1)),
    Case("silu", "x", 8, 4096, (1, 1)),
    Case("swiglu", "xx", 8, 4096, (1, 1)),
    Case("layer_norm", "xww", 512, 768, (1, 3)),
    Case("layer_norm", "xww", 128, 8192, (1, 3)),
    Case("layer_norm", "xww", 512, 1027, (1, 3)),
    Case("rms_norm", "xw", 128, 4096, (1, 2)),
    Case("softmax", "x", 2, 131072, (1, 1)),
    Case("cross_entropy", "xt", 2, 128256, (3, 1)),
    Case("cross_entropy", "xt", 4, 50257, (3, 1)),
    Case("cross_entropy", "xt", 2, 128256, (3, 1), processors=132),
]


QUICK = [case for case in CASES if case.op not in ("silu", "swiglu", "rms_norm") and case.width != 128256]


@pytest.fixture(params=only(QUICK, CASES), ids=str)
def case(request, stand_in, cupy, planning):
    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("the figures are those of sm_90")
    planning.hardware = H100 | {"processors": request.param.processors}
    return request.param


def training_step(stand_in, cupy, case):
    """The records of the forward and of the backward."""
    x, weight = (
        cupy.asarray(normal(*shape, dtype=float_type("bfloat16")))
        for shape in ((case.rows, case.width), (case.width,))
    )
    sources = [ok.Tensor({"x": x, "w": weight}[letter].copy(), True) for letter in case.arguments.rstrip("t")]
    targets = [ok.Tensor(cupy.asarray(np.zeros(case.rows, np.int64)))] if "t" in case.arguments else []
    with stand_in.record() as forward, ok.GradientTape() as tape:
        result = getattr(ok, case.op)(*sources, *targets)
    with stand_in.record() as backward:
        tape.gradient(result, sources, result.data)
    return forward, backward


def test_each_element_is_moved_once_in_few_launches(stand_in, cupy, case):
    forward, backward = training_step(stand_in, cupy, case)
    assert (len(forward.launches), len(backward.launches)) == case.launches
    size, inputs, results = 2 * case.rows * case.width, case.arguments.count("x"), "t" not in case.arguments
    # The forward reads a weight for each row. The L2 cache answers that, but the stand-in counts it.
    weights = case.arguments.count("w")
    least = [(inputs + weights, results), (inputs + results, inputs)]
    for record, (reads, writes) in zip((forward, backward), least, strict=True):
        assert record.bytes_read >= reads * size and record.bytes_written >= writes * size
        assert record.bytes_read + record.bytes_written <= 1.1 * (reads + writes) * size


def test_enough_loads_are_in_flight_and_issued_before_the_arithmetic(stand_in, cupy, planning, case):
    training_step(stand_in, cupy, case)
    steps = [step for step in planning.steps if step.source.stem == case.op and step.source.entry.passes]
    assert len(steps) == 2
    for step in steps:
        cubin, name = compiler.kernel(step.source, step.variant, 90), compiler.kernel_name(step.source)
        used, is_whole = sass.resources(cubin, name), step.variant.held and "backward" not in name
        assert step.variant.pack == 8 and used.stack == 0, name

        code = sass.instructions(cubin, name) if is_whole else sass.vector_loop(cubin, name)
        loads = [index for index, each in enumerate(code) if each.matches("LDG", "128")]
        waits = (i for i, each in enumerate(code) if i > loads[0] and sass.is_float_arithmetic(each))
        first_wait = next(waits, len(code))
        together = sum(index < first_wait for index in loads)
        assert together >= 4, name

        registers = -(-used.registers // 8) * 8 * step.threads
        blocks = min(65536 // registers, 2048 // step.threads, (228 << 10) // (step.shared_bytes + 1024))
        assert blocks * step.threads * together * 16 >= 2 * BYTES_IN_FLIGHT, name
        if case.op == "cross_entropy" and "forward" in name:
            assert len(code) <= 0.9 * INSTRUCTIONS_A_BYTE * 16 * len(loads), name
