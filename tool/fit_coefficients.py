"""Fits the approximations of the kernel maths and writes them to include/coefficients.h.

Run it with no arguments to rewrite the header, or with --check to compare and write nothing.
"""

import argparse
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mpmath import mp, mpf

HEADER = Path(__file__).parents[1] / "runtime/opkiln_runtime/core/backends/include/coefficients.h"
WORKING_DIGITS = 90  # the normal equations square a condition number that reaches 1e25
NODES = 120
DIP = 2.8125  # lgamma has its first two negative zeros between -DIP and -2.375

Curve = Callable[[mpf], mpf]


@dataclass(frozen=True)
class Precision:
    """A floating-point format."""

    name: str
    bits: int
    exponent_bits: int

    def round(self, value: mpf) -> mpf:
        with mp.workprec(self.bits):
            return +value

    def shorten(self, value: mpf) -> mpf:
        """Rounds so coarsely that any exponent times the result, plus another such result, is exact."""
        grid = 2 ** (self.bits - self.exponent_bits)
        return mp.nint(value * grid) / grid

    def literal(self, value: mpf) -> str:
        return f"{float(self.round(value)):.9g}" if self.bits == 24 else repr(float(value))


@dataclass(frozen=True)
class Problem:
    """Approximate `target` on [low, high] by P/Q with Q(0) = 1, so that `weight * error` is least."""

    name: str
    meaning: str
    target: Curve
    weight: Curve
    low: mpf
    high: mpf
    top_terms: int
    bottom_terms: int = 1
    at_zero: mpf | None = None
    crowding: int = 1  # the nodes are raised to this power, for a curve that bends mostly near 0


def hazard(a: mpf) -> mpf:
    return mp.npdf(a) / mp.ncdf(-a)


def erfc_hazard(a: mpf) -> mpf:
    return mp.exp(-a * a) / mp.sqrt(mp.pi) / mp.erfc(a)


def atanh_rest(z: mpf) -> mpf:
    s = mp.sqrt(z)
    return 2 * (mp.atanh(s) - s) / s**3


def stirling_rest(z: mpf) -> mpf:
    t = 1 / mp.sqrt(z)
    return t * (mp.loggamma(1 + t) - (t + 0.5) * mp.log(t) + t - mp.log(2 * mp.pi) / 2)


def digamma_rest(z: mpf) -> mpf:
    t = 1 / mp.sqrt(z)
    return (mp.digamma(1 + t) - mp.log(t) - 0.5 / t) / z


@cache
def roots() -> dict[str, mpf]:
    """The t at which digamma(1 + t) is 0, and the two at which lgamma(t - 2.8125) is."""

    def lgamma_root(near: float) -> mpf:
        return mp.findroot(lambda x: mp.gamma(x) + 1, (near, near + 0.001)) + DIP

    return {
        "DIGAMMA_ROOT": mp.findroot(mp.digamma, 1.46) - 1,
        "LGAMMA_LEFT_ROOT": lgamma_root(-2.748),
        "LGAMMA_RIGHT_ROOT": lgamma_root(-2.457),
    }


def lgamma_dip(t: mpf) -> mpf:
    zeros = (t - roots()["LGAMMA_LEFT_ROOT"]) * (t - roots()["LGAMMA_RIGHT_ROOT"])
    return mp.log(-mp.gamma(t - DIP)) / zeros


def problems(precision: Precision) -> list[Problem]:
    """Each weight turns an error of the fitted part into a relative error of the whole function."""

    def pick(single: float, double: float) -> float:
        return single if precision.bits == 24 else double

    def terms(single: int, double: int) -> int:
        return int(pick(single, double))

    def fraction(name: str, meaning: str, target: Curve, high: float, single: int, double: int) -> Problem:
        """A fraction that is the whole function, but for exact factors."""
        count = terms(single, double)
        return Problem(name, meaning, target, lambda x: 1 / abs(target(x)), zero, mpf(high), count, count)

    zero = mpf(0)
    # A hazard at 0 must round the way that the kernels' bell curve does, or erfc(0) misses 1 and ndtr(0)
    # misses 1/2. Two of the four lie close to a tie, and there the kernels land below it.
    nudge = mpf(2) ** -precision.bits / 10
    return [
        Problem(
            "exp_rest",
            "(expm1(x) - x) / x^2",
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: abs(r * r / mp.expm1(r)),
            mpf("-0.3467"),
            mpf("0.3467"),
            terms(5, 11),
        ),
        Problem(
            "log_rest",
            "2 (atanh(s) - s) / s^3 at x = s^2",
            atanh_rest,
            lambda z: z / 2,
            zero,
            mpf("0.0295"),
            terms(3, 7),
        ),
        Problem(
            "log_rest_wide",
            "2 (atanh(s) - s) / s^3 at x = s^2",
            atanh_rest,
            lambda z: z / 2,
            zero,
            mpf("0.1112"),
            terms(4, 10),
        ),
        Problem(
            "sin_rest",
            "(sin(r) - r) / r^3 at x = r^2",
            lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z,
            lambda z: z,
            zero,
            mpf("0.63"),
            terms(3, 6),
        ),
        Problem(
            "cos_rest",
            "(cos(r) - 1) / r^2 at x = r^2",
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.cos(mp.sqrt(z)),
            zero,
            mpf("0.63"),
            terms(4, 7),
        ),
        Problem(
            "erf_rest",
            "erf(r) / r - 1 at x = r^2",
            lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
            lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
            zero,
            mpf(1),
            terms(7, 12),
        ),
        Problem(
            "normal_hazard",
            "density(x) / tail(x) - x",
            lambda a: hazard(a) - a,
            lambda a: 1 / hazard(a),
            zero,
            mpf(pick(13.2, 37.7)),
            terms(4, 10),
            terms(5, 11),
            at_zero=hazard(zero) - nudge,
            crowding=2,
        ),
        Problem(
            "erfc_hazard",
            "exp(-x^2) / (sqrt(pi) erfc(x)) - x",
            lambda a: erfc_hazard(a) - a,
            lambda a: 1 / erfc_hazard(a),
            zero,
            mpf(pick(9.4, 26.7)),
            terms(4, 10),
            terms(5, 11),
            at_zero=erfc_hazard(zero) - nudge,
            crowding=2,
        ),
        Problem(
            "atan_rest",
            "(atan(r) - r) / r^3 at x = r^2",
            lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
            lambda z: z * mp.sqrt(z) / mp.atan(mp.sqrt(z)),
            zero,
            mpf(1),
            terms(3, 6),
            terms(3, 7),
        ),
        Problem(
            "sin_pi_rest",
            "(sin(pi r) / pi - r) / r^3 at x = r^2",
            lambda z: (mp.sincpi(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.sincpi(mp.sqrt(z)),
            zero,
            mpf("0.25"),
            terms(4, 8),
        ),
        fraction(
            "lgamma_near", "lgamma(1 + x) / (x (x - 1))", lambda t: mp.loggamma(1 + t) / t / (t - 1), 3, 5, 9
        ),
        fraction("lgamma_dip", f"lgamma(x - {DIP}) over its two zeros", lgamma_dip, 0.4375, 5, 10),
        Problem(
            "stirling_rest",
            "t (lgamma(1 + t) - (t + 1/2) log(t) + t - log(2 pi) / 2) at x = 1 / t^2",
            stirling_rest,
            lambda z: mp.sqrt(z) / mp.loggamma(1 + 1 / mp.sqrt(z)),
            zero,
            mpf("0.1112"),
            terms(2, 5),
            terms(2, 5),
        ),
        fraction(
            "digamma_near",
            "digamma(1 + x) / (x - DIGAMMA_ROOT)",
            lambda t: mp.digamma(1 + t) / (t - roots()["DIGAMMA_ROOT"]),
            3,
            4,
            8,
        ),
        Problem(
            "digamma_rest",
            "t^2 (digamma(1 + t) - log(t) - 1 / (2 t)) at x = 1 / t^2",
            digamma_rest,
            lambda z: z / mp.digamma(1 + 1 / mp.sqrt(z)),
            zero,
            mpf("0.1112"),
            terms(2, 5),
            terms(3, 6),
        ),
    ]


def nodes(problem: Problem, count: int) -> list[mpf]:
    spread = [(1 - mp.cospi((i + mpf(0.5)) / count)) / 2 for i in range(count)]
    return [problem.low + (problem.high - problem.low) * t**problem.crowding for t in spread]


def split(problem: Problem, coefficients: list[mpf]) -> tuple[list[mpf], list[mpf]]:
    return coefficients[: problem.top_terms], [mpf(1), *coefficients[problem.top_terms :]]


def evaluate(coefficients: list[mpf], x: mpf) -> mpf:
    return mp.polyval(coefficients[::-1], x)


def least_squares(columns: list[list[mpf]], wanted: list[mpf], weights: list[mpf]) -> list[mpf]:
    weighted = [[w * value for w, value in zip(weights, column, strict=True)] for column in columns]
    gram = mp.matrix([[mp.fdot(left, right) for right in columns] for left in weighted])
    return list(mp.lu_solve(gram, [mp.fdot(left, wanted) for left in weighted]))


def fit(problem: Problem, precision: Precision) -> list[mpf]:
    """Lawson's reweighted least squares, which tends to the minimax fit.

    The coefficients are rounded one at a time, lowest power first, and the others are fitted again to
    make up for each rounding.
    """
    xs = nodes(problem, NODES)
    ys = [problem.target(x) for x in xs]
    weights = [problem.weight(x) for x in xs]
    # P - y (Q - 1) = y is linear in the coefficients; dividing by the last Q makes it the true error.
    columns = [[x**power for x in xs] for power in range(problem.top_terms)]
    powers = [*range(problem.top_terms), *range(1, problem.bottom_terms)]
    columns += [[-y * x**power for x, y in zip(xs, ys, strict=True)] for power in powers[len(columns) :]]
    free = sorted(range(len(columns)), key=powers.__getitem__)
    coefficients = [mpf(0)] * len(columns)
    rest, scales, emphasis = ys, weights, [mpf(1)] * NODES

    def refit(rounds: int) -> None:
        nonlocal scales, emphasis
        for _ in range(rounds):
            squared = [e * s * s for e, s in zip(emphasis, scales, strict=True)]
            for i, value in zip(free, least_squares([columns[i] for i in free], rest, squared), strict=True):
                coefficients[i] = value
            top, bottom = split(problem, coefficients)
            scales = [w / evaluate(bottom, x) for x, w in zip(xs, weights, strict=True)]
            errors = [
                abs(s * (evaluate(top, x) - y * evaluate(bottom, x)))
                for x, y, s in zip(xs, ys, scales, strict=True)
            ]
            total = mp.fdot(emphasis, errors)
            # The floor lets a node count again once rounding has moved the error's peaks.
            emphasis = [e * error / total + mpf("1e-4") for e, error in zip(emphasis, errors, strict=True)]

    def settle(value: mpf) -> None:
        nonlocal rest
        i = free.pop(0)
        coefficients[i] = precision.round(value)
        rest = [r - coefficients[i] * entry for r, entry in zip(rest, columns[i], strict=True)]

    if problem.at_zero is not None:
        settle(problem.at_zero)
    refit(16)
    while free:
        refit(4)
        settle(coefficients[free[0]])
    return coefficients


def worst_error(problem: Problem, top: list[mpf], bottom: list[mpf]) -> mpf:
    return max(
        abs(evaluate(top, x) / evaluate(bottom, x) - problem.target(x)) * problem.weight(x)
        for x in nodes(problem, 4 * NODES)
    )


def polynomial(name: str, coefficients: list[mpf], precision: Precision) -> list[str]:
    call = f"return horner(x, {', '.join(map(precision.literal, coefficients))});"
    lines = textwrap.wrap(call, 110, initial_indent="  ", subsequent_indent=" " * 16, break_on_hyphens=False)
    return [f"OK_FN F {name}(F x) {{", *lines, "}"]


def approximation(problem: Problem, precision: Precision) -> list[str]:
    top, bottom = split(problem, fit(problem, precision))
    error = float(worst_error(problem, top, bottom) * 2**precision.bits)
    span = f"[{float(problem.low):g}, {float(problem.high):g}]"
    lines = ["", f"// {problem.meaning} on {span}: {error:.3f}"]
    if problem.bottom_terms == 1:
        return lines + polynomial(problem.name, top, precision)
    lines += polynomial(f"{problem.name}_top", top, precision)
    return lines + polynomial(f"{problem.name}_bottom", bottom, precision)


def constants(precision: Precision) -> list[str]:
    """Constants in parts whose sum has more digits than one number holds."""
    lines = []
    for name, value in [
        ("LN2", mp.ln2),
        ("LOG10_2", mp.log10(2)),
        ("LOG_ROOT_PI", mp.log(mp.pi) / 2),
        ("LOG_ROOT_TWO_PI", mp.log(2 * mp.pi) / 2),
    ]:
        high = precision.shorten(value)
        low = precision.literal(value - high)
        lines.append(f"constexpr double {name}_HIGH = {float(high)!r}, {name}_LOW = {low};")
    for name, value in roots().items():
        low = precision.literal(value - precision.round(value))
        lines.append(f"constexpr double {name}_HIGH = {precision.literal(value)}, {name}_LOW = {low};")
    left = mp.pi / 2
    for part in ("HIGH", "MIDDLE", "LOW"):
        lines.append(f"constexpr double HALF_PI_{part} = {precision.literal(left)};")
        left -= precision.round(left)
    return lines


def section(precision: Precision) -> list[str]:
    fits = [line for problem in problems(precision) for line in approximation(problem, precision)]
    return ["", *constants(precision), *fits, ""]


def header() -> str:
    with mp.workdps(WORKING_DIGITS):
        double, single = section(Precision("double", 53, 11)), section(Precision("float", 24, 8))
    lines = [
        "// Written by tool/fit_coefficients.py; change that script, not this file.",
        "// Coefficients run from the lowest power up. The number after each range is the relative error",
        "// that the fit leaves in the whole function, in units of 2^-53 (double) or 2^-24 (float).",
        "#pragma once",
        "",
        '#include "maths/basics.h"',
        "",
        "namespace ok::detail {",
        "#if OK_DOUBLE",
        *double,
        "#else",
        *single,
        "#endif",
        "}  // namespace ok::detail",
    ]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit 1 if the header differs; write nothing")
    check = parser.parse_args().check
    text = header()
    if not check:
        HEADER.write_text(text, newline="\n")
    elif HEADER.read_text() != text:
        print(f"{HEADER} is stale; run tool/fit_coefficients.py", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
