"""Threads, forks, signals and memory."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opkiln as ok
import scripts


def everything(x):
    grads = ok.layer_norm_backward(x, x[0], x[1], x)
    return [ok.gelu(x), ok.softmax(x, 0), ok.mse_loss(x, x[0]), *grads]


@pytest.mark.parametrize("shape", [(700, 1001), (30_000, 9)])
def test_the_thread_count_changes_no_bit(threads, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    threads(1)
    expected = everything(x)
    for count in (2, 3, 7):
        threads(count)
        for got, alone in zip(everything(x), expected, strict=True):
            np.testing.assert_array_equal(got, alone)


def test_many_threads_call_at_once(threads):
    threads(3)

    def call(seed):
        x = np.random.default_rng(seed).standard_normal(100_000 + seed % 3, np.float32)
        return all(np.array_equal(ok.relu(x), np.maximum(x, 0)) for _ in range(20))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(call, range(24)))


def test_a_long_kernel_lets_other_threads_run():
    # With so long a switch interval, the other thread runs only if this one gives up the GIL.
    scripts.run("""
        import sys, threading
        x = np.ones(1 << 22, np.float32)
        ok.gelu(x)
        sys.setswitchinterval(1000)
        gate, ran = threading.Lock(), []
        gate.acquire()
        threading.Thread(target=lambda: (gate.acquire(), ran.append(True))).start()
        gate.release()
        assert any(ok.gelu(x) is not None and ran for _ in range(2000))
    """)


def test_a_forked_child_has_threads_of_its_own():
    code = """
        import multiprocessing, os

        def work(_):
            check()
            return len(os.listdir("/proc/self/task")) if os.path.exists("/proc") else 3

        check()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert min(pool.map(work, range(8))) >= 3
        check()
    """
    scripts.run(code, OPKILN_NUM_THREADS=3, OPENBLAS_NUM_THREADS=1)


def test_a_fork_in_the_middle_of_another_threads_kernel():
    code = """
        import os, threading
        check()
        threading.Thread(target=lambda: [check() for _ in iter(int, 1)], daemon=True).start()
        for _ in range(20):
            if not (child := os.fork()):
                check()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """
    scripts.run(code, OPKILN_NUM_THREADS=2)  # it also exits while that thread is still in kernels


def test_spawned_processes_take_and_give_tensors():
    scripts.run("""
        import multiprocessing
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            (y,) = pool.map(ok.relu, [ok.Tensor(np.float32([-1, 2]))])
        assert y.tolist() == [0, 2]
    """)


def test_ctrl_c_stops_a_loop_of_kernels_and_leaves_them_working():
    process = scripts.start("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = np.ones(1 << 22, np.float32)
        try:
            print(ok.relu(x)[0], flush=True)
            while True:
                ok.relu(x)
        except KeyboardInterrupt:
            check()
            print("stopped")
    """)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert scripts.finish(process)[0].strip() == "stopped"


@pytest.mark.parametrize("side", [2**24, 2**31])
def test_a_result_too_large_for_memory_is_a_memory_error(side):
    column = np.broadcast_to(np.float32(1), (side, 1))
    with pytest.raises(MemoryError):
        ok.add(column, column.T)
    assert ok.add(column[:2], column[:2].T).tolist() == [[2, 2], [2, 2]]


def test_subnormals_survive_a_library_that_flushes_them():
    torch = pytest.importorskip("torch")
    x = np.full(300_000, 1e-40, np.float32)
    results = []

    def flushed():
        torch.set_flush_denormal(True)
        results.extend([ok.add(x, x), x + x])

    (thread := threading.Thread(target=flushed)).start()
    thread.join()
    np.testing.assert_array_equal(results[0], x + x)
    assert not results[1].any()  # the library's own mode is as it left it


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"OPKILN_NUM_THREADS": 5, "OMP_NUM_THREADS": 3}, 5),
        ({"OPKILN_NUM_THREADS": None, "OMP_NUM_THREADS": "3,2"}, 3),
    ],
)
def test_the_environment_sets_the_thread_count(environment, expected):
    assert int(scripts.run("check(); print(ok.get_num_threads())", **environment)[0]) == expected


def test_a_bad_thread_count_is_named():
    _, errors = scripts.run("check()", status=1, OPKILN_NUM_THREADS="many")
    assert "OPKILN_NUM_THREADS must be a whole number of at least 1, got 'many'" in errors


def test_a_buffer_is_not_reused_while_anything_holds_it():
    x = np.ones(100_000, np.float32)
    holders = [ok.relu(x)[10:20], memoryview(ok.relu(x)), np.from_dlpack(ok.relu(x))]
    for _ in range(5):
        ok.relu(x * 2)
    assert all(np.all(np.asarray(holder) == 1) for holder in holders)


def test_a_pooled_result_is_an_ordinary_array():
    y = ok.relu(np.ones(100_000, np.float32))
    assert y.flags.owndata
    y.resize(300_000, refcheck=False)
    assert y.sum() == 100_000


def test_the_pool_reuses_buffers_keeps_to_its_cap_and_can_be_emptied():
    code = """
        x = np.ones(1 << 18, np.float32)
        assert len({ok.relu(x).ctypes.data for _ in range(5)}) == 1
        results = [ok.relu(x) for _ in range(20)]
        del results
        assert 1 << 20 <= ok.release_memory() <= 4 << 20
        assert ok.release_memory() == 0
    """
    scripts.run(code, OPKILN_POOL_MB=4)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, and sets glibc's malloc")
def test_released_buffers_go_back_to_the_system_where_malloc_would_keep_them():
    code = """
        import mmap, pathlib
        resident = lambda: int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        x = np.ones(1 << 19, np.float32)
        results = [ok.relu(x) for _ in range(20)]
        del results
        before = resident()
        released = ok.release_memory()
        assert before - resident() > 0.9 * released >= 0.9 * 20 * x.nbytes
    """
    scripts.run(code, MALLOC_MMAP_MAX_=0, MALLOC_TRIM_THRESHOLD_=1 << 40)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has affinities")
def test_workers_stay_on_the_callers_cores_and_off_its_own():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("there is one core")
    code = """
        import os, time
        allowed = os.sched_getaffinity(0)
        check(), time.sleep(0.5), check()
        (worker,) = {int(task) for task in os.listdir("/proc/self/task")} - {os.getpid()}
        assert os.sched_getaffinity(0) == allowed
        assert os.sched_getaffinity(worker) < allowed
    """
    scripts.run(code, OPKILN_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1)
