"""Prints the GPU and the versions in one line, or fails if CuPy cannot use a GPU."""

import platform
from importlib import metadata

import cupy

gpu = cupy.cuda.runtime.getDeviceProperties(0)
driver = cupy.cuda.runtime.driverGetVersion()
nvrtc = cupy.cuda.nvrtc.getVersion()
parts = [
    f"{gpu['name'].decode()} (sm_{gpu['major']}{gpu['minor']})",
    f"a driver for CUDA {driver // 1000}.{driver % 1000 // 10}",
    f"NVRTC {nvrtc[0]}.{nvrtc[1]}",
    f"CuPy {cupy.__version__}",
    *{f"PyTorch {found.version}" for found in metadata.distributions(name="torch")},
    f"Python {platform.python_version()}",
]
print(", ".join(parts))
