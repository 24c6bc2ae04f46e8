"""`patch` goes by what a module computes, and leaves whatever only looks like a norm or a gated MLP."""

import copy
import functools
import pickle
from collections import Counter

import pytest
from torch_cases import close, torch

import opkiln as ok
from opkiln_runtime.torch import products

nn, F, ot = torch.nn, torch.nn.functional, ok.torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def rms(x, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def norm(forward):
    module = type("SomeNorm", (nn.Module,), {"forward": forward})()
    module.gain, module.eps, module.seen = nn.Parameter(torch.randn(6)), 1e-2, []
    return module


def mlp(forward, activation=nn.SiLU):
    module = type("SomeMLP", (nn.Module,), {"forward": forward})()
    module.a, module.b, module.both = nn.Linear(6, 8), nn.Linear(6, 8), nn.Linear(6, 16)
    module.act, module.drop, module.out, module.scale = activation(), nn.Dropout(0.3), nn.Linear(8, 6), 1.0
    return module


def results(module, x):
    torch.manual_seed(1)
    y = module(x := x.detach().requires_grad_())
    inputs = [x, *module.parameters()]
    return y, torch.autograd.grad(y, inputs, torch.randn(y.shape, dtype=y.dtype), materialize_grads=True)


def check_swap(module, op):
    x = torch.randn(2, 5, 6) * torch.logspace(-3, 1, 5)[:, None]
    expected = results(module, x)
    assert ot.patch(module)[""] == op
    close(results(module, x), expected, rtol=1e-4, atol=1e-4)
    assert ot.patch_report(module).endswith("fell back: none")


def check_left(module, reason):
    assert "" not in ot.patch(module)
    assert reason in ot.patch_report(module).partition("left")[2]


@pytest.mark.parametrize(
    ("forward", "op"),
    [
        (lambda m, x: m.gain * rms(x, m.eps), "rms_norm"),
        (lambda m, x: (rms(x.float(), m.eps) * (1 + m.gain.float())).type_as(x), "rms_norm"),
        (lambda m, x: x / torch.sqrt((x * x).sum(-1, keepdim=True) / 6 + 1e-4) * m.gain, "rms_norm"),
        (lambda m, x: m.gain * rms(x - x.mean(-1, keepdim=True), m.eps), "layer_norm"),
        (lambda m, x: F.layer_norm(x, (6,), m.gain + 1, None, m.eps), "layer_norm"),
    ],
)
def test_a_norm_is_swapped_however_it_is_written(forward, op):
    check_swap(norm(forward), op)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, eps: rms(x, eps))
    backward = staticmethod(lambda ctx, grad: (grad, None))


def remembering(module, x):
    module.last = x
    return module.gain * rms(x, module.eps)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.gain * rms(x.clamp(-1e4, 1e4), m.eps),
        lambda m, x: m.gain.detach() * rms(x, m.eps),
        lambda m, x: m.gain * rms(x, m.eps) * (2 if x.shape[0] > 100 else 1),
        lambda m, x: m.gain * rms(x, m.eps) * (1 if m.training else 2),
        lambda m, x: m.gain * x * (x.square().mean(2, keepdim=True) + m.eps).rsqrt(),
        lambda m, x: m.gain * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-9),
        lambda m, x: (m.gain + 0.999) * rms(x, m.eps),
        lambda m, x: m.gain * StraightThrough.apply(x, m.eps),
        lambda m, x: m.seen.append(x) or m.gain * rms(x, m.eps),
        lambda m, x, gate=None: m.gain * rms(x, m.eps),
        remembering,
    ],
)
def test_what_is_nearly_a_norm_is_not_taken_for_one(forward):
    module = norm(forward)
    assert ot.patch(module) == {"": "fuse"}
    assert module.seen == [] and not hasattr(module, "last")


def gated_in_groups(m, x, gate=None):
    x = x if gate is None else x * F.silu(gate)
    return m.gain * rms(x.unflatten(-1, (2, 3)), m.eps).flatten(-2)


def test_a_norm_that_no_form_matches_goes_through_fuse():
    stock, x, gate = norm(gated_in_groups), *torch.randn(2, 5, 6, requires_grad=True)
    ot.patch(patched := copy.deepcopy(stock))
    stock.eps = patched.eps = 0.5
    ys = [module(x, gate=gate) for module in (patched, stock)]
    close(
        *[
            (y, torch.autograd.grad(y.sum(), [x, gate, m.gain]))
            for y, m in zip(ys, (patched, stock), strict=True)
        ]
    )
    assert "(SomeNorm): fuse, 1 call" in ot.patch_report(patched)


def test_a_norm_that_fuse_refuses_runs_as_before_and_is_reported():
    module, x = norm(lambda m, x: m.gain * StraightThrough.apply(x, m.eps)), torch.randn(5, 6)
    expected = results(module, x)
    ot.patch(module)
    close(results(module, x), expected)
    swapped, _, left = ot.patch_report(module).partition("left")
    assert swapped == "swapped: none\n" and "autograd.Function" in left


def llama_norm(m, x):
    return m.gain * rms(x.float(), m.eps).to(x.dtype)


def gemma_norm(m, x):
    return (rms(x.float(), m.eps) * (1 + m.gain.float())).to(x.dtype)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("forward", [llama_norm, gemma_norm])
@pytest.mark.parametrize(
    "dtypes",
    [(torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)],
)
def test_a_norm_keeps_its_own_dtype_and_is_fused(forward, dtypes, autocast):
    module, x = norm(forward).to(dtypes[1]), torch.randn(5, 6).to(dtypes[0])
    with torch.autocast("cpu", enabled=autocast):
        expected = module(x)
        ot.patch(module)
        close(module(x), expected, rtol=0.02, atol=1e-6)
    assert ot.patch_report(module).endswith("fell back: none")


def test_cudas_autocast_widens_layer_norm_but_not_a_norm_that_casts_back():
    """No tensor is on CUDA, so this reads the table that a call would."""
    model, half = nn.Sequential(nn.LayerNorm(6), norm(llama_norm)), torch.bfloat16
    ot.patch(model)
    assert [module._opkiln_form.dtypes[half, half, "cuda"] for module in model] == [torch.float32, half]


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(6), lambda: norm(llama_norm)])
def test_a_norms_result_keeps_its_layout(make):
    module, x = make(), torch.randn(2, 3, 4, 6).permute(1, 2, 0, 3)
    expected = module(x)
    ot.patch(module)
    close(module(x), expected, check_stride=True)


def test_a_setting_that_changes_after_patch_is_followed():
    module, x = norm(llama_norm), torch.randn(5, 6)
    ot.patch(module)
    module.eps = 3.0
    close(module(x), module.gain * rms(x, 3.0))
    assert "1 (the model) (SomeNorm): its eps has changed since patch" in ot.patch_report(module)


def test_a_method_that_the_forward_calls_may_be_replaced():
    first, x = norm(lambda self, x: self.gain * self.normed(x)), torch.randn(5, 6)
    cls, second = type(first), copy.deepcopy(first)
    cls.normed, second.normed = lambda self, x: rms(x, self.eps), torch.tanh
    assert ot.patch(nn.Sequential(first, second)) == {"0": "rms_norm", "1": "fuse"}
    close(first(x), first.gain * rms(x, first.eps))
    assert ot.patch_report(first).endswith("fell back: none")
    cls.normed = lambda self, x: -x
    close(first(x), first.gain * -x)


def test_modules_of_one_class_keep_their_own_settings():
    model, x = nn.Sequential(nn.RMSNorm(6, 0.5), nn.RMSNorm(6, 2.0)), torch.randn(5, 6)
    assert len(ot.patch(model)) == 2
    close(model(x), rms(rms(x, 0.5), 2.0))
    assert ot.patch_report(model).endswith("fell back: none")


def test_probing_needs_no_weights_and_draws_no_random_numbers():
    with torch.device("meta"), torch.inference_mode():
        model, state = (
            nn.Sequential(norm(llama_norm), mlp(separate), nn.LazyBatchNorm1d()),
            torch.get_rng_state(),
        )
        assert ot.patch(model) == {"0": "rms_norm", "1": "swiglu", "1.act": "silu"}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_part_is_left():
    assert ot.patch(nn.Sequential(torch.jit.script(nn.LayerNorm(6)), nn.SiLU())) == {"1": "silu"}


def separate(m, x):
    return m.out(m.act(m.a(x)) * m.b(x) * m.scale)


def packed(m, x):
    gate, up = m.both(x).chunk(2, dim=-1)
    return m.out(up * m.act(gate))


def packed_with_gate_last(m, x):
    up, gate = m.both(x).chunk(2, dim=-1)
    return m.out(up * m.act(gate))


@pytest.mark.parametrize(
    ("forward", "activation", "op"),
    [
        (separate, nn.SiLU, "swiglu"),
        (separate, functools.partial(nn.GELU, "tanh"), "geglu"),
        (lambda m, x: m.drop(m.out(m.a(x) * F.silu(m.b(x)))), nn.Identity, "swiglu"),
        (lambda m, x: m.out(m.drop(m.act(m.a(x)) * m.b(x))), nn.SiLU, "swiglu"),
        (packed, nn.SiLU, "packed_glu"),
        pytest.param(separate, nn.GELU, "geglu", marks=pytest.mark.slow),
        pytest.param(packed, nn.GELU, "packed_glu", marks=pytest.mark.slow),
    ],
)
def test_a_gated_mlp_is_swapped_however_it_is_written(forward, activation, op):
    check_swap(mlp(forward, activation), op)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: m.out(m.act(m.a(x).clamp(max=70)) * m.b(x)), "uses clamp"),
        (lambda m, x: m.out(m.act(m.a(x)) * m.b(x)) + x, "uses add"),
        (lambda m, x: m.out(m.act(m.a(x)) * m.b(x)) * 2, "not gated"),
        (lambda m, x: m.out(m.act(m.a(x)) * m.b(2 * x)), "not gated"),
        (lambda m, x: m.out(m.act(m.a(x) * m.b(x))), "not gated"),
        (lambda m, x: m.out(m.act(m.a(x))), "not gated"),
        (lambda m, x: separate(m, x) if m.training else m.out(m.a(x) * m.act(m.b(x))), "on training"),
        (lambda m, x: x if isinstance(m.a, nn.Linear) else separate(m, x), "reads self.a.__class__"),
        (packed_with_gate_last, "not gated"),
    ],
)
def test_what_is_nearly_a_gated_mlp_is_left(forward, reason):
    check_left(mlp(forward), reason)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.act.register_forward_hook(lambda module, x, y: y + 1),
        lambda m: m.out.register_forward_pre_hook(lambda module, x: x[0] + 1),
        lambda m: m.a.register_full_backward_hook(lambda module, grads, _: (3 * grads[0],)),
        lambda m: setattr(m, "act", nn.Tanh()),
        lambda m: setattr(m.act, "forward", torch.sin),
        lambda m: setattr(m, "out", nn.Identity()),
        lambda m: setattr(m, "scale", 2.0),
    ],
)
def test_a_gated_mlp_follows_changes_after_patch(change):
    stock, x = mlp(separate), torch.randn(5, 6)
    ot.patch(patched := copy.deepcopy(stock))
    change(stock), change(patched)
    close(results(patched, x), results(stock, x))


@pytest.fixture(params=[False, True], ids=["default_blas", "onednn"])
def onednn(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("PyTorch has no oneDNN")
    monkeypatch.setattr(products, "onednn_is_faster", lambda: request.param)
    monkeypatch.setattr(products, "_FEWEST_FOR_ONEDNN", 1)
    return request.param


@pytest.mark.parametrize(("frozen", "count"), [([], 9), (["out"], 8), (["a", "b", "out"], 6)])
def test_a_gated_mlp_runs_only_the_matrix_products_that_it_needs(onednn, frozen, count):
    module, x = mlp(separate), torch.randn(2, 5, 6, requires_grad=True)
    for name in frozen:
        getattr(module, name).requires_grad_(False)
    ot.patch(module)
    with torch.profiler.profile() as profile:
        module(x).sum().backward()
    names = Counter(event.name for event in profile.events())
    found = names["aten::mm"] + names["aten::addmm"], names["mkldnn::_linear_pointwise"]
    assert found == ((0, count) if onednn else (count, 0))


def test_every_linear_layer_and_the_fused_head_follow_one_rule(onednn):
    def loss_and_gradients(loss):
        with torch.profiler.profile() as profile:
            value = loss(net(x))
            gradients = torch.autograd.grad(value, [x, weight, *net.parameters()])
        return {event.name for event in profile.events()}, value, gradients

    net, target = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 6)), torch.randint(1500, (5,))
    x, weight = torch.randn(5, 6, requires_grad=True), torch.randn(1500, 6, requires_grad=True)
    _, *expected = loss_and_gradients(lambda h: F.cross_entropy(h @ weight.T, target))
    assert ot.patch(net) == {}
    names, *found = loss_and_gradients(lambda h: ot.linear_cross_entropy(h, weight, target))
    close(found, expected)
    assert names.isdisjoint(["aten::mm", "aten::addmm", "aten::addmm_"]) == onednn
    assert ("oneDNN" in ot.patch_report(net)) == onednn
    assert ot.unpatch(net) == {} and type(net[0]) is nn.Linear


@pytest.mark.parametrize("shape", [(6,), (0, 6), (5, 6), (2, 5, 6), (3, 1, 2, 6)])
def test_a_gated_mlps_projections_take_any_shape_and_layout(onednn, shape):
    stock, x = mlp(separate), torch.randn(*shape, 2)[..., 1]
    stock.a.weight.data, stock.b.weight.data = torch.randn(6, 8).T, torch.randn(8, 12)[:, 1::2]
    stock.out.bias.data = torch.randn(12)[::2]
    expected = results(stock, x)
    ot.patch(stock)
    close(results(stock, x), expected, rtol=1e-4, atol=1e-4)
    stock(x).add_(1).sum().backward()


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("rows", "terms", "columns"), [((2, 515), 385, 1030), ((9,), 4096, 70)])
def test_a_long_product_keeps_its_digits(onednn, rows, terms, columns, is_transposed):
    layer, x = nn.Linear(terms, columns), torch.randn(*rows, terms)
    if is_transposed:
        layer.weight.data = layer.weight.data.T.contiguous().T
    with torch.no_grad():
        exact, stock = F.linear(x.double(), layer.weight.double(), layer.bias.double()), layer(x)
        ot.patch(net := nn.Sequential(layer))
        assert (net(x) - exact).norm() <= max((stock - exact).norm(), 4.5e-7 * exact.norm())


def test_a_parametrized_weight_is_computed_once_in_a_call(onednn):
    stock, x = mlp(separate), torch.randn(5, 6)
    for layer in (stock.a, stock.out):
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Dropout(0.5))
    expected = results(stock, x)
    ot.patch(stock)
    close(results(stock, x), expected)


def test_a_gated_mlp_has_second_derivatives_and_works_under_transforms(onednn):
    def derivatives(module):
        inputs, y = [x, module.a.weight, module.out.weight], module(x)
        first = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs, retain_graph=True)
        batched = torch.autograd.grad(y, inputs, torch.eye(30).view(30, 5, 6), is_grads_batched=True)
        return second, batched, torch.func.grad(lambda x: module(x).sum())(x)

    module, x = mlp(separate), torch.randn(5, 6, requires_grad=True)
    expected = derivatives(module)
    ot.patch(module)
    close(derivatives(module), expected)


def test_a_gated_mlp_exports():
    module, x = mlp(separate), torch.randn(5, 6)
    expected = module(x)
    ot.patch(module)
    close(torch.export.export(module, (x,), strict=True).module()(x), expected)


class Squash(nn.Module):
    def forward(self, x):
        return x / (1 + x.abs())


class Inherited(Squash):
    pass


class Overridden(Squash):
    def forward(self, x):
        return -super().forward(x)


def fused_squash(module, x):
    return ot.softsign(x)


def test_extra_gives_a_class_a_forward_of_the_users():
    model, x = nn.Sequential(Squash(), Inherited(), Overridden(), nn.Softsign()), torch.randn(5, 6)
    expected = model(x)
    assert ot.patch(model) == {"3": "softsign"}
    swapped = ot.patch(model, extra={Squash: fused_squash, nn.Softsign: fused_squash})
    assert swapped == dict.fromkeys("013", "fused_squash")
    for patched in (pickle.loads(pickle.dumps(model)), model):
        close(patched(x), expected)
        assert type(patched[0](x.clone().requires_grad_()).grad_fn).__name__.startswith("Opkiln")
        assert ot.unpatch(patched) == swapped
        assert [type(module) for module in patched] == [Squash, Inherited, Overridden, nn.Softsign]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ([Squash], "must map classes"),
        ({Squash(): abs}, "a key of extra"),
        ({Squash: 1}, "must be a function"),
    ],
)
def test_a_bad_extra_is_refused_before_anything_is_swapped(extra, message):
    module = nn.SiLU()
    with pytest.raises(TypeError, match=message):
        ot.patch(module, extra=extra)
    assert type(module) is nn.SiLU


def test_fuse_head_warns_if_there_is_no_head():
    with pytest.warns(UserWarning, match="found no head to fuse") as caught:
        assert ot.patch(nn.Sequential(nn.SiLU(), nn.Linear(6, 6)), fuse_head=True) == {"0": "silu"}
    assert caught[0].filename == __file__


def test_the_report_groups_layers():
    layers = [nn.ModuleDict({"norm": nn.LayerNorm(6), "act": nn.SiLU(inplace=True)}) for _ in range(3)]
    model = nn.ModuleDict({"layers": nn.ModuleList(layers)})
    assert "3 layers.*.norm (LayerNorm): not patched yet" in ot.patch_report(model)
    ot.patch(model)
    model.layers[1].norm(torch.ones(6)), model.layers[2].norm(torch.ones(6))
    model.layers[0].norm(input=torch.ones(6))
    assert ot.patch_report(model).splitlines() == [
        "swapped: 3",
        "     3 layers.*.norm (LayerNorm): layer_norm, 2 calls",
        "left: 3",
        "     3 layers.*.act (SiLU): it works in place, or its settings make it another function",
        "calls that fell back: 1",
        "     1 layers.*.norm (LayerNorm): not called with one positional argument",
    ]
