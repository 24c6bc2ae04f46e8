"""A tiny formula beside what the generator should make of it, or say about it."""

import ast

import numpy as np
import pytest

import opkiln as ok
from opkiln_tool import SchemaError, op
from opkiln_tool.generate import analyse_schema, generate
from opkiln_tool.graph.nodes import walk
from opkiln_tool.schema import limits


def schema(**ops):
    ops = {name: op if isinstance(op, dict) else {"formula": op} for name, op in ops.items()}
    return {"schema_version": 1, "package": "mine", "ops": ops}


def case(op):
    return analyse_schema(schema(f=op)).ops["f"].cases[0]


def problems(source):
    with pytest.raises(SchemaError) as caught:
        analyse_schema(source)
    return caught.value.problems


@pytest.mark.parametrize(
    ("formula", "passes", "statistics"),
    [
        ("x * x", {"forward": 1, "backward": 1}, 0),
        ("sum(x)", {"forward": 1, "backward": 1}, 0),
        ("sum(x) * sum(x * x)", {"forward": 1, "backward": 2, "backward_saved": 1}, 2),
        ("x - mean(x)", {"forward": 2, "backward": 2}, 0),
        ("x * rsqrt(sum(x * x))", {"forward": 2, "backward": 2, "backward_saved": 2}, 1),
        ("softmax(x)", {"forward": 3, "backward": 3, "backward_saved": 2}, 2),
    ],
)
def test_reductions_share_passes_and_a_tape_keeps_what_spares_one(formula, passes, statistics):
    made = case(formula)
    assert {kind: len(program.schedule.passes) for kind, program in made.programs.items()} == passes
    assert len(made.statistics) == statistics


@pytest.mark.parametrize(
    ("formula", "saved"),
    [
        ("x + y", ["", "", ""]),
        ("x * y", ["y", "x", "xy"]),
        ("sin(x) + y", ["x", "", "x"]),
        ("sin(x * y)", ["xy", "xy", "xy"]),
    ],
)
def test_a_tape_keeps_only_what_a_wanted_gradient_reads(formula, saved):
    f = op(formula, inputs=["x", "y"])
    for learned, expected in zip(["x", "y", "xy"], saved, strict=True):
        arrays = {name: np.ones(3) for name in "xy"}
        with ok.GradientTape():
            f(*(ok.Tensor(array, name in learned) for name, array in arrays.items()))
            assert "".join(name for name, array in arrays.items() if not array.flags.writeable) == expected


@pytest.mark.parametrize(
    ("formula", "stored"),
    [
        ("x * x + 2", "fma(x_, x_, num(2.0))"),
        ("x / 4", "x_ * num(0.25)"),
        ("x / 3", "div(x_, num(3.0))"),
        ("(x + 1) + 2", "x_ + num(1.0) + num(2.0)"),
        ("x + (1 + 2)", "x_ + num(3.0)"),
        ("x ** 0.5", "sqrt(x_)"),
    ],
)
def test_a_kernel_takes_the_formulas_own_steps(formula, stored):
    assert f"at.store<1>({stored});" in generate(schema(f=formula)).files["_cpu/f.cpp"]


@pytest.mark.parametrize(
    ("formula", "per_row"),
    [("sum(x) * 0", True), ("sum(x) * x ** 0", False), ("where(x > 0, sum(x), sum(x))", False)],
)
def test_simplifying_a_formula_leaves_its_shape_alone(formula, per_row):
    assert analyse_schema(schema(f=formula)).ops["f"].per_row == (per_row,)


@pytest.mark.parametrize(
    ("formula", "key", "values"),
    [
        ("x * y + a", None, 0),
        ("exp(x + y)", None, 0),
        ("x * sigmoid(a * y)", "y", 1),
        ("where(exp(x) > 2, y, 0)", "x", 1),
        ("exp(x) * y + log(x)", "x", 2),
        ("(exp(x) * y + log(x)) * y + sin(x)", None, 0),
        ("exp(x) + sin(cos(y))", "y", 1),
        ("exp(a) * x * y", None, 0),
        ("exp(x - max(x)) * y", None, 0),
    ],
)
def test_a_table_holds_the_costly_values_of_one_input(formula, key, values):
    table = case({"inputs": ["x", "y"], "params": {"a": 1}, "formula": formula}).programs["forward"].table
    assert ((table.key.value, len(table.values)) if table else (None, 0)) == (key, values)


def test_a_saved_statistic_keeps_a_value_out_of_a_table():
    assert case("logsumexp(x)").programs["backward_saved"].table is None


def test_every_mistake_is_reported_in_one_run_with_its_place(tmp_path):
    path = tmp_path / "ops.yaml"
    path.write_text(
        "schema_version: 1\npackage: mine\nops:\n"
        "  a:\n    params: {alpha: 1}\n    formula: sigmod(x) * alpah\n    backward: {x: grad * ln(x)}\n"
        "  b:\n    formula: c(x)\n"
        "  c:\n    formula: b(x) + a(x)\n"
        "  d:\n    formula: x ^ 2\n"
        "  e:\n    formula: d(x) + c(x)\n"
    )
    assert [str(problem).removeprefix(f"{path}:") for problem in problems(path)] == [
        '6:14: op "a": unknown function "sigmod"; did you mean "sigmoid"?',
        '6:26: op "a": unknown name "alpah"; did you mean "alpha"?',
        '7:26: op "a": unknown function "ln"; did you mean "log"?',
        '9:14: op "b": ops call each other: c -> b -> c',
        '11:14: op "c": ops call each other: b -> c -> b',
        '13:16: op "d": a formula has no operator "^"; did you mean "**"?',
    ]


CHOICE = {"how": {"default": "fast", "choices": ["fast", "exact"]}}


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("max(x, 0)", 'did you mean "maximum"?'),
        ("atan2(x)", 'atan2 needs its argument "x"'),
        ("exp(x, 2)", "exp takes (x), got 2 arguments"),
        ("pick(x)", "pick takes 2 arguments"),
        ("pick(x, mean(x))", "must be one whole number for each row"),
        ("gather(x, x)", "must be a row of whole numbers"),
        ("gather(x, argmax(x))", "for one index, use pick"),
        ("pick(x, position)", "must be one whole number for each row"),
        ("pick(x, labell)", 'unknown name "labell"'),
        ("softmax(x, axis=0)", "it runs along the caller's rows"),
        ("elu(x, alpah=2)", 'did you mean "alpha"?'),
        ("celu(x, 0)", "celu needs alpha != 0, got 0"),
        ("gelu(x, 'tan')", 'did you mean "tanh"?'),
        ("gelu(x, how)", 'unknown name "how"'),
        ("add_rms_norm(x, x)", "expected one value, got 2; unpack them"),
        ("x[0]", "for one element of a row, write x[0:1]"),
        ("x[::-1]", "a slice's step must be a constant from 1 to 64, got -1"),
        ("x[:width / 2]", "a slice's bound is made of whole numbers"),
        ("x[:argmax(x)]", "a slice's bound is made of whole numbers"),
        ("split(x, width)[0]", "the number of parts must be a constant"),
        ("split(x, 2)[2]", "has only 2 values"),
        (["a, b = x", "a * b"], "expected 2 values to unpack, got 1; use split"),
        ("cat(x, x)", 'did you mean "concat"?'),
        ("x * rand", "call it, as in rand()"),
        ("dropout(x, seed=1)", "it draws with the caller's"),
        ({"params": {"seed": 0}, "formula": "x * rand()"}, 'the name "seed" is reserved'),
        ("group_norm(x, groups=2)", 'its caller needs "groups"'),
        ({"axis": "any", "formula": "sum(x[1:])"}, "has one axis"),
        ({"dtype": "int8", "loss": True, "formula": "x"}, "a loss must be float16"),
        ("f(x)", '"f" calls itself'),
        ("exp", '"exp" is a function'),
        ("x(2)", '"x" is a value here'),
        ("x * grad", 'a "backward" reads the gradient as "grad"'),
        (["a = b + 1", "b = x", "a"], '"b" is used before the line that assigns it'),
        ({"params": CHOICE, "formula": "x if how == 'exat' else 0"}, 'did you mean "exact"?'),
        ({"params": CHOICE, "formula": "x * how"}, "compare it, as in how == 'fast'"),
        ({"params": {"total": False}, "formula": "sum(x) if total else x"}, "results of the same shape"),
        ({"axis": "any", "formula": "x / sum(x)"}, "one value per row"),
        ({"loss": {"ignore": "x < 0"}, "formula": "sum(x)"}, "loss.ignore must be one too"),
        ({"formula": "x", "backward": {"x": "grad[0]"}}, "write grad[0:1]"),
        ({"outputs": ["a", "b"], "formula": ["a = x", "b = x"], "backward": {"x": "grad"}}, "write grad[0]"),
        ({"inputs": [f"x{n}" for n in range(limits.INPUTS + 1)], "formula": "x0"}, "at most 32 inputs"),
        ({"params": {f"p{n}": False for n in range(40)}, "formula": "x"}, "more than 64 combinations"),
        (["x = x - mean(x * x)"] * 400, "more than 64 passes"),
    ],
)
def test_one_mistake_gets_one_message(op, message):
    (problem,) = problems(schema(f=op))
    assert problem.subject == 'op "f"'
    assert message in problem.message


def test_inlining_that_runs_away_is_refused():
    doubling = {f"f{n + 1}": f"f{n}(f{n}(x))" for n in range(12)}
    assert "more than 5000 steps" in problems(schema(f0="sin(x)", **doubling))[-1].message
    chain = {f"f{n + 1}": f"f{n}(x)" for n in range(40)}
    assert "nested more than 32 deep" in problems(schema(f0="x", **chain))[-1].message


def test_an_update_cannot_reduce():
    source = {"schema_version": 1, "package": "mine", "optimizers": {"O": {"update": "p = p - mean(grad)"}}}
    assert "element by element" in problems(source)[0].message


@pytest.mark.parametrize(
    "line",
    ["s = sin(s) * s", "s = where(s > {n}, s, sqrt(s))", "s = s * mean(x + {n})", "s = through(s * s)"],
)
def test_generated_code_grows_in_step_with_the_formula(line):
    def size(lines):
        formula = ["s = x", *(line.format(n=n) for n in range(lines))]
        files = generate(schema(through={"formula": "x", "backward": {"x": "grad * x"}}, f=formula)).files
        return len(list(ast.walk(ast.parse(files["_ops/f.py"])))) + len(files["_cpu/f.cpp"].split())

    assert size(480) < 2.2 * size(240)


def test_a_value_that_is_used_twice_is_computed_once():
    assert len(walk(case(["x = x * x + x"] * 50).results)) == 101
