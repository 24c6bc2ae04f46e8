"""Fine-tunes a causal language model from Hugging Face on a text file, in full or with LoRA.

    python examples/finetune.py book.txt --save tuned
    python examples/finetune.py book.txt --bfloat16
    python examples/finetune.py book.txt --lora 16
    python examples/finetune.py book.txt --model folder/with/a/mamba
    torchrun --nproc-per-node=2 examples/finetune.py book.txt

`--stock` takes the same steps without opkiln, to compare the losses. Needs `pip install ".[finetune]"`.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import nn

import opkiln.torch as ot


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {number}")
    return number


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--lora", type=positive, metavar="RANK", help="train only adapters of this rank")
    parser.add_argument("--bfloat16", action="store_true", help="keep the weights in bfloat16")
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--batch", type=positive, default=2, help="sequences in a step, over all ranks")
    parser.add_argument("--length", type=positive, default=512, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, help="the default is 5e-5, or 5e-4 with --lora")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write the model or its adapters there")
    parser.add_argument("--stock", action="store_true", help="do not use opkiln")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even where there are GPUs")
    return parser


def make_model(options: argparse.Namespace) -> nn.Module:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if options.bfloat16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    if options.lora:
        import peft

        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=options.lora,
            lora_alpha=2 * options.lora,
            target_modules="all-linear",
            # Mamba's code reads these layers' weights itself, and would go round an adapter.
            exclude_modules=r".*\.(mixer|mamba)\.(out_proj|dt_proj)",
        )
        model = peft.get_peft_model(model, config)
    if not options.stock:
        ot.patch(model, fuse_head=True)
    return model.train()


def train(model: nn.Module, tokens: torch.Tensor, options: argparse.Namespace, rank: int, ranks: int) -> None:
    params = [param for param in model.parameters() if param.requires_grad]
    lr = (5e-4 if options.lora else 5e-5) if options.lr is None else options.lr
    optimizer = torch.optim.AdamW(params, lr, fused=True) if options.stock else ot.optim.AdamW(params, lr)
    device, sequences = params[0].device, tokens.unfold(0, options.length, 1)
    generator = torch.Generator().manual_seed(1)
    for step in range(1, options.steps + 1):
        start = time.perf_counter()
        chosen = torch.randint(len(sequences), (options.batch,), generator=generator)
        batch = sequences[chosen[rank::ranks]].to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=options.bfloat16):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / ranks
        if ranks > 1:
            dist.all_reduce(mean)
        if rank == 0:
            print(f"step {step}: loss {mean.item():.4f} in {time.perf_counter() - start:.1f} s", flush=True)


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if options.batch % ranks:  # the mean of the ranks' means must be the batch's mean
        parser.error(f"the number of ranks, {ranks}, must divide --batch, got {options.batch}")
    if options.length < 2:
        parser.error("--length must be at least 2, so that there is a next token")
    try:
        text = options.text.read_text(encoding="utf-8-sig")
        if options.save:  # fail now, and not after the training
            options.save.mkdir(parents=True, exist_ok=True)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.length:
        parser.error(f"{options.text} has {len(tokens)} tokens, fewer than --length, {options.length}")

    device = torch.device("cpu")
    if torch.cuda.is_available() and not options.cpu:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    model = make_model(options).to(device)
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        train(nn.parallel.DistributedDataParallel(model), tokens, options, rank, ranks)
        dist.destroy_process_group()
    else:
        train(model, tokens, options, rank, ranks)

    if rank == 0 and not options.stock:
        print(ot.patch_report(model))
    if rank == 0 and options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
