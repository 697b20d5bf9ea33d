"""The times that a solve is given and no step may cross: `t1`, `step_ts`, `jump_ts` and impulses."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._control.clip import ClipStepSizeController
from .._core.direction import directed
from .._core.materialise import materialise
from .._core.times import Times, beside, eps
from .._core.trees import cast, either, read_row, stop_gradient, with_tangent_of
from .._core.types import Packed, Scalar
from .._native.hints import rarely
from .._solvers.method import Interval
from .._terms.conform import conform
from .._terms.equation import Equation
from .._tracing.flow import branch, repeat
from .event import Impulses
from .source import Arrival, Change, Source


def given_times(controller: Any, name: str, dtype: np.dtype) -> Array | None:
    """The `step_ts` or the `jump_ts` of a controller and of those that it wraps, sorted."""
    parts = []
    while isinstance(controller, ClipStepSizeController):
        parts += [] if (ts := getattr(controller, name)) is None else [cast(ts, dtype)]
        controller = controller.controller
    return jnp.sort(jnp.concatenate(parts)) if len(parts) > 1 else next(iter(parts), None)


class Finish(Source):
    """`t1`. A solve `lingers` if it may take empty steps there."""

    name = "t1"

    def __init__(self, times: Times, stretches: bool, lingers: bool) -> None:
        self._times, self._stretches, self._lingers = times, stretches, lingers

    def stretched(self, t: Array, end: Array, may: Scalar = True) -> Array:
        """`t1`, if a step from `t` to `end` would leave only a few rounding errors of the solve."""
        t1 = self._times.t1
        is_near = t1 - end <= jnp.minimum(100 * eps(t1) * abs(t1), 0.01 * (end - t))
        return jnp.where(rarely(may & is_near), t1, end) if self._stretches else end

    def clip(self, state: None, step: Interval, y0: Packed) -> tuple[Interval, None]:
        t1 = self._times.t1
        is_beyond = rarely(step.t1 > t1)
        is_empty = either(step.is_empty, self._times.empty, self._lingers and step.t0 >= t1)
        beyond_jump = None if step.beyond_jump is None else jnp.minimum(step.beyond_jump, t1)
        return step._replace(t1=jnp.where(is_beyond, t1, step.t1), beyond_jump=beyond_jump, is_empty=is_empty), None

    def moving_end(self, mode: None, due: None, step: Interval, y0: Packed, t: Array) -> Array:
        return jnp.where(step.t_next == self._times.t1, self._times.t1, t)


class _Queue(Source):
    """Sorted times that end in infinity. The state is the place of the first that is still ahead."""

    def __init__(self, ts: Array, times: Times) -> None:
        self._ts, self._times = jnp.concatenate([ts, jnp.full(1, np.inf, ts.dtype)]), times

    def _count_up_to(self, t: Array) -> Array:
        return jnp.sum(self._ts[:-1] <= stop_gradient(t), dtype=np.int32)

    def _first_after(self, cursor: Array, t: Array, accepted: Scalar) -> Array:
        last = len(self._ts) - 1
        return repeat(lambda i: accepted & (read_row(self._ts, i) <= t) & (i < last), lambda i: i + 1, cursor)

    def _moving_with(self, cursor: Array, step: Interval, t: Array) -> Array:
        time = read_row(self._ts, cursor)
        return jnp.where((step.t1 <= time) & (time <= step.t_next), time, t)


class StepTimes(_Queue):
    name = "step_ts"

    def __init__(self, ts: Array, times: Times, finish: Finish) -> None:
        super().__init__(ts, times)
        self._finish = finish

    def init(self, y0: Packed) -> Array:
        return self._count_up_to(self._times.t0)

    def clip(self, state: Array, step: Interval, y0: Packed) -> tuple[Interval, None]:
        time = self._finish.stretched(step.t0, read_row(self._ts, state))
        return step.ending_by(time)._replace(is_empty=step.is_empty), None

    def crossed(self, state: Array, arrival: Arrival) -> tuple[Array, Change]:
        cursor = self._first_after(state, arrival.t, arrival.accepted)
        return cursor, Change(is_pinned=cursor != state)

    def moving_end(self, mode: Array, due: None, step: Interval, y0: Packed, t: Array) -> Array:
        return self._moving_with(mode, step, t)


class Jumps(_Queue):
    """A jump that is only a float away leaves no room for a step, and counts as passed."""

    name, skips_floats = "jump_ts", True

    def init(self, y0: Packed) -> Array:
        return self._count_up_to(beside(self._times.t0, 1))

    def horizon(self, mode: Array) -> Array:
        jump = read_row(self._ts, mode)
        return with_tangent_of(jump, beside(jump, -1))

    def clip(self, state: Array, step: Interval, y0: Packed) -> tuple[Interval, None]:
        jump = read_row(self._ts, state)
        is_reached = step.reaches_jump(jump)

        def is_beside(carry: tuple[Array, Array]) -> Scalar:
            """Jumps that differ only by rounding are crossed as one."""
            cursor, last = carry
            is_near = read_row(self._ts, cursor) <= beside(beside(last, 1), 1)
            return is_reached & is_near & (cursor < len(self._ts) - 1)

        _, last = repeat(is_beside, lambda carry: (carry[0] + 1, read_row(self._ts, carry[0])), (state, jump))
        return step.skipping(is_reached, jump, last), None

    def crossed(self, state: Array, arrival: Arrival) -> tuple[Array, Change]:
        cursor = self._first_after(state, beside(arrival.t, 1), arrival.accepted)
        return cursor, Change(is_pinned=cursor != state)

    def moving_end(self, mode: Array, due: None, step: Interval, y0: Packed, t: Array) -> Array:
        jump = read_row(self._ts, mode)
        return jnp.where((beside(jump, -1) == step.t1) & (step.t1 < self._times.t1), jump, t)


class ImpulseState(NamedTuple):
    cursor: Array
    due: Scalar  # The place in time of the impulse that is to act as the next step begins, or -1.


class ImpulseTimes(_Queue):
    """Those at one time act one by one, with empty steps between them, which gives each its own derivative."""

    name, changes_state = "impulses", True

    def __init__(self, impulses: Impulses, equation: Equation, times: Times) -> None:
        ts = directed(equation.direction, cast(impulses.ts, times.t0.dtype))
        # XLA would take seconds to sort a long constant while it compiles.
        self._order = cast(jnp.argsort(materialise(stop_gradient(ts)), stable=True), np.int32)
        super().__init__(ts[self._order], times)
        self._effect, self._equation, self.empty_steps = impulses.effect, equation, len(ts)

    def init(self, y0: Packed) -> ImpulseState:
        """One at `t0` is still ahead."""
        return ImpulseState(jnp.sum(self._ts < stop_gradient(self._times.t0), dtype=np.int32), np.int32(-1))

    def effect(self, mode: ImpulseState, t: Array, y: Packed) -> Packed:
        equation = self._equation

        def changed() -> Packed:
            state, index = equation.state(y), read_row(self._order, jnp.maximum(mode.due, 0))
            new = self._effect(index, directed(equation.direction, t), state, equation.args)
            return equation.layout.pack(conform(new, state, "The `effect` of `impulses`"))

        return branch(mode.due >= 0, changed, lambda: list(y))

    def clip(self, state: ImpulseState, step: Interval, y0: Packed) -> tuple[Interval, None]:
        return step.ending_by(read_row(self._ts, state.cursor)), None

    def crossed(self, state: ImpulseState, arrival: Arrival) -> tuple[ImpulseState, Change]:
        is_due = arrival.accepted & (read_row(self._ts, state.cursor) <= arrival.t)
        due = jnp.where(is_due, state.cursor, jnp.where(arrival.accepted, -1, state.due))
        return ImpulseState(state.cursor + cast(is_due, np.int32), due), Change(is_pinned=is_due, state_jumps=is_due)

    def moving_end(self, mode: ImpulseState, due: None, step: Interval, y0: Packed, t: Array) -> Array:
        return self._moving_with(mode.cursor, step, t)
