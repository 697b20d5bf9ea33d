"""Functions that need only single precision: the power that sizes a step, a normal sample's logarithm, softplus."""

import functools
import math
from collections.abc import Callable

import numpy as np

from .code import table_text
from .elementary import absolute, at_ends_of_log, exponential, fma, polynomial, power_of_two, rounded, split, within
from .values import Value, bitcast, equal, put, select


def _fitted(fn: Callable[[np.ndarray], np.ndarray], degree: int, low: float, high: float) -> list[float]:
    fit = np.polynomial.Chebyshev.interpolate(fn, degree, (low, high))
    return fit.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()


_LOG2_OVER_F = _fitted(lambda f: np.log2(1 + f) / f, 7, math.sqrt(0.5) - 1, math.sqrt(2) - 1)
_LOG_OVER_F = _fitted(lambda f: np.log1p(f) / f, 9, math.sqrt(0.5) - 1, math.sqrt(2) - 1)
_LOG1P_OVER_X = _fitted(lambda x: np.log1p(x + 0.5) / (x + 0.5), 9, -0.5, 0.5)
_EXP2 = [1, *_fitted(lambda r: (2**r - 1) / r, 5, -0.5, 0.5)]


def single_log(x: Value) -> Value:
    """Of a positive number."""
    e, f = split(x)
    return fma(f, polynomial(f, _LOG_OVER_F), e * math.log(2))


def softplus_rest(x: Value) -> Value:
    """log(1 + exp(−|x|)) in float32. Below the least normal number, the power of two is zero."""
    n, p = exponential(within(-absolute(x), -88, 0))
    scale = power_of_two(n, x.dtype)
    small = fma(p, scale, scale)
    return small * polynomial(small - 0.5, _LOG1P_OVER_X)


@functools.lru_cache(64)
def _power_tables(y: float, dtype: np.dtype) -> tuple[np.ndarray, list[float]]:
    """The power of 2ᵉ for each exponent that a float can have, and a polynomial in its significand less 1.5."""
    most = np.finfo(dtype).maxexp
    binades = np.r_[0, 2.0 ** np.arange(2 - most, most), np.inf]
    return (binades**y).astype(dtype), _fitted(lambda f: (1.5 + f) ** y, 7, -0.5, 0.5)


def _known_power(x: Value, y: float) -> Value:
    (powers, series), limits = _power_tables(y, x.dtype), np.finfo(x.dtype)
    bits, one = bitcast(x, f"u{x.dtype.itemsize}"), (limits.maxexp - 1) << limits.nmant
    significand = bitcast(bits & ((1 << limits.nmant) - 1) | one, x.dtype)
    name = f"@powers.{x.dtype}.{np.float64(y).tobytes().hex()}"
    x.code.declare(table_text(name, powers.tobytes()))
    place = x.code.shared(f"getelementptr {x.type}, ptr {name}, {((bits << 1) >> (limits.nmant + 1)).typed}")
    scale = put(x.code, f"load {x.type}, ptr {place}", x.dtype, 1)
    return select(equal(x, x), scale, x) * polynomial(significand - 1.5, series)


def single_power(x: Value, y: Value) -> Value:
    """Of `x` ≥ 0, to about 1e-6. It lies on the path from each step to the next, so it has no division and no call."""
    if x.width == 1 and y.known is not None and 0 < abs(y.known) <= 1:
        return _known_power(x, y.known)
    (e, f), most = split(x), np.finfo(x.dtype).maxexp
    exponent = within(y * at_ends_of_log(x, fma(f, polynomial(f, _LOG2_OVER_F), e)), 1 - most, most)
    whole, n = rounded(exponent, 1)
    return select(equal(y, 0), 1, polynomial(exponent - whole, _EXP2) * power_of_two(n, x.dtype))
