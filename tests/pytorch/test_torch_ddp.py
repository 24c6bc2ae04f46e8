"""The DistributedDataParallel example, on the loopback interface."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

from torch_cases import close, torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "ddp.py"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_ranks_on_one_empty_cache_end_with_the_weights_of_one_process(tmp_path, monkeypatch, capsys):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"OPKILN_CACHE_DIR": str(tmp_path / "cache"), "GLOO_SOCKET_IFNAME": loopback}

    def example(name):
        return [str(EXAMPLE), "--cpu", "--steps=30", f"--save={tmp_path / name}"]

    def trained_weights(name, output):
        losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]
        assert losses[-1] < 0.7 * losses[0]
        return [torch.load(path) for path in sorted((tmp_path / name).iterdir())]

    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *torchrun, f"--master-port={free_port()}", *example("ranks")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    first, second = trained_weights("ranks", done.stdout)

    monkeypatch.setattr(sys, "argv", example("alone"))
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    (alone,) = trained_weights("alone", capsys.readouterr().out)
    close(first, second, rtol=0, atol=0)
    close(first, alone)
