"""Holding the steps to `nonnegative`: Shampine, Thompson, Kierzenka and Byrne, Appl. Math. Comput. 170 (2005)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._control.controller import Controller, Error
from .._control.norm import Measured, Norm, Taken
from .._core.norms import largest
from .._core.results import RESULTS, SUCCESS, first_failure
from .._core.trees import any_of, cast, scale
from .._core.types import Packed, PyTree, Scalar
from .._solvers.method import Method
from .._tracing.flow import when

# In absolute tolerances: how far a step's error may take a component below zero, and how far the field itself may.
_SLIP, _DEFICIT = 0.1, 10
# The relative tolerance of steps that have none.
_RTOL = 1e-3
NEGATIVE = "went_negative"  # The key in `stats`.


class Balance(NamedTuple):
    peaks: Packed  # Each component's largest value so far. Its error may be the relative tolerance of that.
    negative: Packed  # Flags those that have truly gone below zero.


class Positivity(Norm):
    name = "nonnegative"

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

    def measure(self, state: Balance, taken: Taken, error: Error) -> Measured:
        """What the field accounts for is no error. But such a step stops near the most deficit, to tell the time."""
        if not self._is_adaptive:
            return Measured(error, state)
        balance, step, trial = state, taken.step, taken.trial
        before, after = self._values(taken.start.y), self._values(trial.y1)
        slips, deficits = self._allowed(balance.peaks, _SLIP, 1e-4), self._allowed(balance.peaks, _DEFICIT, 1)
        drops = jax.tree.map(lambda a, b: jnp.maximum(jnp.minimum(a, 0) - b, 0), before, after)
        is_suspect = (error.size < 1) & _any(jax.tree.map(jnp.greater, drops, slips))

        def excess(drop: Array, fall: Array, slip: Array, deficit: Array) -> Array:
            return jnp.maximum((drop - scale(2 * step.length, fall)) / slip, drop / (2 * deficit))

        size = largest(jax.tree.map(excess, drops, self._falls(step.t1, trial.y1, is_suspect), slips, deficits))
        return Measured(error.raised_to(jnp.where(is_suspect, size, 0)), state)

    def after(self, measured: Balance, taken: Taken, end: tuple[Array, Packed], accepted: Scalar) -> Balance:
        """A component is negative if an effect made it so, or if the field drives it down."""
        balance, (t, y) = measured, end
        old, start, last = map(self._values, (taken.before.y, taken.start.y, y))
        deficits = self._allowed(balance.peaks, _DEFICIT, 1)
        are_deep = [accepted & (x < -deficit) for x, deficit in zip(last, deficits, strict=True)]
        negative = jax.tree.map(
            lambda is_deep, fall, old, start, deficit: (is_deep & (fall > 0)) | (start < jnp.minimum(old, 0) - deficit),
            *(are_deep, self._falls(t, y, _any(are_deep)), old, start, deficits),
        )
        peaks = [
            jnp.where(accepted, jnp.fmax(peak, jnp.fmax(a, b)), peak)
            for peak, a, b in zip(balance.peaks, start, last, strict=True)
        ]
        return Balance(peaks, negative)

    def result(self, state: Balance) -> Scalar:
        return first_failure(SUCCESS, _any(state.negative), RESULTS.negative_state)


def _any(flags: PyTree) -> Scalar:
    return any_of(map(jnp.any, flags))
