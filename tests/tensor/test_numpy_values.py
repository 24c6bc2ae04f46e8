"""Every function that takes a Tensor, against NumPy's and SciPy's own values, shapes and dtypes."""

import itertools

import mpmath
import numpy as np
import pytest

import opkiln as ok
from autograd_peer import normal
from opkiln_runtime.tape.tensor.numpy_table import FUNCTIONS

special = pytest.importorskip("scipy.special")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on the edges that are tested

UNARY = """
abs fabs negative positive conjugate real sign floor ceil trunc rint round exp exp2 expm1 log log2 log10
log1p sqrt cbrt square reciprocal sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh
deg2rad rad2deg expit log_expit logit erf erfc ndtr log_ndtr gammaln digamma entr
"""
BINARY = """
add subtract multiply divide power floor_divide remainder minimum maximum copysign hypot arctan2 logaddexp
xlogy xlog1py
"""

REDUCTIONS = "sum mean prod var std max min ptp average nansum nanmean median linalg.vector_norm"


def each(template, words):
    return [template.format(word) for word in words.split()]


# x has the shape (2, 3, 4) and y (4, 3). The other names take each of their values in `OPTIONS`.
CALLS = [
    *each("np.{}(x, axis=axes, keepdims=keep)", REDUCTIONS),
    *each("np.{}(x, axis=axis)", "cumsum cumprod sort diff trapezoid unstack"),
    *each("np.{0}.reduce(x, axis), np.{0}.accumulate(x, axis)", "add multiply maximum minimum logaddexp"),
    *each("np.{}.outer(y[0], y)", "add subtract multiply divide power minimum maximum"),
    *each("np.{}(y)", "fliplr flipud rot90 diag diagflat diagonal tril triu trace cov"),
    *each("np.{}(x[:1])", "squeeze ravel transpose matrix_transpose copy cumprod"),
    *each("np.{}([y, y[::-1]])", "vstack hstack dstack column_stack block"),
    *each("np.{}(x, y)", "matmul dot outer kron append"),
    *each("np.{}(y, y[::-1])", "inner vdot vecdot cross tensordot"),
    *each("np.atleast_{}d(y[0, 0], y[0])", "1 2 3"),
    *each("np.linalg.norm(x, {}, axis, keep)", "None 0 1 2 3 -1 0.5 np.inf -np.inf"),
    *each("np.linalg.norm(x, {}, (2, 0), keep)", "'fro' 1 -1 np.inf -np.inf"),
    *each("np.convolve(x[0, 0], y[0], '{0}'), np.convolve(y[0, :2], x[0, 0], '{0}')", "full same valid"),
    *each("np.pad(y, (1, 2), '{}')", "constant edge reflect symmetric wrap"),
    "np.pad(y, 1, constant_values=(2, 3))",
    "np.var(x, axes, ddof=1), np.std(x, axes, ddof=2), np.cov(y, rowvar=False, ddof=5)",
    "np.average(x, axes, abs(x[::-1]) + 1, keepdims=keep)",
    "np.average(x, (2, 1), abs(y) + 1), np.average(x, np.int64(-2), abs(y[0]) + 1)",
    "np.trapezoid(x, x[::-1], axis=axis), np.trapezoid(x, y[0], axis=1), np.trapezoid(x, y.T)",
    "np.trapezoid(y, dx=y[1:, :1], axis=0), np.trapezoid(x, dx=y[:2, 0:1], axis=1), np.trapezoid(y, dx=0.5)",
    "np.diff(x, 2, axis, prepend=x, append=x[0, 0, 0])",
    "np.concatenate([x, x[::-1]], axis), np.stack([x, x[::-1]], axis), np.concatenate([x, y], None)",
    "np.split(x, [1], axis), np.array_split(x, 3, axis), np.vsplit(x, 2), np.hsplit(x, 3)",
    "np.flip(x, axes), np.roll(x, 1, axes), np.expand_dims(x, axis), np.moveaxis(x, axis, 1)",
    "np.repeat(x, 2, axis), np.take(x, [1, 0], axis), np.delete(x, 1, axis), np.swapaxes(x, axis, 1)",
    "np.take_along_axis(x, np.zeros((1, 1, 1), int), axis), np.tile(y, (2, 1)), np.resize(y, 20)",
    "np.lib.stride_tricks.sliding_window_view(x, 2, axis), np.reshape(x, (6, 4), order='F')",
    "np.broadcast_to(y, (2, 4, 3)), np.broadcast_arrays(x, y.T), np.meshgrid(y[0], y[:, 0])",
    "np.astype(x, np.float64), np.full_like(x, y[0, 0]), np.where(x > 0, x, y.T)",
    "np.einsum('bij,jk->kbi', x, y), np.linalg.multi_dot([y, y.T])",
    "np.clip(x, y.T, 1), np.polyval(y[0], x), np.round(x, -1)",
]
# Here an infinity gives NaN or not by the order of the steps, which NumPy does not fix.
FINITE_CALLS = [
    "np.quantile(x, 0.3, axes, keepdims=keep), np.percentile(x, 100, axes), np.round(x, 1)",
    "np.einsum('ij,ij,j', y > 0, y > -1, y[0])",
]
OPTIONS = {"axis": [0, 1, -1], "axes": [None, 0, -1, (2, 0)], "keep": [False, True]}
DTYPES = [np.float64, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in (np.float32, np.float16))]


def assert_same(call, *arrays, relative=16, absolute=0):
    """`call` on arrays gives the dtypes and shapes, and in float64 the values. Limits are in epsilons."""
    with ok.GradientTape():
        found = call(*(ok.Tensor(array, True) for array in arrays))
    wide = [array.astype(np.float64) for array in arrays]
    is_scipys = isinstance(call, np.ufunc) and not hasattr(np, call.__name__)
    for got, like, exact in zip(*map(leaves, (found, call(*arrays), call(*wide))), strict=True):
        assert got.shape == like.shape
        assert got.dtype == like.dtype or (got.dtype == np.float16 and is_scipys)  # which has no halves
        limits = np.finfo(arrays[0].dtype)
        close = {
            "rtol": relative * limits.eps,
            "atol": limits.tiny + absolute * limits.eps,
            "equal_nan": True,
        }
        got, exact = got.data.astype(np.float64), exact.astype(got.dtype).astype(np.float64)
        wrong = ~(np.isclose(got, exact, **close) | np.isclose(got, like, **close))
        assert not wrong.any(), (np.argwhere(wrong), got[wrong], exact[wrong])


def leaves(tree):
    return [leaf for part in tree for leaf in leaves(part)] if isinstance(tree, list | tuple) else [tree]


def edges(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.tiny, limits.eps, 0.3, 0.5, 1, 2, 3, 17.25, 27, 700, limits.max**0.5, limits.max / 1e3]
    return np.array([*sizes, np.inf, *np.negative(sizes), -np.inf, np.nan], dtype)


def by_name(name):
    return getattr(np, name, None) or getattr(special, name)


def variants(text):
    names = [name for name in OPTIONS if name in compile(text, "", "eval").co_names]
    for values in itertools.product(*map(OPTIONS.get, names)):
        chosen = dict(zip(names, values, strict=True))
        yield lambda x, y, chosen=chosen: eval(text, {"np": np, "x": x, "y": y, **chosen})


def test_the_whole_table_is_tested():
    text = " ".join([*each(".{}(", f"{UNARY} {BINARY} betaln"), *CALLS, *FINITE_CALLS])
    assert [name for name in FUNCTIONS if f".{name}(" not in text] == []


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", UNARY.split())
def test_a_function_of_one_argument(name, dtype):
    x = edges(dtype)
    x = x[x != -np.inf] if name == "gammaln" else x  # which is inf, as in C, and -inf in SciPy
    assert_same(by_name(name), x, relative=1000 if "ndtr" in name else 16)  # SciPy's tail loses these digits


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", BINARY.split())
def test_a_function_of_two_arguments(name, dtype):
    assert_same(by_name(name), *np.meshgrid(edges(dtype), edges(dtype)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("text", CALLS + FINITE_CALLS)
def test_a_function_of_arrays(text, dtype):
    oddities = [0.0, np.nan] if text in FINITE_CALLS else [0.0, np.nan, np.inf, -np.inf]
    for call, (in_x, odd) in itertools.product(variants(text), itertools.product([True, False], oddities)):
        x, y = normal(2, 3, 4).astype(dtype), normal(4, 3).astype(dtype)
        (x if in_x else y).flat[0] = odd
        assert_same(call, x, y, absolute=16)


def test_betaln_keeps_the_digits_of_its_value_and_its_gradient():
    sizes = [1e-300, 1e-8, 0.5, 3, 15.9, 16, 200.5, 1e6, 1e15, 1e100]
    a, b = np.reshape(np.meshgrid(sizes, sizes), (2, -1))
    value, pull_back = ok.vjp(special.betaln, a, b)
    with mpmath.workdps(450):
        pairs = [(mpmath.mpf(x), mpmath.mpf(y)) for x, y in zip(a, b, strict=True)]
        exact = [mpmath.loggamma(x) + mpmath.loggamma(y) - mpmath.loggamma(x + y) for x, y in pairs]
        slopes = [mpmath.digamma(x) - mpmath.digamma(x + y) for x, y in pairs]
    np.testing.assert_allclose(value, np.float64(exact), rtol=1e-13)
    is_plain = b >= 0.5  # below, the gradient is the difference of two close digammas
    np.testing.assert_allclose(pull_back(np.ones(100))[0][is_plain], np.float64(slopes)[is_plain], rtol=1e-12)


def test_betaln_at_its_poles_and_between_them():
    values = [-30, -3, -2.5, -1, 0, 0.5, 1, 2, 20, np.inf, np.nan]
    a, b = np.meshgrid(values[:-1], values[:-2])
    assert_same(special.betaln, a, b, relative=256)
    assert np.isnan(special.betaln(ok.Tensor(values), np.nan)).all()


@pytest.mark.parametrize("f", [np.prod, np.cumprod])
def test_a_product_overflows_only_where_numpys_does(f):
    for x in ([1e-200, 1e200, 1e200, 1e-200], [0, 1, 1e200, 1e200], [1e200, 1e200, 1e-200, 1e-200]):
        assert_same(f, np.array(x))


def test_an_average_of_halves_and_of_no_weight():
    x = np.full(400, 300, np.float16)
    assert np.average(ok.Tensor(x), weights=x).item() == 300
    with pytest.raises(ZeroDivisionError, match="average: weights must not sum to zero"):
        np.average(ok.Tensor([1.0, 2.0]), weights=[1, -1])


def test_a_nan_reaches_only_its_own_terms_of_a_convolutions_gradient():
    def first(v):
        return np.convolve([1.0, 2.0, 3.0], v)[0]

    assert [x.tolist() for x in ok.value_and_grad(first)(np.array([2, np.nan]))] == [2, [1, 0]]


@pytest.mark.parametrize("f", [np.max, np.min, np.ptp, np.maximum.reduce, np.minimum.reduce])
def test_no_elements_have_no_extreme(f):
    empty = ok.Tensor(np.zeros((0, 3)))
    assert f(empty, 1).shape == (0,)
    with pytest.raises(ValueError, match=r"the reduced axes must not be empty, got shape \(0, 3\)"):
        f(empty, 0)


def test_the_largest_norm_of_no_elements_is_zero():
    empty = ok.Tensor(np.zeros((0, 2)))
    assert np.linalg.norm(empty, np.inf, axis=0).tolist() == [0, 0]
    assert np.linalg.norm(empty, np.inf).item() == 0


def test_a_list_of_recorded_tensors_as_an_operand_names_stack():
    with pytest.raises(TypeError, match=r"np\.stack for a list"):
        ok.grad(lambda x: (x * [x, x]).sum())(1.0)
