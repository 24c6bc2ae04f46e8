"""The benchmark's check of its values, at full size on a real GPU, and what it reports."""

import fcntl
import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cuda_on_host

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.append(str(BENCHMARKS))
from gpu_tasks import OPS, Task, quick_tasks  # noqa: E402, which needs no CuPy


@pytest.fixture(scope="module")
def script(cupy):
    modules = ("gpu", "gpu_cases", "gpu_contenders", "gpu_values")
    return SimpleNamespace(**{name.removeprefix("gpu_"): importlib.import_module(name) for name in modules})


def error(script, task, who="opkiln", spoil=lambda works: works, torch_device="cpu"):
    problem = script.contenders.pose(task)
    return script.values.worst_error(problem, spoil(script.contenders.prepare(who, problem, torch_device)))


PAST_32_BITS = 2**31 // 8192 + 3, 8192
FULL_SIZE = [
    *(Task(op, 2048, 5001, "float16") for op in ("gelu", "softmax", "layer_norm")),
    Task("relu", *PAST_32_BITS, "float16"),
]
MORE_AT_FULL_SIZE = [
    *quick_tasks("bfloat16"),  # which the benchmark checks itself
    *(Task(op, 4099, 4096, "float32") for op in OPS),
    Task("softmax", *PAST_32_BITS, "float16"),
]


@pytest.mark.parametrize("who", ["opkiln", "opkiln.torch"])
@pytest.mark.parametrize(
    "task",
    [*FULL_SIZE, *(pytest.param(task, marks=pytest.mark.slow) for task in MORE_AT_FULL_SIZE)],
    ids=lambda task: f"{task.op} {task}",
)
@pytest.mark.skipif(not cuda_on_host.has_real_gpu(), reason="full sizes need a real GPU")
def test_every_element_is_right_at_full_size(script, cupy, task, who):
    if who == "opkiln.torch" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    if 12 * task.rows * task.width > cupy.cuda.Device().mem_info[1] / 2:  # six 16-bit matrices
        pytest.skip("the GPU has too little memory")
    # The largest run one at a time among the workers, which share the GPU's memory.
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if task.rows * task.width > 1 << 28 else fcntl.LOCK_UN)
        try:
            assert error(script, task, who, torch_device="cuda") <= 1
        finally:
            script.gpu.release_memory()


@pytest.mark.parametrize(
    "op",
    [
        op if op in ("cross_entropy", "selective_scan", "AdamW") else pytest.param(op, marks=pytest.mark.slow)
        for op in OPS
    ],
)
def test_the_contenders_agree_with_float64_taken_in_chunks(script, monkeypatch, op):
    pytest.importorskip("torch")
    monkeypatch.setattr(script.values, "CHUNK", 4 * 16)
    for who in ("opkiln", "opkiln.torch", "PyTorch"):
        assert error(script, Task(op, 6, 16, "float32", tensors=2), who) <= 1, who


def test_every_op_that_can_be_chosen_has_a_case(script):
    assert [*script.cases.CASES, "AdamW"] == list(OPS)


@pytest.mark.parametrize("phase", [0, 1], ids=["forward", "backward"])
@pytest.mark.parametrize("wrong", [np.nan, 9.0])
def test_one_wrong_element_is_found(script, monkeypatch, phase, wrong):
    def spoil(works):
        results = works[phase]()
        results[0].data[-1, -1:].set(np.float32([wrong]))
        works[phase] = lambda: results
        return works

    monkeypatch.setattr(script.values, "CHUNK", 4 * 16)
    assert error(script, Task("relu", 6, 16, "float32"), spoil=spoil) > 1


@pytest.mark.slow
def test_a_dropout_that_drops_too_few_is_found(script, monkeypatch):
    case = script.cases.CASES["dropout"]
    monkeypatch.setitem(script.cases.CASES, "dropout", case._replace(ours=lambda _, x: x / (1 - case.drops)))
    assert error(script, Task("dropout", 6, 128, "float32")) > 1


@pytest.mark.parametrize("shape", [(1, 2), (1, 2, 1)])
def test_a_sum_that_cancels_is_judged_beside_its_neighbours(script, cupy, shape):
    got, expected = (cupy.asarray(np.reshape(values, shape)) for values in ([1, 1e-7], [1, 1e-9]))
    assert script.values._error(got, expected, "float32") <= 1


def test_bytes_are_those_that_must_move(script):
    matrix = 6 * 16 * 4
    for op in ("relu", "softmax"):
        moves = script.contenders.pose(Task(op, 6, 16, "float32")).moves
        assert moves == {"forward": 2 * matrix, "backward": 3 * matrix}


def test_the_yardstick_is_a_copy_and_no_kernel(stand_in, script):
    timer = script.gpu.Timer(2, 1024)
    with stand_in.record() as record:
        assert timer.copy_rate(512) > 0
    assert record.launches == []


@pytest.mark.parametrize(
    ("rates", "wrong", "ending"),
    [
        ([2800, 2750, 2790], [], "| 2800 | 2750 | 2790 | 3000 | 92% | behind no peer |"),
        ([2400, 2400, 2600], [], "| 80% | behind PyTorch |"),
        ([2900, 2400, 2600], [], "| 80% | behind PyTorch |"),
        ([2900], ["opkiln.torch"], "| 2900 | - | - | 3000 | 97% | WRONG: opkiln.torch |"),
    ],
)
def test_a_row_names_each_peer_that_is_ahead(script, rates, wrong, ending):
    names = ["opkiln", "opkiln.torch", "PyTorch"]
    rates = {who: rate * 1e9 for who, rate in zip(names, rates, strict=False)}
    assert script.gpu.table_row("relu", rates, 3000e9, wrong, names).endswith(ending)


SMALL = ["--dtype", "float32", "--small", "--calls", "1", "--no-compile"]


def test_the_command_prints_its_tables(script, capsys):
    status = script.gpu.main(["--op", "relu", "--op", "AdamW", *SMALL])
    output = capsys.readouterr()
    labels = [line.split("|")[1].strip() for line in output.out.splitlines() if line.startswith("| ")]
    assert {"relu forward", "relu backward", "AdamW step", "ok.tanh", "cupy.tanh"} <= set(labels)
    assert "failed" not in output.err
    assert status == (0 if "opkiln.torch" in output.out else 3)


def test_a_wrong_result_gets_no_rate_and_fails_the_command(script, capsys, monkeypatch):
    doubled = script.cases.CASES["relu"]._replace(ours=lambda library, x: library.relu(x) * 2)
    monkeypatch.setitem(script.cases.CASES, "relu", doubled)
    assert script.gpu.main(["--op", "relu", *SMALL]) == 1
    row = next(line for line in capsys.readouterr().out.splitlines() if "relu forward" in line)
    assert row.split(" | ")[2] == "-" and "WRONG: opkiln" in row
