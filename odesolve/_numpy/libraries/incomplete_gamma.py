"""The regularised incomplete gamma functions P(a, z) and Q = 1 - P, with a fixed amount of work.

P is a power series up to two standard deviations above the mean, and Q an integral beyond that. Both follow from
Q(a, z) = ∫ exp(-u) u^(a - 1) du / Γ(a), from z to infinity.
"""

import functools
import math
import sys
from typing import Any

import numpy as np

from ..operands import is_unknown
from ..values import Recording

# The largest `a`, if it is unknown and if it is known. The count of terms and the rounding error grow with it.
_MOST_UNKNOWN, _MOST_KNOWN = 400, 1000
_FAR = 1e100  # Here Q has long been zero, and nothing overflows.


@functools.cache
def _laguerre() -> tuple[np.ndarray, np.ndarray]:
    return sys.modules["scipy.special"].roots_laguerre(64)


def _column(x: Any) -> Any:
    return np.reshape(x, (*x.shape, 1)) if x.ndim else x


def _series(a: Any, z: Any, largest: float) -> Any:
    """Σ z^k / (a (a + 1) … (a + k)), from k = 0."""
    k = np.arange(1.0, 8 * math.ceil((12 * math.sqrt(largest) + 30) / 8) + 1)
    return (1 + np.cumprod(_column(z) / (_column(a) + k), -1).sum(-1)) / a


def _integral(a: Any, z: Any) -> Any:
    """By Gauss–Laguerre quadrature. With u = z (1 + v / rate), the integrand begins to fall as exp(-v)."""
    (v, weights), rate = _laguerre(), z - a + 1
    x = v / _column(rate)
    return (weights * np.exp(_column(a - 1) * (np.log1p(x) - x))).sum(-1) / rate


def _largest(recording: Recording, a: Any) -> float:
    if is_unknown(a):
        recording.guard(np.all(~(a > _MOST_UNKNOWN)).node)  # type: ignore[attr-defined]
        return _MOST_UNKNOWN
    if (largest := float(np.max(np.where(a > 0, a, 0)))) > _MOST_KNOWN:
        recording.refuse(f"integrates a gamma distribution whose shape is above {_MOST_KNOWN}")
    return largest


def incomplete_gamma(recording: Recording, a: Any, z: Any, is_upper: bool) -> Any:
    """For `z` above zero."""
    z, border = np.minimum(z, _FAR), a + 2 * np.sqrt(a) + 2
    is_near, factor = z < border, np.exp(a * np.log(z) - z - sys.modules["scipy.special"].gammaln(a))
    lower = factor * _series(a, np.where(is_near, z, border), _largest(recording, a))
    upper = factor * _integral(a, np.where(is_near, border, z))
    return np.where(is_near, 1 - lower, upper) if is_upper else np.where(is_near, lower, 1 - upper)
