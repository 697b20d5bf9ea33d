"""Counting a solve's steps and work, and measuring its progress."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.times import Times
from .._core.trees import cast, select
from .._core.types import PyTree, Scalar
from .._solvers.method import EVALUATIONS, Trial, Work, total
from .._tracing.flow import branch
from .progress import AbstractProgressMeter
from .recorders import Reached, Segment

# How many of the last attempts before `max_steps` are tested for stiffness.
_VOTERS = 16


class Counts(NamedTuple):
    attempts: Scalar
    accepted: Scalar
    empty: Scalar  # Attempts of no length. They are neither accepted nor rejected steps.
    spare: Scalar | None  # Steps that `max_steps` does not count, such as those that a switch ended.
    near_stability_limit: Scalar  # Of the last few attempts that `max_steps` allows.
    work: Work

    @property
    def steps(self) -> Scalar:
        return self.attempts - self.empty

    @property
    def charged(self) -> Scalar:
        return self.steps if self.spare is None else self.steps - self.spare

    @property
    def looks_stiff(self) -> Scalar:
        return 2 * self.near_stability_limit > _VOTERS


@dataclass(frozen=True)
class Counter:
    times: Times
    meter: AbstractProgressMeter
    further_stages: int  # Those that only the dense output needs.
    max_steps: int | None  # `None` also if steps are not adaptive, since running out then says nothing of stiffness.

    def reached(self, counts: Counts, segment: Segment, accepted: Scalar) -> Reached:
        is_step = select(segment.step.is_empty, jnp.array(False), accepted)
        return Reached(segment, accepted, is_step, counts.accepted + cast(is_step, int), self.times.t1)

    def after(
        self, counts: Counts, reached: Reached, trial: Trial, is_completed: Scalar | None, is_spare: Scalar
    ) -> Counts:
        work = total(counts.work, trial.work)
        if is_completed is not None:
            work[EVALUATIONS] += self.further_stages * cast(is_completed, int)
        is_empty = reached.segment.step.is_empty
        empty = counts.empty if is_empty is False else counts.empty + cast(is_empty, int)
        is_spare = is_spare if is_empty is False else is_spare & ~is_empty
        spare = None if counts.spare is None else counts.spare + cast(is_spare, int)
        return Counts(counts.attempts + 1, reached.count, empty, spare, self._votes(counts, trial), work)

    def _votes(self, counts: Counts, trial: Trial) -> Scalar:
        votes, is_near = counts.near_stability_limit, trial.near_stability_limit
        if is_near is None or self.max_steps is None:
            return votes
        return branch(counts.charged >= self.max_steps - _VOTERS, lambda: votes + cast(is_near(), int), lambda: votes)

    def progress(self, t: Array) -> Array:
        t0, t1 = self.times[:2]
        return jnp.where(t < t1, (t - t0) / (t1 - t0), 1)

    def metered(self, state: PyTree, t: Array) -> PyTree:
        return jax.tree.map(lambda x, old: cast(x, old.dtype), self.meter.step(state, self.progress(t)), state)
