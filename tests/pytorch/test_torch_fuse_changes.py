"""A fused function is never silently different: a change is followed, or the call raises."""

import copy
import dataclasses
import functools
import gc
import inspect
import math
import pickle
import re
import weakref

import pytest
from fuse_checks import F, agree, fuse, normal, ops_of, torch

import opkiln
from opkiln_tool.fuse import captures, program

nn = torch.nn
FACTOR, OFFSET = 2.5, torch.ones(8, dtype=torch.float64)


@pytest.fixture
def made(monkeypatch):
    """Counts the traces, and the schemas that differ."""
    counts = {"traces": 0, "schemas": set()}
    trace, ops = captures._trace, program._ops
    monkeypatch.setattr(
        captures, "_trace", lambda *args: counts.update(traces=counts["traces"] + 1) or trace(*args)
    )
    monkeypatch.setattr(program, "_ops", lambda schema: counts["schemas"].add(schema) or ops(schema))
    return counts


class Norm(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.weight, self.eps = nn.Parameter(normal(width)), 0.1

    def forward(self, x):
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight
        return y if self.training else -y


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = 2.0

    @fuse
    def forward(self, x):
        return x * self.factor


@fuse
def times(x, factor=2.0):
    """Scales."""
    return x * factor


def test_new_sizes_and_floats_need_no_new_trace(made):
    def scaled(x, w, temperature):
        return (x * w / temperature).softmax(-1) / x.shape[-1] ** 0.5

    fused = fuse(scaled)
    for rows, width, temperature in [(3, 3, 0.5), (5, 8, 0.7), (2, 4, 2.0), (4, 4, 1.0)]:
        agree(scaled, normal(rows, width), normal(width), temperature, fused=fused)
    assert made["traces"] == len(made["schemas"]) == 1
    for rows in (1, 0):  # Dynamo traces these apart
        agree(scaled, normal(rows, 4), normal(4), 0.3, fused=fused)
    assert len(made["schemas"]) == 1
    agree(scaled, normal(3, 1), normal(1), 0.3, fused=fused)
    agree(scaled, normal(3, 4), normal(1), 0.3, fused=fused)


def test_floats_that_dynamo_fixes_are_still_params_and_there_may_be_many(made):
    def normed(x, eps):
        return F.layer_norm(x, x.shape[-1:], eps=eps) * math.erf(eps)

    fused = fuse(normed)
    for step in range(10):  # `torch.compile` gives up after eight
        agree(normed, normal(3, 8), 0.1 + step / 16, fused=fused)
    assert len(made["schemas"]) == 1


def test_a_branch_on_a_size_or_a_float_is_followed():
    def branching(x, factor):
        return x * factor if factor > 1 and x.size(0) < 5 else x

    fused = fuse(branching)
    for size, factor in [(3, 2.0), (3, 0.5), (7, 2.0), (4, 3.0)]:
        agree(branching, normal(size), factor, fused=fused)


def test_closures_globals_and_defaults_are_followed(monkeypatch):
    def reading(x, factor=3.0):
        return (x + OFFSET) * (FACTOR * factor * settings.factor * local) * weight

    settings, local, weight, x = (
        dataclasses.make_dataclass("Settings", ["factor"])(0.5),
        1.5,
        normal(8),
        normal(2, 8),
    )
    fused = fuse(reading)
    agree(reading, x, fused=fused, also=weight)
    local, weight, settings.factor, reading.__defaults__ = 4.0, normal(8), 0.25, (5.0,)
    agree(reading, x, fused=fused, also=weight)
    monkeypatch.setitem(globals(), "FACTOR", -1.25)
    monkeypatch.setitem(globals(), "OFFSET", OFFSET * 3)
    agree(reading, x, fused=fused, also=weight)
    OFFSET.add_(1)
    agree(reading, x, fused=fused, also=weight)


def test_the_globals_of_code_that_exec_ran_are_its_own():
    names = {"__name__": __name__, "FACTOR": 7.0}
    exec("def scaled(x): return x * FACTOR", names)
    fused = fuse(names["scaled"])
    for names["FACTOR"] in (7.0, 9.0):
        agree(names["scaled"], normal(8), fused=fused)


def test_a_module_shares_its_state_with_the_fused_one(made):
    module, x = Norm(), normal(3, 8)
    fused = fuse(module)
    assert isinstance(fused, Norm) and type(module) is Norm
    assert [*fused.state_dict()] == ["weight"] and fused.weight is module.weight
    agree(module, x, fused=fused, also=module.weight)
    module.eps, module.weight = 2.5, nn.Parameter(normal(8))
    agree(module, x, fused=fused, also=module.weight)
    agree(other := Norm(5), normal(2, 5), also=other.weight)
    assert made["traces"] == 1
    with torch.no_grad():
        agree(module.eval(), x, fused=fused)
        assert fused.train() is fused and module.training
        agree(module, x.float(), fused=fused, rtol=1e-5, atol=1e-5)
        agree(module.float(), x.float(), fused=fused)


def test_a_hook_or_a_layer_that_is_changed_later_is_followed():
    module, x = nn.Sequential(nn.Identity(), nn.ReLU()), normal(8)
    agree(module, x, fused=(fused := fuse(module)))
    module[1] = nn.Identity()
    agree(module, x, fused=fused)
    module[0].register_forward_hook(lambda module, args, y: y.relu())
    agree(module, x, fused=fused)


def test_a_method_is_fused_and_has_a_schema():
    layer, x = Scaled(), normal(8)
    layer.factor = 3.0
    torch.testing.assert_close(layer(x), 3 * x)
    assert "Scaled:" in layer.forward.schema(x) and "factor: 3.0" in layer.forward.schema(x)
    assert [*inspect.signature(layer.forward).parameters] == ["x"]
    assert (times.__name__, times.__doc__) == ("times", "Scales.")
    agree(functools.partial(times.__wrapped__, factor=0.3), x)
    agree(Norm().forward, normal(3, 8))


def test_functions_methods_and_modules_are_pickled_and_copied():
    x, module = normal(3, 8), Norm()
    assert pickle.loads(pickle.dumps(times)) is times
    torch.testing.assert_close(pickle.loads(pickle.dumps(Scaled()))(x), 2 * x)
    torch.testing.assert_close(pickle.loads(pickle.dumps(fuse(F.relu)))(x), x.relu())
    for twin in pickle.loads(pickle.dumps(fuse(module))), copy.deepcopy(fuse(module)):
        assert type(twin) is type(fuse(module)) and twin.weight is not module.weight
        agree(module, x, fused=twin)


def test_results_share_memory_as_in_pytorch():
    def several(x, y):
        z = x * y
        return {
            "same": x,
            "view": y[None],
            "copy": x.clone(),
            "z": [z, z, z[1:]],
            "size": x.size(0),
            "none": None,
        }

    x, y = normal(8), normal(8)
    fused = fuse(several)
    agree(several, x, x, fused=fused)
    agree(several, x, y, fused=fused)
    with torch.no_grad():
        found = fused(x, y)
    z, again, part = found["z"]
    assert (
        found["same"] is x
        and found["view"].data_ptr() == y.data_ptr()
        and found["copy"].data_ptr() != x.data_ptr()
    )
    assert z is again and part.data_ptr() == z[1:].data_ptr()


def test_side_effects_happen_on_every_call():
    log, state = [], {"calls": 0}

    def logging(x, y):
        log.append(z := x * y)
        state["calls"] += 1
        return z

    x, y = normal(8), normal(8)
    results = [fuse(logging)(x, y) for _ in range(3)]
    assert state["calls"] == 3 and all(a is b for a, b in zip(log, results, strict=True))


def test_a_buffer_that_is_replaced_stays_out_of_the_graph():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(8, dtype=torch.float64))

        def forward(self, x):
            self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
            return x - self.centre

    module, fused = Centred(), fuse(Centred())
    for _ in range(2):
        agree(module, normal(3, 8), fused=fused)
        assert not fused.centre.requires_grad


def test_an_input_with_no_gradient_gets_none():
    agree(lambda x, y: x * y.detach(), normal(8), normal(8))
    agree(lambda x, y: (x * y).detach(), normal(8), normal(8))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.randn(8).bfloat16(), torch.randn(8)),
        (torch.randn(8).half(), torch.tensor(1.5).double()),
        (torch.arange(8), torch.tensor(1.5)),
    ],
    ids=["bfloat16 with float32", "rank 0 does not promote", "integers"],
)
def test_dtypes_are_pytorchs(first, second):
    agree(lambda x, y: x * y, first, second)


def test_values_in_between_keep_their_digits():
    x = torch.tensor([256.0]).bfloat16()
    assert fuse(lambda x: (x + 1) - x)(x) == 1 != (x + 1) - x
    assert fuse(lambda x: (x.double() + 1e-9 - x).float())(x.float()) == pytest.approx(1e-9, rel=1e-3)


def test_large_integers_stay_exact():
    ids, x = torch.tensor([2**40, 2**40 + 1, 2**62 + 1]), normal(3)
    agree(lambda x, ids, other: (x * (ids == other), ids * 3 + 1), x, ids, torch.full([3], 2**40))
    agree(lambda x, ids: torch.where(x > 0, ids, ids + 1), x.detach().abs().float(), ids[[1, 1, 1]])


def test_dropout_is_drawn_in_the_kernel_and_follows_the_mode():
    module, x = nn.Dropout(0.25), torch.ones(4000, requires_grad=True)
    fused = fuse(module)
    assert ops_of(module, x)[0]["formula"] == ["dropout(input, p)"]
    for module.p in (0.25, 0.6):
        y = fused(x)
        assert (y == 0).float().mean() == pytest.approx(module.p, abs=0.03)
        torch.testing.assert_close(y[y != 0], (x / (1 - module.p))[y != 0])
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y) and not torch.equal(fused(x), y)
    draws = [torch.manual_seed(0) and fused(x) for _ in range(2)]
    assert torch.equal(*draws) and fused.eval()(x) is x


def test_a_draw_that_is_broadcast_is_shared():
    def drop_path(x):
        return x * x.new_empty(x.size(0), 1).bernoulli_(0.5)

    y = fuse(drop_path)(torch.ones(200, 8, dtype=torch.float64))
    assert (y == y[:, :1]).all() and 60 < y[:, 0].sum() < 140


def test_a_mask_that_is_returned_is_the_one_that_was_used():
    def masked(x):
        mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(0.5)
        return x * mask, mask

    y, mask = fuse(masked)(torch.ones(200, dtype=torch.float64))
    assert torch.equal(y != 0, mask) and 60 < mask.sum() < 140


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad


def branch(x):
    return x if x.sum() > 0 else -x


def printing(x):
    print(x)


REFUSED = [
    (lambda x: x.cumsum(-1) * 2, "`cumsum`: no formula can say it; compute it outside"),
    (lambda x: x.softmax(0).softmax(1), "`softmax`: it runs along other dims than `softmax`"),
    (lambda x: x[0].mul_(2), "`mul_`: it writes to an argument"),
    (lambda x: x * x.sum().item(), "`item`: it reads a tensor's value"),
    (lambda x: x[x > 0], "`getitem`: .*"),
    (lambda x: (x @ x).relu(), "`matmul`: a matrix product fuses only into one value for each of its rows"),
    (lambda x: (y := x.exp()) + y.T, "`add`: it pairs different elements"),
    (lambda x: (x * 2).detach().add_(1), "`add_`: it writes through `detach`"),
    (lambda x: x * 1j, "`mul`: .*real numbers"),
    (
        lambda x: Rounding.apply(x),
        "`autograd_function_apply`: an autograd.Function has a backward of its own",
    ),
    (lambda x: x.to(torch.uint8) + 200, "`add`: arithmetic in torch.uint8 wraps"),
    (lambda x: (2 * x).to(torch.float8_e5m2).double() * x, "`to`: only a result can be rounded to float8"),
    (lambda x: x.view(torch.int64) * x, "`view`: no formula"),
    (lambda x: opkiln.torch.sign(x) * x, "`sign.*`: it is a fused op already"),
    (branch, "this line: it branches on a tensor's value; write torch.where"),
    (printing, "this line: .*print"),
]


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_a_refusal_names_the_operation_and_the_line_and_changes_nothing(function, message):
    x = normal(4, 4) * 1
    before = x.clone()
    with pytest.raises(NotImplementedError, match=f"cannot fuse {message}") as error:
        fuse(function)(x)
    lines, first = inspect.getsourcelines(function)
    where = (
        f'File "{__file__}", line {first + len(lines) - 1}, in {function.__name__}\n    {lines[-1].strip()}'
    )
    assert str(error.value).endswith(where) and torch.equal(x, before)


def test_a_backward_of_the_users_is_not_lost_under_a_transform():
    with pytest.raises(NotImplementedError, match=re.escape("autograd.Function")):
        torch.vmap(fuse(lambda x: Rounding.apply(x)))(normal(3, 8))


def test_what_no_grad_hides_from_a_backward_is_not_hidden_from_forward_mode():
    def untracked(x):
        with torch.no_grad():
            y = x * 1
        return x * y

    x, fused = normal(8), fuse(untracked)
    agree(untracked, x, fused=fused)
    with pytest.raises(NotImplementedError, match="forward mode differentiates through no_grad"):
        torch.func.jvp(fused, (x,), (x,))


def test_a_refusal_leaves_no_block_open():
    def summing(x):
        with torch.autocast("cpu"), torch.no_grad():
            return x.cumsum(0)

    with pytest.raises(NotImplementedError):
        fuse(summing)(normal(8))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_a_trace_keeps_no_module_or_tensor_alive():
    module, x = Norm(), normal(2, 3, 8)
    fuse(module)(x)
    references = [*map(weakref.ref, [module, module.weight, x])]
    del module, x
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_a_functions_own_errors_are_its_own():
    def checked(x):
        if x.ndim != 2:
            raise ValueError("two dims, please")

    with pytest.raises(ValueError, match="two dims, please"):
        fuse(checked)(normal(8))
    with pytest.raises(RuntimeError, match=r"^The size of tensor a \(8\) must match"):
        fuse(lambda x, y: x * y)(normal(8), normal(3))
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'x'"):
        times()
    with pytest.raises(
        TypeError, match="fuse: expected a function, a method or a module, got the class Norm"
    ):
        fuse(Norm)
    with pytest.raises((IndexError, ValueError), match="8"):
        fuse(lambda x, target: F.cross_entropy(x, target))(normal(2, 8), torch.tensor([0, 8]))
