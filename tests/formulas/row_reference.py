"""What a formula with parts, draws and dtypes means: Python runs it on NumPy, one row at a time.

A row is a vector and a per-row value a scalar. Inputs may be complex, for derivatives.
"""

import ast
import itertools

import numpy as np

WORD = 2**32


def philox(counter, key):
    """Philox4x32-10, as in the paper of Salmon, Moraes, Dror and Shaw."""
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        (first, d_next), (second, b_next) = divmod(a * 0xD2511F53, WORD), divmod(c * 0xCD9E8D57, WORD)
        a, b, c, d = second ^ b ^ low, b_next, first ^ d ^ high, d_next
        low, high = (low + 0x9E3779B9) % WORD, (high + 0xBB67AE85) % WORD
    return a, b, c, d


def draws(seed, indices, stream=0):
    """What docs/formulas.md says that `rand()` gives at these indices."""

    def draw(index):
        block, word = divmod(int(index), 4)
        return philox((block % WORD, block // WORD, stream, 0), (seed % WORD, seed // WORD))[word] >> 8

    return np.reshape([*map(draw, np.ravel(indices))], np.shape(indices)) / 2**24


class _ScalarsAsRows(ast.NodeTransformer):
    def visit_Subscript(self, node):
        self.generic_visit(node)
        if isinstance(node.slice, ast.Slice):
            node.value = ast.Call(ast.Name("concat", ast.Load()), [node.value], [])
        return node


def concat(*parts):
    return np.concatenate([*map(np.atleast_1d, parts)])


def where(condition, a, b):
    return np.where(condition, a, b)[()]


def evaluate_row(lines, values, functions, draw):
    """The last line's value. `width` is the length of the first of `values`."""
    width = np.size(next(iter(values.values())))

    def along(function):
        return lambda v: function(v if np.ndim(v) else np.full(width, v))

    def inlined(arguments, body):
        def call(*given):
            first = given[0] if np.ndim(given[0]) else np.zeros(width)
            named = dict(zip(arguments, given, strict=True))
            return evaluate_row(body, {"_first": first, **named}, functions, draw)

        return call

    names = {name: getattr(np, name) for name in ("sin", "cos", "tanh", "exp", "sqrt")} | {
        "width": width,
        "position": np.arange(width),
        "len": np.size,
        "where": where,
        "concat": concat,
        "split": lambda v, parts: np.split(concat(v), parts),
        "interleave": lambda a, b: np.stack(np.broadcast_arrays(concat(a), concat(b)), -1).ravel(),
        "sum": along(np.sum),
        "mean": along(lambda v: np.sum(v) / np.float64(len(v))),
        "max": along(lambda v: np.max(v + 0.0, initial=-np.inf)),
        "argmax": along(lambda v: np.argmax(v.real)),
        "argmin": along(lambda v: np.argmin(v.real)),
        "pick": lambda v, k: along(lambda row: row[k] if k < len(row) else np.nan)(v),
        "gather": lambda v, i: along(lambda row: row[i] if len(row) else np.nan * i)(v),
        "rand": lambda: draw(width),
        "int8": lambda v: np.clip(np.rint(np.real(v)), -128, 127),
    }
    names |= {name: inlined(*function) for name, function in functions.items()} | values
    *steps, last = [lines] if isinstance(lines, str) else lines
    tree = _ScalarsAsRows().visit(ast.parse("\n".join([*steps, f"result = {last}"])))
    exec(compile(ast.fix_missing_locations(tree), "formula", "exec"), names)
    return names["result"]


def evaluate(lines, arrays, params, functions, seed):
    """On inputs of shape (rows, length) or (rows,). Lengths that do not fit are a ValueError."""
    results = []
    for row in range(len(next(iter(arrays.values())))):
        streams = itertools.count()

        def draw(width, row=row, streams=streams):
            return draws(seed, row * width + np.arange(width), next(streams))

        values = {name: array[row] for name, array in arrays.items()}
        with np.errstate(all="ignore"):
            results.append(evaluate_row(lines, values | params, functions, draw))
    return np.array(results)
