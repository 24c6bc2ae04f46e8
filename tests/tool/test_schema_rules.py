"""What a schema may say, and the message for each thing that it may not."""

import json

import jsonschema
import pytest

import opkiln_tool
from opkiln_tool import SchemaError
from opkiln_tool.schema.load import builtin, load, load_partly
from opkiln_tool.schema.validate import data_file


def schema(package="mine", **sections):
    return {"schema_version": 1, "package": package, **sections}


def with_op(**fields):
    return schema(ops={"f": {"formula": "x", **fields}})


def with_optimizer(**fields):
    return schema(optimizers={"Opt": {"update": "p = p - grad", **fields}})


def named(*names, package="mine"):
    return schema(package, ops={name: {"formula": "x"} for name in names})


def only_problem(source):
    with pytest.raises(SchemaError) as caught:
        opkiln_tool.load(source)
    (problem,) = caught.value.problems
    return problem


def test_absent_fields_take_their_defaults():
    op = load(with_op()).ops["f"]
    assert [(item.name, item.kind, item.default) for item in op.inputs] == [("x", "plain", None)]
    assert (op.doc, op.params, op.outputs, op.backward) == ("", (), (), {})
    assert (op.loss, op.axis, op.dtype_argument, op.operator) == (None, "one", False, None)


def test_every_form_of_param():
    params = {
        "a": {},
        "b": 2,
        "c": True,
        "d": {"default": "none", "choices": ["none", "tanh"]},
        "e": {"default": 0.9, "limit": "-1 <= e < 1 and e != 0"},
    }
    loaded = load(with_op(params=params)).ops["f"].params
    assert [param.default for param in loaded] == [None, 2.0, True, "none", 0.9]
    assert [param.choices for param in loaded] == [(), (), (False, True), ("none", "tanh"), ()]
    assert str(loaded[4].limit) == "-1 <= e < 1 and e != 0"


def test_inputs_outputs_and_backward():
    inputs = ["x", {"name": "w", "kind": "weight", "default": 1}]
    written = {"w": "grad[0] * x", "x": ["g = grad[0] * w", "g + grad[1]"]}
    op = load(with_op(inputs=inputs, outputs=["y", "h"], formula="h = x\ny = h * w", backward=written)).ops[
        "f"
    ]
    assert (op.inputs[1].kind, op.inputs[1].default, op.outputs) == ("weight", 1.0, ("y", "h"))
    assert [(name, str(lines[-1])) for name, lines in op.backward.items()] == [
        ("x", "g + grad[1]"),
        ("w", "grad[0] * x"),
    ]


@pytest.mark.parametrize(
    ("formula", "lines"),
    [
        (0, ["0"]),
        (-2.5, ["-2.5"]),
        ("  x**2.0  # square", ["x ** 2"]),
        ("x = x + 1\n\nx = x * 2\n", ["x = x + 1", "x = x * 2"]),
        ("g(x,\n  None, mode='#')", ["g(x, None, mode='#')"]),
        (
            "+x if 0 < x <= 1 and not x == 2 or True else -x",
            ["+x if 0 < x <= 1 and (not x == 2) or True else -x"],
        ),
    ],
)
def test_formulas_that_are_allowed(formula, lines):
    assert [str(line) for line in load(with_op(formula=formula)).ops["f"].formula] == lines


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("x ^ 2", 'did you mean "**"?'),
        ("x << 2", 'no operator "<<"'),
        ("np.exp(x)", 'did you mean "exp(...)"?'),
        ("math.pi * x", 'did you mean "pi" alone?'),
        ("2x", 'a product needs its "*"'),
        ("2(x + 1)", 'a product needs its "*"'),
        ("x > 0 && x < 1", 'write "and"'),
        ("x > 0 ? x : 0", "a if condition else b"),
        ("a = x b = a", "a line of its own"),
        ("x \u2212 1", 'U+2212 (minus sign); write "-"'),
        ("\uff58 + 1", "a formula is ASCII"),
        ("x is x", 'no "is" or "in"'),
        ("x[k]", "a subscript is one slice"),
        ("x[:, 1:]", "a subscript is one slice"),
        ("x, x", "the last line is one result"),
        ("lambda: x", 'cannot hold "lambda: x"'),
        ("g(*x)", 'cannot hold "*x"'),
        ("g(**x)", 'no "**" argument'),
        ("g(a=1, a=2)", '"a" is given twice'),
        ("x + None", "absent input"),
        ("x * 1j", "a real number"),
        ("x += 1", 'no "+="'),
        ("import os", "a line is an expression"),
        ("a = x; a", "start a new line"),
        (["_a = x", "x"], "start with a letter"),
        (["x + 1", "x"], "every line but the last must assign"),
        ("# later", "the formula is empty"),
        ([], '"formula" is empty'),
        (None, "must be text, a number or a list, got nothing"),
    ],
)
def test_formulas_that_are_refused(formula, expected):
    assert expected in only_problem(with_op(formula=formula)).message


INDEX = {"name": "t", "kind": "index"}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (schema(ops={"f": {"fromula": "x"}}), 'unknown field "fromula"; did you mean "formula"?'),
        (schema(ops={"f": {}}), 'the field "formula" is missing'),
        (schema(ops={"f": "x * 2"}), 'goes in the field "formula"'),
        (schema(f={"formula": "x"}), 'an op belongs inside "ops"'),
        (schema(), 'no "ops" and no "optimizers"'),
        ({"package": "mine", "ops": {}}, "add schema_version: 1"),
        ({**named("f"), "schema_version": True}, '"schema_version" must be 1, got true'),
        (with_op(axis="lats"), 'did you mean "last"?'),
        (with_op(loss="yes"), "write true or false"),
        (with_op(loss={"ignore": "a = 1"}), "one condition"),
        (with_op(inputs="x"), "put it in [...]"),
        (with_op(inputs=["x", {"name": "w", "kind": "wieght"}]), '"inputs[1].kind" must be'),
        (with_op(inputs=["x", {"kind": "weight"}]), '"name" is missing in "inputs[1]"'),
        (with_op(inputs=["x", "x"]), "already the name of an input"),
        (with_op(inputs=[{"name": "x", "default": 0}]), "needs a plain input"),
        (with_op(inputs=[INDEX]), "needs a plain input"),
        (with_op(inputs=["x", {**INDEX, "default": 0}]), "cannot have a default"),
        (with_op(inputs=["x", {"name": "w", "default": "nan"}]), 'must be "inf" or "-inf"'),
        (with_op(inputs=["x", {"name": "w", "default": 0}, "y"]), 'before the optional "w"'),
        (with_op(inputs=["x", {**INDEX, "broadcast": False}]), "is for a plain input"),
        (with_op(inputs=["x", INDEX], backward={"t": "0"}), "has no gradient"),
        (with_op(inputs=["logits"], backward={"logit": "0"}), 'not an input; did you mean "logits"?'),
        (with_op(outputs=["y"]), "leave it out for one result"),
        (with_op(outputs=["y", "h"], formula="y = x"), 'never assigns "h"'),
        (with_op(outputs=["y", "h"], formula="y = x\nh = x\nh"), "every line must assign"),
        (with_op(outputs=["y", "x"], formula="y = x\nx = y"), "already the name of an input"),
        (with_op(outputs=["y", "h"], formula="y = x\nh = x", loss=True), "a loss has one result"),
        (with_op(params={"x": 1}), "already the name of an input"),
        (with_op(params={"k": "1e-5"}), "with no quotes"),
        (with_op(params={"k": None}), "write {} for a param"),
        (with_op(params={"k": 1, "m": {}}), 'must come before "k"'),
        (with_op(params={"k": {"default": "a"}}), 'needs "choices"'),
        (with_op(params={"k": {"default": "a", "choices": "a"}}), "put it in [...]"),
        (with_op(params={"k": {"default": "tan", "choices": ["none", "tanh"]}}), 'did you mean "tanh"?'),
        (with_op(params={"k": {"default": 1, "choices": [False, True]}}), "not one of its choices"),
        (with_op(params={"k": {"choices": ["a", True]}}), "must be all text"),
        (with_op(params={"k": {"default": True, "limit": "k > 0"}}), 'takes no "limit"'),
        (with_op(params={"k": {"default": 1, "limit": "0 <= k < 1"}}), 'breaks its limit "0 <= k < 1"'),
        (with_op(params={"k": {"limit": "k > x"}}), "compares its param with numbers"),
        (with_op(params={"k": {"limit": "k > 1 or k < 0"}}), "compares its param with numbers"),
        (with_op(params={"lambda": 1}), 'a Python keyword; did you mean "lambda_"?'),
        (with_op(params={"axis": 1}), '"axis" is reserved'),
        (with_op(params={"dtype": 1}, dtype_argument=True), '"dtype" is reserved'),
        (with_op(params={"reduction": 1}, loss=True), '"reduction" is reserved'),
        (with_op(inputs=["keepdims"], axis="any"), '"keepdims" is reserved'),
        (with_op(operator="neg"), 'only the package "opkiln"'),
        (schema("opkiln", ops={"f": {"formula": "x", "operator": "+"}}), "takes 2 inputs, got 1"),
        (
            schema("opkiln", ops={name: {"formula": "x", "operator": "neg"} for name in "fg"}),
            'belongs to op "f"',
        ),
        (with_optimizer(params={"step": 1}), '"step" is reserved'),
        (with_optimizer(state=["m"]), 'never assigns "m"'),
        (with_optimizer(update="q = p"), 'never assigns "p"'),
        (with_optimizer(update="p - grad"), "every line of an update must assign"),
        (
            with_optimizer(params={"rate": 1}, added_params=["rates"]),
            'not one of the params; did you mean "rate"?',
        ),
        (with_optimizer(params={"rate": {}}, added_params=["rate"]), "needs a default"),
        (with_optimizer(pytorch_state={"m": "exp_avg"}), '"m" is not one of the state arrays'),
        (
            with_optimizer(state=["m"], update=["m = grad", "p = p - m"], pytorch_state={"m": "step"}),
            '"step" already names another part',
        ),
        (named("star-relu"), 'did you mean "star_relu"?'),
        (named("../f"), "is not a name"),
        (named("f\n"), "is not a name"),
        (named("f" * 65), "longer than 64"),
        (named("f_backward", "f"), 'the backward of op "f"'),
        (named("f", "record_f"), 'the tape function of op "f"'),
        (named("gelu", "GELU"), "ignore case"),
        ({**named("opt"), **with_optimizer()}, "ignore case"),
        (named("torch"), 'the module "torch"'),
        (named("Tensor", package="opkiln"), "opkiln.Tensor"),
        (named("f", package="math"), "would shadow"),
        (named("f", package="numpy"), "would shadow"),
        (named("f", package="numpy.mine"), 'such as "numpy_ops.mine"'),
        (named("f", package="opkiln.mine"), "would shadow"),
        (named("f", package="mine..ops"), "is not a name"),
        (named("f", package="mine.class"), "is a Python keyword"),
        (named("f", package="mine.__init__"), "is not a name"),
        (named("f", package="mine./up"), "is not a name"),
        (named("f", package="../up"), "is not a name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_mistake_gets_one_message(source, expected):
    assert expected in only_problem(source).message


@pytest.mark.parametrize("name", ["float", "n", "double", "sum", "dtype", "reduction", "keepdims", "grad"])
def test_ordinary_words_are_names(name):
    ops = {name: {"inputs": [name], "formula": name}, "g": {"params": {name: 1}, "formula": "x"}}
    loaded = load(schema(ops=ops)).ops
    assert loaded[name].inputs[0].name == loaded["g"].params[0].name == name


MANY_FAULTS = """\
schema_version: 1
package: mine
ops:
  good: {formula: x}
  square:
    inptus: [x]
    formula: x ^ 2
  worse: 3
optimizers:
  Opt: {update: p = p +}
"""


def test_every_problem_comes_in_one_run_in_the_order_of_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ops.yaml").write_text(MANY_FAULTS)
    with pytest.raises(SchemaError) as caught:
        opkiln_tool.load("ops.yaml")
    assert str(caught.value).splitlines() == [
        'ops.yaml:6:5: op "square": unknown field "inptus"; did you mean "inputs"?',
        'ops.yaml:7:16: op "square": a formula has no operator "^"; did you mean "**"?',
        'ops.yaml:8:10: op "worse": the entry must be a mapping, got the number 3',
        'ops.yaml:10:23: optimizer "Opt": cannot read "p = p +": invalid syntax',
    ]


def test_load_partly_keeps_the_sound_entries():
    partial, problems, broken = load_partly(MANY_FAULTS)
    assert (list(partial.ops), list(partial.optimizers)) == (["good"], [])
    assert (len(problems), broken) == (4, {"square", "worse"})


def test_the_built_in_schema_loads_and_suits_an_editor():
    rules = json.loads(data_file("opkiln.schema.json").read_bytes())
    jsonschema.validate(json.loads(data_file("ml_training.json").read_bytes()), rules)
    assert builtin().package == "opkiln"
    assert "gelu" in builtin().ops
