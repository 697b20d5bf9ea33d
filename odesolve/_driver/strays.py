"""Keeping a stiff method from running away through a component that the equations keep positive.

A component cannot cross zero if its rate at zero does not point down. If a step takes it across all the same, it has
*strayed*. Most strays are far within the tolerance and come back, but in many reaction systems the equations drive a
negative concentration ever further down. So a clear overshoot is rejected, and a stray that sinks below `-atol` is
reflected to the positive side. No other state is ever changed, so totals stay conserved.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._control.controller import Error
from .._core.flow import repeat, when
from .._core.trees import cast, stop_gradient
from .._core.types import Packed, Scalar
from .._solvers.method import Accuracy, Interval, Trial
from .._solvers.stiff.base import flat_tolerances
from .._terms.dynamics import Dynamics
from .._terms.flat import Flat
from .._terms.system import absolute_tolerance

# In absolute tolerances: the depth of an overshoot that is worth a rejection, and the most that is reflected.
_OVERSHOOT, _DEEPEST = 1e-3, 3
# Noise makes overshoots that no shorter step cures. So only one attempt in so many is rejected, after the first few.
_PRICE, _SAVINGS = 8, 64
_REJECTED = 30.0  # An error that about halves the step.


class Strays(NamedTuple):
    mask: Array
    credit: Scalar


class Checked(NamedTuple):
    error: Error
    accepted: Strays | None  # What to carry for each verdict.
    rejected: Strays | None
    reflects: Scalar | None


class NoStrays:
    def init(self) -> Strays | None:
        return None

    def check(self, error: Error, step: Interval, y0: Packed, trial: Trial, strays: Any) -> Checked:
        return Checked(error, None, None, None)

    def reflected(self, y: Packed, reflects: Any) -> Packed:
        """The state from which the next step starts."""
        return y


class StrayGuard(NoStrays):
    """For a real state."""

    def __init__(self, dynamics: Dynamics, accuracy: Accuracy) -> None:
        self._flat, self._dynamics = Flat(dynamics.equation.layout, dynamics.equation.y0), dynamics
        y0 = stop_gradient(self._flat.ravel(dynamics.equation.y0))
        self._atol = absolute_tolerance(*flat_tolerances(self._flat, accuracy), y0)

    def init(self) -> Strays:
        return Strays(jnp.zeros_like(self._flat.ravel(self._dynamics.equation.y0), bool), jnp.int32(_SAVINGS))

    def check(self, error: Error, step: Interval, y0: Packed, trial: Trial, strays: Strays) -> Checked:
        before, after, is_viable = self._flat.ravel(y0), self._flat.ravel(trial.y1), error.size < 1
        crosses = (before >= 0) & (after < 0) & self._dynamics.has_rate
        suspects = crosses | (strays.mask & (after < 0))

        def examined(_: Checked) -> Checked:
            mask, depth = self._unexplained(step, after, suspects), -after / self._atol
            deepest, crossing = (jnp.max(jnp.where(x, depth, 0)) for x in (mask, mask & crosses))
            is_overshoot = (crossing > _OVERSHOOT) & (strays.credit >= _PRICE)
            rejects = is_overshoot | (crossing > 1) | (deepest >= _DEEPEST)
            widened = Error(jnp.where(rejects, _REJECTED, error.size), rejects | error.is_foreign)
            rejected = strays._replace(credit=strays.credit - _PRICE * cast(is_overshoot, np.int32))
            return Checked(widened, plain.accepted._replace(mask=mask), rejected, deepest > 1)  # type: ignore[union-attr]

        accepted = Strays(suspects, jnp.minimum(strays.credit + 1, _SAVINGS))
        plain = Checked(error._replace(is_foreign=jnp.asarray(error.is_foreign)), accepted, strays, jnp.array(False))
        return when(is_viable & jnp.any(crosses | (suspects & (after < -self._atol))), examined, plain)

    def _unexplained(self, step: Interval, y: Array, suspects: Array) -> Array:
        """The `suspects` that the field would not take below zero, while all of them are at zero."""
        zero = float(jnp.finfo(y.dtype).tiny) ** 0.5  # A user's function may divide by an exact one.

        def narrowed(carry: tuple[Scalar, Array]) -> tuple[Scalar, Array]:
            rate = self._flat.ravel(self._dynamics.rate(step.t1, self._flat.unravel(jnp.where(carry[1], zero, y))))
            left = carry[1] & (cast(step.length, y.dtype) * rate > 1e-3 * y)
            return jnp.any(left) & jnp.any(left != carry[1]), left

        return repeat(lambda carry: carry[0], narrowed, (jnp.array(True), suspects))[1]

    def reflected(self, y: Packed, reflects: Scalar) -> Packed:
        """It goes by depth and not by the mask, so a step's record is one flag."""
        values = self._flat.ravel(y)
        is_deep = reflects & (values < -self._atol) & (values > -_DEEPEST * self._atol)
        return list(self._flat.unravel(jnp.where(is_deep, -values, values)))
