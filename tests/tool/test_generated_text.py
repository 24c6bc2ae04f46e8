"""Users' names and text stay names and text, and generated files depend on nothing but what they say."""

import ast
import builtins
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import opkiln as ok
import opkiln_tool
from opkiln_runtime import Optimizer, TensorBase
from opkiln_tool.cli import main
from opkiln_tool.generate import analyse_schema, generate
from opkiln_tool.output import write
from opkiln_tool.schema.load import builtin

ROOT = Path(__file__).parents[2]
NAMES = [
    *["float", "n", "double", "self", "isinstance", "Tensor", "ArrayT", "tuple", "count", "result", "row"],
    *["at", "t1", "x_", "builtins", "int", "bool", "str", "list", "l", "I", "F", "B", "num", "terms"],
    *["pass1", "INF", "linux", "errno", "grad", "statistic", "scalar", "dx", "sum", "width", "annotations"],
]
TEXT = 'a """ b */ \\ \\N{x} {{ 1 }} {% if %} \'\'\' \n\t\x00 \u2028 é 😀 ends in \\"'


def schema(ops=None, optimizers=None, **more):
    return {"schema_version": 1, "package": "mine", "ops": ops or {}, "optimizers": optimizers or {}, **more}


def awkward():
    """Each awkward name as an op, an input, a param, a local, a result and an optimiser's param and state."""
    usable = [name for name in NAMES if name != "grad"]
    inputs, chain = (
        NAMES[:30],
        [f"{name} = {last} + x" for last, name in zip(["x", *NAMES], NAMES, strict=False)],
    )
    ops = {
        name: {"formula": "x * 2"}
        for name in ("float", "isinstance", "Tensor", "ArrayT", "Mixed", "tuple", "self", "l")
    }
    ops |= {
        "own": {"inputs": ["own", "n"], "formula": "own * n"},
        "inputs": {"inputs": inputs, "formula": f"mean({' + '.join(inputs)}) ** 2"},
        "params": {"params": dict.fromkeys(NAMES, 1), "formula": f"x * x * ({' + '.join(NAMES)})"},
        "locals": {"formula": [*chain, f"{NAMES[-1]} ** 2"]},
        "results": {"outputs": ["tuple", "count"], "formula": ["tuple = x * x", "count = sum(x)"]},
        "counted": {"inputs": ["count", "str"], "loss": {"ignore": "str < 0"}, "formula": "count * str"},
        "picked": {"inputs": ["x", {"name": "int", "kind": "index"}], "formula": "pick(x, int)"},
        "hidden": {"inputs": ["list", "int"], "formula": "list"},
        "chosen": {"inputs": ["Literal"], "loss": True, "formula": "Literal"},
        "constant": {"formula": "1"},
        "through": {"inputs": ["l", "I"], "formula": "l * I", "backward": {"l": "grad * l"}},
        "calls": {"axis": "any", "dtype_argument": True, "formula": "max(through(x, x)) ** 2"},
    }
    settings = [name for name in usable if name != "self"]
    update = ["m = m + 1", f"p = p + m * ({' + '.join(settings)})"]
    optimizers = {
        "bool": {"params": dict.fromkeys(settings, 1), "state": ["m"], "update": update},
        "O": {
            "params": {"bool": True},
            "state": ["float", "at"],
            "update": ["float = grad", "at = p", "p = 0"],
        },
    }
    return schema(ops, optimizers)


def test_awkward_names_just_work():
    ops, x = opkiln_tool.load(awkward()), np.array([1.0, 2])

    def second(f):
        return ok.grad(lambda x: ok.grad(lambda x: f(x).sum())(x).sum())(x).tolist()

    for name in ("float", "isinstance", "Tensor", "ArrayT", "Mixed", "tuple", "self"):
        assert inspect.getfile(getattr(ops, name)).endswith(f"/_ops/{name}.py")
    assert ok.grad(lambda x: ops.isinstance(ops.Tensor(x)).sum())(x).tolist() == [4, 4]
    assert ops.own(own=x, n=3).tolist() == [3, 6]
    assert ops.inputs(x, *[1] * 29) == 30.5**2
    assert second(lambda x: ops.params(x, float=2)) == [2 * (len(NAMES) + 1)] * 2
    assert second(ops.locals) == [2 * (len(NAMES) + 1) ** 2] * 2
    assert ops.counted(x, np.array([3.0, -1])) == 3
    optimizer = ops.optim.bool([x], double=2)
    optimizer.step([np.zeros(2)])
    assert x.tolist() == [len(NAMES), len(NAMES) + 1]


def test_an_op_may_have_the_name_of_any_builtin_that_generated_code_uses():
    texts = [text for path, text in generate(awkward()).files.items() if path.endswith(".py")]
    words = {getattr(node, "id", "_") for text in texts for node in ast.walk(ast.parse(text))}
    names = sorted(word for word in words & set(dir(builtins)) if word[0] != "_")
    assert {"AttributeError", "isinstance"} <= set(names)
    ops = opkiln_tool.load(schema({name: {"formula": "x * 2"} for name in names}))
    assert not hasattr(ops, "absent")
    assert ops.AttributeError(np.array([3.0])) == 6


@pytest.mark.parametrize(
    "rate", ["2 * lr if grad > 0 else 2 * lr", "lr * grad ** 0", "where(grad > 0, step > 1, step > 1)"]
)
def test_a_part_of_an_update_that_only_seems_to_read_an_array_is_computed_on_the_host(rate):
    rule = {"params": {"lr": 0.1}, "update": [f"rate = {rate}", "p = p - rate * lr * grad"]}
    source = schema(optimizers={"Mine": rule})
    (scalar,) = analyse_schema(source).optimizers["Mine"].cases[0].scalars
    assert scalar.op == "mul"
    assert opkiln_tool.load(source).optim.Mine([np.zeros(2)]).lr == 0.1


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write(generate(awkward()).files, folder / "mine")
    write(generate(ROOT / "tests/formats/v1/ops.yaml").files, folder / "other")
    return folder


def test_generated_code_passes_ruff_in_a_users_project(project):
    pytest.importorskip("ruff")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "E4,E7,E9,F,W,B,UP", "."]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_generated_code_passes_strict_mypy_in_a_users_project(project):
    pytest.importorskip("mypy")
    skipped = "[mypy-torch.*,cupy.*,cuda.*]\nfollow_imports = skip\nignore_missing_imports = True\n"
    (project / "mypy.ini").write_text(f"[mypy]\n{skipped}")
    environment = os.environ | {
        "MYPYPATH": os.pathsep.join(str(ROOT / name) for name in ("generated", "runtime"))
    }
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "mine", "other"]
    done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_kernels_declare_nothing_that_they_do_not_use(project):
    for path in [*project.glob("*/_cpu/*.cpp"), *Path(ok.__path__[0]).glob("_cpu/*.cpp")]:
        for kernel in path.read_text().split("OK_KERNEL")[1:]:
            declared = re.findall(r"const \w+ (\w+) =", kernel)
            unused = [n for n in declared if len(re.findall(rf"\b{n}\b", kernel)) < 2 * declared.count(n)]
            assert not unused, path.name


def test_docs_and_choices_stay_text():
    choices = ['"', "a b", "*/ {{ x }} \\", "é"]
    op = {"doc": TEXT, "params": {"how": {"default": '"', "choices": choices}}}
    op["formula"] = f"x + 1 if how == {choices[2]!r} else x"
    rule = {"doc": TEXT, "params": op["params"], "update": "p = p"}
    ops = opkiln_tool.load(schema({"f": op}, {"O": rule}, doc=TEXT))
    for documented in (ops, ops.f, ops.optim.O):
        assert documented.__doc__.split()[: len(TEXT.split())] == TEXT.split()
    assert ops.f(np.zeros(1), choices[2]) == 1
    assert ops.optim.O([np.zeros(1)]).how == '"'


def test_a_file_name_cannot_leave_its_comment(tmp_path):
    path = tmp_path / "a b\nimport os # coding=rot13 é\\.json"
    path.write_text(json.dumps(schema({"f": {"formula": "x"}})))
    for text in generate(path).files.values():
        assert re.fullmatch(
            r"(#|//) schema=[\w%.#/-]+ schema_version=1 generator_version=3", text.split("\n")[1]
        )


def refused(source):
    try:
        generate(source)
    except opkiln_tool.SchemaError as error:
        return "clashes" in str(error) or "reserved" in str(error)
    return False


def test_a_built_in_op_cannot_take_a_name_that_the_package_or_its_tensor_has():
    generated = {*builtin().ops, *(f"{name}_backward" for name in builtin().ops)}
    names = {*ok.__all__, *(name for name in dir(TensorBase) if name[0] != "_")} - generated
    # An op may replace a method that only calls NumPy's function, so schemas that have such ops stay valid.
    names -= {"argsort", "conj", "copy", "cumprod", "cumsum", "diagonal", "dot", "flatten", "prod", "real"}
    names -= {"repeat", "sort", "squeeze", "std", "take", "trace", "var"}
    assert [n for n in names if not refused(schema({n: {"formula": "x"}}, package="opkiln"))] == []
    assert not refused(schema({"shape": {"formula": "x"}, "stack": {"formula": "x"}}))


def test_an_argument_cannot_hide_what_its_function_needs():
    for name in ("record_f", "f_backward", "out"):
        assert refused(schema({"f": {"inputs": [name], "formula": name}}))
    for name in (name for name in dir(Optimizer) if name[0] != "_"):
        assert refused(schema(optimizers={"O": {"params": {name: 1}, "update": "p = p"}}))


def changed(before, after):
    old, new = (
        generate(schema({n: {"formula": f} for n, f in ops.items()})).files for ops in (before, after)
    )
    return {Path(name).stem for name in old if old[name] != new[name]} & set(before)


def test_an_ops_files_change_only_with_it_and_what_it_inlines():
    ops = {"a": "x * 2", "b": "a(x) + 1", "c": "b(x)", "d": "x"}
    assert changed(ops, ops | {"a": "(x)*2.0  # twice"}) == set()
    assert changed(ops, {"e": "a(x)"} | ops) == set()
    assert changed(ops, ops | {"a": "x * 3"}) == {"a", "b", "c"}


def test_reformatting_a_schema_changes_nothing(tmp_path):
    source = awkward()
    (tmp_path / "ops").write_text(json.dumps(source))
    first = generate(tmp_path / "ops").files
    source["ops"] = dict(reversed(source["ops"].items()))
    (tmp_path / "ops").write_text(yaml.safe_dump(source, sort_keys=False))
    assert generate(tmp_path / "ops").files == first


def test_output_is_the_same_under_any_hash_seed(tmp_path):
    (tmp_path / "ops.json").write_text(json.dumps(awkward()))
    arguments = ["generate", str(tmp_path / "ops.json"), "--out", str(tmp_path)]
    assert main(arguments) == 0
    for seed in ("1", "2"):
        command = [sys.executable, "-m", "opkiln_tool", *arguments, "--check"]
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": seed}, check=True)


def test_load_takes_a_path_a_text_or_a_dict_and_keeps_older_modules_working(tmp_path):
    text = "schema_version: 1\npackage: mine\nops: {f: {formula: x * 2}}"
    (tmp_path / "ops.yaml").write_text(text)
    sources = [text, yaml.safe_load(text), tmp_path / "ops.yaml", str(tmp_path / "ops.yaml")]
    for source in sources:
        assert "``x * 2``" in opkiln_tool.load(source).f.__doc__
    old, new = opkiln_tool.load(text), opkiln_tool.load(text.replace("* 2", "* 3"))
    assert (old.f(1.0), new.f(1.0)) == (2, 3)
    assert opkiln_tool.load(text) is old


def test_importing_the_tool_loads_no_generator():
    code = "import sys, opkiln_tool; assert not {'jinja2', 'numpy', 'yaml'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_pre_commit_hook_fails_until_the_package_is_generated(tmp_path):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    program, *arguments = hook["entry"].split()
    places = [str(ROOT / "examples/paper_ops/ops.yaml"), "--out", str(tmp_path)]
    assert program == "opkiln" and hook["pass_filenames"] is False
    assert [main([*arguments, *places]), main(["generate", *places]), main([*arguments, *places])] == [
        1,
        0,
        0,
    ]
