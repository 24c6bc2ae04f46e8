"""`opkiln verify` passes right kernels, and fails wrong ones with the reason."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from devices import FLOAT_NAMES, float_type
from opkiln_tool import load
from opkiln_tool.cli import main
from opkiln_tool.generate import analyse_schema
from opkiln_tool.graph.primitives import PRIMITIVES
from opkiln_tool.verify import samples
from opkiln_tool.verify.arithmetic import Machine, precise
from opkiln_tool.verify.check import check
from opkiln_tool.verify.measure import ulp
from opkiln_tool.verify.stability import advice
from opkiln_tool.verify.subjects import subjects
from sampling import only

HEAD = "schema_version: 1\npackage: mine\nops:\n"
EVERY_KIND = """\
  star_relu:
    params: {scale: 0.8944, shift: -0.4472}
    formula: scale * relu(x) ** 2 + shift
  bias_gelu:
    inputs: [x, bias]
    formula: gelu(x + bias)
  l2_normalize:
    params: {eps: 1e-12}
    formula: [squares = sum(x * x), x * rsqrt(squares + eps)]
  add_layer_norm:
    inputs: [x, residual, {name: weight, kind: weight, default: 1}]
    outputs: [y, h]
    formula: [h = x + residual, "y = layer_norm(h, weight)"]
  z_loss:
    inputs: [logits, {name: target, kind: index}]
    params: {z: 1e-4, ignore_index: -100}
    loss: {ignore: target == ignore_index}
    formula: logsumexp(logits) - pick(logits, target) + z * logsumexp(logits) ** 2
optimizers:
  Lion:
    params: {lr: 1e-4, beta1: 0.9, beta2: 0.99}
    state: [m]
    update:
      - p = p - lr * sign(beta1 * m + (1 - beta1) * grad)
      - m = beta2 * m + (1 - beta2) * grad
"""


def one_op(formula, backward=None):
    return f"  f:\n    formula: {formula}\n" + (f"    backward:\n      x: {backward}\n" if backward else "")


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(ops, *options, dtype="float32", device="cpu"):
        Path("ops.yaml").write_text(HEAD + ops)
        filters = [*["--dtype", dtype] * bool(dtype), *["--device", device] * bool(device)]
        status = main(["verify", "ops.yaml", *filters, *options])
        return status, "".join(capsys.readouterr())

    return run


def test_passes_an_op_on_cuda(verify, cuda):
    status, text = verify(EVERY_KIND, "--op", "bias_gelu", device="cuda")
    assert status == 0, text
    assert re.search(r"bias_gelu +cuda +float32 +d/dx .* ok\b", text), text


@pytest.mark.slow_on_cuda
@pytest.mark.parametrize("dtype", ["float32", pytest.param(None, marks=pytest.mark.slow)])
def test_passes_every_kind_of_entry(verify, device, dtype):
    status, text = verify(EVERY_KIND, dtype=dtype, device=device.name)
    assert status == 0, text
    assert re.search(rf"z_loss +{device.name} +float32 +d/dlogits +\d\.\d\d +[\d.]+ +ok +shape", text)
    assert text.splitlines()[-1].startswith("6 passed")


def test_an_input_that_does_not_broadcast_gets_the_full_shape(verify):
    status, text = verify("  f: {inputs: [x, {name: y, broadcast: false}], formula: x * y}\n")
    assert status == 0, text


def test_checks_every_dtype_and_choice_unless_told(verify):
    ops = "  f:\n    params: {twice: false}\n    formula: 2 * x if twice else x\n  g: {formula: x}\n"
    status, text = verify(ops, "--op", "f", dtype=None)
    rows = {tuple(line.split()[:3]) for line in text.splitlines() if " ok " in line}
    assert status == 0
    assert rows == {(f"f[{choice}]", "cpu", dtype) for choice in (False, True) for dtype in FLOAT_NAMES}


@pytest.mark.parametrize(
    ("formula", "stable", "dtype"),
    [
        ("log(1 + exp(x))", "softplus(u)", "float32"),
        ("exp(x) - 1", "expm1(u)", "float32"),
        ("exp(x) - 1", "expm1(u)", "float64"),
        ("log(1 + x)", "log1p(u)", "bfloat16"),
        ("1 / (1 + exp(-x))", "sigmoid(u)", "float32"),
        ("x / 2 * (1 + erf(x / sqrt(2)))", "ndtr(x)", "float32"),
        ("1 - sigmoid(x)", "sigmoid(-u)", "float64"),
        ("exp(x) / sum(exp(x))", "softmax(u)", "float32"),
        pytest.param("log(sum(exp(x)))", "logsumexp(u)", "float64", marks=pytest.mark.slow),
    ],
)
def test_an_unstable_formula_fails_with_its_input_and_the_stable_form(verify, formula, stable, dtype):
    status, text = verify(one_op(formula), dtype=dtype)
    assert status == 1
    assert re.search(
        r'ops.yaml:4:\d+: op "f": past the error limits\n  \S+ at .*: got \S+, expected \S+', text
    )
    assert re.search(rf"unstable as written: .* write .*{re.escape(stable)}", text)


def test_a_one_pass_variance_is_pointed_out(verify):
    _, text = verify(one_op("mean(x * x) - mean(x) ** 2"))
    assert re.search(r"value at .*mean -?9990", text)
    assert "write var(u)" in text


@pytest.mark.parametrize("formula", ["x ** 0.01", "abs(x) ** 1.7", "x * x * exp(x)", "9000 * x * ndtr(x)"])
def test_kernels_keep_the_limits_at_tiny_bases_and_far_tails(verify, formula):
    status, text = verify(one_op(formula))
    assert status == 0, text


def test_a_gradient_may_cancel_as_its_terms_do_but_a_value_may_not(verify):
    status, text = verify(one_op("x + sin(x) ** 2"))
    assert (status, "the limit allows for digits that its steps lose in d/dx" in text) == (0, True)
    assert verify(one_op("x + sqrt(x * x + 1)"))[0] == 1


def test_a_failure_says_how_wrong_it_is_and_its_rtol_lets_it_pass(verify):
    ops = "  f: {inputs: [{name: x, domain: 1e-3 <= x <= 1}], formula: exp(x) - 1}\n"
    status, text = verify(ops)
    assert status == 1
    assert re.search(r"off by \d.\de-05 of itself: about 4 of float32's 7 digits are right", text)
    assert "give --rtol 1e-4" in text
    assert [verify(ops, "--rtol", rtol)[0] for rtol in ("1e-4", "1e-5")] == [0, 1]


def test_a_failure_names_the_input_that_needs_a_domain(verify):
    ops = "  f: {inputs: [x, {name: a%s}], formula: sin(a * x) ** 2 / a}\n"
    status, text = verify(ops % "")
    assert (status, "as in {name: a, domain: 1e-3 <= a <= 10}" in text) == (1, True)
    assert verify(ops % ", domain: 1e-3 <= a <= 10")[0] == 0


def test_stable_forms_get_no_advice():
    for formula in ("softplus(x)", "layer_norm(x)", "softmax(x)", "logsumexp(x)", "mish(x)", "gelu(x)"):
        (subject,) = subjects(analyse_schema(HEAD + one_op(formula)), "f")
        assert advice(subject.nodes) == []


def test_a_fault_beyond_ten_thousand_is_a_warning(verify):
    status, text = verify(one_op("sqrt(1 + x * x)"))
    assert status == 0
    assert "warning: inexact at extreme inputs" in text
    assert "1 passed (1 with warnings)" in text


@pytest.mark.parametrize(
    ("formula", "backward", "status"),
    [
        ("x ** 3", "3 * x * x * grad", 0),
        ("x ** 3", "3.0001 * x * x * grad", 1),
        ("x ** 3", "3 * x * x", 1),
        ("relu(x)", "grad", 1),
        ("x / sum(x * x)", "grad / sum(x * x)", 1),
    ],
)
def test_a_written_backward_must_be_the_derivative(verify, formula, backward, status):
    got, text = verify(one_op(formula, backward))
    assert got == status
    assert ("the written backward of x is not the derivative" in text) == bool(status)


def test_a_straight_through_backward_is_held_to_its_own_text(verify):
    ops = one_op("round(x)", "where(abs(x) < 4, grad, 0)") + "  g: {formula: 3 * f(x / 2)}\n"
    status, text = verify(ops)
    assert status == 0, text
    assert "the backward of x is straight-through, so it is held to its own text" in text
    assert verify(one_op("sign(x)", "grad * (exp(x) - 1)"))[0] == 1


@pytest.mark.parametrize("dtype", only(["bfloat16", "float32"], FLOAT_NAMES))
@pytest.mark.parametrize("formula", ["2 * x", "x - mean(x)"])
def test_a_kernel_that_is_slightly_off_in_one_place_fails(formula, dtype):
    schema, kind = HEAD + one_op(formula), float_type(dtype)
    package, (subject,) = load(schema), subjects(analyse_schema(schema), "f")

    def damaged(x, grad):
        result = package.f_backward(x, grad)
        bits = result.reshape(-1).view(f"u{kind.itemsize}")
        bits[np.argmax(abs(result))] += 1 if kind.itemsize == 2 else 12
        return result

    (outcome,) = check(SimpleNamespace(f=package.f, f_backward=damaged), subject, kind, {"cpu": np})
    failures = [finding for finding in outcome.findings if finding.failed]
    assert {finding.quantity for finding in failures} == {"d/dx"}
    assert not any("tape" in finding.where for finding in failures)


@pytest.mark.parametrize("name", [name for name, row in PRIMITIVES.items() if row.public or row.reference])
def test_reference_slopes_are_the_difference_quotients(name):
    m, reference = precise(200), PRIMITIVES[name].reference
    numbers = np.random.default_rng(0).uniform(0.1, 3, (len(PRIMITIVES[name].rules), 12))
    numbers = {"asin": numbers / 4, "acos": numbers / 4, "atanh": numbers / 4, "acosh": numbers + 1}.get(
        name, numbers
    )
    if name not in ("sqrt", "rsqrt", "log", "log1p", "log2", "log10", "pow", "acosh"):
        numbers[0, ::2] *= -1
    args = list(map(m.cast, numbers))
    value, *slopes = reference(m, *args)
    np.testing.assert_allclose(reference(Machine(np.float64), *numbers)[0], value.astype(float), 1e-14)
    for index, slope in enumerate(slopes * (name not in ("stop_gradient", "round_to_bits"))):
        moved = reference(m, *(arg + 2.0**-80 * (k == index) for k, arg in enumerate(args)))[0]
        expected = ((moved - value) * 2.0**80).astype(float)
        np.testing.assert_allclose(np.asarray(0 if slope is None else slope, float), expected, 1e-14)


def test_every_sixteen_bit_input_is_sampled():
    (subject,) = subjects(analyse_schema(HEAD + one_op("x")), "f")
    with np.errstate(all="ignore"):
        x = samples.points(subject, float_type("float16"), {}, 2**16)["x"].astype(np.float16)
    assert len(set(x[~np.isnan(x)].view(np.uint16))) == 2**16 - 2 * 1023


def test_other_params_stay_within_their_limits():
    ops = "  f:\n    params:\n      t: {default: 10.5, limit: 10 < t <= 11}\n    formula: x * t\n"
    (subject,) = subjects(analyse_schema(HEAD + ops), "f")
    assert [each["t"] for each in subject.settings] == [10.5, 11]


def test_the_ulp_stops_shrinking_at_the_floor():
    units = ulp(np.array([1.5, 2.0**-96, 0]), float_type("float32"))
    assert units.tolist() == [2.0**-23, 2.0**-119, 2.0**-119]
    assert ulp(0.0, float_type("float64"), grad=-4.0) == 2.0 ** (-958 - 52)
    assert ulp(0.0, float_type("float16")) == 2.0**-24


@pytest.mark.parametrize(
    ("ops", "options", "message"),
    [
        (one_op("sigmod(x)"), [], r'ops.yaml:5:14: op "f": unknown function "sigmod"'),
        ("  swish: {formula: x}\n", ["--op", "swich"], r'no op or optimizer "swich"; did you mean "swish"'),
        (one_op("x"), ["--dtype", "int8"], "invalid choice"),
        (one_op("x"), ["--rtol", "nan"], "must be a number from 0 to below 1, got 'nan'"),
        (one_op("concat(x, x) * concat(x, x, x)"), [], "no lengths of rows that its slices and joins accept"),
        ("  f: {inputs: [{name: x, domain: 2 < x < 1}], formula: x}\n", [], "domain has no value in float32"),
        (one_op("x"), ["--plot", "ops.yaml"], "--plot needs (a folder|matplotlib)"),
    ],
)
def test_bad_input_exits_with_2(verify, ops, options, message):
    status, text = verify(ops, *options)
    assert status == 2
    assert re.search(message, text)


def test_a_missing_device_is_skipped_unless_it_is_asked_for(verify, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert verify(one_op("2 * x"), device="cuda") == (
        2,
        "verify: --device cuda is not available: CuPy is not installed\n",
    )
    status, text = verify(one_op("2 * x"), device=None)
    assert (status, text.splitlines()[0]) == (0, "cuda is not checked: CuPy is not installed")


def test_plot_draws_each_entry(verify):
    image = pytest.importorskip("matplotlib.image")
    status, _ = verify(EVERY_KIND, "--op", "star_relu", "--op", "z_loss", "--plot")
    assert status == 0
    for name in ("star_relu", "z_loss"):
        pixels = image.imread(f"plots/{name}.png")[..., :3]
        assert all((np.ptp(third, axis=-1) > 0.3).any() for third in np.array_split(pixels, 3, axis=1))


def test_plot_says_what_to_install(verify, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "matplotlib" else find(name)
    )
    status, text = verify(one_op("x"), "--plot")
    assert (status, "pip install matplotlib" in text, Path("plots").exists()) == (2, True, False)


def test_verify_needs_no_scipy_and_generate_no_mpmath(tmp_path):
    (tmp_path / "ops.yaml").write_text(HEAD + one_op("erfc(x)"))
    script = (
        "import sys; sys.modules['scipy'] = None; from opkiln_tool.cli import main\n"
        "assert main(['generate', 'ops.yaml']) == 0 and 'mpmath' not in sys.modules\n"
        "sys.exit(main(['verify', 'ops.yaml', '--dtype', 'float32', '--device', 'cpu']))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_passes_an_op_that_calls_one_with_a_written_backward(verify):
    lift = "  lift: {formula: exp(x) + mean(x), backward: {x: grad * exp(x) + mean(grad)}}\n"
    status, text = verify(lift + one_op("where(x > 0, lift(sin(x)), 0)"), "--op", "f")
    assert status == 0, text
