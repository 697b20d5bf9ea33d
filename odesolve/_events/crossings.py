"""Finding the first place in a step where one of several functions reaches zero."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from .._core.times import eps
from .._core.trees import cast, select, stop_gradient, with_tangent_of
from .._core.types import Packed, PyTree, Scalar
from .._linalg.implicit import root_of
from .._tracing.closure import closure_convert
from .._tracing.flow import repeat, when

# The fractions of a step that a window spans: at most, and at least while it only looks for a dip.
_WIDEST, _NARROWEST_FOR_DIPS = 0.5, 2.0**-14
_SECANTS = 12


class Signs(NamedTuple):
    """Where each function is. Values at a root are rounding noise, so the sign is remembered rather than read."""

    values: Array
    held: Array  # Each one's sign; zero until a function that starts at zero has left it.
    # For a function that is heading away from its root but is not yet seen to have left it, the signed value that it
    # began with, at most zero. Otherwise NaN.
    floors: Array


def signs_at(values: Array) -> Signs:
    return Signs(values, jnp.sign(values), jnp.full_like(values, np.nan))


def crossed(signs: Signs, values: Array) -> Array:
    signed = signs.held * values
    return (signs.held != 0) & jnp.where(signs.floors <= 0, signed < signs.floors, signed <= 0)


def fires(signs: Signs, values: Array, ways: np.ndarray) -> Array:
    """`ways` is 1 for rising alone, -1 for falling alone, and 0 for both."""
    hit = crossed(signs, values)
    return hit & (signs.held != ways.astype(values.dtype)) if ways.any() else hit


def moved(signs: Signs, values: Array) -> Signs:
    stays = (values == 0) | ((signs.floors <= 0) & ~crossed(signs, values) & (signs.held * values <= 0))
    return Signs(values, jnp.where(stays, signs.held, jnp.sign(values)), jnp.where(stays, signs.floors, np.nan))


def _may_dip(signs: Array, first: Array, middle: Array, last: Array) -> Array:
    """Whether the parabola through three values turns inside their span, near or beyond zero."""
    bend, rise = signs * (first - 2 * middle + last), last - first
    return (abs(rise) < 2 * bend) & (8 * bend * signs * middle - rise * rise < 2 * bend * bend)


class Search(NamedTuple):
    theta: Array  # How far the step has been searched.
    width: Array
    signs: Signs
    index: Scalar  # Of the function that fires at `theta`, or -1.
    unresolved: Scalar  # Whether it came back to its last root without being seen to leave it.


def first_index(flags: Array) -> Array:
    return jnp.where(jnp.any(flags), lax.argmax(flags, 0, np.int32), -1)


def search(
    values_at: Callable[[Array], Array], signs: Signs, ways: np.ndarray, precision: Array, wanted: Scalar,
    brackets: bool = False,
) -> Search:  # fmt: skip
    """March through the step in windows of three samples, halving any in which a function fires or may dip.

    That brackets the earliest root to `precision`, and ends on its far side. If it only `brackets`, it ends at the
    first window whose second half holds the root.
    """

    def look(state: Search) -> Search:
        theta, width, signs = state[:3]
        middle, last = values_at(theta + 0.5 * width), values_at(theta + width)
        between = moved(signs, middle)
        early, late = fires(signs, middle, ways), fires(between, last, ways)
        firing, finest = early | late, width <= precision
        dips = _may_dip(signs.held, signs.values, middle, last) & (width > _NARROWEST_FOR_DIPS)
        halves = jnp.any((early if brackets else firing) | dips) & ~finest
        # A function that fires with another keeps its old side, and fires in turn when the solve goes on.
        after = moved(between, last)
        after = after._replace(held=jnp.where(early, signs.held, jnp.where(late, between.held, after.held)))
        # The width doubles only where that keeps `theta` a multiple of it, so that the search ends at exactly 1.
        doubled = (theta + width) / (2 * width)
        wider = jnp.where((doubled == jnp.floor(doubled)) & (width < _WIDEST), 2 * width, width)
        passed = Search(theta + width, wider, after, first_index(firing), jnp.any(firing & (signs.floors <= 0)))
        return select(halves, state._replace(width=0.5 * width), passed)

    # Most steps are far from any root. Their two windows need none of that bookkeeping.
    a, b, c, d = (values_at(0 * precision + theta) for theta in (0.25, 0.5, 0.75, 1))
    held = signs.held
    apart = (held * a > 0) & (held * b > 0) & (held * c > 0) & (held * d > 0)
    clear = wanted & jnp.all(apart & ~_may_dip(held, signs.values, a, b) & ~_may_dip(held, b, c, d))
    signs = select(clear, Signs(d, held, jnp.full_like(d, np.nan)), signs)
    start = Search(clear.astype(precision.dtype), 0 * precision + _WIDEST, signs, jnp.int32(-1), jnp.array(False))
    return repeat(lambda state: wanted & (state.theta < 1) & (state.index < 0), look, start)


class _Bracket(NamedTuple):
    ends: Array
    values: Array
    last: Scalar  # The end that was moved last.
    tries: Scalar


def _narrowed(value_at: Callable[[Array], Array], low: Array, high: Array, precision: Array) -> Array:
    """The far side of a root between a positive value and a negative one, by the Illinois method and then bisection."""

    def narrow(bracket: _Bracket) -> _Bracket:
        (low, high), (above, below) = bracket.ends, bracket.values
        share = cast(above / (above - below), low.dtype)
        share = jnp.where((bracket.tries < _SECANTS) & (share >= 0) & (share <= 1), share, 0.5)
        theta = jnp.clip(low + share * (high - low), low + 0.5 * precision, high - 0.5 * precision)
        value = value_at(theta)
        end = cast(value < 0, np.int32)
        is_moved, other = np.arange(2, dtype=np.int32) == end, jnp.where(end == bracket.last, 0.5, 1)
        values = jnp.where(is_moved, value, cast(other, value.dtype) * bracket.values)
        return _Bracket(jnp.where(is_moved, theta, bracket.ends), values, end, bracket.tries + 1)

    start = _Bracket(jnp.stack([low, high]), jnp.stack([value_at(low), value_at(high)]), jnp.int32(-1), jnp.int32(0))
    return repeat(lambda x: (x.ends[1] - x.ends[0] > precision) & (x.tries < 100), narrow, start).ends[1]


def first_root(
    margins: Callable[[Array, Packed], Array],
    path: Callable[[Array], Packed],
    start: tuple[Array, Packed],
    end: tuple[Array, Packed],
    wanted: Scalar,
) -> tuple[Scalar, Array, Packed]:
    """The first of the positive `margins` to turn negative along `path`, or -1, with the time and state just beyond."""
    length = end[0] - start[0]
    precision = jnp.maximum(eps(length) * abs(end[0]) / length, eps(length) ** 0.85)

    def point(theta: Array) -> tuple[Array, Packed]:
        t = jnp.where(theta >= 1, end[0], start[0] + theta * length)
        return t, path(t)

    def values_at(theta: Array) -> Array:
        return margins(*point(theta))

    def refined(_: PyTree) -> tuple[Scalar, Array, Packed]:
        low, flags = jnp.maximum(found.theta - found.width, 0), found.signs.values < 0
        theta = _narrowed(lambda x: jnp.min(jnp.where(flags, values_at(x), np.inf)), low, found.theta, precision)
        t, y = point(theta)
        index = first_index(margins(t, y) < 0)
        return jnp.where(index < 0, found.index, index), t, y

    signs = signs_at(abs(margins(*start)))
    found = search(values_at, signs, np.zeros(0), precision, wanted & (length > 0), brackets=True)
    none: tuple[Scalar, Array, Packed] = found.index, end[0], list(end[1])
    return when(found.index >= 0, refined, none)


def roughness(samples: Array, floor: Scalar = 0) -> Array:
    """How far five evenly spaced samples of each margin are from a cubic, relative to the largest."""
    fourth = abs(samples[0] + samples[4] - 4 * (samples[1] + samples[3]) + 6 * samples[2])
    ratio = fourth / (jnp.max(abs(samples), axis=0) + floor)
    return jnp.where(ratio > 0, ratio, 0)


def _residual(t: Array, condition: Partial) -> Array:
    return condition(t)


def _solved_by_slope(t: Array, condition: Partial, b: Array) -> Array:
    """A condition that jumps across zero has no slope there, and its root no derivative."""
    slope = jax.grad(lambda t: condition(t))(t)
    return b * jnp.where(slope == 0, 0, 1 / jnp.where(slope == 0, 1, slope))


def implicit_root(values: Callable[[Array], Array], index: Scalar, x: Array) -> Array:
    """The root `x` of one element of `values`, with the derivatives that the implicit function theorem gives it."""

    def condition(x: Array) -> Array:
        found = values(x)
        return cast(jnp.sum(jnp.where(np.arange(len(found), dtype=np.int32) == index, found, 0)), x.dtype)

    return root_of(_residual, _solved_by_slope, x, Partial(*closure_convert(condition, x)))


def moving_root(margins: Callable[[Array], Array], index: Scalar, t: Array, start: Array) -> Array:
    """The same for a time. If the margin has no slope there, its root moves with the `start` of the step."""
    elapsed = implicit_root(lambda x: margins(with_tangent_of(start + x, t)), index, stop_gradient(t - start))
    return with_tangent_of(start + elapsed, t)
