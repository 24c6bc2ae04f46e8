"""Programs written against a release keep working, and what they stored still opens."""

import inspect
import pickle
import pickletools
import pkgutil
import re
import shutil
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opkiln as ok

RELEASE, SECOND, THIRD = (Path(__file__).with_name(f"release_0_{number}") for number in (1, 2, 3))
FLAGS = {
    "cache": [],
    "doctor": [],
    "explain": ["--schema"],
    "generate": ["--check", "--out"],
    "precompile": ["--arch", "--op", "--package"],
    "verify": ["--device", "--dtype", "--op", "--plot", "--rtol"],
}


def signature(text):
    """From text such as ``(x, *, out=None)``."""
    return inspect.signature(eval(f"lambda {text[1:-1]}: None"))


def accepts_every_call(old, new):
    """Whether each call that fits `old` fits `new`, with the same meaning."""
    old, new = list(old.parameters.values()), dict(new.parameters)
    order = list(new)
    for place, was in enumerate(old):
        now = new.pop(was.name, None)
        if now is None or (was.default is not was.empty and now.default != was.default):
            return False
        if was.kind is was.KEYWORD_ONLY:
            is_kept = now.kind in (now.KEYWORD_ONLY, now.POSITIONAL_OR_KEYWORD)
        else:
            is_kept = now.kind is was.kind and order.index(was.name) == place
        if not is_kept:
            return False
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in new.values())


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        ("(x, a=1, c=3, *, d=4, b=2)", True),
        ("(x, c=3, a=1, *, b=2)", False),
        ("(y, a=1, *, b=2)", False),
        ("(x, a=2, *, b=2)", False),
        ("(x, *, a=1, b=2)", False),
        ("(x, a=1, *, b=2, c)", False),
    ],
)
def test_a_signature_may_only_gain_optional_arguments(new, accepted):
    assert accepts_every_call(signature("(x, a=1, *, b=2)"), signature(new)) is accepted


@pytest.mark.parametrize(
    ("prefix", "needs"), [("opkiln.", "numpy"), ("opkiln.torch.", "torch"), ("opkiln_tool.", "jsonschema")]
)
def test_public_signatures_take_every_released_call(prefix, needs):
    pytest.importorskip(needs)
    text = "".join((folder / "signatures.txt").read_text() for folder in (RELEASE, SECOND, THIRD))
    text = text.replace("stochastic_rounding=False", "stochastic_rounding=None")  # see CHANGELOG.md
    lines = [line for line in text.splitlines() if line.startswith(prefix)]
    lines = [line for line in lines if not line.startswith(f"{prefix}torch.")]
    assert lines
    for line in lines:
        name, bracket, arguments = line.partition("(")
        found = pkgutil.resolve_name(name)
        if bracket:
            assert accepts_every_call(signature(bracket + arguments), inspect.signature(found)), line


def test_the_command_keeps_its_flags(capsys):
    pytest.importorskip("jsonschema")
    from opkiln_tool.cli import main

    for command, flags in FLAGS.items():
        assert main([command, "--help"]) == 0
        assert set(flags) <= set(capsys.readouterr().out.split())


def after_second_step(first, grads):
    """AdamW with lr=0.125 and betas (0.5, 0.75), from `first`, on the gradients `grads` and then 0."""
    sign = np.sign(grads)
    return first - 0.125 * sign * (1 + (0.25 / (1 - 0.5**2)) / np.sqrt(0.1875 / (1 - 0.75**2)))


@pytest.mark.parametrize("folder", [RELEASE, THIRD], ids=["0.1", "0.3"])
def test_a_pickled_tensor_and_its_optimiser_train_on(folder):
    stored = pickle.loads((folder / "arrays.pickle").read_bytes())
    tensor, array, optimizer = stored["tensor"], stored["array"], stored["optimizer"]
    assert stored["functions"] == [ok.gelu, ok.gelu_backward]
    assert type(tensor) is ok.Tensor and tensor.requires_grad
    with ok.GradientTape() as tape:
        loss = tensor.sum()
    assert tape.gradient(loss, tensor).tolist() == [1, 1]

    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step({"w": np.zeros(2), "layers": [np.zeros(1), None]})
    assert_allclose(tensor.data, after_second_step([1, 2], [4, -8]))
    assert_allclose(array, after_second_step([3], [2]))


def test_pickled_classes_and_functions_are_todays():
    stored = pickle.loads((SECOND / "references.pickle").read_bytes())
    assert stored[:3] == [ok.GradientTape, ok.manual_seed, ok.set_num_threads]
    assert stored[3:] == [ok.detect_anomaly, ok.Tensor.reshape, ok.grad]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("source", ["optimizer", "state_dict"])
@pytest.mark.parametrize("folder", [RELEASE, THIRD], ids=["0.1", "0.3"])
def test_a_stored_pytorch_optimiser_trains_on(torch, folder, source):
    stored = torch.load(folder / "pytorch.pt", weights_only=False)
    param, optimizer = stored["param"], stored["optimizer"]
    if source == "state_dict":
        optimizer = ok.torch.optim.AdamW([param])
        optimizer.load_state_dict(stored["state_dict"])
    param.grad = torch.zeros_like(param)
    optimizer.step()
    assert_allclose(param.detach(), after_second_step([1, 2], [4, -8]))


def test_stored_master_weights_train_on(torch):
    stored = torch.load(SECOND / "pytorch.pt", weights_only=False)
    param, optimizer = stored["param"], stored["optimizer"]
    param.grad = torch.zeros_like(param)
    optimizer.step()
    assert_allclose(optimizer.state[param]["master_weights"], after_second_step([1, 2], [4, -8]), 1e-6)


@pytest.mark.parametrize(
    ("folder", "norm", "gate"),
    [(RELEASE, "LayerNorm", "GELU"), (SECOND, "RMSNorm", "SiLU"), (THIRD, "RMSNorm", "SiLU")],
)
def test_a_pickled_patched_model_stays_patched(torch, folder, norm, gate):
    model, nn = torch.load(folder / "pytorch.pt", weights_only=False)["model"], torch.nn
    peer = nn.Sequential(nn.Linear(3, 4), getattr(nn, norm)(4), getattr(nn, gate)())
    peer.load_state_dict(model.state_dict())
    x = torch.tensor(np.linspace(-1, 2, 6, dtype=np.float32).reshape(2, 3))
    assert "Opkiln" in model(x).grad_fn.name()
    torch.testing.assert_close(model(x), peer(x))


@pytest.mark.parametrize("folder", [RELEASE, SECOND], ids=["0.1", "0.2"])
def test_every_released_overload_is_registered(torch, folder):
    assert ok.torch
    for line in (folder / "overloads.txt").read_text().splitlines():
        op, overload = line.removeprefix("opkiln::").partition("(")[0].split(".")
        assert str(getattr(getattr(torch.ops.opkiln, op), overload)._schema) == line


def test_an_exported_program_loads_and_has_gradients(torch):
    assert ok.torch
    program = torch.export.load(RELEASE / "program.pt2").module()
    x = torch.linspace(-2, 3, 12).sin().reshape(3, 4).requires_grad_()
    weight, target = torch.tensor([0.5, -1, 2, 1], requires_grad=True), torch.tensor([0, 2, 3])
    F = torch.nn.functional
    hidden = F.gelu(F.layer_norm(x, [4], weight, eps=0.25), approximate="tanh")
    losses = (
        program(x, weight, target),
        F.cross_entropy(hidden, target, ignore_index=2, label_smoothing=0.125),
    )
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, [x, weight])) for loss in losses])


def test_a_program_of_0_2_with_parts_draws_and_products_has_gradients(torch):
    ot, F = ok.torch, torch.nn.functional
    program = torch.export.load(SECOND / "program.pt2").module()
    x = torch.linspace(0.5, 3, 12).reshape(3, 4).requires_grad_()
    weight, target = torch.linspace(-1, 1, 20).reshape(5, 4).requires_grad_(), torch.tensor([0, -1, 3])
    (a, b), cos, sin = (F.gelu(x) * (x + 1)).chunk(2, -1), x[:, :2].cos(), x[:, :2].sin()
    hidden = F.rms_norm(torch.cat([a * cos - b * sin, b * cos + a * sin], -1), [4], eps=0.25)
    hidden = hidden * ot.dropout(torch.ones(3, 4), 0.25, seed=7)
    losses = program(x, weight, target), F.cross_entropy(hidden @ weight.T, target, ignore_index=-1)
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, [x, weight])) for loss in losses])


def test_the_released_overloads_of_derivatives_run(torch):
    assert ok.torch
    text = "".join((folder / "overloads.txt").read_text() for folder in (RELEASE, SECOND))

    def overload(prefix):
        return attrgetter(re.search(rf"::({prefix}_[0-9a-f]{{8}})", text)[1])(torch.ops.opkiln)

    x, grad, cotangent, third = torch.linspace(-1, 2, 16).reshape(4, 4).unbind()
    call = ([0.0], None, False, None, "none")
    found = [
        *overload("sin.backward2")(x, grad, cotangent, *call, [1, 1]),
        overload("sin.backward3")(x, grad, cotangent, third, None, *call, [1, 0, 0])[0],
    ]
    expected = [-x.sin() * grad * cotangent, x.cos() * cotangent, -x.cos() * grad * cotangent * third]
    torch.testing.assert_close(found, expected)

    call = ([0.0, 0.0, 0.0, 0.25], [-1], False, None, "none")
    y, *statistics = overload("layer_norm.forward")(x, third, None, *call, [])
    *found, _ = overload("layer_norm.backward_saved")(x, third, None, grad, *statistics, *call, [1, 1, 0])
    expected, pull_back = torch.func.vjp(lambda x, w: torch.layer_norm(x, [4], w, eps=0.25), x, third)
    torch.testing.assert_close((y, *found), (expected, *pull_back(grad)))


USER_PROGRAMS = """
import sys, torch, frozen_v1.torch

x, weight = torch.linspace(0.5, 3, 12).reshape(3, 4).requires_grad_(), torch.tensor([0.5, 1, 2, 1])
y = torch.nn.functional.silu(3 * weight * x * x) * x.softmax(-1) + 1
y = y / y.sum(-1, keepdim=True)
expected = (y[[0, 2], [0, 3]] ** 2 + (torch.arange(4) * y).mean(-1)[[0, 2]]).mean()
for file in sys.argv[1:]:
    loss = torch.export.load(file).module()(x, weight, torch.tensor([0, -1, 3]))
    torch.testing.assert_close(*[(y, torch.autograd.grad(y, x, retain_graph=True)) for y in (loss, expected)])
"""


def test_programs_with_a_users_ops_run_on_the_regenerated_package(torch, tmp_path):
    from opkiln_tool.cli import main

    assert main(["generate", str(RELEASE.with_name("v1") / "ops.yaml"), "--out", str(tmp_path)]) == 0
    files = [folder / "user_program.pt2" for folder in (RELEASE, SECOND)]
    subprocess.run([sys.executable, "-c", USER_PROGRAMS, *files], cwd=tmp_path, check=True)


SHIPPED = """
import sys, torch, opkiln.torch, frozen_v3.torch

x = torch.linspace(-1, 2, 12).reshape(3, 4).requires_grad_()
decay, places = torch.linspace(0.25, 1, 8).reshape(4, 2), torch.tensor([[0, 3], [1, 1], [2, 0]])
h, steps = 1, []
for row in torch.nn.functional.gelu(x, approximate="tanh").flip(0):
    h = decay * h + row[:, None]
    steps.insert(0, h.sum(1))
y = torch.stack([steps[0], steps[0] / 2 + steps[1], steps[0] / 4 + steps[1] / 2 + steps[2]])
expected = (3 * y.gather(1, places) + y.var(1, correction=0, keepdim=True) - 1).square().sum() + h.sum()
loss = torch.export.load(sys.argv[1]).module()(x, decay, places)
torch.testing.assert_close(*[(y, torch.autograd.grad(y, x)) for y in (loss, expected)], rtol=1e-5, atol=1e-3)
"""


def test_a_package_and_a_program_of_0_3_run_under_another_generator(torch, tmp_path):
    """Of the package only the two files that other versions read are kept."""
    shutil.unpack_archive(THIRD / "package.zip", tmp_path)
    start = tmp_path / "frozen_v3" / "__init__.py"
    start.write_text(start.read_text().replace("version=3)", "version=0)"))
    subprocess.run([sys.executable, "-c", SHIPPED, THIRD / "program.pt2"], cwd=tmp_path, check=True)


def test_new_pickles_name_only_public_modules(torch):
    from opkiln_tool import load, op

    mine = load({"schema_version": 1, "package": "mine", "ops": {"cube": {"formula": "x ** 3"}}})
    stored = [
        ok.gelu,
        ok.gelu_backward,
        *(getattr(ok, name) for name in ok.__all__ if name != "optim" and "_backward" not in name),
        ok.Tensor(1.0),
        ok.optim.SGD([np.ones(1)], lr=1),
        ok.torch.gelu,
    ]
    stored += [ok.torch.optim.AdamW([torch.ones(1)]), mine, mine.cube, mine.torch.cube, op("2 * x")]
    data = pickle.dumps(stored)
    modules = {text for _, text, _ in pickletools.genops(data) if str(text).startswith("opkiln")}
    assert modules == {"opkiln", "opkiln.optim", "opkiln.torch", "opkiln.torch.optim", "opkiln_tool"}
    *_, package, cube, _, double = pickle.loads(data)
    assert package is mine and cube is mine.cube and double(4.0) == 8
