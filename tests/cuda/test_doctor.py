"""What `opkiln doctor` says of a CUDA that is missing, and of one that is broken."""

import re
import sys

import pytest

from opkiln_runtime.core.backends.cuda import compiler, devices


@pytest.fixture
def doctor(cupy, capsys):
    from opkiln_tool.cli import main

    def run():
        devices.hardware.cache_clear()
        status = main(["doctor"])
        section = capsys.readouterr().out.partition("\ncuda\n")[2]
        return status, {line[:12].strip(): line[12:] for line in section.splitlines()}

    yield run
    devices.hardware.cache_clear()


def test_a_gpu_without_nvrtc_fails_and_every_part_is_still_named(doctor, cupy, monkeypatch):
    monkeypatch.setattr(compiler, "version", lambda: None)
    status, lines = doctor()
    assert status == 1 and re.match("FAILED: .* pip install", lines["nvrtc"])
    assert lines["cupy"] == cupy.__version__ and lines["driver"][0].isdigit() and "sm_" in lines["cuda:0"]


def test_a_card_that_is_too_old_fails_and_hides_no_other(doctor, stand_in, cupy, monkeypatch):
    runtime = cupy.cuda.runtime
    properties, old = runtime.getDeviceProperties, {"major": 6, "minor": 1}
    monkeypatch.setattr(runtime, "getDeviceProperties", lambda n: properties(n) | ({} if n else old))
    status, lines = doctor()
    assert status == 1 and re.match("FAILED: .*sm_61: .* sm_75 or later", lines["cuda:0"])
    assert lines["cuda:1"].endswith("sm_90: ran, and is right")


@pytest.mark.parametrize(
    ("error", "driver", "expected"),
    [(35, 0, 0), (100, 12080, 0), (35, 11000, 1), (803, 12080, 1)],
    ids=["no driver", "no GPU", "an old driver", "a mismatched driver"],
)
def test_only_a_missing_driver_or_gpu_is_forgiven(doctor, cupy, monkeypatch, error, driver, expected):
    def count():
        raise cupy.cuda.runtime.CUDARuntimeError(error)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", count)
    monkeypatch.setattr(cupy.cuda.runtime, "driverGetVersion", lambda: driver)
    status, lines = doctor()
    assert status == expected and "nvidia-smi" in lines["gpus" if expected else "not ready"]
    assert {"cupy", "driver", "nvrtc"} <= set(lines)


def test_a_missing_cupy_is_forgiven(doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    status, lines = doctor()
    assert status == 0 and "is not installed" in lines["not ready"] and "nvrtc" in lines


def test_a_cupy_that_does_not_load_fails(doctor, monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('a library is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy")
    status, lines = doctor()
    assert status == 1 and re.match("FAILED: .* does not load", lines["cupy"])
