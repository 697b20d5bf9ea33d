"""One step of a solve. `Driver.step` is the algorithm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._control.breakpoints import Breakpoints
from .._control.controller import Controller, Verdict
from .._control.creep import WholeFloats
from .._core.results import SUCCESS, first_code
from .._core.trees import any_of, cast, select, stop_gradient
from .._core.types import Packed, PyTree, Scalar
from .._delays.delays import Crossing, NoDelays, Passage
from .._events.conditions import End, Found, Hit
from .._events.events import Events, Pending
from .._events.switches.switches import Cut, NoSwitches, Passed
from .._loop.program import Decision, Recalled, Step
from .._solvers.method import EVALUATIONS, Interval, Method, Point, Trial, total
from .._tracing.flow import branch
from .carry import Attempt, Carry, Counts, Record
from .growth import NoWatch
from .integrals import NoIntegrals, Quadrature
from .output import Output
from .positivity import AnySign
from .progress import AbstractProgressMeter
from .recorders import Reached, Segment
from .sensitivity import Replayed, Sensitivity
from .strays import NoStrays

# How many of the last attempts before `max_steps` are tested for stiffness.
VOTERS = 16


@dataclass(frozen=True)
class Driver:
    method: Method
    controller: Controller
    breakpoints: Breakpoints
    creeping: WholeFloats
    events: Events
    switches: NoSwitches
    delays: NoDelays
    integrals: NoIntegrals
    positivity: AnySign
    strays: NoStrays
    growth: NoWatch
    sensitivity: Sensitivity
    output: Output
    meter: AbstractProgressMeter
    max_steps: int | None

    def step(self, point: Point, carry: Carry, past: PyTree) -> Step:
        """Attempt one step from `point`. A rejected attempt leaves the point, and what is pending, as they were."""
        # Apply the effect or impulse that ended the last step.
        start, effect_code = self.events.apply_pending(self.method, point, carry.pending)

        # Aim where the controller wants, but stop at the first breakpoint, timed switch or delayed discontinuity.
        carry = carry._replace(t_end=self._wanted_end(start, carry))
        interval, crossing = self.delays.clip(self._clipped(start, carry), start.y)

        # Take the step, and note what `replay` would need to take it again.
        trial = self._attempt(interval, start, carry.cache)
        quadrature = self.integrals.over(interval, start.y, trial.stages, start.integrals)
        mode = self.switches.mode(carry.switches)
        attempt = Attempt(carry.pending, carry.breakpoints, mode, carry.delays, interval.t1, interval.lag, trial.choice)

        # Measure its error. If the solve is differentiated, replay it from `point` for the derivative's error too.
        error = self.positivity.widen(self.controller.norm(start.y, trial), interval, start.y, trial, carry.balance)
        error = self.integrals.widen(self.delays.widen(error, interval, start.y, trial), interval, quadrature)
        error, watch = self.growth.widen(error, interval, start.y, trial, carry.watch)
        signs = self.strays.check(error, interval, start.y, trial, carry.strays)
        recalled = Recalled(attempt, self.method.aid(trial.cache, True), past)
        judged = self.sensitivity.widen(signs.error, point, recalled, trial, carry.counts.attempts)

        # Accept or reject it, and choose the next one's end. Nothing undoes this verdict.
        verdict = self.controller.judge(interval, start.y, trial, judged.error, carry.controller)
        verdict, creep = self.creeping.revised(verdict.unless_failed(effect_code), interval, carry.creep)

        # A switch, a delay or an event ends an accepted step early. The segment is the part that counts.
        interval, cut, crossing, found, end = self._ending(point, start, interval, trial, crossing, carry, verdict)
        segment = self._segment(interval, start, trial, quadrature, attempt, found.hit, end)
        segment = segment._replace(row=segment.row and segment.row._replace(shadow=judged.row))

        # Find the rows of each output that the segment passed. The loop computes them from `feeds`.
        reached = self._reached(segment, verdict.accepted, carry.counts)
        rows = self.output.spans(carry.rows, reached)
        is_completed = self.output.needs_completed_stages(rows)
        feeds = self.output.feeds(segment, is_completed)

        # Move on, if it was accepted. A stray may be put back, and a growing mode seeded.
        after, passed = self._after(carry, verdict, segment, trial, found, cut, crossing)
        balance = self.positivity.after(carry.balance, point.y, start.y, *segment.end, verdict.accepted)
        nudges = signs.reflects, watch and watch.seeds
        point = select(verdict.accepted, self._next_point(segment, trial, *nudges), point)
        is_spare = passed.is_spare | trial.is_spare | self.sensitivity.is_spare(carry.standing, judged.standing)
        after = after._replace(
            cache=self.method.told(trial.next_cache(verdict.accepted), judged.is_stiff),
            creep=creep,
            balance=balance,
            strays=select(verdict.accepted, signs.accepted, signs.rejected),
            watch=self.growth.after(watch, verdict.accepted),
            rows=tuple(span.stop for span in rows),
            counts=self._counted(carry.counts, reached, trial, is_completed, is_spare),
            code=first_code(self.positivity.code(balance), after.code, self.strays.code(carry.strays)),
            standing=judged.standing,
            meter=self._metered(carry.meter, point.t),
        )
        place = self.controller.place(carry.controller)
        stops = found.hit, passed.record, crossing
        record = Record(attempt, interval.beyond_jump, place, *stops, is_completed, *nudges)
        return Step(point, after, Decision(record, verdict.accepted, rows), feeds, self.method.aid(trial.cache, False))

    def replay(self, point: Point, record: Record, aid: PyTree) -> tuple[Point, tuple[PyTree, ...]]:
        """An accepted step again. This is what is differentiated."""
        attempt = record.attempt
        start, _ = self.events.apply_pending(self.method, point, attempt.pending)
        step = Interval(start.t, attempt.t_end, attempt.pending.after_jump, beyond_jump=record.t_next, lag=attempt.lag)
        source = self.controller.end_source(start.t, record.place)
        source = self.switches.end_source(step, attempt.mode, record.switched, source)
        step = self.breakpoints.moving(step, attempt.breakpoints, self.delays.end_source(record.crossing, source))
        trial = self.method.aided_replay(step, start.y, start.memory, attempt.choice, aid)
        trial = self.events.searchable(self.method, step, start.y, trial)
        quadrature = self.integrals.over(step, start.y, trial.stages, start.integrals)
        end = self.delays.within(
            step, trial, lambda: self.switches.arrival(step, start.y, trial, attempt.mode, record.switched)
        )
        end = self.delays.arrival(step, start.y, trial, record.crossing, end)
        segment = self._segment(step, start, trial, quadrature, attempt, record.hit, end, True)
        feeds = self.output.feeds(segment, record.is_completed)
        return self._next_point(segment, trial, record.reflects, record.seeds), feeds

    def replay_attempt(self, method: Method, point: Point, recalled: Recalled) -> Replayed:
        """The same between fixed times, with no event, for the sensitivity's error."""
        (attempt, aid, past), point = recalled, point._replace(t=stop_gradient(point.t))

        def again() -> Replayed:
            step, y0, *_ = begun = self._begun(method, point, attempt)
            trial = self.events.searchable(method, step, y0, method.aided_replay(*begun, aid))
            quadrature = self.integrals.over(step, y0, trial.stages, point.integrals)
            end = Point(point.t, list(trial.y1), trial.memory, self.integrals.at(step, quadrature, step.t1))
            row, of_integrals = self.delays.row(attempt.delays, step, trial, step.t1), quadrature and quadrature.error
            stages = method.explicit_stages(trial.stages)
            return Replayed(end, list(trial.error or []), of_integrals or [], row and row.coefficients, stages)

        return self.holding(attempt.mode, attempt.delays, past, point, again)

    def holding(self, mode: PyTree, tracking: PyTree, past: PyTree, point: Point, fn: Callable[[], PyTree]) -> PyTree:
        """`fn()`, with the field as it is in one step: its switches held, and its delays reading this `past`."""
        return self.delays.holding(tracking, past, point, lambda: self.switches.holding(mode, fn))

    def renew(self, point: Point, record: Record, aid: PyTree) -> PyTree:
        """The aid for `replay`, from that of the step after."""
        return aid and self.method.renewed(*self._begun(self.method, point, record.attempt), aid)

    def _begun(self, method: Method, point: Point, attempt: Attempt) -> tuple[Interval, Packed, PyTree, PyTree]:
        start, _ = self.events.apply_pending(method, point._replace(t=stop_gradient(point.t)), attempt.pending)
        horizon = self.breakpoints.horizon(attempt.breakpoints)
        step = Interval(start.t, attempt.t_end, attempt.pending.after_jump, horizon, lag=attempt.lag)
        return stop_gradient(step), start.y, start.memory, attempt.choice

    @property
    def may_jump(self) -> bool:
        return self.breakpoints.may_jump or self.controller.may_jump or self.sensitivity.has_knots

    @property
    def spare_steps(self) -> int:
        """The most that do not count against `max_steps`."""
        return self.method.spare_steps + self.switches.spare_steps + self.sensitivity.spare_steps

    @property
    def is_unbounded(self) -> bool:
        """Whether there is no telling how many empty or spare steps the solve takes."""
        return self.switches.are_located or self.delays.are_tracked or bool(self.method.spare_steps)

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
        wanted = self.switches.clip(Interval(start.t, carry.t_end, carry.pending.after_jump), start.y, carry.switches)
        knot = self.sensitivity.next_knot(start, carry.t_end)
        return self.creeping.lagging(self.breakpoints.clip(wanted, carry.breakpoints, knot), carry.creep)

    def _attempt(self, step: Interval, start: Point, cache: PyTree) -> Trial:
        trial = self.method.attempt(step, start.y, start.memory, cache)
        trial = trial._replace(y1=select(step.is_empty, list(start.y), list(trial.y1)))
        return self.events.searchable(self.method, step, start.y, trial)

    def _ending(
        self, point: Point, start: Point, step: Interval, trial: Trial, due: Any, carry: Carry, verdict: Verdict
    ) -> tuple[Interval, Cut, Crossing | None, Found, End]:
        """Each search goes only as far as the one before it has left the step."""
        conditions, wanted, y0 = self.events.conditions, verdict.accepted, start.y
        cut = self.delays.within(step, trial, lambda: self.switches.locate(step, y0, trial, carry.switches, wanted))
        crossing, end = self.delays.locate(step, y0, trial, due, (cut.t, cut.y), wanted)
        length = jnp.minimum(carry.t_end, self.controller.times.t1) - start.t
        signs = conditions.restart(carry.conditions, step, carry.pending.event, point.y, y0, length)
        found = conditions.locate(step, y0, trial, end, carry.conditions, signs, wanted)
        step = step._replace(beyond_jump=verdict.t_next if self.may_jump else None)
        by_event, by_delay = (False if x is None else x.inside for x in (found.hit, crossing))
        end = select(by_delay, end, cut.end(step))
        return step, cut.unless(by_event | by_delay), crossing and crossing.unless(by_event), found, end

    def _segment(
        self, step: Interval, start: Point, trial: Trial, quadrature: Quadrature | None, attempt: Attempt,
        hit: Hit | None, end: End, replayed: bool = False,
    ) -> Segment:  # fmt: skip
        t_next, y_next = self.events.conditions.arrival(hit, step, start.y, trial, end, replayed)
        event, row = None if hit is None else hit.index, self.delays.row(attempt.delays, step, trial, t_next)
        segment = Segment(step, t_next, start.y, list(trial.y1), list(y_next), trial.stages, event, row)
        return segment._replace(integrals=self.integrals.along(segment, quadrature))

    def _next_point(self, segment: Segment, trial: Trial, reflects: Any, seeds: Any) -> Point:
        point = segment.point(trial.memory)
        return point._replace(y=self.growth.seeded(self.strays.reflected(point.y, reflects), seeds))

    def _reached(self, segment: Segment, accepted: Scalar, counts: Counts) -> Reached:
        is_step = select(segment.step.is_empty, jnp.array(False), accepted)
        return Reached(segment, accepted, is_step, counts.accepted + cast(is_step, int), self.controller.times.t1)

    def _after(
        self, carry: Carry, verdict: Verdict, segment: Segment, trial: Trial, found: Found, cut: Cut, crossing: Any
    ) -> tuple[Carry, Passed]:
        accepted, step, cut = verdict.accepted, segment.step, cut._replace(t=segment.t_next, y=segment.y_next)
        cursors, impulse = self.breakpoints.advance(carry.breakpoints, segment.t_next)
        pending = Pending(None, segment.event, impulse)
        is_pinned = any_of([pending.interrupts, *(cursors[kind] != i for kind, i in carry.breakpoints.items())])
        passed = self.delays.within(
            step, trial, lambda: self.switches.after(carry.switches, step, segment.y0, cut, is_pinned, accepted)
        )
        jumps = pending.interrupts, verdict.jumped | passed.jumped
        passage = self.delays.after(carry.delays, step, crossing, segment.end, jumps, accepted)
        if carry.pending.jumped is not None:
            pending = pending._replace(jumped=jnp.logical_or(*jumps) | passage.jumped)
        t_end, state, code = self._next(carry, verdict, segment, pending.interrupts, cut, passed, passage)
        moved = select(accepted, (pending, cursors, found.seen), (carry.pending, carry.breakpoints, carry.conditions))
        after = carry._replace(
            t_end=t_end,
            is_retry=None if carry.is_retry is None else ~accepted,
            pending=moved[0],
            controller=state,
            breakpoints=moved[1],
            conditions=moved[2],
            switches=passed.state,
            delays=passage.tracking,
            code=first_code(found.code, passage.code, code),
        )
        return after, passed

    def _next(
        self, carry: Carry, verdict: Verdict, segment: Segment, interrupts: Scalar, cut: Cut, passed: Passed,
        passage: Passage,
    ) -> tuple[Array, PyTree, Scalar]:  # fmt: skip
        """The next attempt's end, and the controller's state and code. A step that is cut short does not count."""
        step, is_cut = segment.step, interrupts | passage.is_cut
        if self.switches.are_located:
            is_cut |= passed.jumped | step.is_empty
        if is_cut is not False:
            is_cut &= verdict.accepted & (segment.t_next < jnp.minimum(carry.t_end, self.controller.times.t1))
        unfinished = carry.t_end, carry.controller, jnp.full_like(verdict.code, SUCCESS)
        t_end = self.breakpoints.stretched(verdict.t_next, verdict.t_end, verdict.accepted)
        t_end, state, code = select(is_cut, unfinished, (t_end, verdict.state, verdict.code))
        lengths = carry.t_end - step.t0, verdict.t_end - verdict.t_next
        if self.controller.is_adaptive and passage.is_cut is not False:
            t_end = jnp.where(passage.is_cut & verdict.accepted, segment.t_next + lengths[0], t_end)
        return self.switches.next_end(cut, passed, step, *lengths, t_end), state, code

    def _counted(
        self, counts: Counts, reached: Reached, trial: Trial, is_completed: Scalar | None, is_spare: Scalar
    ) -> Counts:
        work, votes, is_near = total(counts.work, trial.work), counts.near_stability_limit, trial.near_stability_limit
        if is_completed is not None:
            work[EVALUATIONS] += self.method.dense.evaluations * cast(is_completed, int)
        if is_near is not None and self.max_steps is not None and self.controller.is_adaptive:
            old = votes
            votes = branch(counts.charged >= self.max_steps - VOTERS, lambda: old + cast(is_near(), int), lambda: old)
        is_empty = reached.segment.step.is_empty
        empty = counts.empty if is_empty is False else counts.empty + cast(is_empty, int)
        spare = None if counts.spare is None else counts.spare + cast(is_spare, int)
        return Counts(counts.attempts + 1, reached.count, empty, spare, votes, work)

    def _metered(self, state: PyTree, t: Array) -> PyTree:
        return jax.tree.map(lambda x, old: cast(x, old.dtype), self.meter.step(state, self.progress(t)), state)
