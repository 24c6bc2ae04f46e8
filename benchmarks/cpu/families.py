"""Times two layers of recurrent, hybrid and mixture-of-experts models, stock and patched.

    python benchmarks/cpu/families.py [--write] [--only Mamba RWKV]

A call is the forward and the backward in float32, without the embedding and the head. The contenders take
turns, and each is given its best time. "Saved" is what the forward keeps for the backward, beside the params.
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import opkiln as ok
import opkiln.torch as ot
import report
from opkiln_runtime.torch.products import onednn_is_faster


class Case(NamedTuple):
    title: str
    sizes: str  # whose they are
    family: str
    tokens: int
    settings: dict[str, Any]


MAMBA = {"hidden_size": 768}
LINEAR = {"layer_types": ["linear_attention"] * 2}
QWEN = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
MAMBA2 = {"hidden_size": 768, "num_heads": 24, "n_groups": 1}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
CASES = [
    Case("Mamba", "130M", "mamba", 256, MAMBA),
    Case("Mamba", "130M", "mamba", 512, MAMBA),
    Case(
        "Kimi Linear",
        "48B, dense MLPs",
        "kimi_linear",
        128,
        LINEAR | {"mlp_layer_types": ["dense"] * 2},
    ),
    Case("Mamba-2", "130M", "mamba2", 512, MAMBA2),
    Case("RWKV", "169M", "rwkv", 512, {"hidden_size": 768}),
    Case("Qwen3.5", "0.8B", "qwen3_5_text", 512, QWEN | LINEAR),
    Case("RecurrentGemma", "2B", "recurrent_gemma", 512, {}),
    Case("xLSTM", "width 768", "xlstm", 512, {"hidden_size": 768, "num_heads": 4, "num_blocks": 2}),
    Case("Mixtral", "8x7B, 2 experts", "mixtral", 64, EXPERTS),
    Case("gpt-oss", "20B, 4 experts", "gpt_oss", 128, {"num_local_experts": 4}),
]


def build(case: Case) -> nn.Module:
    """Draws the large weights cheaply: `transformers` takes longer over them than the benchmark does."""
    torch.manual_seed(0)
    tokens = {"vocab_size": 8, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.CONFIG_MAPPING[case.family](num_hidden_layers=2, **tokens, **case.settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).base_model
    model.to_empty(device="cpu")
    numbers = 0.02 * torch.randn(1_000_003)
    for module in reversed([*model.modules()]):
        params = [*module.parameters(recurse=False)]
        if (
            params
            and all(param.numel() > len(numbers) for param in params if param.ndim > 1)
            and params[0].ndim > 1
        ):
            for part in (part for param in params for part in param.detach().view(-1).split(len(numbers))):
                part.copy_(numbers[: len(part)])
            module._is_hf_initialized = True
    model.initialize_weights()
    trained: nn.Module = model.train()
    return trained


@contextmanager
def blas(has_onednn: bool) -> Iterator[None]:
    """Stock keeps oneDNN, which its convolutions use."""
    torch.backends.mkldnn.enabled = has_onednn
    yield
    torch.backends.mkldnn.enabled = True


def saved_bytes(model: nn.Module, forward: Callable[[], Tensor]) -> tuple[int, Tensor]:
    params, sizes = {param.data_ptr() for param in model.parameters()}, {}

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = forward()
    return sum(size for address, size in sizes.items() if address not in params), result.detach()


def bare_products(model: nn.Module, tokens: int) -> Callable[[], None]:
    """Each weight's three products, in PyTorch's default BLAS. Each expert takes every token."""
    matrices = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    for name, param in model.named_parameters():
        matrices += [*param] if param.ndim == 3 and ("experts" in name or "gate_weight" in name) else []
    rows = {size: torch.randn(tokens, size) for matrix in matrices for size in matrix.shape}

    @torch.no_grad()
    def run() -> None:
        for matrix in matrices:
            grad, x = rows[matrix.shape[0]], rows[matrix.shape[1]]
            x @ matrix.T, grad @ matrix, grad.T @ x

    return run


def seconds(call: Callable[[], None]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(case: Case, budget: float) -> list[str]:
    model = build(case)
    x, grad = torch.randn(2, 1, case.tokens, model.config.hidden_size)

    def forward() -> Tensor:
        result: Tensor = model(inputs_embeds=x.detach().requires_grad_(), use_cache=False)[0]
        return result

    def step() -> None:
        forward().backward(grad)
        model.zero_grad()

    stock_bytes, expected = saved_bytes(model, forward)
    ot.patch(model)
    our_bytes, found = saved_bytes(model, forward)
    assert (found - expected).norm() <= 1e-3 * expected.norm(), f"{case.title} is wrong"
    step()  # compiles the backward

    products, times = bare_products(model, case.tokens), dict[str, list[float]]()
    while len(times.get("stock", ())) < 5 and sum(map(sum, times.values())) < budget:
        ot.patch(model)
        for has_onednn in {False, onednn_is_faster()}:
            with blas(has_onednn):
                times.setdefault("oneDNN" if has_onednn else "ours", []).append(seconds(step))
        ot.unpatch(model)
        times.setdefault("stock", []).append(seconds(step))
        times.setdefault("products", []).append(seconds(products))
    best, share = {who: min(found) for who, found in times.items()}, our_bytes / stock_bytes

    def speed(who: str) -> str:
        if who not in best:
            return ""
        ratio = best["stock"] / best[who]
        return f"{best[who]:.2f} s, {ratio:.2f}"

    return [
        f"{case.title} ({case.sizes})",
        str(case.tokens),
        f"{best['stock']:.2f} s",
        f"{best['products']:.2f} s",
        speed("ours"),
        speed("oneDNN"),
        f"{stock_bytes / 1e6:,.0f} MB",
        f"{share:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=dict.fromkeys(case.title for case in CASES))
    parser.add_argument("--seconds", type=float, default=5, help="after which a row starts no further round")
    parser.add_argument("--write", action="store_true", help="update the docs")
    options = parser.parse_args()
    if options.write and options.only:
        parser.error("--write needs every family")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(ok.get_num_threads())

    rows = []
    for case in CASES:
        if not options.only or case.title in options.only:
            rows.append(measure(case, options.seconds))
            print(*rows[-1], sep=" | ", flush=True)
            gc.collect()
    head = ["family", "tokens", "stock", "bare products", "ours, and speed-up", "with oneDNN"]
    table = report.table([*head, "stock saves", "we save, of that"], rows)
    machine = f"{report.machine('PyTorch').removesuffix('.')}, transformers {transformers.__version__}."
    print(text := f"{machine}\n\n{table}")
    if options.write:
        report.fill("docs/fine-tuning.md", families=text)


if __name__ == "__main__":
    main()
