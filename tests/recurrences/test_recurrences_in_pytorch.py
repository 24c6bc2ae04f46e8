"""Recurrences through the bridge: autograd, the compilers and the function transforms."""

import io

import pytest
from recurrence_cases import ENTRIES, inputs, mine, states

torch = pytest.importorskip("torch")
from loop_reference import loop  # noqa: E402

import opkiln.torch as ot  # noqa: E402


def tensors(name, batch=(2,), **lengths):
    arrays = [*inputs(name, batch, **lengths), *states(name, **lengths)]
    return [torch.tensor(x, requires_grad=x.dtype != bool) for x in arrays]


def scan(*arguments):
    return ot.selective_scan(*arguments[:-1], state=arguments[-1], return_state=True, reverse=True)


def plain_scan(*arguments):
    wide = [x.double() for x in arguments]
    [y], [last] = loop(ENTRIES["selective_scan"], wide[:-1], wide[-1:], reverse=True, dt_softplus=False)
    return y.float(), last.float()


def with_gradients(function, arguments):
    y, last = function(*arguments)
    total = y.sin().sum() + last.cos().sum()
    return y, last, *torch.autograd.grad(total, [x for x in arguments if x.requires_grad])


def assert_follows_the_loop(function, arguments):
    pairs = zip(with_gradients(function, arguments), with_gradients(plain_scan, arguments), strict=True)
    for got, expected in pairs:
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def test_autograd_follows_a_plain_loop():
    assert_follows_the_loop(scan, tensors("selective_scan"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_first_state_may_be_a_number(dtype):
    def running_sum(x):
        return ot.linear_recurrence(x, 1.0, state=0.1, return_state=True)

    for function in running_sum, torch.compile(running_sum, backend="aot_eager", fullgraph=True):
        y, last = function(torch.zeros(3, dtype=dtype))
        assert y.dtype == dtype
        assert torch.equal(last, torch.tensor(0.1, dtype=torch.promote_types(dtype, torch.float32)))


def test_a_compiled_graph_serves_every_length():
    compiled = torch.compile(scan, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_follows_the_loop(compiled, tensors("selective_scan", time=70))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_follows_the_loop(compiled, tensors("selective_scan", time=101))


@pytest.mark.slow
def test_inductor_agrees_on_the_layout_of_results():
    x, *others = tensors("selective_scan")
    time_last = x.detach().mT.contiguous().mT.requires_grad_()
    assert_follows_the_loop(torch.compile(scan, fullgraph=True), [time_last, *others])


class Scan(torch.nn.Module):
    def forward(self, x, dt, a, b, c, d, bias, reset, first):
        return scan(x, dt, a, b, c, d, bias, reset, first)


def test_an_exported_program_is_saved_and_still_has_gradients():
    arguments, file = tensors("selective_scan"), io.BytesIO()
    torch.export.save(torch.export.export(Scan(), tuple(arguments)), file)
    file.seek(0)
    assert_follows_the_loop(torch.export.load(file).module(), arguments)


def test_fx_records_the_call():
    assert_follows_the_loop(torch.fx.symbolic_trace(Scan()), tensors("selective_scan"))


def test_vmap_gives_each_sample_its_own_gradients():
    x, dt, a, b, c, d, bias, reset, first = (value.detach() for value in tensors("selective_scan"))

    def gradients(function):
        def loss(x, a, first):
            y, last = function(x, dt[0], a, b[0], c[0], d, bias, reset[0], first)
            return y.sin().sum() + last.sum()

        return torch.vmap(torch.func.grad(loss, (0, 1, 2)), (0, None, None))(x, a, first)

    torch.testing.assert_close(gradients(scan), gradients(plain_scan), rtol=1e-4, atol=1e-3)


def test_vmap_moves_the_axis_of_time():
    x, first = torch.randn(3, 4, 5), torch.randn(4)
    got = torch.vmap(lambda x, h: ot.linear_recurrence(x, 1.0, dim=0, state=h), (1, 0))(x, first)
    torch.testing.assert_close(got, x.cumsum(0).transpose(0, 1) + first[:, None, None])


def test_named_axes_without_state_take_a_batch():
    scores = __import__(f"{mine().__name__}.torch", fromlist=["scores"]).scores
    q, k, bias = tensors("scores", ())
    biases = torch.stack([bias, -bias])
    got = torch.vmap(scores, (None, None, 0))(q, k, biases)
    torch.testing.assert_close(got, torch.tanh(q @ k + biases.mT))


def test_under_autocast_the_result_has_the_dtype_of_x_and_the_state_is_float32():
    x, *others = tensors("selective_scan")
    with torch.autocast("cpu", torch.bfloat16):
        y, last = scan(x.bfloat16(), *others)
    assert (y.dtype, last.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(y, plain_scan(x.bfloat16(), *others)[0].bfloat16(), rtol=2**-7, atol=1e-4)


def test_higher_derivatives_and_forward_mode_raise():
    x = torch.randn(5, requires_grad=True)
    [grad] = torch.autograd.grad(ot.linear_recurrence(x, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="linear_recurrence: a recurrence"):
        grad.sum().backward()
    with pytest.raises(NotImplementedError, match="linear_recurrence: a recurrence"):
        torch.func.jvp(lambda x: ot.linear_recurrence(x, x), (x,), (x,))


def test_a_bad_call_names_the_dim():
    with pytest.raises(ValueError, match=r"linear_recurrence: dim must say which axis of shape \(2, 3\)"):
        ot.linear_recurrence(torch.ones(2, 3), 0.5)
