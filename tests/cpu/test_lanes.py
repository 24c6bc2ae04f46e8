"""The kernel headers, run through lanes_driver.cpp on every instruction set and compiler at hand."""

import importlib.util
import platform
import shutil
import struct
import subprocess
import sys
from functools import cache
from pathlib import Path

import mpmath
import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

ROOT = Path(__file__).parents[2]
FLAGS = ["-O2", "-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-fno-exceptions", "-fno-rtti"]
FLAGS += [
    f"-I{ROOT / 'runtime/opkiln_runtime/core/backends/include'}",
    str(Path(__file__).with_name("lanes_driver.cpp")),
]
AVX2 = ["avx2", "fma", "f16c"]
AVX512 = ["avx512f", "avx512dq", "avx512bw", "avx512vl", *AVX2]
FEATURES = {"avx512bf16": [*AVX512, "avx512bf16"], "avx512": AVX512, "avx2": AVX2, "baseline": []}
COMPILERS = {
    "g++": ["g++"],
    "clang": ["clang++"],
    "zig": [sys.executable, "-m", "ziglang", "c++", "-mcpu=baseline", "-nostdlib++"],
    "cross": ["aarch64-linux-gnu-g++", "-static"],
}
TARGETS = [f"g++ {isa}" for isa in FEATURES]
SLOW_TARGETS = [f"{compiler} {isa}" for compiler in ("clang", "zig") for isa in FEATURES] + ["cross baseline"]
FLOATS = [np.float16, bfloat16, np.float32, np.float64]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on the edges that are tested


class Driver:
    """A compiled lanes_driver.cpp."""

    def __init__(self, command, real):
        self.command, self.real = command, np.dtype(real)
        self.lanes = len(self.ask("lanes", 0, 0, b"", np.uint8))

    def ask(self, name, elements, count, data, dtype):
        request = struct.pack("32sqqq", name.encode(), elements, count, len(data)) + data
        answer = subprocess.run(self.command, input=request, capture_output=True, check=True).stdout
        return np.frombuffer(answer, dtype, offset=8)

    def __call__(self, name, x, y=0):
        x, y = np.broadcast_arrays(np.asarray(x, self.real).ravel(), np.asarray(y, self.real).ravel())
        padded = np.pad([x, y], [(0, 0), (0, -x.size % self.lanes)], mode="edge")
        return self.ask(name, padded.shape[1], 0, padded.tobytes(), self.real)[: x.size]

    def load(self, kind, values, count):
        """One row of lanes for every `count` values."""
        lanes = self.ask(f"{kind} {values.dtype}", values.size, count, values.tobytes(), self.real)
        return lanes.reshape(-1, self.lanes)

    def store(self, kind, values, count, dtype):
        """One row of `count` elements for every register of values."""
        stored = self.ask(f"{kind} {np.dtype(dtype)}", values.size, count, values.tobytes(), dtype)
        return stored.reshape(-1, count)


def skip_unless_available(compiler, isa):
    on_x86 = platform.machine() == "x86_64"
    if compiler == "zig" and not importlib.util.find_spec("ziglang"):
        pytest.skip("ziglang is not installed")
    for program in [COMPILERS[compiler][0], *(["qemu-aarch64"] if compiler == "cross" else [])]:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    description = Path("/proc/cpuinfo")
    features = (
        description.read_text().replace("avx512_bf16", "avx512bf16").split()
        if on_x86 and description.exists()
        else []
    )
    if not set(FEATURES[isa]) <= set(features):
        pytest.skip(f"the processor has no {isa}")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lanes")

    @cache
    def build(target, real):
        compiler, isa = target.split()
        skip_unless_available(compiler, isa)
        program = folder / f"{compiler}-{isa}-{real}"
        options = [f"-DOK_REAL={real}", *(f"-m{feature}" for feature in FEATURES[isa])]
        subprocess.run([*COMPILERS[compiler], *options, *FLAGS, "-o", program], check=True)
        command = ["qemu-aarch64", program] if compiler == "cross" else [program]
        return Driver(command, {"float": np.float32, "double": np.float64}[real])

    return build


@pytest.fixture(params=[*TARGETS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_TARGETS)])
def target(request):
    return request.param


@pytest.fixture(params=["float", "double"])
def real(request):
    return request.param


@pytest.fixture
def driver(build, target, real):
    return build(target, real)


def assert_identical(actual, expected, label=""):
    """Equal, with NaN where NaN is expected and the sign of each zero."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    np.testing.assert_array_equal(actual, expected, label, strict=True)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), label)


def bit_patterns(dtype, size):
    """All 16-bit numbers, or random bits of another type."""
    if np.dtype(dtype).itemsize == 2 and size == 2**16:
        return np.arange(size, dtype=np.uint16).view(dtype)
    return np.frombuffer(np.random.default_rng(1).bytes(size * np.dtype(dtype).itemsize), dtype)


def edges(dtype):
    limits = finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5, 1, 1.5, 2, 2.5, 3, 5, limits.max, np.inf]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def all_pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def rounded(values, dtype):
    """Rounds once, to nearest even. ml_dtypes takes float64 through float32, which rounds twice."""
    if dtype is not bfloat16 or values.dtype == np.float32:
        return values.astype(dtype)
    step = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 8, -133))
    return (np.rint(values / step) * step).astype(dtype)


# Loads and stores


def test_loads_convert_as_numpy_does(driver):
    for dtype in [*FLOATS, *INTEGERS, np.bool_]:
        values = bit_patterns(dtype, 2**16)
        expected = (values.view(np.uint8) != 0 if dtype is np.bool_ else values).astype(driver.real)
        assert_identical(driver.load("load", values, driver.lanes).ravel(), expected, str(dtype))
        splats = np.repeat(expected[::97, None], driver.lanes, axis=1)
        assert_identical(driver.load("load_one", values[::97], 1), splats, str(dtype))


def test_partial_loads_stop_at_their_count_and_fill_with_zeros(driver):
    for dtype in [*FLOATS, *INTEGERS]:
        for count in range(1, driver.lanes + 1):
            values = bit_patterns(dtype, 4 * count)
            expected = np.pad(values.astype(driver.real).reshape(4, -1), [(0, 0), (0, driver.lanes - count)])
            assert_identical(driver.load("load_first", values, count), expected, f"{dtype} {count}")


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_narrowing_rounds_once_on_and_beside_every_tie(driver, dtype):
    numbers = bit_patterns(dtype, 2**16).astype(np.float64)
    steps = np.ldexp(1.0, np.maximum(np.frexp(numbers)[1] - 1, finfo(dtype).minexp) - finfo(dtype).nmant)
    steps[numbers == 0] = finfo(dtype).smallest_subnormal
    ties = (numbers + np.copysign(steps / 2, numbers)).astype(driver.real)
    beside = [np.nextafter(ties, driver.real.type(way)) for way in (-np.inf, np.inf)]
    infinity = np.array([np.inf, -np.inf], driver.real).view(f"u{driver.real.itemsize}")
    fraction = 2 ** finfo(driver.real).nmant - 1
    nans = np.concatenate([infinity + 1, infinity + fraction] * 8).view(driver.real)
    values = np.concatenate([numbers.astype(driver.real), ties, *beside, nans])
    for kind in ("store", "store_pair", "stream_pair"):
        assert_identical(
            driver.store(kind, values, driver.lanes, dtype).ravel(), rounded(values, dtype), kind
        )


def test_every_kind_of_store_writes_its_lanes_and_no_more(driver):
    kinds = [("store", driver.lanes), ("stream", driver.lanes), ("store_one", 1)]
    kinds += [("store_pair", driver.lanes), ("stream_pair", driver.lanes)]
    kinds += [("store_first", count) for count in range(1, driver.lanes + 1)]
    values = np.append(bit_patterns(driver.real, 512), np.linspace(-9, 9, 512, dtype=driver.real))
    for dtype in FLOATS:
        expected = rounded(values, dtype).reshape(-1, driver.lanes)
        for kind, count in kinds:
            stored = driver.store(kind, values, count, dtype)
            assert_identical(stored, expected[:, :count], f"{kind} {dtype} {count}")


# Lanes


def test_reductions_reach_every_lane_and_pass_nan_on(driver):
    rows = np.random.default_rng(2).integers(-999, 999, (40, driver.lanes)).astype(driver.real)
    np.fill_diagonal(rows[: driver.lanes], np.nan)
    for name, reduce in [("sum_lanes", np.sum), ("max_lanes", np.max), ("min_lanes", np.min)]:
        assert_identical(driver(name, rows), np.repeat(reduce(rows, axis=1), driver.lanes), name)


def test_lane_masks(driver):
    lanes = np.arange(driver.lanes)
    assert_identical(driver("lane_numbers", lanes * 0), lanes)
    counts = np.arange(driver.lanes + 1)
    assert_identical(driver("first_lanes", counts.repeat(driver.lanes)), (lanes < counts[:, None]).ravel())
    for offset in (0, 2**32, -(2**32)):
        picks = np.arange(-2, driver.lanes + 2)
        expected = (lanes == picks[:, None] + offset).ravel()
        assert_identical(driver("lane_is", picks.repeat(driver.lanes), offset), expected)
    one_or_none = np.eye(driver.lanes + 1, driver.lanes)
    assert_identical(driver("any", one_or_none), one_or_none.any(axis=1).repeat(driver.lanes))


# Maths

EXACT = {
    "abs": lambda x, y: np.abs(x),
    "sign": lambda x, y: np.where(x == 0, x, np.sign(x)),
    "sqrt": lambda x, y: np.sqrt(x),
    "rsqrt": lambda x, y: 1 / np.sqrt(x),
    "floor": lambda x, y: np.floor(x),
    "round": lambda x, y: np.rint(x),
    "copysign": np.copysign,
    "div": np.divide,
    "maximum": lambda x, y: np.where(x == y, x, np.maximum(x, y)),
    "minimum": lambda x, y: np.where(x == y, x, np.minimum(x, y)),
    "zero_where_zero": lambda x, y: np.where((y == 0) & ~np.isnan(x), 0, x),
    "logic": lambda x, y: np.where((x < y) & ~(x < 0) | (y == 0), x, y),
}


def test_exact_steps_match_numpy(driver):
    random = bit_patterns(driver.real, 8192).reshape(2, -1)
    x, y = np.concatenate([all_pairs(edges(driver.real)), random], axis=1)
    for name, function in EXACT.items():
        assert_identical(driver(name, x, y), function(x, y), name)


def bounded(function, limit):
    """Beyond the limit the function has reached its own, and mpmath would take long to say so."""
    return lambda x: function(max(-limit, min(x, limit)))


ndtr = bounded(mpmath.ncdf, 60)
exp = bounded(mpmath.exp, 2000)

# name: (reference, lowest argument, highest argument, error limit in ULP)
APPROXIMATE = {
    "exp": (exp, -np.inf, np.inf, 1.3),
    "expm1": (bounded(mpmath.expm1, 2000), -np.inf, np.inf, 2),
    "exp_negative": (exp, -np.inf, 1, 1.3),
    "expm1_negative": (bounded(mpmath.expm1, 2000), -np.inf, 1, 2),
    "log": (mpmath.log, 0, np.inf, 1.6),
    "log1p": (mpmath.log1p, -1, np.inf, 2),
    "log1p_unit": (mpmath.log1p, 0, 1, 1.6),
    "sin": (mpmath.sin, -np.inf, np.inf, 1.5),
    "cos": (mpmath.cos, -np.inf, np.inf, 1.5),
    "exp2": (bounded(lambda x: mpmath.power(2, x), 3000), -np.inf, np.inf, 1.3),
    "log2": (lambda x: mpmath.log(x, 2), 0, np.inf, 2),
    "log10": (mpmath.log10, 0, np.inf, 2.3),
    "lgamma": (mpmath.loggamma, 0, np.inf, 5.5),
    "digamma": (mpmath.digamma, 0, np.inf, 5.5),
    "log_ndtr": (lambda x: mpmath.log(mpmath.ncdf(x)) if x < 0 else mpmath.log1p(-ndtr(-x)), -1e6, np.inf, 5),
    "log_ndtr_derivative": (lambda x: mpmath.npdf(x) / mpmath.ncdf(x), -1e6, 60, 5),
    "erf": (bounded(mpmath.erf, 40), -np.inf, np.inf, 1.6),
    "erfc": (bounded(mpmath.erfc, 40), -np.inf, np.inf, 5.5),
    "normal_density": (bounded(mpmath.npdf, 60), 0, np.inf, 1.6),
    "normal_tail": (lambda a: ndtr(-a), 0, np.inf, 5.5),
    "sigmoid": (lambda x: 1 / (1 + exp(-x)), -np.inf, np.inf, 4),
    "tanh": (bounded(mpmath.tanh, 60), -np.inf, np.inf, 3),
    "softplus": (lambda x: max(x, 0) + mpmath.log1p(exp(-abs(x))), -np.inf, np.inf, 2.5),
    "gelu": (lambda x: x * ndtr(x) if x > -60 else 0, -np.inf, np.inf, 6),
}
MAY_FLUSH = {"exp", "exp_negative", "erfc", "normal_density", "normal_tail", "sigmoid", "softplus", "gelu"}
MAY_FLUSH |= {"log_ndtr", "log_ndtr_derivative"}


def in_two_parts(function, *arguments):
    """The exact results, as float64 and what that leaves over."""
    with mpmath.workprec(90):
        rows = zip(*(argument.tolist() for argument in arguments), strict=True)
        exact = [function(*map(mpmath.mpf, row)) for row in rows]
        return np.array([(float(value), float(value - float(value))) for value in exact]).T


def ulp_errors(actual, exact, least=0.0):
    """Below `least`, one unit is `least` itself."""
    high, low = exact
    nearest = high.astype(actual.dtype)
    unit = np.where(np.abs(high) < least, least, np.spacing(np.abs(np.nextafter(nearest, 0 * nearest))))
    errors = np.abs(actual - high - low) / unit
    return np.where(np.isinf(nearest), np.where(actual == nearest, 0, np.inf), errors)


@cache
def sample(name, dtype):
    function, low, high, _ = APPROXIMATE[name]
    random = np.random.default_rng(3)
    overflow = np.log(finfo(dtype).max)
    spans = [random.uniform(-size, size, 500) for size in (1, 4, 40, 1.05 * overflow)]
    near = [1 + random.normal(0, 1e-3, 50), overflow + np.spacing(overflow) * np.arange(-3, 4)]
    near += [np.pi / 2 * np.rint(2 ** random.uniform(0, 45, 300))]
    x = np.concatenate([*spans, *near, bit_patterns(dtype, 500), edges(dtype)]).astype(dtype)
    x = x[(x > low) & (x <= high) & np.isfinite(x)]
    return x, in_two_parts(function, x)


def test_approximations_stay_within_their_error_limits(driver):
    for name, (_, _, _, limit) in APPROXIMATE.items():
        x, exact = sample(name, driver.real)
        least = 64 * float(finfo(driver.real).tiny) if name in MAY_FLUSH else 0.0
        errors = ulp_errors(driver(name, x), exact, least)
        assert np.max(errors) <= limit, f"{name}({x[np.argmax(errors)]!r})"


# The results at -inf, -0, 0 and inf. None stands outside the domain.
LIMITS = {
    "exp": [0, 1, 1, np.inf],
    "expm1": [-1, -0.0, 0, np.inf],
    "exp_negative": [0, 1, 1, None],
    "expm1_negative": [-1, -0.0, 0, None],
    "log": [np.nan, -np.inf, -np.inf, np.inf],
    "log1p": [np.nan, -0.0, 0, np.inf],
    "log1p_unit": [None, -0.0, 0, None],
    "sin": [np.nan, -0.0, 0, np.nan],
    "cos": [np.nan, 1, 1, np.nan],
    "exp2": [0, 1, 1, np.inf],
    "log2": [np.nan, -np.inf, -np.inf, np.inf],
    "log10": [np.nan, -np.inf, -np.inf, np.inf],
    "lgamma": [np.inf] * 4,
    "digamma": [np.nan, np.inf, -np.inf, np.inf],
    "log_ndtr": [-np.inf, None, None, -0.0],
    "log_ndtr_derivative": [np.inf, None, None, 0],
    "erf": [-1, -0.0, 0, 1],
    "erfc": [2, 1, 1, 0],
    "normal_density": [None, None, None, 0],
    "normal_tail": [None, 0.5, 0.5, 0],
    "sigmoid": [0, 0.5, 0.5, 1],
    "tanh": [-1, -0.0, 0, 1],
    "gelu": [0, -0.0, 0, np.inf],
}


def test_zeros_infinities_and_nan(driver):
    infinity = np.array([np.inf, -np.inf], driver.real).view(f"u{driver.real.itemsize}")
    nans = np.concatenate([infinity + payload for payload in (1, 127, 1023, 2**22 + 255)]).view(driver.real)
    for name, results in LIMITS.items():
        cases = zip([-np.inf, -0.0, 0, np.inf], results, strict=True)
        x, expected = np.array([case for case in cases if case[1] is not None]).T
        assert_identical(driver(name, x), expected, name)
        assert np.isnan(driver(name, nans)).all(), name
    assert_identical(driver("log", [1, -1]), [0, np.nan])
    assert_identical(driver("log1p", [-1, -2]), [-np.inf, np.nan])


def test_subnormal_arguments_are_not_flushed(driver):
    x = finfo(driver.real).smallest_subnormal * np.array([1, 3, 12345, -1, -7], driver.real)
    for name in ("expm1", "expm1_negative", "log1p", "sin", "tanh"):
        assert_identical(driver(name, x), x, name)


def test_powers_of_two_and_ten_are_exact(driver):
    limits = finfo(driver.real)
    whole = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    assert_identical(driver("exp2", whole), np.ldexp(1.0, whole))
    assert_identical(driver("log2", np.ldexp(1.0, whole)), whole)
    decades = range(int(np.log10(limits.max)) + 1)
    assert_identical(driver("log10", [float(10**n) for n in decades]), decades)


def test_remainders_and_quotients_are_numpys(driver):
    ordinary = np.random.default_rng(4).normal(0, [[100], [1]], (2, 2000)).astype(driver.real)
    random = bit_patterns(driver.real, 4096).reshape(2, -1)
    x, y = np.concatenate([all_pairs(edges(driver.real)), ordinary, ordinary.round(1), random], axis=1)
    assert_identical(driver("mod", x, y), x % y)
    actual, expected = driver("floor_divide", x, y), x // y
    rounds = (np.abs(expected) > 2.0 ** (finfo(driver.real).nmant - 2)) & np.isfinite(expected)
    assert_identical(actual[~rounds], expected[~rounds])
    np.testing.assert_array_max_ulp(actual[rounds], expected[rounds], 2)


def test_atan2_is_right_in_every_quadrant(driver):
    y, x = all_pairs(edges(driver.real))
    special = ~np.isfinite(np.maximum(abs(x), abs(y))) | (x == 0) | (y == 0)
    expected = np.arctan2(y, x, dtype=np.float64).astype(driver.real)
    assert_identical(driver("atan2", y, x)[special], expected[special])
    y, x = np.random.default_rng(5).normal(size=(2, 1000)).astype(driver.real)
    assert ulp_errors(driver("atan2", y, x), in_two_parts(mpmath.atan2, y, x)).max() <= 2.3


@cache
def negative_sample(name, dtype):
    """Arguments, exact results, and the ULP that a move of each argument by 4 ULP changes."""
    random = np.random.default_rng(6)
    flat = [random.normal(centre, 0.01, 40) for centre in (-0.504, -1.573, -2.611, -3.635, -4.653)]
    x = np.concatenate([random.uniform(-6, 0, 200), -(2 ** random.uniform(-30, 14, 100)), *flat]).astype(
        dtype
    )
    function = {"lgamma": lambda x: mpmath.loggamma(x).real, "digamma": mpmath.digamma}[name]
    exact, moved = in_two_parts(function, x), in_two_parts(function, x + 4 * np.spacing(x))
    return x, exact, np.abs((moved - exact).sum(0) / np.spacing(exact[0].astype(dtype)))


def test_gamma_functions_hold_for_negative_arguments(driver):
    for name in ("lgamma", "digamma"):
        x, exact, allowance = negative_sample(name, driver.real)
        assert (ulp_errors(driver(name, x), exact) <= 8 + allowance).all(), name
    poles = [-1, -2, -3, -1e30]
    assert_identical(driver("lgamma", [*poles, 1, 2]), [np.inf] * 4 + [0, 0])
    assert np.isnan(driver("digamma", poles)).all()


def test_gamma_functions_keep_their_digits_beside_their_zeros(driver):
    lgamma = [1, 2, -2.4570247382208006, -2.7476826467274127]
    cases = [("lgamma", lambda x: mpmath.loggamma(x).real, lgamma)]
    for name, function, zeros in [
        *cases,
        ("digamma", mpmath.extraprec(60)(mpmath.digamma), [1.4616321449683623]),
    ]:
        zeros = np.array(zeros, driver.real)
        x = (zeros + np.spacing(zeros) * np.array([[-99], [-1], [1], [99]], driver.real)).ravel()
        assert ulp_errors(driver(name, x), in_two_parts(function, x)).max() <= 6, name


def test_pow_has_the_special_cases_of_c(driver):
    x, y = all_pairs(edges(driver.real))
    expected = np.array([a**b for a, b in zip(x, y, strict=True)])  # NumPy's array loops are not always C's
    special = ~np.isfinite(expected) | (expected == 0) | (np.abs(x) == 1) | (y == 0)
    actual = driver("pow", x, y)
    assert_identical(actual[special], expected[special])
    tolerance = finfo(driver.real)
    np.testing.assert_allclose(actual, expected, rtol=7 * tolerance.eps, atol=tolerance.smallest_subnormal)


def test_pow_multiplies_for_the_first_three_powers(driver):
    x = np.random.default_rng(4).normal(size=256).astype(driver.real)
    for y, expected in [(1, x), (2, x * x), (3, x * x * x)]:
        assert_identical(driver("pow", x, y), expected)
        beside_other_powers = driver("pow", x, np.resize([y, 0.3], x.size))
        assert_identical(beside_other_powers[::2], expected[::2])


@cache
def pow_sample(dtype):
    random = np.random.default_rng(5)
    y = np.concatenate([random.uniform(-size, size, 500) for size in (1, 4, 100)])
    octaves = random.uniform(finfo(dtype).minexp - 20, finfo(dtype).maxexp - 1, y.size)
    x = np.exp2(octaves / np.where(np.abs(y) > 1, y, 1)).astype(dtype)
    x, y = x[np.isfinite(x)], y[np.isfinite(x)].astype(dtype)
    return x, y, in_two_parts(mpmath.power, x, y)


def test_the_error_of_pow_does_not_grow_with_the_base(driver):
    x, y, exact = pow_sample(driver.real)
    assert np.max(ulp_errors(driver("pow", x, y), exact) - np.abs(y)) <= 2


def test_targets_with_fma_give_the_same_bits(build, target, real):
    on_x86 = platform.machine() == "x86_64"
    standard = "g++ avx2" if on_x86 else "g++ baseline"
    if target == standard or (on_x86 and target.endswith("baseline") and target != "cross baseline"):
        pytest.skip("the standard itself, or a target without fma")
    ours, theirs = build(target, real), build(standard, real)
    for name in APPROXIMATE:
        x = sample(name, ours.real)[0]
        x = x[np.abs(x) < 1e5]  # huge angles go to the C library
        assert_identical(ours(name, x), theirs(name, x), name)
    x, y, _ = pow_sample(ours.real)
    assert_identical(ours("pow", x, y), theirs("pow", x, y))


@pytest.mark.slow
def test_the_coefficients_are_those_that_the_script_fits():
    subprocess.run([sys.executable, ROOT / "tool/fit_coefficients.py", "--check"], check=True)
