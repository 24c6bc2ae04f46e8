"""The CUDA backend. Importing it imports neither CuPy nor NVRTC."""

from collections.abc import Container

from ...jobs.job import Job
from ..executable import Executable
from . import devices, planning
from .batches import Member
from .devices import choose_device, describe
from .plans import Launches

__all__ = ["choose_device", "describe", "prepare", "prepare_resizable"]


def prepare(job: Job, device: int, misaligned: Container[int]) -> Executable:
    """`misaligned` has the slots whose address is no multiple of 16."""
    steps = planning.steps(job, devices.hardware(device), misaligned)
    return (Member if steps and job.space.kernel.is_batched and steps[0].variant.batch else Launches)(
        job, steps, device
    )


def prepare_resizable(job: Job, device: int, misaligned: Container[int]) -> Launches:
    """For a job that is in no batch."""
    return Launches(job, planning.steps(job, devices.hardware(device), misaligned), device)
