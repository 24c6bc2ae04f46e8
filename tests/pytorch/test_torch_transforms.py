"""The ops among PyTorch's compilers, tracers and modes."""

import pytest
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch_cases import close, torch

import opkiln as ok

F, ot = torch.nn.functional, ok.torch


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def ours(x, weight, target):
    return ot.cross_entropy(ot.gelu(ot.layer_norm(x, weight).T).T, target)


def theirs(x, weight, target):
    return F.cross_entropy(F.gelu(F.layer_norm(x, weight.shape, weight)), target)


def arguments(rows=3):
    x, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(rows, 5), (5,)])
    return x, weight, torch.tensor([1, -100, 4, 0, 2][:rows])


def agrees(function, reference=theirs, rows=3):
    inputs = arguments(rows)
    loss, expected = function(*inputs), reference(*inputs)
    close(loss, expected)
    close(torch.autograd.grad(loss, inputs[:2]), torch.autograd.grad(expected, inputs[:2]))


def test_inductor_compiles_the_ops_with_dynamic_shapes(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True)
    agrees(compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        agrees(compiled, rows=4)


def test_a_size_that_depends_on_data_compiles():
    def masked(x, weight, target):
        return ours(x[target >= 0], weight, target[target >= 0])

    agrees(torch.compile(masked, fullgraph=True, backend="aot_eager"), rows=5)


def test_a_compiled_function_follows_its_number_arguments():
    compiled = torch.compile(
        lambda x, alpha, dim: ot.softmax(ot.mul(ot.celu(x, alpha), alpha), dim),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    x = arguments()[0].detach()
    for alpha, dim in [(0.5, 0), (1.5, 1), (2, 1)]:
        close(compiled(x, alpha, dim), (F.celu(x, alpha) * alpha).softmax(dim))


def test_per_sample_gradients_compile():
    def per_sample(loss):
        return torch.vmap(torch.func.grad(loss, 1), (0, None, 0))

    x, weight, target = (tensor.detach() for tensor in arguments())
    batch = torch.stack([x, 2 - x]), weight, torch.stack([target, target.flip(0)])
    close(
        torch.compile(per_sample(ours), fullgraph=True, backend="aot_eager")(*batch),
        per_sample(theirs)(*batch),
    )


def test_a_backward_inside_a_compiled_function_runs():
    def step(x, weight, target):
        loss = torch.compiler.disable(ours)(x, weight, target)
        loss.backward()
        return weight.grad

    inputs = arguments()
    close(
        torch.compile(step, backend="aot_eager")(*inputs), torch.autograd.grad(theirs(*inputs), inputs[1])[0]
    )


def test_compiled_autograd_traces_an_eager_calls_backward():
    inputs = arguments()
    loss = ours(*inputs)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    close((inputs[0].grad, inputs[1].grad), torch.autograd.grad(theirs(*inputs), inputs[:2]))


def test_vmap_broadcasts_each_samples_operands_and_keeps_numbers():
    def gradients(ops):
        def total(x, weight):
            return ops.clip(ops.mul(x, weight), -1, 0.5).sin().sum()

        return torch.vmap(torch.func.grad(total, (0, 1)))(x, weight)

    x, weight = torch.randn(3, 3, 5, dtype=torch.float64), torch.randn(3, 5, dtype=torch.float64)
    close(gradients(ot), gradients(torch))


def test_export_keeps_the_ops_whole():
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return ours(*inputs)

    program = torch.export.export(Model(), arguments())
    called = [
        node.target for node in program.graph.nodes if getattr(node.target, "namespace", "") == "opkiln"
    ]
    assert {op._opname for op in called} == {"layer_norm", "gelu", "cross_entropy"}
    agrees(program.module())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_of_real_tensors_do_not_freeze_the_result():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, other = (arguments()[0].detach() for _ in range(2))
    close(make_fx(lambda x: ot.gelu(x))(x)(other), F.gelu(other))
    close(torch.jit.trace(lambda x: ot.gelu(x), x)(other), F.gelu(other))


def test_third_derivatives_are_pytorchs():
    def third(f):
        grad = torch.func.grad
        return torch.vmap(grad(grad(grad(f))))(torch.linspace(-2, 2, 5, dtype=torch.float64))

    close(third(ot.gelu), third(F.gelu))


def test_a_gradient_penalty_has_pytorchs_gradient():
    def penalised(loss):
        return lambda x, *rest: torch.autograd.grad(loss(x, *rest), x, create_graph=True)[0].square().sum()

    agrees(penalised(ours), penalised(theirs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant):
    inputs = arguments()
    checkpoint(ours, *inputs, use_reentrant=reentrant).backward()
    close((inputs[0].grad, inputs[1].grad), torch.autograd.grad(theirs(*inputs), inputs[:2]))


def test_selective_checkpointing_can_keep_an_ops_results():
    kept = []

    def policy(context, op, *args, **kwargs):
        kept.append(op.namespace)
        return CheckpointPolicy.MUST_SAVE if op.namespace == "opkiln" else CheckpointPolicy.PREFER_RECOMPUTE

    def contexts():
        return create_selective_checkpoint_contexts(policy)

    agrees(lambda *inputs: checkpoint(ours, *inputs, use_reentrant=False, context_fn=contexts))
    assert "opkiln" in kept


@pytest.mark.parametrize("compiled", [False, True])
def test_under_autocast_activations_stay_half_and_losses_are_float32(compiled):
    linear, x, target = torch.nn.Linear(5, 7), torch.randn(3, 5), torch.tensor([1, 6, 0])

    def run(ops):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = ops.silu(linear(x))
            return hidden, ops.cross_entropy(hidden, target)

    results = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(ot)
    assert [result.dtype for result in results] == [torch.bfloat16, torch.float32]
    close(results, run(F))
    grads = [torch.autograd.grad(loss, linear.weight) for _, loss in (results, run(F))]
    close(*grads, rtol=2**-6, atol=2**-9)  # each passes through two bfloat16 roundings


def spelled_out(x, weight, target):
    """Differentiating the forward mode of PyTorch's own layer_norm is wrong, and of log_softmax raises."""
    normed = (x - x.mean(1, keepdim=True)) * (x.var(1, correction=0, keepdim=True) + 1e-5).rsqrt()
    logits = F.gelu(normed * weight)
    return F.nll_loss(logits - logits.exp().sum(1, keepdim=True).log(), target)


def test_a_dual_tensor_carries_its_tangent():
    x, weight, target = arguments()
    tangent = torch.randn_like(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), tangent)
        found = [forward_ad.unpack_dual(f(dual, weight, target)).tangent for f in (ours, spelled_out)]
    close(*found)
    close(*(torch.autograd.grad(tangent, weight) for tangent in found))


@pytest.mark.parametrize(
    "transforms",
    [
        (torch.func.jacfwd,),
        (torch.func.hessian,),
        pytest.param((torch.func.jacfwd, torch.func.jacfwd), marks=pytest.mark.slow),
        pytest.param((torch.func.jacfwd, torch.func.jacrev), marks=pytest.mark.slow),
        pytest.param((torch.func.hessian, torch.func.jacfwd), marks=pytest.mark.slow),
    ],
    ids=lambda transforms: "-".join(transform.__name__ for transform in transforms),
)
def test_forward_mode_is_pytorchs(transforms):
    found, given = [], arguments()
    for f in (ours, spelled_out):
        for transform in transforms:
            f = transform(f, argnums=(0, 1))
        found.append(f(*given))
    close(*found)


def test_forward_mode_compiles():
    x, weight, target = (tensor.detach() for tensor in arguments())

    def pushed(f):
        return torch.func.jvp(lambda x: f(x, weight, target), (x,), (x.cos(),))

    close(torch.compile(pushed, fullgraph=True, backend="aot_eager")(ours), pushed(theirs))


def test_a_tensor_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    x = arguments()[0].detach()
    y = ot.gelu(x.as_subclass(Tagged))
    assert type(y) is Tagged
    close(y.as_subclass(torch.Tensor), F.gelu(x))
