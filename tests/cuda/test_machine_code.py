"""What NVRTC makes of the kernels. Nothing here runs one."""

import itertools
import re
import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import opkiln as ok
from cuda_on_host import sass
from devices import float_type
from opkiln_runtime.core.backends.cuda import compiler
from opkiln_runtime.tape.array_ops import gpu_scatter as scatter
from sampling import only

pytestmark = pytest.mark.skipif(compiler.version() is None, reason="NVRTC is not installed")

SOURCES = sorted((Path(ok.__file__).parent / "_cuda").glob("*.cu"))
SOURCES = [
    path for path in SOURCES if "cuda/kernel.h" in path.read_text()
]  # recurrences have checks of their own
OPS = [source.stem for source in SOURCES]
ACTIVATIONS = [
    *("relu", "sigmoid", "tanh", "silu", "mish", "softplus", "gelu", "leaky_relu", "elu", "celu", "prelu"),
    *("selu", "log_sigmoid", "softsign", "hardswish", "hardsigmoid", "relu6", "swiglu", "geglu"),
]
SINGLE_AND_HALF = ["float32", "bfloat16", "float16"]

# Instructions, and of those the special functions, that an H100 can issue while memory delivers one byte:
# 132 processors at 1.755 GHz, with 128 and 16 lanes, against 3 TB/s.
INSTRUCTIONS_A_BYTE, SPECIALS_A_BYTE = (132 * lanes * 1.755e9 / 3e12 for lanes in (128, 16))
BYTES = {"float": 4, "bf16": 2, "f16": 2}


def sampled(everything, sample):
    """The sample by default and with a GPU machine's own NVRTC, and the rest under `slow`."""
    marks = {True: pytest.mark.cuda, False: pytest.mark.slow}
    assert set(sample) <= set(everything)
    return [pytest.param(*case, marks=marks[case in sample]) for case in everything]


def trains_a_table(call):
    """The gradient of a weight with several rows, such as a rotation's, is stored an element at a time."""
    kernel, wanted = call.kernel, call.options.get("wanted", itertools.repeat(True))
    slots = itertools.compress(kernel.differentiated if kernel.parts else (), wanted)
    return any(kernel.reads[slot].kind == "weight" and len(call.operands[slot].shape) > 1 for slot in slots)


def precompiled(op, dtype):
    """The variants that `opkiln precompile --thorough` makes of an op, or of the runtime's own kernels."""
    from opkiln_tool import precompile

    calls = precompile.ordinary_calls("opkiln", None if op == "plumbing" else [op], float_type(dtype), True)
    if op == "plumbing":
        calls = (call for call in calls if call.kernel.source.stem == op)
    calls = (call for call in calls if not trains_a_table(call))
    return [pair for pair in precompile.cuda_variants(calls) if pair[0].stem == op]


@pytest.fixture(scope="module")
def cuobjdump():
    if not (any(metadata.distributions(name="nvidia-cuda-cuobjdump")) or shutil.which("cuobjdump")):
        pytest.skip("cuobjdump is not installed")


def varying(source, variant):
    """The types of the operands that are read, and of those that are written, element by element."""
    parts = variant.operands[: source.reads], variant.operands[source.reads :]
    return [[element for element, mode in part if mode == "VECTOR"] for part in parts]


@pytest.mark.parametrize(
    "op", only(["gelu", "pow", "dropout", "rope", "group_norm", "cross_entropy", "AdamW"], OPS)
)
def test_every_entry_of_a_generated_source_compiles_with_no_variant(op, tmp_path):
    source = SOURCES[OPS.index(op)]
    # Each entry's `run` takes its own name, so that one compilation checks them all.
    first, *entries = source.read_text().split("#ifdef OK_ENTRY_")
    assert entries
    renamed = (entry.replace(" run(", f" run_{number}(") for number, entry in enumerate(entries))
    together = tmp_path / source.name
    together.write_text("#ifndef OK_ENTRY_".join([first, *renamed]))
    assert compiler.cubin(source.stem, together, {}, 90).read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("op", "dtype"),
    sampled(
        [(op, dtype) for op in [*OPS, "plumbing"] for dtype in SINGLE_AND_HALF],
        [("gelu", "bfloat16"), ("AdamW", "float16"), ("logsumexp", "float32"), ("sin", "float32")],
    ),
)
def test_kernels_keep_to_registers_and_move_16_bytes_at_a_time(cuobjdump, op, dtype):
    variants = precompiled(op, dtype)
    assert any(variant.pack > 1 for _, variant in variants)
    for source, variant in variants:
        cubin, name = compiler.kernel(source, variant, 90), compiler.kernel_name(source)
        code, used = sass.instructions(cubin, name), sass.resources(cubin, name)
        if op in (
            "sin",
            "cos",
            "tan",
        ):  # the library's reduction of a huge angle has a table, in a subroutine
            code = sass.vector_loop(cubin, name)
        else:
            assert used.stack == 0, (name, variant)
        assert used.local == sass.count(code, "LDL") == sass.count(code, "STL") == 0, (name, variant)
        if variant.pack > 1:
            loads, stores = varying(source, variant)
            assert sass.count(code, "STG", "128") >= len(stores), (name, variant)
            # An operand that only an unwanted gradient reads is not loaded, which may leave just the splats.
            splats = sum(mode == "SPLAT" for _, mode in variant.operands[: source.reads])
            if loads and sass.count(code, "LDG") > splats and variant.held:
                assert sass.count(code, "LDG", "128") >= variant.held, (name, variant)
            elif loads and sass.count(code, "LDG") > splats and not variant.unaligned:
                loop = sass.vector_loop(cubin, name)
                for access in ("LDG", "STG"):
                    # A channel's weight is one element for a whole pack.
                    narrow = sass.count(loop, access) - (wide := sass.count(loop, access, "128"))
                    assert narrow <= (wide * variant.repeated.bit_count() if access == "LDG" else 0), (
                        name,
                        variant,
                    )


@pytest.mark.parametrize(
    ("op", "dtype"),
    sampled(
        [(op, dtype) for op in ACTIVATIONS for dtype in SINGLE_AND_HALF],
        [("gelu", "bfloat16"), ("mish", "bfloat16")],
    ),
)
def test_activations_issue_fewer_instructions_than_an_h100_has_time_for(cuobjdump, op, dtype):
    counted = [
        (source, variant)
        for source, variant in precompiled(op, dtype)
        if variant.pack > 1 and not any(mode in ("NUMBER", "ADD") for _, mode in variant.operands)
        if varying(source, variant)[1]  # the gradient of a weight alone stores no packs to count by
    ]
    directions = {re.search("forward|backward", source.entry.name)[0] for source, _ in counted}
    assert directions == {"forward", "backward"}
    for source, variant in counted:
        cubin, name = compiler.kernel(source, variant, 90), compiler.kernel_name(source)
        loads, stores = varying(source, variant)
        loop = sass.vector_loop(cubin, name)
        packs = sass.count(loop, "STG", "128") // len(stores)
        assert packs > 0, (name, variant)
        moved = packs * variant.pack * sum(BYTES[element] for element in loads + stores)
        # A thread takes at least four packs, among which its setting up is shared.
        looped = {each.address for other in sass.loops(cubin, name) for each in other}
        once = [each for each in sass.instructions(cubin, name) if each.address not in looped]
        assert len(loop) + len(once) * packs / 4 <= INSTRUCTIONS_A_BYTE * moved, (name, variant)
        assert sass.count(loop, "MUFU") <= SPECIALS_A_BYTE * moved, (name, variant)


@pytest.mark.parametrize(
    ("op", "arch"),
    sampled(
        [(op, arch) for op in [*OPS, "plumbing"] for arch in (75, 120)],
        [(op, arch) for op in ("mish", "logsumexp") for arch in (75, 120)],
    ),
)
def test_kernels_compile_for_the_oldest_and_the_newest_architecture(op, arch, request):
    everything = request.node.get_closest_marker("slow")
    for dtype in [*SINGLE_AND_HALF, "float64"] if everything else ["bfloat16"]:
        # The first variant of each entry moves whole packs.
        entries = dict(reversed(precompiled(op, dtype)))
        assert entries
        for source, variant in entries.items():
            assert (
                compiler.kernel_name(source).encode() in compiler.kernel(source, variant, arch).read_bytes()
            )


def test_a_kernel_that_would_spill_under_tight_bounds_is_given_more_registers(cuobjdump):
    source, variant = precompiled("pow", "bfloat16")[1]
    cubin = compiler.kernel(source, variant._replace(resident=4), 90)  # 32 registers
    used = sass.resources(cubin, compiler.kernel_name(source))
    assert used.stack == 0 and used.registers > 32


@pytest.mark.parametrize("arch", [75, 120])
def test_the_scatter_compiles_for_the_oldest_and_the_newest_architecture(arch):
    assert b"opkiln_add_rows" in scatter.cubin(np.dtype(np.float16), arch).read_bytes()
