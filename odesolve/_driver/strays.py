"""Keeping a stiff method from running away through a component that the equations keep positive.

A component cannot cross zero if its rate at zero does not point down. If a step takes it across all the same, it has
*strayed*. Most strays are far within the tolerance and come back, but in many reaction systems the equations drive a
negative concentration ever further down. So a clear overshoot is rejected, and a stray that sinks below `-atol` is
reflected to the positive side and then followed more closely. No other state is changed, so totals stay conserved.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._control.controller import Error
from .._core.results import RESULTS, SUCCESS, first_failure
from .._core.trees import cast, stop_gradient
from .._core.types import Packed, Scalar
from .._solvers.method import Accuracy, Interval, Trial
from .._solvers.stiff.base import flat_tolerances
from .._terms.dynamics import Dynamics
from .._terms.flat import Flat
from .._terms.system import absolute_tolerance
from .._tracing.flow import repeat, when

# Depths below zero, in absolute tolerances: that of an overshoot worth a rejection, and the most that is reflected.
_OVERSHOOT, _DEEPEST = 1e-3, 3
# Noise makes overshoots that no shorter step cures. So only one attempt in so many is rejected, after the first few.
_PRICE, _SAVINGS = 8, 64
_REJECTED = 30.0  # An error that about halves the step.
_REBOUND = 0.1  # The share of its depth that a reflected component keeps.
# For so many steps it may then fall by only this share in each, down to so many absolute tolerances.
_FOLLOWED, _MOST_FALL, _CLOSE_ATOL = 400, 0.4, 1e-7
_MOST_LIFTED = 100  # Reflections add to a conserved total. The solve fails when their depths add up to this.


class Strays(NamedTuple):
    mask: Array
    credit: Scalar  # For rejections.
    runaways: Array  # Flags the components that have been reflected.
    following: Scalar  # For how many more steps they are followed.
    lifted: Array  # The sum of the depths of all reflections.


class Checked(NamedTuple):
    error: Error
    accepted: Strays | None  # What to carry for each verdict.
    rejected: Strays | None
    reflects: Array | None  # The depth from which to reflect, or 0.


class NoStrays:
    def init(self) -> Strays | None:
        return None

    def check(self, error: Error, step: Interval, y0: Packed, trial: Trial, strays: Any) -> Checked:
        return Checked(error, None, None, None)

    def reflected(self, y: Packed, reflects: Any) -> Packed:
        """The state from which the next step starts."""
        return y

    def code(self, strays: Any) -> Scalar:
        return SUCCESS


class StrayGuard(NoStrays):
    """For a real state."""

    def __init__(self, dynamics: Dynamics, accuracy: Accuracy) -> None:
        self._flat, self._dynamics = Flat(dynamics.equation.layout, dynamics.equation.y0), dynamics
        self._y0 = stop_gradient(self._flat.ravel(dynamics.equation.y0))
        self._atol = absolute_tolerance(*flat_tolerances(self._flat, accuracy), self._y0)

    def init(self) -> Strays:
        none = jnp.zeros_like(self._y0, bool)
        return Strays(none, jnp.int32(_SAVINGS), none, jnp.int32(0), jnp.zeros_like(self._y0[0]))

    def check(self, error: Error, step: Interval, y0: Packed, trial: Trial, strays: Strays) -> Checked:
        before, after = self._flat.ravel(y0), self._flat.ravel(trial.y1)
        crosses = (before >= 0) & (after < 0) & self._dynamics.has_rate
        suspects = crosses | (strays.mask & (after < 0))
        accepted = strays._replace(mask=suspects, credit=jnp.minimum(strays.credit + 1, _SAVINGS))

        def examined(_: Checked) -> Checked:
            mask, depth = self._unexplained(step, after, suspects), -after / self._atol
            deepest, crossing = (jnp.max(jnp.where(x, depth, 0)) for x in (mask, mask & crosses))
            # An explicit step's wobble far below `atol` is left to grow, since it is the sign of stiffness.
            is_implicit = jnp.logical_not(trial.is_explicit)
            is_overshoot = is_implicit & (crossing > _OVERSHOOT) & (strays.credit >= _PRICE)
            rejects = is_overshoot | (crossing > 1) | (deepest >= _DEEPEST)
            of_falls = jnp.where(is_implicit, self._of_runaways(strays, before, after), 0)
            size = jnp.where(rejects, _REJECTED, cast(of_falls, error.size.dtype))
            level = jnp.where(deepest > 1, deepest, 0)
            runaways = strays.runaways | (mask & (depth > 1))
            following = jnp.where(level > 0, _FOLLOWED, jnp.maximum(strays.following - 1, 0))
            return Checked(
                Error(jnp.maximum(error.size, size), (size > error.size) | error.is_foreign),
                Strays(mask, accepted.credit, runaways & (following > 0), following, strays.lifted + level),
                strays._replace(credit=strays.credit - _PRICE * cast(is_overshoot, np.int32)),
                level,
            )

        plain = Checked(error._replace(is_foreign=jnp.asarray(error.is_foreign)), accepted, strays, 0 * strays.lifted)
        is_news = (strays.following > 0) | jnp.any(crosses | (suspects & (after < -self._atol)))
        return when((error.size < 1) & is_news, examined, plain)

    def _of_runaways(self, strays: Strays, before: Array, after: Array) -> Array:
        """An error for how fast they fall. Far below `atol`, the method's own estimate and iteration see nothing."""
        allowed = _MOST_FALL * abs(before) + _CLOSE_ATOL * self._atol
        return jnp.clip(jnp.max(jnp.where(strays.runaways, (before - after) / allowed, 0)), 0, 10) ** 4

    def _unexplained(self, step: Interval, y: Array, suspects: Array) -> Array:
        """The `suspects` that the field would not take below zero, while all of them are at zero."""
        zero = float(jnp.finfo(y.dtype).tiny) ** 0.5  # A user's function may divide by an exact one.

        def narrowed(carry: tuple[Scalar, Array]) -> tuple[Scalar, Array]:
            rate = self._flat.ravel(self._dynamics.rate(step.t1, self._flat.unravel(jnp.where(carry[1], zero, y))))
            left = carry[1] & (cast(step.length, y.dtype) * rate > 1e-3 * y)
            return jnp.any(left) & jnp.any(left != carry[1]), left

        return repeat(lambda carry: carry[0], narrowed, (jnp.any(suspects), suspects))[1]

    def reflected(self, y: Packed, reflects: Array) -> Packed:
        """It goes by depth and not by the mask, so a step's record is one number."""
        values = self._flat.ravel(y)
        is_deep = (values < -self._atol) & (values > -1.01 * reflects * self._atol)
        return list(self._flat.unravel(jnp.where(is_deep, -_REBOUND * values, values)))

    def code(self, strays: Strays) -> Scalar:
        return first_failure(SUCCESS, strays.lifted > _MOST_LIFTED, RESULTS.kept_straying)
