"""What holds for every op, built in or a user's."""

import numpy as np
import pytest
from torch.utils._python_dispatch import TorchDispatchMode
from torch_cases import KINDS, as_tuple, cases, close, floats, torch

from op_arguments import KEYWORDS
from sampling import RECURRENCES


@cases(*KINDS)
def test_values_and_gradients_are_those_of_the_numpy_op(case):
    inputs = case.inputs()
    keywords = KEYWORDS.get(case.name, {})
    arrays = [tensor.detach().clone().numpy() for tensor in inputs]
    results = as_tuple(case.function(*inputs))
    for result, expected in zip(
        results, as_tuple(getattr(case.package, case.name)(*arrays, **keywords)), strict=True
    ):
        np.testing.assert_array_equal(result.detach().numpy(), expected, strict=True)

    grads = tuple(torch.full_like(result, 0.75) for result in results)
    given = tuple(grad.numpy() for grad in grads) if len(grads) > 1 else grads[0].numpy()
    expected = as_tuple(getattr(case.package, f"{case.name}_backward")(*arrays, given, **keywords))
    expected = tuple(torch.tensor(grad) for grad in expected if grad is not None)
    close(torch.autograd.grad(results, floats(inputs), grads), expected)


@cases("gelu", "prelu", "layer_norm", "cross_entropy", "max", "ramped_cube")
def test_first_and_second_derivatives_match_finite_differences(case):
    inputs = case.inputs(shape=(3, 4))
    if case.name in RECURRENCES:
        assert torch.autograd.gradcheck(case.function, inputs, check_batched_grad=True)
        with pytest.raises(NotImplementedError, match=case.name):
            torch.autograd.gradgradcheck(case.function, inputs)
        return
    if case.name == "stop_gradient":
        assert not torch.autograd.grad(case.total(*inputs), inputs)[0].any()
    else:
        assert torch.autograd.gradcheck(case.function, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(case.function, inputs, check_batched_grad=True)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "opkiln":
            self.seen.append((op, args))
        return op(*args, **(kwargs or {}))


@cases("gelu", "layer_norm", "z_loss")
def test_every_registered_op_passes_opcheck(case):
    inputs = case.inputs()
    with Calls() as calls:
        torch.autograd.grad(case.total(*inputs), floats(inputs))
    assert len(calls.seen) == 2  # the forward that saves residuals, and the backward that reads them
    with Calls() as plain:
        torch.func.grad(case.total)(*inputs)
    for op, arguments in [*calls.seen, *plain.seen]:
        has_derivative = any(arguments is other for _, other in plain.seen)
        has_derivative &= (
            case.name not in RECURRENCES or arguments is plain.seen[0][1]
        )  # its backward has none
        fresh = [
            a.detach().requires_grad_(has_derivative and a.is_floating_point()) if torch.is_tensor(a) else a
            for a in arguments
        ]
        assert set(torch.library.opcheck(op, fresh).values()) == {"SUCCESS"}


@cases("layer_norm", "cross_entropy", "add_layer_norm", "bias_gelu")
def test_one_compiled_graph_serves_every_shape(case):
    torch.compiler.reset()
    compiled = torch.compile(case.total, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in [((4, 6), "default"), ((7, 10), "fail_on_recompile")]:
        inputs = case.inputs(shape=shape)
        with torch.compiler.set_stance(stance):
            total = compiled(*inputs)
        expected = case.total(*inputs)
        close(total, expected)
        close(torch.autograd.grad(total, floats(inputs)), torch.autograd.grad(expected, floats(inputs)))


@cases("gelu", "prelu", "cross_entropy", "mse_loss", "max", "add_layer_norm")
@pytest.mark.parametrize("shared", ["nothing", "the first", "all but the first"])
def test_vmap_gives_each_samples_value_and_gradient(case, shared):
    samples = [case.inputs(seed=seed) for seed in range(3)]
    count = len(samples[0])
    common = {"nothing": [], "the first": [0] * (count > 1), "all but the first": range(1, count)}[shared]
    samples = [[samples[0][k] if k in common else x for k, x in enumerate(sample)] for sample in samples]
    dims = tuple(None if k in common else -1 for k in range(count))
    batch = [xs[0] if k in common else torch.stack(xs, -1) for k, xs in enumerate(zip(*samples, strict=True))]
    places = tuple(k for k, x in enumerate(batch) if x.is_floating_point())

    grads, totals = torch.vmap(torch.func.grad_and_value(case.total, places), dims)(*batch)
    for number, sample in enumerate(samples):
        total = case.total(*sample)
        close(totals[number], total)
        close(tuple(grad[number] for grad in grads), torch.autograd.grad(total, floats(sample)))


@cases("gelu", "layer_norm", "cross_entropy", "ramped_cube", recurrences=False)
def test_a_hessian_by_torch_func_is_that_of_double_backward(case):
    x, *rest = case.inputs(shape=(3, 4))

    def total(x):
        return case.total(x, *rest)

    close(torch.func.jacrev(torch.func.grad(total))(x), torch.autograd.functional.hessian(total, x))


@pytest.mark.slow
@cases(recurrences=False)
def test_forward_over_reverse_matches_finite_differences(case):
    checks = {"check_fwd_over_rev": True, "check_rev_over_rev": False, "check_undefined_grad": False}
    assert torch.autograd.gradgradcheck(case.function, case.inputs(shape=(3, 4)), **checks)
