"""Where a trace on its own would differ from eager PyTorch."""

import operator
import os
import types

import pytest
from fuse_checks import agree, fuse, normal, torch

nn = torch.nn


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.clone(), x.clone()),
        lambda x: (x.clone(), x.clone()[None]),
        lambda x: (torch.zeros_like(x), torch.zeros_like(x)),
        lambda x: (torch.arange(3) + 1, torch.arange(3) + 1),
    ],
)
def test_equal_results_have_memory_of_their_own(function):
    first, second = fuse(function)(torch.ones(8))
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize(("dtype", "compare"), [(torch.bfloat16, operator.eq), (torch.float16, operator.gt)])
def test_a_number_is_rounded_to_the_half_tensor_that_it_is_compared_with(dtype, compare):
    x = torch.tensor([-1e4, 0.3, 0.7, 1e9]).to(dtype)
    agree(lambda x: compare(x, 0.3), x)
    fused = fuse(given := lambda x, number: compare(x, number))
    for number in (-1e4, 0.3, 0.7, 1e9):
        agree(given, x, number, fused=fused)


def test_a_key_that_was_missing_is_followed(monkeypatch):
    def scaled(x):
        return x if os.environ.get("FUSE_TEST_FLIP") is None else x[None]

    agree(scaled, normal(8), fused=(fused := fuse(scaled)))
    monkeypatch.setenv("FUSE_TEST_FLIP", "1")
    agree(scaled, normal(8), fused=fused)


@pytest.mark.parametrize("make", [lambda: types.ModuleType("settings"), type("Settings", (), {}), nn.Module])
def test_an_attribute_that_was_missing_is_followed(make):
    def with_default(x):
        return x[getattr(settings, "rows", 0)]

    def catching(x):
        try:
            return x[settings.rows]
        except AttributeError:
            return x

    for function in (with_default, catching):
        settings, fused = make(), fuse(function)
        agree(function, normal(8), fused=fused)
        settings.rows = 1
        agree(function, normal(8), fused=fused)


@pytest.mark.parametrize(("base", "name"), [(object, "part"), (nn.Module, "part"), (nn.Module, "forward")])
def test_a_method_that_its_class_replaces_is_followed(base, name):
    class Layer(base):
        def part(self, x):
            return x[0]

        def forward(self, x):
            return self.part(x)

    layer = Layer()
    function = layer if base is nn.Module else layer.forward
    agree(function, normal(8), fused=(fused := fuse(function)))
    setattr(Layer, name, lambda self, x: x[1])
    agree(function, normal(8), fused=fused)


def test_a_hook_on_every_module_is_followed():
    module = nn.Sequential(nn.Identity())
    agree(module, normal(8), fused=(fused := fuse(module)))
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y[None]):
        agree(module, normal(8), fused=fused)
    agree(module, normal(8), fused=fused)


def test_a_dim_out_of_range_raises():
    with pytest.raises(IndexError, match="got 2"):
        fuse(lambda x: x.softmax(2))(normal(3, 8))


def test_a_refusal_of_pytorchs_own_module_points_to_no_line_of_opkilns():
    with pytest.raises(NotImplementedError, match="it writes to") as error:
        fuse(nn.BatchNorm1d(8).double())(normal(3, 8))
    assert "captures.py" not in str(error.value)


def test_unread_logits_are_read():
    from language_models import batch, patched_copy, tiny_model

    model, _ = patched_copy(tiny_model("llama"), fuse_head=True)
    squares = fuse(lambda logits: logits * logits)
    found, expected = squares(model(**batch()).logits), model(batch()["input_ids"]).logits.square()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.mean(), model.lm_head.weight) for y in (found, expected))
    )
