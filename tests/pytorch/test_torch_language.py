"""Parts of rows, groups, random numbers and result dtypes, through the bridge."""

from functools import cache

import numpy as np
import pytest
from torch_cases import close, torch

import opkiln as ok
from opkiln_tool import load

F = torch.nn.functional

SCHEMA = """
schema_version: 1
package: bridged_language
ops:
  quantize:
    outputs: [{name: q, dtype: float8_e4m3fn}, {name: top, dtype: int64}, scale]
    formula:
      - scale = max(abs(x)) / 448
      - q = x / scale
      - top = argmax(x)
  weighted:
    inputs: [x, {name: w, kind: row}]
    params: {n: 2}
    loss: true
    formula: sum(x[:n]) * w
  chosen:
    inputs: [x, {name: words, kind: indices}]
    formula: gather(log_softmax(x), words)
"""


@cache
def user():
    return load(SCHEMA).torch


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator, dtype=torch.float64, requires_grad=True) for s in shapes]


def rotated(x, cos, sin):
    a, b, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


# Ours, PyTorch's, and the inputs' shapes for a size n.
CASES = {
    "rope": (lambda *a: ok.torch.rope(*a), rotated, lambda n: [(2, n, 2 * n + 3), (n, n), (n, n)]),
    "packed_glu": (
        lambda x: ok.torch.packed_glu(x, dim=0),
        lambda x: F.silu(x.chunk(2)[0]) * x.chunk(2)[1],
        lambda n: [(2 * n, 3)],
    ),
    "group_norm": (
        lambda *a: ok.torch.group_norm(*a, groups=2),
        lambda x, *a: F.group_norm(x, 2, *a),
        lambda n: [(3, 2 * n, 5), (2 * n,), (2 * n,)],
    ),
    "dims": (
        lambda x: ok.torch.softmax(x, dim=(1, 2)),
        lambda x: x.flatten(1).softmax(1).view_as(x),
        lambda n: [(2, n, 3)],
    ),
    "row": (
        lambda x, w: user().weighted(x, w, n=3),
        lambda x, w: (x[:, :3].sum(1) * w).mean(),
        lambda n: [(2, n), (2,)],
    ),
}
every_case = pytest.mark.parametrize(("ours", "theirs", "shapes"), CASES.values(), ids=CASES)


def with_gradients(function, inputs):
    result = function(*inputs)
    return result, torch.autograd.grad(result.sin().sum(), inputs)


@every_case
def test_eager_and_one_compiled_graph_agree_with_pytorch(ours, theirs, shapes):
    inputs = leaves(*shapes(4))
    close(with_gradients(ours, inputs), with_gradients(theirs, inputs))
    torch.compiler.reset()
    function = user().weighted if ours is CASES["row"][0] else None  # loaded before Dynamo traces
    compiled = torch.compile(
        (lambda x, w: function(x, w, n=3)) if function else ours,
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    for size, stance in [(6, "default"), (7, "fail_on_recompile")]:
        inputs = leaves(*shapes(size))
        with torch.compiler.set_stance(stance):
            close(with_gradients(compiled, inputs), with_gradients(theirs, inputs))


@every_case
def test_vmap_gives_each_samples_gradient(ours, theirs, shapes):
    first, *rest = shapes(4)
    inputs = leaves((3, *first), *rest)

    def per_sample(function):
        gradient = torch.func.grad(lambda *a: function(*a).sin().sum(), tuple(range(len(inputs))))
        return torch.vmap(gradient, (0, *[None] * len(rest)))(*inputs)

    close(per_sample(ours), per_sample(theirs))


def test_gather_under_compile_vmap_and_a_second_derivative():
    ours, generator = user().chosen, torch.Generator().manual_seed(0)

    def theirs(x, words):
        return x.log_softmax(-1).gather(-1, words.expand(len(x), -1))

    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for width, count, stance in [(6, 9, "default"), (7, 4, "fail_on_recompile")]:
        [x], words = leaves((3, width)), torch.randint(width, (3, count), generator=generator)
        with torch.compiler.set_stance(stance):
            found = with_gradients(lambda x, words=words: compiled(x, words), [x])
        close(found, with_gradients(lambda x, words=words: theirs(x, words), [x]))

    def per_sample(function):
        return torch.vmap(torch.func.grad(lambda *a: function(*a).sin().sum()), (None, 0))(x, words[:2])

    close(per_sample(ours), per_sample(theirs))
    assert torch.autograd.gradgradcheck(lambda x: ours(x, words), [x])


def test_results_keep_the_layout_of_attention_heads_and_of_channels_last():
    x, cos, sin = leaves((2, 5, 3, 8), (5, 4), (5, 4))
    heads = x.transpose(1, 2)
    assert ok.torch.rope(heads, cos, sin).stride() == heads.stride()
    images = x.detach().permute(0, 3, 1, 2)
    normed = ok.torch.group_norm(images, groups=2)
    assert normed.stride() == images.stride()
    close(normed, F.group_norm(images, 2))
    assert ok.torch.group_norm(images.to("meta"), groups=2).stride() == images.stride()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_size_must_be_whole_and_must_divide(device):
    x = torch.ones(2, 6, 3, device=device)
    with pytest.raises(ValueError, match=r"group_norm: groups must be a whole number, got 1\.5"):
        ok.torch.group_norm(x, groups=1.5)
    with pytest.raises(ValueError, match="divide the 6 channels, got 4"):
        ok.torch.group_norm(x, groups=4)


def test_a_seed_draws_what_it_does_on_numpy():
    (x,), seed = leaves((5, 40)), 2**64 - 3
    y = ok.torch.dropout(x, 0.25, seed=seed)
    np.testing.assert_array_equal(y.detach(), ok.dropout(x.detach().numpy(), 0.25, seed=seed))
    close(torch.autograd.grad(y.sum(), x)[0], (y != 0).double() / 0.75)
    with pytest.raises(
        ValueError, match=r"dropout: seed must be a whole number from 0 to 2\*\*64 - 1, got -1"
    ):
        ok.torch.dropout(x, seed=-1)


class Dropout(torch.nn.Module):
    def forward(self, x):
        return ok.torch.dropout(x * 1) * 1


@pytest.mark.parametrize("route", ["eager", "checkpoint", "compile", "export", "fx"])
def test_fresh_seeds_come_from_pytorchs_generator_and_the_backward_draws_the_same(route):
    (x,), module = leaves((200,)), Dropout()
    module(x)
    function = {
        "eager": lambda: module,
        "checkpoint": lambda: lambda x: torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False),
        "compile": lambda: torch.compile(module, fullgraph=True, backend="aot_eager"),
        "export": lambda: torch.export.export(module, (x,)).module(),
        "fx": lambda: torch.fx.symbolic_trace(module),
    }[route]()
    torch.manual_seed(1)
    first, second = function(x), function(x)
    torch.manual_seed(1)
    assert torch.equal(function(x), first)
    assert not torch.equal(first, second)
    close(torch.autograd.grad(first.sum(), x)[0], (first != 0).double() * 2)


def test_vmap_follows_its_randomness():
    x = torch.ones(2, 200, dtype=torch.float64)
    assert torch.equal(*torch.vmap(ok.torch.dropout, randomness="same")(x))
    assert not torch.equal(*torch.vmap(ok.torch.dropout, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(ok.torch.dropout)(x)


@pytest.mark.parametrize("route", ["eager", "vmap"])
def test_only_float_results_have_a_gradient(route):
    (x,) = leaves((3, 20))
    q, top, scale = (torch.vmap(user().quantize) if route == "vmap" else user().quantize)(x)
    expected = x.abs().amax(1) / 448
    close(q.float(), (x / expected[:, None]).to(torch.float8_e4m3fn).float().detach())
    close(top, x.argmax(1))
    assert not q.requires_grad
    close(torch.autograd.grad(scale.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_float8_is_read_directly_and_has_no_gradient():
    q = torch.tensor([1.5, -3]).to(torch.float8_e4m3fn).requires_grad_()
    y = ok.torch.relu(q)
    close(y, torch.tensor([1.5, 0]))
    assert not y.requires_grad
