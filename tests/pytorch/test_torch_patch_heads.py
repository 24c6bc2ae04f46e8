"""A fused head's logits are made only if they are read, and are then those of the stock model."""

import copy
import pickle

import pytest
from language_models import (
    assert_near,
    assert_same_step,
    batch,
    calls_of,
    has_fallen_back,
    patched_copy,
    step,
    tiny_config,
    tiny_model,
    transformers,
)
from torch_cases import close, torch
from trl_trainers import trl_trainer

import opkiln as ok

F, ot = torch.nn.functional, ok.torch


@pytest.fixture
def models():
    stock = tiny_model("llama", num_hidden_layers=1, tie_word_embeddings=True)
    return patched_copy(stock, fuse_head=True)[0], stock


def were_read(model):
    return "read the logits" in ot.patch_report(model)


def gradients(model, loss):
    return torch.autograd.grad(loss, [*model.parameters()])


@pytest.mark.parametrize(
    "read",
    [
        lambda z: z[..., :-1, :].contiguous().softmax(-1),
        lambda z: z[1, 2:, 5:9],
        lambda z: z.float().view(2, -1),
        lambda z: torch.cat([z, z]),
        lambda z: torch.from_numpy(z.detach().numpy()),
        lambda z: pickle.loads(pickle.dumps(z)),
    ],
)
def test_a_trainer_may_read_the_logits(models, read):
    outputs = [model(**batch()) for model in models]
    assert not were_read(models[0])
    with torch.no_grad():
        close(*[read(output[1]) for output in outputs], rtol=1e-4, atol=1e-5)
    assert were_read(models[0]) and not has_fallen_back(models[0])


@pytest.mark.parametrize(
    "second",
    [
        lambda z: z.logsumexp(-1).square().mean(),
        lambda z: ot.cross_entropy(z, torch.arange(14).view(2, 7), dim=-1),
        lambda z: F.cross_entropy(z[:, 1:].reshape(-1, 96), torch.arange(12), label_smoothing=0.1),
        lambda z: F.cross_entropy(z.view(-1, 96), torch.arange(14), torch.arange(96.0)),
    ],
)
def test_a_second_loss_on_the_logits_has_its_gradient(models, second):
    def both(model):
        output = model(**batch())
        return gradients(model, output.loss + second(output.logits))

    close(*map(both, models), rtol=1e-3, atol=1e-5)


def test_logits_that_a_metric_read_first_keep_their_gradient(models):
    def after_a_metric(model):
        logits = model(**batch()).logits
        with torch.inference_mode():
            logits.argmax(-1)
        return gradients(model, logits.square().mean())

    close(*map(after_a_metric, models), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_makes_logits_only_if_it_reads_them(models, mode):
    with mode():
        found, expected = (model.eval()(**batch()) for model in models)
    assert_near(found.loss, expected.loss, 1e-5)
    assert calls_of(models[0], "linear_cross_entropy") == 1 and not were_read(models[0])
    assert_near(found.logits, expected.logits, 1e-5)
    assert not found.logits.requires_grad


@pytest.mark.parametrize(
    "change",
    [
        lambda model: ot.optim.SGD(model.parameters(), 0.1).step(),
        lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
        lambda model: model.lm_head.weight.data.mul_(2),
        lambda model: model.lm_head.weight.detach()[3, 3].zero_(),
    ],
)
def test_reading_logits_after_the_weights_have_changed_raises(models, change):
    output, _ = step(models[0])
    change(models[0])
    assert output.logits.shape == (2, 7, 96)
    for read in (torch.sum, lambda z: F.cross_entropy(z.view(14, 96), torch.arange(14))):
        with pytest.raises(RuntimeError, match="has changed or been freed since the forward"):
            read(output.logits)


def test_a_cast_by_accelerate_is_no_reading(models):
    convert = pytest.importorskip("accelerate.utils").convert_to_fp32
    found, expected = (convert(step(model, autocast=True)[0]) for model in models)
    assert not were_read(models[0])
    assert_near(found.logits, expected.logits, 0.05)


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}], ids=str)
def test_ddps_look_at_the_outputs_is_no_reading(models, options):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for weight in (0, 1):
            copies = copy.deepcopy(models)
            for model in copies:
                output = (wrapper := torch.nn.parallel.DistributedDataParallel(model, **options))(**batch())
                (output.loss + (weight and output.logits[:, 1:].square().mean())).backward()
                del wrapper
            assert were_read(copies[0]) == weight
            close(*[[param.grad for param in model.parameters()] for model in copies], rtol=1e-3, atol=1e-5)
    finally:
        torch.distributed.destroy_process_group()


def test_the_report_says_that_a_trainer_went_round_the_head(models):
    patched = models[0]
    patched.model(batch()["input_ids"])
    assert "lm_head has not run: its model was never called with labels" in ot.patch_report(patched)
    assert calls_of(patched, "linear_cross_entropy") == 0
    step(patched)
    assert "has not run" not in ot.patch_report(patched)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"), [("SFT", {}), ("SFT", {"loss_type": "nll"}), ("DPO", {}), ("GRPO", {})], ids=str
)
def test_trls_trainers_take_stocks_steps_and_the_report_says_what_ran(models, kind, settings, tmp_path):
    settings = settings | {
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_steps": 3,
        "per_device_train_batch_size": 2,
    }
    settings |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    start, moves = torch.nn.utils.parameters_to_vector(models[1].parameters()), []
    for model in models:
        trl_trainer(kind, model, tmp_path, **settings).train()
        moves.append(torch.nn.utils.parameters_to_vector(model.parameters()) - start)
    assert moves[1].norm() > 0
    assert_near(*moves, 1e-3)
    print(report := ot.patch_report(models[0]))
    assert all(calls_of(models[0], op) for op in ("rms_norm", "swiglu", "rope"))
    assert bool(calls_of(models[0], "linear_cross_entropy")) != ("lm_head has not run" in report)


T5 = {"d_kv": 4, "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0, "num_decoder_layers": 1}


@pytest.mark.parametrize(
    ("kind", "family", "settings", "ops"),
    [
        ("MaskedLM", "bert", {"is_decoder": False}, []),
        ("Seq2SeqLM", "t5", T5, ["geglu"]),
        ("Seq2SeqLM", "bart", {"encoder_layers": 1, "encoder_attention_heads": 2}, []),
        pytest.param("MaskedLM", "modernbert", {}, [], marks=pytest.mark.slow),
        pytest.param("MaskedLM", "esm", {"is_decoder": False}, [], marks=pytest.mark.slow),
    ],
)
def test_masked_and_sequence_to_sequence_heads_are_fused(kind, family, settings, ops):
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(tiny_config(family, **settings))
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.randn_like(tensor)
    patched, _ = patched_copy(model, fuse_head=True)
    assert_same_step(step(patched), step(model), 1e-3)
    assert all(calls_of(patched, op) for op in ["linear_cross_entropy", *ops])
    assert not has_fallen_back(patched)
    step(loaded := pickle.loads(pickle.dumps(patched)))
    assert calls_of(loaded, "linear_cross_entropy") == 1


def test_t5s_cast_to_a_wider_projection_is_kept():
    stock = transformers.models.t5.modeling_t5.T5DenseGatedActDense(tiny_config("t5", **T5)).eval().bfloat16()
    stock.wo.float()
    patched, x = patched_copy(stock)[0], torch.randn(5, 32).bfloat16()
    assert_near(patched(x), stock(x), 0.05)
    assert "its wo has another dtype" in ot.patch_report(patched)
