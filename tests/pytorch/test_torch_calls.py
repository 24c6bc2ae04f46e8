"""Eager calls: values against PyTorch's own, memory, what is saved, and what is refused."""

import re

import pytest
from torch_cases import close, torch, user_package

import opkiln as ok

F, ot = torch.nn.functional, ok.torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def agree(ours, theirs, inputs):
    close(ours, theirs)
    grad = torch.randn_like(theirs)
    close(torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(theirs, inputs, grad))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_float_type_is_rounded_once(dtype):
    x = leaf(4, 33, dtype=dtype)
    y = ot.silu(x)
    close(y, F.silu(x.double()).to(dtype))
    close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(F.silu(x.double()).sum(), x))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(0, 3, 1, 2),
        lambda x: x[1:, :, ::2, 1:],
        lambda x: x[:, :1].expand(2, 7, 4, 5),
        lambda x: x[0, 0, 0, 1],
        lambda x: x[:0],
        lambda x: torch.complex(x, x).conj().imag,
    ],
    ids=["channels_last", "sliced", "expanded", "rank_0", "empty", "negated_view"],
)
def test_any_view_is_read_as_it_lies(view):
    x = leaf(2, 3, 4, 5)
    agree(ot.gelu(view(x)), F.gelu(view(x)), x)


def test_results_lie_in_memory_as_pytorchs_do():
    x = leaf(2, 3, 4, 5).permute(0, 3, 1, 2)
    assert ot.gelu(x).stride() == F.gelu(x).stride()
    assert ot.layer_norm(x).stride() == F.layer_norm(x, [4]).stride()


def test_a_call_allocates_its_result_from_pytorch_and_nothing_else():
    x = torch.randn(37, 53).T
    for _ in ("planned", "repeated"):
        with torch.profiler.profile(profile_memory=True) as profile:
            y = ot.gelu(x)
        sizes = [event.self_cpu_memory_usage for event in profile.events()]
        assert [size for size in sizes if size > 0] == [y.nbytes]


def test_storage_can_still_be_resized_as_fsdp_needs():
    weight = torch.ones(5, dtype=torch.float64)
    y = ot.layer_norm(leaf(3, 5), weight)
    assert weight.untyped_storage().resizable() and y.untyped_storage().resizable()


def test_a_result_of_several_huge_pages_is_right():
    x = torch.randn(1_500_001)
    close(ot.silu(x), F.silu(x))


def test_a_gradient_that_pytorch_gives_no_memory_is_zero():
    x = leaf(5)
    close(torch.autograd.grad(ot.gelu(x).sgn().sum(), x)[0], torch.zeros_like(x))


@pytest.mark.parametrize(
    ("part", "needed"), [(slice(None), 4000), (slice(100, 200), 800), (slice(100, 200, 7), 796)]
)
def test_a_tensor_whose_storage_is_freed_or_too_short_is_refused(part, needed):
    x = torch.ones(1000)[part]
    x.untyped_storage().resize_(needed)
    close(ot.gelu(x), F.gelu(x))
    for held, got in ((needed - 1, f"holds {needed - 1} bytes of the {needed}"), (0, "is freed")):
        x.untyped_storage().resize_(held)
        with pytest.raises(ValueError, match=f"gelu: x must have memory, got a tensor whose storage {got}"):
            ot.gelu(x)


def test_a_backward_refuses_a_saved_view_whose_storage_is_freed():
    x = (leaf(1000) * 1)[100:200]
    loss = ot.gelu(x).sum()
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="gelu: x must have memory"):
        loss.backward()


def test_a_slice_of_a_gradient_with_no_memory_is_zero():
    x = leaf(5)
    y = torch.cat([x, ot.gelu(x)])
    close(torch.autograd.grad(y.sgn().sum(), x)[0], torch.zeros_like(x))


@pytest.mark.parametrize("dim", [-1, 2])
def test_weights_of_several_dims_broadcast_when_the_dim_is_given(dim):
    x, weight, bias = leaf(2, 3, 5), leaf(3, 5), leaf(3, 5)
    agree(ot.layer_norm(x, weight, bias, dim=dim), F.layer_norm(x, [5]) * weight + bias, (x, weight, bias))


def test_a_loss_broadcasts_a_target_of_rank_0():
    x, target = leaf(4, 1), leaf()
    agree(ot.mse_loss(x, target), (x - target).square().mean(), (x, target))
    agree(ot.mse_loss(x, 2), (x - 2).square().mean(), x)


def test_a_losss_shapes_are_compared_under_transforms_and_tracers():
    x, target = torch.randn(4, 3).double(), torch.randn(4, 3).double()

    def masked(x, target):
        return ot.mse_loss(x[x > -9], target[target > -9])

    close(torch.vmap(ot.mse_loss)(x, target[:, 0]), (x - target[:, :1]).square().mean(1))
    close(torch.compile(masked, backend="eager", fullgraph=True)(x, target), F.mse_loss(x, target))
    for wrapped in (torch.vmap(ot.mse_loss), torch.compile(ot.mse_loss, backend="eager", dynamic=True)):
        with pytest.raises(ValueError, match="mse_loss: target must have the shape of x"):
            wrapped(x, target[:, :1])


def test_numbers_and_booleans_are_operands():
    x = leaf(3, 5)
    agree(ot.where(x > 0, 2, x), torch.where(x > 0, 2, x), x)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_with_dim_1_is_pytorchs(reduction):
    logits, target = leaf(2, 5, 5), torch.tensor([[0, 4, -100, 1, 1], [2, 2, 3, -100, 0]])
    options = {"reduction": reduction, "label_smoothing": 0.1}
    agree(
        ot.cross_entropy(logits, target, dim=1, **options), F.cross_entropy(logits, target, **options), logits
    )


def test_a_mean_loss_counts_anew_at_each_call_of_one_layout():
    x = leaf(3, 5)
    for target in map(torch.tensor, ([0, 1, 2], [4, -100, -100], [-100, 3, 3])):
        for logits in (x * 1, torch.complex(x, x).conj().imag):
            agree(ot.cross_entropy(logits, target), F.cross_entropy(logits, target), logits)
    assert ot.cross_entropy(x.to("meta"), target.to("meta")).shape == ()


def test_dim_keepdim_and_dtype_mean_what_they_do_in_pytorch():
    x = leaf(2, 3, 4)
    agree(ot.softmax(x, 1), x.softmax(1), x)
    agree(ot.sum(x, [0, 2], keepdim=True), x.sum([0, 2], keepdim=True), x)
    agree(ot.max(x, 1, indices=False), x.amax(1), x)
    half = x.detach().bfloat16()
    close(ot.softmax(half, -1, dtype=torch.float32), half.softmax(-1, dtype=torch.float32))


def test_an_op_with_no_namesake_in_pytorch_runs_along_the_last_dim():
    logits, target = leaf(2, 3, 4), torch.randint(4, (2, 3))
    expected = F.cross_entropy(logits.flatten(0, 1), target.flatten())
    agree(user_package().torch.z_loss(logits, target, z=0.0), expected, logits)


def test_a_result_that_is_not_used_has_no_gradient():
    x, residual = leaf(3, 5), leaf(3, 5)
    y, _ = user_package().torch.add_layer_norm(x, residual)
    agree(y, F.layer_norm(x + residual, [5]), (x, residual))


def saved_by(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(*inputs)
    return saved


def test_only_what_the_backward_reads_is_saved():
    x, weight, bias = leaf(3000, 5), leaf(5), leaf(5)
    saved = saved_by(ot.layer_norm, x, weight, bias)
    assert saved[0] is x and saved[1] is weight
    assert {tuple(t.shape) for t in saved[2:]} == {(3000,)}
    assert saved_by(ot.add, x, bias) == []
    frozen = weight.detach()
    assert [id(t) for t in saved_by(ot.mul, x, frozen)] == [id(frozen)]


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_backward_from_saved_statistics_is_pytorchs(create_graph):
    x, weight, bias, target = leaf(3000, 5), leaf(5), leaf(5), torch.randint(5, (3000,))
    found = []
    for loss in (
        ot.cross_entropy(ot.layer_norm(x, weight, bias), target),
        F.cross_entropy(F.layer_norm(x, [5], weight, bias), target),
    ):
        grads = torch.autograd.grad(loss, (x, weight, bias), create_graph=create_graph)
        found.append(torch.autograd.grad(grads[1].square().sum(), (x, bias)) if create_graph else grads)
    close(*found, rtol=1e-9, atol=1e-13)


def test_pytorchs_version_check_guards_a_saved_input():
    x = leaf(5) * 1
    y = ot.gelu(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_nothing_is_recorded_without_grad_mode():
    x = leaf(3, 5)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = ot.gelu(x)
        assert not y.requires_grad
        close(y, F.gelu(x.detach()))


def test_meta_tensors_get_shapes():
    x = torch.empty(3, 5, device="meta", requires_grad=True)
    ot.layer_norm(x).sum().backward()
    assert x.grad.shape == (3, 5) and x.grad.is_meta


X, X3, TARGET = torch.ones(2, 3).double(), torch.ones(2, 3, 3), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ot.gelu(X.numpy()), TypeError, "gelu: x must be a torch.Tensor, got numpy.ndarray"),
        (lambda: ot.gelu(1.0), TypeError, "gelu: x must be a torch.Tensor, got float"),
        (lambda: ot.gelu(X, "fast"), ValueError, "gelu: approximate must be 'none' or 'tanh', got 'fast'"),
        (lambda: ot.gelu(X.cfloat()), TypeError, "or boolean, got dtype torch.complex64"),
        (lambda: ot.gelu(X.to_sparse()), TypeError, "gelu: x must be a dense tensor, got torch.sparse_coo"),
        (lambda: ot.elu(X, X), TypeError, "elu: alpha must be a number or a tensor of rank 0, got shape"),
        (lambda: ot.celu(X, 0), ValueError, "celu: alpha must meet alpha != 0, got 0"),
        (
            lambda: ot.add(X, X.T),
            ValueError,
            "add: x and y must broadcast together, got shapes (2, 3) and (3, 2)",
        ),
        (lambda: ot.add(X, X.to("meta")), ValueError, "add: y must be on cpu, as x is, got a tensor on meta"),
        (lambda: ot.softmax(X, 2), ValueError, "softmax: dim must be from -2 to 1 for shape (2, 3), got 2"),
        (lambda: ot.softmax(X, 1.0), TypeError, "softmax: dim must be an integer, got 1.0"),
        (lambda: ot.softmax(X, dtype="float32"), TypeError, "softmax: dtype must be PyTorch's float16"),
        (lambda: ot.mse_loss(X, X, reduction=None), ValueError, "mse_loss: reduction must be 'mean'"),
        (
            lambda: ot.cross_entropy(X, TARGET + 2),
            ValueError,
            "target must be from 0 to 2 or be ignored, got 3",
        ),
        # Calls that mean something else in PyTorch.
        (lambda: ot.cross_entropy(X3, X.long()), ValueError, "cross_entropy: dim must be given when logits"),
        (
            lambda: ot.cross_entropy(X, X),
            TypeError,
            "target must hold integer indices, got dtype torch.float64",
        ),
        (lambda: ot.softmax(X3), ValueError, "softmax: dim must be given when x has more than 2 dims"),
        (lambda: ot.layer_norm(X, (3,)), TypeError, "layer_norm: weight must be a torch.Tensor, got tuple"),
        (lambda: ot.layer_norm(X, X), ValueError, "layer_norm: dim=-1 must be given when weight has more"),
        (lambda: ot.layer_norm(X, X[0], X), ValueError, "when bias has more than 1 dim, got shape (2, 3)"),
        (lambda: ot.rms_norm(X, X), ValueError, "rms_norm: dim=-1 must be given when weight"),
        (
            lambda: ot.layer_norm(X, X, dim=0),
            ValueError,
            "layer_norm: dim must be the last dim, or -1, got 0",
        ),
        (
            lambda: ot.binary_cross_entropy_with_logits(X[:, :1], X[:, 0]),
            ValueError,
            "target must have the shape of logits, (2, 1), got shape (2,)",
        ),
        (lambda: ot.huber_loss(X, X[:1]), ValueError, "huber_loss: target must have the shape of x, (2, 3)"),
        (lambda: ot.max(X, 1), TypeError, "max: this returns the values alone"),
        (lambda: ot.sum(X, ()), ValueError, "sum: dim must name a dim, or be None for all, got ()"),
    ],
)
def test_a_bad_call_is_refused_by_name(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
