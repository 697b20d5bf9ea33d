"""The coefficients of a function that is a polynomial in each of some steps, from its values."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# LSODA's polynomials have the most terms, 13. The further samples show the noise, or that it is no polynomial.
_MOST_TERMS, _SAMPLES = 13, 16
# The counts of terms and of pieces are rounded up, so that few of them need compiling.
_TERMS = 6, 8, _MOST_TERMS
_MOST_VALUES = 30_000_000
# Pieces are added beyond each end, as far as this multiple of the span.
_REACH = 64


class Pieces(NamedTuple):
    """As `tables.polynomials` takes them."""

    knots: np.ndarray
    coefficients: np.ndarray


@functools.cache
def _matrices() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Chebyshev's points in (0, 1), the map from values there to a Chebyshev series, and from that to powers."""
    angles = np.pi * (np.arange(_SAMPLES) + 0.5) / _SAMPLES
    to_series = 2 / _SAMPLES * np.cos(np.outer(np.arange(_SAMPLES), angles))
    to_series[0] /= 2
    to_powers = np.zeros((_MOST_TERMS, _MOST_TERMS))
    for k in range(_MOST_TERMS):
        to_powers[: k + 1, k] = np.polynomial.Chebyshev.basis(k, [0, 1]).convert(kind=np.polynomial.Polynomial).coef
    return (1 + np.cos(angles)) / 2, to_series, to_powers


def _beyond(step: float, span: float) -> np.ndarray:
    """Distances from an end, which double. Samples within its step alone would extrapolate their rounding errors."""
    return step * 2.0 ** np.arange(np.ceil(np.log2(_REACH * span / step)))


def _extended(ends: np.ndarray) -> tuple[np.ndarray, slice]:
    """The knots, and which of their pieces lie between the `ends`."""
    steps = np.diff(ends) if len(ends) > 1 else np.array([1 + abs(ends[0])])
    before, after = (_beyond(step, steps.sum()) for step in steps[[0, -1]])
    return np.concatenate([ends[0] - before[::-1], ends, ends[-1] + after]), slice(len(before), -len(after))


def _trimmed(series: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Without the terms that are noise. The margin is wider for the degree, and in the pieces that extrapolate."""
    is_kept, is_clear = abs(series) > noise, abs(series) > 16 * noise
    is_kept[:, [0, -1]] = is_clear[:, [0, -1]]
    is_kept[1 + np.flatnonzero(is_clear.any((1, 2))).max(initial=0) :] = False
    is_kept[0] = True
    return np.where(is_kept, series, 0)[:_MOST_TERMS]


def _padded(knots: np.ndarray, coefficients: np.ndarray) -> Pieces:
    """With copies of the first piece that have no width."""
    count = len(knots) - 1
    terms = next(x for x in _TERMS if not coefficients[x:].any())
    pieces = np.maximum(np.arange(count - (1 << (count - 1).bit_length()), count + 1), 0)
    return Pieces(knots[pieces], coefficients[:terms][::-1][:, pieces[:-1]])


def of_fractions(knots: np.ndarray, widths: np.ndarray, series: np.ndarray) -> Pieces | None:
    """From a power series in the fraction of each width. Its axes are the piece, the power and the component."""
    coefficients = np.zeros((_MOST_TERMS, len(widths), series.shape[2]), np.result_type(series, float))
    coefficients[: series.shape[1]] = series.swapaxes(0, 1)
    return _in_offsets(knots.astype(float), widths[:, None], coefficients)


def _in_offsets(knots: np.ndarray, widths: np.ndarray, coefficients: np.ndarray) -> Pieces | None:
    for power in range(1, _MOST_TERMS):
        coefficients[power:] /= widths
    return _padded(knots, coefficients) if np.isfinite(coefficients).all() else None


def sampled(fn: Callable[[np.ndarray], np.ndarray], ends: np.ndarray) -> Pieces | None:
    """`fn` gives a column for each time, and continues its first and last polynomials beyond the `ends` of its steps.

    It is `None` if the function is no such thing, or is too large.
    """
    (knots, inside), (fractions, to_series, to_powers) = _extended(np.unique(ends).astype(float)), _matrices()
    widths = np.diff(knots)[:, None]
    if np.size(fn(knots[:1])) * len(widths) * _SAMPLES > _MOST_VALUES:
        return None
    values = fn((knots[:-1] + fractions[:, None] * widths.T).ravel()).T.reshape(_SAMPLES, len(widths), -1)
    series, eps, sizes = np.tensordot(to_series, values, 1), np.finfo(values.dtype).eps, abs(values).max(0)
    # The values are rounded, and so are their times.
    rounding = 8 * eps * (sizes + abs(series[1:]).sum(0) * abs(knots[1:, None]) / widths)
    noise = abs(series[_MOST_TERMS:]).max(0)
    if not np.all(noise[inside] <= (rounding + eps**0.75 * sizes[inside].max(0, initial=0))[inside]):
        return None
    return _in_offsets(knots, widths, np.tensordot(to_powers, _trimmed(series, np.maximum(rounding, 4 * noise)), 1))
