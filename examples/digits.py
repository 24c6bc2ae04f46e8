"""Trains a small network on scikit-learn's handwritten digits, with opkiln's tape and optimiser."""

import argparse
import itertools
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits
from tqdm import trange

import opkiln as ok

WIDTHS = (64, 128, 128, 10)
BATCH = 64

Layers = list[tuple[ok.Tensor, ok.Tensor]]


def make_layers(rng: np.random.Generator, device: str = "cpu") -> Layers:
    def param(values: np.ndarray) -> ok.Tensor:
        return ok.Tensor(values.astype(np.float32), requires_grad=True).to(device)

    return [
        (param(rng.normal(0, (2 / fan_in) ** 0.5, (fan_in, fan_out))), param(np.zeros(fan_out)))
        for fan_in, fan_out in itertools.pairwise(WIDTHS)
    ]


def predict(layers: Layers, x: ok.Tensor) -> ok.Tensor:
    for weight, bias in layers[:-1]:
        x = (x @ weight + bias).gelu()
    weight, bias = layers[-1]
    return x @ weight + bias


def train_step(layers: Layers, optimizer: ok.optim.AdamW, images: ok.Tensor, labels: ok.Tensor) -> ok.Tensor:
    with ok.GradientTape() as tape:
        loss = ok.cross_entropy(predict(layers, images), labels, label_smoothing=0.1)
    optimizer.step(tape.gradient(loss, layers))
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    device = options.device

    images, labels = load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.2, random_state=0, stratify=labels
    )
    rng = np.random.default_rng(0)
    layers = make_layers(rng, device)
    optimizer = ok.optim.AdamW(layers, lr=3e-3)
    print(f"kernels: {ok.cpu_info() if device == 'cpu' else layers[0][0].device}")

    start = time.perf_counter()
    progress = trange(options.steps, desc="training", unit="step")
    for step in progress:
        rows = rng.integers(len(train_images), size=BATCH)
        batch = (ok.Tensor(array[rows]).to(device) for array in (train_images, train_labels))
        loss = train_step(layers, optimizer, *batch)
        if step % 50 == 0:
            progress.set_postfix(loss=f"{loss:.3f}")

    guesses = predict(layers, ok.Tensor(test_images).to(device)).numpy().argmax(axis=1)
    accuracy, seconds = np.mean(guesses == test_labels), time.perf_counter() - start
    print(f"accuracy on {len(test_labels)} held-out images: {accuracy:.1%}, in {seconds:.1f} s")


if __name__ == "__main__":
    # Products this small gain nothing from threads, and on a busy machine OpenBLAS's wait for each other.
    with threadpool_limits(1, "blas"):
        main()
