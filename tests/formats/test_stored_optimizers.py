"""Optimisers that opkiln 0.2 stored after one step from [1, 2] and [3], on the gradients [4, -8] and [2]."""

import pickle
import shutil
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_release import SECOND, after_second_step

import opkiln as ok


@pytest.fixture
def arrays():
    return pickle.loads((SECOND / "arrays.pickle").read_bytes())


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("source", ["pickle", "state_dict"])
def test_an_optimiser_of_arrays_trains_on_with_its_options(arrays, source):
    tensor, optimizer = arrays["tensor"], arrays["adamw"]
    if source == "state_dict":
        optimizer = ok.optim.AdamW({"w": tensor, "layers": [arrays["half"], None]})
        with np.load(SECOND / "optimizer.npz") as file:
            optimizer.load_state_dict(file)
    assert (optimizer.amsgrad, optimizer.master_weights, optimizer.max_grad_norm) == (True, True, 100)
    optimizer.step({"w": np.zeros(2), "layers": [np.zeros(1, np.float16), None]})
    # With amsgrad the second step divides by the first's mean square, which is a quarter of the square.
    moved = 0.125 * (1 + (0.25 / (1 - 0.5**2)) / np.sqrt(0.25 / (1 - 0.75**2)))
    assert_allclose(tensor.data, [1 - moved, 2 + moved])
    assert_allclose(optimizer.state_dict()["state.master_weights.layers.0"], 3 - moved, 1e-6)


def test_a_pickled_sgd_keeps_its_velocity_and_now_moves_half_precision_weights(arrays):
    weights, optimizer = arrays["plain"], arrays["sgd"]
    optimizer.step([np.ones_like(weights)])
    assert (optimizer.state_dict()["state.velocity.0"] == 1).all()
    assert set(weights.tolist()) == {1, 1 - 2**-11}


def second_step(torch, kind, load):
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.data = torch.zeros(1, 2)
    optimizer = kind(model.parameters(), 5.0)
    load(model, optimizer)
    model.weight.grad = torch.zeros(1, 2)
    optimizer.step()
    return model.weight.detach()[0]


ADAMW_MOVE = after_second_step([0.125, -0.125], [4, -8])


@pytest.mark.parametrize(("name", "move"), [("AdamW", ADAMW_MOVE), ("SGD", [-0.25, 0.5])])
def test_a_pytorch_state_dict_under_the_schemas_names_loads(torch, name, move):
    saved = torch.load(SECOND / "optimizers.pt", weights_only=False)[name.lower()]
    kind = getattr(ok.torch.optim, name)
    assert_allclose(
        second_step(torch, kind, lambda _, optimizer: optimizer.load_state_dict(saved)), move, 1e-6
    )


def test_pytorch_resumes_from_a_pickled_optimiser(torch):
    saved = torch.load(SECOND / "optimizers.pt", weights_only=False)["sgd_optimizer"].state_dict()
    moved = second_step(torch, torch.optim.SGD, lambda _, optimizer: optimizer.load_state_dict(saved))
    assert moved.tolist() == [-0.25, 0.5]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("stored", "name", "settings", "move"),
    [
        ("checkpoint", "AdamW", {}, ADAMW_MOVE),
        ("checkpoint", "AdamW", {"stochastic_rounding": False}, ADAMW_MOVE),
        ("sgd_checkpoint", "SGD", {"momentum": 0.9}, [-0.25, 0.5]),
    ],
)
def test_a_distributed_checkpoint_loads_once_it_is_upgraded(torch, tmp_path, stored, name, settings, move):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    def load(model, optimizer):
        state = get_optimizer_state_dict(model, optimizer)
        dcp.load({"optimizer": state}, checkpoint_id=folder)
        set_optimizer_state_dict(model, optimizer, state)

    def contents():
        dcp_to_torch_save(folder, tmp_path / "whole.pt")
        return torch.load(tmp_path / "whole.pt")["optimizer"]["state"]["weight"]

    kind, folder = getattr(ok.torch.optim, name), shutil.copytree(SECOND / stored, tmp_path / stored)
    before = contents()
    for _ in range(2):
        kind.upgrade_checkpoint(folder)
        assert_allclose(second_step(torch, partial(kind, **settings), load), move, 1e-6)
    torch.testing.assert_close({key: contents()[key] for key in before}, before)
