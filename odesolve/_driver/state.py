"""What the integration loop carries and records."""

from typing import NamedTuple

from jax import Array

from .._core.types import Packed, PyTree, Scalar
from .interruptions import Pending, Status
from .triggers import Hit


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
    status: Status | None  # `None` without events or impulses.
    meter: PyTree  # The state of a user's own progress meter.

    @property
    def pending(self) -> Pending | None:
        return None if self.status is None else self.status.pending


class Choice(NamedTuple):
    """What was decided about a step, so that `replay` need not decide again."""

    t_end: Array
    t_next: Array | None  # Where the next step starts, if that can differ.
    after_jump: Scalar | None
    index: Scalar  # Among the controller's steps.
    dense_stages: Scalar | None
    stepper: PyTree
    pending: Pending | None
    hit: Hit | None
