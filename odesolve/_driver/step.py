"""One step of a solve. `Driver.step` is the algorithm."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from .._control.breakpoints import Breakpoints
from .._control.controller import Controller, Verdict
from .._core.flow import branch
from .._core.results import SUCCESS, first_code
from .._core.trees import cast, select, stop_gradient
from .._core.types import PyTree, Scalar
from .._events.conditions import Found, Hit
from .._events.events import Events, Pending
from .._loop.program import Decision, Step
from .._solvers.method import EVALUATIONS, Interval, Method, Point, Trial, total
from .carry import Attempt, Carry, Counts, Record
from .output import Output
from .progress import AbstractProgressMeter
from .recorders import Reached, Segment
from .sensitivity import Sensitivity

# How many of the last attempts before `max_steps` are tested for stiffness.
VOTERS = 16


@dataclass(frozen=True)
class Driver:
    method: Method
    controller: Controller
    breakpoints: Breakpoints
    events: Events
    sensitivity: Sensitivity
    output: Output
    meter: AbstractProgressMeter
    max_steps: int | None

    def step(self, point: Point, carry: Carry) -> Step:
        """Attempt one step from `point`. A rejected attempt leaves the point, and what is pending, as they were."""
        # Apply the effect or impulse that ended the last step.
        start, effect_code = self.events.apply_pending(self.method, point, carry.pending)

        # Aim where the controller wants, but stop at the first breakpoint.
        carry = carry._replace(t_end=self._wanted_end(start, carry))
        interval = self._clipped(start, carry)

        # Take the step, and note what `replay` would need to take it again.
        trial = self._attempt(interval, start, carry.cache)
        attempt = Attempt(carry.pending, carry.breakpoints, interval.t1, trial.choice)

        # Measure its error. If the solve is differentiated, replay it from `point` for the derivative's error too.
        error = self.controller.norm(start.y, trial)
        error, blame = self.sensitivity.widen(error, point, attempt, trial, carry)

        # Accept or reject it, and choose the next one's end. Nothing undoes this verdict.
        verdict = self.controller.judge(interval, start.y, trial, error, carry.controller).unless_failed(effect_code)

        # An event ends an accepted step early. The segment is the part that counts.
        found = self._first_event(point, start, interval, trial, carry, verdict.accepted)
        interval = interval._replace(beyond_jump=verdict.t_next if self.may_jump else None)
        segment = self._segment(interval, start, trial, found.hit)

        # Find the rows of each output that the segment passed. The loop computes them from `feeds`.
        reached = self._reached(segment, verdict.accepted, carry.counts)
        rows = self.output.spans(carry.rows, reached)
        is_completed = self.output.needs_completed_stages(rows)
        feeds = self.output.feeds(segment, is_completed)
        record = Record(attempt, interval.beyond_jump, self.controller.place(carry.controller), found.hit, is_completed)

        # Move on, if it was accepted.
        point = select(verdict.accepted, Point(segment.t_next, segment.y_next, trial.memory), point)
        carry = self._after(carry, verdict, segment, found)._replace(
            cache=trial.next_cache(verdict.accepted),
            rows=tuple(span.stop for span in rows),
            counts=self._counted(carry.counts, reached, trial, is_completed),
            blame=blame,
            meter=self._metered(carry.meter, point.t),
        )
        return Step(point, carry, Decision(record, verdict.accepted, rows), feeds)

    def replay(self, point: Point, record: Record) -> tuple[Point, tuple[PyTree, ...]]:
        """An accepted step again. This is what is differentiated."""
        attempt = record.attempt
        start, _ = self.events.apply_pending(self.method, point, attempt.pending)
        step = Interval(start.t, attempt.t_end, attempt.pending.after_jump, beyond_jump=record.t_next)
        step = self.breakpoints.moving(step, attempt.breakpoints, self.controller.end_source(start.t, record.place))
        trial = self.method.replay(step, start.y, start.memory, attempt.choice)
        segment = self._segment(
            step, start, self.events.searchable(self.method, step, start.y, trial), record.hit, True
        )
        return Point(segment.t_next, segment.y_next, trial.memory), self.output.feeds(segment, record.is_completed)

    def replay_attempt(self, method: Method, point: Point, attempt: Attempt) -> Trial:
        """The same between fixed times, with no event, for the sensitivity's error."""
        start, _ = self.events.apply_pending(method, point._replace(t=stop_gradient(point.t)), attempt.pending)
        step = Interval(
            start.t, attempt.t_end, attempt.pending.after_jump, self.breakpoints.horizon(attempt.breakpoints)
        )
        return method.replay(stop_gradient(step), start.y, start.memory, attempt.choice)

    @property
    def may_jump(self) -> bool:
        return self.breakpoints.may_jump or self.controller.may_jump or self.sensitivity.has_knots

    def progress(self, t: Array) -> Array:
        t0, t1 = self.controller.times[:2]
        return jnp.where(t < t1, (t - t0) / (t1 - t0), 1)

    def _wanted_end(self, start: Point, carry: Carry) -> Array:
        if carry.is_retry is None:
            return carry.t_end
        is_fresh, rate = carry.pending.interrupts & ~carry.is_retry, self.method.dynamics.rate
        end = self.controller.restart(start.t, start.y, rate, carry.t_end, is_fresh)
        return self.breakpoints.stretched(start.t, end, is_fresh)

    def _clipped(self, start: Point, carry: Carry) -> Interval:
        wanted = Interval(start.t, carry.t_end, carry.pending.after_jump)
        knot = self.sensitivity.next_knot(start, carry.t_end)
        return self.breakpoints.clip(wanted, carry.breakpoints, knot)

    def _attempt(self, step: Interval, start: Point, cache: PyTree) -> Trial:
        trial = self.method.attempt(step, start.y, start.memory, cache)
        trial = trial._replace(y1=select(step.is_empty, list(start.y), list(trial.y1)))
        return self.events.searchable(self.method, step, start.y, trial)

    def _first_event(
        self, point: Point, start: Point, step: Interval, trial: Trial, carry: Carry, wanted: Scalar
    ) -> Found:
        conditions, length = self.events.conditions, jnp.minimum(carry.t_end, self.controller.times.t1) - start.t
        signs = conditions.restart(carry.conditions, step, carry.pending.event, point.y, start.y, length)
        return conditions.locate(step, start.y, trial, carry.conditions, signs, wanted)

    def _segment(self, step: Interval, start: Point, trial: Trial, hit: Hit | None, replayed: bool = False) -> Segment:
        t_next, y_next = self.events.conditions.arrival(hit, step, start.y, trial, replayed)
        event = None if hit is None else hit.index
        return Segment(step, t_next, start.y, list(trial.y1), list(y_next), trial.stages, event)

    def _reached(self, segment: Segment, accepted: Scalar, counts: Counts) -> Reached:
        is_step = select(segment.step.is_empty, jnp.array(False), accepted)
        return Reached(segment, accepted, is_step, counts.accepted + cast(is_step, int), self.controller.times.t1)

    def _after(self, carry: Carry, verdict: Verdict, segment: Segment, found: Found) -> Carry:
        """A step that an event or impulse cuts short does not count for the controller: the next one finishes it."""
        accepted = verdict.accepted
        cursors, impulse = self.breakpoints.advance(carry.breakpoints, segment.t_next)
        pending = Pending(None, segment.event, impulse)
        if carry.pending.jumped is not None:
            pending = pending._replace(jumped=jnp.logical_or(verdict.jumped, pending.interrupts))
        is_cut = pending.interrupts
        if is_cut is not False:
            is_cut &= accepted & (segment.t_next < jnp.minimum(carry.t_end, self.controller.times.t1))
        unfinished = carry.t_end, carry.controller, jnp.full_like(verdict.code, SUCCESS)
        t_end = self.breakpoints.stretched(verdict.t_next, verdict.t_end, accepted)
        t_end, state, code = select(is_cut, unfinished, (t_end, verdict.state, verdict.code))
        moved = select(accepted, (pending, cursors, found.seen), (carry.pending, carry.breakpoints, carry.conditions))
        return carry._replace(
            t_end=t_end,
            is_retry=None if carry.is_retry is None else ~accepted,
            pending=moved[0],
            controller=state,
            breakpoints=moved[1],
            conditions=moved[2],
            code=first_code(found.code, code),
        )

    def _counted(self, counts: Counts, reached: Reached, trial: Trial, is_completed: Scalar | None) -> Counts:
        work, votes, is_near = total(counts.work, trial.work), counts.near_stability_limit, trial.near_stability_limit
        if is_completed is not None:
            work[EVALUATIONS] += self.method.dense.evaluations * cast(is_completed, int)
        if is_near is not None and self.max_steps is not None and self.controller.is_adaptive:
            old = votes
            votes = branch(counts.steps >= self.max_steps - VOTERS, lambda: old + cast(is_near(), int), lambda: old)
        is_empty = reached.segment.step.is_empty
        empty = counts.empty if is_empty is False else counts.empty + cast(is_empty, int)
        return Counts(counts.attempts + 1, reached.count, empty, votes, work)

    def _metered(self, state: PyTree, t: Array) -> PyTree:
        return jax.tree.map(lambda x, old: cast(x, old.dtype), self.meter.step(state, self.progress(t)), state)
