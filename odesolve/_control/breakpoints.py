"""The times that no step may cross: `t1`, `step_ts`, `jump_ts` and impulses."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.times import Times, beside, eps
from .._core.trees import cast, read_row, stop_gradient, with_tangent_of
from .._core.types import Scalar
from .._native.hints import rarely
from .._solvers.method import Interval
from .._tracing.flow import repeat
from .clip import ClipStepSizeController

Cursors = dict[str, Array]
"""For each kind of time that the solve has, the place of the first that is still ahead."""


class Breakpoints:
    """Each kind is a sorted queue that ends in infinity, so a step costs the same however long they are."""

    def __init__(self, times: Times, public: Any, impulse_ts: list[Array], lands_exactly: bool) -> None:
        """`public` is the controller, and `impulse_ts` holds one sorted array or none."""
        lists: dict[str, list[Array]] = {"step": [], "jump": [], "impulse": impulse_ts}
        while isinstance(public, ClipStepSizeController):
            for kind, ts in ("step", public.step_ts), ("jump", public.jump_ts):
                lists[kind] += [] if ts is None else [cast(ts, times.t0.dtype)]
            public = public.controller
        self._queues = {kind: _queue(parts) for kind, parts in lists.items() if parts}
        self.times, self.may_jump = times, "jump" in self._queues
        self.most_empty_steps = sum(map(len, impulse_ts))
        self._stretches = not (lands_exactly or self.may_jump)

    def init(self) -> Cursors:
        """An impulse at `t0` is still ahead."""
        t0 = stop_gradient(self.times.t0)
        passed = {"step": t0, "jump": beside(t0, 1)}
        flags = {kind: ts[:-1] <= passed[kind] if kind in passed else ts < t0 for kind, ts in self._queues.items()}
        return {kind: jnp.sum(x, dtype=np.int32) for kind, x in flags.items()}

    def _next(self, cursors: Cursors) -> dict[str, Array]:
        return {kind: read_row(self._queues[kind], i) for kind, i in cursors.items()}

    def horizon(self, cursors: Cursors) -> Array | None:
        """The last time before the next jump, with that jump's derivative."""
        jump = self._next(cursors).get("jump")
        return None if jump is None else with_tangent_of(jump, beside(jump, -1))

    def stretched(self, t: Array, end: Array, may: Scalar = True) -> Array:
        """`t1`, if a step from `t` to `end` would leave only a few rounding errors of the solve."""
        t1 = self.times.t1
        is_near = t1 - end <= jnp.minimum(100 * eps(t1) * abs(t1), 0.01 * (end - t))
        return jnp.where(rarely(may & is_near), t1, end) if self._stretches else end

    def clip(self, step: Interval, cursors: Cursors, knot: Array | None) -> Interval:
        """`step`, ending at the first breakpoint in it, or at the float before a jump. A `knot` is one more jump."""
        (t, end), ahead, t1 = step[:2], self._next(cursors), self.times.t1
        if "step" in ahead:
            end = jnp.minimum(end, self.stretched(t, ahead["step"]))
        end, is_empty = jnp.where(rarely(end > t1), t1, end), self.times.empty | step.is_empty
        if "impulse" in ahead:
            end = jnp.minimum(end, jnp.maximum(ahead["impulse"], t))
            is_empty |= ahead["impulse"] <= t
        step = step._replace(t1=end, horizon=self.horizon(cursors), is_empty=is_empty)
        if not (jumps := [x for x in (ahead.get("jump"), knot) if x is not None]):
            return step
        jump = jnp.fmin(*jumps) if len(jumps) > 1 else jumps[0]
        at_jump = (jump < np.inf) & (end >= beside(jump, -1))
        last = jump if "jump" not in ahead else _last_beside(self._queues["jump"], cursors["jump"], jump, at_jump)
        beyond = jnp.where(at_jump, jnp.minimum(beside(last, 1), t1), end)
        return step._replace(t1=jnp.where(at_jump, beside(jump, -1), end), beyond_jump=beyond)

    def advance(self, cursors: Cursors, t: Array) -> tuple[Cursors, Scalar | None]:
        """The cursors once the solve is at `t`, and the place of the impulse that is due there, or -1."""
        moved, due = dict(cursors), None
        for kind, i in cursors.items():
            ts = self._queues[kind]
            if kind == "impulse":  # Those at one time act one by one, with empty steps between them.
                due = jnp.where(read_row(ts, i) <= t, i, -1)
                moved[kind] = i + cast(due >= 0, i.dtype)
            else:  # A jump that is only a float away leaves no room for a step, and counts as passed.
                moved[kind] = _first_after(ts, i, beside(t, 1) if kind == "jump" else t)
        return moved, due

    def moving(self, step: Interval, cursors: Cursors, source: Array) -> Interval:
        """A recorded `step`, whose end moves with the breakpoint that pinned it, and otherwise with `source`."""
        ahead, end, t_next, t1 = self._next(cursors), step.t1, step.t_next, self.times.t1
        if step.beyond_jump is not None:
            source = jnp.where(t_next > end, end, source)
        for time in (ahead[kind] for kind in ("step", "impulse") if kind in ahead):
            source = jnp.where((end <= time) & (time <= t_next), time, source)
        source = jnp.where(t_next == t1, t1, source)
        if "jump" in ahead:
            source = jnp.where((beside(ahead["jump"], -1) == end) & (end < t1), ahead["jump"], source)
        beyond = None if step.beyond_jump is None else with_tangent_of(source, t_next)
        return step._replace(t1=with_tangent_of(source, end), horizon=self.horizon(cursors), beyond_jump=beyond)


def _queue(parts: list[Array]) -> Array:
    ts = parts[0] if len(parts) == 1 else jnp.sort(jnp.concatenate(parts))
    return jnp.concatenate([ts, jnp.full(1, np.inf, ts.dtype)])


def _last_beside(ts: Array, start: Array, t: Array, wanted: Scalar) -> Array:
    """Jumps that differ only by rounding leave no room for a step between them, and are crossed as one."""

    def is_beside(carry: tuple[Array, Array]) -> Scalar:
        return wanted & (read_row(ts, carry[0]) <= beside(beside(carry[1], 1), 1)) & (carry[0] < len(ts) - 1)

    return repeat(is_beside, lambda carry: (carry[0] + 1, read_row(ts, carry[0])), (start, t))[1]


def _first_after(ts: Array, start: Array, t: Array) -> Array:
    return repeat(lambda i: (read_row(ts, i) <= t) & (i < len(ts) - 1), lambda i: i + 1, start)
