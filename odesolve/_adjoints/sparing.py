"""Fewer pushes of the tangent, for an explicit method on a network whose weights are differentiated.

A push there costs nearly what a step's whole gradient does, and a solve often has only ten steps.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.power import single_power
from .._core.trees import cast, select
from .._core.types import Scalar
from .._loop.program import Inputs
from .._tracing.flow import repeat
from .tangent_error import Check, Control, Log, Settings
from .tangent_norm import Limits

# One attempt in so many is checked: while the tangent has no say, and while it holds the steps at a steady length.
_QUIET, _STEADY = 16, 4
# A solve whose first error is this small begins with several steps that are far too short. One push through a step of
# up to so many times the first, and this part of the span, vouches for them all.
_NEGLIGIBLE, _SCOUTED_STEPS, _SCOUTED_SPAN = 1e-4, 100, 1 / 8
_ORDER, _SAFETY = 6, 0.9  # Of the usual method and controller.


class Schedule(NamedTuple):
    due: Scalar  # The attempt from which the tangent is to be pushed again.
    longest: Array  # The step that its error last allowed.
    has_say: Scalar  # Whether it has had a step rejected, and has had the larger error ever since.


class _Turn(NamedTuple):
    pushes: Scalar
    scouts: Scalar  # Whether the push goes beyond the attempt.
    norm: Array
    log: Log


class SparingControl(Control):
    # A gradient in many weights averages many errors, and no one entry of it matters.
    leeway, weighs_shares = 4.0, False

    def start(self, inputs: Inputs, operands: Limits) -> tuple[Settings, Log]:
        settings, log = super().start(inputs, operands)
        return settings, log._replace(schedule=Schedule(cast(0, int), jnp.zeros_like(log.excused), jnp.array(False)))

    def _checked(self, settings: Settings, check: Check, log: Log) -> tuple[Array, Log]:
        step, schedule = check.step, log.schedule
        reach = jnp.minimum(_SCOUTED_STEPS * step.length, _SCOUTED_SPAN * (settings.limits.t1 - step.t0))
        own_if_scouted = jnp.minimum(check.own * (reach / step.length) ** _ORDER, 0.5)

        def push(turn: _Turn) -> _Turn:
            t1, own = select(turn.scouts, (step.t0 + reach, own_if_scouted), (step.t1, check.own))
            pushed = check._replace(step=step._replace(t1=t1), own=own)
            norm, new = self._measured(settings, pushed, log)
            new = new._replace(schedule=_rescheduled(pushed, schedule, new, norm))
            is_amiss = turn.scouts & (new.schedule.has_say | (new.tries > 0))
            found = select(is_amiss, turn[2:], (jnp.where(new.schedule.has_say, norm, 0), new))
            return _Turn(is_amiss, jnp.array(False), *found)

        due = (check.attempts >= schedule.due) | (step.length > 1.05 * schedule.longest) | step.after_jump
        scouts = (check.attempts == 0) & (check.own < _NEGLIGIBLE) & (reach > step.length)
        first = _Turn(due & check.is_viable, scouts, _expected(check, schedule), log)
        return repeat(lambda turn: turn.pushes, push, first)[2:]


def _next_multiple(attempts: Array, period: int) -> Array:
    """Of a power of 2. A whole batch counts attempts alike, unlike accepted steps, and so is due together."""
    return (attempts | (period - 1)) + 1


def _rescheduled(check: Check, old: Schedule, log: Log, norm: Array) -> Schedule:
    longest = check.step.length * jnp.clip(_SAFETY * single_power(norm, -1 / _ORDER), 0.1, 10)
    has_say = (norm >= 1) | (old.has_say & (norm > check.own))
    is_steady = (abs(longest - old.longest) < 0.1 * old.longest) & (log.tries == 0)
    soon = jnp.where(is_steady, _next_multiple(check.attempts, _STEADY), check.attempts + 1)
    return Schedule(jnp.where(has_say, soon, _next_multiple(check.attempts, _QUIET)), longest, has_say)


def _expected(check: Check, schedule: Schedule) -> Array:
    """Without a push, the norm follows from the last one's, so that the steps stay as short."""
    norm = (_SAFETY * check.step.length / schedule.longest) ** _ORDER
    return cast(jnp.where(schedule.has_say & check.is_viable, norm, 0), check.own.dtype)
