"""A patched language model trains, generates and saves as the stock one does."""

import copy
import inspect
import json
import pickle
import pickletools
import sys

import pytest
from language_models import (
    VOCABULARY,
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
from torch.autograd import forward_ad
from torch_cases import torch

import opkiln as ok

nn, ot = torch.nn, ok.torch
HEAD = {"cross_entropy", "linear_cross_entropy"}
LLAMA = {"rms_norm", "swiglu", "silu", "rope"}
GEMMA = {"rms_norm", "geglu", "gelu", "rope"}
FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "olmo2"], LLAMA),
    **dict.fromkeys(["gemma2", "gemma3_text"], GEMMA),
    "phi3": {"rms_norm", "packed_glu", "silu", "rope"},
    "gpt_neox": {"layer_norm", "gelu", "rope"},
    "gpt2": {"layer_norm", "gelu"},
}


@pytest.fixture
def llama():
    return tiny_model("llama", tie_word_embeddings=True)


def check_fused_head(model, is_fused=True, **inputs):
    patched, _ = patched_copy(model, fuse_head=True)
    found = step(patched, **inputs)
    assert_same_step(found, step(model, **inputs))
    assert calls_of(patched, "linear_cross_entropy") == is_fused
    return ot.patch_report(patched)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_keeps_its_logits_loss_and_gradients(family):
    model = tiny_model(family)
    expected = step(model)
    patched, swapped = patched_copy(model)
    found = step(patched)
    assert type(found[0].logits) is torch.Tensor
    assert_same_step(found, expected)

    swapped |= ot.patch(patched, fuse_head=True)
    found = step(patched)
    assert calls_of(patched, "linear_cross_entropy") == 1
    assert_same_step(found, expected)
    assert set(swapped.values()) == FAMILIES[family] | HEAD
    assert all(name in swapped for name, m in model.named_modules() if "Norm" in type(m).__name__)
    assert not has_fallen_back(patched)

    assert ot.unpatch(patched) == swapped
    assert [type(m) for m in patched.modules()] == [type(m) for m in model.modules()]
    assert torch.equal(step(patched)[0].logits, expected[0].logits)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_keeps_its_loss_and_gradients_on_a_gpu(family, autocast):
    model = tiny_model(family).cuda()
    patched, _ = patched_copy(model, fuse_head=True)
    assert_same_step(step(patched, autocast), step(model, autocast), tolerance=0.1 if autocast else 1e-4)
    assert not has_fallen_back(patched)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("llama", torch.bfloat16),
        pytest.param("llama", torch.float32, marks=pytest.mark.slow),
        pytest.param("gemma2", torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("gpt2", torch.float32, marks=pytest.mark.slow),
    ],
)
def test_everything_is_fused_under_autocast(family, dtype):
    model = tiny_model(family).to(dtype)
    patched, _ = patched_copy(model, fuse_head=True)
    assert_same_step(step(patched, autocast=True), step(model, autocast=True), tolerance=0.1)
    assert not has_fallen_back(patched)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 0.7}),
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {"logit_scale": 0.4}),
        ("phi", {}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ],
    ids=["soft_cap", "divided", "multiplied", "bias", "router_loss"],
)
def test_the_fused_head_follows_what_the_model_does_to_its_logits(family, settings):
    check_fused_head(tiny_model(family, **settings))


@pytest.mark.parametrize(
    "inputs",
    [
        {"num_items_in_batch": 23},
        {"num_items_in_batch": torch.tensor(23)},
        {"shift_labels": torch.arange(14).view(2, 7), "ignore_index": 3},
    ],
    ids=["count", "count_tensor", "shift_labels"],
)
def test_the_arguments_of_the_loss_are_followed(llama, inputs):
    check_fused_head(llama, **inputs)
    assert_same_step(step(patched_copy(llama)[0], **inputs), step(llama, **inputs))


def test_logits_are_plain_without_labels(llama):
    patched, _ = patched_copy(llama, fuse_head=True)
    logits = patched(batch()["input_ids"]).logits
    assert type(logits) is torch.Tensor
    assert_near(logits, llama(**batch()).logits, 1e-5)
    assert_near(patched.lm_head(torch.ones(32)), llama.lm_head(torch.ones(32)), 0)


def test_a_hook_on_the_head_gets_the_logits(llama):
    llama.lm_head.register_forward_hook(
        lambda module, x, y: y.clamp(max=0.1) if type(y) is torch.Tensor else 0
    )
    assert "it has hooks" in check_fused_head(llama, is_fused=False)


def test_a_loss_function_of_the_users_is_kept(llama):
    def squares(logits, **_):
        return logits.square().mean()

    patched, _ = patched_copy(llama, fuse_head=True)
    llama.loss_function = patched.loss_function = squares
    assert_same_step(step(patched), step(llama))
    assert "the model reads the logits with square" in check_fused_head(llama, is_fused=False)


def with_code_after_its_head(change):
    class Model(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, **options):
            logits = change(self.lm_head(self.model(input_ids, **options).last_hidden_state))
            loss = self.loss_function(logits, labels, VOCABULARY)
            return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)

    model = tiny_model("llama")
    model.__class__ = Model
    return model


def masked_in_place(logits, alias=lambda z: z):
    alias(logits)[..., 0] = -5
    return logits


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda z: 3 * (0.2 * z.float()).tanh() / 2, True),
        (lambda z: (z / 2 + torch.arange(96.0).sin()).to(z.device)[:, :, :].contiguous(), True),
        (lambda z: z + torch.arange(7.0)[:, None], False),
        (lambda z: z.tanh() + torch.arange(96.0).sin(), False),
        (lambda z: z.tanh().tanh(), False),
        (lambda z: masked_in_place(z, lambda z: z.view(-1, VOCABULARY)[2:]), False),
        (lambda z: masked_in_place(z, lambda z: z.view(14, -1)).view(2, 7, VOCABULARY), False),
        (lambda z: [z * 2, masked_in_place(z)][0], True),
        (lambda z: z * -2, False),
        (lambda z: 2 / (z + 30), False),
        (lambda z: torch.div(z, 2, rounding_mode="floor") + z, False),
        (lambda z: z.mul_(2), False),
        (masked_in_place, False),
        (lambda z: masked_in_place(z, lambda z: z.float().contiguous()), False),
    ],
)
def test_any_code_between_the_head_and_the_loss_is_right(change, is_fused):
    check_fused_head(with_code_after_its_head(change), is_fused)


class Tripled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x * 3)


class TripledGradient(Tripled):
    forward = staticmethod(lambda ctx, x: x.clone())


@pytest.mark.parametrize("function", [Tripled, TripledGradient])
def test_logits_that_go_to_an_autograd_function_keep_their_gradient(function):
    check_fused_head(with_code_after_its_head(lambda z: function.apply(2 * z.tanh()) / 2), is_fused=False)


@pytest.mark.parametrize("transform", ["grad", "dual", pytest.param("hessian", marks=pytest.mark.slow)])
def test_the_logits_are_made_under_torch_func_and_in_forward_mode(transform):
    model = tiny_model("llama", num_hidden_layers=1, attn_implementation="eager")
    patched, _ = patched_copy(model, fuse_head=True)
    inputs, weight = batch(), model.model.norm.weight.detach()

    def derivative(model):
        def loss(weight):
            return torch.func.functional_call(model, {"model.norm.weight": weight}, (), inputs).loss

        if transform != "dual":
            return getattr(torch.func, transform)(loss)(weight)
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(loss(forward_ad.make_dual(weight, weight))).tangent

    assert_near(derivative(patched), derivative(model), 1e-4)
    assert "under torch.func or in forward mode" in ot.patch_report(patched)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(llama, reentrant):
    llama.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_fused_head(llama)


def test_a_frozen_head_and_a_frozen_trunk():
    for frozen in ("lm_head", "model"):
        model = tiny_model("llama", tie_word_embeddings=False)
        getattr(model, frozen).requires_grad_(False)
        check_fused_head(model)


def test_a_layer_saves_only_what_is_costly_to_make_again():
    one, two = (patched_copy(tiny_model("llama", num_hidden_layers=n))[0] for n in (1, 2))
    # Each norm's input and result, attention's q, k, v and result, then gate and up; and a few per row.
    assert (saved_bytes(two) - saved_bytes(one)) / (14 * 4) <= 8 * 32 + 2 * 48 + 4


def test_other_models_of_the_family_are_untouched(llama):
    expected, home = llama(**batch()), vars(sys.modules[type(llama).__module__])
    before = dict(home)
    patched_copy(llama, fuse_head=True)
    assert all(home[name] is value for name, value in before.items())
    assert torch.equal(llama(**batch()).logits, expected.logits)


def test_a_rotation_that_is_replaced_later_is_called(llama, monkeypatch):
    patched, _ = patched_copy(llama)
    monkeypatch.setattr(
        sys.modules[type(llama).__module__], "apply_rotary_pos_emb", lambda q, k, c, s: (q, k)
    )
    assert_same_step(step(patched), step(llama))
    assert "apply_rotary_pos_emb: it was replaced" in ot.patch_report(patched)


def test_tables_that_rope_cannot_take_go_to_the_original(llama):
    stock = llama.model.layers[0].self_attn
    patched, x = patched_copy(stock)[0], torch.randn(1, 5, 32)
    cos, sin = torch.randn(2, 1, 5, 8).repeat(1, 1, 1, 2)

    def check(reason):
        assert_near(patched(x, (cos, sin))[0], stock(x, (cos, sin))[0], 1e-5)
        assert reason in ot.patch_report(patched)

    check("fell back: none")
    sin[0, 3, 9] += 1
    check("have different angles")
    cos.requires_grad_()
    check("the tables are trained")
    with torch.inference_mode():
        x, (cos, sin) = torch.randn(128, 8, 32), torch.randn(2, 1, 8, 8).repeat(1, 1, 1, 2)
        check("rope, 2 calls")
        cos = torch.randn(1, 8, 16)
        check("2 (the model) (LlamaAttention): apply_rotary_pos_emb: the two elements")


def test_all_layers_share_one_comparison_of_each_table(llama):
    patched, _ = patched_copy(llama)
    with torch.profiler.profile() as profile:
        patched(**batch())
    assert [event.name for event in profile.events()].count("aten::equal") == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_generate(llama, mode):
    patched, _ = patched_copy(llama.eval(), fuse_head=True)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    with mode():
        assert torch.equal(*(model.generate(batch()["input_ids"], **options) for model in (patched, llama)))
    assert not has_fallen_back(patched)


def test_saving_copying_and_pickling(llama, tmp_path):
    patched, swapped = patched_copy(llama, fuse_head=True)
    assert inspect.signature(patched.forward) == inspect.signature(llama.forward)
    patched.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(**batch()).logits, llama(**batch()).logits)
    for other in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert other.lm_head.weight is other.model.embed_tokens.weight
        assert torch.equal(other(**batch()).loss, patched(**batch()).loss)
        assert ot.unpatch(other) == swapped


def test_a_pickle_names_nothing_private_of_ours(llama):
    stored = pickle.dumps(patched_copy(llama, fuse_head=True)[0], protocol=2)
    names = {name for code, name, _ in pickletools.genops(stored) if code.name == "GLOBAL"}
    assert {name for name in names if "opkiln" in name} == {"opkiln.torch unpickle_patched"}


def test_hidden_states_are_still_recorded(llama):
    found, expected = (
        m(**batch(), output_hidden_states=True) for m in (patched_copy(llama, fuse_head=True)[0], llama)
    )
    assert_near(torch.stack(found.hidden_states), torch.stack(expected.hidden_states), 1e-5)


@pytest.mark.parametrize(
    ("family", "backend"), [("gemma2", "eager"), pytest.param("llama", "inductor", marks=pytest.mark.slow)]
)
def test_torch_compile_makes_one_graph(family, backend):
    model = tiny_model(family, num_hidden_layers=1)
    patched, _ = patched_copy(model, fuse_head=True)
    patched.compile(fullgraph=True, backend=backend)
    found = step(patched)
    assert found[0].logits.computed is None
    assert_same_step(found, step(model))


@pytest.mark.slow
def test_the_head_stays_fused_across_a_graph_break():
    def capped(logits):
        logits = logits / 3
        torch._dynamo.graph_break()
        return logits.tanh() * 3

    model = with_code_after_its_head(capped)
    patched, _ = patched_copy(model, fuse_head=True)
    patched.compile(backend="aot_eager")
    found = step(patched)
    assert found[0].logits.computed is None
    assert_same_step(found, step(model))


@pytest.mark.parametrize(
    ("options", "patch_first", "is_fused"),
    [
        ({"target_modules": "all-linear", "lora_dropout": 0.1}, False, True),
        ({"target_modules": "all-linear"}, True, True),
        ({"target_modules": ["up_proj"], "modules_to_save": ["lm_head"]}, True, True),
        ({"target_modules": ["up_proj"], "modules_to_save": ["lm_head"]}, False, True),
        ({"target_modules": ["lm_head"]}, False, False),
        ({"target_modules": ["lm_head"]}, True, False),
    ],
)
def test_lora(options, patch_first, is_fused):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(3)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)

    stock, model = adapted(tiny_model("llama")), tiny_model("llama")
    if patch_first:
        ot.patch(model, fuse_head=True)
    model = adapted(model)
    ot.patch(model, fuse_head=True)
    found = step(model)
    assert_same_step(found, step(stock))
    assert calls_of(model, "linear_cross_entropy") == is_fused
    assert is_fused or "head" in ot.patch_report(model).partition("left")[2]
    assert_near(*(m.merge_and_unload().eval()(**batch()).logits for m in (model, stock)), 1e-4)


def test_trainer_with_accumulation_and_evaluation(llama, tmp_path):
    pytest.importorskip("accelerate")
    rows = torch.randint(1, VOCABULARY, (8, 7))
    data = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(7) < n % 5, -100)}
        for n, row in enumerate(rows)
    ]

    def history(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=3,
            learning_rate=0.1,
            optim="sgd",
            logging_steps=1,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        steps = [[float(log["loss"]), float(log["grad_norm"])] for log in trainer.state.log_history[:3]]
        return torch.tensor(steps), torch.from_numpy(trainer.predict(data).predictions)

    patched, _ = patched_copy(llama, fuse_head=True)
    for found, expected in zip(history(patched), history(llama), strict=True):
        assert_near(found, expected, 1e-3)
    assert not has_fallen_back(patched)
