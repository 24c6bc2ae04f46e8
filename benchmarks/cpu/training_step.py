"""Times a fine-tuning step of a language model, stock and patched, and measures its peak memory.

    python benchmarks/cpu/training_step.py [--write] [--only stock opkiln]

Each contender has a process of its own, and is given its best time. Memory is the peak resident set of a
step, less that between steps, which holds the weights and the optimiser's state. It needs Linux with glibc.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import opkiln as ok
import opkiln.torch as ot
import report
from opkiln_runtime.torch import private
from opkiln_runtime.torch.products import onednn_is_faster
from peak_memory import peak_megabytes


class Contender(NamedTuple):
    title: str
    is_patched: bool = False
    is_lora: bool = False
    is_compiled: bool = False
    has_onednn: bool = True


class Result(NamedTuple):
    seconds: float
    megabytes: float
    losses: list[float]


CONTENDERS = {
    "stock": Contender("stock"),
    "compile": Contender("torch.compile", is_compiled=True),
    "opkiln": Contender("opkiln", is_patched=True),
    "no-onednn": Contender("opkiln without oneDNN", is_patched=True, has_onednn=False),
    "lora-stock": Contender("stock", is_lora=True),
    "lora-opkiln": Contender("opkiln", is_patched=True, is_lora=True),
}


def length(contender: Contender, options: argparse.Namespace) -> int:
    """Without bfloat16 instructions, PyTorch's products take minutes for a step of the whole length."""
    is_slow = contender.is_lora and not private.cpu_multiplies_bfloat16()
    return int(options.length // 16 if is_slow else options.length)


def make_step(
    contender: Contender, options: argparse.Namespace
) -> tuple[Callable[[], float], Callable[[], float]]:
    """What takes a step, and what gives the megabytes of the weights and the optimiser's state."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if contender.is_lora else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).train()
    tokens = torch.randint(model.config.vocab_size, (2, length(contender, options)))
    if contender.is_lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    params = [param for param in model.parameters() if param.requires_grad]
    if contender.is_patched:
        ot.patch(model, fuse_head=True)
        optimizer = ot.optim.AdamW(params, 1e-5)
    else:
        optimizer = torch.optim.AdamW(params, 1e-5, fused=True)
    if contender.is_compiled:
        # The layers share one compilation. That of the whole model takes many minutes.
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)

    def step() -> float:
        with torch.autocast("cpu", enabled=contender.is_lora):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def held() -> float:
        state = [
            value for own in optimizer.state.values() for value in own.values() if torch.is_tensor(value)
        ]
        return sum(tensor.nbytes for tensor in (*model.parameters(), *state)) / 1e6

    return step, held


def measure(contender: Contender, options: argparse.Namespace) -> Result:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(ok.get_num_threads())
    torch.backends.mkldnn.enabled = contender.has_onednn
    step, held = make_step(contender, options)
    losses, times = [step()], []  # this one compiles, and makes the optimiser's state

    def timed_step() -> None:
        start = time.perf_counter()
        losses.append(step())
        times.append(time.perf_counter() - start)

    megabytes = held() + peak_megabytes(timed_step)
    while len(times) < 5 and sum(times) < options.seconds:
        timed_step()
    return Result(min(times), megabytes, losses[:2])


def work(contender: Contender, options: argparse.Namespace) -> str:
    kind = "LoRA, bfloat16" if contender.is_lora else "full, float32"
    return f"{kind}, 2 x {length(contender, options)} tokens"


def table(results: dict[Contender, Result], options: argparse.Namespace) -> str:
    rows = []
    for contender, result in results.items():
        stock = results.get(Contender("stock", is_lora=contender.is_lora))
        speed = f"{stock.seconds / result.seconds:.2f}" if stock else ""
        share = f"{result.megabytes / stock.megabytes:.2f}" if stock and stock.megabytes else ""
        figures = [f"{result.seconds:.2f} s", speed, f"{result.megabytes:,.0f} MB", share]
        losses = ", ".join(f"{loss:.4f}" for loss in result.losses)
        rows.append([work(contender, options), contender.title, *figures, losses])
    return report.table(["step", "by", "time", "speed-up", "peak memory", "of stock's", "first losses"], rows)


def headline(results: dict[Contender, Result]) -> str:
    stock, ours = results[CONTENDERS["stock"]], results[CONTENDERS["opkiln"]]
    speed, share = stock.seconds / ours.seconds, ours.megabytes / stock.megabytes
    text = f"**{speed:.2f} times as fast, in {share:.0%} of the peak memory**"
    text += ", counting the weights, the optimiser's state, the gradients and the activations."
    if fused := results.get(CONTENDERS["no-onednn"]):
        text += f" Fusion alone gives {stock.seconds / fused.seconds:.2f}, and a faster BLAS the rest."
    return text


def plot(results: dict[Contender, Result], options: argparse.Namespace, path: Path) -> None:
    from matplotlib.figure import Figure

    full = {contender: result for contender, result in results.items() if not contender.is_lora}
    figure = Figure(figsize=(9, 2.5), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    titles = ["time of a step", "peak memory, with weights and optimiser state"]
    for field, (panel, title, label) in enumerate(
        zip(panels, titles, ["{:.1f} s", "{:,.0f} MB"], strict=True)
    ):
        colours = ["tab:blue" if contender.is_patched else "silver" for contender in full]
        bars = panel.barh([c.title for c in full], [result[field] for result in full.values()], color=colours)
        panel.bar_label(bars, fmt=label, padding=3)
        panel.set_title(title, fontsize=10)
        panel.set_xticks([])
        panel.margins(x=0.18)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    name, threads = Path(options.model).name, ok.get_num_threads()
    figure.suptitle(f"Fine-tuning {name}: {work(CONTENDERS['stock'], options)}, {threads} CPU threads")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=6, help="for each contender's timed steps")
    parser.add_argument("--write", action="store_true", help="update the docs, the README and its plot")
    options = parser.parse_args()
    if options.write and not {"stock", "opkiln"} <= set(options.only):
        parser.error("--write needs the contenders stock and opkiln")

    results = {}
    for name in (name for name in options.only if CONTENDERS[name].has_onednn or onednn_is_faster()):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[CONTENDERS[name]] = process.submit(measure, CONTENDERS[name], options).result()
        print(name, results[CONTENDERS[name]], flush=True)
    machine = f"{report.machine('PyTorch').removesuffix('.')}, transformers {transformers.__version__}."
    print(text := f"{machine}\n\n{table(results, options)}")
    if options.write:
        report.fill("docs/fine-tuning.md", step=text)
        report.fill("README.md", step=headline(results))
        plot(results, options, report.ROOT / "docs/images/fine-tuning.png")


if __name__ == "__main__":
    main()
