"""The integrals of samples in `scipy.integrate`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..operands import as_array
from ..values import Recording
from .arguments import doubles, option


def _samples(recording: Recording, y: Any, x: Any, dx: Any, axis: Any) -> tuple[Any, Any]:
    """The values and the widths between them, each along its last axis."""
    y = np.moveaxis(doubles(recording, "y", y, may_be_complex=True), axis, -1)
    if x is None:
        if (dx := doubles(recording, "dx", dx)).ndim:
            recording.refuse("gives an array as `dx`")
        return y, dx * as_array(recording, np.ones(y.shape[-1] - 1))
    x = doubles(recording, "x", x)
    x = np.moveaxis(x, axis, -1) if x.ndim > 1 else x
    if x.ndim not in (1, y.ndim) or x.shape[-1] != y.shape[-1]:
        raise ValueError("The shapes of `x` and `y` differ.")
    return y, x[..., 1:] - x[..., :-1]


def _trapezoids(y: Any, h: Any) -> Any:
    return h * (y[..., 1:] + y[..., :-1]) / 2


def _ratio(a: Any, b: Any) -> Any:
    """Where two points coincide, SciPy takes a ratio of widths to be zero."""
    is_zero = b == 0
    return np.where(is_zero, 0.0, a / np.where(is_zero, 1.0, b))


def _pairs(y: Any, h: Any) -> Any:
    """The integral of the parabola through each pair of intervals."""
    end = h.shape[-1] // 2 * 2
    a, b = h[..., 0:end:2], h[..., 1:end:2]
    weights = 2 - _ratio(b, a), _ratio((a + b) ** 2, a * b), 2 - _ratio(a, b)
    return (a + b) / 6 * sum(weight * y[..., i : end + i : 2] for i, weight in enumerate(weights))


def _last_interval(y: Any, h: Any) -> Any:
    """The integral over it of the parabola through the last three points."""
    a, b = h[..., -2], h[..., -1]
    weights = -_ratio(b**2, a * (a + b)), _ratio(b + 3 * a, a), _ratio(2 * b + 3 * a, a + b)
    return b / 6 * sum(weight * y[..., i - 3] for i, weight in enumerate(weights))


def _simpson(recording: Recording, y: Any, x: Any = None, *, dx: Any = 1.0, axis: Any = -1) -> Any:
    y, h = _samples(recording, y, x, dx, axis)
    if y.shape[-1] < 3:
        return np.sum(_trapezoids(y, h), -1)
    total = np.sum(_pairs(y, h), -1)
    return total if y.shape[-1] % 2 else total + _last_interval(y, h)


def _cumulative_trapezoid(
    recording: Recording, y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1, initial: Any = None
) -> Any:
    found = np.cumsum(_trapezoids(*_samples(recording, y, x, dx, axis)), -1)
    if (initial := option(recording, "initial", initial)) is not None:
        if not np.isscalar(initial) or initial != 0:
            recording.refuse("gives as `initial` something other than 0")
        found = np.concatenate([np.zeros((*found.shape[:-1], 1)), found], -1)
    return np.moveaxis(found, -1, axis)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "scipy.integrate.cumulative_trapezoid": _cumulative_trapezoid,
    "scipy.integrate.simpson": _simpson,
}
OBJECTS: dict[str, Callable[..., Any]] = {}
