"""The integration loop: attempt a step, judge it, look for events, save what it passed."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._control.pacer import Pacer, Times, Verdict
from .._core.flow import branch, when
from .._core.results import RESULTS, SUCCESS, code_of, first_code, first_failure
from .._core.trees import all_finite, cast, select, with_tangent_of
from .._core.types import Packed, PyTree, Scalar
from .._loop.program import Decision, Step
from .._solvers.stepper import Interval, Stepper, Taken, Trial
from .interruptions import Interruptions, Pending
from .progress import AbstractProgressMeter
from .recorders import Progress, Segment
from .saver import Saver
from .state import Choice, Control, Counts, Point

# How many of the last attempts before `max_steps` are tested for stiffness.
_VOTERS = 16


@dataclass(frozen=True)
class Driver:
    stepper: Stepper
    pacer: Pacer
    saver: Saver
    times: Times
    max_steps: int | None
    interruptions: Interruptions | None
    meter: AbstractProgressMeter | None  # Only one that the loop cannot report for.

    @property
    def _is_interrupted(self) -> bool:
        """Whether the state can be changed between steps."""
        return self.interruptions is not None and self.interruptions.continues

    def cond(self, point: Point, control: Control) -> Scalar:
        running = point.t < self.times.t1
        if self.max_steps is not None:
            running &= control.counts.attempts < self.max_steps
        # With t0 == t1, one step of no length gives the solution its derivative with respect to time.
        if self.times.may_be_empty:
            running |= self.times.empty & (control.counts.attempts == 0)
        return running & (control.code == SUCCESS)

    def progress(self, t: Array) -> Array:
        t0, t1 = self.times.t0, self.times.t1
        return jnp.where(t < t1, (t - t0) / (t1 - t0), 1)

    def _metered(self, state: PyTree, t: Array) -> PyTree:
        new = self.meter.step(state, self.progress(t))  # type: ignore[union-attr]
        return jax.tree.map(lambda x, old: cast(x, old.dtype), new, state)

    def decide(self, point: Point, control: Control) -> Step:
        start, restart_code = self.restarted(point, control.jumped, control.pending)
        step, proposed, empty = self._next_step(start, control)
        trial = self.stepper.attempt(step, start.y, start.memory, control.cache)
        taken = self._densified(step, start, trial.taken._replace(y1=select(empty, start.y, trial.taken.y1)))
        advice = self.stepper.advice(trial, control.cache)
        verdict = self.pacer.judge(step.t0, step.t1, start.y, taken.y1, trial.error, control.controller, advice)
        verdict = _final_verdict(verdict, step, trial, empty, restart_code)
        t_next, status, hit = verdict.start if self.pacer.may_jump else step.t1, control.status, None
        index, next_start = control.counts.accepted, t_next if self.pacer.may_jump else None
        if self.interruptions is not None:
            index = control.status.index  # type: ignore[union-attr]
            verdict, status, hit = self._interrupted(
                control, step, proposed, (point.y, start.y), taken, verdict._replace(start=t_next)
            )

        accepted, reached = verdict.accepted, t_next if hit is None else verdict.start
        is_step = select(empty, jnp.array(False), accepted)
        count, fired = control.counts.accepted + cast(is_step, int), False if hit is None else hit.index >= 0
        spans = self.saver.spans(
            control.cursors, Progress(accepted, is_step, count, reached, reached >= self.times.t1, fired)
        )
        dense_stages = self.saver.needs_dense_stages(spans)
        choice = Choice(step.t1, next_start, control.jumped, index, dense_stages, trial.choice, control.pending, hit)
        arrived, feeds = self._arrive(start, step, taken, t_next, choice)
        following = Control(
            verdict.end,
            None if control.jumped is None else jnp.where(accepted, verdict.jumped, control.jumped),
            self.stepper.commit(trial, accepted, control.cache),
            verdict.state,
            tuple(span.stop for span in spans),
            self._counted(control.counts._replace(accepted=count), trial, dense_stages),
            verdict.code,
            status,
            None if self.meter is None else self._metered(control.meter, jnp.where(accepted, arrived.t, point.t)),
        )
        return Step(select(accepted, arrived, point), following, Decision(choice, accepted, spans), feeds)

    def replay(self, point: Point, choice: Choice) -> tuple[Point, tuple[PyTree, ...]]:
        t_end = self.pacer.differentiable_end(point.t, choice.t_end, choice.index)
        if self.interruptions is not None and choice.pending is not None:
            t_end = with_tangent_of(self.interruptions.end_source(choice.pending, choice.t_end, t_end), choice.t_end)
        t_next = t_end if choice.t_next is None else with_tangent_of(t_end, choice.t_next)
        start, _ = self.restarted(point, choice.after_jump, choice.pending)
        step = self.pacer.interval(start.t, t_end, choice.after_jump)
        taken = self._densified(step, start, self.stepper.replay(step, start.y, start.memory, choice.stepper))
        return self._arrive(start, step, taken, t_next, choice, replayed=True)

    def restarted(self, point: Point, jumped: Scalar | None, pending: Pending | None) -> tuple[Point, Scalar | None]:
        """Apply any effects. After those, or a jump in the field, the algebraic components of a DAE jump too."""
        (t, y, memory), code = point, None
        if self.interruptions is not None and pending is not None and self._is_interrupted:
            y = self.interruptions.changed(pending, t, y)
            code = first_failure(SUCCESS, ~all_finite(y), RESULTS.nonfinite_effect)
        if jumped is not None and self.stepper.is_constrained:
            changed, unchanged = y, (list(y), jnp.asarray(SUCCESS))
            y, found = branch(jumped, lambda: self.stepper.consistent(t, changed), lambda: unchanged)
            code = found if code is None else first_code(code, found)
        if pending is not None and self._is_interrupted and self.stepper.needs_restart:
            memory = branch(pending.any, lambda: self.stepper.restart(t, y, point.memory), lambda: point.memory)
        return Point(t, y, memory), code

    def _next_step(self, start: Point, control: Control) -> tuple[Interval, Array, Scalar]:
        """The step, the end that the controller wanted for it, and whether it has no length."""
        proposed = end = control.t_end
        empty = self.times.empty
        if self.interruptions is not None and control.status is not None and self._is_interrupted:
            if self.pacer.can_start_again:
                proposed = when(
                    control.status.fresh, lambda _: self.pacer.first_end(start.t, start.y, self.stepper.rate), end
                )
            end = self.interruptions.clipped(control.status.pending, start.t, proposed)
            empty = empty if self.interruptions.schedule is None else end == start.t
        return self.pacer.interval(start.t, end, control.jumped), proposed, empty

    def _densified(self, step: Interval, start: Point, taken: Taken) -> Taken:
        if self.interruptions is None or not self.interruptions.interpolates:
            return taken
        return taken._replace(stages=self.stepper.densify(step, start.y, taken.stages))

    def _interrupted(
        self,
        control: Control,
        step: Interval,
        proposed: Array,
        states: tuple[Packed, Packed],
        taken: Taken,
        verdict: Verdict,
    ) -> tuple[Verdict, Any, Any]:
        """A step that is cut short does not count for the controller, whose own step is then finished by the next."""
        interruptions, status, accepted = self.interruptions, control.status, verdict.accepted
        assert interruptions is not None and status is not None
        hit, sides, code = interruptions.look(status, step, proposed - step.t0, states, taken, accepted)
        t = verdict.start if hit is None else jnp.where(hit.inside, hit.t, verdict.start)
        cut = accepted & (t < proposed)
        status = interruptions.following(status, hit, sides, t, cut, accepted)
        code = jnp.where((code == SUCCESS) & ~cut, verdict.code, code)
        end, state = select(cut, (proposed, control.controller), (verdict.end, verdict.state))
        jumped = (verdict.jumped & ~cut) | status.pending.any
        return Verdict(accepted, t, end, jumped, state, code), status, hit

    def _arrive(
        self, start: Point, step: Interval, taken: Taken, t_next: Array, choice: Choice, replayed: bool = False
    ) -> tuple[Point, PyTree]:
        y_next, triggers = taken.y1, self.interruptions and self.interruptions.triggers
        if triggers and choice.hit is not None:
            t_next, y_next = triggers.arrival(choice.hit, step, start.y, taken.stages, (t_next, y_next), replayed)
        event = None if choice.hit is None else choice.hit.index
        segment = Segment(step.t0, step.t1, t_next, start.y, list(taken.y1), list(y_next), taken.stages, event)
        return Point(t_next, list(y_next), taken.memory), self.saver.feeds(segment, choice.dense_stages)

    def _counted(self, counts: Counts, trial: Trial, dense_stages: Scalar | None) -> Counts:
        evaluations = counts.evaluations + cast(trial.evaluations, int)
        if self.interruptions is not None and self.interruptions.interpolates:
            evaluations += self.stepper.dense_evaluations
        elif dense_stages is not None:
            evaluations += self.stepper.dense_evaluations * cast(dense_stages, int)
        own = {
            name: counts.stepper[name] + cast(x, int)
            for name, x in zip(self.stepper.counters, trial.counts, strict=True)
        }
        return Counts(counts.attempts + 1, counts.accepted, evaluations, self._stiffness_votes(trial, counts), own)

    def _stiffness_votes(self, trial: Trial, counts: Counts) -> Scalar:
        test, votes = self.stepper.near_stability_limit(trial), counts.near_stability_limit
        if test is None or self.max_steps is None or not self.pacer.is_adaptive:
            return votes
        return branch(counts.attempts >= self.max_steps - _VOTERS, lambda: votes + cast(test(), int), lambda: votes)

    def looks_stiff(self, counts: Counts, code: Scalar) -> Scalar:
        return (code == code_of(RESULTS.max_steps_reached)) & (2 * counts.near_stability_limit > _VOTERS)

    def final_code(self, point: Point, control: Control) -> Scalar:
        return first_failure(control.code, point.t < self.times.t1, RESULTS.max_steps_reached)


def _final_verdict(
    verdict: Verdict, step: Interval, trial: Trial, empty: Scalar, restart_code: Scalar | None
) -> Verdict:
    """A step of no length is always kept. A failed step ends the solve only if it is not to be retried."""
    code, accepted = verdict.code, verdict.accepted
    if trial.code is not None:
        fatal = (trial.code != SUCCESS) & (accepted | (code == code_of(RESULTS.nonfinite)))
        code, accepted = jnp.where(fatal, trial.code, code), accepted & ~fatal
    code, accepted, start = select(
        empty, (jnp.asarray(SUCCESS), jnp.array(True), step.t1), (code, accepted, verdict.start)
    )
    if restart_code is not None:
        code, accepted = first_code(restart_code, code), accepted & (restart_code == SUCCESS)
    return verdict._replace(code=code, accepted=accepted, start=start)
