"""The stand-in GPU catches what it claims to, and runs whole kernels and CuPy."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import nvrtc

import cuda_on_host
from cuda_on_host import Fault, Launch, sass
from cuda_on_host.models import MODEL

HERE = Path(cuda_on_host.__file__).parent
f16, f32, f64 = np.float16, np.float32, np.float64
s8, s32, s64, u32, u64 = np.int8, np.int32, np.int64, np.uint32, np.uint64


@pytest.fixture(scope="module")
def cupy(stand_in):
    import cupy

    return cupy


def compile_cubin(source, *options, arch=MODEL.arch):
    _, program = nvrtc.nvrtcCreateProgram(source, b"probes.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1 + len(options), [b"-arch=sm_%d" % arch, *options])
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == 0, log.decode()
    image = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, image)
    nvrtc.nvrtcDestroyProgram(program)
    return image


@pytest.fixture(scope="module")
def cubin(tmp_path_factory):
    path = tmp_path_factory.mktemp("probes") / "probes.cubin"
    path.write_bytes(compile_cubin((HERE / "probes.cu").read_bytes(), b"-lineinfo"))
    return path


@pytest.fixture(scope="module")
def launch(cupy, cubin):
    module = cupy.RawModule(path=str(cubin))

    def launch(name, blocks, threads, *args, **options):
        args = tuple(s32(arg) if isinstance(arg, int) else arg for arg in args)
        module.get_function(name)((blocks,), (threads,), args, **options)

    return launch


def on_device(cupy, count, dtype=f32):
    return cupy.asarray(np.arange(count, dtype=dtype))


# Planted faults


def test_a_bound_that_is_off_by_one_is_reported_with_its_place(cupy, launch):
    x, y = on_device(cupy, 100), cupy.empty(100, f32)
    launch("twice", 2, 64, x, y, 100, 0)
    np.testing.assert_array_equal(y.get(), 2 * np.arange(100))
    place = r"twice: out-of-bounds.* offset 400 of a 400-byte.* block \(1, 0, 0\), thread 36, at `ld.global"
    with pytest.raises(Fault, match=place):
        launch("twice", 2, 64, x, y, 100, 1)


def test_a_misaligned_vector_load_is_caught(cupy, launch):
    x, y = on_device(cupy, 12), cupy.empty(8, f32)
    launch("vector_exp2", 1, 32, x[4:], y, 2)
    np.testing.assert_array_equal(y.get(), 2.0 ** np.arange(4, 12))
    with pytest.raises(Fault, match=r"misaligned.*ld.global.v4"):
        launch("vector_exp2", 1, 32, x[1:], y, 2)


def test_a_block_reduction_sums_its_row(cupy, launch):
    y = cupy.empty(384, f32)
    launch("row_sums", 3, 128, on_device(cupy, 384), y, 0)
    np.testing.assert_array_equal(y.get(), np.arange(384).reshape(3, 128).sum(1).repeat(128))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param(1, "shared-memory race", id="dropped barrier"),
        pytest.param(2, "uninitialised read of shared memory", id="unwritten slot"),
        pytest.param(3, "divergent shuffle", id="skipped shuffle"),
        pytest.param(4, "divergent barrier: part of the warp", id="skipped barrier"),
        pytest.param(5, "divergent barrier: other threads", id="two barriers"),
        pytest.param(6, "out-of-bounds.*20-byte shared.*thread 96", id="slot overrun"),
        pytest.param(7, "shared-memory race with a read.*thread 127", id="reused slot"),
    ],
)
def test_a_broken_block_reduction_is_caught(cupy, launch, fault, message):
    with pytest.raises(Fault, match=message):
        launch("row_sums", 3, 128, on_device(cupy, 384), cupy.empty(384, f32), fault)


def test_lanes_of_one_warp_race_unless_they_sync(cupy, launch):
    y = cupy.empty(32, s32)
    launch("rotate_in_warp", 1, 32, y, 0)
    np.testing.assert_array_equal(y.get(), np.roll(np.arange(32), -2))
    with pytest.raises(Fault, match="shared-memory race"):
        launch("rotate_in_warp", 1, 32, y, 1)


def test_global_memory_that_was_never_written_cannot_be_read(cupy, launch):
    y = cupy.empty(64, f32)
    launch("twice", 1, 64, on_device(cupy, 64), y, 63, 0)
    assert y[:63].get()[-1] == 124
    with pytest.raises(Fault, match=r"uninitialised read of global memory.*thread 63"):
        launch("twice", 1, 64, y, cupy.empty(64, f32), 64, 0)
    with pytest.raises(Fault, match="uninitialised read of global memory: offset 252"):
        y.get()


@pytest.mark.parametrize(("clash", "writer"), [(1, "thread 0"), (40, "another block")])
def test_two_writers_of_one_global_address_are_caught(cupy, launch, clash, writer):
    places, y = np.arange(64, dtype=s32), cupy.empty(64, s32)
    for _ in range(2):
        places = places[::-1].copy()
        launch("scatter", 2, 32, cupy.asarray(places), y)
    places[clash] = places[0]
    with pytest.raises(Fault, match=f"global-memory race: write.*{writer}"):
        launch("scatter", 2, 32, cupy.asarray(places), y)


def test_a_read_of_what_another_thread_wrote_in_the_same_launch_is_caught(cupy, launch):
    x = on_device(cupy, 65)
    launch("twice", 1, 64, x, x, 64, 0)
    with pytest.raises(Fault, match="global-memory race: read"):
        launch("twice", 1, 64, x, x[1:], 64, 0)


def test_freed_memory_cannot_be_read(cupy, launch):
    address = u64(on_device(cupy, 8).data.ptr)
    with pytest.raises(Fault, match="freed"):
        launch("twice", 1, 8, address, cupy.empty(8, f32), 8, 0)


def test_each_device_keeps_to_its_own_memory_and_streams(cupy, launch):
    x, stream = on_device(cupy, 8), cupy.cuda.Stream()
    with cupy.cuda.Device(1):
        y = on_device(cupy, 8)
        launch("twice", 1, 8, y, y, 8, 0)
        assert y.get()[-1] == 14
        with pytest.raises(Fault, match="wrong device: memory of device 0 used on device 1"):
            launch("twice", 1, 8, x, y, 8, 0)
        with pytest.raises(Fault, match="wrong device: the stream"):
            launch("twice", 1, 8, y, y, 8, 0, stream=stream)


@pytest.mark.parametrize(
    ("kernel", "text"),
    [("unknown_opcode", "dp4a"), ("unknown_modifier", "rc8"), ("reads_the_timer", "timer")],
)
def test_an_unknown_instruction_is_refused(cupy, launch, kernel, text):
    with pytest.raises(Fault, match=f"{kernel}: unknown instruction.*{text}"):
        launch(kernel, 1, 1, cupy.zeros(1, s64))


def test_a_cubin_without_its_ptx_is_refused(cupy):
    with pytest.raises(Fault, match="-lineinfo"):
        cupy.cuda.function.Module().load(compile_cubin(b"__global__ void nothing() {}"))


def test_a_cubin_for_another_architecture_is_refused(cupy):
    with pytest.raises(Fault, match="a module for sm_80 does not run on"):
        cupy.cuda.function.Module().load(
            compile_cubin(b"__global__ void nothing() {}", b"-lineinfo", arch=80)
        )


@pytest.mark.parametrize(
    ("grid", "block", "shared", "message"),
    [
        ((1,), (256,), 0, "more than 128 threads"),
        ((1,), (1, 1, 65), 0, "block"),
        ((1, 65536), (128,), 0, "grid"),
        ((1,), (128,), 48 * 1024, "dynamic shared memory"),
    ],
)
def test_launch_limits_hold(cupy, cubin, grid, block, shared, message):
    kernel, x = cupy.RawModule(path=str(cubin)).get_function("row_sums"), on_device(cupy, 256)
    with pytest.raises(Fault, match=f"invalid launch.*{message}"):
        kernel(grid, block, (x, x, s32(0)), shared_mem=shared)


# Whole kernels


def test_large_dynamic_shared_memory_needs_asking_for(cupy, cubin):
    kernel, n = cupy.RawModule(path=str(cubin)).get_function("reverse_in_shared"), 15_000
    args = (on_device(cupy, n, s32), cupy.empty(n, s32), s32(n))
    with pytest.raises(Fault, match="invalid launch"):
        kernel((1,), (128,), args, shared_mem=4 * n)
    with pytest.raises(Fault, match="over the device's"):
        kernel.max_dynamic_shared_size_bytes = 228 * 1024
    kernel.max_dynamic_shared_size_bytes = 4 * n
    kernel((1,), (128,), args, shared_mem=4 * n)
    np.testing.assert_array_equal(args[1].get(), np.arange(n)[::-1])
    with pytest.raises(Fault, match="out-of-bounds"):
        kernel((1,), (128,), args, shared_mem=4 * n - 4)


def test_shuffles_votes_and_matches(cupy, launch):
    x, lane = np.random.default_rng(0).integers(0, 9, 32, s32), np.arange(32)
    y = cupy.empty((9, 32), u32)
    launch("collectives", 1, 32, cupy.asarray(x), y)
    expected = [
        x[lane // 8 * 8 + 3],
        x[np.where(lane % 16 >= 2, lane - 2, lane)],
        x[np.where(lane % 4 == 0, lane + 3, lane)],
        x[np.where(lane < 16, lane ^ 5, 31)],
        ((lane[:, None] // 8 == lane // 8) * (x & 1)) @ 2**lane,
        (x == 2).any() + 2 * (x > 0).all(),
        (x[:, None] == x) @ 2**lane,
        x.sum(),
        (x > 2).sum(),
    ]
    np.testing.assert_array_equal(y.get(), np.broadcast_arrays(*expected))


def test_atomics_do_not_race(cupy, launch):
    x = np.random.default_rng(0).integers(0, 8, 300, s32)
    counts, total = cupy.zeros(8, s32), cupy.zeros(1, f32)
    launch("histogram", 3, 100, cupy.asarray(x), counts, total)
    np.testing.assert_array_equal(counts.get(), np.bincount(x))
    assert total.get() == x.sum()


def test_grids_and_blocks_have_three_dimensions(cupy, cubin):
    module = cupy.cuda.function.Module()
    module.load(cubin.read_bytes())
    y = cupy.empty(24 * 105, s32)
    module.get_function("coordinates")((2, 3, 4), (5, 7, 3), (y,))
    np.testing.assert_array_equal(y.get(), np.arange(y.size))


@pytest.mark.parametrize("kernel", ["look_up", "look_up_in_place"])
def test_a_large_struct_parameter_is_indexed_at_run_time(cupy, launch, kernel):
    y = cupy.empty(3, s64)
    table = np.array((y.data.ptr, np.arange(127) ** 2), [("y", u64), ("entries", s64, 127)])
    launch(kernel, 1, 3, table, cupy.asarray(s32([126, 0, 9])))
    assert y.get().tolist() == [126**2, 0, 81]
    with pytest.raises(Fault, match="out-of-bounds"):
        launch(kernel, 1, 3, table, cupy.asarray(s32([127, 0, 9])))


def test_a_device_function_reads_every_space(cupy, launch):
    x, y = np.arange(32, dtype=s32), cupy.empty(32, s32)
    launch("every_space", 1, 32, cupy.asarray(x), y)
    np.testing.assert_array_equal(y.get(), ((3 * x + 3) * np.tile([2, 3, 5, 7], 8))[::-1])


def test_a_jump_table_in_scoped_assembly(cupy, launch):
    y, lane = cupy.empty(32, s32), np.arange(32)
    launch("jump_table", 1, 32, y)
    np.testing.assert_array_equal(y.get(), 10 * (lane % 3 + 1) + ((lane % 3 == 2) & (lane >= 16)))


def test_the_maths_library_keeps_its_accuracy_on_its_slow_paths(cupy, launch):
    x = np.geomspace(0.1, 1e38, 256)
    y = cupy.empty(256, f32)
    launch("sine_f32", 2, 128, cupy.asarray(f32(x)), y)
    np.testing.assert_allclose(y.get(), np.sin(f64(f32(x))), rtol=3e-7)
    y = cupy.empty(256, f64)
    launch("sine_tanh_f64", 2, 128, cupy.asarray(x), y)
    np.testing.assert_allclose(y.get(), np.sin(x) + np.tanh(x), rtol=0, atol=1e-15)


# CuPy on top


CUPY_CASES = {
    "strided arithmetic": lambda xp, x: xp.exp(x.T[::-2]) + 1,
    "reduction": lambda xp, x: x.sum(0),
    "argmax": lambda xp, x: x.argmax(1),
    "take": lambda xp, x: x[xp.asarray([5, 0, 5])],
    "boolean mask": lambda xp, x: x[x > 0],
    "casts": lambda xp, x: (x.astype(f16).astype(f64) * 9).astype(s8),
    "concatenate and fill": lambda xp, x: xp.concatenate([x, xp.full((2, 40), 3, f32)]),
    "matmul of vectors": lambda xp, x: xp.matmul(x, x[0]) + xp.matmul(x[1], x[2]),
    "matmul of transposes": lambda xp, x: xp.matmul(x[:, :7].T, x[:5, :24].T),
    "batched matmul": lambda xp, x: xp.matmul(x.reshape(4, 6, 40), x.reshape(4, 40, 6)),
    "broadcast matmul": lambda xp, x: xp.matmul(x.reshape(4, 1, 6, 40), x.reshape(3, 8, 40).swapaxes(1, 2)),
}


@pytest.mark.parametrize("name", CUPY_CASES)
def test_cupy_agrees_with_numpy(cupy, name):
    x, case = np.random.default_rng(0).standard_normal((24, 40), f32), CUPY_CASES[name]
    np.testing.assert_allclose(
        case(cupy, cupy.asarray(x)).get(), case(np, x), rtol=1e-5, atol=1e-5, strict=True
    )


def test_the_devices_describe_themselves(cupy):
    assert cupy.cuda.runtime.getDeviceCount() == 2
    assert cupy.cuda.runtime.getDeviceProperties(1)["name"] == b"stand-in"
    device = cupy.cuda.Device(1)
    assert (device.compute_capability, device.attributes["MultiProcessorCount"]) == (
        str(MODEL.arch),
        MODEL.processors,
    )
    with device:
        before = cupy.cuda.runtime.memGetInfo()[0]
        x = cupy.empty(2**20, s8)
        assert before - cupy.cuda.runtime.memGetInfo()[0] == x.nbytes


@pytest.mark.filterwarnings("ignore:.*ExternalStream:DeprecationWarning")
def test_launches_and_waits_are_recorded_with_their_stream(stand_in, cupy, launch):
    x, stream = on_device(cupy, 8), cupy.cuda.Stream(non_blocking=True)
    with stand_in.record() as record, cupy.cuda.ExternalStream(stream.ptr):
        launch("twice", 2, 4, x, x, 8, 0)
    assert record.launches == [Launch("twice", 0, stream.ptr, (2, 1, 1), (4, 1, 1), 0)]
    assert record.syncs == []
    for wait in (x.get, x[0].item, stream.synchronize, cupy.cuda.Device().synchronize):
        with stand_in.record() as record:
            wait()
        assert record.syncs


def test_events_time_the_work_between_them(cupy, launch):
    x, start, end = on_device(cupy, 8), cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    launch("twice", 1, 8, x, x, 8, 0)
    end.record()
    end.synchronize()
    assert 0 < cupy.cuda.get_elapsed_time(start, end) < 60_000


def test_a_graph_runs_only_when_launched_and_sees_new_inputs(stand_in, cupy, launch):
    x, y = on_device(cupy, 8), cupy.zeros(8, f32)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        temporary = x.copy()
        launch("twice", 1, 8, temporary, y, 8, 0)
        del temporary
        graph = stream.end_capture()
        assert not y.get().any()
        x.set(np.full(8, 5, f32))
        with stand_in.record() as record:
            graph.launch()
    assert y.get().tolist() == [10] * 8
    assert (record.launches[-1].kernel, record.launches[-1].stream) == ("twice", stream.ptr)


@pytest.mark.parametrize("name", ["synchronise", "to host", "from host", "null stream"])
def test_a_capture_refuses_the_host(cupy, launch, name):
    x, host, runtime = on_device(cupy, 8), np.ones(8, f32), cupy.cuda.runtime
    ends = (x.data.ptr, host.ctypes.data)
    with cupy.cuda.Stream() as stream:
        offend = {
            "synchronise": stream.synchronize,
            "to host": lambda: runtime.memcpyAsync(*ends[::-1], 32, runtime.memcpyDeviceToHost, stream.ptr),
            "from host": lambda: runtime.memcpyAsync(*ends, 32, runtime.memcpyHostToDevice, stream.ptr),
            "null stream": lambda: launch("twice", 1, 8, x, x, 8, 0, stream=cupy.cuda.Stream.null),
        }[name]
        stream.begin_capture()
        try:
            with pytest.raises(Fault, match="during stream capture"):
                offend()
        finally:
            with pytest.raises(Fault, match="invalidated"):
                stream.end_capture()


def test_matmul_cannot_be_captured_as_in_cupy_itself(cupy):
    x = on_device(cupy, 4).reshape(2, 2)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        try:
            with pytest.raises(NotImplementedError, match="stream capture"):
                cupy.matmul(x, x)
        finally:
            stream.end_capture()


def test_a_script_runs_with_its_arguments_and_exit_status(stand_in, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import sys, cupy\nsys.exit(int(cupy.arange(int(sys.argv[1]))[-1]))")
    environment = {**os.environ, "CUDA_ON_HOST_CACHE": str(stand_in.folder)}
    command = [sys.executable, HERE / "run.py", script, "8"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (7, "")


# Machine code


def test_the_vector_loop_is_found_in_the_machine_code(cubin):
    loop = sass.vector_loop(cubin, "vector_exp2")
    assert [sass.count(loop, *name) for name in (["LDG", "128"], ["STG", "128"], ["MUFU"])] == [1, 1, 4]
    assert len(loop) < len(sass.instructions(cubin, "vector_exp2"))
    assert sass.loops(cubin, "twice") == []
    with pytest.raises(LookupError, match="no loop with a 16-byte load"):
        sass.vector_loop(cubin, "reverse_in_shared")


def test_resources_show_a_local_array(cubin):
    assert sass.resources(cubin, "every_space").stack == 32 * 4
    assert sass.resources(cubin, "twice").stack == 0
    assert 0 < sass.resources(cubin, "twice").registers <= 32
    with pytest.raises(LookupError, match="no kernel named thrice"):
        sass.resources(cubin, "thrice")
