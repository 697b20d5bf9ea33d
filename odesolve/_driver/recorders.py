"""What is written during the loop. Each recorder fills one write-once buffer."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.trees import cast, read_row, select, with_tangent_of
from .._core.types import Packed, PyTree, Scalar
from .._loop.build import Buffer
from .._solvers.stepper import Interval, Stepper

Observe = Callable[[Scalar, Packed], PyTree]


class Segment(NamedTuple):
    """An accepted step, in solver time. The next starts at `t_next`: `t1`, the float beyond a jump, or an event."""

    t0: Array
    t1: Array
    t_next: Array
    y0: Packed
    y1: Packed
    y_next: Packed
    stages: PyTree
    event: Scalar | None  # The element that fired, or -1.


class Progress(NamedTuple):
    """Where an attempt leaves the solve."""

    accepted: Scalar
    is_step: Scalar  # Accepted, and not the step of no length that stands for `t0 == t1`.
    count: Scalar  # Of accepted steps, this one included.
    t: Array
    finished: Scalar
    fired: Scalar  # Whether an event did.


class Recorder(abc.ABC):
    buffer: Buffer
    interpolates: bool

    @abc.abstractmethod
    def stop(self, cursor: Array, progress: Progress) -> Array:
        """How many rows there are after this attempt."""

    @abc.abstractmethod
    def feed(self, segment: Segment) -> PyTree: ...


class AtTimes(Recorder):
    interpolates = True

    def __init__(self, ts: Array, stepper: Stepper, observe: Observe) -> None:
        def row(feed: PyTree, t: Array) -> PyTree:
            t0, t1, y1, interpolant = feed
            y = list(stepper.interpolate(Interval(t0, t1, False), interpolant, t))
            # At a step's end, give its own value rather than one that differs by rounding.
            return observe(t, jax.tree.map(with_tangent_of, y, select(t >= t1, y1, lax.stop_gradient(y))))

        self.ts, self.stepper, self.buffer = ts, stepper, Buffer(len(ts), row, ts)

    def stop(self, cursor: Array, progress: Progress) -> Array:
        def is_due(i: Array) -> Scalar:
            return progress.accepted & (i < len(self.ts)) & (progress.finished | (read_row(self.ts, i) <= progress.t))

        return lax.while_loop(is_due, lambda i: i + 1, cursor)

    def feed(self, segment: Segment) -> PyTree:
        interpolant = self.stepper.interpolant(Interval(segment.t0, segment.t1, False), segment.y0, segment.stages)
        return segment.t0, segment.t1, lax.stop_gradient(segment.y1), interpolant


class AtSteps(Recorder):
    interpolates = False

    def __init__(self, every: int, max_steps: int, observe: Observe) -> None:
        self.every = every
        self.buffer = Buffer(max_steps // every, lambda feed, _: (feed[0], observe(*feed)))

    def stop(self, cursor: Array, progress: Progress) -> Array:
        due = progress.is_step if self.every == 1 else progress.is_step & (progress.count % self.every == 0)
        return cursor + cast(due, cursor.dtype)

    def feed(self, segment: Segment) -> PyTree:
        return segment.t_next, segment.y_next


class EveryInterpolant(Recorder):
    interpolates = True

    def __init__(self, max_steps: int, stepper: Stepper, is_cut: bool) -> None:
        def row(segment: Segment, _: None) -> PyTree:
            step = Interval(segment.t0, segment.t1, False)
            info = stepper.dense_info(step, segment.y0, segment.y1, segment.stages)
            return segment.t_next, info, segment.t1 if is_cut else None

        self.buffer = Buffer(max(max_steps, 1), row)

    def stop(self, cursor: Array, progress: Progress) -> Array:
        return cursor + cast(progress.accepted, cursor.dtype)

    def feed(self, segment: Segment) -> Segment:
        return segment


class AtEvents(Recorder):
    interpolates = False

    def __init__(self, max_events: int) -> None:
        self.buffer = Buffer(max_events, lambda feed, _: feed)

    def stop(self, cursor: Array, progress: Progress) -> Array:
        return jnp.minimum(cursor + cast(progress.fired, cursor.dtype), self.buffer.length)

    def feed(self, segment: Segment) -> PyTree:
        return segment.t_next, segment.y_next, segment.event


def first_cursor() -> Array:
    return jnp.zeros((), jnp.int32)
