"""Schemas as people save them: formats, encodings, locations and limits."""

import ast
import json
from types import MappingProxyType

import numpy as np
import pytest

from opkiln_tool.schema.digest import digest
from opkiln_tool.schema.load import load
from opkiln_tool.schema.problems import SchemaError

HEAD = "schema_version: 1\npackage: mine\nops:\n"
YAML = f"""{HEAD}\
  norm:
    doc: |
      Größe "one".
      Two.
    params: {{eps: 1e-5, fast: false}}
    formula:
      - squares = sum(x * x)
      - x * rsqrt(squares + eps)
"""
DATA = {
    "schema_version": 1,
    "package": "mine",
    "ops": {
        "norm": {
            "doc": 'Größe "one".\nTwo.',
            "params": {"eps": 0.00001, "fast": False},
            "formula": ["squares = sum(x * x)", "x * rsqrt(squares + eps)"],
        }
    },
}
JSON = json.dumps(DATA, indent=2, ensure_ascii=False)


def refusal(source):
    with pytest.raises(SchemaError) as caught:
        load(source)
    return str(caught.value)


def json_with(formula):
    return '{"schema_version": 1, "package": "mine",\n"ops": {"f": {"formula": ' + formula + "}}}"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(("name", "text"), [("a.json", JSON), ("a.yaml", YAML)], ids=["json", "yaml"])
def test_encodings_and_line_ends_mean_the_same(tmp_path, name, text, encoding, line_end):
    path = tmp_path / name
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    schema = load(path)
    assert schema.ops["norm"].doc == 'Größe "one".\nTwo.'
    assert [param.default for param in schema.ops["norm"].params] == [1e-5, False]
    assert digest(schema) == digest(load(DATA))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("A.JSON", json.dumps(DATA, indent="\t")),
        ("a.yml", YAML),
        ("A.YAML", f"---\n{YAML}---\n"),
        ("a.yaml", YAML.replace("package: mine", "package:\tmine\t# ours\n\t")),
        ("json.yaml", JSON),
        ("a.txt", JSON),
        ("schema", YAML),
    ],
)
def test_suffixes_and_tabs_mean_the_same(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    schema = load(str(tmp_path / name))
    assert schema.file_name == name
    assert digest(schema) == digest(load(DATA))


def test_a_tab_between_words_is_a_space():
    assert digest(load(YAML.replace("squares = sum(x * x)", "squares\t=\tsum(x *\tx)\t# c"))) == digest(
        load(DATA)
    )


def test_an_empty_field_is_an_absent_one():
    empty = (
        "  f:\n    doc:\n    inputs:\n    outputs:\n    params:\n    backward:\n    formula: x\n"
        "  g: {loss: {ignore: }, params: {k: {default: 1, limit: , choices: }}, formula: x}\n"
        "doc:\noptimizers:\n  O: {doc: , params: , state: , update: p = grad}\n"
    )
    absent = "  f: {formula: x}\n  g: {loss: true, params: {k: 1}, formula: x}\n"
    assert digest(load(HEAD + empty)) == digest(load(HEAD + absent + "optimizers: {O: {update: p = grad}}"))
    assert not load(HEAD + absent + "optimizers:\n").optimizers
    assert 'no "ops" and no "optimizers"' in refusal(HEAD)


@pytest.mark.parametrize("field", ["loss: ", "axis: null", "inputs: [x, {name: w, default: null}]"])
def test_an_empty_field_that_could_mean_something_is_refused(field):
    assert "got nothing" in refusal(f"{HEAD}  f: {{formula: x, {field}}}")


def test_a_dict_may_hold_other_mappings_tuples_and_numpy_numbers():
    op = MappingProxyType({"inputs": ("a", "b"), "params": {"k": np.float32(0.5)}, "formula": "a * b * k"})
    loaded = load({**DATA, "ops": {"f": op}}).ops["f"]
    assert [item.name for item in loaded.inputs] == ["a", "b"]
    assert loaded.params[0].default == 0.5


def test_words_that_old_yaml_takes_for_booleans_stay_words():
    op = load(
        f"{HEAD}  on:\n    inputs: [y, n, yes, no]\n    formula: y\n"
        "    params: {off: {default: none, choices: [none, on]}}\n"
    ).ops["on"]
    assert [item.name for item in op.inputs] == ["y", "n", "yes", "no"]
    assert (op.params[0].name, op.params[0].choices) == ("off", ("none", "on"))


@pytest.mark.parametrize(
    ("written", "value"),
    [("1e-5", 1e-5), ("1E3", 1e3), (".5", 0.5), ("-100", -100), ("1_000", 1e3), ("010", 10)],
)
def test_yaml_numbers(written, value):
    default = load(f"{HEAD}  f: {{params: {{k: {written}}}, formula: x}}").ops["f"].params[0].default
    assert (type(default), default) == (float, value)


def test_aliases_and_merges_share_fields():
    ops = load(f"{HEAD}  f: &f {{params: {{k: 2}}, formula: x * k}}\n  g: {{formula: x + k, <<: *f}}").ops
    assert (ops["g"].params[0].default, str(ops["g"].formula[0])) == (2, "x + k")


@pytest.mark.parametrize(
    "text",
    [
        f"{HEAD}  f:\n    formula: x * needle + 1\n",
        f"{HEAD}  f:\n    formula: x *\n      needle + 1\n",
        f"{HEAD}  f:\n    formula: |  # lines\n      a = x  # first\n\n      a * needle + 1\n  # end\n",
        f"{HEAD}  f:\n    formula: |\n      g(x,  # first\n        needle)\n",
        f"{HEAD}  f:\n    formula: >-\n      x *\n      needle + 1\n",
        f"{HEAD}  f:\n    formula: &shared 'g(''é'', needle, ''b'')'\n",
        f'{HEAD}  f:\n    formula: "a = x\\ng(\\"é\\", needle,\\x20\\"b\\")"\n',
        json_with('["a = x", "  a * needle"]'),
        json_with('"a = x\\ng(\\"\\u00e9\\", needle, \\"\\u00e9\\")\\n"'),
    ],
)
def test_a_name_in_a_formula_is_located_to_its_column(text):
    line = load(text).ops["f"].formula[-1]
    (needle,) = (node for node in ast.walk(line.tree) if getattr(node, "id", "") == "needle")
    where = line.locate(needle)
    assert text.split("\n")[where.line - 1][where.column - 1 :].startswith("needle")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (json_with('"x",'), '<text>:2:29: op "f": JSON allows no trailing comma'),
        (json_with('["x",]'), '<text>:2:30: op "f": JSON allows no trailing comma'),
        (json_with('"x" // why\n'), '<text>:2:30: op "f": JSON has no comments'),
        (json_with('/* why */ "x"'), '<text>:2:26: op "f": JSON has no comments'),
        (json_with("'x'"), "straight double quotes"),
        (json_with('"x", "loss": True'), "JSON spells it true"),
        (json_with('"x" "doc": ""'), 'expected "," or "}", got a string'),
        (json_with('"x\\q"'), "no such escape"),
        (json_with(".5"), "numbers are written like"),
        (json_with("NaN"), "must be finite"),
        (json_with("9" * 5000), "must be finite"),
        (json_with('"x", "doc": "\\ud800"'), "half of a surrogate pair"),
        (
            json_with('"x", "formula": "y"'),
            '<text>:2:31: op "f": duplicate key "formula"; it is also on line 2',
        ),
        (json_with('"x"')[:-1], "got the end of the file"),
        (f"{HEAD}  f: {{formula: x}}\n  f: {{formula: x}}", '<text>:5:3: op "f": duplicate key "f"'),
        (
            f"{HEAD}  f:\n    formula: [a = clip(x, 0, 1), a]",
            '<text>:5:25: op "f": YAML split "a = clip(x, ..."',
        ),
        (f"{HEAD}  f: {{formula: clip(x, 0, 1), doc: d}}", "at its comma"),
        (f"{HEAD}\tf: {{formula: x}}", "spaces, not tabs"),
        (f"{HEAD}  f:\n    doc: Note: this\n    formula: x", 'text that holds ": " in quotes'),
        (f"{HEAD}  f:\n    doc: {{{{ x }}}}\n    formula: x", 'starts with "{" in quotes'),
        (f"{HEAD}  f: {{formula: !!python/name:math.pi x}}", "no YAML tags"),
        (f"{HEAD}  f: &f {{formula: *f}}", "needs a finished &f"),
        (f"{HEAD}  f: {{formula: x}}\n---\na: 1", "one YAML document"),
        (f"{HEAD}  f: {{formula: x\0}}", "U+0000"),
        (f'{HEAD}  f: {{formula: "\\UFFFFFFFF"}}', "out of range"),
        (YAML.replace("version: ", "version:\u00a0"), "no-break space"),
        (f"```yaml\n{YAML}```\n", "Markdown code fence"),
        ("# nothing yet\n", "the schema is empty"),
        ("- a\n- b\n", "the schema must be a mapping, got a list"),
        ("schema_version: 2\nkernels: 3\n", "schema_version 2 is newer than this opkiln"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_fault_in_the_text_gets_one_message_that_names_it(text, expected):
    message = refusal(text)
    assert expected in message
    assert "\n" not in message


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "ops.yaml").write_bytes(YAML.encode("latin-1"))
    assert "ops.yaml:6:9: the byte 0xF6 is not UTF-8 text" in refusal(tmp_path / "ops.yaml")
    assert 'no such file; did you mean "ops.yaml"?' in refusal(tmp_path / "ops.yml")
    assert "cannot read the schema" in refusal(tmp_path)


def test_dicts_that_are_not_data():
    loop = {}
    loop["ops"] = loop
    assert "not JSON data" in refusal(loop)
    assert "a value of type set" in refusal({**DATA, "doc": {1}})


def test_a_file_name_cannot_end_the_header_comment(tmp_path):
    (tmp_path / "a\nb*.yaml").write_text(YAML, encoding="utf-8")
    assert load(tmp_path / "a\nb*.yaml").file_name == "a_b_.yaml"


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}x]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(YAML + "#" * 2**21, "larger than 2 MiB", id="size"),
        pytest.param(json_with("[" * 100_000), "nested more than 20 deep", id="json nesting"),
        pytest.param(HEAD + "  f: " + "[" * 500, "nested more than 20 deep", id="yaml nesting"),
        pytest.param(ALIAS_BOMB, "more than 100,000 values", id="aliases"),
        pytest.param(json_with(f'"{"x + " * 200}x"'), "more than 100 operations deep", id="long sum"),
        pytest.param(json_with(f'"{"-" * 3900}x"'), "more than 100 operations deep", id="signs"),
        pytest.param(json_with(f'"{"(" * 900}x{")" * 900}"'), "too many nested", id="brackets"),
        pytest.param(json_with(f'"{"x + " * 2000}x"'), "longer than 4000 characters", id="line"),
        pytest.param(json_with(json.dumps(["x = x"] * 501)), "more than 500 lines", id="lines"),
        pytest.param(json_with(f'"x * {"9" * 400}"'), "too large for a float", id="integer"),
        pytest.param(json_with('"x * 1e999"'), "too large for a float", id="float"),
    ],
)
def test_limits(text, expected):
    assert expected in refusal(text)


def test_a_number_that_is_not_finite_is_not_reported_as_another():
    with pytest.raises(SchemaError) as error:
        load(HEAD + "  f: {params: {p: {default: .nan, limit: 0 <= p < 1}}, formula: x * p}")
    [problem] = error.value.problems
    assert "must be finite" in problem.message
