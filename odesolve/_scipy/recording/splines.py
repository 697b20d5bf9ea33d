"""SciPy's interpolants of one variable, as piecewise polynomials."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._tracing.jaxprs import CONTINUOUS
from . import constructors, operations
from .graph import TIME
from .paths import Recording

# Steps end at the kinks of a table in time that has at most so many. A step across one would lose digits.
_MOST_KINKS = 2048


def _evaluated(options: tuple[Any, bool], knots: Array, coefficients: Array, t: Array) -> Array:
    """The search is a switch if it `is_located`."""
    extrapolates, is_located = options
    with contextlib.nullcontext() if is_located else jax.named_scope(CONTINUOUS):
        t = knots[0] + (t - knots[0]) % (knots[-1] - knots[0]) if extrapolates == "periodic" else t
        piece = jnp.searchsorted(knots[1:-1], t, "right") if len(knots) > 2 else jnp.zeros(t.shape, int)
    with jax.named_scope(CONTINUOUS):
        offset = t - knots[piece]
        offset = offset if extrapolates else jnp.where((t >= knots[0]) & (t <= knots[-1]), offset, np.nan)
    offset = offset.reshape(t.shape + (1,) * (coefficients.ndim - 2))
    first, *others = (row[piece] for row in coefficients)
    for row in others:
        first = first * offset + row
    return first if others else first + 0 * offset


def _polynomials(recording: Recording, knots: np.ndarray, coefficients: np.ndarray, extrapolates: Any, t: Any) -> Any:
    """The highest power comes first, as in `PPoly`. The result has the axes of `t`, and then those of a value."""
    if knots[0] > knots[-1]:
        recording.refuse("interpolates on knots that fall")
    nodes = [operations.node_of(recording, x) for x in (knots.astype(float), coefficients + 0.0, t)]
    like = np.ones(t.shape + coefficients.shape[2:], np.result_type(coefficients, float))
    is_located = (
        len(coefficients) <= 2 and t.node.op is TIME and len(knots) <= _MOST_KINKS and extrapolates != "periodic"
    )
    return operations.result(recording, _evaluated, nodes, like[()], (extrapolates, is_located))


def _linear(recording: Recording, x: np.ndarray, y: np.ndarray, extrapolates: bool, t: Any) -> Any:
    widths = x[1:] - x[:-1]
    slopes = ((y[1:] - y[:-1]).T / np.where(widths == 0, 1, widths)).T
    return _polynomials(recording, x, np.array([slopes, y[:-1]]), extrapolates, t)


def of_np_interp(recording: Recording, t: Any, *table: Any, **options: Any) -> Any:
    """A known table in time is given a flat piece beyond each end."""
    if options or len(table) != 2 or operations.is_unknown(table) or operations.node_of(recording, t).op is not TIME:
        return operations.call(recording, np.interp, jnp.interp, (t, *table), options)
    x, y = (np.asarray(part) + 0.0 for part in operations.plain(table))
    np.interp(0, x, y)  # For its errors.
    return _linear(recording, np.concatenate([x[:1] - 1, x, x[-1:] + 1]), np.concatenate([y[:1], y, y[-1:]]), True, t)


def _of_b_spline(recording: Recording, spline: Any, extrapolates: Any, t: Any, nu: int = 0) -> Any:
    knots = np.unique(spline.t[spline.k : len(spline.t) - spline.k])
    rows = [
        np.moveaxis(spline(knots[:-1], nu + m), spline.axis, 0) / math.factorial(m) for m in range(spline.k - nu + 1)
    ]
    return _polynomials(recording, knots, np.array(rows[::-1]), extrapolates, t)


def _steps(recording: Recording, kind: str, x: np.ndarray, y: np.ndarray, t: Any) -> Any:
    """The search is a switch, which the solve locates."""
    edges = {"previous": x[1:], "next": x[:-1]}.get(kind, x[:-1] / 2 + x[1:] / 2)
    side: Any = "right" if kind in ("previous", "nearest-up") else "left"
    return operations.own(recording, y)[np.searchsorted(edges.astype(float), t, side)]


def _of_interp1d(recording: Recording, table: Any, t: Any) -> Any:
    """It has no public account of its kind."""
    x, y, kind = table.x, np.moveaxis(table.y, table.axis, 0), table._kind
    if table.bounds_error and recording.catches and np.any((t < x[0]) | (t > x[-1])):
        raise ValueError
    extrapolates = not table.bounds_error
    if kind == "linear":
        found = _linear(recording, x, y, extrapolates, t)
    elif kind == "spline" and table._spline.k:
        found = _of_b_spline(recording, table._spline, extrapolates, t).reshape(t.shape + y.shape[1:])
    else:
        found = _steps(recording, "previous" if kind == "spline" else kind, x, y, t)
    recording.may_raise |= bool(table.bounds_error)
    is_nan_outside = table.bounds_error and (kind == "linear" or (kind == "spline" and table._spline.k))
    if isinstance(fill := table.fill_value, str) or is_nan_outside:
        return found
    (below, above), t = fill if type(fill) is tuple else (fill, fill), t.reshape(t.shape + (1,) * (y.ndim - 1))
    return np.where(t < x[0], np.asarray(below, float), np.where(t > x[-1], np.asarray(above, float), found))


def is_interpolant(x: Any) -> bool:
    return any(cls.__name__ in ("BSpline", "PPoly", "interp1d") for cls in type(x).__mro__)


def interpolated(recording: Recording, table: Any, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
    t = constructors.array(recording, x, float)
    if hasattr(table, "bounds_error"):
        found = _of_interp1d(recording, table, t)
    elif hasattr(table, "k"):
        found = _of_b_spline(recording, table, table.extrapolate if extrapolate is None else extrapolate, t, nu)
    else:
        pieces = table.derivative(nu) if nu else table
        found = _polynomials(
            recording, pieces.x, pieces.c, table.extrapolate if extrapolate is None else extrapolate, t
        )
    axes = range(t.ndim)
    return (
        np.moveaxis(found, list(axes), [table.axis % (found.ndim - t.ndim + 1) + i for i in axes]) if t.ndim else found
    )
