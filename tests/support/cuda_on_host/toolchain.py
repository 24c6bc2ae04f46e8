"""Builds the core library and generated steps, and keeps them on disk for every later process."""

import ctypes
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

SOURCES = Path(__file__).parent / "c"

# The first line makes C mean what PTX means. The second lets the loops over lanes vectorise.
FLAGS = (
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-Werror=implicit-function-declaration"),
    *("-O2", "-ftree-vectorize", "-march=native", "-fno-math-errno", "-fno-trapping-math"),
    *("-shared", "-fPIC", "-fno-semantic-interposition", "-pipe"),
)


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:20]


def _processor() -> str:
    """What `-march=native` depends on: a cache may be restored on another machine."""
    features = re.search(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return platform.machine() + (features[0] if features else "")


class Toolchain:
    """Compiled C, by the hash of its text.

    Kernels are made of the same few hundred forms of instruction. Each form is compiled once, so after
    the first few kernels most need no compiler at all.
    """

    def __init__(self, folder: Path) -> None:
        compiler = shutil.which("gcc")
        if compiler is None:
            raise RuntimeError("the stand-in GPU needs gcc on the PATH")
        self._compiler = compiler
        sources = sorted(SOURCES.glob("*.[ch]"))
        self._folder = folder / _digest(_processor(), *FLAGS, *(path.read_text() for path in sources))
        self._folder.mkdir(parents=True, exist_ok=True)
        self._steps: dict[str, int] = {}

        core = self._folder / "core.so"
        if not core.exists():
            self._build([str(path) for path in sources if path.suffix == ".c"], "", [core])
        # PyDLL holds the GIL through each call, which is what guards the core's static state.
        self.core = ctypes.PyDLL(str(core), mode=ctypes.RTLD_GLOBAL)

    def steps(self, bodies: Iterable[str]) -> dict[str, int]:
        """The address of the compiled function for each step body, among others."""
        names = {body: f"step_{_digest(body)}" for body in set(bodies) - self._steps.keys()}
        paths = {body: self._folder / f"{name}.so" for body, name in names.items()}
        if missing := [body for body, path in paths.items() if not path.exists()]:
            source = "".join(f"STEP({names[body]}, {body})\n" for body in missing)
            self._build(["-include", "steps.h", "-xc", "-"], source, [paths[body] for body in missing])
        for body, name in names.items():
            function = ctypes.CDLL(str(paths[body]))[name]
            self._steps[body] = ctypes.cast(function, ctypes.c_void_p).value or 0
        return self._steps

    def _build(self, inputs: Sequence[str], source: str, targets: Sequence[Path]) -> None:
        """Compile one library and give it each name in `targets`."""
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            library = Path(scratch) / "library.so"
            command = [self._compiler, *FLAGS, f"-I{SOURCES}", *inputs, "-o", str(library), "-lm"]
            result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
            if result.returncode:
                raise RuntimeError(f"the stand-in GPU could not compile its C:\n{result.stderr}")
            # A link appears whole or not at all, so another process never loads half a file.
            for target in targets:
                try:
                    os.link(library, target)
                except FileExistsError:
                    continue
