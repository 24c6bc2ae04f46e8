"""Tiny language models of any family of `transformers`, and their comparison with a patched copy."""

import copy
import re

import pytest
from torch_cases import torch

import opkiln as ok

transformers = pytest.importorskip("transformers")

VOCABULARY = 96
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size",
    48: "intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim intermediate_size_mlp "
    "dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank "
    "kv_lora_rank expert_ffn_hidden_size moe_shared_expert_intermediate_size head_dim v_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input mamba_d_state state_size "
    "mamba_chunk_size chunk_size linear_key_head_dim linear_value_head_dim linear_head_dim ssm_state_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads zero_expert_num",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads "
    "decoder_attention_heads num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads "
    "linear_num_value_heads linear_num_heads num_experts_per_token",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id bos_token_id eos_token_id num_kv_shared_layers",
}


# What the sizes above leave inconsistent, too large, or with no recurrence in its two layers.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_FAMILIES = {
    "mamba2": {"num_heads": 4, "n_groups": 2},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2},
    "recurrent_gemma": {"lru_width": 32, "block_types": ["recurrent", "attention"]},
    "xlstm": {"hidden_size": 128, "num_heads": 8, "num_blocks": 2, "qk_dim_factor": 0.5},
    "zamba": {
        "num_hidden_layers": 6,
        "attn_layer_period": 2,
        "attn_layer_offset": 0,
        "tie_word_embeddings": False,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    **dict.fromkeys(["granitemoehybrid", "qwen3_next", "kimi_linear"], _HYBRID),
    "qwen3_5_text": {"linear_num_value_heads": 4, **_HYBRID},
}


def _tiny_settings(default):
    names = vars(default).keys() | default.attribute_map.keys()
    settings = {name: size for size, group in _SIZES.items() for name in group.split() if name in names}
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    if "is_decoder" in names:
        settings["is_decoder"] = True
    for name in default.sub_configs:
        if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
            settings[name] = {"model_type": part.model_type, **_tiny_settings(part)}
    return settings


def tiny_config(family, **settings):
    cls = transformers.CONFIG_MAPPING[family]
    return cls(**_tiny_settings(cls()) | _FAMILIES.get(family, {}) | settings)


def tiny_model(family, **settings):
    """In training mode, and with no weight at its initial value, which might hide a wrong form."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config(family, **settings), dtype=torch.float32
    )
    with torch.no_grad():
        for param in model.parameters():
            param += 0.15 * torch.randn_like(param)
    return model.train()


def batch(device="cpu"):
    tokens = torch.randint(1, VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(1))
    tokens, labels = tokens.to(device), tokens.to(device, copy=True)
    labels[0, :3] = -100
    return {"input_ids": tokens, "labels": labels, "use_cache": False}


def step(model, autocast=False, **inputs):
    """The output, and the gradients by name."""
    torch.manual_seed(2)
    model.zero_grad()
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        output = model(**batch(model.device) | inputs)
    output.loss.backward()
    return output, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_near(found, expected, tolerance, floor=0.0):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    error, size = (found - expected).double().norm(), max(expected.double().norm(), floor)
    assert error <= tolerance * size, f"the relative error is {error / size:.2g}, in shape {found.shape}"


def assert_same_step(found, expected, tolerance=1e-4):
    (output, gradients), (stock_output, stock_gradients) = found, expected
    assert_near(output.loss, stock_output.loss, tolerance / 10)
    assert list(output.keys()) == list(stock_output.keys())
    assert_near(output.logits, stock_output.logits, tolerance)
    assert gradients.keys() == stock_gradients.keys()
    largest = max(gradient.norm() for gradient in stock_gradients.values())
    for name, gradient in gradients.items():  # one that is 0 in exact arithmetic is only noise
        assert_near(gradient, stock_gradients[name], tolerance, floor=largest / 100)


def patched_copy(model, **options):
    patched = copy.deepcopy(model)
    return patched, ok.torch.patch(patched, **options)


def has_fallen_back(model):
    return not ok.torch.patch_report(model).endswith("calls that fell back: none")


def calls_of(model, op):
    """As the report counts them. The model's own row repeats its head's."""
    rows = [row for row in ok.torch.patch_report(model).splitlines() if "(the model)" not in row]
    return sum(map(int, re.findall(rf": {op}, (\d+) call", "".join(rows))))


def saved_bytes(model, **inputs):
    """Of what a forward saves for its backward, without the params."""
    params, storages = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(**batch() | inputs)
    return sum(storage.nbytes() for address, storage in storages.items() if address not in params)
