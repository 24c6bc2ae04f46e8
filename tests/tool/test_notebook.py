"""`opkiln_tool.op`, and pickles of what it and `load` return."""

import copy
import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opkiln as ok
import opkiln_tool
import scripts
from opkiln_tool import SchemaError, op

X = np.linspace(-2, 2, 8)
SNAKE, SLOPE = X + np.sin(0.7 * X) ** 2 / 0.7, 1 + np.sin(1.4 * X)
SCHEMA = """
schema_version: 1
package: mylib.kernels
ops:
  snake: {params: {a: 0.7}, formula: x + sin(a * x) ** 2 / a}
optimizers:
  Descent: {params: {lr: 0.5}, update: p = p - lr * grad}
"""


@pytest.fixture(scope="module")
def snake():
    return op("x + sin(a * x) ** 2 / a", name="snake", params={"a": 0.7}, doc="Periodic.")


def test_an_op_is_called_and_differentiated_like_any_other(snake):
    assert_allclose(snake(X), SNAKE)
    assert_allclose(snake(X, a=1), X + np.sin(X) ** 2)
    assert_allclose(snake.backward(X, np.ones(8)), SLOPE)
    assert_allclose(ok.vjp(snake, X)[1](np.ones(8))[0], SLOPE)
    assert list(inspect.signature(snake).parameters) == ["x", "a", "out"]
    assert snake.__name__ == "snake" and snake.__doc__.startswith("Periodic.")


def test_an_op_runs_on_pytorch_and_traces_whole(snake):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    torch.compile(lambda x: snake.torch(x), backend="eager", fullgraph=True)(x).sum().backward()
    assert_allclose(x.grad, SLOPE)


@pytest.mark.parametrize(
    ("formula", "fields", "inputs"),
    [
        ("(b * c) * a + b", {}, "b c a"),
        ("yes if test > 0 else no", {}, "yes test no"),
        ("silu(gate) * up * pi * k", {"params": {"k": 2}}, "gate up"),
        ("sum(v * position) / width + sign", {"axis": "last"}, "v sign"),
        (["d = y - t", "d * d * w"], {}, "y t w"),
        ("z = z * s\nelu(z, alpha=q)  # not u", {}, "z s q"),
        ("op + self", {}, "op self"),
        (["a, b = split(x, 2)", "where(rand() < 0.5, a, b[:len(w)] * w)"], {}, "x w"),
        ("b - a", {"inputs": ["a", "b"]}, "a b"),
        ("b - a", {"inputs": None}, "b a"),
    ],
)
def test_the_inputs_are_the_free_names_in_the_order_of_the_text(formula, fields, inputs):
    parameters = inspect.signature(op(formula, **fields)).parameters.values()
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == inputs.split()


@pytest.mark.parametrize(
    ("formula", "fields", "message"),
    [
        ("sine(x)", {}, 'unknown function "sine"; did you mean "sin"?'),
        ("x +", {}, 'cannot read "x +"'),
        ("x * a", {"param": {"a": 1}}, 'unknown field "param"; did you mean "params"?'),
        ("x * a", {"params": ["a"]}, '"params" must be a mapping'),
        (["y = z * 2", "z = 1", "y + q"], {"inputs": ["q"]}, '"z" is used before the line that assigns it'),
        ("x", {"name": "my op"}, 'did you mean "my_op"?'),
        (None, {}, '"formula" must be text'),
        ("x", {"params": {"a": abs}}, "is not JSON data"),
    ],
)
def test_a_mistake_is_one_problem(formula, fields, message):
    with pytest.raises(SchemaError) as error:
        op(formula, **fields)
    assert len(error.value.problems) == 1 and message in str(error.value)


@pytest.mark.parametrize(
    ("formula", "fields", "start", "end"),
    [
        ("2 * sine(x)", {}, "formula:1:5: ", "\n    2 * sine(x)\n        ^"),
        ('\n\t  y = x  # "\u00e9"\n\t  y + sine(y)\n', {}, "formula:3:8: ", "\n    y + sine(y)\n        ^"),
        (["y = x", "y ^ 2"], {}, "formula[1]:1:", "^"),
        ("x", {"backward": {"x": "grad * z"}}, "backward['x']:1:8: ", "\n    grad * z\n           ^"),
        ("x", {"inputs": [{"name": "x", "kind": "plane"}]}, "inputs[0]['kind']: ", '"plain"?'),
        ("x", {"param": {"a": 1}}, "param: ", '"params"?'),
        ("x", {"name": "my op"}, "name: ", '"my_op"?'),
    ],
)
def test_an_error_points_into_the_callers_own_text(formula, fields, start, end):
    with pytest.raises(SchemaError) as error:
        op(formula, **fields)
    assert str(error.value).startswith(start) and str(error.value).endswith(end)


def test_a_function_is_sent_to_fuse():
    with pytest.raises(TypeError, match=r"must be text, got a callable function.*opkiln\.torch\.fuse"):
        op(lambda x: x * x)


def test_a_warning_points_at_the_call():
    with pytest.warns(UserWarning, match=r'formula\[0\]:1:1: .*"unused" is never used') as caught:
        op(["unused = x", "x"])
    assert caught[0].filename == __file__


def test_explain_gives_the_backward_as_text():
    text = op("x * y").explain()
    assert "dx = y * grad" in text and repr(text) == text


def test_verify_prints_its_table_and_tells_a_stable_form_from_an_unstable_one(capsys):
    assert op("log1p(x)").verify(dtype="float32", device=["cpu"]) is True
    assert "FAIL" not in capsys.readouterr().out
    assert op("log(1 + exp(x))").verify(dtype="float32", device="cpu") is False
    assert "FAIL" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"verify: .*invalid choice: 'float'"):
        op("x").verify(dtype="float")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_gives_the_same_package_in_this_process(snake, protocol):
    ops = opkiln_tool.load(SCHEMA)
    for thing in (ops, ops.optim, ops.snake, ops.optim.Descent, snake.backward):
        assert pickle.loads(pickle.dumps(thing, protocol)) is thing
    assert pickle.loads(pickle.dumps(snake, protocol)).backward is copy.deepcopy(snake).backward


def test_each_pickle_alone_opens_in_a_fresh_process_after_the_schema_is_gone(snake, tmp_path):
    pytest.importorskip("torch")

    def load(number):  # a package for each pickle, so that none is helped by the one before
        (tmp_path / "ops.yaml").write_text(f"{SCHEMA}doc: Number {number}.\n")
        return opkiln_tool.load(tmp_path / "ops.yaml")

    optimizer = load(3).optim.Descent([np.ones(2)], lr=0.25)
    things = [snake, load(0), load(1).snake, load(2).torch.snake, optimizer, load(4).torch.optim.Descent]
    (tmp_path / "ops.yaml").unlink()
    scripts.run(f"""
        import pickle, torch

        snake, ops, function, on_torch, optimizer, cls = map(pickle.loads, {list(map(pickle.dumps, things))})
        x = np.array({X.tolist()})
        for y in (snake(x), ops.snake(x), function(x), on_torch(torch.tensor(x))):
            np.testing.assert_allclose(y, {SNAKE.tolist()})
        assert "Backward" in snake.explain() and optimizer.lr == 0.25
        assert issubclass(cls, torch.optim.Optimizer)
        assert pickle.loads(pickle.dumps(function)) is function
    """)


def test_joblib_workers_run_an_op(snake):
    joblib = pytest.importorskip("joblib")
    ops = opkiln_tool.load(SCHEMA)
    calls = [joblib.delayed(function)(X) for function in (snake, ops.snake, lambda x: ops.snake(x))]
    assert_allclose(joblib.Parallel(n_jobs=2)(calls), [SNAKE] * 3)
