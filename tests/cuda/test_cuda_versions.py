"""An NVRTC that is older than the GPU, and the hint for whichever CUDA is at hand."""

import pytest

from opkiln_runtime.core.backends.cuda import compiler
from opkiln_runtime.core.cache.store import CompileError


@pytest.fixture
def nvrtc_12_8(cupy, monkeypatch):
    archs = [70, 75, 80, 86, 87, 89, 90, 100, 101, 120]
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcGetSupportedArchs", lambda: (0, archs))


def test_a_newer_gpu_gets_the_nearest_architecture_that_runs_on_it(nvrtc_12_8):
    nearest = {86: 86, 87: 87, 88: 86, 101: 101, 103: 100, 121: 120}
    assert {arch: compiler.check_arch(arch) for arch in nearest} == nearest
    for arch in (70, 110, 130):  # code runs only within its own major version
        with pytest.raises(CompileError, match=f"got sm_{arch}"):
            compiler.check_arch(arch)


def test_that_kernel_is_found_again_without_nvrtc(nvrtc_12_8, monkeypatch, tmp_path):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "cache"))
    source = tmp_path / "arch.cu"
    source.write_text("static_assert(__CUDA_ARCH__ == 1000);")
    cubin = compiler.cubin("arch", source, {}, 103)
    monkeypatch.setattr(compiler, "version", lambda: None)
    assert compiler.cubin("arch", source, {}, 103) == cubin


@pytest.mark.parametrize(
    ("wheels", "in_use", "major"),
    [
        (["nvidia-cuda-nvrtc"], None, 13),
        (["nvidia-cuda-nvrtc-cu12"], None, 12),
        (["nvidia-cuda-nvrtc-cu12"], "13.0", 13),
        (["cupy-cuda12x", "nvidia-cuda-nvrtc"], "13.0", 12),
    ],
)
def test_the_hint_names_the_cuda_at_hand(monkeypatch, wheels, in_use, major):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: {name}.intersection(wheels))
    assert f'"opkiln[cuda{major}]" where' in compiler.install_hint(in_use)
