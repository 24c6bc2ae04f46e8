"""Trains a patched PyTorch model with DistributedDataParallel: gloo on CPUs, NCCL on GPUs.

    torchrun --nproc-per-node=2 examples/ddp.py
    python examples/ddp.py                        # one process, on the ranks' joined batch

The task is to learn which class a fixed random teacher gives each random input.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import opkiln.torch as ot

FEATURES, HIDDEN, CLASSES = 16, 64, 4
BATCH = 240  # over all ranks


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(FEATURES, HIDDEN), nn.LayerNorm(HIDDEN), nn.GELU(), nn.Linear(HIDDEN, CLASSES)
    )


def train(model: nn.Module, steps: int, rank: int, ranks: int, device: torch.device) -> None:
    optimizer = ot.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    generator = torch.Generator().manual_seed(1)
    teacher = torch.randn(FEATURES, CLASSES, generator=generator)
    for step in range(1, steps + 1):
        inputs = torch.randn(BATCH, FEATURES, generator=generator)[rank::ranks]
        labels = (inputs @ teacher).argmax(1)
        loss = ot.cross_entropy(model(inputs.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if rank == 0 and (step in (1, steps) or step % 50 == 0):
            print(f"step {step}: loss {loss.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--cpu", action="store_true", help="use the CPU even where there are GPUs")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write each rank's weights there")
    options = parser.parse_args()

    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if BATCH % ranks:  # the mean of the ranks' means must be the batch's mean
        parser.error(f"the number of ranks must divide the batch of {BATCH}, got {ranks}")
    device = torch.device("cpu")
    if torch.cuda.is_available() and not options.cpu:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)

    model = make_model().to(device)
    swapped = ot.patch(model)
    if rank == 0:
        print(f"{ranks} rank(s) on {device.type}; swapped {swapped}")
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        train(nn.parallel.DistributedDataParallel(model), options.steps, rank, ranks, device)
        dist.destroy_process_group()
    else:
        train(model, options.steps, rank, ranks, device)
    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), options.save / f"rank{rank}.pt")


if __name__ == "__main__":
    main()
