"""Error control for the derivative of a solve, through the stand-in tangent that `_loop/watch.py` carries."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.power import single_power
from .._core.results import SUCCESS
from .._core.trees import cast, real_dtype, select, stop_gradient, zeros_like
from .._core.types import Packed, Scalar
from .._loop.build import Watch
from .._loop.program import Span, Step
from .driver import Driver
from .state import Choice, Control, Point

# The tangent's error may be this many times the tolerance. Where it follows the solution's, no step is then changed.
_SLACK = 20
# Unless the tangent has limited one of the last so many steps, an explicit method pushes it through only one of them.
# It is a power of 2.
_SAMPLING = 8
# After so many vetoes in a row, shorter steps are evidently no cure.
_MOST_VETOES = 24


class _Log(NamedTuple):
    """It starts as zeros."""

    due: Scalar  # The attempt from which the tangent is to be pushed again.
    longest: Array  # The step that its error last allowed.
    alarm: Scalar  # For how many more steps it is pushed through each.
    vetoes: Scalar


@dataclass(frozen=True)
class Sensitivity:
    driver: Driver

    @property
    def watch(self) -> Watch:
        log = _Log(0, self.driver.times.t0, jnp.int32(0), jnp.int32(0))
        return Watch(self.due, self.estimate, self.review, log)

    def due(self, point: Point, control: Control, log: _Log) -> Scalar:
        # Attempts, unlike accepted steps, are counted alike in all members of a batch, which so are due together.
        due = (log.alarm > 0) | (control.counts.attempts >= log.due) | self.driver.stepper.is_stiff
        due |= control.t_end - point.t > 0.99 * log.longest
        return due if control.jumped is None else due | control.jumped

    def estimate(self, point: Point, choice: Choice) -> tuple[Point, Packed]:
        """A step between fixed times, and its error. The first one restarts, as its tangent is arbitrary."""
        # An arbitrary change of a singular mass matrix would make it regular, and has no tangent that steps can follow.
        driver, jumped = replace(self.driver, stepper=self.driver.stepper.with_fixed_mass()), choice.after_jump
        if driver.stepper.is_constrained or jax.tree.leaves(point.memory):
            jumped = (choice.index == 0) | (False if jumped is None else jumped)
        start, _ = driver.restarted(point._replace(t=stop_gradient(point.t)), jumped, choice.pending)
        step = stop_gradient(driver.pacer.interval(start.t, choice.t_end, jumped))
        taken, error = driver.stepper.estimate(step, start.y, start.memory, choice.stepper)
        return Point(choice.t_end, list(taken.y1), taken.memory), list(error)

    def _size(self, error: Packed, before: Packed, after: Packed) -> tuple[Array, Array]:
        """Of the tangent's error, where 1 is allowed, and of the tangent. Components are held to the largest one."""
        dtype, tolerances = self.driver.times.t0.dtype, self.driver.pacer.tolerances()
        rtol, atol = (_reduced(jnp.min, jax.tree.leaves(x), dtype, np.inf) for x in tolerances)
        size = _reduced(jnp.max, [*map(abs, before), *map(abs, after)], dtype, 0)
        allowed = rtol * size + atol * jnp.minimum(size + 1e-3, 1)
        allowed = jnp.maximum(
            jnp.minimum(_SLACK * allowed, jnp.maximum(allowed, 0.01 * size)), 100 * _eps(error) * size
        )
        largest = _reduced(jnp.max, list(map(abs, error)), dtype, 0)
        # The solution's RMS norm lets one error in n be √n times the tolerance. The tangent gets a little of that.
        allowed *= float(np.clip(np.sqrt(sum(x.size for x in error)) / 2, 1, 4))
        return jnp.where(largest == 0, 0, largest / allowed), size

    def review(
        self, point: Point, control: Control, step: Step, tangent: Point, seen: tuple[Point, Packed], log: _Log
    ) -> tuple[Step, Point, _Log]:
        """The step, vetoed or with the next one limited, and the tangent and log to go on with."""
        driver, choice = self.driver, step.decision.choice
        error, size = self._size(driver.stepper.filtered(seen[1], step.control.cache), tangent.y, seen[0].y)
        length, order = choice.t_end - point.t, cast(driver.pacer.error_order, np.float32)
        factor = 0.9 * single_power(error, -1 / jnp.where(error > 1, order, jnp.maximum(order, 6)))
        shortest = jnp.maximum(driver.pacer.shortest, 1024 * _eps([length]) * abs(choice.t_end))
        heeded = ~jnp.isnan(error) & (length > shortest) & (log.vetoes < _MOST_VETOES)
        longest = jnp.where(heeded, jnp.maximum(length * jnp.clip(factor, 0.1, 10), shortest), log.longest)
        vetoed = heeded & (error > 1) & (longest < length)

        step = select(vetoed, self._rejected(point, control, step, point.t + longest), step)
        capped = heeded & ((log.alarm > 0) | vetoed) & (step.control.t_end - step.state.t > 1.02 * longest)
        t_end = jnp.where(capped, step.state.t + longest, step.control.t_end)
        # Its size means nothing, and must not overflow. A NaN is no verdict on the step, and ends here.
        weight = jnp.where(jnp.isfinite(size), jnp.minimum(1e8 / size, 1), 0)
        tangent = select(vetoed, tangent, jax.tree.map(lambda x: _scaled(weight, x), seen[0]))
        vetoes = jnp.where(log.vetoes < _MOST_VETOES, jnp.where(vetoed, log.vetoes + 1, 0), log.vetoes)
        alarm = jnp.where(vetoed | capped, _SAMPLING, jnp.maximum(log.alarm - 1, 0))
        log = _Log((control.counts.attempts | (_SAMPLING - 1)) + 1, longest, alarm, vetoes)
        return step._replace(control=step.control._replace(t_end=t_end)), tangent, log

    def _rejected(self, point: Point, control: Control, step: Step, t_end: Array) -> Step:
        """The step undone, but for the count of its work."""
        counts = step.control.counts._replace(accepted=control.counts.accepted)
        status = control.status and control.status._replace(fresh=jnp.array(False))
        undone = control._replace(t_end=t_end, counts=counts, code=jnp.full_like(control.code, SUCCESS), status=status)
        undone = undone._replace(meter=step.control.meter)
        spans = tuple(Span(span.start, span.start) for span in step.decision.spans)
        return Step(point, undone, step.decision._replace(moved=jnp.array(False), spans=spans), step.feeds)


def _reduced(reduce: Callable[..., Array], arrays: list[Scalar], dtype: np.dtype, initial: float) -> Array:
    return reduce(jnp.stack([reduce(cast(x, dtype), initial=initial) for x in (initial, *arrays)]))


def _eps(arrays: Packed) -> float:
    return max((float(jnp.finfo(x.dtype).eps) for x in arrays), default=0.0)


def _scaled(weight: Array, x: Array) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return jnp.where(weight == 0, zeros_like(x), cast(cast(weight, real_dtype(x.dtype)), x.dtype) * x)
