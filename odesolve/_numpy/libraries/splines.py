"""SciPy's interpolants of one variable."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..foreign import Modelled, Viewer
from ..operands import as_array, own
from ..tables import linear, polynomials
from ..values import Recording
from .arguments import option

# Two pieces meet if they differ by less than this fraction of the largest value.
_ROUNDING = 1e-10
# What FITPACK does beyond the ends, by the numbers and the names that `ext` may be.
_EXTRAPOLATE, _ZEROS, _RAISE, _CONSTANT = range(4)
_EXT_NAMES = {"extrapolate": _EXTRAPOLATE, "zeros": _ZEROS, "raise": _RAISE, "const": _CONSTANT}


def _abscissae(recording: Recording, x: Any) -> Any:
    if (t := as_array(recording, x)).dtype.kind == "c":
        recording.refuse("interpolates at a complex number")
    return as_array(recording, t, float)


def _spread(t: Any, axes: int) -> Any:
    """Over so many axes of a value."""
    return t.reshape(t.shape + (1,) * axes) if t.ndim and axes else t


def _has_jumps(knots: np.ndarray, coefficients: np.ndarray, is_periodic: bool) -> bool:
    widths = np.diff(knots).reshape(-1, *[1] * (coefficients.ndim - 2))
    starts, ends = coefficients[-1], np.polyval(coefficients, widths)
    gaps = (np.roll(starts, -1, 0) - ends)[: None if is_periodic else -1]
    return not np.all(abs(gaps) <= _ROUNDING * np.maximum(abs(starts), abs(ends)).max(0))


def _searched(recording: Recording, knots: np.ndarray, coefficients: np.ndarray, t: Any, side: Any = "right") -> Any:
    """Polynomials that extrapolate. The search is a switch, which the solve locates."""
    piece = np.searchsorted(knots[1:-1], t, side) if len(knots) > 2 else np.zeros(t.shape, int)[()]
    offset = _spread(t - own(recording, knots)[piece], coefficients.ndim - 2)
    found = 0.0
    for row in coefficients:
        found = found * offset + own(recording, row)[piece]
    return found


def _pieces(recording: Recording, knots: np.ndarray, coefficients: np.ndarray, extrapolates: Any, t: Any) -> Any:
    """As `polynomials`, which is for pieces that meet."""
    knots, is_periodic = knots.astype(float), extrapolates == "periodic"
    if knots[0] > knots[-1] or not _has_jumps(knots, coefficients, is_periodic):
        return polynomials(recording, knots, coefficients, extrapolates, t)
    t = knots[0] + (t - knots[0]) % (knots[-1] - knots[0]) if is_periodic else t
    found = _searched(recording, knots, coefficients, t)
    is_outside = _spread((t < knots[0]) | (t > knots[-1]), coefficients.ndim - 2)
    return found if extrapolates else np.where(is_outside, np.nan, found)


def _of_b_spline(recording: Recording, spline: Any, extrapolates: Any, t: Any, nu: int = 0) -> Any:
    knots = spline.t[spline.k : len(spline.t) - spline.k]
    if knots[0] == knots[1] or knots[-2] == knots[-1]:
        recording.refuse("evaluates a B-spline whose first or last interval is empty")
    knots, rows = np.unique(knots), []
    for m in range(max(spline.k - nu, 0) + 1):
        rows.append(np.moveaxis(spline(knots[:-1], nu + m, True), spline.axis, 0) / math.factorial(m))
    return _pieces(recording, knots, np.array(rows[::-1]), extrapolates, t)


def _of_ppoly(recording: Recording, table: Any, extrapolates: Any, t: Any, nu: int) -> Any:
    pieces = table.derivative(nu) if nu else table
    return _pieces(recording, pieces.x, pieces.c, extrapolates, t)


def _on_axis(found: Any, t: Any, axis: int) -> Any:
    """The axes of `t` take the place of the table's own."""
    axes = list(range(t.ndim))
    return np.moveaxis(found, axes, [axis % (found.ndim - t.ndim + 1) + i for i in axes]) if t.ndim else found


def _spline(evaluated: Callable[..., Any]) -> Callable[[Any, Viewer], Modelled]:
    def stand_in(table: Any, view: Viewer) -> Modelled:
        def model(recording: Recording, x: Any, nu: Any = 0, extrapolate: Any = None) -> Any:
            extrapolates = table.extrapolate if extrapolate is None else option(recording, "extrapolate", extrapolate)
            if (nu := option(recording, "nu", nu)) < 0:
                recording.refuse("asks a spline for a derivative of negative order")
            t = _abscissae(recording, x)
            return _on_axis(evaluated(recording, table, extrapolates, t, nu), t, table.axis)

        return Modelled(table, view, model)

    return stand_in


def _steps(recording: Recording, kind: str, x: np.ndarray, y: np.ndarray, t: Any) -> Any:
    """The search is a switch, which the solve locates."""
    edges = {"previous": x[1:], "next": x[:-1]}.get(kind, x[:-1] / 2 + x[1:] / 2)
    side: Any = "right" if kind in ("previous", "nearest-up") else "left"
    return own(recording, y)[np.searchsorted(edges, t, side)]


def _broken_line(recording: Recording, table: Any, x: np.ndarray, y: np.ndarray, t: Any) -> Any:
    """With a knot that comes twice, or a NaN. A knot belongs to the piece on its right if SciPy calls `np.interp`."""
    if len(x) < 2 or x[0] == x[1] or x[-2] == x[-1] or np.isinf(y).any():
        recording.refuse("interpolates in a table with an infinite value, or with no width at an end")
    widths, is_numpys = np.diff(x), table._call.__name__ == "_call_linear_np"
    slopes = (np.diff(y, axis=0).T / np.where(widths == 0, 1, widths)).T
    found = _searched(recording, x, np.array([slopes, y[:-1]]), t, "right" if is_numpys else "left")
    if not (is_numpys and np.isnan(y).any()):
        return found
    before = np.maximum(np.searchsorted(x, t, "right") - 1, 0)
    return np.where(own(recording, x)[before] == t, own(recording, y)[before], found)


def _unfilled(recording: Recording, table: Any, t: Any) -> Any:
    """An `interp1d` as if it extrapolated. It has no public account of its kind."""
    x, y, kind = table.x.astype(float), np.moveaxis(table.y, table.axis, 0), table._kind
    if not np.isfinite(x).all() or (kind == "spline" and not np.isfinite(y).all()):
        recording.refuse("interpolates in a table that is not finite")
    if kind == "linear":
        y, is_plain = y.astype(np.result_type(y, float)), len(x) > 1 and np.diff(x).all() and np.isfinite(y).all()
        return linear(recording, x, y, True, t) if is_plain else _broken_line(recording, table, x, y, t)
    if kind != "spline":
        return _steps(recording, kind, x, y, t)
    if not table._spline.k:
        return np.where(_spread(np.isnan(t), y.ndim - 1), np.nan, _steps(recording, "previous", x, y, t))
    return _of_b_spline(recording, table._spline, True, t).reshape(t.shape + y.shape[1:])


def _of_interp1d(recording: Recording, table: Any, t: Any) -> Any:
    found, (first, last) = _unfilled(recording, table, t), table.x[[0, -1]].astype(float)
    if table.bounds_error:
        recording.require(~np.any((t < first) | (t > last)), ValueError)
    if table.bounds_error or isinstance(table.fill_value, str):
        return found
    t, (below, above) = _spread(t, table.y.ndim - 1), np.moveaxis(table([-np.inf, np.inf]), table.axis, 0)
    return np.where(t < first, below, np.where(t > last, above, found))


def _interp1d(table: Any, view: Viewer) -> Modelled:
    def model(recording: Recording, x: Any) -> Any:
        t = _abscissae(recording, x)
        return _on_axis(_of_interp1d(recording, table, t), t, table.axis)

    return Modelled(table, view, model)


def _of_fitpack(recording: Recording, tck: Any, t: Any, nu: Any, ext: Any) -> Any:
    spline = sys.modules["scipy.interpolate"].BSpline(*tck)
    if not 0 <= nu <= spline.k or ext not in range(4):
        raise ValueError("The order of the derivative, or `ext`, is out of range.")
    if nu and ext == _CONSTANT:  # SciPy's then extrapolates, against its manual.
        recording.refuse("asks for a derivative of a spline with `ext=3`", "Call its `derivative()` first.")
    first, last = spline.t[[spline.k, -spline.k - 1]]
    inside = np.clip(t, first, last) if ext == _CONSTANT else t
    # Where the pieces are constant, FITPACK gives the last for NaN.
    found = _of_b_spline(recording, spline, True, np.fmin(inside, last) if nu == spline.k else inside, nu)
    if ext == _RAISE:
        recording.require(~np.any((t < first) | (t > last)), ValueError)
    return np.where((t < first) | (t > last), 0.0, found) if ext == _ZEROS else found


def _univariate(spline: Any, view: Viewer) -> Modelled:
    def model(recording: Recording, x: Any, nu: Any = 0, ext: Any = None) -> Any:
        ext = spline.ext if ext is None else option(recording, "ext", ext)
        t, nu = _abscissae(recording, x), option(recording, "nu", nu)
        return _of_fitpack(recording, spline._eval_args, t, nu, _EXT_NAMES.get(ext, ext))

    return Modelled(spline, view, model)


def _splev(recording: Recording, x: Any, tck: Any, der: Any = 0, ext: Any = 0) -> Any:
    """A curve from `splprep` has a list of coefficients for each coordinate, and gives a list."""
    tck, der, ext = option(recording, "tck", tck), option(recording, "der", der), option(recording, "ext", ext)
    t = _abscissae(recording, x)
    if type(tck) is sys.modules["scipy.interpolate"].BSpline and tck.c.ndim == 1 and ext == 0 and der >= 0:
        return _of_b_spline(recording, tck, True, t, der)
    if type(tck) not in (list, tuple) or np.ndim(tck[1]) > 2 or np.iscomplexobj(tck[1]):
        recording.refuse("gives `splev` something other than knots, real coefficients and a degree")
    knots, coefficients, degree = tck
    if np.ndim(coefficients) == 1:
        return _of_fitpack(recording, tck, t, der, ext)
    return [_of_fitpack(recording, (knots, row, degree), t, der, ext) for row in coefficients]


_PIECEWISE = "Akima1DInterpolator", "CubicHermiteSpline", "CubicSpline", "PchipInterpolator", "PPoly"

FUNCTIONS: dict[str, Callable[..., Any]] = {"scipy.interpolate.splev": _splev}
OBJECTS: dict[str, Callable[..., Any]] = {
    **{f"scipy.interpolate.{name}": _spline(_of_ppoly) for name in _PIECEWISE},
    **{f"scipy.interpolate.{kind}UnivariateSpline": _univariate for kind in ("", "Interpolated", "LSQ")},
    "scipy.interpolate.BSpline": _spline(_of_b_spline),
    "scipy.interpolate.interp1d": _interp1d,
}
