"""The integration loop: attempt a step, judge it, save what it passed."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._control.pacer import Pacer, Times, Verdict
from .._core.avals import vary, varying_axes
from .._core.results import RESULTS, SUCCESS, code_of, first_failure
from .._core.trees import branch, cast, select, with_tangent_of
from .._core.types import Packed, PyTree, Scalar
from .._loop.build import Loop
from .._loop.program import Decision, Step
from .._solvers.stepper import Stepper, Taken, Trial
from .recorders import Progress, Segment
from .saver import Saver

# How many of the last attempts before `max_steps` are tested for stiffness.
_VOTERS = 16


class Point(NamedTuple):
    """Where the solve is. This is what is differentiated, and all that a checkpoint holds."""

    t: Array
    y: Packed
    memory: PyTree


class Counts(NamedTuple):
    attempts: Scalar
    accepted: Scalar
    evaluations: Scalar
    near_stability_limit: Scalar  # Of the last few attempts that `max_steps` allows.
    stepper: dict[str, Scalar]  # Its `counters`.


class Control(NamedTuple):
    """What only decisions need."""

    t_end: Array  # Of the next attempt.
    jumped: Scalar | None  # `None` if the solve has no jumps.
    cache: PyTree
    controller: PyTree
    cursors: tuple[Array, ...]
    counts: Counts
    code: Scalar


class Choice(NamedTuple):
    """What was decided about a step, so that `replay` need not decide again."""

    t_end: Array
    t_next: Array | None  # Where the next step starts, if that can differ.
    after_jump: Scalar | None
    index: Scalar
    dense_stages: Scalar | None
    stepper: PyTree


def _outcome(verdict: Verdict, trial: Trial, restart_code: Scalar | None) -> tuple[Scalar, Scalar]:
    """The solve's code, and whether the step is kept. A failed step ends the solve only if it is not to be retried."""
    code, accepted = verdict.code, verdict.accepted
    if trial.code is not None:
        fatal = (trial.code != SUCCESS) & (accepted | (code == code_of(RESULTS.nonfinite)))
        code, accepted = jnp.where(fatal, trial.code, code), accepted & ~fatal
    if restart_code is not None:
        code, accepted = jnp.where(restart_code == SUCCESS, code, restart_code), accepted & (restart_code == SUCCESS)
    return code, accepted


@dataclass(frozen=True)
class Driver:
    stepper: Stepper
    pacer: Pacer
    saver: Saver
    times: Times
    max_steps: int | None

    @property
    def loop(self) -> Loop:
        buffers = [recorder.buffer for recorder in self.saver.recorders]
        return Loop(self.cond, self.decide, self.replay, buffers, self.saver.require_memory)

    def cond(self, point: Point, control: Control) -> Scalar:
        running = point.t < self.times.t1
        if self.max_steps is not None:
            running &= control.counts.attempts < self.max_steps
        # With t0 == t1, one step of no length gives the solution its derivative with respect to time.
        if self.times.may_be_empty:
            running |= self.times.empty & (control.counts.attempts == 0)
        return running & (control.code == SUCCESS)

    def decide(self, point: Point, control: Control) -> Step:
        step, empty, counts = (
            self.pacer.interval(point.t, control.t_end, control.jumped),
            self.times.empty,
            control.counts,
        )
        point, restart_code = self._restarted(point, control.jumped)
        trial = self.stepper.attempt(step, point.y, point.memory, control.cache)
        taken = trial.taken._replace(y1=select(empty, point.y, trial.taken.y1))
        advice = self.stepper.advice(trial, control.cache)
        verdict = self.pacer.judge(step.t0, step.t1, point.y, taken.y1, trial.error, control.controller, advice)
        code, accepted = select(empty, (jnp.asarray(SUCCESS), jnp.array(True)), _outcome(verdict, trial, restart_code))

        t_next = verdict.start if self.pacer.may_jump else step.t1
        is_step = select(empty, jnp.array(False), accepted)
        count = counts.accepted + cast(is_step, int)
        spans = self.saver.spans(control.cursors, Progress(accepted, is_step, count, t_next, t_next >= self.times.t1))
        dense_stages = self.saver.needs_dense_stages(spans)

        next_start = t_next if self.pacer.may_jump else None
        choice = Choice(step.t1, next_start, control.jumped, counts.accepted, dense_stages, trial.choice)
        reached, feeds = self._arrive(point, taken, step.t1, t_next, dense_stages)
        following = Control(
            verdict.end,
            None if control.jumped is None else jnp.where(accepted, verdict.jumped, control.jumped),
            self.stepper.commit(trial, accepted, control.cache),
            verdict.state,
            tuple(span.stop for span in spans),
            self._counted(counts._replace(accepted=count), trial, dense_stages),
            code,
        )
        return Step(select(accepted, reached, point), following, Decision(choice, accepted, spans), feeds)

    def _restarted(self, point: Point, jumped: Scalar | None) -> tuple[Point, Scalar | None]:
        """At a jump in the field, the algebraic components of a DAE jump too."""
        if jumped is None or not self.stepper.is_constrained:
            return point, None
        axes, unchanged = varying_axes(point), (list(point.y), jnp.asarray(SUCCESS))
        y, code = branch(
            jumped, lambda: vary(self.stepper.consistent(point.t, point.y), axes), lambda: vary(unchanged, axes)
        )
        return point._replace(y=y), code

    def _counted(self, counts: Counts, trial: Trial, dense_stages: Scalar | None) -> Counts:
        evaluations = counts.evaluations + cast(trial.evaluations, int)
        if dense_stages is not None:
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
        return lax.cond(counts.attempts >= self.max_steps - _VOTERS, lambda: votes + cast(test(), int), lambda: votes)

    def looks_stiff(self, counts: Counts, code: Scalar) -> Scalar:
        return (code == code_of(RESULTS.max_steps_reached)) & (2 * counts.near_stability_limit > _VOTERS)

    def replay(self, point: Point, choice: Choice) -> tuple[Point, tuple[PyTree, ...]]:
        t_end = self.pacer.differentiable_end(point.t, choice.t_end, choice.index)
        t_next = t_end if choice.t_next is None else with_tangent_of(t_end, choice.t_next)
        point, _ = self._restarted(point, choice.after_jump)
        taken = self.stepper.replay(
            self.pacer.interval(point.t, t_end, choice.after_jump), point.y, point.memory, choice.stepper
        )
        return self._arrive(point, taken, t_end, t_next, choice.dense_stages)

    def _arrive(
        self, point: Point, taken: Taken, t_end: Array, t_next: Array, dense_stages: Scalar | None
    ) -> tuple[Point, tuple[PyTree, ...]]:
        segment = Segment(point.t, t_end, t_next, point.y, list(taken.y1), taken.stages)
        return Point(t_next, list(taken.y1), taken.memory), self.saver.feeds(segment, dense_stages)

    def final_code(self, point: Point, control: Control) -> Scalar:
        return first_failure(control.code, point.t < self.times.t1, RESULTS.max_steps_reached)
