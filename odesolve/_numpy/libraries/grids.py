"""SciPy's interpolation on a rectangular grid. The search for a cell is a switch, which the solve locates."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..foreign import Modelled, Viewer
from ..operands import as_array
from ..values import Recording
from .arguments import doubles, option


def _points(recording: Recording, xi: Any, count: int) -> Any:
    """With their `count` coordinates on the last axis. A tuple holds one array for each coordinate."""
    xi = xi[0] if type(xi) is tuple and len(xi) == 1 else xi
    if type(xi) is tuple:
        parts = [doubles(recording, "xi", x) for x in xi]
        shape = np.broadcast_shapes(*(x.shape for x in parts))
        points = np.stack([np.broadcast_to(x, shape) for x in parts], -1) if shape else as_array(recording, parts)
    else:
        points = doubles(recording, "xi", xi)
        points = points.reshape(-1, count) if points.ndim == 1 else points
    if points.shape[-1:] != (count,):
        raise ValueError(f"Each point must have {count} coordinates.")
    return points


def _cell(recording: Recording, knots: np.ndarray, x: Any) -> tuple[Any, Any]:
    """The interval of each `x`, or the nearest, and the fraction of it that lies below `x`."""
    if len(knots) < 2:
        recording.refuse("interpolates on a grid with one point along an axis")
    cell = np.searchsorted(knots[1:-1], x, "right") if len(knots) > 2 else np.zeros(x.shape, int)[()]
    starts, widths = as_array(recording, knots[:-1]), as_array(recording, np.diff(knots))
    return cell, (x - starts[cell]) / widths[cell]


def _linear(values: Any, cells: Sequence[Any], fractions: Sequence[Any], spread: Callable[[Any], Any]) -> Any:
    """The sum over the corners of each cell."""
    found, weights = 0, [(1 - x, x) for x in map(spread, fractions)]
    for corner in itertools.product((0, 1), repeat=len(cells)):
        weight = math.prod(pair[side] for pair, side in zip(weights, corner, strict=True))
        found = found + weight * values[tuple(cell + side for cell, side in zip(cells, corner, strict=True))]
    return found


def _interpolated(recording: Recording, table: Any, values: Any, points: Any, method: Any) -> Any:
    """The `table` gives the grid, whose knots rise, and what happens outside it."""
    if method not in ("linear", "nearest"):
        recording.refuse(f"interpolates on a grid by the method {method!r}", 'Use "linear" or "nearest".')
    grid = [np.asarray(x, float) for x in table.grid]
    coordinates = [points[i] if points.ndim == 1 else points[..., i] for i in range(len(grid))]

    def spread(x: Any) -> Any:
        """Over the axes of a value."""
        return np.reshape(x, x.shape + (1,) * (values.ndim - len(grid))) if x.ndim else x

    cells, fractions = zip(*map(functools.partial(_cell, recording), grid, coordinates), strict=True)
    if method == "linear":
        found = _linear(values, cells, fractions, spread)
    else:
        found = values[tuple(cell + (x > 0.5) for cell, x in zip(cells, fractions, strict=True))]
    if table.bounds_error or table.fill_value is not None:
        is_outside = np.any((points < [x[0] for x in grid]) | (points > [x[-1] for x in grid]), -1)
        if table.bounds_error:
            recording.require(~np.any(is_outside | np.isnan(points).any(-1)), ValueError)
            return found
        if np.ndim(table.fill_value) > values.ndim - len(grid):
            recording.refuse("has a `fill_value` with more axes than a value")
        found = np.where(spread(is_outside), np.asarray(table.fill_value, found.dtype), found)
    return np.where(spread(np.isnan(points).any(-1)), np.nan, found)


def _interpolator(table: Any, view: Viewer) -> Modelled:
    def model(recording: Recording, xi: Any, method: Any = None) -> Any:
        method, values = table.method if method is None else method, as_array(recording, view(table.values))
        # SciPy's "nearest" keeps the type of the values.
        values = doubles(recording, "values", values, True) if method == "nearest" else values
        return _interpolated(recording, table, values, _points(recording, xi, len(table.grid)), method)

    return Modelled(table, view, model)


def _interpn(
    recording: Recording, points: Any, values: Any, xi: Any, method: Any = "linear", bounds_error: Any = True,
    fill_value: Any = np.nan,
) -> Any:  # fmt: skip
    """The `values` may be unknown too."""
    grid, values = option(recording, "points", points), doubles(recording, "values", values, may_be_complex=True)
    outside = {"bounds_error": option(recording, "bounds_error", bounds_error)}
    outside["fill_value"] = option(recording, "fill_value", fill_value)
    table = sys.modules["scipy.interpolate"].RegularGridInterpolator(grid, values.like, **outside)
    rising = values[tuple(slice(None, None, -1 if x[0] > x[-1] else 1) for x in map(np.asarray, grid))]
    at = _points(recording, xi, len(table.grid))
    return _interpolated(recording, table, rising, as_array(recording, np.atleast_2d(at)), method)


FUNCTIONS: dict[str, Callable[..., Any]] = {"scipy.interpolate.interpn": _interpn}
OBJECTS: dict[str, Callable[..., Any]] = {"scipy.interpolate.RegularGridInterpolator": _interpolator}
