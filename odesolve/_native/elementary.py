"""Elementary functions. LLVM would call libm once for each element of a vector, so vectors get their own.

They come from Taylor series after the usual reductions of range: Cody and Waite, Software Manual for the Elementary
Functions (1980). Each is within 4 ulps, and `pow` within 4 + |y log x| / 32.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from .code import Code
from .flow import any_lane, branch
from .target import SYMBOLS
from .values import (
    F32,
    F64,
    Element,
    Value,
    bitcast,
    call,
    cast,
    compare,
    equal,
    inserted,
    intrinsic,
    put,
    select,
    suffix,
    type_of,
    widened,
)

# A call spills every register, but more copies than these take too long to compile.
_MOST_INLINED = 32
_LOG_2 = Fraction("0.6931471805599453094172321214581765680755001343602552541206800")
_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529104874723")


def _pieces(exact: Fraction, dtype: np.dtype, count: int) -> list[float]:
    """Floats whose sum is nearly `exact`."""
    first = float(dtype.type(exact))
    return [first, *_pieces(exact - Fraction(first), dtype, count - 1)] if count else []


def outlined(name: str, fn: Callable[..., Value], *arguments: Value) -> Value:
    """`fn` on vectors, as a function of its own that is compiled once."""
    code, dtype, width = arguments[0].code, arguments[0].dtype, max(x.width for x in arguments)
    name, kind = f"{name}.{suffix(dtype, width)}", type_of(dtype, width)
    if name not in code.functions:
        inner = Code(code.lanes, code.width, code.limit, code.target)
        inner.declarations, inner.functions = code.declarations, code.functions
        parameters = [Value(inner, f"%x{i}", dtype, width) for i in range(len(arguments))]
        result, head = fn(*parameters), f"define internal {kind} @{name}({', '.join(x.typed for x in parameters)})"
        code.functions[name] = "\n".join(
            [f"{head} memory(none) willreturn #0 {{", "start:", *inner.lines, f"ret {result.typed} }}"]
        )
    return put(code, f"call {kind} @{name}({', '.join(widened(x, width).typed for x in arguments)})", dtype, width)


def libm(name: str, *arguments: Value) -> Value:
    def one_by_one(*vectors: Value) -> Value:
        result = Value(vectors[0].code, "poison", vectors[0].dtype, vectors[0].width)
        for i in range(result.width):
            result = inserted(result, libm(name, *(Element(x, i) for x in vectors)), i)
        return result

    assert name in SYMBOLS
    if any(x.width > 1 for x in arguments):
        return outlined(f"libm.{name}", one_by_one, *arguments)
    return call(name + "f" * (arguments[0].dtype == F32), arguments[0].dtype, 1, *arguments)


def _for_vectors(fn: Callable[..., Value]) -> Callable[..., Value]:
    """Scalars go to the function of this name in libm, which is as fast and compiles sooner."""

    @functools.wraps(fn)
    def chosen(*arguments: Value) -> Value:
        code = arguments[0].code
        if all(x.width == 1 for x in arguments):
            return libm(fn.__name__, *arguments)
        code.inlined += not code.is_in_array
        return (
            fn(*arguments)
            if code.is_in_array or code.inlined <= _MOST_INLINED
            else outlined(fn.__name__, fn, *arguments)
        )

    return chosen


def fma(a: Value, b: Any, c: Any) -> Value:
    return intrinsic("fma", a, b, c)


def absolute(x: Value) -> Value:
    return intrinsic("fabs", x)


def polynomial(x: Value, coefficients: Sequence[Any]) -> Value:
    """By Estrin's scheme, whose chain of operations is short."""
    while len(coefficients) > 1:
        pairs = [fma(x, b, a) for a, b in zip(coefficients[::2], coefficients[1::2], strict=False)]
        coefficients, x = [*pairs, *coefficients[2 * len(pairs) :]], x * x
    return coefficients[0]


def _integers(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


def rounded(x: Value, factor: float) -> tuple[Value, Value]:
    """`x * factor` to the nearest whole number: as a float, and in the low bits of an integer."""
    shift = 1.5 * 2.0 ** np.finfo(x.dtype).nmant
    shifted = fma(x, factor, shift)
    return shifted - shift, bitcast(shifted, _integers(x.dtype))


def power_of_two(n: Value, dtype: np.dtype) -> Value:
    """Only the low bits of `n` count."""
    return bitcast((n + (np.finfo(dtype).maxexp - 1)) << np.finfo(dtype).nmant, dtype)


def within(x: Value, low: float, high: float) -> Value:
    """NaN passes."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def exponential(x: Value, tail: Value | None = None) -> tuple[Value, Value]:
    """n and p, such that exp(x + tail) = 2ⁿ (1 + p)."""
    (whole, n), (high, low) = rounded(x, 1 / math.log(2)), _pieces(_LOG_2, x.dtype, 2)
    r = fma(whole, -low, fma(whole, -high, x))
    r = r if tail is None else r + tail
    series = [1 / math.factorial(k) for k in range(2, 14 if x.dtype == F64 else 8)]
    return n, fma(r * r, polynomial(r, series), r)


def _exp(x: Value, tail: Value | None = None) -> Value:
    reach = math.log(np.finfo(x.dtype).max) + 8
    n, p = exponential(within(x, -reach, reach), tail)
    half = n >> 1  # 2ⁿ itself may overflow where the result does not.
    return (1 + p) * power_of_two(half, x.dtype) * power_of_two(n - half, x.dtype)


@_for_vectors
def exp(x: Value) -> Value:
    return _exp(x)


def _moderate_expm1(x: Value) -> Value:
    n, p = exponential(within(x, -45, 45))
    scale = power_of_two(n, x.dtype)
    return fma(scale, p, scale - 1)


@_for_vectors
def expm1(x: Value) -> Value:
    return select(x > 44, _exp(x), select(equal(x, 0), x, _moderate_expm1(x)))


def _tanh_series(terms: int) -> list[float]:
    """Of tanh(r) / r in r², from tanh′ = 1 − tanh²."""
    series = [1.0]
    for k in range(1, terms):
        series.append(-sum(a * b for a, b in zip(series, series[::-1], strict=True)) / (2 * k + 1))
    return series


@_for_vectors
def tanh(x: Value) -> Value:
    """By the addition theorem, from x = n log(2) / 2 + r. Its slope damps the error of that logarithm."""
    whole, n = rounded(x := within(x, -22, 22), 2 / math.log(2))
    r, scale = fma(whole, -math.log(2) / 2, x), power_of_two(n, x.dtype)
    rest = r * polynomial(r * r, _tanh_series(9 if x.dtype == F64 else 4))
    above, below = 1 + scale, 1 - scale
    return fma(rest, above, -below) / fma(-rest, below, above)


def split(x: Value) -> tuple[Value, Value]:
    """e and f, such that x = 2ᵉ (1 + f) and √½ ≤ 1 + f < √2."""
    integers, places = _integers(x.dtype), np.finfo(x.dtype).nmant
    bits = bitcast(x, integers)
    exponent = (bits - int(x.dtype.type(math.sqrt(0.5)).view(integers))) >> places
    shift = x.dtype.type(1.5 * 2.0**places)  # AVX2 cannot convert 64-bit integers.
    return bitcast(exponent + int(shift.view(integers)), x.dtype) - shift, bitcast(
        bits - (exponent << places), x.dtype
    ) - 1


def _atanh_rest(s: Value) -> Value:
    """(2 atanh s − 2 s) / s."""
    return s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(11 if s.dtype == F64 else 5)])


def at_ends_of_log(x: Value, regular: Value) -> Value:
    irregular = select(equal(x, 0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), regular, irregular)


@_for_vectors
def log(x: Value) -> Value:
    (e, f), (high, low) = split(x), _pieces(_LOG_2, x.dtype, 2)
    s = f / (2 + f)
    return at_ends_of_log(x, fma(e, high, f + fma(s, _atanh_rest(s) - f, e * low)))


@_for_vectors
def log1p(x: Value) -> Value:
    u = 1 + x
    lost = select((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0)
    return select(equal(x, 0), x, log(u) + lost)


def _precise_log(x: Value) -> tuple[Value, Value]:
    """As the sum of two doubles."""
    (e, f), high = split(x), round(_LOG_2 * 2**40) / 2**40  # Its product with e is exact.
    inverse = 1 / (2 + f)
    s = f * inverse
    rest = fma(2 * inverse, fma(-s, f, f - 2 * s), fma(s, _atanh_rest(s), e * float(_LOG_2 - Fraction(high))))
    rest = fma(2 * inverse * (s * s), fma(-s, f, f - 2 * s), rest)
    head = fma(e, high, 2 * s)
    rest = rest + (2 * s - fma(e, -high, head))
    total = head + rest
    return at_ends_of_log(x, total), rest - (total - head)


def _power_of_positive(x: Value, y: Value) -> Value:
    if x.dtype == F32:
        return cast("fptrunc", _exp(cast("fpext", y, F64) * log(cast("fpext", x, F64))), F32)
    head, rest = _precise_log(x)
    product = fma(y, head, 0)
    return _exp(product, select(absolute(product) < 800, fma(y, rest, fma(y, head, -product)), 0))


@_for_vectors
def pow(x: Value, y: Value) -> Value:
    x = widened(x, max(x.width, y.width))
    size, is_whole = absolute(x), equal(intrinsic("trunc", y), y)
    is_odd = is_whole & compare("ne", intrinsic("trunc", 0.5 * y), 0.5 * y)
    result = select(equal(size, 1) & equal(y, y), 1, _power_of_positive(size, y))
    result = select(is_odd, intrinsic("copysign", result, x), result)
    result = select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return select(equal(y, 0) | equal(x, 1), 1, result)


def _circular(name: str, x: Value, combine: Callable[[Value, Value, Value], Value]) -> Value:
    """`combine` takes the sine and cosine of the reduced angle, and the quadrant. libm reduces huge angles."""
    whole, quadrant = rounded(x, 2 / math.pi)
    r = functools.reduce(lambda r, piece: fma(whole, -piece, r), _pieces(_HALF_PI, x.dtype, 3), x)
    terms, square = range(1, 9 if x.dtype == F64 else 6), r * r
    sine = fma(r * square, polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in terms]), r)
    cosine = fma(square, polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in terms]), 1)
    result = combine(select(equal(x, 0), x, sine), cosine, quadrant)
    is_huge = (absolute(x) > (1e9 if x.dtype == F64 else 1e5)) & (absolute(x) < math.inf)
    return branch(any_lane(is_huge), lambda: [select(is_huge, libm(name, x), result)], lambda: [result])[0]


def _sine(sine: Value, cosine: Value, quadrant: Value) -> Value:
    size = select(equal(quadrant & 1, 0), sine, cosine)
    return select(equal(quadrant & 2, 0), size, -size)


@_for_vectors
def sin(x: Value) -> Value:
    return _circular("sin", x, _sine)


@_for_vectors
def cos(x: Value) -> Value:
    return _circular("cos", x, lambda sine, cosine, quadrant: _sine(sine, cosine, quadrant + 1))


@_for_vectors
def tan(x: Value) -> Value:
    return _circular("tan", x, lambda sine, cosine, n: _sine(sine, cosine, n) / _sine(sine, cosine, n + 1))
