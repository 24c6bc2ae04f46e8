"""`torch.fx`, tensors as params, and autocast on CUDA."""

import importlib
import pickle
from contextlib import contextmanager

import pytest
from torch_cases import close, torch, user_package

import opkiln as ok
from op_arguments import KEYWORDS

F, ot = torch.nn.functional, ok.torch
X = torch.linspace(-2, 3, 12, dtype=torch.float64).sin().reshape(3, 4)
TARGET = torch.tensor([0, 2, 3])


def test_fx_records_each_ops_function_with_its_arguments():
    def ours(x, weight, target):
        y, total = ot.add_rms_norm(ot.gelu(x, "tanh"), 1.0, weight, eps=0.25)
        peak = ot.max(total, x.dim() - 1, keepdim=True, indices=False)
        return ot.cross_entropy(y * peak, target, ignore_index=2, reduction="sum")

    def theirs(x, weight, target):
        total = F.gelu(x, approximate="tanh") + 1
        logits = F.rms_norm(total, [4], weight, 0.25) * total.amax(1, keepdim=True)
        return F.cross_entropy(logits, target, ignore_index=2, reduction="sum")

    traced = torch.fx.symbolic_trace(ours)
    assert {ot.gelu, ot.add_rms_norm, ot.max, ot.cross_entropy} <= {n.target for n in traced.graph.nodes}
    x = X.clone().requires_grad_()
    losses = [function(x, X[0], TARGET) for function in (pickle.loads(pickle.dumps(traced)), theirs)]
    close(*[(loss, torch.autograd.grad(loss, x)) for loss in losses])


def test_fx_leaves_params_and_checks_to_run_time():
    traced = torch.fx.symbolic_trace(lambda x, alpha: ot.softmax(ot.elu(x, alpha)))
    close(traced(X, 0.5), F.elu(X, 0.5).softmax(1))
    with pytest.raises(ValueError, match="softmax: dim must be given"):
        traced(X[None], 0.5)


def test_fx_traces_a_users_op():
    close(torch.fx.symbolic_trace(lambda x: user_package().torch.bias_gelu(x, 2))(X), F.gelu(X + 2))


@pytest.mark.parametrize("alpha", [torch.tensor(0.5), torch.tensor(2), torch.tensor(0.25).bfloat16()])
def test_a_tensor_of_rank_0_is_read_as_a_param_when_the_op_is_called(alpha):
    alpha, x = alpha.clone(), X.clone().requires_grad_()
    results = ot.elu(x, alpha), F.elu(x, alpha.item())
    close(torch.vmap(lambda row: ot.elu(row, alpha))(x), results[1])
    alpha += 1
    close(*[(y, torch.autograd.grad(y.sum(), x)) for y in results])


def test_a_tensor_param_is_held_to_its_limit():
    close(ot.celu(X, torch.tensor(0.5)), F.celu(X, 0.5))
    with pytest.raises(ValueError, match="celu: alpha must meet alpha != 0"):
        ot.celu(X, torch.tensor(0.0))
    with pytest.raises(TypeError, match="celu: alpha is a param, which has no gradient"):
        ot.celu(X, torch.tensor(0.5, requires_grad=True))


def test_a_compiled_function_follows_a_tensor_param():
    compiled = torch.compile(lambda x, alpha: ot.elu(x, alpha), backend="eager")
    for alpha in (0.5, 2.0):
        close(compiled(X, torch.tensor(alpha)), F.elu(X, alpha))


def scaled_elu(alpha):
    return ot.elu(X, 2 * alpha).sum()


def inside_grad(alpha):
    return torch.func.grad(lambda x: (x * scaled_elu(alpha)).sum())(X).sum()


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda alpha: scaled_elu(alpha.requires_grad_()),
        lambda alpha: inside_grad(alpha.requires_grad_()),
        torch.func.grad(scaled_elu),
        torch.func.grad(inside_grad),
        torch.func.jacfwd(scaled_elu),
        lambda alpha: torch.func.jvp(inside_grad, (alpha,), (alpha,)),
    ],
)
def test_the_derivative_of_a_tensor_param_is_refused_and_not_dropped(differentiate):
    with pytest.raises(TypeError, match="elu: alpha is a param, which has no gradient"):
        differentiate(torch.tensor(0.5))


def test_a_learned_param_serves_without_gradients():
    with torch.no_grad():
        close(ot.elu(X, torch.nn.Parameter(torch.tensor(0.5))), F.elu(X, 0.5))


@contextmanager
def fake_cuda_autocast():
    """`torch.autocast` turns itself off where there is no GPU."""
    with torch._subclasses.FakeTensorMode():
        torch.set_autocast_enabled("cuda", True)
        try:
            yield
        finally:
            torch.set_autocast_enabled("cuda", False)


@pytest.mark.cuda  # a GPU's machine may have another version of PyTorch, with other rules
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("norm", [torch.nn.LayerNorm, torch.nn.RMSNorm])
def test_under_cuda_autocast_a_patched_norm_has_the_dtype_of_the_original(norm, dtype):
    """No real tensor is on CUDA, so this reads the table that a call would."""
    model = torch.nn.Sequential(norm(4))
    ot.patch(model)
    with fake_cuda_autocast(), torch.no_grad():  # autograd would ask for a real device
        expected = norm(4, dtype=dtype, device="cuda")(torch.empty(3, 4, dtype=dtype, device="cuda")).dtype
    assert model[0]._opkiln_form.dtypes[dtype, dtype, "cuda"] == expected


def namesake(name):
    name = {"log_sigmoid": "logsigmoid", "max": "amax", "min": "amin"}.get(name, name)
    return next((getattr(home, name) for home in (F, torch, torch.special) if hasattr(home, name)), None)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_under_cuda_autocast_each_op_has_the_dtype_of_its_namesake(dtype):
    pairs = "add sub mul div pow minimum maximum mse_loss huber_loss binary_cross_entropy_with_logits"
    pairs += " atan2 logaddexp xlogy floor_divide remainder"
    with fake_cuda_autocast():
        x, row = (torch.empty(shape, dtype=dtype, device="cuda") for shape in ((3, 4), (4,)))
        arguments = {
            **dict.fromkeys(pairs.split(), (x, x)),
            **dict.fromkeys(["softmax", "log_softmax", "logsumexp"], (x, 1)),
            "cross_entropy": (x, torch.empty(3, dtype=torch.int64, device="cuda")),
            "where": (torch.empty(4, dtype=torch.bool, device="cuda"), x, x),
            "clip": (x, 0, 1),
            "prelu": (x, row),
        }
        got, expected = {}, {}
        # PyTorch 2.11 has no rule for rms_norm, and no linear_cross_entropy.
        left_out = {"optim", "rms_norm", "linear_cross_entropy"}
        if dtype is torch.bfloat16:
            left_out.add("atan2")  # PyTorch's raises under float16 autocast
        for name in filter(namesake, set(ot.__all__) - left_out):
            given = arguments.get(name, (x,))
            got[name] = getattr(ot, name)(*given, **KEYWORDS.get(name, {})).dtype
            more = {"layer_norm": [[4]], "group_norm": [2]}.get(name, [])
            expected[name] = namesake(name)(*given, *more).dtype
    assert len(got) > 50
    assert got == expected


def test_a_widened_result_does_not_overflow_and_its_gradient_keeps_the_inputs_dtype(monkeypatch):
    rules = importlib.import_module("opkiln.torch._ops.exp")._OPERATOR._autocast
    monkeypatch.setitem(rules, "cpu", rules["cuda"])
    x = torch.tensor([12.0], dtype=torch.float16, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        y = ot.exp(x)
    close(y, x.float().exp())
    close(*[torch.autograd.grad(result.sum() / 64, x) for result in (y, x.float().exp())])
