"""benchmarks/gpu_training.py, rehearsed on the CPU."""

import importlib
from pathlib import Path

import pytest
from torch_cases import torch

import opkiln as ok


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("gpu_training")


def test_patch_recognises_the_whole_model(script):
    model = script.Llama(script.SMALL)
    assert set(ok.torch.patch(model).values()) == {"rms_norm", "swiglu", "rope"}
    model(torch.arange(7)[None])
    assert ok.torch.patch_report(model).endswith("left: none\ncalls that fell back: none")


def test_the_recurrent_model_is_patched_and_right(script):
    model = script.Mamba(script.SMALL)
    assert set(ok.torch.patch(model).values()) == {"rms_norm", "causal_conv, selective_scan"}
    model(torch.arange(7)[None])
    assert ok.torch.patch_report(model).endswith("left: none\ncalls that fell back: none")
    assert script.is_right(script.TASKS[-1].shrunk()._replace(dtype=torch.float32), "cpu")


def test_attention_gets_a_key_head_for_each_query_head_as_its_fused_float32_kernel_needs(script, monkeypatch):
    heads = set()

    def attention(*qkv, is_causal):
        heads.update(x.shape[1] for x in qkv)
        return qkv[0]

    monkeypatch.setattr(script.F, "scaled_dot_product_attention", attention)
    script.Llama(script.SMALL)(torch.arange(7)[None])
    assert heads == {script.SMALL.heads} != {script.SMALL.key_heads}


def test_a_wrong_gradient_fails_the_command(script, monkeypatch, capsys):
    def head(hidden, weight, target):
        return script.stock_head(hidden, weight.detach() + 0 * weight, target)

    monkeypatch.setattr(script, "TASKS", script.TASKS[:4:2])
    assert script.main(["--small", "--calls=1"]) == script.INCOMPLETE
    assert "WRONG" not in capsys.readouterr().out
    monkeypatch.setattr(ok.torch, "linear_cross_entropy", head)
    assert script.main(["--small", "--calls=1"]) == script.WRONG
    assert capsys.readouterr().out.count("WRONG: opkiln") == 2


def test_a_row_names_each_peer_that_is_ahead(script):
    costs = {"opkiln": script.Cost(0.9, 70), "PyTorch": script.Cost(1, 100), "peer": script.Cost(0.8, 1)}
    row = script.table_row(script.TASKS[2], costs, right=True)
    assert row.endswith("| 90% | behind peer |")
