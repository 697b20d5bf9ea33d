"""SciPy's interpolants of one variable."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..foreign import Modelled, Viewer
from ..operands import as_array, own
from ..tables import linear, polynomials
from ..values import Recording


def _of_b_spline(recording: Recording, spline: Any, extrapolates: Any, t: Any, nu: int = 0) -> Any:
    knots = np.unique(spline.t[spline.k : len(spline.t) - spline.k])
    rows = [
        np.moveaxis(spline(knots[:-1], nu + m), spline.axis, 0) / math.factorial(m) for m in range(spline.k - nu + 1)
    ]
    return polynomials(recording, knots, np.array(rows[::-1]), extrapolates, t)


def _steps(recording: Recording, kind: str, x: np.ndarray, y: np.ndarray, t: Any) -> Any:
    """The search is a switch, which the solve locates."""
    edges = {"previous": x[1:], "next": x[:-1]}.get(kind, x[:-1] / 2 + x[1:] / 2)
    side: Any = "right" if kind in ("previous", "nearest-up") else "left"
    return own(recording, y)[np.searchsorted(edges.astype(float), t, side)]


def _of_interp1d(recording: Recording, table: Any, t: Any) -> Any:
    """It has no public account of its kind."""
    x, y, kind = table.x, np.moveaxis(table.y, table.axis, 0), table._kind
    if table.bounds_error and recording.catches and np.any((t < x[0]) | (t > x[-1])):
        raise ValueError
    extrapolates = not table.bounds_error
    if kind == "linear":
        found = linear(recording, x, y, extrapolates, t)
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


def _on_axis(found: Any, t: Any, axis: int) -> Any:
    """The axes of `t` take the place of the table's own."""
    axes = list(range(t.ndim))
    return np.moveaxis(found, axes, [axis % (found.ndim - t.ndim + 1) + i for i in axes]) if t.ndim else found


def _interp1d(table: Any, view: Viewer) -> Modelled:
    def model(recording: Recording, x: Any) -> Any:
        t = as_array(recording, x, float)
        return _on_axis(_of_interp1d(recording, table, t), t, table.axis)

    return Modelled(table, view, model)


def _of_pieces(recording: Recording, table: Any, extrapolates: Any, t: Any, nu: int) -> Any:
    pieces = table.derivative(nu) if nu else table
    return polynomials(recording, pieces.x, pieces.c, extrapolates, t)


def _spline(evaluated: Callable[..., Any]) -> Callable[[Any, Viewer], Modelled]:
    def stand_in(table: Any, view: Viewer) -> Modelled:
        def model(recording: Recording, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
            t, extrapolates = as_array(recording, x, float), table.extrapolate if extrapolate is None else extrapolate
            return _on_axis(evaluated(recording, table, extrapolates, t, nu), t, table.axis)

        return Modelled(table, view, model)

    return stand_in


_PIECEWISE = "Akima1DInterpolator", "CubicHermiteSpline", "CubicSpline", "PchipInterpolator", "PPoly"

FUNCTIONS: dict[str, Callable[..., Any]] = {}
OBJECTS: dict[str, Callable[..., Any]] = {
    **{f"scipy.interpolate.{name}": _spline(_of_pieces) for name in _PIECEWISE},
    "scipy.interpolate.BSpline": _spline(_of_b_spline),
    "scipy.interpolate.interp1d": _interp1d,
}
