"""Bounds on a function of time over an interval: Moore, Interval Analysis (1966).

They come from the function's own rounded operations, so over a single float they are its value.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from .._core.trees import cast
from .._core.types import Leaves
from .._tracing.jaxprs import apply_equation, called, callee, opened
from .._tracing.primitives import CALLS, RISING
from .stairs import library_function


class Bounds(NamedTuple):
    low: Array
    high: Array


Apply = Callable[..., Array]  # The operation itself.


def _hull(*values: Array) -> Bounds:
    """It passes over 0 × ∞."""
    low = high = values[0]
    for x in values[1:]:
        low, high = jnp.fmin(low, x), jnp.fmax(high, x)
    return Bounds(low, high)


def _unless(is_unknown: Array, bounds: Bounds) -> Bounds:
    return Bounds(jnp.where(is_unknown, -np.inf, bounds.low), jnp.where(is_unknown, np.inf, bounds.high))


def _spans_zero(x: Bounds) -> Array:
    return (x.low <= 0) & (x.high >= 0) & (x.low < x.high)


def _monotonic(f: Apply, *operands: Bounds) -> Bounds:
    """In each operand, where it is defined."""
    values = [f(x) for x in operands[0]] if len(operands) == 1 else [f(x, y) for x in operands[0] for y in operands[1]]
    return _hull(*values)


def _on_a_domain(f: Apply, *operands: Bounds) -> Bounds:
    ends = [jnp.isnan(f(*end)) for end in zip(*operands, strict=True)]
    return _unless(ends[0] != ends[1], _monotonic(f, *operands))


def _power(f: Apply, x: Bounds) -> Bounds:
    """Or another function that is monotonic on each side of zero."""
    at_zero = f(jnp.clip(jnp.zeros_like(x.low), *x))
    return _unless(_spans_zero(x) & jnp.isinf(at_zero), _hull(at_zero, *map(f, x)))


def _general_power(f: Apply, x: Bounds, y: Bounds) -> Bounds:
    powers = [_power(lambda x, y=y: f(x, y), x) for y in y]
    return _unless(jnp.isnan(f(x.low, y.low)) != jnp.isnan(f(x.high, y.high)), _hull(*powers[0], *powers[1]))


def _wave(crest: float) -> Callable[[Apply, Bounds], Bounds]:
    def rule(f: Apply, x: Bounds) -> Bounds:
        def passes(phase: float) -> Array:
            return jnp.floor((x.low - phase) / (2 * np.pi)) != jnp.floor((x.high - phase) / (2 * np.pi))

        low, high = _monotonic(f, x)
        return Bounds(jnp.where(passes(crest + np.pi), -1, low), jnp.where(passes(crest), 1, high))

    return rule


def _tangent(f: Apply, x: Bounds) -> Bounds:
    low, high = f(x.low), f(x.high)
    return _unless((x.high - x.low > 3) | (low > high), Bounds(low, high))


def _angle(f: Apply, y: Bounds, x: Bounds) -> Bounds:
    is_cut = (x.low <= 0) & (y.low <= 0) & (y.high >= 0) & ((x.low < x.high) | (y.low < y.high))
    return _unless(is_cut, _monotonic(f, y, x))


def _product(f: Apply, x: Bounds, y: Bounds) -> Bounds:
    (a, r), (b, s) = ((low + 0.5 * (high - low), 0.5 * (high - low)) for low, high in (x, y))
    middle, radius = f(a, b), f(abs(a), s) + f(r, abs(b) + s)
    return _unless(~(radius < np.inf), Bounds(middle - radius, middle + radius))


def _equal(x: Bounds, y: Bounds) -> Bounds:
    return Bounds((x.low == y.high) & (x.high == y.low), (x.low <= y.high) & (y.low <= x.high))


def _selected(f: Apply, which: Bounds, *cases: Bounds) -> Bounds:
    (lows, highs), is_open = zip(*cases, strict=True), which.low != which.high
    either = _hull(*lows, *highs)
    return Bounds(*(jnp.where(is_open, x, f(which.low, *ends)) for x, ends in zip(either, (lows, highs), strict=True)))


def _interpolated(f: Apply, x: Bounds, knots: Bounds, *others: Bounds) -> Bounds:
    """`jnp.interp`, over at most one knot."""
    ts, rest = jnp.asarray(knots.low), [other.low for other in others]
    first, last = (jnp.searchsorted(ts, end, side) for end, side in zip(x, ("left", "right"), strict=True))
    knot = jnp.clip(ts[jnp.minimum(first, len(ts) - 1)], *x)
    return _unless(last - first > 1, _hull(*(f(t, ts, *rest) for t in (*x, knot))))


def _quotient(f: Apply, x: Bounds, y: Bounds) -> Bounds:
    bounds = _monotonic(f, x, y)
    return _unless(_spans_zero(y), bounds) if jnp.issubdtype(bounds.low.dtype, jnp.floating) else bounds


def _remainder(f: Apply, x: Bounds, divisor: Bounds) -> Bounds:
    low, high = (f(end, divisor.low) for end in x)
    size = abs(cast(divisor.low, low.dtype))
    wraps = (cast(x.high - x.low, low.dtype) >= size) | (low > high)
    least = jnp.where((low < 0) | (high < 0), -size, 0)
    return Bounds(jnp.where(wraps, least, low), jnp.where(wraps, size, high))


_RULES: dict[str | None, Callable[..., Bounds]] = {
    **dict.fromkeys(("erfc", "mul", "neg", "not"), _monotonic),
    **dict.fromkeys(("acos", "acosh", "asin", "atanh", "log", "log1p", "rsqrt", "sqrt"), _on_a_domain),
    **dict.fromkeys(("abs", "cosh", "integer_pow", "square"), _power),
    **dict.fromkeys(("ge", "gt", "sub"), lambda f, x, y: Bounds(f(x.low, y.high), f(x.high, y.low))),
    **dict.fromkeys(("le", "lt"), lambda f, x, y: Bounds(f(x.high, y.low), f(x.low, y.high))),
    "eq": lambda f, x, y: _equal(x, y),
    "ne": lambda f, x, y: Bounds(*(~flag for flag in _equal(x, y)[::-1])),
    "div": _quotient,
    "floor_divide": _monotonic,
    **dict.fromkeys(("rem", "remainder"), _remainder),
    "searchsorted": lambda f, knots, x, *others: Bounds(*(f(knots.low, end, *(y.low for y in others)) for end in x)),
    "pow": _general_power,
    "sin": _wave(np.pi / 2),
    "cos": _wave(0),
    "tan": _tangent,
    "atan2": _angle,
    "dot_general": _product,
    "select_n": _selected,
    "_interp": _interpolated,
}


def _rule(equation: JaxprEqn) -> Callable[..., Bounds] | None:
    return _RULES.get(library_function(equation)) or _RULES.get(equation.primitive.name)


def can_be_bounded(equation: JaxprEqn, moving: Sequence[bool]) -> bool:
    """Given bounds on the operands that are `moving`."""
    name = equation.primitive.name
    kinds = {x.aval.dtype for x, flag in zip(equation.invars, moving, strict=True) if flag}  # type: ignore[attr-defined]
    if not all(kind == np.bool_ or jnp.issubdtype(kind, jnp.floating) for kind in kinds):
        return False
    if library_function(equation) == "_interp":  # A periodic one sorts its knots, and has no rule.
        return not any(moving[1:]) and " sort[" not in str(equation.params["jaxpr"])
    if name not in CALLS:
        return name in RISING or (name in _RULES and not (name == "rem" and moving[1]))
    jaxpr, _ = opened(callee(equation))
    known = {x for x, flag in zip(jaxpr.invars, moving, strict=True) if flag}
    for inner in jaxpr.eqns:
        flags = [not isinstance(x, Literal) and x in known for x in inner.invars]
        if any(flags) and not can_be_bounded(inner, flags):
            return False
        known.update(inner.outvars if any(flags) else ())
    return True


def has_bounds(equation: JaxprEqn) -> bool:
    """Whether `bounded` has a rule for it, whichever operands move."""
    if _rule(equation) or equation.primitive.name in RISING | {"iota"}:
        return True
    return equation.primitive.name in CALLS and all(map(has_bounds, opened(callee(equation))[0].eqns))


def as_bounds(x: Any) -> Bounds:
    return x if isinstance(x, Bounds) else Bounds(x, x)


def bounded(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    """An interpreter's rule, for operands of which some are `Bounds`."""
    if not any(isinstance(x, Bounds) for x in operands):
        return apply_equation(equation, operands)
    if equation.primitive.name == "ne" and operands[0] is operands[1]:  # A test for NaN.
        return [_hull(*(x != x for x in operands[0]))]
    if (rule := _rule(equation)) is not None:
        return [rule(lambda *x: apply_equation(equation, list(x))[0], *map(as_bounds, operands))]
    if equation.primitive.name in CALLS:
        return called(callee(equation), operands, bounded)
    ends = (apply_equation(equation, list(end)) for end in zip(*map(as_bounds, operands), strict=True))
    return list(map(Bounds, *ends))
