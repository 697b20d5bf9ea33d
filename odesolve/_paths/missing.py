"""From data in which NaN marks a missing value to the knots or coefficients of a path.

Each channel has its own observations. NaN never enters the arithmetic, so it cannot reach a gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.checks import show
from .._core.errors import InputError
from .._core.kinds import broadcasts_to, is_traced
from .._core.raising import raise_if
from .._core.trees import cast, widest_dtype
from .._core.types import PyTree
from .._tracing.jit import cached_jit
from .splines import as_knots, require_rows

_UNSORTED = "`ts` must be strictly increasing and hold no NaN."


class _Series(NamedTuple):
    """One leaf of the data. Every field has its shape."""

    ts: Array
    ys: Array  # Zero where it is missing.
    observed: Array

    def nearest(self, later: bool) -> "_Series":
        """For each row, the last observation up to it, or the first from it on."""
        size, rows = len(self.ys), lax.broadcasted_iota(np.int32, self.ys.shape, 0)
        if later:
            index = lax.cummin(jnp.where(self.observed, rows, size - 1), reverse=True)
        else:
            index = lax.cummax(jnp.where(self.observed, rows, 0))
        return _Series(*(jnp.take_along_axis(x, index, 0) for x in self))

    def with_row(self, row: int, ys: Array, observed: Any) -> "_Series":
        """With these values where the row has none."""
        filled = jnp.where(self.observed[row], self.ys[row], ys)
        return _Series(self.ts, self.ys.at[row].set(filled), self.observed.at[row].set(self.observed[row] | observed))


def _like_row(name: str, value: Any, ys: Array) -> Array:
    if not broadcasts_to(np.shape(value), ys.shape[1:]):
        raise InputError(f"`{name}` must broadcast to one row of `ys`, of shape {ys.shape[1:]}, but got {show(value)}.")
    return jnp.broadcast_to(cast(value, ys.dtype), ys.shape[1:])


def _series(ts: Array, ys: Array, start: Any, fill_end: bool) -> _Series:
    ys = cast(ys, widest_dtype([ys, ts, float]))
    ts = lax.broadcast_in_dim(cast(ts, ys.dtype), ys.shape, (0,))
    series = _Series(ts, jnp.where(jnp.isnan(ys), 0, ys), ~jnp.isnan(ys))
    if start is not None:
        start = _like_row("replace_nans_at_start", start, ys)
        series = series.with_row(0, jnp.where(jnp.isnan(start), 0, start), ~jnp.isnan(start))
    if fill_end:
        last = series.nearest(False)
        series = series.with_row(-1, last.ys[-1], last.observed[-1])
    return series


def _slope(t0: Array, y0: Array, t1: Array, y1: Array) -> Array:
    return (y1 - y0) / jnp.where(t1 == t0, 1, t1 - t0)


def _linear(ts: Array, ys: Array, fill_end: bool, start: Any) -> Array:
    series = _series(ts, ys, start, fill_end)
    before, after = series.nearest(False), series.nearest(True)
    filled = before.ys + (series.ts - before.ts) * _slope(*before[:2], *after[:2])
    return jnp.where(series.observed, series.ys, jnp.where(before.observed & after.observed, filled, np.nan))


def _rectilinear(ts: Array, ys: Array, start: Any) -> Array:
    if jnp.issubdtype(ys.dtype, jnp.inexact):
        held = _series(ts, ys, start, False).nearest(False)
        ys = cast(jnp.where(held.observed, held.ys, np.nan), ys.dtype)
    return jnp.repeat(ys, 2, axis=0)[:-1]


def _hermite(ts: Array, ys: Array, fill_end: bool, start: Any, deriv0: Any) -> tuple[Array, ...]:
    series = _series(ts, ys, start, fill_end)
    here, before = (jax.tree.map(lambda x: x[:-1], x) for x in (series, series.nearest(False)))
    after = jax.tree.map(lambda x: x[1:], series.nearest(True))
    earlier = jax.tree.map(lambda x: jnp.concatenate([jnp.zeros_like(x[:1]), x[:-1]]), before)
    slopes = jnp.where(earlier.observed, _slope(*earlier[:2], *here[:2]), _slope(*here[:2], *after[:2]))
    if deriv0 is not None:
        slopes = slopes.at[0].set(_like_row("deriv0", deriv0, slopes))

    def piece(reached: tuple[Array, Array], row: PyTree) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        """It starts from an observation, or else where the last piece ended, and aims at the next observation."""
        here, slope, after, width = row
        a, b = jnp.where(here.observed, here.ys, reached[0]), jnp.where(here.observed, slope, reached[1])
        ahead = after.ts - here.ts
        bend = (_slope(here.ts, a, after.ts, after.ys) - b) / ahead
        c, d = 2 * bend, -bend / ahead
        return (a + width * (b + width * (c + width * d)), b + width * (2 * c + 3 * width * d)), (d, c, b, a)

    coefficients = lax.scan(piece, (here.ys[0], slopes[0]), (here, slopes, after, jnp.diff(series.ts, axis=0)))[1]
    return tuple(jnp.where(before.observed & after.observed, x, np.nan) for x in coefficients)


def _per_leaf(name: str, option: PyTree, ys: PyTree) -> list[Any]:
    structure = jax.tree.structure(ys)
    if option is None or jax.tree_util.treedef_is_leaf(jax.tree.structure(option)):
        return [option] * structure.num_leaves
    if jax.tree.structure(option) != structure:
        raise InputError(f"`{name}` must be a number, an array or a pytree like `ys`, but got {show(option)}.")
    return jax.tree.leaves(option)


@cached_jit
def _map_leaves(
    fit: Callable[..., PyTree], ts: Array, leaves: list[Array], flags: tuple[bool, ...], options: Any
) -> Any:
    return [fit(ts, ys, *flags, *own) for ys, *own in zip(leaves, *options, strict=True)]


def _fitted(fit: Callable[..., PyTree], ts: Any, ys: PyTree, *flags: bool, **options: PyTree) -> list[PyTree]:
    require_rows("ys", ys, len(ts), "of `ts`")
    if not is_traced(ts) and not np.all(np.diff(ts) > 0):
        raise InputError(f"{_UNSORTED} Got {show(ts)}.")
    spread = [_per_leaf(name, option, ys) for name, option in options.items()]
    fitted = _map_leaves(fit, ts, jax.tree.leaves(ys), tuple(map(bool, flags)), spread)
    return raise_if(~jnp.all(ts[1:] > ts[:-1]), fitted, _describe) if is_traced(ts) else fitted


def _describe() -> str:
    return _UNSORTED


def linear_interpolation(
    ts: Any, ys: PyTree, *, fill_forward_nans_at_end: bool = False, replace_nans_at_start: PyTree = None
) -> PyTree:
    """`ys`, with each NaN replaced by the line between its channel's observations on either side.

    Args:
        ts: Strictly increasing times.
        ys: An array or a pytree of them, with a row for each time.
        fill_forward_nans_at_end: Whether to hold each channel's last observation. Otherwise NaN stays there.
        replace_nans_at_start: The value at `ts[0]` of channels that have none. Otherwise NaN stays there.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import linear_interpolation
        >>> print(linear_interpolation(jnp.array([0.0, 1.0, 4.0]), jnp.array([0.0, jnp.nan, 8.0])))
        [0. 2. 8.]
    """
    fitted = _fitted(_linear, as_knots(ts), ys, fill_forward_nans_at_end, replace_nans_at_start=replace_nans_at_start)
    return jax.tree.structure(ys).unflatten(fitted)


def rectilinear_interpolation(ts: Any, ys: PyTree, replace_nans_at_start: PyTree = None) -> tuple[Array, PyTree]:
    """Knots of a staircase that moves first in time and then in value, holding each channel's last observation.

    Choose it for online prediction, as it never looks ahead. Make the times that it returns a channel of the data,
    and interpolate linearly over any increasing parameter. The arguments are those of `linear_interpolation`.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import rectilinear_interpolation
        >>> print(*rectilinear_interpolation(jnp.array([0.0, 1.0, 2.0]), jnp.array([5.0, jnp.nan, 7.0])))
        [0. 1. 1. 2. 2.] [5. 5. 5. 5. 7.]
    """
    ts = as_knots(ts)
    fitted = _fitted(_rectilinear, ts, ys, replace_nans_at_start=replace_nans_at_start)
    return jnp.repeat(ts, 2)[1:], jax.tree.structure(ys).unflatten(fitted)


def backward_hermite_coefficients(
    ts: Any,
    ys: PyTree,
    *,
    deriv0: PyTree = None,
    replace_nans_at_start: PyTree = None,
    fill_forward_nans_at_end: bool = False,
) -> tuple[PyTree, PyTree, PyTree, PyTree]:
    """The `coeffs` of a `CubicInterpolation` through the data, whose slopes are backward differences.

    The usual choice for a neural CDE: it is smooth, and depends on no data beyond the next observation (Morrill,
    Kidger, Yang and Lyons, 2021). `deriv0` is the slope at `ts[0]`, by default the forward difference. The other
    arguments are those of `linear_interpolation`.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import backward_hermite_coefficients
        >>> d, c, b, a = backward_hermite_coefficients(jnp.array([0.0, 1.0, 2.0]), jnp.array([0.0, 1.0, 4.0]))
        >>> print(a, b)
        [0. 1.] [1. 1.]
    """
    options = {"replace_nans_at_start": replace_nans_at_start, "deriv0": deriv0}
    fitted = _fitted(_hermite, as_knots(ts), ys, fill_forward_nans_at_end, **options)
    d, c, b, a = (jax.tree.structure(ys).unflatten([leaf[i] for leaf in fitted]) for i in range(4))
    return d, c, b, a
