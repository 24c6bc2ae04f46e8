"""Trains a small recurrent language model on the bytes of some text, and samples from it a byte at a time.

The mixer is the formula in ops.yaml, beside this file. Change it, and run this again.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import opkiln as ok
import opkiln_tool

HERE = Path(__file__).resolve().parent
BYTES, LAYERS, HEADS, HEAD_SIZE, TAPS = 256, 2, 4, 32, 4
WIDTH = HEADS * HEAD_SIZE
BATCH, CONTEXT, LEARNING_RATE = 8, 128, 4e-3

Array = Any  # a NumPy array, or a Tensor while a gradient is taken
Params = dict[str, Any]
State = tuple[Array, Array]  # a layer's latest inputs, for its convolution, and its mixer's memory

mixer = opkiln_tool.load(HERE / "ops.yaml").mixer


def initial(rng: np.random.Generator) -> Params:
    def normal(*shape: int, scale: float = WIDTH**-0.5) -> Array:
        return scale * rng.standard_normal(shape, np.float32)

    def layer() -> Params:
        return {
            **{name: normal(WIDTH, WIDTH) for name in ("q", "k", "v", "gate", "out")},
            **{name: normal(WIDTH, HEADS) for name in ("keep", "write")},
            "keep_bias": np.linspace(0, 4, HEADS, dtype=np.float32),  # memories of 2 to 55 bytes
            "taps": normal(WIDTH, TAPS, scale=TAPS**-0.5),
            "up": normal(WIDTH, 4 * WIDTH),
            "down": normal(4 * WIDTH, WIDTH, scale=0.01),
        }

    layers = [layer() for _ in range(LAYERS)]
    return {"embedding": normal(BYTES, WIDTH), "layers": layers, "head": normal(WIDTH, BYTES, scale=0.01)}


def block(p: Params, x: Array, state: State) -> tuple[Array, State]:
    """`x` is (batch, time, WIDTH). The state is the same size however long the text before it was."""
    window, memory = state
    u, window = ok.causal_conv(ok.rms_norm(x), p["taps"], state=window, return_state=True)
    q, k, v, gate = (
        (u @ p[name]).reshape(*x.shape[:2], HEADS, HEAD_SIZE) for name in ("q", "k", "v", "gate")
    )
    keep, write = u @ p["keep"] + p["keep_bias"], u @ p["write"]
    y, memory = mixer(q, k, v, keep, write, gate, state=memory, return_state=True)
    x = x + y.reshape(x.shape) @ p["out"]
    return x + ok.gelu(ok.rms_norm(x) @ p["up"]) @ p["down"], (window, memory)


def model(params: Params, tokens: Array, states: list[State] | None = None) -> tuple[Array, list[State]]:
    """The logits of each next byte, and the states from which a later call goes on."""
    x, new_states = params["embedding"][tokens], []
    for layer, state in zip(params["layers"], states or [(None, None)] * LAYERS, strict=True):
        x, new_state = block(layer, x, state)
        new_states.append(new_state)
    return ok.rms_norm(x) @ params["head"], new_states


def loss(params: Params, windows: Array) -> Array:
    logits, _ = model(params, windows[:, :-1])
    return ok.cross_entropy(logits.reshape(-1, BYTES), windows[:, 1:].ravel())


def draw_windows(rng: np.random.Generator, text: Array, count: int) -> Array:
    starts = rng.integers(len(text) - CONTEXT, size=(count, 1))
    return text[starts + np.arange(CONTEXT + 1)].astype(np.int64)


def train(params: Params, text: Array, steps: int, rng: np.random.Generator) -> None:
    optimizer = ok.optim.AdamW(params)
    for step in range(steps):
        value, grads = ok.value_and_grad(loss)(params, draw_windows(rng, text, BATCH))
        optimizer.lr = LEARNING_RATE * min(1, 3 * (1 - step / steps))
        optimizer.step(grads)
        if step % 50 == 0:
            print(f"step {step:4}: {float(value) / np.log(2):.2f} bits a byte", flush=True)


def sample(
    params: Params, prompt: bytes, count: int, temperature: float, rng: np.random.Generator
) -> Iterator[int]:
    """One call reads the prompt. Each later call is a single step, from the states that the last one left."""
    tokens, states = list(prompt), None
    for _ in range(count):
        logits, states = model(params, np.array([tokens]), states)
        tokens = [int(np.argmax(logits[0, -1] + temperature * rng.gumbel(size=BYTES)))]
        yield tokens[0]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="by default, opkiln's manual")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--prompt", type=os.fsencode, default="The ")
    parser.add_argument("--length", type=int, default=400, help="of the sample, in bytes")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest byte")
    options = parser.parse_args(argv)
    try:
        data = b"".join(
            path.read_bytes() for path in options.files or sorted(HERE.parents[1].glob("docs/*.md"))
        )
    except OSError as error:
        parser.error(str(error))
    if len(data) < (least := 10 * (CONTEXT + 1)):
        parser.error(f"the text must have at least {least} bytes, got {len(data)}")
    if not options.prompt:
        parser.error("--prompt must not be empty")

    rng = np.random.default_rng(0)
    text, held_out = np.split(np.frombuffer(data, np.uint8), [len(data) * 9 // 10])
    params = initial(rng)
    train(params, text, options.steps, rng)
    bits = float(loss(params, draw_windows(rng, held_out, 8 * BATCH))) / np.log(2)
    print(f"the last tenth, held out: {bits:.2f} bits a byte\n")
    continuation = bytes(sample(params, options.prompt, options.length, options.temperature, rng))
    print((options.prompt + continuation).decode(errors="replace"))


if __name__ == "__main__":
    main()
