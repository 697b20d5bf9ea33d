"""When the stand-in tangent is pushed through a step, and how its error is judged."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._control.controller import Error
from .._core.avals import zeros_of
from .._core.flow import when
from .._core.norms import largest
from .._core.power import single_power
from .._core.results import RESULTS, SUCCESS, code_of
from .._core.times import Times, eps
from .._core.trees import cast, scale, select
from .._core.types import Leaves, Packed, PyTree, Scalar
from .._driver.sensitivity import Replayed
from .._loop.heeding import Heeder
from .._loop.program import Inputs, Recalled
from .._solvers.method import Interval, Point
from .._terms.tables import first_knot
from .stand_in import StandIn

BLAMELESS = np.int32(-1)
# The tangent's error may be this many times the tolerance. Where it follows the solution's, no step is then changed.
_SLACK = 20
# Unless the tangent has limited one of the last so many steps, an explicit method pushes it through only one of them.
_SAMPLING = 8
# A tangent that is not finite may have overflowed in too long a step. After so many tries, the true one is not either.
_TRIES = 4
_RECENT_WEIGHT, _FADING = 30, 0.97


def unit_of(y: Packed) -> Array:
    return jnp.where((size := largest(y)) > 0, size, 1)


class Settings(NamedTuple):
    params: Leaves
    direction: Leaves
    follows_knots: Scalar
    t1: Array
    rtol: Array
    atol: Array
    dtmin: Array
    forces_dtmin: Scalar
    unit: Array


class Log(NamedTuple):
    tangent: Leaves
    due: Scalar  # The attempt from which it is to be pushed again.
    longest: Array  # The step that its error last allowed.
    alert: Scalar  # For how many more pushes its error counts, even if it is within the tolerance.
    tries: Scalar  # Pushes in a row that were not finite.
    held_down: Scalar  # Attempts that were shorter than the solution needed.
    peak: Array  # Its largest size in an accepted step.
    seen: Array  # The same in any attempt, but no more than the state's unit.
    recent: Array  # Its peak, but fading. It keeps the steps from shrinking wherever the tangent passes through zero.
    debt: Array  # The largest error that was let through, as the step was too short to shorten.
    blame: Scalar
    shadow: Array | None = None  # Its row for the past of a delay equation, from the last push.


class Check(NamedTuple):
    """An attempt whose tangent may be checked."""

    measure: Callable[[Log, Array], tuple[Array, Log]]  # Pushes the tangent from `t` to a time.
    t: Array
    t_end: Array
    t1: Array  # Of the solve.
    own: Array  # The norm of the solution's error.
    attempts: Array  # Before this one.
    is_urgent: Scalar
    is_viable: Scalar  # Whether the solution's own error lets it be accepted.


def next_multiple(attempts: Array, period: int) -> Array:
    """Of a power of 2. A whole batch counts attempts alike, unlike accepted steps, and so is due together."""
    return (attempts | (period - 1)) + 1


class Control(Heeder):
    def __init__(self, stand_in: StandIn, follows_every_step: bool) -> None:
        self.stand_in, self.follows_every_step = stand_in, follows_every_step

    def start(self, inputs: Inputs, operands: PyTree) -> tuple[Settings, Log]:
        (t0, t1), rtol, atol, dtmin, forces_dtmin = operands
        times, zero, count = Times(t0, t1, None, False), jnp.zeros_like(inputs.state.t), jnp.int32(0)
        rows_at = functools.partial(self.stand_in.rows_at, inputs.params, inputs.state)
        unit = cast(unit_of(inputs.state.y), zero.dtype)
        follows_knots = self.stand_in.tables.can_follow_knots(rows_at, times)
        direction = self.stand_in.direction(inputs, times, unit, follows_knots)
        tangent = [jnp.where(jnp.isfinite(x), x, 0) for x in self.stand_in.first(inputs, direction, unit)]
        log = Log(tangent, cast(0, int), zero, count, count, count, zero, zero, zero, zero, BLAMELESS)
        log = log._replace(shadow=zeros_of(self.stand_in.functions.step.out_avals.coefficients))
        return Settings(inputs.params, direction, follows_knots, t1, rtol, atol, dtmin, forces_dtmin, unit), log

    def next_knot(self, settings: Settings, log: Log, none: Array, point: Point, t_end: Array) -> tuple[Array, Log]:
        if not any(self.stand_in.tables.followed):
            return none, log
        rows_at = functools.partial(self.stand_in.rows_at, settings.params, point)
        knot = first_knot(rows_at, point.t, jnp.minimum(t_end, settings.t1), settings.follows_knots)
        return knot, log._replace(held_down=log.held_down + cast(2 * knot < point.t + t_end, np.int32))

    def widen(
        self,
        settings: Settings,
        log: Log,
        value: Any,
        point: Point,
        recalled: Recalled,
        filtered: Partial,
        attempts: Array,
    ) -> tuple[tuple[Error, Scalar, Array | None], Log]:
        attempt = recalled.choice
        own, is_forced = value[0].size, settings.forces_dtmin & (attempt.t_end <= point.t + settings.dtmin)

        def measure(log: Log, t_end: Array) -> tuple[Array, Log]:
            attempted = recalled._replace(choice=attempt._replace(t_end=t_end))
            step = Interval.over(point.t, t_end, attempt.lag)
            pushed = self.stand_in.pushed(settings.params, settings.direction, log.tangent, point, attempted)
            size, error = self._sized(log.tangent, pushed._replace(error=filtered(pushed.error)))
            norm, log = _measured(settings, log, step, is_forced, own, point.y, pushed.end, size, error, attempts)  # type: ignore[arg-type]
            return norm, log._replace(shadow=pushed.coefficients)

        is_urgent, is_viable = attempt.pending.after_jump | self.follows_every_step, (own < 1) | is_forced
        norm, log = self._sample(
            Check(measure, point.t, attempt.t_end, settings.t1, own, attempts, is_urgent, is_viable), log
        )
        return (Error(jnp.maximum(own, norm), (norm > own) | value[0].is_foreign), log.blame, log.shadow), log

    def _sample(self, check: Check, log: Log) -> tuple[Array, Log]:
        """The norm of the tangent's error, or 0 if it has no say in this attempt."""
        due = (log.alert > 0) | (check.attempts >= log.due) | (check.t_end - check.t > 0.99 * log.longest)
        due = (due | check.is_urgent) & check.is_viable
        return when(due, lambda carry: check.measure(carry[1], check.t_end), (jnp.zeros_like(check.own), log))

    def _sized(self, before: Leaves, pushed: Replayed) -> tuple[Array, Packed]:
        """The tangent's size and its error. That of the integrals is brought to the scale of the state's."""
        active, tangents = self.stand_in.active, (before, list(pushed.end))
        size, count = largest([x[: sum(active.y)] for x in tangents]), sum(active.integrals or ())
        if not count:
            return size, pushed.error
        own = cast(largest([x[-count:] for x in tangents]), size.dtype)
        size = jnp.where(size > 0, size, own)
        return size, [*pushed.error, *(scale(size / jnp.where(own > 0, own, 1), x) for x in pushed.error_of_integrals)]


def _allowed(settings: Settings, y: Packed, size: Array, reach: Array) -> Array:
    """The error that a tangent of this `size` may have. It is proportional to the tangent, so no unit enters.

    Components are held to the largest one, and to a small part of the `reach` that the tangent has shown.
    """
    precision, atol = max(map(eps, y)), settings.atol / jnp.maximum(cast(largest(y), size.dtype), 1)
    allowed = (settings.rtol + atol) * size + 1e-3 * jnp.maximum(atol, precision) * reach
    allowed = jnp.maximum(jnp.minimum(_SLACK * allowed, jnp.maximum(allowed, 0.01 * size)), 100 * precision * size)
    # The solution's RMS norm lets one error in n be √n times the tolerance. The tangent gets a little of that.
    return allowed * float(np.clip(np.sqrt(sum(x.size for x in y)) / 2, 1, 4))


def _measured(
    settings: Settings, log: Log, step: Interval, is_forced: Scalar, own: Array, y: Packed, tangent: Leaves,
    size: Array, error: Packed, attempts: Array,
) -> tuple[Array, Log]:  # fmt: skip
    size, worst, length = cast(size, own.dtype), cast(largest(error), own.dtype), step.length
    is_finite = size + worst < np.inf
    seen = jnp.where(is_finite, jnp.minimum(jnp.maximum(log.seen, size), settings.unit), log.seen)
    reach = jnp.maximum(jnp.maximum(log.peak, seen), _RECENT_WEIGHT * log.recent)
    norm = jnp.where(worst == 0, 0, worst / _allowed(settings, y, size, reach))
    norm = jnp.where(is_finite, norm, jnp.where(log.tries < _TRIES, np.inf, 0))
    is_shortest = length <= 16 * eps(length) * abs(step.t1) + float(jnp.finfo(length.dtype).tiny) ** 0.75
    debt = jnp.where(is_shortest & is_finite & (norm >= 1), jnp.maximum(log.debt, worst), log.debt)
    norm = jnp.where(is_shortest, 0, norm)
    longest = length * jnp.clip(0.9 * single_power(norm, -1 / 6), 0.1, 10)
    alert = jnp.where((norm >= 1) | ((log.alert > 0) & (norm > own)), _SAMPLING, jnp.maximum(log.alert - 1, 0))
    held_down = log.held_down + cast((alert > 0) & (norm > own), np.int32)

    is_kept = is_finite & ((norm < 1) | is_forced)
    peak = jnp.where(is_kept, jnp.maximum(log.peak, size), log.peak)
    recent = jnp.where(is_kept, jnp.maximum(_FADING * log.recent, size), log.recent)
    blame = jnp.where(2 * cast(held_down, attempts.dtype) > attempts, code_of(RESULTS.max_steps_reached), BLAMELESS)
    blame = jnp.where((norm >= 1) & (0.2 * length < settings.dtmin), code_of(RESULTS.dt_min_reached), blame)
    blame = jnp.where(debt > 10 * _allowed(settings, y, peak, peak), SUCCESS, blame)
    # Its size means nothing, and must not overflow. Scaling it puts a kink in what drives it, so that comes late.
    most = jnp.maximum(1e8 * settings.unit, float(jnp.finfo(size.dtype).max) ** 0.4)
    weight = jnp.where(is_kept, jnp.minimum(most / size, 1), 1)
    tangent = select(is_kept, [scale(weight, x) for x in tangent], log.tangent)
    tries = jnp.where(is_finite, 0, log.tries + 1)
    sizes = weight * peak, seen, weight * recent, weight * debt
    log = Log(
        tangent, next_multiple(attempts, _SAMPLING), longest, alert, tries, held_down, *sizes, cast(blame, np.int32)
    )
    return jnp.where(alert > 0, norm, 0), log
