"""The number systems that a reference is taken in. Both work on NumPy arrays and follow IEEE at the edges."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from opkiln_runtime import scalars

Array = Any

# From 2 to this power on, a function is its limit to any number of digits, and mpmath would not finish.
_SATURATES = dict.fromkeys(["exp", "expm1", "sin", "cos", "sinh", "cosh", "digamma", "trigamma"], 1300)
_SATURATES |= dict.fromkeys(["tanh", "erf", "erfc", "ndtr"], 32)
_PI = "3.14159265358979323846264338327950288"


class Arithmetic:
    """`+ - *`, `abs` and comparisons are the arrays' own. The other functions are found by name."""

    pi: Array

    def __getattr__(self, name: str) -> Callable[..., Array]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = vars(self)[name] = self._find(name)
        return function

    def _find(self, name: str) -> Callable[..., Array]:
        raise NotImplementedError

    def cast(self, values: Array) -> Array:
        raise NotImplementedError

    def rounded(self, values: Array, roundings: int = 1) -> Array:
        """The result of one step, which a kernel takes with the error of so many roundings."""
        return values

    def where(self, condition: Array, taken: Array, otherwise: Array) -> Array:
        return np.where(condition, self.cast(taken), self.cast(otherwise))

    def isnan(self, x: Array) -> Array:
        return x != x

    def sign(self, x: Array) -> Array:
        return self.where(x > 0, 1, self.where(x < 0, -1, x))

    def split(self, values: Array) -> tuple[Array, Array]:
        """Each number as the nearest float64 and what that leaves over."""
        high = values.astype(np.float64)
        low = (values - self.cast(high)).astype(np.float64)
        return high, np.where(np.isfinite(high), low, 0)


class Machine(Arithmetic):
    """One of NumPy's own float types. The functions are NumPy's, or else the runtime's on numbers."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = np.dtype(dtype)
        self.pi = self.cast(np.longdouble(_PI))

    def cast(self, values: Array) -> Array:
        return np.asarray(values, self.dtype)

    def _find(self, name: str) -> Callable[..., Array]:
        return getattr(np, "divide" if name == "div" else name, None) or partial(
            self._each, getattr(scalars, name)
        )

    def trigamma(self, x: Array) -> Array:
        """The sum of 1 / (x + k) ** 2 over all k >= 0, with Euler and Maclaurin's remainder from 64 on."""
        x = np.asarray(x, np.float64)
        start = np.where(x < 0, 1 - x, x)
        u = 1 / (start + 64)
        total = sum((start + k) ** -2 for k in range(64)) + u + u**2 / 2 + u**3 / 6 - u**5 / 30 + u**7 / 42
        return self.cast(np.where(x < 0, (np.pi / np.sin(np.pi * (x - np.rint(x)))) ** 2 - total, total))

    def _each(self, function: Callable[[float], float], x: Array) -> Array:
        numbers = np.asarray(x, np.float64)
        return self.cast(list(map(function, numbers.ravel().tolist()))).reshape(numbers.shape)


class Perturbed(Machine):
    """float64 with every step a little off. Where that moves a result far, the formula has cancelled."""

    def __init__(self, error: float) -> None:
        """Each rounding is from half this relative error to all of it, in either direction."""
        super().__init__(np.float64)
        self._errors = error * np.outer([-1, 1], np.linspace(0.5, 1, 8)).ravel()
        self._random = np.random.default_rng(0)

    def rounded(self, values: Array, roundings: int = 1) -> Array:
        chosen = self._random.integers(0, len(self._errors), np.shape(values), np.uint8)
        return values * (1 + roundings * self._errors)[chosen]


class Precise(Arithmetic):
    """mpmath's numbers, which neither overflow nor underflow, in arrays of objects."""

    def __init__(self, bits: int) -> None:
        import mpmath

        self._mp = mp = mpmath.mp.clone()
        mp.prec = bits
        self._convert = np.frompyfunc(mp.convert, 1, 1)
        self.pi = np.full(1, +mp.pi, object)
        self.div = self._lift(lambda a, b: a / b if b else a * mp.inf)
        self.pow = self._lift(self._power)

    def cast(self, values: Array) -> Array:
        return self._convert(np.atleast_1d(values))

    def _find(self, name: str) -> Callable[..., Array]:
        """mpmath's function, which is NaN off the real line, and float64's at infinities and poles."""
        mp = self._mp
        function = self._not_in_mpmath().get(name) or getattr(mp, name)
        bound = mp.ldexp(1, _SATURATES[name]) if name in _SATURATES else mp.inf
        at_edge = getattr(Machine(np.float64), name)

        def real(*numbers: Any) -> Any:
            if all(abs(x) < bound for x in numbers):
                with suppress(ValueError, ZeroDivisionError):
                    value = function(*numbers)
                    return mp.nan if value.imag else value.real
            with np.errstate(all="ignore"):
                return float(at_edge(*map(float, numbers)))

        return self._lift(real)

    def _not_in_mpmath(self) -> dict[str, Callable[..., Any]]:
        mp, root_2 = self._mp, self._mp.sqrt(2)

        def mod(a: Any, b: Any) -> Any:
            # The exact remainder takes as many bits as the quotient has.
            return a % b if mp.mag(a / b) < 2**14 else mp.nan

        return {
            "rint": mp.nint,
            "ndtr": lambda x: mp.erfc(-x / root_2) / 2,
            "lgamma": lambda x: mp.loggamma(x).real,
            "trigamma": lambda x: mp.psi(1, x) if x > 0 else (mp.pi / mp.sinpi(x)) ** 2 - mp.psi(1, 1 - x),
            "mod": mod,
            "floor_divide": lambda a, b: mp.floor(mp.fdiv(a, b, rounding="f")),
        }

    def _lift(self, function: Callable[..., Any]) -> Callable[..., Array]:
        convert = self._mp.convert

        def each(*numbers: Any) -> Any:
            return convert(function(*map(convert, numbers)))

        return lambda *arrays: np.frompyfunc(each, len(arrays), 1)(*arrays)

    def _power(self, base: Any, exponent: Any) -> Any:
        mp = self._mp
        if not (base and mp.isfinite(base) and mp.isfinite(exponent)):
            return float(np.power(float(base), float(exponent)))
        if mp.isint(exponent) and abs(exponent) < 2**16:
            return base ** int(exponent)
        if base < 0 and not mp.isint(exponent):
            return mp.nan
        size = self.exp(exponent * mp.log(abs(base)))
        return -size if base < 0 and not mp.isint(exponent / 2) else size


@cache
def precise(bits: int) -> Precise:
    return Precise(bits)
