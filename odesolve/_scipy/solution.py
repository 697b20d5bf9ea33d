"""`sol`, the solution of an eager solve as a function of time."""

import bisect
import functools
from typing import Any

import numpy as np

from .._core.errors import InputError
from .._core.lazy import jax
from .late import with_jax


class Polynomials:
    """One for each step, in the fraction of the step, from the constant term upwards.

    Attributes:
        ts: The start of each step, and the end of the last.
        lengths: Those that the steps would have had but for events.
        coefficients: With the axes step, power and component.
        nonnegative: Flags the components that are cut off at zero, unless it is `None`.
    """

    def __init__(self, ts: np.ndarray, lengths: np.ndarray, coefficients: np.ndarray, nonnegative: Any) -> None:
        self.ts, self.lengths = ts, np.where(lengths == 0, 1, lengths)
        self.coefficients, self.nonnegative = coefficients, nonnegative

    @functools.cached_property
    def _powers(self) -> np.ndarray:
        return np.arange(self.coefficients.shape[1], dtype=self.ts.dtype)

    def at_time(self, t: float) -> np.ndarray:
        step = bisect.bisect_left(self.ts.data, t, 1, len(self.lengths)) - 1
        fraction = (t - self.ts.item(step)) / self.lengths.item(step)
        return self._clipped(np.dot(fraction**self._powers, self.coefficients[step]))

    def at_times(self, ts: np.ndarray) -> np.ndarray:
        steps = self.ts[1 : len(self.lengths)].searchsorted(ts)
        fractions, ys = ((ts - self.ts[steps]) / self.lengths[steps])[:, None], self.coefficients[steps, -1]
        for power in reversed(range(self.coefficients.shape[1] - 1)):
            ys *= fractions
            ys += self.coefficients[steps, power]
        return self._clipped(ys)

    def _clipped(self, ys: np.ndarray) -> np.ndarray:
        return ys if self.nonnegative is None else np.where(self.nonnegative, np.maximum(ys, 0), ys)


class OdeSolution:
    """The solution as a function of a time or a vector of them, with shape `(n,)` or `(n, len(t))`.

    Beyond `t_min` and `t_max` it continues the first or last step's polynomial, as SciPy's does.
    """

    def __init__(self, dense: Any, sign: float) -> None:
        """`dense` is `Polynomials` or a `DenseInterpolation`, in the time `sign * t`."""
        self._dense, self._sign = dense, sign
        self.ts = sign * np.asarray(dense.ts)[: getattr(dense, "ts_size", None)]
        self.t_min, self.t_max, self.n_segments = self.ts.min(), self.ts.max(), len(self.ts) - 1

    def __getstate__(self) -> dict[str, Any]:
        """JAX's arrays would be unpickled in single precision."""
        is_plain = type(self._dense) is Polynomials
        return vars(self) if is_plain else vars(self) | {"_dense": jax.tree.map(np.asarray, self._dense)}

    def __call__(self, t: Any) -> np.ndarray:
        if not isinstance(t, float) and (t := np.asarray(t, np.float64)).ndim > 1:
            raise InputError(f"`t` must be a time or a vector of times, but it has shape {t.shape}.")
        is_one = isinstance(t, float) or not t.ndim
        if type(self._dense) is Polynomials:
            return self._dense.at_time(self._sign * float(t)) if is_one else self._dense.at_times(self._sign * t).T
        self._dense, ys = with_jax.values_at(self._dense, np.ravel(self._sign * t))
        return ys[0] if is_one else ys.T
