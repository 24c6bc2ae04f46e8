"""Times opkiln on the CPU beside PyTorch eager, torch.compile and jax.jit."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import report
from workers import KEEP_MEMORY, time_ops

HERE = Path(__file__).parent
SAVED = report.ROOT / "build/benchmark"
SIZES = ["1K", "256K", "16M"]
# Each of these prints a table, and with --write puts it in the docs.
SCRIPTS = [
    "extras",
    "bridge",
    "numpy_code",
    "linear_head",
    "fused_layers",
    "recurrences",
    "training_step",
    "families",
]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python benchmarks/cpu", description=__doc__)
    known = [*SIZES, *SCRIPTS]
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(known)}; by default all")
    parser.add_argument("--op", action="append", help="only this op; may be repeated")
    parser.add_argument("--dtype", action="append", choices=["float32", "bfloat16"])
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which starts slowly"
    )
    parser.add_argument("--write", action="store_true", help="put each section's tables in the docs")
    options = parser.parse_args()
    options.is_partial = bool(options.op or options.dtype or options.no_compile)
    if unknown := set(options.sections) - set(known):
        parser.error(f"unknown section {', '.join(unknown)}; choose from {', '.join(known)}")
    if options.write and options.is_partial:
        parser.error("--write needs whole sections")
    options.sections = options.sections or (SIZES if options.is_partial else known)
    return options


def run_script(name: str, write: bool) -> bool:
    command = [sys.executable, str(HERE / f"{name}.py"), *["--write"] * write]
    environment = os.environ | (KEEP_MEMORY if name in ("extras", "recurrences") else {})
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    if not done.returncode:
        (SAVED / f"{name}.md").write_text(done.stdout)
    return not done.returncode


def main() -> None:
    options, start = parse(), time.perf_counter()
    SAVED.mkdir(parents=True, exist_ok=True)
    if sizes := [size for size in SIZES if size in options.sections]:
        dtypes = options.dtype or ["float32", "bfloat16"]
        for size, results in time_ops(sizes, options.op, dtypes, not options.no_compile):
            print(report.details({size: results}), report.summary({size: results}), sep="\n\n", flush=True)
            if not options.is_partial:
                (SAVED / f"{size}.json").write_text(json.dumps(results))
        print(f"\nTimes are in microseconds. {report.machine()}")
        if options.write:
            if missing := [size for size in SIZES if not (SAVED / f"{size}.json").exists()]:
                sys.exit(f"the docs' tables also need a run of {' and '.join(missing)}")
            report.write({size: json.loads((SAVED / f"{size}.json").read_text()) for size in SIZES})
    failed = []
    for name in (name for name in SCRIPTS if name in options.sections):
        print(f"\n## {name}, after {time.perf_counter() - start:.0f} s\n", flush=True)
        failed += [] if run_script(name, options.write) else [name]
    print(f"That took {time.perf_counter() - start:.0f} s.")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
