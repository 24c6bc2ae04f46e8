"""The benchmark's own logic: that its contenders compute the same things, and that it reports a miss."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from devices import host


@pytest.fixture(scope="module")
def benchmark_script(cupy):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        return importlib.import_module("gpu")


def check_contenders_agree(script, name):
    torch = pytest.importorskip("torch")
    inputs, grad, _ = script.arguments_of(name, script.make_inputs(6, 16, "float32"))
    tensors = [script.to_torch(array, "cpu") for array in [*inputs, grad]]

    def results(forward, backward):
        values = [script.first(forward()), *backward()]
        return [value.numpy() if isinstance(value, torch.Tensor) else host(value) for value in values]

    expected = results(*script.with_torch(name, *tensors))
    for contender in (script.with_opkiln, script.with_cupy):
        for got, wanted in zip(results(*contender(name, *inputs, grad)), expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5, err_msg=name)


def test_the_contenders_agree_on_an_op(benchmark_script):
    check_contenders_agree(benchmark_script, "relu")


@pytest.mark.slow
def test_the_contenders_agree_on_every_op(benchmark_script):
    for name in benchmark_script.CASES:
        check_contenders_agree(benchmark_script, name)


def test_bytes_are_those_that_must_move(benchmark_script):
    arrays, matrix = benchmark_script.make_inputs(6, 16, "float32"), 6 * 16 * 4
    assert benchmark_script.arguments_of("relu", arrays)[2] == (2 * matrix, 3 * matrix)
    assert benchmark_script.arguments_of("softmax", arrays)[2] == (2 * matrix, 3 * matrix)


def test_a_row_names_each_target_that_it_misses(benchmark_script):
    rates = {"opkiln": 2400e9, "PyTorch": 2410e9, "torch.compile": 2600e9}
    row = "| relu | 2400 | 2410 | 2600 | - | 80% | behind torch.compile, under 90% |"
    assert benchmark_script.table_row("relu", rates, 3000e9) == row
    assert benchmark_script.table_row("relu", {"opkiln": 2800e9}, 3000e9).endswith("| 93% | met |")


def test_the_command_prints_its_tables(benchmark_script, capsys):
    small = ["--rows", "6", "--width", "16", "--calls", "1", "--no-compile"]
    benchmark_script.main(["--op", "relu", "--op", "AdamW", "--dtype", "float32", *small])
    output = capsys.readouterr()
    labels = [line.split("|")[1].strip() for line in output.out.splitlines() if line.startswith("| ")]
    assert {"relu forward", "relu backward", "AdamW step", "ok.tanh", "cupy.tanh"} <= set(labels)
    assert "cannot run" not in output.err
