"""Interpolation in one variable, as piecewise polynomials."""

from typing import Any

import numpy as np

from .calls import call
from .graph import POLYNOMIALS, TIME
from .operands import as_array, is_unknown, node_of, plain, result
from .signatures import SIGNATURES
from .values import Recording

# Steps end at the kinks of a table in time that has at most so many. A step across one would lose digits.
_MOST_KINKS = 2048
# JAX's `interp` may take knots that are closer for one.
_LEAST_WIDTH = 1e-31


def polynomials(recording: Recording, knots: np.ndarray, coefficients: np.ndarray, extrapolates: Any, t: Any) -> Any:
    """The highest power comes first, as in `PPoly`. The result has the axes of `t`, and then those of a value.

    Beyond its knots it is NaN, unless it `extrapolates`, which may be "periodic".
    """
    if knots[0] > knots[-1]:
        recording.refuse("interpolates on knots that fall")
    nodes = [node_of(recording, x) for x in (knots.astype(float), coefficients + 0.0, t)]
    like = np.ones(t.shape + coefficients.shape[2:], np.result_type(coefficients, float))
    is_kinked = len(coefficients) <= 2 and len(knots) <= _MOST_KINKS
    is_located = is_kinked and t.node.op is TIME and extrapolates != "periodic"
    return result(recording, POLYNOMIALS, nodes, like[()], (extrapolates, is_located))


def linear(recording: Recording, x: np.ndarray, y: np.ndarray, extrapolates: bool, t: Any) -> Any:
    widths = x[1:] - x[:-1]
    slopes = ((y[1:] - y[:-1]).T / np.where(widths == 0, 1, widths)).T
    return polynomials(recording, x, np.array([slopes, y[:-1]]), extrapolates, t)


def interp(recording: Recording, x: Any, xp: Any, fp: Any, *args: Any, **options: Any) -> Any:
    """`np.interp`. A known table in time is given a flat piece beyond each end."""
    t, xp, fp = (as_array(recording, part) for part in (x, xp, fp))
    is_periodic = options.get("period") is not None or len(args) > 2
    if not is_unknown(xp) and not is_periodic and not np.all(np.diff(plain(xp)) >= 0):
        recording.refuse("calls `interp` on knots that do not rise", "Sort them.")
    if args or options or is_unknown([xp, fp]) or t.node.op is not TIME or not np.isfinite(plain([xp, fp])).all():
        if not is_unknown(xp) and np.any(((widths := np.diff(plain(xp))) > 0) & (widths < _LEAST_WIDTH)):
            recording.refuse(f"calls `interp` on knots less than {_LEAST_WIDTH} apart", "Use other units.")
        return call(recording, np.interp, SIGNATURES[np.interp], (t, xp, fp, *args), options)
    knots, values = (part + 0.0 for part in plain([xp, fp]))
    np.interp(0, knots, values)  # For its errors.
    knots = np.concatenate([knots[:1] - 1 - abs(knots[:1]), knots, knots[-1:] + 1 + abs(knots[-1:])])
    return linear(recording, knots, np.concatenate([values[:1], values, values[-1:]]), True, t)
