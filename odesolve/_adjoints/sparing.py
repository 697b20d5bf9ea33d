"""Fewer pushes of the tangent, for an explicit method on a field such as a network.

A push there costs nearly what a step's whole gradient does, and a solve often has only ten steps.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.flow import repeat
from .._core.trees import cast, select
from .._core.types import Scalar
from .tangent_error import Check, Control, Log, next_multiple

# One attempt in so many is checked: while the tangent has no say, and while it holds the steps at a steady length.
_QUIET, _STEADY = 16, 4
# A solve whose first error is this small begins with several steps that are far too short. One push through a step of
# up to so many times the first, and this part of the span, vouches for them all.
_NEGLIGIBLE, _SCOUTED_STEPS, _SCOUTED_SPAN = 1e-4, 100, 1 / 8

_Turn = tuple[Scalar, Scalar, tuple[Array, Log]]  # Whether to push, whether that scouts ahead, and the result so far.


class SparingControl(Control):
    def _sample(self, check: Check, log: Log) -> tuple[Array, Log]:
        length = check.t_end - check.t
        reach = jnp.minimum(_SCOUTED_STEPS * length, _SCOUTED_SPAN * (check.t1 - check.t))

        def push(turn: _Turn) -> _Turn:
            _, scouts, before = turn
            norm, new = check.measure(log, jnp.where(scouts, check.t + reach, check.t_end))
            is_amiss = scouts & ((new.alert > 0) | (new.tries > 0))
            new = new._replace(due=_next_due(check.attempts, log, new))
            return is_amiss, jnp.array(False), select(is_amiss, before, (norm, new))

        due = (check.attempts >= log.due) | (length > 1.05 * log.longest) | check.is_urgent
        scouts = (check.attempts == 0) & (check.own < _NEGLIGIBLE) & (reach > length)
        return repeat(lambda turn: turn[0], push, (due & check.is_viable, scouts, _expected(check, log)))[2]


def _next_due(attempts: Array, old: Log, new: Log) -> Array:
    is_steady = (abs(new.longest - old.longest) < 0.1 * old.longest) & (new.tries == 0)
    alerted = jnp.where(is_steady, next_multiple(attempts, _STEADY), attempts + 1)
    return jnp.where(new.alert > 0, alerted, next_multiple(attempts, _QUIET))


def _expected(check: Check, log: Log) -> tuple[Array, Log]:
    """Without a push, the norm follows from the last one's, so that the steps stay as short."""
    norm = jnp.where((log.alert > 0) & check.is_viable, (0.9 * (check.t_end - check.t) / log.longest) ** 6, 0)
    return cast(norm, check.own.dtype), log._replace(held_down=log.held_down + cast(norm > check.own, np.int32))
