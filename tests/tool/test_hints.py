"""The hint for a function that formulas lack mends a slip, and never offers other mathematics."""

import numpy as np
import pytest

from opkiln_tool import SchemaError, load
from opkiln_tool.graph.build import ARITIES
from opkiln_tool.graph.hints import _SPELLED_OUT, missing_function
from opkiln_tool.schema.load import builtin

KNOWN = {*ARITIES, *builtin().ops}
SAME = {
    "absolute",
    "fabs",
    "amax",
    "amin",
    "rint",
    "clamp",
    "detach",
    "take_along_axis",
    "take_along_dim",
    "sgn",
}
SAME |= {"expit", "log_expit", "logsigmoid", "remainder", "gammaln", "psi"}
SAME |= {"arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh"}


def error_for_calling(function):
    with pytest.raises(SchemaError) as caught:
        load({"schema_version": 1, "package": "mine", "ops": {"f": {"formula": f"{function}(x)"}}})
    return str(caught.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[("sine", "sin"), ("sqtr", "sqrt"), ("sigmod", "sigmoid"), ("logp1", "log1p"), ("ReLU", "relu")],
        *[("LayerNorm", "layer_norm"), ("logsigmoid", "log_sigmoid"), ("clamp", "clip"), ("ln", "log")],
        *[("tannh", "tanh"), ("softma", "softmax"), ("maximun", "maximum"), ("lse", "logsumexp")],
    ],
)
def test_a_slip_or_another_name_gets_the_function(typed, meant):
    assert error_for_calling(typed).endswith(f'did you mean "{meant}"?')


@pytest.mark.parametrize(
    "name", ["cumsum", "trunc", "sort", "prod", "erfinv", "polygamma", "cot", "glu", "i0e", "log1m"]
)
def test_a_known_function_is_called_unsupported(name):
    assert f'op "f": unsupported function "{name}"' in error_for_calling(name)


@pytest.mark.parametrize("name", ["relu2", "qgelu", "log3", "softsum", "quick_gelu", "sai", "tma"])
def test_a_variation_on_a_name_is_no_slip(name):
    assert error_for_calling(name).endswith(f'op "f": unknown function "{name}"')


@pytest.mark.parametrize(
    "library", ["numpy", "scipy.special", "torch", "torch.special", "torch.nn.functional"]
)
def test_no_function_of_a_library_is_taken_for_another(library):
    names = vars(pytest.importorskip(library)).items()
    lacking = {name for name, value in names if callable(value) and name.islower() and name[0] != "_"} - KNOWN
    offered = {name for name in lacking if "did you mean" in missing_function(name, KNOWN)}
    assert {name.rstrip("_") for name in offered} <= SAME | KNOWN  # exp_ is exp in place


@pytest.mark.parametrize("name", [name for name in _SPELLED_OUT if hasattr(np, name)])
def test_what_a_hint_spells_out_is_numpys_function(name):
    x = np.array([-1.5, 0.25, 2.0])
    values = {"x": x, "a": abs(x), "b": x[::-1]}
    function = getattr(np, name)
    with np.errstate(invalid="ignore"):
        expected = function(x) if function.nin == 1 else function(values["a"], values["b"])
        np.testing.assert_allclose(eval(_SPELLED_OUT[name], {**vars(np), **values}), expected)
