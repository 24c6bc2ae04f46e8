"""report what this machine can run, try a kernel on each device, and say how to fix what is missing"""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from . import CHECK_FAILED, OK, cache

Facts = Iterator[tuple[str, str | Exception]]  # an exception is a failure that does not stop its section


def declare(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    healthy = [
        _report(name, facts) for name, facts in (("install", _install), ("cache", _cache), ("cpu", _cpu))
    ]
    healthy.append(_report("cuda", _cuda))
    return OK if all(healthy) else CHECK_FAILED


def _report(section: str, facts: Callable[[], Facts]) -> bool:
    """Prints a section as far as it gets. Whatever stops it is the finding, so no error is a traceback."""
    print(section)
    is_healthy = True
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            for name, value in facts():
                has_failed = isinstance(value, Exception)
                is_healthy &= not has_failed
                print(f"  {name:<10}{'FAILED: ' if has_failed else ''}{value}", flush=True)
        except Exception as error:
            print(f"  {'FAILED':<10}{error}")
            return False
        finally:
            for warning in caught:
                print(f"  {'warning':<10}{warning.message}")
    return is_healthy


def _install() -> Facts:
    import numpy as np

    yield "python", sys.version.split()[0]
    yield "numpy", np.__version__
    try:
        import opkiln
    except Exception as error:
        raise ImportError(f"{error}; reinstall opkiln or, in a checkout, run `opkiln generate`") from None
    yield "opkiln", opkiln.__path__[0]


def _cache() -> Facts:
    yield "kernels", cache.summary()


def _cpu() -> Facts:
    import numpy as np

    from opkiln_runtime.core.backends.cpu import compiler, get_num_threads, processor

    vectors = processor.instruction_set()
    yield "vectors", f"{vectors.name}, {8 * vectors.vector_bytes} bits"
    yield "threads", str(get_num_threads())
    found = compiler.find()
    yield (
        "compiler",
        f"{compiler.version()} ({found.command[0]})" if found else "none; only cached kernels run",
    )
    yield "kernel", _try_kernel(np)


def _cuda() -> Facts:
    from opkiln_runtime.core.backends.cuda import compiler, devices

    part, count = "cupy", 0
    try:
        yield part, devices.load_cupy().__version__
        part = "gpus"
        with contextlib.suppress(Exception):  # counting the GPUs says what is wrong with a driver
            yield "driver", devices.driver_version() or "none"
        count = devices.device_count()
    except Exception as error:  # having no GPU is not a failure
        yield ("not ready", str(error)) if devices.is_absence(error) else (part, error)
    try:
        yield "nvrtc", ".".join(map(str, compiler.require()))
    except Exception as error:
        yield "nvrtc", error if count else "none"
    for number in range(count):
        yield f"cuda:{number}", _try_gpu(number)


def _try_gpu(number: int) -> str | Exception:
    from opkiln_runtime.core.backends.cuda import devices

    cupy, name = devices.load_cupy(), "unknown"
    try:
        name = "{name}, {arch}".format_map(devices.identify(number))
        devices.hardware(number)  # refuses one that is too old
        with cupy.cuda.Device(number):
            return f"{name}: {_try_kernel(cupy)}"
    except Exception as error:
        return RuntimeError(f"{name}: {error}")


def _try_kernel(xp: Any) -> str:
    import numpy as np

    import opkiln as ok

    x = np.linspace(-4, 4, 1001, dtype=np.float32)
    result = ok.add(xp.asarray(x), xp.asarray(x))
    if not np.array_equal(ok.Tensor(result).numpy(), x + x):
        raise RuntimeError(
            "a kernel ran and gave a wrong result; run `opkiln cache clear`, or set another CXX"
        )
    return "ran, and is right"
