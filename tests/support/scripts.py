"""Runs Python in a process of its own, for what depends on a fresh start or ends a process."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import numpy as np
import opkiln as ok

def check():
    x = np.linspace(-3, 3, 300_000, dtype=np.float32)
    assert np.array_equal(ok.relu(x), np.maximum(x, 0))
"""


def start(code, python=(sys.executable,), **environment):
    """`code` may use `np`, `ok` and `check()`, which runs a threaded kernel. A None unsets its variable."""
    merged = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    command = [*python, "-c", PRELUDE + textwrap.dedent(code)]
    return subprocess.Popen(command, env=merged, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process, status=0):
    """Its output and its errors."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output, errors


def run(code, status=0, **environment):
    return finish(start(code, **environment), status)
