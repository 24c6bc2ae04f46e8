"""A patched language model under FSDP2, on two gloo ranks. Run as a script, this starts the ranks."""

import copy
import os
import subprocess
import sys

import pytest
from language_models import assert_near, batch, has_fallen_back, tiny_model, transformers
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch_cases import torch

import opkiln as ok

ot, dist = ok.torch, torch.distributed


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one_stock_process(tmp_path):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, __file__, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr


def take_step(model, optimizer, rows=slice(None), ranks=1):
    """The ranks have different numbers of labels, and FSDP averages their gradients."""
    inputs = batch()
    count = (inputs["labels"][:, 1:] != -100).sum() / ranks
    output = model(inputs["input_ids"][rows], labels=inputs["labels"][rows], num_items_in_batch=count)
    (output.loss + output.logits[:, 1:].square().mean() / 10).backward()
    gradients = [param.grad for param in model.parameters()]
    optimizer.step()
    optimizer.zero_grad()
    return output, gradients


def sharded_copy(stock, patch_first, head_apart):
    model, mesh = copy.deepcopy(stock), dist.init_device_mesh("cpu", (2,))
    if patch_first:
        ot.patch(model, fuse_head=True)
    for module in [*model.model.layers, *([model.lm_head] if head_apart else []), model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    ot.patch(model, fuse_head=True)
    return model, ot.optim.AdamW(model.parameters(), 0.01, eps=1e-4)


def state_of(model, optimizer):
    return dict(zip(["model_state_dict", "optim_state_dict"], get_state_dict(model, optimizer), strict=True))


def check(rank, folder, tied, patch_first, head_apart):
    stock = tiny_model("llama", tie_word_embeddings=tied)
    stock_optimizer = torch.optim.AdamW(stock.parameters(), 0.01, eps=1e-4)
    model, optimizer = sharded_copy(stock, patch_first, head_apart)
    resumed = sharded_copy(stock, patch_first, head_apart)
    for step in range(3):
        if step == 2:
            checkpoint.save(state_of(model, optimizer), checkpoint_id=folder)
            model, optimizer = resumed
            checkpoint.load(state := state_of(model, optimizer), checkpoint_id=folder)
            set_state_dict(model, optimizer, **state)
        output, gradients = take_step(model, optimizer, slice(rank, rank + 1), ranks=2)
        expected, stock_gradients = take_step(stock, stock_optimizer)
        assert has_fallen_back(model) == head_apart
        assert_near(output.logits, expected.logits[rank : rank + 1], 1e-3)
        dist.all_reduce(loss := output.loss.detach() / 2)
        assert_near(loss, expected.loss, 1e-5)
        pairs = zip([*gradients, *model.parameters()], [*stock_gradients, *stock.parameters()], strict=True)
        for found, wanted in pairs:
            assert_near(found.full_tensor(), wanted, 1e-4)


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    check(rank, f"{folder}/0", tied=True, patch_first=True, head_apart=False)
    check(rank, f"{folder}/1", tied=False, patch_first=False, head_apart=False)
    check(rank, f"{folder}/2", tied=False, patch_first=True, head_apart=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    assert transformers.LlamaForCausalLM  # imported once, before the fork
    torch.multiprocessing.start_processes(run_rank, sys.argv[1:], nprocs=2, start_method="fork")
