"""The trigonometric, hyperbolic, logarithmic and gamma functions, `%`, `//` and one-sided `clip`."""

import itertools
from functools import reduce

import mpmath
import numpy as np
import pytest
from formula_reference import package
from numpy import inf, nan, pi
from numpy.testing import assert_allclose, assert_array_equal

import opkiln as ok
from devices import host
from opkiln_runtime import scalars
from opkiln_tool.generate import analyse_schema
from opkiln_tool.graph.build import ARITIES
from opkiln_tool.graph.derive import Flow, gradients
from opkiln_tool.graph.liveness import spell_out
from opkiln_tool.graph.nodes import ONE, TRUE, rewrite
from opkiln_tool.graph.primitives import PRIMITIVES
from opkiln_tool.verify.arithmetic import Machine, precise
from opkiln_tool.verify.reference import Evaluation
from opkiln_tool.verify.stability import advice
from opkiln_tool.verify.subjects import subjects

mp = mpmath.MPContext()
mp.dps = 60

ANYWHERE = [0, 1e-9, -1e-9, -0.3, 0.5, 1, -2.5, 20]
INSIDE = [0, 1e-9, -1e-9, -0.3, 0.5, -0.9, 0.999]
POSITIVE = [1e-9, 0.3, 1, 1.5, 2, 7.5, 1e4]
PAIRS = [(0.5, 2.25), (-3.25, 0.75), (1.75, 1.5), (0, 1.5)]
# Each function's definition, and arguments for it.
DEFINITIONS = {
    **{name: (getattr(mp, name), ANYWHERE) for name in ("tan", "atan", "sinh", "cosh")},
    **{name: (getattr(mp, name), INSIDE) for name in ("asin", "acos", "atanh")},
    "asinh": (mp.asinh, [*ANYWHERE, -1e10]),
    "acosh": (mp.acosh, [1.001, 1.5, 20, 1e10]),
    "exp2": (lambda x: 2**x, ANYWHERE),
    "log2": (lambda x: mp.log(x, 2), POSITIVE),
    "log10": (mp.log10, POSITIVE),
    "ceil": (mp.ceil, [-1.5, -0.25, 0.25, 7.75]),
    "lgamma": (lambda x: mp.loggamma(x).real, [*POSITIVE, -0.25, -2.6, -30.125]),
    "digamma": (mp.digamma, [*POSITIVE, -0.25, -2.6, -30.125]),
    "log_ndtr": (lambda x: mp.log(mp.ncdf(x)), [0, -0.3, 0.5, 3, 8, -2.5, -6.5, -40, -1e3]),
    "atan2": (mp.atan2, [*PAIRS, (1.5, 0), (-1, -1), (2, -1e-9)]),
    "logaddexp": (lambda x, y: mp.log(mp.exp(x) + mp.exp(y)), [*PAIRS, (0, 0), (-3, -3), (2, 30)]),
    "xlogy": (lambda x, y: x * mp.log(y), PAIRS),
    "mod": (lambda x, y: x - y * mp.floor(x / y), [*PAIRS[:3], (2.5, -0.75)]),
    "floor_divide": (lambda x, y: mp.floor(x / y), [*PAIRS[:3], (2.5, -0.75)]),
}


def subject_of(formula, inputs=("x",)):
    ops = {"f": {"inputs": list(inputs), "formula": formula}}
    return next(subjects(analyse_schema({"schema_version": 1, "package": "mine", "ops": ops}), "f"))


def derivative_on_the_graph(name, points, places):
    """The derivative in the arguments at `places`, one after the other, evaluated in float64."""
    columns = np.array(points, float).reshape(len(points), -1).T
    names = "xy"[: len(columns)]
    subject = subject_of(f"{name}({', '.join(names)})", names)
    leaves = {node.value: node for node in subject.nodes if node.op == "input"}

    def differentiate(node, place):
        (result,) = gradients([node], [Flow(TRUE, ONE)], [node.length], [leaves[names[place]]])
        return rewrite([result], spell_out)[result]

    root = reduce(differentiate, places, *subject.results.values())
    evaluation = Evaluation(Machine(np.float64), dict(zip(names, columns, strict=True)), (len(points),))
    with np.errstate(all="ignore"):
        return np.broadcast_to(evaluation.value(root), len(points))


@pytest.mark.parametrize("name", DEFINITIONS)
def test_derivatives_are_those_of_the_definition(name):
    function, points = DEFINITIONS[name]
    arity = np.size(points[0])
    for order in range(5 if arity == 1 else 4):
        for places in itertools.combinations_with_replacement(range(arity), order):
            orders = [places.count(place) for place in range(arity)]
            expected = [float(mp.diff(function, np.ravel(point).tolist(), orders)) for point in points]
            got = derivative_on_the_graph(name, points, places)
            assert_allclose(got, expected, 1e-11, 1e-40 if arity == 1 else 1e-15, err_msg=str(orders))


def test_digamma_has_the_higher_polygamma_functions_as_derivatives():
    points = [0.01, 1, 4.5, 12, 300, -0.25, -7.125]
    expected = [float(mp.psi(7, x)) for x in points]
    assert_allclose(derivative_on_the_graph("digamma", points, [0] * 7), expected, 1e-13)


def test_the_curvature_of_log_ndtr_keeps_its_digits_in_the_left_tail():
    points = [-7, -30, -1e3, -1e4]
    with mp.workdps(60):
        expected = [float(mp.diff(lambda x: mp.log(mp.ncdf(x)), x, 2)) for x in points]
    curvature = ok.grad(lambda x: ok.log_ndtr_backward(x, np.ones_like(x)).sum())
    assert_allclose(curvature(np.float32([*points, -inf, inf])), [*expected, -1, 0], 5e-7)


# An argument, and the value and derivative there. None: it has no derivative.
EDGES = {
    "atan": [(inf, pi / 2, 0), (-inf, -pi / 2, 0), (-0.0, -0.0, 1)],
    "asin": [(1, pi / 2, inf), (-1, -pi / 2, inf), (-0.0, -0.0, 1), (1.5, nan, None)],
    "acos": [(1, 0, -inf), (-1, pi, -inf), (-inf, nan, None)],
    "sinh": [(inf, inf, inf), (-inf, -inf, inf), (-0.0, -0.0, 1), (89.25, *[np.exp(89.25) / 2] * 2)],
    "cosh": [(inf, inf, inf), (-inf, inf, -inf), (0, 1, 0)],
    "asinh": [(-inf, -inf, 0), (-0.0, -0.0, 1), (2.0**120, 121 * np.log(2), 2.0**-120)],
    "acosh": [(1, 0, inf), (inf, inf, 0), (0.5, nan, None), (-1e9, nan, None)],
    "atanh": [(1, inf, inf), (-1, -inf, inf), (-0.0, -0.0, 1), (2, nan, None)],
    "ceil": [(-0.5, -0.0, 0), (-inf, -inf, 0)],
    "exp2": [(-inf, 0, 0), (inf, inf, inf), (128, inf, 2.0**128 * np.log(2))],
    "lgamma": [(inf, inf, inf), (0, inf, -inf), (-3, inf, None), (1, 0, -np.euler_gamma)],
    "digamma": [(inf, inf, 0), (0, -inf, inf), (-3, nan, None), (1, -np.euler_gamma, pi**2 / 6)],
    "log_ndtr": [(inf, -0.0, 0), (-inf, -inf, inf), (-(2.0**60), -(2.0**119), 2.0**60)],
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)], indirect=True)
def test_values_and_derivatives_at_the_edges(device):
    formula = " else ".join(f"{name}(x) if which == {k}" for k, name in enumerate(EDGES)) + " else 0"
    mine = package({"f": {"inputs": ["x", "which"], "formula": formula}})
    rows = [(k, *row) for k, name in enumerate(EDGES) for row in [*EDGES[name], (nan, nan, None)]]
    which, x, values, slopes = np.array(rows, float).T
    inputs = device.put(x, np.float32), device.put(which, np.float32)
    got = host(mine.f(*inputs))
    assert_allclose(got, values, 1e-6)
    assert_array_equal(np.signbit(got[values == 0]), np.signbit(values[values == 0]))
    got, _ = mine.f_backward(*inputs, device.put(np.ones_like(x), np.float32), wanted=(True, False))
    assert_allclose(host(got)[~np.isnan(slopes)], slopes[~np.isnan(slopes)], 1e-6)


@pytest.mark.parametrize(
    ("name", "point", "expected"),
    [
        ("logaddexp", (-inf, -inf), (-inf, 0.5, 0.5)),
        ("logaddexp", (inf, inf), (inf, 0.5, 0.5)),
        ("logaddexp", (-inf, 2), (2, 0, 1)),
        ("logaddexp", (inf, -inf), (inf, 1, 0)),
        ("xlogy", (0, 0), (0, 0, 0)),
        ("xlogy", (0, -1), (0, 0, 0)),
        ("xlogy", (0, inf), (0, 0, 0)),
        ("xlogy", (0, nan), (nan, nan, nan)),
        ("xlogy", (2, 0), (-inf, -inf, inf)),
        ("atan2", (0, 0), (0, 0, 0)),
        ("atan2", (inf, -inf), (0.75 * pi, 0, 0)),
        ("atan2", (2.0**100, 2.0**100), (pi / 4, 2.0**-101, -(2.0**-101))),
        ("atan2", (2.0**-100, 2.0**-100), (pi / 4, 2.0**99, -(2.0**99))),
    ],
)
def test_edges_of_two_arguments(name, point, expected):
    x, y = (np.full(3, value, np.float32) for value in point)
    got = getattr(ok, name)(x, y), *getattr(ok, f"{name}_backward")(x, y, np.ones_like(x))
    assert_allclose(np.array(got)[:, 0], expected, 1e-6)


def test_tensors_take_the_operators_and_numpys_names():
    values = np.float32([-7.5, -0.25, 1, 9])
    tensor = ok.Tensor(values)
    for function in (np.remainder, np.floor_divide, lambda a, b: a % b, lambda a, b: a // b):
        assert_array_equal(function(tensor, values[::-1].copy()).data, function(values, values[::-1]))
        assert_array_equal(function(values[::-1].copy(), tensor).data, function(values[::-1], values))
    assert_allclose(np.arctan(tensor).data, np.arctan(values), 1e-6)


def test_clip_takes_none_for_a_bound():
    mine = package({"f": "clip(x, None, 2) * sigmoid(x) + clip(x, -1, None) % 4 // 1"})
    x = np.array([-inf, -3, 0.5, 7])
    assert_allclose(mine.f(x), np.array([0, -3, 0.5, 2]) / (1 + np.exp(-x)) + [3, 3, 0, 3])


def test_the_op_clip_takes_none_for_a_bound():
    x = np.float32([-inf, -3, 0.5, 7, inf])
    assert_array_equal(ok.clip(x, None, 2), np.clip(x, None, 2), strict=True)
    assert_array_equal(ok.clip(x, low=0), np.clip(x, 0, None), strict=True)
    dx, dlow, dhigh = ok.clip_backward(x, None, np.float32([2]), np.ones_like(x))
    assert (dx.tolist(), dlow, dhigh.tolist()) == ([1, 1, 1, 0, 0], None, [2])

    torch, ot = pytest.importorskip("torch"), pytest.importorskip("opkiln.torch")
    tensor = torch.tensor(x)
    assert torch.equal(ot.clip(tensor, None, 0), torch.clip(tensor, None, 0))


def test_a_schemas_own_names_come_first():
    ops = {"tan": "2 * x", "atan2": "3 * x", "f": {"params": {"mod": 5}, "formula": "tan(x) + atan(x) % mod"}}
    assert_allclose(package(ops).f(np.array([-1.0])), 3 - pi / 4)


@pytest.mark.parametrize("name", [name for name in ARITIES if name in PRIMITIVES])
def test_every_primitive_serves_an_optimisers_scalar_part(name):
    numbers = [-inf, -45.5, -3, -0.75, 0, 0.25, 1, 2.5, 30, inf, nan]
    points = list(itertools.product(numbers, repeat=ARITIES[name]))[:: 7 if ARITIES[name] > 2 else 1]
    m, columns = precise(100), np.array(points).T
    with np.errstate(all="ignore"):
        expected = PRIMITIVES[name].reference(m, *map(m.cast, columns))[0].astype(float)
        got = [getattr(scalars, name)(*point) for point in columns.T]
    assert_allclose(got, expected, 1e-12)


def test_an_optimiser_takes_the_functions_of_its_step_on_the_host():
    rate = "exp2(-(step // 2)) * (step % 3) + atan(lr) + lgamma(step) + clip(step, None, 2)"
    mine = package(optimizers={"Mine": {"params": {"lr": 1.0}, "update": [f"p = p - ({rate}) * grad"]}})
    param = np.zeros(1)
    optimizer = mine.optim.Mine([param])
    for _ in range(3):
        optimizer.step([np.ones(1)])
    assert_allclose(param, -(1 + 1 + 0) - 0.75 * pi - np.log(2) - (1 + 2 + 2))


@pytest.mark.parametrize(
    ("formula", "better"),
    [
        ("log(ndtr(x))", "log_ndtr(u)"),
        ("log(exp(x) + exp(2 * x))", "logaddexp(u, v)"),
        ("exp(x) - exp(-x)", "2 * sinh(u)"),
        ("cosh(x) - 1", "2 * sinh(u / 2) ** 2"),
        ("log(cosh(x))", "logaddexp(u, -u) - log(2)"),
    ],
)
def test_verify_knows_the_stable_form(formula, better):
    (text,) = advice(subject_of(formula).nodes)
    assert f"write {better}" in text


@pytest.mark.slow
@pytest.mark.parametrize("through", ["tape", "torch"])
@pytest.mark.parametrize("name", [name for name, (_, points) in DEFINITIONS.items() if np.ndim(points) == 1])
def test_compiled_third_derivatives(name, through):
    function, points = DEFINITIONS[name]
    if through == "tape":
        grad, op, x = ok.grad, getattr(ok, name), np.array(points, float)
    else:
        torch = pytest.importorskip("torch")
        grad, op, x = torch.func.grad, getattr(ok.torch, name), torch.tensor(points, dtype=torch.float64)
    third = reduce(lambda f, _: grad(lambda x: f(x).sum()), range(3), op)
    assert_allclose(third(x), [float(mp.diff(function, point, 3)) for point in points], 1e-11, 1e-40)
