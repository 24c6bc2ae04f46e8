"""optimizer_v1.npz is frozen: every later version must load it.

It is AdamW, with the settings below, after the two steps of GRADS, the second of which skipped the bias.
"""

from pathlib import Path

import numpy as np

import opkiln as ok
from devices import host

FILE = Path(__file__).with_name("optimizer_v1.npz")
SETTINGS = {"lr": 0.125, "beta1": 0.5, "beta2": 0.75, "eps": 1e-8, "weight_decay": 0.0}
GRADS = [[np.float32([4, -8]), np.float16([2])], [np.float32([2, 4]), None]]


def make_params(device):
    return {"weight": device.put([1, 2], np.float32), "layers": [{"bias": device.put([3], np.float16)}]}


def test_a_state_of_format_1_loads_and_training_goes_on(device):
    params = make_params(device)
    optimizer = ok.optim.AdamW(params)
    with np.load(FILE) as file:
        optimizer.load_state_dict(file)
    assert {name: getattr(optimizer, name) for name in SETTINGS} == SETTINGS
    optimizer.step([device.put([0, 0], np.float32), device.put([0], np.float16)])

    def moved(m, v, step):
        return 0.125 * (np.array(m) / (1 - 0.5**step)) / np.sqrt(np.array(v) / (1 - 0.75**step))

    np.testing.assert_allclose(host(params["weight"]), [1, 2] - moved([1, 0], [3, 12], 3), rtol=1e-6)
    np.testing.assert_allclose(host(params["layers"][0]["bias"]), 3 - moved([0.5], [0.75], 2), rtol=1e-3)


def test_format_1_is_what_is_written(cpu):
    optimizer = ok.optim.AdamW(make_params(cpu), **SETTINGS)
    for grads in GRADS:
        optimizer.step(grads)
    with np.load(FILE) as file:
        frozen = {key: (array.dtype, array.tolist()) for key, array in file.items()}
    assert {key: (array.dtype, array.tolist()) for key, array in optimizer.state_dict().items()} == frozen
