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
from .._solvers.method import Dense, Interval, Point

Observe = Callable[[Scalar, Packed], PyTree]


class Segment(NamedTuple):
    """A step as far as it counts: to `t_next`, which is its end, the float beyond a jump, or an event."""

    step: Interval
    t_next: Array
    y0: Packed
    y1: Packed
    y_next: Packed
    stages: PyTree
    rows: dict[str, PyTree]  # What each source has for a recorder.
    integrals: "Segment | None" = None  # The same for them.

    @property
    def end(self) -> tuple[Array, Packed]:
        return self.t_next, self.y_next

    def point(self, memory: PyTree) -> Point:
        return Point(*self.end, memory, None if self.integrals is None else self.integrals.y_next)


class Reached(NamedTuple):
    """Where an attempt leaves the solve."""

    segment: Segment
    accepted: Scalar
    is_step: Scalar  # Accepted, and not empty.
    count: Scalar  # Of accepted steps, this one included.
    t1: Array  # Of the solve.


class Recorder(abc.ABC):
    buffer: Buffer
    name: str
    interpolates = False

    @abc.abstractmethod
    def stop(self, cursor: Array, reached: Reached) -> Array:
        """How many rows there are after this attempt."""

    @abc.abstractmethod
    def feed(self, segment: Segment) -> PyTree: ...


class AtTimes(Recorder):
    name, interpolates = "times", True

    def __init__(self, ts: Array, dense: Dense, observe: Observe) -> None:
        def row(feed: PyTree, t: Array) -> PyTree:
            extent, y1, interpolant = feed
            step = Interval.over(*extent)
            y = list(dense.evaluate(step, interpolant, t))
            # At a step's end, give its own value rather than one that differs by rounding.
            is_end = (t >= step.t1) & (step.t1 > step.t0)
            return observe(t, jax.tree.map(with_tangent_of, y, select(is_end, y1, lax.stop_gradient(y))))

        self.ts, self.dense, self.buffer = ts, dense, Buffer(len(ts), row, ts)

    def stop(self, cursor: Array, reached: Reached) -> Array:
        def is_due(i: Array) -> Scalar:
            return reached.accepted & (i < len(self.ts)) & (read_row(self.ts, i) <= t)

        # A time may lie beyond `t1` by rounding. Infinity is padding.
        t = reached.segment.t_next
        t = jnp.where(t >= reached.t1, jnp.maximum(t, jnp.finfo(t.dtype).max), t)
        return lax.while_loop(is_due, lambda i: i + 1, cursor)

    def feed(self, segment: Segment) -> PyTree:
        interpolant = self.dense.interpolant(segment.step, segment.y0, segment.stages)
        return segment.step.extent, lax.stop_gradient(segment.y1), interpolant


class AtSteps(Recorder):
    name = "steps"

    def __init__(self, every: int, max_steps: int, observe: Observe) -> None:
        self.every = every
        self.buffer = Buffer(max_steps // every, lambda feed, _: (feed[0], observe(*feed)))

    def stop(self, cursor: Array, reached: Reached) -> Array:
        due = reached.is_step if self.every == 1 else reached.is_step & (reached.count % self.every == 0)
        return cursor + cast(due, cursor.dtype)

    def feed(self, segment: Segment) -> PyTree:
        return segment.t_next, segment.y_next


class EveryInterpolant(Recorder):
    name, interpolates = "dense", True

    def __init__(self, max_steps: int, dense: Dense, is_cut: bool) -> None:
        def row(feed: PyTree, _: None) -> PyTree:
            extent, t_next, *states = feed
            step = Interval.over(*extent)
            return t_next, dense.info(step, *states), step.t1 if is_cut else None

        self.buffer = Buffer(max(max_steps, 1), row)

    def stop(self, cursor: Array, reached: Reached) -> Array:
        return cursor + cast(reached.accepted, cursor.dtype)

    def feed(self, segment: Segment) -> PyTree:
        return segment.step.extent, segment.t_next, segment.y0, segment.y1, segment.stages


class AtEvents(Recorder):
    name = "events"

    def __init__(self, max_events: int) -> None:
        self.buffer = Buffer(max_events, lambda feed, _: feed)

    def stop(self, cursor: Array, reached: Reached) -> Array:
        return jnp.minimum(cursor + cast(reached.segment.rows["events"] >= 0, cursor.dtype), self.buffer.length)

    def feed(self, segment: Segment) -> PyTree:
        return segment.t_next, segment.y_next, segment.rows["events"]


class OfIntegrals(Recorder):
    """What another recorder would write if the integrals were the state."""

    def __init__(self, inner: Recorder) -> None:
        self.inner, self.name, self.buffer = inner, f"integrals at {inner.name}", inner.buffer

    def stop(self, cursor: Array, reached: Reached) -> Array:
        return self.inner.stop(cursor, reached)

    def feed(self, segment: Segment) -> PyTree:
        assert segment.integrals is not None
        return self.inner.feed(segment.integrals)


class EveryRow(Recorder):
    """The past of a delay equation."""

    name = "past"

    def __init__(self, capacity: int) -> None:
        self.buffer = Buffer(capacity, lambda feed, _: feed, is_padded=False)

    def stop(self, cursor: Array, reached: Reached) -> Array:
        return cursor + cast(reached.accepted, cursor.dtype)

    def feed(self, segment: Segment) -> PyTree:
        return segment.rows["delays"]
