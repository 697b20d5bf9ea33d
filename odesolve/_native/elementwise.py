"""JAX's elementwise primitives on values, with XLA's results for NaN, overflow and division by zero.

None can trap or be undefined, whatever an idle lane holds.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from .._core.random import quantile, threefry
from . import elementary
from .elementary import absolute, libm
from .power import single_log, single_power, softplus_rest
from .values import (
    BOOL,
    Rare,
    Value,
    Zero,
    bitcast,
    cast,
    compare,
    constant,
    equal,
    instruction,
    intrinsic,
    like,
    select,
    structural_zero,
)


def _is_float(x: Value) -> bool:
    return x.dtype.kind == "f"


def _to_integer(x: Value, dtype: np.dtype) -> Value:
    """It saturates, and NaN gives 0."""
    limits = np.iinfo(dtype)
    is_large = x >= float(limits.max + 1)
    safe = select(x < float(limits.min), float(limits.min), select(is_large | compare("ne", x, x), 0, x))
    return select(is_large, limits.max, cast("fptosi" if dtype.kind == "i" else "fptoui", safe, dtype))


def convert(x: Value, new_dtype: Any, **_: Any) -> Value:
    old, new = x.dtype, np.dtype(new_dtype)
    if old == new:
        return x
    if new == BOOL:
        return compare("ne", x, 0)
    if old.kind == "f" and new.kind != "f":
        is_plain = x.known is not None and 0 <= x.known < 128
        return constant(x.code, new, x.known) if is_plain else _to_integer(x, new)
    if x.known is not None:
        return structural_zero(x.code, new) if isinstance(x, Zero) else constant(x.code, new, x.known)
    if new.kind == "f":
        widens = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        return cast({"f": widens, "i": "sitofp"}.get(old.kind, "uitofp"), x, new)
    if old != BOOL and new.itemsize <= old.itemsize:
        return cast("trunc", x, new) if new.itemsize < old.itemsize else bitcast(x, new)
    return cast("sext" if old.kind == "i" else "zext", x, new)


def _whole_division(name: str, a: Value, b: Value) -> Value:
    """The processor would trap on a divisor of 0, and on the least integer over −1."""
    is_signed, is_quotient = a.dtype.kind == "i", name == "div"
    if a.known is not None and b.known is not None and a.known >= 0 and b.known > 0:
        return like(a, divmod(a.known, b.known)[not is_quotient])
    by_minus_one = equal(b, -1) if is_signed else constant(a.code, BOOL, False)
    result = instruction(("s" if is_signed else "u") + name, a, select(equal(b, 0) | by_minus_one, 1, b))
    return select(equal(b, 0), -1 if is_quotient else a, select(by_minus_one, -a if is_quotient else 0, result))


def _divide(a: Value, b: Value) -> Value:
    if not _is_float(a):
        return _whole_division("div", a, b)
    # As in XLA, the reciprocal of a constant is rounded first.
    return a * (1 / b.known) if b.known is not None and 1e-30 < abs(b.known) < 1e30 else a / b


def _extreme(is_largest: bool, a: Value, b: Value) -> Value:
    if a.dtype == BOOL:
        return a | b if is_largest else a & b
    a, b = (b, a) if a.known is not None else (a, b)
    beats = operator.gt if is_largest else operator.lt
    if not _is_float(a) or (b.known is not None and abs(b.known) > 0):
        return select(beats(b, a), b, a)
    # The two orders differ for zeros of either sign, and for NaN. `llvm.maximum` would branch on x86.
    first, second = (bitcast(select(beats(x, y), x, y), f"i{a.dtype.itemsize}") for x, y in ((a, b), (b, a)))
    is_nan = instruction("fcmp uno", a, b, BOOL)
    return select(is_nan, math.nan, bitcast(first & second if is_largest else first | second, a.dtype))


maximum, minimum = functools.partial(_extreme, True), functools.partial(_extreme, False)


def _abs(x: Value) -> Value:
    return absolute(x) if _is_float(x) else select(x < 0, -x, x)


def _sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, x))


def _integer_power(x: Value, y: int) -> Value:
    if y <= 1:
        return x if y == 1 else 1 / _integer_power(x, -y) if y else like(x, 1)
    root = _integer_power(x * x, y // 2)
    return root * x if y % 2 else root


def _power(x: Value, y: Value) -> Value:
    y = convert(y, x.dtype)
    if y.known in (-1, 0, 1, 2, 3, 4):
        return _integer_power(x, int(y.known))
    if y.known in (-1.5, -0.5, 0.5, 1.5, 2.5):
        base = select(equal(x, -math.inf), math.inf, x)
        power = absolute(intrinsic("sqrt", base) * _integer_power(base, int(abs(y.known))))
        return power if y.known > 0 else 1 / power
    return elementary.pow(x, y)


def _shift(name: str, x: Value, count: Value) -> Value:
    bits = 8 * x.dtype.itemsize
    is_within = (count >= 0) & (count < bits)
    shifted = instruction(name, x, select(is_within, count, bits - 1))
    return shifted if name == "ashr" else select(is_within, shifted, 0)


def _select(which: Value, *cases: Value) -> Value:
    if which.dtype == BOOL:
        return select(which, cases[-1], cases[0])
    return functools.reduce(lambda rest, i: select(which <= i, cases[i], rest), range(len(cases) - 1)[::-1], cases[-1])


def _in_total_order(name: str, a: Value, b: Value) -> Value:
    def key(x: Value) -> Value:
        bits = bitcast(x, f"i{x.dtype.itemsize}")
        return select(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)

    return compare(name, key(a), key(b)) if _is_float(a) else compare(name, a, b)


def _next_after(x: Value, towards: Value) -> Value:
    bits = bitcast(x, f"i{x.dtype.itemsize}")
    moved = bitcast(select(equal(x < towards, bits < 0), bits - 1, bits + 1), x.dtype)
    from_zero = (bitcast(towards, bits.dtype) & np.iinfo(bits.dtype).min) | 1
    moved = select(equal(bits & np.iinfo(bits.dtype).max, 0), bitcast(from_zero, x.dtype), moved)
    is_same = equal(bits, bitcast(towards, bits.dtype)) | equal((bits | bitcast(towards, bits.dtype)) << 1, 0)
    return select(equal(x, x) & equal(towards, towards), select(is_same, towards, moved), math.nan)


def _round(x: Value, rounding_method: Any) -> Value:
    return intrinsic("round" if rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO else "roundeven", x)


def _plain(fn: Callable[..., Value]) -> Callable[..., Value]:
    """For a primitive whose parameters change nothing here."""
    return lambda *operands, **_: fn(*operands)


_PLAIN: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, f"__{name}__") for name in ("add", "and", "mul", "neg", "or", "sub", "xor")},
    **{name: functools.partial(compare, name) for name in ("eq", "ge", "gt", "le", "lt", "ne")},
    **{f"{name}_to": functools.partial(_in_total_order, name) for name in ("eq", "le", "lt")},
    **{name: functools.partial(intrinsic, name) for name in ("ceil", "floor", "fma", "fmuladd", "sqrt")},
    **{name: getattr(elementary, name) for name in ("cos", "exp", "expm1", "log", "log1p", "sin", "tan", "tanh")},
    **{
        name: functools.partial(libm, name)
        for name in "acos acosh asin asinh atan atan2 atanh cbrt cosh erf erfc exp2 lgamma log2 sinh".split()  # noqa: SIM905
    },
    "abs": _abs,
    "add_any": operator.add,
    "clamp": lambda low, x, high: minimum(maximum(low, x), high),
    "div": _divide,
    "is_finite": lambda x: absolute(x) < math.inf,
    "logistic": lambda x: 1 / (1 + elementary.exp(-x)),
    "max": maximum,
    "min": minimum,
    "nextafter": _next_after,
    "not": operator.invert,
    "odesolve_power": single_power,
    "odesolve_quantile": functools.partial(quantile, log=single_log),
    "odesolve_rarely": lambda x: Rare(x.code, x.text, BOOL, 1, x.known) if x.width == 1 else x,
    "odesolve_softplus_rest": softplus_rest,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "population_count": functools.partial(intrinsic, "ctpop"),
    "pow": _power,
    "rem": lambda a, b: libm("fmod", a, b) if _is_float(a) else _whole_division("rem", a, b),
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "select_n": _select,
    "shift_left": functools.partial(_shift, "shl"),
    "shift_right_arithmetic": functools.partial(_shift, "ashr"),
    "shift_right_logical": functools.partial(_shift, "lshr"),
    "sign": _sign,
    "square": lambda x: x * x,
}
ELEMENTWISE: dict[str, Callable[..., Value]] = {name: _plain(fn) for name, fn in _PLAIN.items()} | {
    "bitcast_convert_type": lambda x, new_dtype: bitcast(x, new_dtype),
    "convert_element_type": convert,
    "integer_pow": _integer_power,
    "odesolve_threefry": threefry,
    "round": _round,
}
