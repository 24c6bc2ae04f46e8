"""Recurrences, their convolutions and mixtures of experts agree with the stock model's."""

import functools
import pickle
import sys
import types

import pytest
from language_models import (
    assert_near,
    assert_same_step,
    batch,
    calls_of,
    has_fallen_back,
    patched_copy,
    saved_bytes,
    step,
    tiny_model,
    transformers,
)
from torch_cases import torch

import opkiln as ok
from opkiln_runtime.torch import products

ot = ok.torch
MAMBA, MAMBA2, DELTA = (["causal_conv", op] for op in ("selective_scan", "mamba2_scan", "gated_delta_rule"))
OPS = {
    **dict.fromkeys(["mamba", "falcon_mamba", "jamba", "zamba"], MAMBA),
    **dict.fromkeys(["mamba2", "bamba", "granitemoehybrid", "nemotron_h", "falcon_h1", "zamba2"], MAMBA2),
    **dict.fromkeys(["qwen3_5_text", "qwen3_next", "olmo_hybrid", "kimi_linear"], DELTA),
    "rwkv": ["wkv"],
    "recurrent_gemma": ["causal_conv", "rg_lru"],
    "xlstm": ["mlstm_scan"],
    "lfm2": ["causal_conv"],
}


def families(names, quick=("jamba",)):
    marks = {name: () if name in quick else pytest.mark.slow for name in names}
    return pytest.mark.parametrize("family", [pytest.param(name, marks=mark) for name, mark in marks.items()])


def check_ops_ran(patched, family):
    assert all(calls_of(patched, op) for op in OPS[family]), ot.patch_report(patched)
    assert not has_fallen_back(patched), ot.patch_report(patched)


def padded():
    mask = torch.ones(2, 7, dtype=torch.int64)
    mask[0, :2] = 0
    return {"attention_mask": mask}


@families(OPS, quick=("jamba", "qwen3_5_text"))
def test_training_with_padding(family):
    model = tiny_model(family)
    patched, _ = patched_copy(model, fuse_head=True)
    assert_same_step(step(patched, **padded()), step(model, **padded()), 1e-3)
    check_ops_ran(patched, family)


@families(OPS, quick=())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_training_under_autocast(family, dtype):
    """No further from float32 than a few times what stock is."""

    def error(model):
        gradients = step(model, autocast=True)[1]
        return sum((gradients[name] - gradient).square().sum() for name, gradient in exact.items()).sqrt()

    exact, model = step(tiny_model(family).to(dtype).float())[1], tiny_model(family).to(dtype)
    patched, _ = patched_copy(model, fuse_head=True)
    assert error(patched) <= 3 * error(model)
    check_ops_ran(patched, family)


@families(OPS)
def test_prefill_and_cached_decoding(family):
    model = tiny_model(family).eval()
    patched, _ = patched_copy(model)
    options = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with torch.inference_mode():
        found, expected = (m.generate(batch()["input_ids"], **padded(), **options) for m in (patched, model))
    assert_near(torch.stack(found.logits), torch.stack(expected.logits), 1e-4)
    assert calls_of(patched, OPS[family][-1]) >= 4 and not has_fallen_back(patched)


@families(["bamba", "granitemoehybrid", "qwen3_5_text", "olmo_hybrid", "kimi_linear", "lfm2"], quick=["lfm2"])
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(
    "packing",
    [{"seq_idx": torch.tensor([[0, 0, 0, 1, 2, 2, 2]])}, {"cu_seq_lens_q": torch.tensor([0, 3, 4, 7])}],
    ids=["seq_idx", "cu_seq_lens_q"],
)
def test_packed_sequences_give_what_each_gives_alone(family, packing, use_cache):
    model, tokens = tiny_model(family), batch()["input_ids"][:1]
    patched, _ = patched_copy(model)
    numbers = torch.tensor([0, 0, 0, 1, 2, 2, 2])
    mask = {
        "full_attention": (numbers[:, None] == numbers).tril()[None, None],
        "linear_attention": None,
        "conv": None,
    }
    positions = torch.tensor([[0, 1, 2, 0, 0, 1, 2]])
    found = patched(
        tokens, attention_mask=mask, position_ids=positions, use_cache=use_cache, **packing
    ).logits
    expected = torch.cat([model(part, use_cache=False).logits for part in tokens.split([3, 1, 3], 1)], 1)
    assert_near(found, expected, 1e-4)
    for logits in (found, expected):
        logits.square().mean().backward()
    assert_near(*[m.get_input_embeddings().weight.grad for m in (patched, model)], 1e-3)


def test_mambas_mixer_keeps_packed_sequences_apart():
    """Its function for the scan is never told of them."""
    stock, x = tiny_model("jamba").model.layers[0].mamba, torch.randn(1, 5, 32)
    found = patched_copy(stock)[0](x, seq_idx=torch.tensor([[0, 0, 1, 1, 1]]))
    assert_near(found, torch.cat([stock(x[:, :2]), stock(x[:, 2:])], 1), 1e-4)


def test_packed_sequences_are_never_run_as_one():
    mixer = patched_copy(tiny_model("jamba").model.layers[0].mamba)[0].double()
    with pytest.raises(ValueError, match="keep packed sequences apart"):
        mixer(torch.ones(1, 4, 32).double(), cu_seq_lens_q=torch.tensor([0, 2, 4]))


def test_checkpointing_and_pickling_of_a_hybrid():
    model = tiny_model("jamba")
    patched = pickle.loads(pickle.dumps(patched_copy(model, fuse_head=True)[0]))
    patched.gradient_checkpointing_enable()
    assert_same_step(step(patched), step(model), 1e-3)
    check_ops_ran(patched, "jamba")


@families(["mamba", "mamba2", "qwen3_5_text"], quick=())
def test_torch_compile_calls_the_recurrence(family):
    model, graphs = tiny_model(family), []
    patched, _ = patched_copy(model)
    patched.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_same_step(step(patched), step(model), 1e-3)
    assert all(f"opkiln.{op}" in graphs[0] for op in OPS[family])


def test_a_recurrence_under_torch_func_is_the_original():
    stock, x = tiny_model("jamba").model.layers[0].mamba, torch.randn(1, 4, 32)
    patched, _ = patched_copy(stock)
    assert_near(*[torch.func.jvp(mixer, (x,), (x,))[1] for mixer in (patched, stock)], 1e-4)
    assert "under torch.func" in ot.patch_report(patched)


def convolving(function):
    """A module whose forward finds this function among its globals."""
    namespace = {"causal_conv1d_fn": function, "torch": torch}
    exec("def forward(self, x): return causal_conv1d_fn(x, torch.ones(6, 4), None, 'silu')", namespace)
    return type("Mixer", (torch.nn.Module,), {"forward": namespace["forward"]})()


def convolution(hidden_states, weight, bias, activation, change=lambda y: y):
    y = torch.conv1d(
        torch.nn.functional.pad(hidden_states, (3, 0)), weight[:, None], bias, groups=len(weight)
    )
    return torch.nn.functional.silu(change(y))


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (lambda y: y, "causal_conv, 1 call"),
        (lambda y: y * 1.001, "does not compute what causal_conv does"),
        (lambda y: y.clamp(max=1e4), "uses clamp"),
        (lambda y: y / 2 + y.data / 2, "does not compute what causal_conv does"),
    ],
)
def test_a_function_is_swapped_for_what_it_computes(change, outcome):
    def function(hidden_states, weight, bias, activation):
        return convolution(hidden_states, weight, bias, activation, change)

    module, x = convolving(function), torch.randn(2, 6, 5)
    expected = module(x)
    ot.patch(module)
    assert_near(module(x), expected, 1e-5)
    assert outcome in ot.patch_report(module)


def test_the_report_lists_the_recurrences_that_are_left():
    model = torch.nn.Sequential(torch.nn.GRU(4, 4), type("LightningAttention", (torch.nn.Module,), {})())
    assert ot.patch(model) == {}
    assert "left: 2" in ot.patch_report(model)


def test_a_function_with_an_argument_that_the_op_lacks_is_left():
    assert ot.patch(module := convolving(convolution)) == {}
    assert "causal_conv1d_fn takes change" in ot.patch_report(module)


@pytest.mark.parametrize(
    ("devices", "runs"), [(("cpu",), "its own kernel is installed"), (("cuda",), "1 call")]
)
def test_a_familys_own_kernel_is_left_where_it_would_run(monkeypatch, devices, runs):
    def function(hidden_states, weight, bias, activation):
        return convolution(hidden_states, weight, bias, activation)

    hub = transformers.integrations.hub_kernels
    monkeypatch.setitem(sys.modules, "own_kernels", package := types.ModuleType("own_kernels"))
    monkeypatch.setitem(hub._PACKAGE_SUPPORTED_DEVICES, "own_kernels", devices)
    package.convolve = functools.partial(function)
    module = convolving(hub.use_kernel_func_from_hub_with_fallback("convolve", "own_kernels")(function))
    ot.patch(module)
    module(torch.randn(2, 6, 5))
    assert runs in ot.patch_report(module)


def test_a_function_that_kernelize_has_replaced_is_left():
    pytest.importorskip("kernels")
    stock, x = tiny_model("lfm2").model.layers[0].conv, torch.randn(1, 5, 32)
    patched, _ = patched_copy(stock)
    for mixer in (patched, stock):  # as `kernelize` does
        function = mixer._kernel_funcs["causal_conv1d_fn"]
        function.forward = types.MethodType(lambda _, x, *others, **keywords: 2 * x, function)
    assert_near(patched(x), stock(x), 1e-6)
    assert "causal_conv1d_fn: it was replaced" in ot.patch_report(patched)


@pytest.mark.slow
def test_experts_and_a_recurrence_compile_and_export():
    model, tokens = tiny_model("jamba"), batch()["input_ids"]
    patched, _ = patched_copy(model, fuse_head=True)
    exported = torch.export.export(patched, (tokens,), {"use_cache": False}).module()
    assert_near(exported(tokens, use_cache=False).logits, model(tokens).logits, 1e-4)
    patched.compile(backend="aot_eager")
    assert_same_step(step(patched), step(model), 1e-3)


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(("family", "settings"), [("mixtral", {}), ("gpt_oss", {"swiglu_limit": 0.7})])
def test_experts_fuse_their_gate_and_save_only_its_input(family, settings, onednn, monkeypatch):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("PyTorch has no oneDNN")
    monkeypatch.setattr(products, "onednn_is_faster", lambda: onednn)
    monkeypatch.setattr(products, "_FEWEST_FOR_ONEDNN", 2)
    narrow, wide = (tiny_model(family, intermediate_size=width, **settings) for width in (48, 64))
    patched, _ = patched_copy(narrow)
    assert_same_step(step(patched), step(narrow))
    assert calls_of(patched, "fuse") == 2
    # Two layers, 14 tokens, two experts each, and 16 more floats of both gate and up.
    assert saved_bytes(patched_copy(wide)[0]) - saved_bytes(patched) == 2 * 14 * 2 * (2 * 16 * 4)


@pytest.mark.parametrize("family", ["gpt_oss", "kimi_linear"])
def test_the_report_lists_no_gate_or_recurrence_that_a_module_lacks(family):
    assert "\nleft: none\n" in ot.patch_report(patched_copy(tiny_model(family), fuse_head=True)[0])


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_experts_keep_their_other_implementations(implementation):
    model = tiny_model("mixtral", experts_implementation=implementation)
    patched, _ = patched_copy(model)
    assert_same_step(step(patched), step(model))
    assert ("experts has not run" in ot.patch_report(patched)) == (implementation == "eager")
