"""Pushing the stand-in tangent through each attempt, and giving its error a say in the verdict."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._control.controller import Error
from .._core.avals import zeros_of
from .._core.norms import largest, rms_norm
from .._core.times import Times, eps
from .._core.trees import cast, put, scale, select
from .._core.types import Leaves, Packed, PyTree, Scalar
from .._driver.replay import Replayed
from .._loop.program import Inputs, Recalled
from .._loop.revising import Reviser
from .._solvers.method import Interval, Point
from .._solvers.stages import exceeds_stability_fraction
from .._solvers.tableau import ButcherTableau
from .._tracing.flow import when
from .stand_in import StandIn
from .tangent_norm import Limits, Sizes, Yardstick, tiny, unit_of

# A tangent that is not finite may have overflowed in too long a step. After so many tries, the true one is not either.
_TRIES = 4
# In a lifted DAE a tangent counts as at least this share of the state. A parameter that multiplies a rate would
# otherwise have the noise in that rate resolved, for as long as the solution is at rest.
_LEAST_REACH = 0.01


class Standing(NamedTuple):
    """What the derivative has cost the solve so far."""

    held_down: Scalar  # Attempts that were shorter than the solution needed.
    is_singular: Scalar  # Whether it had a large error that no shorter step could mend.


class Judged(NamedTuple):
    error: Error  # The larger of the solution's and the derivative's.
    standing: Standing
    is_stiff: Scalar  # Whether the derivative's stability limits the step.
    row: Array | None  # The tangent's row for the past of a delay equation.


class Settings(NamedTuple):
    params: Leaves
    direction: Leaves
    limits: Limits
    yardstick: Yardstick
    most: Array  # The size at which the tangent is scaled down.


class Log(NamedTuple):
    tangent: Leaves
    sizes: Sizes
    excused: Array  # The largest error of a step that was too short to shorten.
    tries: Scalar  # Pushes in a row that were not finite.
    held_down: Scalar  # Attempts that were shorter than the solution needed.
    is_stiff: Scalar  # Whether its stability limited the last attempt.
    row: Array | None  # Its row for the past of a delay equation, from the last push.
    schedule: PyTree = None  # When to push it, if that is not in every step.


class Check(NamedTuple):
    """An attempt whose tangent may be checked."""

    push: Callable[[Array, Leaves], Replayed]  # To a time.
    step: Interval
    own: Array  # The norm of the solution's error.
    attempts: Array  # Before this one.
    is_forced: Scalar  # Whether it is accepted whatever its error.

    @property
    def is_viable(self) -> Scalar:
        return (self.own < 1) | self.is_forced


class Control(Reviser):
    """`budget` is how many attempts the tangent may shorten. `explicit` is that of a method that can turn stiff.

    `counted` flags the unknowns of a lifted DAE that are the user's.
    """

    leeway = 1.0  # It multiplies the slack.
    weighs_shares = True  # Whether one input's small share of the tangent matters.

    def __init__(
        self, stand_in: StandIn, budget: int, explicit: ButcherTableau | None, counted: np.ndarray | None
    ) -> None:
        self.stand_in, self.budget, self.explicit, self.counted = stand_in, budget, explicit, counted

    def start(self, inputs: Inputs, operands: Limits) -> tuple[Settings, Log]:
        stand_in, point, zero = self.stand_in, inputs.state, jnp.zeros_like(inputs.state.t)
        times, unit = Times(operands.t0, operands.t1, None, False), cast(unit_of(self._counted(point.y)), zero.dtype)
        direction, weight = stand_in.direction(inputs, times, unit)
        tangent = stand_in.first(inputs, direction, operands.scales(point.y))
        sizes = Sizes(
            list(map(abs, self._components(tangent))), zero + (self.counted is not None) * _LEAST_REACH * unit
        )
        row = zeros_of(stand_in.functions.step.out_avals.coefficients)
        log = Log(tangent, sizes, zero, jnp.int32(0), jnp.int32(0), jnp.array(False), row)
        yardstick = Yardstick.of(
            operands, sizes.peaks, unit, weight, self.leeway, self.weighs_shares and stand_in.is_mixed
        )
        most = jnp.maximum(1e8 * unit, float(jnp.finfo(unit.dtype).max) ** 0.4)
        return Settings(inputs.params, direction, operands, yardstick, most), log

    def widen(
        self, settings: Settings, log: Log, plain: Judged, point: Point, recalled: Recalled, filtered: Partial,
        attempts: Array,
    ) -> tuple[Judged, Log]:  # fmt: skip
        attempt, own, limits = recalled.choice, plain.error.size, settings.limits

        def push(t_end: Array, tangent: Leaves) -> Replayed:
            attempted = recalled._replace(choice=attempt._replace(t_end=t_end))
            pushed = self.stand_in.pushed(settings.params, settings.direction, tangent, point, attempted)
            return pushed._replace(error=[*self._counted(filtered(pushed.error)), *pushed.error_of_integrals])

        step = Interval(point.t, attempt.t_end, attempt.pending.after_jump, lag=attempt.lag)
        check = Check(push, step, own, attempts, limits.forces_dtmin & (step.t1 <= step.t0 + limits.dtmin))
        norm, log = self._checked(settings, check, log._replace(is_stiff=jnp.zeros_like(log.is_stiff)))
        log = log._replace(held_down=log.held_down + cast(norm > own, np.int32))
        error = plain.error.raised_to(norm)
        standing = Standing(log.held_down, log.excused > 2 * settings.yardstick.usable * log.sizes.reach)
        return Judged(error, standing, log.is_stiff, log.row), log

    def _checked(self, settings: Settings, check: Check, log: Log) -> tuple[Array, Log]:
        """The norm of the tangent's error, or 0 if it has no say in this attempt."""
        return when(check.is_viable, lambda x: self._measured(settings, check, x[1]), (jnp.zeros_like(check.own), log))

    def _measured(self, settings: Settings, check: Check, log: Log) -> tuple[Array, Log]:
        yardstick, step, pushed = settings.yardstick, check.step, check.push(check.step.t1, log.tangent)
        worst = cast(largest(pushed.error), check.own.dtype)
        sizes = yardstick.sizes_after(log.sizes, self._components(list(pushed.end)), worst, step.length)
        allowed = yardstick.tolerances(sizes, step.t1)
        size = cast(_weighted_norm(allowed, pushed.error), worst.dtype)
        moved = log._replace(tangent=list(pushed.end), sizes=sizes, row=pushed.coefficients)

        def with_a_say(_: PyTree) -> tuple[Array, Log]:
            norm, new = self._judged(
                settings, check, size / yardstick.slack(size, check.own, step.t1), worst, log, moved
            )
            return norm, new._replace(is_stiff=(norm > check.own) & self._is_stiff(pushed.stages, allowed))

        is_quiet = (size <= yardstick.smooth_slack * check.own) & (sizes.reach < settings.most) & (log.tries == 0)
        return when(~is_quiet, with_a_say, (size * (1 / yardstick.smooth_slack), moved))

    def _judged(
        self, settings: Settings, check: Check, wanted: Array, worst: Array, old: Log, moved: Log
    ) -> tuple[Array, Log]:
        """The norm that stands in place of the `wanted` one, and the log for the verdict that it brings."""
        lenient = worst / (settings.yardstick.usable * moved.sizes.reach + tiny(worst))
        wanted = jnp.where(old.held_down < self.budget, wanted, jnp.minimum(wanted, lenient))
        is_finite, unknown = wanted < np.inf, jnp.where(old.tries < _TRIES, np.inf, 0)
        norm = jnp.where(is_finite, _attainable(settings.limits, check.step, wanted), unknown)
        is_kept = is_finite & ((norm < 1) | check.is_forced)
        is_excused = is_kept & (wanted >= 1) & ~settings.limits.forces_dtmin
        tangent, peaks = select(is_kept, (moved.tangent, moved.sizes.peaks), (old.tangent, old.sizes.peaks))
        sized = tangent, Sizes(peaks, moved.sizes.reach), jnp.maximum(old.excused, jnp.where(is_excused, worst, 0))
        # The tangent must not overflow. Scaling it puts a kink in what drives it, so that comes late.
        factor = jnp.minimum(settings.most / moved.sizes.reach, 1)
        tangent, sizes, excused = jax.tree.map(functools.partial(scale, factor), sized)
        tries = jnp.where(is_finite, 0, old.tries + 1)
        return norm, moved._replace(tangent=tangent, sizes=sizes, excused=excused, tries=tries)

    def _counted(self, y: Packed) -> Packed:
        return y if self.counted is None else [jnp.where(self.counted, x, 0) for x in y]

    def _components(self, tangent: Leaves) -> Packed:
        """Those of the state, and then those of any integrals."""
        whole = put(zeros_of(self.stand_in.functions.step.in_avals[0]), self.stand_in.active, tangent)
        return [*self._counted(whole.y), *(whole.integrals or ())]

    def _is_stiff(self, stages: PyTree, allowed: Packed) -> Scalar:
        norm = functools.partial(_weighted_norm, allowed)
        return self.explicit is not None and exceeds_stability_fraction(self.explicit, stages, norm)


def _weighted_norm(allowed: Packed, error: Packed) -> Array:
    return rms_norm([abs(x) / bound for x, bound in zip(error, allowed, strict=False)])


def _attainable(limits: Limits, step: Interval, norm: Array) -> Array:
    """`norm`, or a smaller one that asks for no step below `dtmin` or the precision of the time."""
    shortest = jnp.maximum(limits.dtmin, 16 * eps(step.t1) * abs(step.t1) + tiny(step.t1) ** 0.75)
    return jnp.minimum(norm, (0.8 * step.length / shortest) ** 2)
