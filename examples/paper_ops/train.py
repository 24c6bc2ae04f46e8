"""Trains one attention head to find the marked item in a set and name its class."""

import numpy as np

import opkiln as ok
import paper_ops

CLASSES, WIDTH, ITEMS, BATCH, STEPS = 8, 32, 16, 64, 300


def batch(rng, items):
    """Sets of noisy one-hot items. The last feature marks one item, whose class is the label."""
    classes = rng.integers(CLASSES, size=(BATCH, items))
    marked = rng.integers(items, size=BATCH)
    sets = np.eye(CLASSES + 1)[classes] + 0.1 * rng.standard_normal((BATCH, items, CLASSES + 1))
    sets[np.arange(BATCH), marked, -1] += 1
    return sets.astype(np.float32), classes[np.arange(BATCH), marked]


def initial(rng):
    params = {
        "embed": rng.standard_normal((CLASSES + 1, WIDTH)),
        "query": np.zeros(WIDTH),
        "read": rng.standard_normal((WIDTH, CLASSES)) / np.sqrt(WIDTH),
        "alpha": 0.5,
        "weight": np.ones(WIDTH),
        "bias": np.zeros(WIDTH),
        "s": 0.5,
        "alpha_p": 0.2,
        "alpha_n": 0.2,
    }
    return {name: np.array(value, np.float32) for name, value in params.items()}


def model(params, sets):
    items = paper_ops.dyt(sets @ params["embed"], params["alpha"], params["weight"], params["bias"])
    attention = paper_ops.ssmax(items @ params["query"], params["s"])
    pooled = (attention[:, None, :] @ items)[:, 0]
    hidden = paper_ops.xielu(pooled, ok.softplus(params["alpha_p"]), ok.softplus(params["alpha_n"]))
    return hidden @ params["read"]


def loss(params, sets, labels):
    return ok.cross_entropy(model(params, sets), labels)


def main():
    rng = np.random.default_rng(0)
    params = initial(rng)
    optimizer = ok.optim.Adam(params, lr=0.02)
    for step in range(STEPS):
        value, grads = ok.value_and_grad(loss)(params, *batch(rng, ITEMS))
        optimizer.step(grads)
        if step % 50 == 0:
            print(f"step {step:3}: loss {float(value):.4f}")
    for items in (ITEMS, 16 * ITEMS):
        sets, labels = batch(rng, items)
        print(f"accuracy on sets of {items}: {np.mean(model(params, sets).argmax(-1) == labels):.2f}")


if __name__ == "__main__":
    main()
