"""The GPUs that the stand-in can be. $CUDA_ON_HOST_ARCH chooses one for the process."""

import os
from typing import NamedTuple


class Model(NamedTuple):
    arch: int
    processors: int
    threads: int  # this and the rest are for each processor
    blocks: int
    shared_bytes: int
    reserved_bytes: int  # of shared memory, for each block

    @property
    def block_shared_bytes(self) -> int:
        return self.shared_bytes - self.reserved_bytes


MODELS = {
    "sm_75": Model(75, 40, 1024, 16, 64 << 10, 0),  # T4
    "sm_90": Model(90, 132, 2048, 32, 228 << 10, 1024),  # H100
    "sm_120": Model(120, 170, 1536, 24, 100 << 10, 1024),  # RTX 5090
}

_name = os.environ.get("CUDA_ON_HOST_ARCH", "sm_90")
if _name not in MODELS:
    raise ValueError(f"CUDA_ON_HOST_ARCH must be one of {', '.join(MODELS)}, got {_name!r}")
MODEL = MODELS[_name]
