"""Holding the steps to `nonnegative`: Shampine, Thompson, Kierzenka and Byrne, Appl. Math. Comput. 170 (2005)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._control.controller import Controller, Error
from .._core.norms import largest
from .._core.results import RESULTS, SUCCESS, first_failure
from .._core.trees import any_of, cast, scale
from .._core.types import Packed, PyTree, Scalar
from .._solvers.method import Interval, Method, Trial
from .._tracing.flow import when

# In absolute tolerances: how far a step's error may take a component below zero, and how far the field itself may.
_SLIP, _DEBT = 0.1, 10
# The relative tolerance of steps that have none.
_RTOL = 1e-3
NEGATIVE = "went_negative"  # The key in `stats`.


class Balance(NamedTuple):
    peaks: Packed  # Each component's largest value so far. Its error may be the relative tolerance of that.
    negative: Packed  # Flags those that have truly gone below zero.


class AnySign:
    def init(self, y0: Packed) -> Balance | None:
        return None

    def widen(self, error: Error, step: Interval, y0: Packed, trial: Trial, balance: Any) -> Error:
        """The larger of `error` and that of going below zero."""
        return error

    def after(self, balance: Any, old: Packed, start: Packed, t: Array, y: Packed, accepted: Scalar) -> Balance | None:
        """Once any effect has led from `old` to `start`, and a step from there to `y`."""
        return None

    def code(self, balance: Any) -> Scalar:
        return SUCCESS


class Positivity(AnySign):
    def __init__(self, mask: Packed, method: Method, controller: Controller) -> None:
        self._mask, self._rate, self._is_adaptive = mask, method.dynamics.rate, controller.is_adaptive
        tolerances = controller.tolerances() if controller.is_adaptive else (_RTOL, 0)
        self._rtol, self._atol = (x if isinstance(x, list) else [x] * len(mask) for x in tolerances)

    def _values(self, y: Packed) -> Packed:
        """Zero for the other components."""
        return [jnp.where(mask, x.real, 0) for mask, x in zip(self._mask, y, strict=True)]

    def _allowed(self, peaks: Packed, absolute: float, relative: float) -> Packed:
        return [
            absolute * cast(atol, peak.dtype) + relative * cast(rtol, peak.dtype) * peak + jnp.finfo(peak.dtype).tiny
            for rtol, atol, peak in zip(self._rtol, self._atol, peaks, strict=True)
        ]

    def _falls(self, t: Array, y: Packed, wanted: Scalar) -> Packed:
        """How fast the field takes each component down, even at zero. It is computed only if `wanted`."""
        zeros = [jnp.zeros_like(x.real) for x in y]
        return when(wanted, lambda _: [jnp.maximum(-f, 0) for f in self._values(self._rate(t, y))], zeros)

    def init(self, y0: Packed) -> Balance:
        values = self._values(y0)
        return Balance([jnp.maximum(x, 0) for x in values], [x < 0 for x in values])

    def widen(self, error: Error, step: Interval, y0: Packed, trial: Trial, balance: Balance) -> Error:
        """What the field accounts for is no error. But such a step stops near the most debt, to tell the time."""
        if not self._is_adaptive:
            return error
        before, after = self._values(y0), self._values(trial.y1)
        slips, debts = self._allowed(balance.peaks, _SLIP, 1e-4), self._allowed(balance.peaks, _DEBT, 1)
        drops = jax.tree.map(lambda a, b: jnp.maximum(jnp.minimum(a, 0) - b, 0), before, after)
        is_suspect = (error.size < 1) & _any(jax.tree.map(jnp.greater, drops, slips))

        def excess(drop: Array, fall: Array, slip: Array, debt: Array) -> Array:
            return jnp.maximum((drop - scale(2 * step.length, fall)) / slip, drop / (2 * debt))

        size = largest(jax.tree.map(excess, drops, self._falls(step.t1, trial.y1, is_suspect), slips, debts))
        size = jnp.where(is_suspect, cast(size, error.size.dtype), 0)
        return Error(jnp.maximum(error.size, size), size > error.size)

    def after(self, balance: Balance, old: Packed, start: Packed, t: Array, y: Packed, accepted: Scalar) -> Balance:
        (old, start, end), debts = map(self._values, (old, start, y)), self._allowed(balance.peaks, _DEBT, 1)
        are_deep = [accepted & (x < -debt) for x, debt in zip(end, debts, strict=True)]
        negative = jax.tree.map(
            lambda is_deep, fall, old, start, debt: (is_deep & (fall > 0)) | (start < jnp.minimum(old, 0) - debt),
            *(are_deep, self._falls(t, y, _any(are_deep)), old, start, debts),
        )
        peaks = [
            jnp.where(accepted, jnp.fmax(peak, jnp.fmax(a, b)), peak)
            for peak, a, b in zip(balance.peaks, start, end, strict=True)
        ]
        return Balance(peaks, negative)

    def code(self, balance: Balance) -> Scalar:
        return first_failure(SUCCESS, _any(balance.negative), RESULTS.negative_state)


def _any(flags: PyTree) -> Scalar:
    return any_of(map(jnp.any, flags))
