"""What a Tensor can do, against PyTorch, to second order."""

import collections

import numpy as np
import pytest

import opkiln as ok
from autograd_peer import assert_close, assert_like_torch, both_orders, normal
from devices import FLOATS, float_type, host

OPERATORS = {
    "a + b": lambda a, b: a + b,
    "a - b": lambda a, b: a - b,
    "a * b": lambda a, b: a * b,
    "a / b": lambda a, b: a / b,
    "a ** b": lambda a, b: a**b,
    "numbers on either side": lambda a, b: (2 - a) * (1 + b / 3) + 2 / a,
    "unary": lambda a, b: -abs(a - 1) * +b,
    "a mask": lambda a, b: a * (a > b) + b,
}


@pytest.mark.parametrize("name", OPERATORS)
@both_orders
def test_operators_broadcast(device, order, name):
    assert_like_torch(device, OPERATORS[name], np.exp(normal(2, 3)), np.exp(normal(3)), order=order)


METHODS = {
    "reshape": (lambda t: t.reshape(4, -1), None),
    "reshape of a view": (lambda t: t.mT.reshape((-1,)), None),
    "ravel": (lambda t: t.ravel(), None),
    "transpose": (lambda t: t.transpose(1, -1, 0), lambda t: t.permute(1, -1, 0)),
    "T": (lambda t: t.T, lambda t: t.permute(2, 1, 0)),
    "swapaxes": (lambda t: t.swapaxes(0, -1), None),
    "sum": (lambda t: t.sum(), None),
    "sum of two axes": (lambda t: t.sum((0, 2), keepdims=True), None),
    "mean": (lambda t: t.mean(-1), None),
    "max": (lambda t: t.max(-1), lambda t: t.amax(-1)),
    "max with ties": (lambda t: tied(t).max(-1), lambda t: tied(t).amax(-1)),
    "detach": (lambda t: t * t.detach(), None),
    "iteration": (lambda t: sum(t), None),
    "an op": (lambda t: t.log_softmax(), lambda t: t.log_softmax(-1)),
}


def tied(t):
    return t + (t.round() - t).detach()


@pytest.mark.parametrize("name", METHODS)
@both_orders
def test_methods(device, order, name):
    ours, theirs = METHODS[name]
    assert_like_torch(device, ours, normal(2, 3, 4), theirs=theirs, order=order)


MASK = normal(3, 4) > 0
INDICES = {
    "an integer": np.s_[-1],
    "one element": np.s_[1, 2, 0],
    "slices": np.s_[1:, ::-2, :1],
    "a new axis": np.s_[..., None, 1],
    "nothing": np.s_[2:2],
    "an empty list": np.s_[[],],
    "repeats": np.s_[[0, 2, 0, -1, 0],],
    "a table of repeats": np.s_[np.array([[0, 1], [1, 1]])],
    "pairs": np.s_[np.array([0, 0, 2]), np.array([1, 1, 3])],
    "a grid": np.s_[np.array([[0], [0]]), np.array([1, 1, 3])],
    "arrays around a slice": np.s_[[0, 0, 1], :, [1, 1, 0]],
    "an integer, a slice and an array": np.s_[0, :, [1, 1, 0]],
    "an ellipsis and an array": np.s_[..., np.array([1, 1], np.uint8)],
    "a mask": np.s_[MASK],
    "a mask of inner axes": np.s_[:, normal(4, 2) > 0],
    "a mask and repeats": np.s_[np.array([True, False, True]), [1, 1]],
    "a range": np.s_[range(3), [1, 1, 0]],
    "any other sequence": np.s_[collections.deque([1, 1]),],
}


@pytest.mark.parametrize("name", INDICES)
def test_indexing_has_numpys_meaning(device, name):
    # PyTorch reads some mixed indices in its own way, so NumPy says which elements are meant.
    index = INDICES[name]
    places = np.asarray(np.arange(24).reshape(3, 4, 2)[index])
    torch = pytest.importorskip("torch")
    theirs = lambda t: t.ravel()[torch.tensor(places.copy())]  # noqa: E731
    assert_like_torch(device, lambda t: t[index], normal(3, 4, 2), theirs=theirs)


@pytest.mark.parametrize("width", [3, 64])
def test_an_embedding_sums_its_repeats_before_it_rounds(device, width):
    table = device.tensor(np.ones((3, width)), np.float16)
    tokens = ok.Tensor(device.put([[2] * 4 + [0]]))
    with ok.GradientTape() as tape:
        rows = table[tokens]
    incoming = np.broadcast_to(np.float16([[[2048], [1], [1], [2], [5]]]), rows.shape)
    gradient = tape.gradient(rows, table, grad=device.put(incoming))
    assert gradient.dtype == np.float16
    assert_close(gradient, np.broadcast_to([[5.0], [0], [2052]], (3, width)))


def test_an_index_may_be_a_comparison(device):
    assert_like_torch(device, lambda t: t[t > 0], normal(2, 3))


@pytest.mark.parametrize("index", [3, [0, 3], np.s_[..., np.array([-3])], np.s_[None, [True] * 3, [2]]])
def test_an_index_out_of_range_is_refused(device, index):
    with pytest.raises(IndexError):
        device.tensor(normal(3, 2))[index]


def test_an_index_out_of_range_that_is_on_a_gpu_gives_nan(cuda):
    table = cuda.tensor(normal(3, 2))
    assert np.isnan(table[cuda.xp.asarray([0, 3])]).all()
    assert np.isnan(table[:, cuda.xp.asarray([-3, 1])]).all()
    assert_close(table[cuda.xp.asarray([-3, 2])], normal(3, 2)[[0, 2]])


@pytest.mark.parametrize("left", [(3,), (4, 3), (2, 4, 3), (5, 1, 4, 3), (0, 3)])
@pytest.mark.parametrize("right", [(3,), (3, 6), (2, 3, 6), (1, 2, 3, 6)])
def test_matmul_in_every_rank(device, left, right):
    assert_like_torch(device, lambda a, b: a @ b, normal(*left), normal(*right, seed=3))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_matmul_of_transposed_operands(device, batch):
    assert_like_torch(device, lambda a, b: a.mT @ b.mT, normal(*batch, 3, 4), normal(5, 3))
    assert_like_torch(device, lambda a, b: a.mT @ b.mT, normal(3, 4), normal(*batch, 5, 3))


def test_a_transposed_weight_gets_a_gradient_in_its_own_layout(device):
    gradient = ok.grad(lambda w: (device.put(normal(2, 4, 3)) @ w.T).sum())(device.put(normal(5, 3)))
    assert gradient.flags.c_contiguous


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        *((dtype, dtype, dtype) for dtype in FLOATS),
        (np.float16, "bfloat16", np.float32),
        (np.float32, np.float64, np.float64),
    ],
)
def test_matmul_rounds_once_and_gives_each_gradient_its_inputs_dtype(device, left, right, result):
    # Small whole numbers, so that every sum is exact in float32 and most are not in a half type.
    x, y = np.round(30 * normal(2, 4, 8)), np.round(30 * normal(8, 3))
    incoming = np.round(30 * normal(2, 4, 3))
    right = float_type(right)
    a, b = device.tensor(x, left), device.tensor(y, right)
    with ok.GradientTape() as tape:
        product = a @ b
    da, db = tape.gradient(product, [a, b], grad=device.put(incoming, result))
    expected = [x @ y, incoming @ y.T, np.einsum("bik,bij->kj", x, incoming)]
    for got, exact, dtype in zip([product, da, db], expected, [result, left, right], strict=True):
        assert got.dtype == dtype
        assert_close(got, exact.astype(dtype).astype(np.float64))


def test_integers_do_not_widen_a_product(device):
    assert (device.put(np.eye(2), np.int64) @ device.tensor(normal(2), np.float32)).dtype == np.float32


@pytest.mark.parametrize("name", ["concatenate", "stack"])
@pytest.mark.parametrize("axis", [0, -1])
def test_joining_a_tensor_more_than_once(device, name, axis):
    torch = pytest.importorskip("torch")
    assert_like_torch(
        device,
        lambda a, b: getattr(ok, name)([a, b, a], axis),
        normal(2, 3),
        normal(2, 3, seed=3),
        theirs=lambda a, b: getattr(torch, name)([a, b, a], axis),
    )


def test_concatenate_takes_arrays_empty_pieces_and_other_dtypes(device):
    t = device.tensor([1, 2], np.float16)
    with ok.GradientTape() as tape:
        joined = ok.concatenate([device.put([7], np.float32), t[:0], t])
    assert (joined.dtype, joined.tolist()) == (np.float32, [7, 1, 2])
    gradient = tape.gradient(joined, t, grad=device.put([3, 4, 5], np.float32))
    assert (gradient.dtype, gradient.tolist()) == (np.float16, [4, 5])


def test_stack_takes_numbers(device):
    assert ok.stack([device.tensor(1, np.float32), 2.0]).tolist() == [1, 2]


def test_astype_passes_the_gradient_back_in_the_inputs_dtype(device):
    gradient = ok.grad(lambda t: (t.astype("float64") * 3).sum())(device.put([1, 2], np.float32))
    assert (gradient.dtype, host(gradient).tolist()) == (np.float32, [3, 3])


def test_a_gradient_follows_a_move_between_devices(cuda):
    gradient = ok.grad(lambda t: (t.to("cuda") * cuda.put([2.0, 3.0])).sum().to("cpu"))(np.ones(2))
    assert type(gradient) is np.ndarray
    assert gradient.tolist() == [2, 3]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)], indirect=True)
def test_the_third_derivative_of_a_small_network(device):
    torch = pytest.importorskip("torch")
    x, w, labels = normal(4, 3), normal(3, 5), np.array([0, 4, 4, 1])

    def ours(scale):
        return -(device.put(x) @ (device.put(w) * scale)).gelu().log_softmax()[np.arange(4), labels].mean()

    def theirs(scale):
        hidden = torch.nn.functional.gelu(torch.tensor(x @ w) * scale)
        return torch.nn.functional.cross_entropy(hidden, torch.tensor(labels))

    third = torch.func.grad(torch.func.grad(torch.func.grad(theirs)))
    expected = third(torch.tensor(0.75, dtype=torch.float64))
    assert_close(ok.grad(ok.grad(ok.grad(ours)))(device.put(0.75)), expected)
