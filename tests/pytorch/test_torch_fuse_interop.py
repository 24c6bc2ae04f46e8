"""A fused function with the rest of PyTorch, and its schema with the generator."""

import pytest
from fuse_checks import F, agree, fuse, normal, torch

import opkiln_tool

checkpointing = pytest.importorskip("torch.utils.checkpoint")


def gated(x, weight, slope=0.5):
    centred = x - x.mean(-1, keepdim=True)
    return torch.tanh(slope * centred) * centred * weight


class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(normal(8))

    def forward(self, x):
        return gated(x, self.weight)


class Method(Gate):
    forward = fuse(Gate.forward)


FUSED = fuse(gated)


def calls_in(graph):
    names = [str(node.target) for node in graph.nodes if node.op == "call_function"]
    return [name for name in names if "getitem" not in name and "detach" not in name]


def test_a_call_runs_no_arithmetic_of_pytorchs_even_under_a_mode_or_with_the_compiler_off():
    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.namespace)
            return function(*args, **kwargs or {})

    seen, x, weight = [], normal(3, 8).detach(), normal(8).detach()
    with Recorder(), torch.compiler.set_stance("force_eager"):
        y = FUSED(x, weight)
    assert seen == ["opkiln"]
    torch.testing.assert_close(y, gated(x, weight))


def test_higher_derivatives_and_transforms():
    x, weight = normal(3, 8), normal(8)
    func = torch.func
    for transform in (
        lambda f: torch.autograd.grad(
            torch.autograd.grad(f(x, weight).sum(), x, create_graph=True)[0].square().sum(), x
        ),
        lambda f: func.jvp(f, (x, weight), (x, weight)),
        lambda f: func.vmap(f, (1, None))(torch.stack([x, 2 * x], 1), weight),
        lambda f: func.vmap(func.grad(lambda x, w: f(x, w).sum(), 1), (0, None))(x, weight),
        lambda f: func.hessian(lambda x: f(x, weight).sum())(x[0]),
    ):
        torch.testing.assert_close(transform(FUSED), transform(gated))


def test_a_batch_of_weights_in_a_module_or_a_closure():
    module, x, weights = Gate(), normal(3, 8), normal(4, 8)

    def ensemble(module):
        return torch.vmap(lambda w: torch.func.functional_call(module, {"weight": w}, (x,)))(weights)

    torch.testing.assert_close(ensemble(fuse(module)), ensemble(module))
    torch.testing.assert_close(
        torch.vmap(lambda w: fuse(lambda x: gated(x, w))(x))(weights), ensemble(module)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": lambda: checkpointing.create_selective_checkpoint_contexts([]),
        },
    ],
    ids=["whole", "selective"],
)
def test_checkpointing(options):
    agree(
        gated, normal(3, 8), normal(8), fused=lambda *args: checkpointing.checkpoint(FUSED, *args, **options)
    )


def test_inference_mode_and_a_default_device():
    x, weight = normal(3, 8), normal(8)
    with torch.inference_mode():
        agree(gated, x * 1, weight, fused=FUSED)
    with torch.device("cpu"):
        agree(gated, x, weight, fused=FUSED)
    assert FUSED(x.to("meta"), weight.to("meta")).shape == (3, 8)


def test_autocast_gives_pytorchs_dtypes():
    def losses(x, y):
        return F.mse_loss(x, y, reduction="none"), x * y

    x, y = (normal(8, dtype=torch.bfloat16) for _ in range(2))
    with torch.autocast("cpu"):
        agree(losses, x, y, rtol=2e-2, atol=2e-2)


def test_fused_functions_call_each_other():
    def outer(x, weight):
        return FUSED(x, weight)

    agree(outer, normal(3, 8), normal(8))
    assert "tanh" in fuse(outer).schema(normal(3, 8), normal(8))


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_keeps_the_op_and_follows_changes(dynamic):
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graphs.append(graph) or graph)
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: FUSED(*args), backend=backend, fullgraph=True, dynamic=dynamic)
    for rows, slope in (3, 0.5), (5, 0.5), (5, 0.25):
        agree(gated, normal(rows, 8), normal(8), slope, fused=compiled)
    assert all(name.startswith("opkiln.") for name in calls_in(graphs[0].graph))


def test_a_side_effect_breaks_the_graph_of_torch_compile_and_still_happens():
    def logged(x, weight):
        log.append(x.size(0))
        return gated(x, weight)

    log, fused = [], fuse(logged)
    compiled = torch.compile(lambda *args: fused(*args), backend="eager")
    for rows in (3, 5):
        agree(gated, normal(rows, 8), normal(8), fused=compiled)
    assert log == [3, 5]


def test_a_size_in_the_arithmetic_stays_dynamic_under_torch_compile():
    from torch._dynamo.testing import CompileCounterWithBackend

    def scaled(x):
        return x / x.size(0) ** 0.5

    backend, fused = CompileCounterWithBackend("aot_eager"), fuse(scaled)
    compiled = torch.compile(lambda x: fused(x), backend=backend, fullgraph=True, dynamic=True)
    for size in (3, 5, 7):
        agree(scaled, normal(size), fused=compiled)
    assert backend.frame_count == 1


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_around_modules_and_methods(backend):
    torch.compiler.reset()
    model = torch.nn.Sequential(fuse(Gate()), Method())
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for rows in (3, 5):
        reference = lambda x: gated(gated(x, model[0].weight), model[1].weight)  # noqa: E731
        agree(reference, normal(rows, 8), fused=compiled, also=[*model.parameters()])


def test_export_and_the_tracers_record_the_op():
    module, x, other = Gate(), normal(3, 8), normal(5, 8)
    exported = torch.export.export(fuse(module), (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert any(name.startswith("opkiln.") for name in calls_in(exported.graph))
    model = torch.nn.Sequential(fuse(module))
    for traced in exported.module(), torch.fx.symbolic_trace(model), torch.jit.trace(model, x):
        torch.testing.assert_close(traced(other), module(other))


def test_export_keeps_a_branch_on_a_size():
    class Branching(Gate):
        def forward(self, x):
            return gated(x, self.weight) if x.size(0) < 5 else x

    shapes = [{0: torch.export.Dim.AUTO}]
    exported = torch.export.export(fuse(Branching()), (normal(3, 8),), dynamic_shapes=shapes).module()
    with pytest.raises((AssertionError, RuntimeError), match=r"4|5"):
        exported(normal(7, 8))


def test_the_schema_has_the_functions_names_and_generates_and_verifies(tmp_path):
    x, weight = normal(3, 8), normal(8)
    text = FUSED.schema(x, weight)
    assert text.endswith("""
ops:
  gated:
    inputs: [x, weight]
    params: {slope: 0.5}
    formula:
      - centred = x - mean(x)
      - tanh(centred * slope) * centred * weight
""")
    agree(gated, x, weight, fused=opkiln_tool.load(text).torch.gated)
    main = pytest.importorskip("opkiln_tool.cli").main
    (path := tmp_path / "ops.yaml").write_text(text)
    assert main(["generate", str(path), "--out", str(tmp_path)]) == 0
    assert main(["verify", str(path), "--dtype", "float64", "--device", "cpu"]) == 0


def test_the_schemas_op_runs_on_cupy(cuda):
    x, weight = normal(3, 8), normal(8)
    ops = opkiln_tool.load(FUSED.schema(x, weight))
    y = ops.gated(*(cuda.xp.asarray(tensor.detach().numpy()) for tensor in (x, weight)))
    torch.testing.assert_close(torch.from_numpy(y.get()), gated(x, weight))


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
def test_on_a_gpu():
    x, weight = (normal(*shape).detach().cuda().requires_grad_() for shape in [(3, 8), (8,)])
    agree(gated, x, weight, fused=FUSED)
    agree(gated, x, weight, torch.tensor(0.3), fused=FUSED)  # a tensor of rank 0 may stay on the CPU
    with torch.autocast("cuda"):
        agree(gated, x.half(), weight.half(), fused=FUSED, rtol=2e-2, atol=2e-2)


def test_a_schema_works_out_from_its_params_and_its_width_what_python_did():
    def scores(gain, x, limit=3.0, mix=0.25):
        return (x * x.shape[-1] ** -0.5).clamp(-limit, limit).softmax(-1) * (1 - mix) * gain

    op = opkiln_tool.load(fuse(scores).schema(normal(8), normal(3, 8))).torch.scores
    agree(
        lambda *args: scores(*args, 0.2, 0.5),
        normal(5),
        normal(2, 5),
        fused=lambda *args: op(*args, limit=0.2, mix=0.5),
    )
