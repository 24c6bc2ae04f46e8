"""Runs the kernels of an op that takes parts of rows on NumPy, so that a test need not compile them.

It follows the generator's programs and the runtime's sweeps. Only the C++ is left out.
"""

import numpy as np
from row_reference import draws

from opkiln_runtime.core.jobs.job import Job
from opkiln_runtime.core.jobs.space import Space
from opkiln_runtime.core.spec.buffers import Layout
from opkiln_runtime.core.spec.parts import COVERS, POSITION
from opkiln_tool.generate import analyse_schema, emit
from opkiln_tool.graph.accesses import TERM_NUMBER
from opkiln_tool.graph.nodes import walk
from opkiln_tool.loading import import_package

UFUNCS = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "round": "rint"}
UFUNCS |= {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal"}
UFUNCS |= {"ne": "not_equal", "and": "logical_and", "or": "logical_or", "not": "logical_not"}
UFUNCS |= {"exp_negative": "exp", "expm1_negative": "expm1", "div_normal": "divide"}
UFUNCS |= {"exact": "asarray", "real": "asarray"}


def element(row, positions, length):
    places = np.clip(np.nan_to_num(positions), 0, max(length - 1, 0)).astype(int)
    return 1.0 * np.take_along_axis(row, np.atleast_2d(places), 1) if length else np.zeros(())


def scattered(node, known, rows):
    count, length = map(int, computed(node.args[2:], known))
    terms = computed(node.args[:2], known | {TERM_NUMBER: np.arange(float(count))})
    values, positions = (np.broadcast_to(part, (rows, count)) for part in terms)
    sums, inside = np.zeros((rows, length)), (positions >= 0) & (positions < length)
    np.add.at(sums, (inside.nonzero()[0], positions[inside].astype(int)), values[inside])
    return sums


STEPS = {
    "given": lambda _: np.True_,
    "fma": lambda a, b, c: a * b + c,
    "rsqrt": lambda x: x**-0.5,
    "zero_where_zero": lambda u, z: np.where((z == 0) & (u == u), 0, u),
    "elements": lambda row: row,
    "element": element,
    "exact_element": element,
    "key": lambda low, high: int(low) + (int(high) << 32),
}
IDENTITIES = {"sum": 0.0, "max": -np.inf, "min": np.inf}


def computed(roots, known):
    values = dict(known)
    for node in walk(roots, known):
        if node in values:
            continue
        args = [values[arg] for arg in node.args]
        if node.op in ("const", "truth"):
            values[node] = np.asarray(node.value)
        elif node.op == "draw":
            values[node] = draws(*args, node.value)
        else:
            values[node] = (STEPS.get(node.op) or getattr(np, UFUNCS.get(node.op, node.op)))(*args)
    return [values[root] for root in roots]


class Interpreted:
    """The op `f` of a schema, on float64 arrays of shape (rows, length) or (rows,)."""

    def __init__(self, schema):
        analysed = analyse_schema(schema)
        self.analysis = analysed.ops["f"]
        self.kernels = import_package(emit(analysed))._ops.f._OP.saving

    def __call__(self, *inputs, **settings):
        results = self.run(self.kernels.steps[-1], inputs, **settings)
        return results[: len(self.analysis.op.outputs)] or results[0]

    def backward(self, *operands, **settings):
        """As the tape runs it, on the values that the forward has saved."""
        *inputs, grad = operands
        grads = grad if self.analysis.op.outputs else [grad]
        saved = self.run(self.kernels.steps[-1], inputs, **settings)[len(grads) :]
        return self.run(self.kernels.backward.steps[-1], inputs, [*grads, *saved], **settings)

    def run(self, kernel, arrays, others=(), seed=0, **params):
        program, rows = self.analysis.cases[0].programs[kernel.entry.name], len(arrays[0])
        seeds = [float(seed % 2**32), float(seed >> 32), np.arange(rows)] * self.analysis.is_random
        given = [*arrays, *seeds, *others]
        outlines = [Layout(x.shape, x.strides, x.dtype) if np.ndim(x) else x for x in given]
        options = {"sizes": tuple(params[name] for name in self.analysis.size_params)}
        job = Job(Space(kernel, outlines, options), [None] * len(kernel.writes))
        plan = self.last_plan = job.loops[-1].sweeps
        results = [np.full(layout.shape, np.nan) for layout in job.results]
        operands = [value[:, None] if np.ndim(value) == 1 else value for value in (*given, *results)]
        known = dict(zip(program.reads, operands, strict=False))
        known |= {node: np.float64(params[node.value]) for node in program.params}
        known |= dict(zip(program.sizes, map(np.float64, plan.sizes), strict=True))

        with np.errstate(all="ignore"):
            for number, step in enumerate(program.schedule.passes):
                for node in (node for node in step.before if node.op == "scattered"):
                    known[node] = scattered(node, known, rows)
                terms = [np.zeros((len(step.reductions), rows, 0))]
                for sweep in plan.sweeps:
                    for piece in (piece for piece in sweep.pieces if piece.number == number):
                        terms += run_piece(program, step, piece, (rows, sweep.length), operands, known)
                for node, term in zip(step.reductions, np.concatenate(terms, -1), strict=True):
                    known[node] = getattr(np, node.op)(term, -1, keepdims=True, initial=IDENTITIES[node.op])
            for write, result in zip(program.writes, operands[len(program.reads) :], strict=True):
                if not write.length:
                    [result[:]] = computed([write.node], known)
        return results


def run_piece(program, step, piece, shape, operands, known):
    """Stores its results, or gives the terms of its reductions."""

    def positions(stream):
        return stream.offset + stream.step * np.arange(shape[1])

    def load(node, stream):
        if stream is None:
            return np.zeros((), bool if node.is_condition else float)
        inside = np.isin(np.arange(shape[1]), range(*stream.bounds or shape[1:]))
        if stream.slot in (COVERS, POSITION):
            return inside if stream.slot == COVERS else 1.0 * positions(stream)
        assert positions(stream)[inside].min() >= 0
        return np.where(inside, operands[stream.slot][:, positions(stream) * inside], np.nan)

    accesses = program.accesses(step)
    loaded = {node: load(node, stream) for node, stream in zip(accesses, piece.streams, strict=False)}
    values = [np.broadcast_to(value, shape) for value in computed(program.roots(step), known | loaded)]
    if step.reductions:
        return [np.array(values)]
    for stream, value in zip(piece.streams[len(accesses) :], values, strict=True):
        operands[stream.slot][:, positions(stream)] = value
    return []
