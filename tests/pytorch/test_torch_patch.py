"""A patched model is the model that it was."""

import copy
import io
import pickle

import pytest
from torch_cases import close, torch

import opkiln as ok

nn, patch = torch.nn, ok.torch.patch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def is_fused(y):
    return type(y.grad_fn).__name__.startswith("Opkiln")


def behaves_as_before(module, x, fused=True):
    for param in module.parameters():
        nn.init.normal_(param)
    original = copy.deepcopy(module)
    assert patch(module)
    x = x.requires_grad_()
    y, expected = module(x), original(x)
    assert is_fused(y) == fused
    close(y, expected)
    grad = torch.randn_like(y)
    close(
        torch.autograd.grad(y, [x, *module.parameters()], grad),
        torch.autograd.grad(expected, [x, *original.parameters()], grad),
    )


QUICK = [nn.GELU("tanh"), nn.ELU(0.5), nn.PReLU(6), nn.LayerNorm(6, 0.1), nn.RMSNorm(6), nn.Softplus(2)]
OTHERS = [
    *(
        nn.CELU(0.5),
        nn.GELU(),
        nn.Hardsigmoid(),
        nn.Hardswish(),
        nn.LeakyReLU(0.2),
        nn.LogSigmoid(),
        nn.Mish(),
    ),
    *(nn.ReLU6(), nn.SELU(), nn.SiLU(), nn.Softsign(), nn.PReLU()),
    *(nn.LayerNorm(6, bias=False), nn.LayerNorm(6, elementwise_affine=False), nn.RMSNorm(6, 0.1, False)),
]


@pytest.mark.parametrize(
    "module", [*QUICK, *(pytest.param(m, marks=pytest.mark.slow) for m in OTHERS)], ids=str
)
def test_a_module_of_torch_nn_keeps_its_values_and_gradients(module):
    behaves_as_before(copy.deepcopy(module), 4 * torch.randn(5, 6))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_has_pytorchs_default_eps(dtype):
    module, x = nn.RMSNorm(6, dtype=dtype), (torch.randn(5, 6) * 3e-4).to(dtype)
    expected = module(x)
    patch(module)
    close(module(x), expected)


def with_own_forward():
    module = nn.SiLU()
    module.forward = torch.abs
    return module


class Doubled(nn.SiLU):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "module",
    [nn.SiLU(inplace=True), nn.Softplus(threshold=2), nn.LayerNorm([2, 3]), Doubled(), with_own_forward()],
    ids=["inplace", "threshold", "two_dims", "subclass", "own_forward"],
)
def test_what_no_op_matches_is_left_alone(module):
    cls = type(module)
    assert patch(module) == {}
    assert type(module) is cls


class ReLUSquaredActivation(nn.Module):
    def forward(self, x):
        return x.relu().square()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Sigmoid, nn.Tanh, ReLUSquaredActivation])
def test_an_activation_that_saves_only_its_result_goes_on_doing_so(activation):
    """An op would save the input too, which costs memory and forbids a residual in place."""
    module, x = activation(), torch.randn(3, 4, requires_grad=True)
    expected = torch.autograd.grad((x + module(x)).sum(), x)
    assert patch(module) == {}
    h = x.clone()
    h += module(h)
    close(torch.autograd.grad(h.sum(), x), expected)


def test_a_small_call_without_gradients_goes_to_pytorchs_kernel():
    module = nn.SiLU()
    patch(module)
    with torch.no_grad():
        module(torch.ones(8)), module(torch.ones(1 << 16))
    assert "silu, 1 call\n" in ok.torch.patch_report(module)


def test_a_class_whose_forward_was_replaced_is_left_alone(monkeypatch):
    monkeypatch.setattr(nn.SiLU, "forward", lambda self, x: x)
    assert patch(nn.SiLU()) == {}


def test_an_input_that_the_op_would_treat_otherwise_goes_to_the_original():
    behaves_as_before(nn.Softplus(), torch.tensor([21.0], dtype=torch.float64), fused=False)
    behaves_as_before(nn.Softsign(), torch.randn(3, dtype=torch.complex64), fused=False)
    relu, norm = nn.ReLU6(), nn.LayerNorm(6, elementwise_affine=False)
    patch(nn.Sequential(relu, norm))
    close(relu(torch.tensor([-1, 2])), torch.tensor([0, 2]))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        norm(torch.ones(5, 4))
    relu.inplace, x = True, torch.tensor([-1.0])
    assert relu(x) is x


def small_model():
    shared = nn.GELU("tanh")
    return nn.Sequential(nn.Linear(6, 6), shared, nn.LayerNorm(6), nn.Sequential(shared, nn.Dropout(0)))


def test_params_hooks_and_sharing_stay():
    model, calls = small_model(), []
    model[2].register_forward_hook(lambda *_: calls.append("hook"))
    before = model.state_dict(keep_vars=True)
    assert patch(model) == {"1": "gelu", "2": "layer_norm", "3.0": "gelu"}
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    assert model[1] is model[3][0] and isinstance(model[2], nn.LayerNorm)
    assert is_fused(model(torch.randn(5, 6))) and calls == ["hook"]
    assert patch(model) == {}


def test_a_patched_model_can_be_copied_pickled_and_compiled():
    model, x = small_model(), torch.randn(5, 6)
    expected = model(x)
    patch(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert is_fused(other(x))
        close(other(x), expected)
    graphs = []
    compiled = torch.compile(
        model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    close(compiled(x), expected)
    assert graphs[0].count("torch.ops.opkiln.") == 3


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match=r"patch: model must be a torch\.nn\.Module, got list"):
        patch([nn.ReLU()])


def test_unpatch_restores_every_class():
    model, x = small_model(), torch.randn(5, 6)
    classes, expected = [type(module) for module in model.modules()], model(x)
    swapped = patch(model)
    for patched in (pickle.loads(pickle.dumps(model)), model):
        assert ok.torch.unpatch(patched) == swapped
        assert [type(module) for module in patched.modules()] == classes
        assert torch.equal(patched(x), expected)
    assert ok.torch.unpatch(model) == {}
    assert patch(model) == swapped


def test_unpatch_keeps_a_parametrization_that_came_after_patch():
    norm, x = nn.LayerNorm(6), torch.randn(5, 6)
    patch(norm)
    nn.utils.parametrize.register_parametrization(norm, "weight", nn.Sigmoid())
    expected = norm(x)
    assert ok.torch.unpatch(norm) == {"": "layer_norm"}
    assert is_fused(expected) and not is_fused(norm(x))
    close(norm(x), expected)


def test_fx_traces_a_patched_model():
    model, x = small_model(), torch.randn(5, 6)
    expected = model(x)
    patch(model)
    close(torch.fx.symbolic_trace(model)(x), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_patched_model_exports_to_onnx(dynamo):
    reference = pytest.importorskip("onnx.reference")
    model, x = small_model().eval(), torch.randn(5, 6)
    expected = model(x).detach()
    patch(model)
    if dynamo:
        pytest.importorskip("onnxscript")
        exported = torch.onnx.export(model, (x,), input_names=["x"]).model_proto.SerializeToString()
    else:
        torch.onnx.export(model, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
        exported = file.getvalue()
    (y,) = reference.ReferenceEvaluator(exported).run(None, {"x": x.numpy()})
    close(torch.from_numpy(y), expected)
    assert is_fused(model(x))


def logits_and_gradients(model, tokens):
    logits = model(tokens).logits
    loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    return logits.detach(), torch.cat(
        [grad.flatten() for grad in torch.autograd.grad(loss, model.parameters())]
    )


def check_language_model(model, expected_ops):
    """Within float32 rounding: no further from the model in float64 than twice what the unpatched one is."""
    tokens = torch.randint(model.config.vocab_size, (2, 12))
    exact = logits_and_gradients(model.eval().double(), tokens)

    def errors():
        found = logits_and_gradients(model.float(), tokens)
        return [((a - b).norm() / b.norm()).item() for a, b in zip(found, exact, strict=True)]

    unpatched = errors()
    assert sorted(patch(model).values()) == sorted(expected_ops)
    patched = errors()
    print(f"relative errors of the logits and the gradients: {patched} patched, {unpatched} unpatched")
    assert patched != unpatched
    assert all(ours <= 2 * theirs for ours, theirs in zip(patched, unpatched, strict=True))


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def gpt2_ops(layers):
    return ["gelu"] * layers + ["layer_norm"] * (2 * layers + 1) + ["cross_entropy"]


def llama_ops(layers):
    return ["silu", "swiglu", "rope"] * layers + ["rms_norm"] * (2 * layers + 1) + ["cross_entropy"]


def randomised(model):
    for param in model.parameters():
        nn.init.normal_(param, std=0.3)
    return model


def test_a_tiny_gpt2_keeps_its_logits_and_gradients(transformers):
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    check_language_model(randomised(transformers.GPT2LMHeadModel(config)), gpt2_ops(2))


def test_a_tiny_llama_keeps_its_logits_and_gradients(transformers):
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2
    )
    check_language_model(randomised(transformers.LlamaForCausalLM(config)), llama_ops(2))


def test_llamas_norm_still_rounds_float64_to_float32(transformers):
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    behaves_as_before(LlamaRMSNorm(6).double(), torch.randn(5, 6).double(), fused=False)


@pytest.mark.parametrize(
    "name",
    [
        "gelu",
        "gelu_python",
        "gelu_pytorch_tanh",
        "gelu_new",
        "silu",
        "quick_gelu",
        pytest.param("xielu", marks=pytest.mark.slow),
    ],
)
def test_an_activation_of_transformers_keeps_its_values_and_gradients(transformers, name):
    from transformers.activations import ACT2FN

    behaves_as_before(ACT2FN[name].float(), 2 * torch.randn(5, 6))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ops"),
    [("distilbert/distilgpt2", gpt2_ops(6)), ("HuggingFaceTB/SmolLM2-135M-Instruct", llama_ops(30))],
    ids=["distilgpt2", "SmolLM2"],
)
def test_a_pretrained_model_keeps_its_logits_and_gradients(transformers, name, ops):
    check_language_model(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ops)
