"""Events and impulses within the loop.

Both end a step, whose saved rows then hold the state before the change. The change itself is pending until the next
step begins, where `replay` repeats it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._control.pacer import Times
from .._core.direction import directed
from .._core.flow import branch, when
from .._core.results import RESULTS, SUCCESS, first_failure
from .._core.trees import cast, read_row, select, stop_gradient
from .._core.types import Packed, Scalar
from .._solvers.stepper import Interval, Taken
from .._terms.conform import conform
from .._terms.equation import Equation
from .crossings import Sides
from .events import Impulses
from .triggers import Hit, Triggers


class Pending(NamedTuple):
    """What happened where the solve now stands. Each is `None` if the solve has no such thing."""

    event: Scalar | None  # The element that fired, or -1.
    impulse: Scalar | None  # Whether the impulse before `cursor` is due.
    cursor: Scalar | None  # The next impulse in the order of time.

    @property
    def any(self) -> Scalar:
        fired = False if self.event is None else self.event >= 0
        return jnp.logical_or(fired, False if self.impulse is None else self.impulse)


class Status(NamedTuple):
    pending: Pending
    sides: Sides | None
    events: Scalar  # How many there have been.
    fresh: Scalar  # Whether no step has been attempted since the last change.
    index: Scalar  # How many of the controller's steps are complete.


class Schedule:
    """Impulses in solver time, sorted."""

    def __init__(self, impulses: Impulses, equation: Equation) -> None:
        ts = directed(equation.direction, cast(impulses.ts, equation.t0.dtype))
        self.order = cast(jnp.argsort(stop_gradient(ts), stable=True), np.int32)
        self.ts = jnp.concatenate([ts[self.order], jnp.full(1, np.inf, ts.dtype)])
        self.effect, self.equation = impulses.effect, equation

    def first(self) -> Array:
        return jnp.sum(self.ts < self.equation.t0, dtype=np.int32)

    def apply(self, place: Scalar, t: Array, y: Packed) -> Packed:
        equation, state = self.equation, self.equation.layout.unpack(y)
        new = self.effect(
            read_row(self.order, jnp.maximum(place, 0)), directed(equation.direction, t), state, equation.args
        )
        return equation.layout.pack(conform(new, state, "The `effect` of `impulses`"))


class Interruptions:
    def __init__(self, triggers: Triggers | None, schedule: Schedule | None, times: Times) -> None:
        self.triggers, self.schedule, self.times = triggers, schedule, times
        self.continues = schedule is not None or (triggers is not None and triggers.continues)
        self.interpolates = triggers is not None and triggers.has_reals

    def start(self, first: Interval, y0: Packed, code: Scalar) -> tuple[Status, Scalar]:
        triggers, zero, no = self.triggers, jnp.int32(0), jnp.array(False)
        fired = sides = None
        if triggers is not None:
            t0, t1, y0 = stop_gradient((first.t0, first.t1, list(y0)))
            fired, sides = triggers.stopping_at_start(t0, y0), triggers.first_sides(t0, y0, t1 - t0)
            code = first_failure(code, fired >= 0, RESULTS.event_occurred)
        pending = Pending(fired, *((None, None) if self.schedule is None else (no, self.schedule.first())))
        return Status(pending, sides, zero, no, zero), code

    def changed(self, pending: Pending, t: Array, y: Packed) -> Packed:
        """An event acts before an impulse at the same time."""
        triggers, schedule = self.triggers, self.schedule
        if triggers is not None and triggers.continues:
            y = triggers.apply(pending.event, t, y)
        if schedule is None:
            return list(y)
        place: Any = pending.cursor
        return branch(pending.impulse, lambda: schedule.apply(place - 1, t, y), lambda: list(y))

    def clipped(self, pending: Pending, t: Array, end: Array) -> Array:
        """A step stops at the next impulse. It has no length if that is at `t`, which gives the time its derivative."""
        if self.schedule is None:
            return end
        return jnp.minimum(end, jnp.maximum(stop_gradient(read_row(self.schedule.ts, pending.cursor)), t))

    def end_source(self, pending: Pending, end: Array, otherwise: Array) -> Array:
        if self.schedule is None:
            return otherwise
        impulse = read_row(self.schedule.ts, pending.cursor)
        return jnp.where((impulse == end) & (end < self.times.t1), impulse, otherwise)

    def look(
        self, status: Status, step: Interval, span: Array, states: tuple[Packed, Packed], taken: Taken, accepted: Scalar
    ) -> tuple[Hit | None, Sides | None, Scalar]:
        """Any event in an accepted step, and a `RESULTS` code.

        `span` is a typical length of a step, and `states` are those at its start, before and after any change.
        """
        code: Scalar = jnp.asarray(SUCCESS)
        triggers, sides, y0 = self.triggers, status.sides, states[1]
        if triggers is None or sides is None:
            return None, None, code
        if step.after_jump is not False and triggers.has_reals:
            sides = when(
                step.after_jump,
                lambda old: triggers.sides_after(old, status.pending.event, step.t0, *states, span),
                sides,
            )
        hit, sides, unresolved, is_nan = triggers.find(step, y0, taken.y1, taken.stages, status.sides, sides, accepted)  # type: ignore[arg-type]
        hit = hit._replace(index=jnp.where(accepted, hit.index, -1), inside=hit.inside & accepted)
        code = first_failure(code, accepted & is_nan, RESULTS.nonfinite_condition)
        code = first_failure(code, triggers.stops(hit.index), RESULTS.event_occurred)
        if triggers.continues:
            code = first_failure(code, (hit.index >= 0) & unresolved, RESULTS.events_piled_up)
            code = first_failure(
                code, (hit.index >= 0) & (status.events >= triggers.event.max_events), RESULTS.max_events_reached
            )
        return hit, sides, code

    def following(
        self, status: Status, hit: Hit | None, sides: Sides | None, t: Array, cut: Scalar, accepted: Scalar
    ) -> Status:
        """The status after a step to `t`."""
        pending = Pending(None if hit is None else hit.index, None, None)
        if self.schedule is not None and status.pending.cursor is not None:
            due = read_row(self.schedule.ts, status.pending.cursor) <= t
            pending = pending._replace(impulse=due, cursor=status.pending.cursor + cast(due, np.int32))
        events = status.events + (0 if hit is None else cast(hit.index >= 0, np.int32))
        after = Status(pending, sides, events, pending.any, status.index + cast(~cut, np.int32))
        return select(accepted, after, status._replace(fresh=jnp.array(False)))
