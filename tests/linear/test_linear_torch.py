"""Ops over `linear` through the PyTorch bridge."""

import pytest
from linear_cases import (
    cross_entropy,
    every_case,
    head,
    package_of,
    targets,
    torch,
    use_small_chunks,
    with_gradients,
)
from torch.testing import assert_close

import opkiln as ok
from opkiln_runtime.torch import launch


@every_case
def test_values_and_gradients_are_those_of_pytorch(name, peer, inputs, options, monkeypatch):
    use_small_chunks(monkeypatch)
    ours = getattr(package_of(name).torch, name)
    assert_close(with_gradients(ours, inputs, **options), with_gradients(peer, inputs, **options))


@pytest.mark.parametrize(("learns", "count"), [((0, 1), 3), ((0,), 2), ((1,), 2), ("no_grad", 1)])
def test_only_the_needed_products_run(learns, count, monkeypatch):
    sizes = []
    for method in ("matmul", "add_product"):
        original = getattr(launch._Tensors, method)
        counted = lambda *a, original=original: sizes.append(1) or original(*a)  # noqa: E731
        monkeypatch.setattr(launch._Tensors, method, counted)
    inputs = [x.requires_grad_(learns == "no_grad" or index in learns) for index, x in enumerate(head())]
    with torch.set_grad_enabled(learns != "no_grad"):
        loss = ok.torch.linear_cross_entropy(*inputs, targets())
    if loss.requires_grad:
        loss.backward()
    assert len(sizes) == count


def test_a_second_backward_gives_the_same_bits():
    inputs = [x.requires_grad_() for x in head()]
    loss = ok.torch.linear_cross_entropy(*inputs, targets()) * 3
    loss.backward(retain_graph=True)
    first = [x.grad.clone() for x in inputs]
    loss.backward()
    assert all(torch.equal(x.grad, 2 * grad) for x, grad in zip(inputs, first, strict=True))


def test_a_second_derivative_raises():
    h, w = head()
    loss = ok.torch.linear_cross_entropy(h.requires_grad_(), w, targets())
    (dh,) = torch.autograd.grad(loss, h, create_graph=True)
    with pytest.raises(NotImplementedError, match="an op over linear has first derivatives"):
        (dh.sum() + loss).backward()
    with pytest.raises(NotImplementedError):
        torch.func.jvp(lambda h: ok.torch.linear_cross_entropy(h, w, targets()), (h.detach(),), (h.detach(),))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_compiled_graph_serves_every_number_of_tokens(reduction):
    torch.compiler.reset()
    compiled = torch.compile(ok.torch.linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(5, "default"), (4, "fail_on_recompile")]:
        inputs = [head()[0][:, :tokens].clone(), head()[1], targets()[:, :tokens].clone()]
        with torch.compiler.set_stance(stance):
            ours = with_gradients(compiled, inputs, reduction=reduction)
        assert_close(ours, with_gradients(cross_entropy, inputs, reduction=reduction))


def test_an_exported_program_trains():
    class Head(torch.nn.Module):
        def forward(self, h, w, target):
            return ok.torch.linear_cross_entropy(h, w, target)

    inputs = [*head(), targets()]
    exported = torch.export.export(Head(), tuple(inputs)).module()
    assert_close(with_gradients(exported, inputs), with_gradients(cross_entropy, inputs))


def test_vmap_gives_each_samples_gradient():
    def per_sample(function):
        return torch.vmap(torch.func.grad_and_value(function, (0, 1)), (0, None, 0))(*head(), targets())

    assert_close(per_sample(ok.torch.linear_cross_entropy), per_sample(cross_entropy))


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_exact_as_a_plain_product(autocast):
    inputs = [*head(torch.bfloat16), targets()]
    _, exact = with_gradients(cross_entropy, [inputs[0].double(), inputs[1].double(), inputs[2]])
    if autocast:
        inputs[1] = inputs[1].float()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        (loss,), ours = with_gradients(ok.torch.linear_cross_entropy, inputs)
    _, plain = with_gradients(
        lambda h, w, t: torch.nn.functional.cross_entropy(
            (h @ w.bfloat16().T).float().flatten(0, 1), t.flatten()
        ),
        inputs,
    )
    assert loss.dtype == torch.float32
    for x, one, other, truth in zip(inputs, ours, plain, exact, strict=False):
        assert one.dtype == x.dtype
        assert (one - truth).norm() < 1.5 * (other - truth).norm()
