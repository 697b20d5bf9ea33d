"""The functions of `scipy.linalg`, `scipy.special` and `scipy.integrate` that are NumPy's in all but name."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..foreign import Modelled, Viewer
from ..operands import as_array
from ..values import Recording


def _as_numpys(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda recording, *args, **options: recording.function(fn, args, options)


def _peak(a: Any, axis: Any) -> Any:
    peak = np.max(a, axis, keepdims=True)
    return np.where(np.isfinite(peak), peak, 0)


def _softmax(recording: Recording, x: Any, axis: Any = None) -> Any:
    x = as_array(recording, x)
    weights = np.exp(x - np.max(x, axis, keepdims=True))
    return weights / np.sum(weights, axis, keepdims=True)


def _logsumexp(recording: Recording, a: Any, axis: Any = None, b: Any = None, keepdims: bool = False) -> Any:
    a = np.atleast_1d(as_array(recording, a))
    a = a if b is None else np.where(as_array(recording, b) == 0, -np.inf, a)
    terms = np.exp(a - (peak := _peak(a, axis)))
    found = peak + np.log(np.sum(terms if b is None else as_array(recording, b) * terms, axis, keepdims=True))
    return found if keepdims else np.squeeze(found, axis)


def _det(recording: Recording, a: Any) -> Any:
    """It is a double for a matrix of single precision too."""
    found = recording.function(np.linalg.det, [a], {})
    return found.astype(np.result_type(found.dtype, float), copy=False)


def _solve(recording: Recording, a: Any, b: Any) -> Any:
    if as_array(recording, a).ndim != 2:
        recording.refuse("calls SciPy's `solve` on other than one matrix", "Use `np.linalg.solve`.")
    return recording.function(np.linalg.solve, [a, b], {})


def _polynomial(x: np.poly1d, view: Viewer) -> Modelled:
    return Modelled(x, view, lambda recording, val: recording.function(np.polyval, (x.coeffs, val), {}))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "scipy.integrate.trapezoid": _as_numpys(np.trapezoid),
    "scipy.linalg.det": _det,
    "scipy.linalg.inv": lambda recording, a: recording.function(np.linalg.inv, [a], {}),
    "scipy.linalg.norm": lambda recording, a, *args, **options: recording.function(np.linalg.norm, [a, *args], options),
    "scipy.linalg.solve": _solve,
    "scipy.special.logsumexp": _logsumexp,
    "scipy.special.softmax": _softmax,
}
OBJECTS: dict[str, Callable[..., Any]] = {"numpy.poly1d": _polynomial}
