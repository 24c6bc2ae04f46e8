"""Times opkiln's CPU kernels beside PyTorch eager, torch.compile and jax.jit."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import report

# With these glibc keeps what is freed, so a new result meets no page faults. It reads them only at start-up.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python benchmarks/cpu", description=__doc__)
    parser.add_argument("--op", action="append", help="only this op, or this other measure; may be repeated")
    parser.add_argument("--size", action="append", choices=["1K", "256K", "16M"])
    parser.add_argument("--dtype", action="append", choices=["float32", "bfloat16"])
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which starts slowly"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also keep the measurements here")
    parser.add_argument("--write", action="store_true", help="put a whole run's tables and plot in the docs")
    parser.add_argument("--worker", choices=["tuned", "installed"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write and (options.op or options.size or options.dtype or options.no_compile):
        parser.error("--write needs a whole run")
    return options


def work(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from tqdm import tqdm

    import ops
    from extras import EXTRAS

    known = [*ops.OPS, *EXTRAS]
    chosen = options.op or (ops.OPS if options.size else known)
    if unknown := set(chosen) - set(known):
        sys.exit(f"unknown --op {', '.join(unknown)}; choose from {', '.join(known)}")
    installed = options.worker == "installed"
    sizes = [size for size in options.size or ops.SHAPES if size == "16M" or not installed]
    plan = ops.plan([op for op in chosen if op in ops.OPS], sizes, options.dtype or ["float32", "bfloat16"])
    for item in (progress := tqdm(list(plan), unit="row")):
        progress.set_description(f"{item.size} {item.op}")
        yield ops.measure(item, not options.no_compile) | {"group": item.size + " installed" * installed}
    for name in tqdm([name for name in chosen if name in EXTRAS and not installed], "other measures"):
        yield from ({"extra": row} for row in EXTRAS[name]())


def main() -> None:
    options = parse()
    if options.worker:
        for result in work(options):
            print(json.dumps(result), flush=True)
        return
    results = []
    for worker, environment in (("tuned", KEEP_MEMORY), ("installed", {})):
        command = [sys.executable, *sys.argv, "--worker", worker]
        done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)
        results += [json.loads(line) for line in done.stdout.splitlines()]
        if options.json:
            options.json.write_text(json.dumps(results))
        if done.returncode:
            sys.exit(done.returncode)
    timed = [result for result in results if "times" in result]
    extras = [result["extra"] for result in results if "extra" in result]
    parts = [report.details(timed), report.summary(timed)] * bool(timed) + [report.extras(extras)] * bool(
        extras
    )
    print(*parts, "Times are in microseconds. " + report.machine(), sep="\n\n")
    if options.write:
        report.write(timed, extras)


if __name__ == "__main__":
    main()
