"""From a `SaveAt` to recorders, and from their buffers to `sol.ts`, `sol.ys` and `sol.interpolation`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.checks import show
from .._core.direction import directed
from .._core.errors import InputError
from .._core.kinds import is_numeric
from .._core.memory import require_memory
from .._core.times import Times
from .._core.trees import any_of, cast, nbytes
from .._core.types import Packed, PyTree, Scalar
from .._events.locator import Locator
from .._loop.build import padding, strong
from .._loop.forward import write_if
from .._loop.program import Span
from .._paths.dense import DenseInterpolation, dense_output
from .._solvers.method import Dense, Interval, Method, Point
from .._terms.equation import Equation
from .._tracing.flow import zeros_unless
from .integrals import Integrals, NoIntegrals, QuadratureDense
from .recorders import (
    AtEvents,
    AtSteps,
    AtTimes,
    EveryInterpolant,
    EveryRow,
    Observe,
    OfIntegrals,
    Reached,
    Recorder,
    Segment,
)
from .saveat import SaveAt, SubSaveAt, is_sub


class Rows(NamedTuple):
    """Saved values at solver times `ts`. The first `count` are in use; the rest are padding."""

    ts: Array
    ys: PyTree
    count: Scalar

    @property
    def in_use(self) -> Array:
        return jnp.arange(len(self.ts), dtype=jnp.int32) < self.count


class Ending(NamedTuple):
    y0: Packed
    point: Point
    accepted_steps: Scalar
    filled: dict[Recorder, tuple[PyTree, Array]]  # Each recorder's buffer and number of rows.


class Output:
    def __init__(
        self, saveat: SaveAt, method: Method, times: Times, max_steps: int, locator: Locator, integrals: NoIntegrals
    ) -> None:
        conditions: Any = locator.named.get("events")
        delays: Any = locator.named.get("delays")
        is_cut = delays is not None or any(x.searches and x.finds_roots for x in locator.sources)
        # Whether the dense output of every step is read, by a search or a quadrature.
        self.is_always_completed = isinstance(integrals, Integrals) or any(x.reads_path for x in locator.sources)
        self.dense, self.equation, self.times, self.max_steps = method.dense, method.dynamics.equation, times, max_steps
        subs, self._structure = jax.tree.flatten(saveat.subs, is_leaf=is_sub)
        self._conditions, series = conditions, functools.partial(_Series, times, self.equation.direction, max_steps)
        self._series = [series(sub, method.dense, _observer(sub, self.equation)) for sub in subs]
        self._dense = EveryInterpolant(max_steps, method.dense, is_cut) if saveat.dense else None
        self.recorders: list[Recorder] = [r for series in self._series for r in series.recorders]
        self.recorders += [self._dense] if self._dense else []
        self.rows_follow_steps = any(not isinstance(recorder, AtTimes) for recorder in self.recorders)
        self._events = AtEvents(conditions.event.max_events) if conditions and conditions.changes_state else None
        self.recorders += [self._events] if self._events else []
        self._integrals, self._of_integrals = integrals, None
        if isinstance(integrals, Integrals):
            self._of_integrals = [
                series(sub, QuadratureDense(), lambda _, x: integrals.layout.unpack(x)) for sub in subs
            ]
            self.recorders += [OfIntegrals(x) for series in self._of_integrals for x in series.recorders]
        if delays is not None:  # The loop reads its last buffer.
            self.recorders, self.rows_follow_steps = [*self.recorders, EveryRow(delays.capacity)], True

    def init(self) -> tuple[Array, ...]:
        return tuple(jnp.zeros((), jnp.int32) for _ in self.recorders)

    def has_room(self, cursors: Sequence[Array], times: Scalar) -> Scalar:
        """The rows at given times have it until there are so many."""
        pairs = zip(self.recorders, cursors, strict=True)
        return ~any_of(i >= (times if isinstance(r, AtTimes) else r.buffer.length) for r, i in pairs)

    def require_memory(self, row_avals: Sequence[PyTree]) -> None:
        """The buffers are copied once as the result is put together."""
        size = 2 * sum(r.buffer.length * nbytes(row) for r, row in zip(self.recorders, row_avals, strict=True))
        if self.rows_follow_steps:
            what = f"Saving the steps of a solve with `max_steps={self.max_steps}`"
            require_memory(size, what, "Lower `max_steps`, or save less with `SaveAt(ts=...)`, `steps=n` or `fn`.")
        what = "Saving at all of `saveat.ts`" + (" and at `max_events` events" if self._events else "")
        require_memory(size, what, "Use fewer, or save less with `fn`.")

    def spans(self, cursors: Sequence[Array], reached: Reached) -> tuple[Span, ...]:
        return tuple(Span(i, recorder.stop(i, reached)) for recorder, i in zip(self.recorders, cursors, strict=True))

    def needs_completed_stages(self, spans: Sequence[Span]) -> Scalar | None:
        """Whether this step must compute the stages that only its interpolant uses; `None` if none ever does.

        A search for events has made them already.
        """
        wanted = [span.start < span.stop for r, span in zip(self.recorders, spans, strict=True) if r.interpolates]
        return any_of(wanted) if wanted and self.dense.evaluations and not self.is_always_completed else None

    def feeds(self, segment: Segment, is_completed: Scalar | None) -> tuple[PyTree, ...]:
        if is_completed is not None:
            step, y0, stages = Interval.over(*segment.step.extent), segment.y0, segment.stages
            segment = segment._replace(
                stages=zeros_unless(is_completed, lambda: self.dense.completed(step, y0, stages))
            )
        return tuple(recorder.feed(segment) for recorder in self.recorders)

    def saved(self, ending: Ending) -> tuple[PyTree, PyTree]:
        pairs = [series.assemble(ending) for series in self._series]
        return self._structure.unflatten([ts for ts, _ in pairs]), self._structure.unflatten([ys for _, ys in pairs])

    def integrals(self, ending: Ending) -> PyTree:
        if self._of_integrals is None:
            return None
        filled = {x.inner: rows for x, rows in ending.filled.items() if isinstance(x, OfIntegrals)}
        point = ending.point._replace(y=ending.point.integrals)  # type: ignore[arg-type]
        ending = Ending(self._integrals.init(), point, ending.accepted_steps, filled)  # type: ignore[arg-type]
        return self._structure.unflatten([series.assemble(ending)[1] for series in self._of_integrals])

    def event_rows(self, ending: Ending, last: Any) -> tuple[Array, Packed, Array]:
        """The solver times, packed states and elements of the events. `last` fired in the last step, or is -1."""
        row = ending.point.t, list(ending.point.y), last
        if self._events is None:
            return jax.tree.map(lambda x: jnp.where(last >= 0, x, np.array(padding(x), x.dtype))[None], row)
        rows, count = ending.filled[self._events]
        # An event that stops the solve before its first step has passed no recorder.
        rows = write_if((count == 0) & (last >= 0), rows, 0, row)
        if self._conditions.event._is_scipys:
            rows = write_if((count == len(rows[0])) & (last >= 0), rows, len(rows[0]) - 1, row)
        return rows

    def events(self, ending: Ending, last: Any, has_stopped: Scalar) -> tuple[PyTree, ...]:
        """The mask, times, states and elements of the events."""
        if self._conditions is None:
            return (None,) * 4
        ts, ys, indices = self.event_rows(ending, last)
        layout, mask = self.equation.layout, self._conditions.mask(jnp.where(has_stopped, last, -1))
        rows = jax.vmap(lambda y: jax.tree.leaves(self.equation.state(y)), axis_size=len(ts))(ys)
        ts = jnp.where(ts < np.inf, directed(self.equation.direction, ts), np.inf)
        return mask, ts, layout.structure.unflatten(rows), indices

    def interpolation(self, ending: Ending, interpolation_cls: Any) -> DenseInterpolation | None:
        if self._dense is None:
            return None
        (ends, infos, full_ends), count = ending.filled[self._dense]
        t0, equation = self.times.t0, self.equation
        ts, y0 = jnp.concatenate([t0[None], ends]), equation.layout.unpack(ending.y0)
        fields = ts, count + 1, infos, interpolation_cls, jnp.asarray(equation.direction), t0, y0, full_ends
        return dense_output(fields, equation.clipping)


class _Series:
    """The rows of one `SubSaveAt`: t0, then its times and steps in order, then t1, then padding."""

    def __init__(
        self, times: Times, direction: Scalar, max_steps: int, sub: SubSaveAt, dense: Dense, observe: Observe
    ) -> None:
        self.sub, self.times, self.max_steps, self.direction, self.observe = sub, times, max_steps, direction, observe
        self.recorders: list[Recorder] = []
        if sub.ts is not None:
            self.recorders.append(AtTimes(directed(self.direction, cast(sub.ts, times.t0.dtype)), dense, self.observe))
        if sub.steps and max_steps >= sub.steps:
            self.recorders.append(AtSteps(sub.steps, max_steps, self.observe))

    def assemble(self, ending: Ending) -> tuple[Array, PyTree]:
        parts = [_rows_of(recorder, *ending.filled[recorder]) for recorder in self.recorders]
        parts = [self._merged(*parts)] if len(parts) == 2 else parts
        if self.sub.t0:
            parts.insert(0, self._single(self.times.t0, ending.y0))
        if not (parts or self.sub.t1):  # No step can be saved, as `max_steps` is below `steps`.
            return jax.tree.map(lambda x: x[:0], self._single(self.times.t0, ending.y0)[:2])
        rows = _joined(parts) if parts else None
        if self.sub.t1:
            rows = self._with_last(rows, ending)
        assert rows is not None
        return jnp.where(rows.in_use, directed(self.direction, rows.ts), np.inf), rows.ys

    def _single(self, t: Array, y: Packed) -> Rows:
        return Rows(t[None], jax.tree.map(lambda x: x[None], self.observe(t, y)), 1)

    def _merged(self, at_times: Rows, at_steps: Rows) -> Rows:
        keys = [jnp.where(rows.in_use, jnp.minimum(rows.ts, self.times.t1), np.inf) for rows in (at_times, at_steps)]
        order = jnp.argsort(jnp.concatenate(keys), stable=True)
        ts, ys, count = _joined([at_times, at_steps])
        return Rows(ts[order], jax.tree.map(lambda x: x[order], ys), count)

    def _with_last(self, rows: Rows | None, ending: Ending) -> Rows:
        last, every = self._single(ending.point.t, ending.point.y), self.sub.steps
        if rows is None:
            return last
        wanted: Scalar = True
        if every:  # The last step may be among those saved already.
            wanted = (ending.accepted_steps % every != 0) | ((ending.accepted_steps == 0) & (not self.sub.t0))
        if not every or self.max_steps % every or not self.max_steps:
            blank = jax.tree.map(lambda x: jnp.full_like(x, padding(x)), last[:2])
            rows = _joined([rows, Rows(blank[0], blank[1], 0)])
        ts, ys = write_if(wanted, rows[:2], rows.count, jax.tree.map(lambda x: x[0], last[:2]))
        return Rows(ts, ys, rows.count + cast(wanted, jnp.int32))


def _observer(sub: SubSaveAt, equation: Equation) -> Observe:
    def observe(t: Scalar, y: Packed) -> PyTree:
        value = sub.fn(directed(equation.direction, t), equation.state(y), equation.args)
        if not all(map(is_numeric, jax.tree.leaves(value))):
            raise InputError(f"`saveat`'s `fn` must return a pytree of arrays, but it returned {show(value)}.")
        return strong(value)

    return observe


def _rows_of(recorder: Recorder, buffer: PyTree, count: Array) -> Rows:
    return Rows(recorder.ts, buffer, count) if isinstance(recorder, AtTimes) else Rows(buffer[0], buffer[1], count)


def _joined(parts: Sequence[Rows]) -> Rows:
    ts, ys = jax.tree.map(lambda *xs: jnp.concatenate(xs), *(part[:2] for part in parts))
    return Rows(ts, ys, sum(part.count for part in parts))
