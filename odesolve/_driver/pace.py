"""How far the next attempt is to go: the controller's choice, revised after anything else has ended a step."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._control.controller import Controller, Error, Verdict
from .._control.norm import Taken
from .._control.subfloat import SubFloat, SubFloatSteps
from .._core.results import SUCCESS
from .._core.times import eps
from .._core.trees import either, select
from .._core.types import Packed, PyTree, Scalar
from .._events.breakpoints import Finish
from .._events.locator import Pending
from .._events.source import Change
from .._solvers.method import Interval, Point
from .._terms.dynamics import Dynamics


class Pacing(NamedTuple):
    t_end: Array  # Where the next attempt is to end, unless a source ends it sooner.
    is_retry: Scalar | None  # Whether the last attempt was rejected, if the state can jump.
    controller: PyTree
    subfloat: SubFloat | None


@dataclass(frozen=True)
class Pace:
    controller: Controller
    subfloats: SubFloatSteps | None
    finish: Finish
    dynamics: Dynamics

    def init(self, y0: Packed, passed: PyTree, changes_state: bool) -> tuple[Pacing, int]:
        """Also how often it evaluated the field. `passed` is the user's state of the controller."""
        t_end, state, evaluations = self.controller.init(y0, self.dynamics.rate, passed)
        subfloat = None
        if self.subfloats is not None:
            t_end, subfloat = self.subfloats.first_end(t_end), self.subfloats.init()
        t_end = self.finish.stretched(self.controller.times.t0, t_end)
        return Pacing(t_end, False if changes_state else None, state, subfloat), evaluations

    def wanted(self, pacing: Pacing, start: Point, pending: Pending) -> Interval:
        """After a jump in the state, the controller chooses a first step again."""
        t_end = pacing.t_end
        if pacing.is_retry is not None:
            is_fresh = pending.has_effect & ~pacing.is_retry
            t_end = self.controller.restart(start.t, start.y, self.dynamics.rate, t_end, is_fresh)
            t_end = self.finish.stretched(start.t, t_end, is_fresh)
        return Interval(start.t, t_end, pending.after_jump)

    def with_true_length(self, step: Interval, pacing: Pacing) -> Interval:
        if self.subfloats is None or pacing.subfloat is None:
            return step
        return self.subfloats.lagging(step, pacing.subfloat)

    def judge(self, pacing: Pacing, taken: Taken, error: Error, failure: Scalar) -> tuple[Verdict, Pacing]:
        """A `failure` other than success is the `RESULTS` code of the step's start."""
        verdict = self.controller.judge(taken.step, taken.start.y, taken.trial, error, pacing.controller)
        verdict, subfloat = verdict.unless_failed(failure), pacing.subfloat
        if self.subfloats is not None and subfloat is not None:
            verdict, subfloat = self.subfloats.revised(verdict, taken.step, subfloat)
        return verdict, pacing._replace(subfloat=subfloat)

    def after(self, pacing: Pacing, taken: Taken, verdict: Verdict, t: Array, change: Change) -> tuple[Pacing, Scalar]:
        """Once the solve is at `t`; also a `RESULTS` code. The controller learns nothing from a step that was cut."""
        is_cut = either(change.state_jumps, change.is_cut)
        if is_cut is not False:
            is_cut &= verdict.accepted & (t < jnp.minimum(taken.wanted_end, self.controller.times.t1))
        proposed = self.finish.stretched(verdict.t_next, verdict.t_end, verdict.accepted), verdict.state, verdict.code
        unfinished = taken.wanted_end, pacing.controller, jnp.full_like(verdict.code, SUCCESS)
        t_end, state, code = select(is_cut, unfinished, proposed)
        if self.controller.is_adaptive and change.is_cut is not False:
            t_end = _onward(taken, verdict, t, change, t_end)
        is_retry = None if pacing.is_retry is None else ~verdict.accepted
        return Pacing(t_end, is_retry, state, pacing.subfloat), code


def _onward(taken: Taken, verdict: Verdict, t: Array, change: Change, t_end: Array) -> Array:
    """`t_end`, unless the step was cut short: that says nothing against the length that was wanted."""
    length = taken.step.t1 - taken.step.t0
    wanted = taken.wanted_end - taken.step.t0
    least = eps(t) * abs(t) + float(jnp.finfo(t.dtype).tiny) ** 0.9
    proposed = jnp.fmax(verdict.t_end - verdict.t_next, least)
    onward = jnp.fmax(proposed, jnp.where(length < 0.999 * wanted, wanted, 0))
    t_end = jnp.where(change.is_cut & verdict.accepted, t + onward, t_end)
    if change.growth is None:
        return t_end
    farthest = t + jnp.maximum(change.growth * length, least)
    return jnp.where(change.growth < 10, jnp.minimum(t_end, farthest), t_end)
