"""The optimisers among PyTorch's own, with `GradScaler`, and in trainers."""

import copy
import pickle
import signal
from types import SimpleNamespace

import pytest
from test_torch_optim import optim, params, train
from torch_cases import close, torch, user_package


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adam", {"betas": (0.5, 0.5), "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        ("AdamW", {"weight_decay": 0.5}),
    ],
)
def test_a_run_moves_to_pytorch_and_back(name, settings, tmp_path):
    expected = train(getattr(torch.optim, name)(params(), 0.1, **settings), range(6))
    optimizer = getattr(optim, name)(params(), 0.1, **settings)
    weights = train(optimizer, range(2))
    for module, steps in ((torch.optim, range(2, 4)), (optim, range(4, 6))):
        torch.save(optimizer.state_dict(), tmp_path / "state")
        optimizer = getattr(module, name)(weights, 5.0)
        optimizer.load_state_dict(torch.load(tmp_path / "state"))
        train(optimizer, steps)
    close(weights, expected, rtol=1e-12, atol=1e-12)


def test_a_momentum_that_touches_zero_gives_pytorchs_weights_and_state():
    ours, theirs = optim.SGD(params(), 0.1), torch.optim.SGD(params(), 0.1)
    for step, momentum in enumerate((0, 0, 0.9, 0.9, 0, 0.5)):
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["momentum"] = momentum
        pairs = zip(train(ours, [step]), train(theirs, [step]), strict=True)
        for mine, other in pairs:
            close(mine, other)
            close(*(o.state[p].get("momentum_buffer") for o, p in ((ours, mine), (theirs, other))))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_param_that_is_listed_twice_is_refused():
    first, second, _ = params()
    with pytest.raises(ValueError, match="SGD: each param must be listed once"):
        optim.SGD([first, second, first], 0.1)
    optimizer = optim.SGD([first], 0.1)
    train(optimizer, [0])
    optimizer.param_groups[0]["params"].append(first)
    with pytest.raises(ValueError, match="SGD: each param must be listed once"):
        optimizer.step()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: setattr(p, "data", torch.ones(400).double()), "param 1 must keep its shape"),
        (
            lambda p: setattr(p.grad, "data", torch.ones(1).double()),
            "the gradient of param 1 must have shape",
        ),
        (lambda p: setattr(p, "data", p.data[:1].expand(5)), "param 1 must have memory for each element"),
        (lambda p: p.grad.untyped_storage().resize_(8), "a gradient must have memory"),
    ],
)
def test_a_param_that_is_spoilt_after_good_steps_stops_every_group(spoil, message):
    first, second, _ = params()
    optimizer = optim.Adam([{"params": [first], "amsgrad": True, "maximize": True}, {"params": [second]}])
    train(optimizer, [0, 2])
    before = copy.deepcopy((first, optimizer.state_dict()["state"]))
    spoil(second)
    with pytest.raises(ValueError, match=f"Adam: {message}"):
        optimizer.step()
    close((first, optimizer.state_dict()["state"]), before, rtol=0, atol=0)


def test_ctrl_c_leaves_each_count_with_its_param():
    weights = [torch.zeros(1000, dtype=torch.float64) for _ in range(20)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = optim.SGD([{"params": weights[:10]}, {"params": weights[10:], "momentum": 1e-300}], 1.0)
    optimizer.step()
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(20):
            with pytest.raises(KeyboardInterrupt), torch.enable_grad():
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                while True:
                    optimizer.step()
            assert len({x for w in weights for x in (optimizer.state[w]["step"], -w[0].item())}) == 1
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def test_a_pickle_names_nothing_of_the_runtime():
    optimizer = optim.AdamW(params())
    train(optimizer, range(1))
    assert b"opkiln_runtime" not in pickle.dumps(optimizer)


def scaled_steps(optimizer, gradients, unscale=False):
    scaler, [weight] = torch.amp.GradScaler("cpu", 256.0), optimizer.param_groups[0]["params"]
    for gradient in gradients:
        optimizer.zero_grad()
        scaler.scale((weight.float() * gradient).sum()).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return scaler


@pytest.mark.parametrize(
    ("dtype", "limit", "unscale"),
    [(torch.float16, None, False), (torch.float16, 3.0, False), (torch.float32, 3.0, True)],
)
def test_a_scaled_run_is_the_plain_run_without_its_overflows(dtype, limit, unscale):
    gradients = torch.tensor([[1, -2], [4, 3], [0.5, 2]])
    overflow = torch.tensor([1, 1e4 if dtype is torch.float16 else torch.inf])
    weight, expected = torch.ones(2, dtype=dtype, requires_grad=True), torch.ones(2)
    optimizer = optim.AdamW([weight], 0.1, eps=1.0, master_weights=True, max_grad_norm=limit)
    scaler = scaled_steps(optimizer, [overflow, gradients[0], overflow, *gradients[1:]], unscale)
    peer = torch.optim.AdamW([expected], 0.1, eps=1.0)
    for expected.grad in gradients.clone():
        torch.nn.utils.clip_grad_norm_([expected], limit or torch.inf)
        peer.step()
    state = optimizer.state[weight]
    close(state.get("master_weights", weight.detach()), expected)
    close(state["exp_avg_sq"], peer.state[expected]["exp_avg_sq"])
    assert (state["step"], scaler.get_scale()) == (3, 64)


def test_a_skipped_step_keeps_a_param_that_is_rounded_at_random_and_has_gaps():
    weight = torch.arange(40, dtype=torch.float16)[::2].requires_grad_()
    scaled_steps(optim.SGD([weight], 0.1, weight_decay=0.5), [torch.inf])
    assert weight.tolist() == [*range(0, 40, 2)]


def test_a_refused_step_does_not_scale_the_next_one_twice():
    weight, scaler = torch.zeros(2, requires_grad=True), torch.amp.GradScaler("cpu", 256.0)
    optimizer = optim.SGD([weight], 1.0)
    scaler.scale(weight.sum()).backward()
    optimizer.param_groups[0]["lr"] = -1
    with pytest.raises(ValueError, match="lr must"):
        scaler.step(optimizer)
    optimizer.param_groups[0]["lr"] = 1
    scaler.step(optimizer)
    assert weight.tolist() == [-1, -1]


@pytest.mark.parametrize(
    "ask", [lambda o: o.state_dict(), copy.deepcopy, lambda o: (o.zero_grad(), o.step())]
)
def test_a_gpu_is_asked_whether_it_skipped_only_when_the_count_is_needed(monkeypatch, ask):
    class OnGpu(torch.Tensor):
        is_cuda = True

    waits = []
    event = SimpleNamespace(synchronize=lambda: waits.append(1))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=lambda: event))
    weight = torch.zeros(2)
    weight.grad, optimizer = torch.ones(2), optim.SGD([weight], 1.0)
    optimizer.found_inf = torch.ones(()).as_subclass(OnGpu)
    optimizer.step()
    del optimizer.found_inf
    assert (weight.tolist(), waits) == ([0, 0], [])
    ask(optimizer)
    assert (optimizer.state[weight]["step"], waits) == (0, [1])


ARGUMENTS = {"learning_rate": 0.01, "adam_beta1": 0.5, "adam_beta2": 0.6, "adam_epsilon": 1e-3}
ARGUMENTS |= {"weight_decay": 0.5, "max_steps": 3, "per_device_train_batch_size": 2, "use_cpu": True}
ARGUMENTS |= {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "bf16": False}


def trains_as_with_its_own_optimiser(make_trainer):
    from language_models import tiny_model

    start = tiny_model("llama")
    trainers = []
    for is_ours in (True, False):
        trainers.append(trainer := make_trainer(copy.deepcopy(start)))
        if is_ours:
            optim.AdamW.use_in(trainer)
        trainer.train()
    ours, theirs = trainers
    assert type(ours.optimizer.optimizer) is optim.AdamW
    assert [group["weight_decay"] for group in ours.optimizer.param_groups] == [0.5, 0]
    close(ours.model.state_dict(), theirs.model.state_dict(), rtol=1e-4, atol=1e-5)
    assert not torch.allclose(ours.model.model.norm.weight, start.model.norm.weight, atol=1e-4)
    return ours


def test_a_trainer_keeps_its_settings_and_its_groups(tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    data = [{"input_ids": row, "labels": row} for row in torch.arange(1, 43).reshape(6, 7)]
    arguments = transformers.TrainingArguments(tmp_path, **ARGUMENTS)
    trainer = trains_as_with_its_own_optimiser(
        lambda m: transformers.Trainer(m, arguments, train_dataset=data)
    )
    with pytest.raises(ValueError, match="AdamW: the trainer must have no optimiser yet"):
        optim.AdamW.use_in(trainer)
    trainer.optimizer = None
    with pytest.raises(ValueError, match="AdamW: weight_decay must be set in the trainer's arguments"):
        optim.AdamW.use_in(trainer, weight_decay=0.1)
    with pytest.raises(TypeError, match=r"AdamW: trainer must be a transformers\.Trainer"):
        optim.AdamW.use_in(arguments)
    arguments.weight_decay = 0
    user_package().torch.optim.Lion.use_in(trainer, master_weights=True)
    arguments.learning_rate = 0.25  # as a search does
    assert trainer.create_optimizer().defaults.items() >= {"lr": 0.25, "master_weights": True}.items()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_trls_trainers_keep_theirs(kind, tmp_path):
    from trl_trainers import trl_trainer

    trains_as_with_its_own_optimiser(lambda model: trl_trainer(kind, model, tmp_path, **ARGUMENTS))
