"""Single instructions compute what the PTX ISA says. A pass on a real GPU calibrates the stand-in."""

import operator
import re
from fractions import Fraction
from pathlib import Path
from string import Template

import numpy as np
import pytest

import cuda_on_host
from devices import float_type

HERE = Path(cuda_on_host.__file__).parent
f16, bfloat16, f32, f64 = np.float16, "bfloat16", np.float32, np.float64
s8, s16, s32, s64, u16, u32, u64 = np.int8, np.int16, np.int32, np.int64, np.uint16, np.uint32, np.uint64


@pytest.fixture(scope="module")
def apply(cuda):
    cupy = cuda.xp
    arch = min(int(cupy.cuda.Device().compute_capability), 90)  # later GPUs run sm_90's PTX
    template = Template((HERE / "one_instruction.ptx").read_text())

    def register(dtype, index):
        return f"%{'?hhrl'[np.dtype(dtype).itemsize.bit_length()]}{index}"

    def apply(instruction, dtype, *sources):
        """`instruction` is an opcode, or statements in which {0} is the result and {1} the first source."""
        if arch < 90 and re.search(r"bf16|NaN|createpolicy|cvt.rn.f16x2", instruction):
            pytest.skip("the instruction is newer than this GPU")
        count = len(sources[0])
        rows = np.zeros((-(-count // 32) * 32, 5), u64)
        names, loads = [register(dtype, 0)], ""
        for index, source in enumerate(sources, 1):
            rows[:count, index] = source.view(f"u{source.itemsize}")
            names.append(register(source.dtype, index))
            loads += f"ld.global.b{8 * source.itemsize} {names[-1]}, [%row+{8 * index}];"
        text = instruction.format(*names) if " " in instruction else f"{instruction} {', '.join(names)}"
        size = np.dtype(dtype).itemsize
        module = cupy.cuda.function.Module()
        module.load(
            template.substitute(
                arch=arch, loads=loads, instruction=text, result=names[0], bits=8 * size
            ).encode()
        )
        rows = cupy.asarray(rows)
        module.get_function("apply")((len(rows) // 32,), (32,), (rows,))
        return rows.get()[:count, 0].astype(f"u{size}").view(dtype)

    return apply


def samples(dtype, seed):
    """Every pair of special values, when two seeds are used together, then random bit patterns."""
    dtype, rng = float_type(dtype), np.random.default_rng(seed)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        special = np.array([0, 1, 7, 31, 32, 33, 64, limits.max, limits.min, ~dtype.type(0)], dtype)
    else:
        special = f64([0, -0.0, 1, -2.5, 3.5, 65504, 2.0**-24, np.inf, -np.inf, np.nan]).astype(dtype)
    paired = np.repeat(special, 10) if seed % 2 else np.tile(special, 10)
    patterns = np.frombuffer(rng.bytes(200 * dtype.itemsize), dtype)
    ordinary = (np.abs(rng.standard_normal(200)) * 40).astype(dtype)
    return np.concatenate([paired, patterns, ordinary])


def assert_same(actual, expected):
    """Also tells -0 from 0."""
    np.testing.assert_array_equal(actual.astype(f64), expected.astype(f64))
    zero = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(expected[zero]))


def truncated(a, b):
    return int(Fraction(a, b))


def bit_string(value, width=32):
    return f"{value % 2**width:0{width}b}"


def signed_field(a, start, length):
    field = (bit_string(a)[::-1] + str(int(a < 0)) * 512)[start % 256 :][: length % 256]
    return int(field[::-1], 2) - int(field[-1]) * 2 ** len(field) if field else 0


def inserted(field, into, start, length):
    mask = (2 ** (length % 256) - 1) << start % 256
    return into & ~mask | field << start % 256 & mask


def permuted(a, b, selectors):
    source, nibbles = (b << 32 | a).to_bytes(8, "little"), [selectors >> 4 * i & 15 for i in range(4)]
    return int.from_bytes([source[n] if n < 8 else 255 * (source[n - 8] > 127) for n in nibbles], "little")


INTEGER_CASES = [
    ("add.sat.s32", s32, [s32, s32], lambda a, b: min(max(a + b, -(2**31)), 2**31 - 1)),
    ("mul.lo.u16", u16, [u16, u16], operator.mul),
    ("mul.hi.s32", s32, [s32, s32], lambda a, b: a * b >> 32),
    ("mul.hi.u64", u64, [u64, u64], lambda a, b: a * b >> 64),
    ("mad.wide.s32", s64, [s32, s32, s64], lambda a, b, c: a * b + c),
    ("div.s32", s32, [s32, s32], truncated),
    ("div.u64", u64, [u64, u64], truncated),
    ("rem.s64", s64, [s64, s64], lambda a, b: a - b * truncated(a, b)),
    ("min.s16", s16, [s16, s16], min),
    ("shl.b32", u32, [u32, u32], lambda a, b: a << min(b, 32)),
    ("shr.s64", s64, [s64, u32], operator.rshift),
    ("shr.u16", u16, [u16, u32], operator.rshift),
    ("shf.l.wrap.b32", u32, [u32, u32, u32], lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
    ("shf.r.clamp.b32", u32, [u32, u32, u32], lambda a, b, c: (b << 32 | a) >> min(c, 32)),
    ("bfe.s32", s32, [s32, u32, u32], signed_field),
    ("bfi.b32", u32, [u32, u32, u32, u32], inserted),
    ("prmt.b32", u32, [u32, u32, u32], permuted),
    ("lop3.b32 {0}, {1}, {2}, {3}, 0xca", u32, [u32, u32, u32], lambda a, b, c: a & b | ~a & c),
    ("clz.b64", u32, [u64], lambda a: 64 - a.bit_length()),
    ("popc.b32", u32, [u32], int.bit_count),
    ("brev.b32", u32, [u32], lambda a: int(bit_string(a)[::-1], 2)),
    ("bfind.s32", u32, [s32], lambda a: max(a, ~a).bit_length() - 1),
    ("cvt.s64.s8", s64, [s8], int),
    ("cvt.sat.u16.s32", u16, [s32], lambda a: min(max(a, 0), 65535)),
    ("set.lo.u32.u64", u32, [u64, u64], lambda a, b: -(a < b)),
    ("slct.u32.s32", u32, [u32, u32, s32], lambda a, b, c: a if c >= 0 else b),
    ("sub.cc.u32 {0}, {1}, {2}; subc.u32 {0}, {3}, 0", u32, [u32, u32, u32], lambda a, b, c: c - (a < b)),
]


@pytest.mark.parametrize(
    ("text", "dtype", "kinds", "reference"), INTEGER_CASES, ids=lambda x: x if isinstance(x, str) else ""
)
def test_integer_instruction(apply, text, dtype, kinds, reference):
    sources = [samples(kind, seed) for seed, kind in enumerate(kinds)]
    if text.startswith(("div", "rem")):  # PTX leaves a division by 0 to the machine
        sources = [source[sources[1] != 0] for source in sources]
    expected = [reference(*row) % 2**64 for row in zip(*(source.tolist() for source in sources), strict=True)]
    np.testing.assert_array_equal(apply(text, dtype, *sources), u64(expected).astype(dtype))


def flushed(x):
    return np.where(np.abs(x) < np.finfo(f32).tiny, np.copysign(f32(0), x), x)


def smaller(a, b):
    return np.where(np.isnan(b) | (a < b) | ((a == b) & np.signbit(a)), a, b)


def to_s32(whole):
    return np.clip(np.nan_to_num(f64(whole)), -(2**31), 2**31 - 1)


CHOOSE = "; selp.u32 {0}, 1, 0, %p"
FLOAT_CASES = [
    ("div.rn.f32", f32, [f32, f32], operator.truediv),
    ("mul.ftz.f32", f32, [f32, f32], lambda a, b: flushed(flushed(a) * flushed(b))),
    ("add.sat.f32", f32, [f32, f32], lambda a, b: np.where(a + b > 0, np.minimum(a + b, 1), 0)),
    ("sqrt.rn.f64", f64, [f64], np.sqrt),
    ("min.f32", f32, [f32, f32], smaller),
    ("max.f64", f64, [f64, f64], lambda a, b: -smaller(-a, -b)),
    ("min.NaN.f32", f32, [f32, f32], lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, smaller(a, b))),
    ("copysign.f32", f32, [f32, f32], lambda a, b: np.copysign(b, a)),
    ("add.f16", f16, [f16, f16], operator.add),
    ("mul.rn.bf16", bfloat16, [bfloat16, bfloat16], operator.mul),
    ("setp.ne.f32 %p, {1}, {2}" + CHOOSE, u32, [f32, f32], lambda a, b: (a < b) | (a > b)),
    ("setp.geu.f16 %p, {1}, {2}" + CHOOSE, u32, [f16, f16], lambda a, b: ~(a < b)),
    ("testp.finite.f64 %p, {1}" + CHOOSE, u32, [f64], np.isfinite),
    ("set.gt.f32.f32", f32, [f32, f32], operator.gt),
    ("cvt.f32.f16", f32, [f16], f32),
    ("cvt.rn.f16.f32", f16, [f32], f16),
    ("cvt.rn.f16.f64", f16, [f64], f16),
    ("cvt.rn.bf16.f32", bfloat16, [f32], lambda a: a.astype(bfloat16)),
    ("cvt.rn.f32.u64", f32, [u64], f32),
    ("cvt.rni.f32.f32", f32, [f32], np.rint),
    ("cvt.rpi.f64.f64", f64, [f64], np.ceil),
    ("cvt.rzi.s32.f32", s32, [f32], lambda a: to_s32(np.trunc(a))),
    ("cvt.rmi.s32.f16", s32, [f16], lambda a: to_s32(np.floor(a))),
]


@pytest.mark.parametrize(
    ("text", "dtype", "kinds", "reference"), FLOAT_CASES, ids=lambda x: x if isinstance(x, str) else ""
)
def test_float_instruction(apply, text, dtype, kinds, reference):
    dtype, sources = float_type(dtype), [samples(kind, seed) for seed, kind in enumerate(kinds)]
    with np.errstate(all="ignore"):
        assert_same(apply(text, dtype, *sources), reference(*sources).astype(dtype))


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize(
    ("text", "dtype", "kinds", "exact"),
    [
        ("fma.{}.f32", f32, [f32, f32, f32], lambda a, b, c: a * b + c),
        ("div.{}.f64", f64, [f64, f64], operator.truediv),
        ("cvt.{}.f32.f64", f32, [f64], Fraction),
        ("cvt.{}.f16.f32", f16, [f32], Fraction),
        ("cvt.{}.bf16.f64", bfloat16, [f64], Fraction),
        ("cvt.{}.f32.s64", f32, [s64], Fraction),
        ("cvt.{}.f64.s64", f64, [s64], Fraction),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_rounding_picks_the_right_neighbour(apply, mode, text, dtype, kinds, exact):
    dtype, rng = float_type(dtype), np.random.default_rng(0)
    scale = 2.0**60 if kinds[0] is s64 else 2.0 ** rng.integers(-26, 12, 128)
    sources = [(rng.standard_normal(128) * scale).astype(kind) for kind in kinds]
    result = apply(text.format(mode), dtype, *sources)
    neighbours = [np.nextafter(result, np.array(side, dtype)) for side in (-np.inf, np.inf)]
    for row in zip(*(array.tolist() for array in (result, *neighbours, *sources)), strict=True):
        got, below, above, *arguments = map(Fraction, row)
        value = exact(*arguments)
        if mode == "rn":
            assert below + got <= 2 * value <= got + above
        elif mode == "rm" or (mode == "rz" and value > 0):
            assert got <= value < above
        else:
            assert below < value <= got


@pytest.mark.parametrize(("name", "dtype"), [("f16", f16), ("bf16", bfloat16)])
def test_packed_halves_keep_their_order(apply, name, dtype):
    dtype = float_type(dtype)
    high, low = f32([1.5, -3, 0.1]), f32([2, 7, 9.9])
    pairs = np.stack([low, high], 1).astype(dtype)
    packed = apply(f"cvt.rn.{name}x2.f32", u32, high, low)
    assert_same(packed.view(dtype), pairs.ravel())
    result = apply(f"fma.rn.{name}x2", u32, packed, packed, packed)
    assert_same(result.view(dtype), (f64(pairs) ** 2 + f64(pairs)).astype(dtype).ravel())


def test_cache_hints_change_nothing(apply):
    text = (
        "createpolicy.fractional.L2::evict_first.b64 %l4;"
        "st.global.L1::no_allocate.L2::cache_hint.u32 [%row+16], {1}, %l4;"
        "ld.global.L2::cache_hint.L2::128B.u32 {0}, [%row+16], %l4"
    )
    assert apply(text, u32, u32([5, 6])).tolist() == [5, 6]


def test_float32_arithmetic_makes_the_nan_of_a_gpu(apply):
    assert apply("sub.f32", u32, f32([np.inf]), f32([np.inf])) == 0x7FFFFFFF


def ulps(count):
    """A bound, and what it is measured from: the correctly rounded result."""
    return lambda exact: (count * f64(np.spacing(f32(exact))), f64(f32(exact)))


def relative(bound):
    return lambda exact: (bound * np.abs(exact), exact)


def absolute(bound):
    return lambda exact: (bound, exact)


@pytest.mark.parametrize(
    ("opcode", "reference", "low", "high", "allowed"),
    [
        ("ex2.approx.ftz", np.exp2, -100, 100, ulps(2)),
        ("rcp.approx", np.reciprocal, 0.01, 100, ulps(1)),
        ("lg2.approx", np.log2, 0.51, 1.99, absolute(2**-22)),
        ("lg2.approx", np.log2, 2, 1e6, relative(2**-22)),
        ("sqrt.approx", np.sqrt, 0.01, 100, relative(2**-23)),
        ("rsqrt.approx", lambda x: x**-0.5, 0.01, 100, relative(2**-22.9)),
        ("tanh.approx", np.tanh, -2, 2, relative(2**-11)),
        ("sin.approx", np.sin, -6, 6, absolute(2**-20.5)),
        ("cos.approx", np.cos, 7, 300, absolute(2**-14.7)),
        ("div.approx", np.divide, 0.01, 100, ulps(2)),
        ("div.full", np.divide, 0.01, 100, ulps(2)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_approximations_keep_to_their_bound(apply, record_property, opcode, reference, low, high, allowed):
    sources = f32(np.random.default_rng(0).uniform(low, high, (1 + opcode.startswith("div"), 2048)))
    result = apply(f"{opcode}.f32", f32, *sources)
    bound, centre = allowed(reference(*f64(sources)))
    error = (result - centre) / bound
    assert np.abs(error).max() <= 1 + 1e-6
    if cuda_on_host.has_real_gpu():
        share = f"{error.min():+.2f} to {error.max():+.2f} of the stand-in's bound"
        record_property(f"error of {opcode} from {low:g} to {high:g}", share)
    else:  # the stand-in errs both ways, by nearly all that it may
        assert np.quantile(error, 0.1) < -0.6
        assert np.quantile(error, 0.9) > 0.6
    np.testing.assert_array_equal(apply(f"{opcode}.f32", f32, *sources[:, ::-1].copy()), result[::-1])


@pytest.mark.parametrize(
    ("opcode", "cases"),
    [
        ("ex2.approx", [(0, 1), (-np.inf, 0), (np.inf, np.inf), (np.nan, np.nan), (-140, 2.0**-140)]),
        ("ex2.approx.ftz", [(-140, 0), (-126.5, 0), (1e-40, 1), (128.5, np.inf)]),
        ("rcp.approx.ftz", [(1, 1), (-0.0, -np.inf), (-np.inf, -0.0), (1e-40, np.inf), (3e38, 0)]),
        ("lg2.approx", [(1, 0), (0, -np.inf), (-1, np.nan), (np.inf, np.inf)]),
        ("sqrt.approx", [(-0.0, -0.0), (1, 1), (-1, np.nan), (np.inf, np.inf)]),
        ("rsqrt.approx", [(0, np.inf), (1, 1), (np.inf, 0)]),
        ("tanh.approx", [(-0.0, -0.0), (np.inf, 1), (-np.inf, -1), (1e-40, 1e-40)]),
        ("sin.approx", [(-0.0, -0.0), (np.inf, np.nan)]),
        ("cos.approx", [(0, 1)]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_approximations_keep_their_exact_cases(apply, opcode, cases):
    x, expected = f32(cases).T.copy()
    assert_same(apply(f"{opcode}.f32", f32, x), expected)
