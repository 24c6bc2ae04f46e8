"""A fault in the kernels' own headers is caught by running an op on the stand-in."""

import pytest
from cuda_checks import normal

import opkiln as ok
from cuda_on_host import Fault
from opkiln_runtime.core.backends import headers
from opkiln_runtime.core.backends.cuda import plans
from opkiln_runtime.core.cache import store as cache


@pytest.fixture
def plant(stand_in, monkeypatch, forget_plans):
    def forget():
        forget_plans()
        plans.load_function.cache_clear()

    def plant(header, right, wrong):
        texts = dict(headers.read("cuda"))
        assert right.encode() in texts[header]
        texts[header] = texts[header].replace(right.encode(), wrong.encode(), 1)
        monkeypatch.setattr(headers, "read", lambda _: texts)
        monkeypatch.setattr(headers, "digest", lambda _: cache.fingerprint(*texts.values()))
        forget()

    yield plant
    forget()


def bias_gradient(x):
    return ok.add_backward(x, x[0], x, wanted=(False, True))


FAULTS = {
    "no barrier in a reduction": (
        ("cuda/reduce.h", "own);\n    __syncthreads();", "own);"),
        (ok.sum, (2, 2048)),
        "shared-memory race|uninitialised read of shared memory",
    ),
    "cells that do not take turns": (
        ("cuda/reduce.h", "(turn ^= 1)", "turn"),
        (ok.logsumexp, (2, 2048)),
        "shared-memory race",
    ),
    "no barrier before a weight's sums are written": (
        ("cuda/kernel.h", "one.share(cursor);\n      __syncthreads();", "one.share(cursor);"),
        (bias_gradient, (64, 256)),
        "shared-memory race",
    ),
    "no barrier in a cluster": (
        ("cuda/kernel.h", "sync_cluster();", ""),
        (ok.sum, (40000,)),
        "global-memory race|uninitialised read of global memory",
    ),
    "one pack too many": (
        ("cuda/cursor.h", "pack < packs", "pack <= packs"),
        (ok.relu, (48,)),
        "out-of-bounds",
    ),
    "one element too many": (
        ("cuda/cursor.h", "edge < edges", "edge <= edges"),
        (ok.relu, (9,)),
        "out-of-bounds",
    ),
    "packs that ignore a row's head": (
        ("cuda/cursor.h", "if constexpr (LEAD >= 0 && OK_EDGES)", "if constexpr (false)"),
        (lambda x: ok.sum(x, axis=1), (2, 1025)),
        "misaligned.*ld.global.v4",
    ),
}


@pytest.mark.parametrize(("change", "call", "message"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(cupy, plant, change, call, message):
    op, shape = call
    if "cluster" in change[1] and int(cupy.cuda.Device().compute_capability) < 90:
        pytest.skip("this GPU has no clusters")
    x = cupy.asarray(normal(*shape))
    op(x)
    plant(*change)
    with pytest.raises(Fault, match=message):
        op(x)
