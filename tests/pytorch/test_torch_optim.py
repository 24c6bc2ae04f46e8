"""Schema optimisers as PyTorch's, against PyTorch's own."""

import copy
import io
import re

import pytest
from torch_cases import close, torch, user_package

import opkiln as ok

optim = ok.torch.optim


def params(dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.nn.Parameter(x.to(dtype)) for x in (torch.randn(4, 3).T, torch.randn(5), torch.randn(()))]


def train(optimizer, steps, scheduler=None):
    weights = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        optimizer.zero_grad()
        sum((param * (step + 1)).sin().sum() for param in weights[step % 2 :]).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return weights


@pytest.mark.parametrize(
    ("name", "own"),
    [("SGD", {"momentum": 0.5}), ("Adam", {"betas": (0.5, 0.6)}), ("AdamW", {"betas": (0.5, 0.6)})],
)
def test_groups_and_a_schedule_of_rate_and_momentum_give_pytorchs_weights(name, own):
    def run(module):
        first, *rest = params()
        groups = [{"params": [first], "weight_decay": 0.3}, {"params": rest, **own}]
        optimizer = getattr(module, name)(groups, lr=0.1)
        return train(optimizer, range(6), torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], 10))

    close(run(optim), run(torch.optim), rtol=1e-12, atol=1e-12)


def test_betas_go_by_either_name():
    expected = train(torch.optim.AdamW(params(), 0.125, betas=(0.5, 0.6)), range(3))
    close(train(optim.AdamW(params(), torch.tensor(0.125), betas=(0.5, 0.6)), range(3)), expected)
    close(train(optim.AdamW([{"params": params(), "beta1": 0.5}], 0.125, beta2=0.6), range(3)), expected)


def test_a_users_optimiser_follows_its_formula_and_returns_the_closures_loss():
    weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
    optimizer = user_package().torch.optim.Lion([weight], lr=0.25)

    def closure():
        loss = weight.square().sum()
        loss.backward()
        return loss

    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.step(closure).item() == 5
    assert weight.tolist() == [0.75, -1.75]
    close(optimizer.state[weight]["m"], torch.tensor([0.02, -0.04]))


@pytest.mark.parametrize("options", [{}, {"master_weights": True}, {"stochastic_rounding": True}])
def test_a_bfloat16_run_resumes_bit_for_bit(options):
    optimizer = optim.AdamW(params(torch.bfloat16), 0.1, **options)
    weights = copy.deepcopy(train(optimizer, range(3)))
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    resumed = optim.AdamW(weights)
    resumed.load_state_dict(torch.load(file))
    close(train(resumed, range(3, 6)), train(optimizer, range(3, 6)), rtol=0, atol=0)
    close(resumed.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def test_a_step_between_forward_and_backward_is_caught():
    weight = params()[1]
    weight.grad = torch.ones_like(weight)
    loss = weight.square().sum()
    optim.SGD([weight], 0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_refused_step_changes_nothing():
    dense, sparse, _ = weights = params()
    dense.grad, sparse.grad = torch.ones_like(dense), torch.ones_like(sparse).to_sparse()
    with pytest.raises(TypeError, match="SGD: a gradient must be a dense tensor"):
        optim.SGD(weights, 0.1).step()
    close(weights, params())


@pytest.mark.parametrize("freed", ["a param", "a gradient", "the state momentum_buffer"])
def test_a_step_on_a_view_of_freed_storage_is_refused_and_changes_nothing(freed):
    views = {
        name: torch.ones(1000)[100:200] for name in ("a param", "a gradient", "the state momentum_buffer")
    }
    first, last = torch.ones(3), views["a param"]
    first.grad, last.grad = torch.ones(3), views["a gradient"]
    optimizer = optim.SGD([first, last], 0.1, momentum=0.5)
    optimizer.state[last] = {"step": 1, "momentum_buffer": views["the state momentum_buffer"]}
    views[freed].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"SGD: {freed} must have memory"):
        optimizer.step()
    assert first.tolist() == [1, 1, 1]


def test_a_step_takes_a_gradient_with_no_memory_as_zero():
    weight = torch.ones(3, requires_grad=True)
    (weight.grad,) = torch.autograd.grad(weight.sgn().sum(), weight)
    assert weight.grad._is_zerotensor()
    optim.SGD([weight], 0.5, weight_decay=0.5).step()
    assert weight.tolist() == [0.75] * 3


@pytest.mark.parametrize(("name", "decoupled"), [("Adam", False), ("AdamW", True)])
def test_a_group_may_ask_only_for_the_weight_decay_that_the_optimiser_has(name, decoupled):
    def run(module, flag):
        group = {"params": params(), "weight_decay": 0.3, "decoupled_weight_decay": flag}
        return train(getattr(module, name)([group], 0.1), range(3))

    close(run(optim, decoupled), run(torch.optim, decoupled))
    with pytest.raises(ValueError, match=f"{name}: a param group has decoupled_weight_decay={not decoupled}"):
        run(optim, not decoupled)


def test_an_optimiser_with_no_namesake_in_pytorch_implies_no_setting():
    lion = user_package().torch.optim.Lion
    lion([{"params": params(), "decoupled_weight_decay": False}])
    with pytest.raises(ValueError, match="Lion: a param group has decoupled_weight_decay=True"):
        lion([{"params": params(), "decoupled_weight_decay": True}])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True, "foreach": True}),
        ("Adam", {"betas": (0.5, 0.5), "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        ("AdamW", {"fused": True}),
    ],
)
def test_pytorchs_arguments_are_taken_and_its_checkpoint_trains_on(name, settings):
    def contiguous():
        return [torch.nn.Parameter(param.detach().contiguous()) for param in params()]

    theirs = getattr(torch.optim, name)(contiguous(), 0.1, **settings)
    close(train(getattr(optim, name)(params(), 0.1, **settings), range(3)), train(theirs, range(3)))
    ours = getattr(optim, name)(copy.deepcopy(theirs.param_groups[0]["params"]), 5.0)
    ours.load_state_dict(theirs.state_dict())
    close(train(ours, range(3, 6)), train(theirs, range(3, 6)))


def test_a_checkpoint_of_another_optimiser_is_refused_and_changes_nothing():
    theirs = torch.optim.SGD(params(), 0.5, 0.9)
    ours = optim.AdamW(train(theirs, range(1)), 0.1)
    with pytest.raises(
        ValueError, match="AdamW: a param's state must hold step, exp_avg, exp_avg_sq, got momentum"
    ):
        ours.load_state_dict(theirs.state_dict())
    assert not ours.state and ours.param_groups[0]["lr"] == 0.1


def test_loading_keeps_the_options_that_a_checkpoint_does_not_mention():
    ours = optim.AdamW(params(), max_grad_norm=2.0, amsgrad=True)
    ours.load_state_dict(optim.AdamW(params()).state_dict())
    assert ours.param_groups[0]["max_grad_norm"] == 2
    train(ours, range(1))
    assert all(state.keys() == {"step", "exp_avg", "exp_avg_sq"} for state in ours.state.values())


@pytest.mark.parametrize("limit", [0.5, 100.0])
def test_max_grad_norm_is_clip_grad_norm_over_all_groups(limit):
    def groups():
        first, *rest = params()
        return [{"params": [first], "lr": 0.3}, {"params": rest}]

    theirs, ours = torch.optim.SGD(groups(), 0.1), optim.SGD(groups(), 0.1, max_grad_norm=limit)
    weights = [param for group in theirs.param_groups for param in group["params"]]
    theirs.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(weights, limit) and None)
    close(train(ours, range(3)), train(theirs, range(3)), rtol=1e-12, atol=1e-12)
    last = ours.param_groups[1]["params"][0]
    last.grad.fill_(1000)
    ours.step()
    assert (last.grad == 1000).all()


@pytest.mark.parametrize("option", ["master_weights", "stochastic_rounding"])
def test_small_updates_add_up_in_bfloat16(option):
    weight = torch.ones(4000, dtype=torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    optimizer = optim.AdamW([weight], 1e-4, weight_decay=0, **{option: True})
    for _ in range(100):
        optimizer.step()
    exact = optimizer.state[weight].get("master_weights", weight)
    assert abs(exact.double().mean() - 0.99) < 4e-4 and torch.equal(exact.bfloat16(), weight)


def test_params_that_share_memory_are_updated_in_turn():
    first = torch.zeros(100_000)
    second = first.detach()
    first.grad, second.grad = torch.ones_like(first), torch.ones_like(first)
    optimizer = optim.SGD([first, second], 1.0)
    for _ in range(5):
        optimizer.step()
    assert (first == -10).all()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: optim.Adam(params(), -1), ValueError, "Adam: lr must meet lr >= 0, got -1"),
        (lambda: optim.Adam([{"params": params(), "betas": (1, 0)}]), ValueError, "Adam: beta1 must meet"),
        (
            lambda: optim.Adam(params(), betas=0.9),
            TypeError,
            "Adam: betas must be a pair of numbers, got 0.9",
        ),
        (lambda: optim.SGD([{"params": params(), "dampening": 0.5}], 0.1), ValueError, "has dampening=0.5"),
        (lambda: optim.SGD(params(), 0.1, 0.9, 0.1), TypeError, "positional"),  # PyTorch's dampening
    ],
)
def test_bad_settings_are_refused_by_name(make, error, message):
    with pytest.raises(error, match=re.escape(message)):
        make()


def test_a_load_pre_hook_may_give_the_state_the_schemas_names():
    def rename(optimizer, saved):
        names = {"step": "step", "exp_avg": "m", "exp_avg_sq": "v"}
        state = {key: {names[name]: v for name, v in held.items()} for key, held in saved["state"].items()}
        return {**saved, "state": state}

    theirs = torch.optim.AdamW(params(), 0.1)
    ours = optim.AdamW(copy.deepcopy(train(theirs, range(2))))
    ours.register_load_state_dict_pre_hook(rename)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    close(train(ours, range(2, 4)), train(theirs, range(2, 4)))


def test_a_load_post_hook_sees_the_unrounded_state_and_may_change_it():
    first, second = (optim.SGD(params(torch.bfloat16), 0.1, momentum=0.9) for _ in range(2))
    train(first, range(3))

    def negate(optimizer):
        for state in optimizer.state.values():
            state["momentum_buffer"] = -state["momentum_buffer"]

    second.register_load_state_dict_post_hook(negate)
    for _ in range(2):
        second.load_state_dict(first.state_dict())
        for saved, loaded in zip(first.state.values(), second.state.values(), strict=True):
            close(loaded["momentum_buffer"], -saved["momentum_buffer"], rtol=0, atol=0)


@pytest.fixture
def begin_capture(monkeypatch):
    def begin():
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)

    return begin


@pytest.mark.parametrize(
    ("name", "steps", "cause"), [("AdamW", 2, "its step number"), ("SGD", 0, "its state")]
)
def test_a_step_that_a_cuda_graph_would_replay_wrongly_is_refused(begin_capture, name, steps, cause):
    optimizer = getattr(optim, name)(params(), 0.1, **({"momentum": 0.5} if name == "SGD" else {}))
    weights = train(optimizer, range(steps))
    before = copy.deepcopy((weights, optimizer.state_dict()["state"]))
    begin_capture()
    with pytest.raises(RuntimeError, match=f"{name}: .* cannot be captured in a CUDA graph, .*{cause}"):
        train(optimizer, range(1))
    close((weights, optimizer.state_dict()["state"]), before)


def test_an_update_that_never_reads_its_step_may_be_captured(begin_capture):
    expected = train(torch.optim.SGD(params(), 0.1, 0.9), range(3))
    optimizer = optim.SGD(params(), 0.1, momentum=0.9)
    train(optimizer, range(1))
    begin_capture()
    close(train(optimizer, range(1, 3)), expected)
