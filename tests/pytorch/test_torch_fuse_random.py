"""Random PyTorch functions agree with eager in float64: in values, shapes, dtypes and gradients."""

import random
import re

import pytest
from fuse_checks import F, agree, normal, torch

# a, b and c are earlier values, d and e dims of a, k a bool, and s a float.
ELEMENTWISE = [
    "torch.tanh({a})",
    "F.silu({a}) * {b}",
    "F.softplus({a}) - {b}",
    "{a} * s + {b}",
    "{a} / (1 + {b}.square())",
    "torch.where({a} > 0.1, {b}, {c} * s)",
    "{a}.masked_fill({b} < -0.3, 2.5)",
    "{a}.clamp(-0.7, s) * {b}.detach()",
    "({a} * 2).add_({b}).mul_(0.5)",
    "({a} > 0.2).long() + {b}",
    "{a} * {a}.size({d})",
]
ALONG_A_ROW = [
    "{a}.sum({d}, keepdim={k})",
    "{a}.mean(({d}, {e}), keepdim={k})",
    "{a} - {b}.mean({d}, keepdim=True)",
    "{a}.amax({d}, keepdim={k})",
    "{a}.var({d}, correction=0, keepdim={k})",
    "{a}.logsumexp({d}, keepdim={k})",
    "{a}.softmax({d})",
    "F.layer_norm({a}, {a}.shape[{d}:], eps=s)",
    "{a}.gather({d}, index.expand({a}.narrow({d}, 0, 1).shape) % {a}.size({d}))",
    "{a}.mean()",
    "{a}.flip({d})",
]
VIEWS = [
    "{a}.unsqueeze({d})",
    "{a}.transpose({d}, {e})",
    "{a}.flatten({d}, {e})",
    "{a}.unflatten({d}, (2, -1))",
    "{a}[None].expand(2, *{a}.shape)",
    "{a}.chunk(2, {d})[{k:d}]",
    "{a}.narrow({d}, 1, {a}.size({d}) - 1)",
    "{a}.select({d}, -1)",
    "{a}[..., ::2]",
    "torch.cat([{a}, {b}], {d})",
    "torch.stack([{a}, {b}], {d})",
]
# What a formula cannot say, and a random function may yet ask for.
REFUSALS = "a kernel has one row|pairs different elements|cut one dim in two ways|a view merged from several"


def inputs_for(rng):
    shape = [rng.choice([1, 2, 3, 4, 4, 6]) for _ in range(rng.randint(1, 3))] + [rng.choice([4, 6])]
    partial = [size if rng.random() < 0.6 else 1 for size in shape]
    return [
        normal(*shape),
        normal(*shape),
        normal(*partial),
        normal(shape[-1]),
        torch.tensor(rng.randrange(9)),
        0.6,
    ]


def resized(rng, inputs):
    """Inputs of the same ranks, where sizes that were equal may no longer be."""
    sizes = [size if size == 1 else rng.choice([2, 4, 6, 8]) for size in inputs[0].shape]
    shapes = [
        [1 if old == 1 else new for old, new in zip(x.shape, sizes[-x.ndim :], strict=True)]
        for x in inputs[:4]
    ]
    return [*(normal(*shape) for shape in shapes), inputs[4], 0.9]


def runs(function, inputs):
    try:
        function(*inputs)
    except (RuntimeError, IndexError):
        return False
    return True


def random_function(rng, inputs):
    """Each line is tried as it is drawn, and kept if PyTorch can run it."""
    names, lines = ["x", "y", "z", "w"], []
    scope = {"torch": torch, "F": F, **dict(zip([*names, "index", "s"], inputs, strict=True))}
    usual = rng.choice([-1, -1, 0, -2])
    for number in range(rng.randint(3, 7)):
        while True:
            a, b, c = names[-1] if rng.random() < 0.7 else rng.choice(names), *rng.choices(names, k=2)
            d, e = usual if rng.random() < 0.7 else rng.randint(-3, 1), rng.randint(-2, 1)
            line = rng.choice(rng.choice([ELEMENTWISE, ALONG_A_ROW, VIEWS]))
            line = f"t{number} = " + line.format(a=a, b=b, c=c, d=d, e=e, k=rng.random() < 0.6)
            try:
                exec(line, scope)
            except (RuntimeError, IndexError, TypeError):
                continue
            if scope[f"t{number}"].numel():
                break
        names.append(f"t{number}")
        lines.append(line)
    results = ", ".join({names[-1]: None, rng.choice(names[4:]): None})
    source = "\n    ".join(["def function(x, y, z, w, index, s):", *lines, f"return {results}"])
    exec(source, scope)
    return scope["function"], source


@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 200), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_functions_agree_with_eager(seeds):
    refused = 0
    for seed in seeds:
        torch.manual_seed(seed)
        inputs = inputs_for(rng := random.Random(seed))
        function, source = random_function(rng, inputs)
        try:
            agree(function, *inputs)
            if runs(function, inputs := resized(rng, inputs)):
                agree(function, *inputs)
        except Exception as error:
            refused += 1
            if not (isinstance(error, NotImplementedError) and re.search(REFUSALS, str(error))):
                error.add_note(f"seed {seed}, shapes {[tuple(x.shape) for x in inputs[:4]]}\n{source}")
                raise
    assert refused <= len(seeds) / 4
