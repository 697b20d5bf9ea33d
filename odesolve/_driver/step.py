"""One step of a solve. `Driver.step` is the algorithm, and `Driver.replay` defines its derivative."""

from dataclasses import dataclass
from functools import partial

from .._control.norm import States, Taken
from .._core.results import first_code
from .._core.trees import either, select
from .._core.types import PyTree
from .._events.locator import Locator, Stop
from .._events.source import End
from .._loop.program import Decision, Recalled, Step
from .._solvers.method import EVALUATIONS, Interval, Method, Point, Trial, total
from .carry import Attempt, Carry, Record
from .counts import Counter
from .integrals import NoIntegrals
from .norms import Norms
from .output import Output
from .pace import Pace
from .recorders import Segment


@dataclass(frozen=True)
class Driver:
    method: Method
    pace: Pace
    locator: Locator
    norms: Norms
    integrals: NoIntegrals
    output: Output
    counter: Counter

    def step(self, point: Point, carry: Carry, past: PyTree) -> Step:
        """Attempt one step from `point`. A rejected attempt leaves the point, and what is pending, as they were."""
        # Apply the effect of any event or impulse that ended the last step.
        modes = self.locator.modes(carry.states)
        start, failure = self.locator.start(self.method, point, carry.pending, modes)

        # Aim where the controller wants, but stop at the first time that a source knows ahead.
        wanted = self.pace.wanted(carry.pacing, start, carry.pending)
        step, due, states = self.locator.clip(wanted, start, carry.states)
        step = self.pace.with_true_length(step, carry.pacing)

        # Take the step, and note what a replay would need to take it again.
        trial = self.method.attempt(step, start.y, start.memory, carry.cache)
        trial = trial._replace(y1=select(step.is_empty, list(start.y), list(trial.y1)))
        attempt = Attempt(carry.pending, modes, step.t1, step.lag, trial.choice)
        recalled = Recalled(attempt, self.method.reusable(trial.cache, True), past)
        taken = self.taken(self.method, start, step, trial)
        taken = taken._replace(before=point, wanted_end=wanted.t1, recalled=recalled, attempts=carry.counts.attempts)

        # Accept or reject it by the largest of its errors. Nothing undoes this verdict.
        taken, error, states, nudges, is_spare = self.norms.measure(taken, states)
        verdict, pacing = self.pace.judge(carry.pacing, taken, error, failure)
        accepted = verdict.accepted

        # End it at the first root within it. The segment is the part that counts.
        end, stop, states, change = self.locator.locate(taken, due, states, verdict)
        segment = self._segment(taken, modes, stop, end)

        # Find the rows of each output that the segment passed. The loop computes them from `feeds`.
        reached = self.counter.reached(carry.counts, segment, accepted)
        spans = self.output.spans(carry.rows, reached)
        is_completed = self.output.needs_completed_stages(spans)
        feeds = self.output.feeds(segment, is_completed)

        # Move on, if it was accepted.
        point = select(accepted, self._next_point(segment, trial, nudges), point)
        states = self.norms.after(states, taken, end, accepted)
        pacing, code = self.pace.after(pacing, taken, verdict, segment.t_next, change)
        is_spare = either(is_spare, change.is_spare)
        after = Carry(
            pacing=pacing,
            pending=carry.pending.after(change, accepted),
            cache=taken.trial.next_cache(accepted),
            states=states,
            rows=tuple(span.stop for span in spans),
            counts=self.counter.after(carry.counts, reached, taken.trial, is_completed, is_spare),
            code=first_code(self.norms.result(states), change.code, code),
            meter=self.counter.metered(carry.meter, point.t),
        )
        record = Record(attempt, self.pace.controller.place(carry.pacing.controller), stop, is_completed, nudges)
        return Step(point, after, Decision(record, accepted, spans), feeds, self.method.reusable(trial.cache, False))

    def replay(self, point: Point, record: Record, reused: PyTree) -> tuple[Point, tuple[PyTree, ...]]:
        """An accepted step again. This is what is differentiated."""
        attempt, modes = record.attempt, record.attempt.modes
        start, _ = self.locator.start(self.method, point, attempt.pending, modes)

        step = Interval(start.t, attempt.t_end, attempt.pending.after_jump, lag=attempt.lag)
        free_end = partial(self.pace.controller.moving_end, place=record.place)
        step = self.locator.moving(step, start.y, modes, record.stop, free_end)

        trial = self.method.replay_reusing(step, start.y, start.memory, attempt.choice, reused)
        taken = self.taken(self.method, start, step, trial)
        segment = self._segment(taken, modes, record.stop, self.locator.arrival(taken, modes, record.stop))
        return self._next_point(segment, trial, record.nudges), self.output.feeds(segment, record.is_completed)

    def taken(self, method: Method, start: Point, step: Interval, trial: Trial) -> Taken:
        """With the further stages of its dense output if every step's is read, and with its quadrature."""
        dense = method.dense
        if self.output.is_always_completed and dense.evaluations:
            work = total(trial.work, {EVALUATIONS: dense.evaluations})
            trial = trial._replace(stages=dense.completed(step, start.y, trial.stages), work=work)
        return Taken(start, step, trial, dense, self.integrals.over(step, start.y, trial.stages, start.integrals))

    def _segment(self, taken: Taken, modes: States, stop: Stop, end: End) -> Segment:
        (t_next, y_next), trial = end, taken.trial
        rows = self.locator.rows(taken, modes, stop, t_next)
        segment = Segment(taken.step, t_next, taken.start.y, list(trial.y1), list(y_next), trial.stages, rows)
        return segment._replace(integrals=self.integrals.along(segment, taken.quadrature))

    def _next_point(self, segment: Segment, trial: Trial, nudges: States) -> Point:
        point = segment.point(trial.memory)
        return point._replace(y=self.norms.nudged(point.y, nudges))
