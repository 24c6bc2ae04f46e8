import gc
import tracemalloc

import numpy as np
import pytest

import opkiln as ok
import scripts
from autograd_peer import normal


@pytest.fixture
def tracing():
    """NumPy reports its arrays to tracemalloc. With no collector, a reference cycle counts as a leak."""
    gc.disable()
    tracemalloc.start()
    yield
    tracemalloc.stop()
    gc.enable()


def peak_of(function):
    before, _ = tracemalloc.get_traced_memory()
    tracemalloc.reset_peak()
    result = function()
    return result, tracemalloc.get_traced_memory()[1] - before


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_cross_entropy_allocates_only_its_gradient(tracing, dtype):
    logits, target = ok.Tensor(normal(256, 4001).astype(dtype), requires_grad=True), np.arange(256)

    def forward():
        with ok.GradientTape() as tape:
            return tape, ok.cross_entropy(logits, target, label_smoothing=0.1)

    ok.grad(ok.cross_entropy)(logits, target)  # compiles
    (tape, loss), forward_peak = peak_of(forward)
    _, backward_peak = peak_of(lambda: tape.gradient(loss, logits))
    assert forward_peak < 0.01 * logits.data.nbytes
    assert 1 <= backward_peak / logits.data.nbytes < 1.01


def test_a_step_of_an_optimiser_allocates_no_array(tracing):
    w, grad = np.ones(500_000, np.float32), np.ones(500_000, np.float32)
    optimizer = ok.optim.AdamW([w])
    optimizer.step([grad])
    assert peak_of(lambda: optimizer.step([grad]))[1] < 0.01 * w.nbytes


def test_memory_is_flat_over_a_thousand_steps():
    """In a process of its own, because the collector also counts what other tests leave behind."""
    code = """
        import gc, tracemalloc
        gc.disable(), tracemalloc.start()
        rng = np.random.default_rng(0)
        shapes = {"table": (10, 8), "scale": 8, "head": (8, 10)}
        params = {name: rng.normal(size=shape) for name, shape in shapes.items()}
        optimizer = ok.optim.AdamW(params)

        def loss(params, tokens):
            hidden = ok.rms_norm(params["table"][tokens], params["scale"]).gelu()
            return ok.cross_entropy(hidden @ params["head"], tokens)

        def train(steps):
            for _ in range(steps):
                optimizer.lr *= 0.999
                optimizer.step(ok.grad(loss)(params, rng.integers(10, size=(2, 5))))
            cycles = gc.collect()  # which also empties Python's own free lists
            return tracemalloc.get_traced_memory()[0], cycles

        settled, _ = train(10)
        after, cycles = train(1000)
        assert cycles == 0
        assert after - settled < 16_000  # less than one smallest Python object a step
    """
    scripts.run(code)


# `ru_maxrss` would start from the peak of the process that runs the tests.
PEAK = """
    peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    {setup}
    logits = np.random.default_rng(0).standard_normal((2048, 50257), np.float32)
    target = np.arange(2048)
    step(logits[:8].copy(), target[:8])
    before = peak()
    step(logits, target)
    print(peak() - before)
"""
OURS = "step = ok.grad(ok.cross_entropy)"
THEIRS = """import torch
    def step(logits, target):
        logits = torch.from_numpy(logits).requires_grad_()
        torch.nn.functional.cross_entropy(logits, torch.from_numpy(target)).backward()
"""


@pytest.mark.slow
def test_cross_entropy_of_a_language_model_needs_at_most_half_of_pytorchs_memory():
    pytest.importorskip("torch")
    ours, theirs = (int(scripts.run(PEAK.format(setup=setup))[0]) for setup in (OURS, THEIRS))
    print(f"extra peak: opkiln {ours / 1024:.0f} MiB, PyTorch {theirs / 1024:.0f} MiB")
    assert 0 < ours <= theirs / 2
