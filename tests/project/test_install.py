"""From each way of installing, a user generates a package in an empty folder and trains with it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent.parent

SCHEMA = """
schema_version: 1
package: myops
ops:
  bias_gelu: {inputs: [x, bias], formula: gelu(x + bias)}
"""
TRAINING = """
from pathlib import Path
import numpy as np, opkiln as ok, myops

assert Path(ok.__file__).with_name("py.typed").exists() and "site-packages" in ok.__file__
x = np.linspace(0, 2, 64, dtype=np.float32).reshape(16, 4)
bias, wanted = np.zeros(4, np.float32), np.float32([0.5, -0.25, 1, 0.125])
optimizer = ok.optim.Adam([bias], lr=0.05)
for _ in range(300):
    optimizer.step(ok.grad(lambda p: ok.mse_loss(myops.bias_gelu(x, p[0]), ok.gelu(x + wanted)))([bias]))
np.testing.assert_allclose(bias, wanted, atol=1e-3)
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    pytest.importorskip("build")
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return folder


@pytest.mark.parametrize("way", ["*.whl", "*.tar.gz", "git"])
def test_install_generate_and_train(built, tmp_path, way):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments):
        subprocess.run(
            [tmp_path / "env/bin" / program, *arguments], cwd=tmp_path, env=environment, check=True
        )

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    run("pip", "install", "-q", f"git+{ROOT.as_uri()}" if way == "git" else next(built.glob(way)))
    (tmp_path / "ops.yaml").write_text(SCHEMA)
    run("opkiln", "generate", "ops.yaml", "--out", ".")
    run("opkiln", "verify", "ops.yaml")
    run("opkiln", "doctor")
    run("python", "-c", TRAINING)
