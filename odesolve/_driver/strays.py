"""Keeping a stiff method from running away through a component that the equations keep positive.

A component cannot cross zero if its rate at zero does not point down, nor if a constraint has a pole there, as a charge
balance has in [H⁺]. If a step takes it across all the same, it has *strayed*. Most strays are far within the tolerance
and come back, but in many reaction systems the equations drive a negative concentration ever further down. So a clear
overshoot is rejected, and a stray that sinks below `-atol` is reflected to the positive side and then followed more
closely. No other state is changed, so totals stay conserved.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._control.controller import Error
from .._control.norm import Measured, Norm, Taken
from .._core.results import RESULTS, SUCCESS, first_failure
from .._core.trees import cast, select, stop_gradient
from .._core.types import Packed, Scalar
from .._solvers.method import Accuracy, Interval
from .._solvers.stiff.base import flat_tolerances
from .._system.system import absolute_tolerance
from .._terms.dynamics import Dynamics
from .._terms.flat import Flat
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


class _Checked(NamedTuple):
    size: Scalar
    states: tuple[Strays, Strays]  # What to carry if the attempt is accepted, and if it is rejected.
    reflects: Array  # The depth from which to reflect, or 0.


class StrayGuard(Norm):
    """For a real state."""

    name = "strays"

    def __init__(self, dynamics: Dynamics, accuracy: Accuracy) -> None:
        self._flat, self._dynamics = Flat(dynamics.equation.layout, dynamics.equation.y0), dynamics
        self._y0 = stop_gradient(self._flat.ravel(dynamics.equation.y0))
        self._atol = absolute_tolerance(*flat_tolerances(self._flat, accuracy), self._y0)
        self._is_watched = True if dynamics.counted is None else dynamics.counted

    def init(self, y0: Packed) -> Strays:
        none = jnp.zeros_like(self._y0, bool)
        return Strays(none, jnp.int32(_SAVINGS), none, jnp.int32(0), jnp.zeros_like(self._y0[0]))

    def measure(self, state: Strays, taken: Taken, error: Error) -> Measured:
        strays, step, trial = state, taken.step, taken.trial
        before, after = self._flat.ravel(taken.start.y), self._flat.ravel(trial.y1)
        crosses = (before >= 0) & (after < 0) & self._is_watched
        suspects = crosses | (strays.mask & (after < 0))
        accepted = strays._replace(mask=suspects, credit=jnp.minimum(strays.credit + 1, _SAVINGS))

        def examined(_: _Checked) -> _Checked:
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
            moved = Strays(mask, accepted.credit, runaways & (following > 0), following, strays.lifted + level)
            charged = strays._replace(credit=strays.credit - _PRICE * cast(is_overshoot, np.int32))
            return _Checked(size, (moved, charged), level)

        plain = _Checked(jnp.zeros_like(error.size), (accepted, strays), 0 * strays.lifted)
        is_news = (strays.following > 0) | jnp.any(crosses | (suspects & (after < -self._atol)))
        size, states, reflects = when((error.size < 1) & is_news, examined, plain)
        return Measured(error.raised_to(size), states, reflects)

    def after(self, measured: tuple[Strays, Strays], taken: Taken, end: Any, accepted: Scalar) -> Strays:
        return select(accepted, *measured)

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

        with_rate = suspects & self._dynamics.has_rate
        held = repeat(lambda carry: carry[0], narrowed, (jnp.any(with_rate), with_rate))[1]
        return held | self._past_poles(step, y, suspects & ~with_rate) if self._dynamics.is_constrained else held

    def _past_poles(self, step: Interval, y: Array, suspects: Array) -> Array:
        """The `suspects` in which some equation grows without bound towards zero. All are tried before each is."""
        zero, places = float(jnp.finfo(y.dtype).tiny) ** 0.25, jnp.arange(len(y), dtype=np.int32)

        def has_pole(flags: Array) -> Scalar:
            def sizes(value: Array) -> Array:
                state = self._flat.unravel(jnp.where(flags, value, y))
                return abs(self._flat.ravel(self._dynamics.equation.frozen_field(step.t1, state)))

            near, far = lax.map(sizes, np.array([zero, 2 * zero], y.dtype))
            return jnp.any((near > 1.3 * far) | (near == np.inf))

        def tried(carry: tuple[Scalar, Array]) -> tuple[Scalar, Array]:
            place, left = carry
            flags = left & ((place < 0) | (places == place))
            left &= ~flags | has_pole(flags)
            return jnp.min(jnp.where(left & (places > place), places, len(y))), left

        first = jnp.where(jnp.any(suspects), np.int32(-1), np.int32(len(y)))
        return repeat(lambda carry: carry[0] < len(y), tried, (first, suspects))[1]

    def nudged(self, y: Packed, nudge: Array) -> Packed:
        """It goes by depth and not by the mask, so a step's record is one number."""
        values = self._flat.ravel(y)
        is_deep = (values < -self._atol) & (values > -1.01 * nudge * self._atol)
        return list(self._flat.unravel(jnp.where(is_deep, -_REBOUND * values, values)))

    def result(self, state: Strays) -> Scalar:
        return first_failure(SUCCESS, state.lifted > _MOST_LIFTED, RESULTS.kept_straying)
