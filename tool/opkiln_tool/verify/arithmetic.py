"""The number systems that a reference is taken in. Both work on NumPy arrays and follow IEEE at the edges."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import mpmath
import numpy as np

Array = Any

_ELEMENTARY = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "cosh", "tanh", "floor", "rint")
_PI = "3.14159265358979323846264338327950288"


class Arithmetic:
    """`+ - *`, `abs` and comparisons are the arrays' own. The other functions are attributes."""

    pi: Array
    exp: Callable[[Array], Array]
    sqrt: Callable[[Array], Array]
    div: Callable[[Array, Array], Array]
    pow: Callable[[Array, Array], Array]

    def cast(self, values: Array) -> Array:
        raise NotImplementedError

    def rounded(self, values: Array) -> Array:
        """The result of one step."""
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
    """One of NumPy's own float types."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = np.dtype(dtype)
        self.pi = self.cast(np.longdouble(_PI))
        self.div, self.pow = np.divide, np.power
        vars(self).update({name: getattr(np, name) for name in _ELEMENTARY})

    def cast(self, values: Array) -> Array:
        return np.asarray(values, self.dtype)

    def erf(self, x: Array) -> Array:
        return self._each(math.erf, x)

    def erfc(self, x: Array) -> Array:
        return self._each(math.erfc, x)

    def ndtr(self, x: Array) -> Array:
        return self.cast(0.5) * self._each(math.erfc, np.asarray(x, np.float64) * -math.sqrt(0.5))

    def _each(self, function: Callable[[float], float], x: Array) -> Array:
        numbers = np.asarray(x, np.float64)
        return self.cast(list(map(function, numbers.ravel().tolist()))).reshape(numbers.shape)


class Shaken(Machine):
    """float64 with every step a few ULP off. Where that moves a result far, the formula has cancelled."""

    def __init__(self) -> None:
        super().__init__(np.float64)
        self._random = np.random.default_rng(0)

    def rounded(self, values: Array) -> Array:
        return values * (1 + 2.0**-52 * self._random.integers(-8, 9, np.shape(values), np.int8))


class Precise(Arithmetic):
    """mpmath's numbers, which neither overflow nor underflow, in arrays of objects."""

    def __init__(self, bits: int) -> None:
        self._mp = mp = mpmath.mp.clone()
        mp.prec = bits
        self._convert = np.frompyfunc(mp.convert, 1, 1)
        self.pi = np.full(1, +mp.pi, object)
        # Past these a result is its limit to any number of digits, and mpmath would work on without end.
        self._vast, far = mp.ldexp(1, 1300), mp.ldexp(1, 32)
        inf, nan, root_2 = mp.inf, mp.nan, mp.sqrt(2)

        def saturating(function: Any, bound: Any, below: Any, above: Any) -> Callable[[Any], Any]:
            return lambda x: below if x < -bound else above if x > bound else function(x)

        erfc = saturating(mp.erfc, far, 2, 0)
        self._exp = saturating(mp.exp, self._vast, 0, inf)
        functions = {
            "sqrt": lambda x: nan if x < 0 else mp.sqrt(x),
            "exp": self._exp,
            "expm1": saturating(mp.expm1, self._vast, -1, inf),
            "log": lambda x: nan if x < 0 else mp.log(x),
            "log1p": lambda x: nan if x < -1 else mp.log1p(x),
            "sin": saturating(mp.sin, self._vast, nan, nan),
            "cos": saturating(mp.cos, self._vast, nan, nan),
            "cosh": saturating(mp.cosh, self._vast, inf, inf),
            "tanh": saturating(mp.tanh, far, -1, 1),
            "floor": mp.floor,
            "rint": mp.nint,
            "erf": saturating(mp.erf, far, -1, 1),
            "erfc": erfc,
            "ndtr": lambda x: erfc(-x / root_2) * 0.5,
        }
        vars(self).update({name: self._lift(function, 1) for name, function in functions.items()})
        self.div = self._lift(lambda a, b: a / b if b else a * inf, 2)
        self.pow = self._lift(self._power, 2)

    def cast(self, values: Array) -> Array:
        return self._convert(np.atleast_1d(values))

    def _lift(self, function: Callable[..., Any], count: int) -> Callable[..., Array]:
        mp = self._mp

        def each(*numbers: Any) -> Any:
            numbers = tuple(map(mp.convert, numbers))
            return mp.nan if count == 1 and mp.isnan(numbers[0]) else mp.convert(function(*numbers))

        lifted: Callable[..., Array] = np.frompyfunc(each, count, 1)
        return lifted

    def _power(self, base: Any, exponent: Any) -> Any:
        mp = self._mp
        if not (base and mp.isfinite(base) and mp.isfinite(exponent)):
            return float(np.power(float(base), float(exponent)))
        if mp.isint(exponent) and abs(exponent) < 2**16:
            return base ** int(exponent)
        if base < 0 and not mp.isint(exponent):
            return mp.nan
        size = self._exp(exponent * mp.log(abs(base)))
        return -size if base < 0 and not mp.isint(exponent / 2) else size


@cache
def precise(bits: int) -> Precise:
    return Precise(bits)
