"""What a formula means, with none of the generator's code: mpmath for values, differences for derivatives.

A difference sees only the branch that is taken, so it cannot leak the other one.
"""

import ast
import itertools
import operator
from functools import reduce

import mpmath
import numpy as np

import opkiln as ok
import opkiln_tool
from devices import host

mp = mpmath.MPContext()
mp.dps = 100
STEP = mp.mpf(10) ** -20


def package(ops=None, optimizers=None):
    """The package of these entries. An op that is only a string is its formula."""
    ops = {name: op if isinstance(op, dict) else {"formula": op} for name, op in (ops or {}).items()}
    return opkiln_tool.load(
        {"schema_version": 1, "package": "mine", "ops": ops, "optimizers": optimizers or {}}
    )


def each(function, arity=1):
    def real(*numbers):
        try:
            value = function(*map(mp.mpf, numbers))
        except (ZeroDivisionError, ValueError):
            return mp.nan
        return mp.nan if isinstance(value, mp.mpc) else value

    return np.frompyfunc(real, arity, 1)


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


NAMES = "sign floor sqrt exp expm1 log log1p sin cos tanh erf erfc"
NAMES += " ceil log10 tan asin acos atan sinh cosh asinh acosh atanh digamma"
ELEMENTWISE = {name: each(getattr(mp, name)) for name in NAMES.split()} | {
    "abs": each(abs),
    "round": each(mp.nint),
    "rsqrt": each(lambda x: 1 / mp.sqrt(x)),
    "ndtr": each(mp.ncdf),
    "log_ndtr": each(lambda x: mp.log(mp.ncdf(x))),
    "exp2": each(lambda x: 2**x),
    "log2": each(lambda x: mp.log(x, 2)),
    "lgamma": each(lambda x: mp.loggamma(x).real),
    "atan2": each(mp.atan2, 2),
    "logaddexp": each(lambda a, b: mp.log(mp.exp(a) + mp.exp(b)), 2),
    "xlogy": each(lambda x, y: x * mp.log(y), 2),
    "sigmoid": each(sigmoid),
    "softplus": each(softplus),
    "minimum": each(min, 2),
    "maximum": each(max, 2),
    "clip": each(lambda x, low, high: min(max(x, low), high), 3),
    "where": each(lambda condition, a, b: a if condition else b, 3),
    "relu": each(lambda x: max(x, mp.zero)),
    "silu": each(lambda x: x * sigmoid(x)),
    "gelu": each(lambda x: x * mp.ncdf(x)),
    "mish": each(lambda x: x * mp.tanh(softplus(x))),
}
OPERATORS = {
    getattr(ast, node): each(lambda a, b, name=name: getattr(operator, name)(a, b) + mp.zero, 2)
    for node, name in zip(
        ["Add", "Sub", "Mult", "Div", "Pow", "Lt", "LtE", "Gt", "GtE", "Eq", "NotEq"],
        ["add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne"],
        strict=True,
    )
} | {ast.Mod: each(operator.mod, 2), ast.FloorDiv: each(lambda a, b: mp.floor(a / b), 2)}


def evaluate(lines, values, axis, functions):
    """The formula's last line, with every axis kept."""
    shape = np.broadcast_shapes(*map(np.shape, values.values()))
    names = {"pi": mp.pi, "inf": mp.inf}
    if shape:
        position = np.indices(shape)[axis].astype(object)
        names |= {"width": shape[axis], "position": position}

    def along(function):
        return lambda x: function(np.broadcast_to(np.array(x, object), shape), axis, keepdims=True)

    total, exp = along(np.sum), ELEMENTWISE["exp"]
    known = ELEMENTWISE | {
        "sum": total,
        "max": along(np.max),
        "min": along(np.min),
        "mean": lambda x: total(x) / mp.mpf(shape[axis]),
        "pick": lambda x, index: total(np.where(position == index, x, 0)),
        "softmax": lambda x: exp(x) / total(exp(x)),
        "logsumexp": lambda x: ELEMENTWISE["log"](total(exp(x))),
    }
    for name, (arguments, body) in functions.items():
        known[name] = lambda *given, arguments=arguments, body=body: evaluate(
            body, {"shape": np.zeros(shape), **dict(zip(arguments, given, strict=True))}, axis, functions
        )
    names |= values

    def value(tree):
        match tree:
            case ast.Constant(number):
                return mp.mpf(number)
            case ast.Name(name):
                return names[name]
            case ast.UnaryOp(sign, operand):
                return known["where"](value(operand), 0, 1) if isinstance(sign, ast.Not) else -value(operand)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return OPERATORS[type(sign)](value(left), value(right))
            case ast.BoolOp(sign, operands):
                return reduce(
                    known["minimum" if isinstance(sign, ast.And) else "maximum"], map(value, operands)
                )
            case ast.IfExp(test, taken, otherwise):
                return known["where"](value(test), value(taken), value(otherwise))
        return known[tree.func.id](*map(value, tree.args))

    for statement in ast.parse(lines if isinstance(lines, str) else "\n".join(lines)).body:
        result = value(statement.value)
        for target in getattr(statement, "targets", ()):
            names[target.id] = result
    return result


def exact(array):
    return each(lambda x: x)(np.asarray(array, float).astype(object))


def difference(function, point, directions):
    """The mixed derivative of a function of several arrays along each of the directions."""
    total = 0
    for signs in itertools.product((1, -1), repeat=len(directions)):
        moved = [
            x
            + sum(
                exact(direction[place]) * (sign * STEP)
                for sign, direction in zip(signs, directions, strict=True)
            )
            for place, x in enumerate(point)
        ]
        total += function(moved) * int(np.prod(signs))
    return float(total / (2 * STEP) ** len(directions))


def check(device, op, formula, arrays, *, order=2, axis=None, params=None, functions=None, call=None):
    """Holds a compiled op's value, and its derivatives up to `order`, to the formula's.

    `arrays` are its inputs by name. Each derivative is contracted with random directions, input by input.
    """
    rng = np.random.default_rng(0)
    floats = [name for name, array in arrays.items() if array.dtype.kind == "f"]
    along = -1 if axis is None else axis
    indices = {
        name: np.expand_dims(a, along).astype(object) for name, a in arrays.items() if name not in floats
    }
    options = {**(params or {}), **({} if axis is None else {"axis": axis}), **(call or {})}

    def compiled(values):
        given = {name: device.put(array) for name, array in arrays.items()} | dict(
            zip(floats, values, strict=True)
        )
        return op(*given.values(), **options)

    got = host(compiled([device.put(arrays[name]) for name in floats]))
    whole = np.broadcast_shapes(*(arrays[name].shape for name in floats))
    kept = whole if got.ndim == len(whole) else np.expand_dims(got, along).shape

    def reference(values):
        names = {**(params or {}), **indices, **dict(zip(floats, values, strict=True))}
        result = np.array(evaluate(formula, names, along, functions or {}), object)
        return np.broadcast_to(result, kept).reshape(got.shape)

    point = [exact(arrays[name]) for name in floats]
    np.testing.assert_allclose(
        got, reference(point).astype(float), rtol=1e-10, atol=1e-11, err_msg=str(formula)
    )

    weights = rng.standard_normal(got.shape)
    directions = [[rng.standard_normal(arrays[name].shape) for name in floats] for _ in range(order)]

    def scalar(values, depth):
        if depth == 0:
            return (compiled(values) * device.put(weights)).sum()
        pairs = zip(ok.grad(scalar)(values, depth - 1), directions[depth - 1], strict=True)
        return reduce(operator.add, [(part * device.put(direction)).sum() for part, direction in pairs])

    for depth in range(order):
        parts = ok.grad(scalar)([device.put(arrays[name]) for name in floats], depth)
        for place, (name, part) in enumerate(zip(floats, parts, strict=True)):
            last = [direction * (other == place) for other, direction in enumerate(directions[depth])]
            expected = difference(
                lambda x: np.sum(reference(x) * weights), point, [*directions[:depth], last]
            )
            terms = host(part) * last[place]
            assert part.shape == arrays[name].shape
            assert abs(terms.sum() - expected) <= 1e-8 * (1 + np.abs(terms).sum()), (
                f"derivative {depth + 1} in {name} of {formula}: {terms.sum()}, expected {expected}"
            )
