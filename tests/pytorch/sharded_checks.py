"""Checks that two ranks run on DTensors, each against the same work on whole tensors.

`python sharded_checks.py FOLDER` writes each rank's failures into that folder, by the name of the check.
"""

import copy
import json
import multiprocessing
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import opkiln.torch as ot

close = torch.testing.assert_close
WHOLE = Replicate()


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def compare(mesh, function, *pairs):
    """`pairs` has each input with its placement. Gives the placement of the first result."""
    plain = [value.clone().requires_grad_(value.is_floating_point()) for value, _ in pairs]
    spread = [distribute_tensor(value, mesh, [place]) for value, (_, place) in zip(plain, pairs, strict=True)]
    found = []
    for inputs in (plain, spread):
        results = function(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        loss = sum(result.sin().sum() for result in results)
        found.append([*results, *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])])
    close([tensor.full_tensor() for tensor in found[1]], found[0])
    return found[1][0].placements[0]


def elementwise_ops_stay_sharded(mesh, folder):
    for dim in range(2):
        assert compare(mesh, ot.swiglu, (normal(5, 3), Shard(dim)), (normal(5, 3), WHOLE)) == Shard(dim)
        assert compare(mesh, ot.mul, (normal(3), WHOLE), (normal(5, 3), Shard(dim))) == Shard(dim)
    assert compare(mesh, ot.mul, (normal(5, 3), Shard(0)), (normal(5, 3), Shard(1))) == Shard(0)
    assert compare(mesh, ot.mul, (normal(1, 3), Shard(0)), (normal(5, 3), WHOLE)) == WHOLE
    assert compare(mesh, ot.prelu, (normal(5, 3), Shard(1)), (normal(3), WHOLE)) == Shard(1)


def a_sharded_row_is_gathered(mesh, folder):
    for place, expected in ((Shard(0), Shard(0)), (Shard(1), Shard(1)), (Shard(2), WHOLE)):
        assert compare(mesh, ot.rms_norm, (normal(3, 5, 7), place), (normal(7), Shard(0))) == expected


def a_reduction_keeps_the_other_axes_sharded(mesh, folder):
    compare(mesh, ot.mse_loss, (normal(5, 4), Shard(1)), (normal(5, 4), WHOLE))
    assert compare(mesh, partial(ot.sum, dim=0), (normal(3, 5), Shard(1))) == Shard(0)
    assert compare(mesh, partial(ot.sum, dim=1), (normal(3, 5), Shard(1))) == WHOLE


def a_mean_loss_counts_the_targets_of_all_ranks(mesh, folder):
    for targets in ([0, -100, 2, 3, 1], [0, 1, 2, -100, -100]):
        for reduction, expected in (("mean", WHOLE), ("sum", WHOLE), ("none", Shard(0))):
            loss, target = partial(ot.cross_entropy, reduction=reduction), torch.tensor(targets)
            assert compare(mesh, loss, (normal(5, 4), Shard(0)), (target, Shard(0))) == expected
    compare(mesh, ot.cross_entropy, (normal(5, 4), Shard(1)), (torch.tensor([0, 3, 2, 3, 1]), WHOLE))


def parts_of_rows_and_groups_are_gathered(mesh, folder):
    tables = [(normal(5, 2), WHOLE), (normal(5, 2), Shard(1))]
    for dim, expected in enumerate((Shard(0), Shard(1), WHOLE)):
        assert compare(mesh, ot.rope, (normal(3, 5, 6), Shard(dim)), *tables) == expected
    for dim, expected in enumerate((Shard(0), WHOLE, WHOLE)):
        norm = partial(ot.group_norm, groups=2)
        assert compare(mesh, norm, (normal(3, 4, 5), Shard(dim)), (normal(4), Shard(0))) == expected


def a_recurrence_is_sharded_along_batch_or_heads_and_never_time(mesh, folder):
    scan = partial(ot.mamba2_scan, return_state=True)
    others = normal(2, 5, 3).abs(), -normal(3).abs(), normal(2, 5, 1, 6), normal(2, 5, 3, 6)
    for place, expected in ((Shard(0), Shard(0)), (Shard(1), WHOLE), (Shard(2), Shard(2))):
        assert compare(mesh, scan, (normal(2, 5, 3, 4), place), *((x, WHOLE) for x in others)) == expected


def every_rank_draws_as_one_process_does(mesh, folder):
    compare(mesh, partial(ot.dropout, seed=7), (normal(5, 4), Shard(0)))
    ones = distribute_tensor(torch.ones(64, dtype=torch.float64), mesh, [Shard(0)])
    torch.manual_seed(dist.get_rank())
    dropped = ot.dropout(ones).to_local()
    torch.manual_seed(0)
    close(dropped, ot.dropout(ones.full_tensor()))


def a_linear_head_shards_its_tokens_and_gathers_its_weight(mesh, folder):
    target = torch.tensor([[0, 1, -100], [5, -100, 2], [-100, -100, -100]])
    for dim, expected in enumerate((Shard(0), Shard(1), WHOLE)):
        pairs = [(normal(3, 3, 4), Shard(dim)), (normal(6, 4), Shard(dim % 2)), (target, WHOLE)]
        assert compare(mesh, ot.linear_cross_entropy, *pairs, (normal(6), Shard(0))) == WHOLE
        assert compare(mesh, partial(ot.linear_cross_entropy, reduction="none"), *pairs) == expected
        assert compare(mesh, ot.linear_log_probs, *pairs[:2], (target.clamp(min=0), WHOLE)) == expected


def with_every_target_ignored_the_gradients_are_zero(mesh, folder):
    hidden = distribute_tensor(normal(3, 4), mesh, [Shard(0)]).requires_grad_()
    weight, target = (distribute_tensor(whole, mesh) for whole in (normal(6, 4), torch.full((3,), -100)))
    loss = ot.linear_cross_entropy(hidden, weight, target)
    loss.backward()
    assert loss.full_tensor().isnan() and not hidden.grad.full_tensor().any()


def a_half_loss_is_summed_in_float32(mesh, folder):
    x = distribute_tensor(torch.full((4,), 200, dtype=torch.float16), mesh, [Shard(0)])
    close(ot.mse_loss(x, torch.zeros_like(x)).full_tensor(), torch.tensor(40000, dtype=torch.float16))


def a_mesh_of_two_dims(mesh, folder):
    for shape in ((1, 2), (2, 1)):
        grid, plain = init_device_mesh("cpu", shape), [normal(3, 5, 4), torch.randint(4, (3, 5))]
        logits = distribute_tensor(plain[0], grid, [Shard(1), Shard(2)]).requires_grad_()
        ot.cross_entropy(logits, distribute_tensor(plain[1], grid), dim=-1).backward()
        ot.cross_entropy(plain[0].requires_grad_(), plain[1], dim=-1).backward()
        close(logits.grad.full_tensor(), plain[0].grad)


def second_derivatives_are_those_of_one_process(mesh, folder):
    def slopes(x, weight):
        return torch.autograd.grad(ot.mul(x, weight).square().sum(), (x, weight), create_graph=True)

    compare(mesh, slopes, (normal(5, 3), Shard(0)), (normal(3), WHOLE))


def a_compiled_function_takes_dtensors(mesh, folder):
    function = torch.compile(lambda x, y: ot.mul(x + 1, y) * 2, backend="eager")
    assert compare(mesh, function, (normal(5, 3), Shard(0)), (normal(3), WHOLE)) == Shard(0)


def partial_sums_are_added_first(mesh, folder):
    x = normal(3, 4)
    close(ot.mul(*[DTensor.from_local(x, mesh, [Partial()])] * 2).full_tensor(), 4 * x * x)


def a_plain_tensor_beside_a_dtensor_is_refused(mesh, folder):
    x = distribute_tensor(normal(4, 3), mesh, [Shard(0)])
    with pytest.raises(TypeError, match=r"rms_norm: weight must be a DTensor, as x is, got a torch\.Tensor"):
        ot.rms_norm(x, normal(3))
    close(ot.mul(x, torch.tensor(2.0)).full_tensor(), 2 * x.full_tensor())


def train(model, optimizer, steps, share=slice(None)):
    for step in steps:
        optimizer.zero_grad()
        tokens = torch.randint(11, (4, 6), generator=torch.Generator().manual_seed(step))[share]
        (model(tokens)[..., 0] - tokens).square().mean().backward()
        optimizer.step()


def weights(model):
    return {name: p.full_tensor() if isinstance(p, DTensor) else p for name, p in model.state_dict().items()}


def small_model(dtype=torch.float32):
    """One param has fewer rows than there are ranks, and the others split unevenly."""
    layers = torch.nn.Embedding(11, 7), torch.nn.LayerNorm(7), torch.nn.Linear(7, 1)
    return torch.nn.Sequential(*layers).to(dtype)


def sharded(model, mesh, blocks):
    for block in blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp_trains_as_one_process_does(mesh, folder):
    alone = small_model()
    spread = copy.deepcopy(alone)
    assert ot.patch(spread)
    sharded(spread, mesh, [spread[2]])
    theirs = torch.optim.AdamW(alone.parameters(), 0.01, eps=1e-3)
    theirs.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.1) and None)
    train(alone, theirs, range(3))
    ours = ot.optim.AdamW(spread.parameters(), 0.01, eps=1e-3, max_grad_norm=0.1)
    train(spread, ours, range(3), slice(dist.get_rank(), None, 2))
    close(weights(spread), weights(alone))


def a_checkpoint_resumes_on_two_ranks_and_loads_in_one(mesh, folder):
    def fresh(is_sharded):
        model = small_model(torch.bfloat16)
        model = sharded(model, mesh, []) if is_sharded else model
        return model, ot.optim.AdamW(model.parameters(), 0.01, master_weights=True, stochastic_rounding=True)

    def states(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def loaded(is_sharded):
        pair = fresh(is_sharded)
        dcp.load(state := states(*pair), checkpoint_id=folder / "checkpoint")
        set_state_dict(*pair, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        return pair

    share, unbroken = slice(dist.get_rank(), None, 2), fresh(True)
    train(*unbroken, range(2), share)
    dcp.save(states(*unbroken), checkpoint_id=folder / "checkpoint")
    for ours, theirs in zip(loaded(False)[1].state.values(), unbroken[1].state.values(), strict=True):
        whole = {name: value if name == "step" else value.full_tensor() for name, value in theirs.items()}
        assert whole.keys() == {"step", "exp_avg", "exp_avg_sq", "master_weights"}
        close(ours, whole, rtol=0, atol=0)
    resumed = loaded(True)
    for pair in (unbroken, resumed):
        train(*pair, range(2, 4), share)
    close(weights(resumed[0]), weights(unbroken[0]), rtol=0, atol=0)


def replicas_round_alike_and_shards_do_not(mesh, folder):
    ones = torch.ones(2, 256, dtype=torch.bfloat16)
    for place in (WHOLE, Shard(0)):
        param = torch.nn.Parameter(distribute_tensor(ones.clone(), mesh, [place]))
        param.grad = DTensor.from_local(ones / 2, mesh, [Partial()])
        ot.optim.SGD([param], 2**-9, stochastic_rounding=True).step()
        first, second = DTensor.from_local(param.detach().to_local(), mesh, [Shard(0)]).full_tensor().chunk(2)
        assert set(first.flatten().tolist()) == {1, 1 - 2**-8}
        assert torch.equal(first, second) == (place == WHOLE)


def run_rank(rank, folder, names):
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    mesh, failures = init_device_mesh("cpu", (2,)), {}
    for name in names:
        torch.manual_seed(0)
        try:
            globals()[name](mesh, folder)
            failures[name] = ""
        except Exception:
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks share the imports, which take longer than the checks.
    start = multiprocessing.get_context("fork").Process
    ranks = [start(target=run_rank, args=(rank, Path(sys.argv[1]), sys.argv[2:])) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
