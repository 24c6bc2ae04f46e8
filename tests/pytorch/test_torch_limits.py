"""Corners in which PyTorch's own rules or limits apply to an op."""

import pytest
from torch_cases import close, torch

import opkiln.torch as ot
from opkiln_tool import op


@pytest.mark.parametrize(
    "route", [lambda f: f, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)]
)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.ones(3, dtype=torch.bfloat16), torch.tensor(0.5)),
        (torch.ones(3), torch.tensor(0.5, dtype=torch.float64)),
        (torch.ones(3, dtype=torch.int64), torch.tensor(0.5, dtype=torch.float16)),
        (torch.tensor(1, dtype=torch.bfloat16), torch.tensor(0.5)),
    ],
)
def test_a_tensor_of_rank_0_promotes_as_in_pytorch(route, a, b):
    torch.compiler.reset()
    b = b.clone().requires_grad_()
    results = route(lambda a, b: ot.mul(a, b))(a, b), a * b
    close(*[(y, torch.autograd.grad(y.sum(), b)) for y in results])


def test_it_promotes_so_under_vmap():
    a, b = torch.ones(2, 3, dtype=torch.bfloat16), torch.tensor([0.5, 2])
    close(torch.vmap(ot.mul)(a, b), (a * b[:, None]).bfloat16())


@pytest.mark.parametrize("budget", [0.05, 0.5])
def test_a_compiled_backward_has_the_forwards_mask_under_a_memory_budget(budget):
    torch.compiler.reset()
    x = torch.ones(30, 40, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = torch.compile(lambda v: ot.dropout(v, 0.5) ** 2, backend="aot_eager_decomp_partition")(x)
        y.sum().backward()
    close(x.grad, 2 * y)


def test_an_op_may_have_more_operands_than_the_dispatcher_takes_arguments():
    many = op("x * (" + " + ".join(f"mean(abs(x - {i})) ** 2" for i in range(60)) + ")").torch
    x = torch.randn(3, 8, dtype=torch.float64, requires_grad=True)
    expected = x * sum((x - i).abs().mean(-1, keepdim=True) ** 2 for i in range(60))
    results = torch.compile(lambda x: many(x), backend="aot_eager", fullgraph=True)(x), expected
    close(*[(y, torch.autograd.grad(y.sum(), x)) for y in results])
