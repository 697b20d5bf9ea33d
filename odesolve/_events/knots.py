"""The knots of tables that are read by time. Steps span them where a table is smooth, and end at them elsewhere.

A step samples the field only a few times, and may never see a spike. So the rows that it spans are compared with a
smooth curve, and it is rejected if the worst of them would matter. Once such a step is short, the next ones go from
knot to knot. They always do in a table that is being differentiated, since each entry then has its own derivative.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._control.controller import Error
from .._control.norm import Measured, Norm, Taken
from .._core.random import fractions
from .._core.times import Times, beside, eps
from .._core.trees import any_of, cast, read_row, scale, stop_gradient
from .._core.types import Packed, Scalar
from .._field.intervals import Bounds
from .._field.outliers import Columns, Outlier, is_significant
from .._field.places import Place, Span, TimeTables
from .._solvers.method import Accuracy, Interval, Method, Point
from .._tracing.flow import repeat, when
from .repeats import Repeats
from .source import MOST_SPARE_STEPS, Arrival, Change, Source

# If a step that is rejected spans no more than so many rows, their knots end the next steps. If the table was rough
# just before too, so many knots do.
_FOLLOWED = 32
# An outlier counts for at most this share of a step. The method's own estimate sees a wider one.
_WIDEST = 0.1
# So many attempts after a knot are still short because of it, and do not count against `max_steps`. A stiff method may
# have to work up from its lowest order.
_RECOVERY, _STIFF_RECOVERY = 8, 64
# A table that is smooth over some steps ahead need not be looked at in those. So many is the most.
_FARTHEST = 8
_ORDER = 5  # The power to which the error is raised, so that the usual controller shortens a step in proportion to it.

# The error of an outlier that an integrand or a condition reads. Nothing tells how much it matters to them.
_OBSERVED = 3.0**_ORDER

Controlled = Sequence[tuple[Place, Scalar]]
"""Places, each with whether its tables are differentiated."""


class Following(NamedTuple):
    knot: Array  # The first float at which another row is read.
    gap: Array  # Between the last two.
    counts: Array  # For each place, how many more of its knots are to end a step.
    calm: Scalar  # Attempts since the last that a table shortened.
    smooth_until: Array
    ahead: Array  # How many steps to look ahead next. Below 1 it is none.


class _Look(NamedTuple):
    """At the rows of a step, and of so many `ahead` of it."""

    is_wanted: Scalar
    ahead: Array
    smooth_until: Array
    size: Array  # Of the step's error.
    rows: Array  # For each place, how many the step spans if it is rough there, and otherwise 0.


class Knots(Source, Norm):
    """It looks for spikes at the `guarded` places, and follows the `controlled` ones if they are differentiated."""

    name, skips_floats = "knots", True

    def __init__(
        self, tables: TimeTables, guarded: Sequence[Place], controlled: Controlled, method: Method,
        accuracy: Accuracy, times: Times, has_spare_steps: bool, is_differentiated: Scalar,
    ) -> None:  # fmt: skip
        tables.prepare()
        self._tables, self._dynamics, self._norm = tables, method.dynamics, accuracy.norm
        self._t1, self._recovery = stop_gradient(times.t1), _STIFF_RECOVERY if method.is_stiff else _RECOVERY
        self._places = [*guarded, *(x for x, _ in controlled if not any(x is y for y in guarded))]
        self._columns = [self._columns_at(place) for place in guarded]
        self._is_observed = np.array([x.is_observed for x in guarded], bool)
        flags = [next((flag for y, flag in controlled if x is y), np.False_) for x in self._places]
        self._is_timed = np.array([not x.by_state for x in self._places])
        self._timed = np.flatnonzero(self._is_timed).tolist()
        self._always = jnp.stack(flags) & self._is_timed
        self._rtol = accuracy.tightest()[0]
        searched = {i: x for i, x in enumerate(guarded) if x.searches and not (x.by_state or x.is_switch)}
        self._repeats = {
            i: Repeats(tables, x, is_differentiated) for i, x in searched.items() if tables.may_repeat(x.searches[0])
        }
        spare = sum(MOST_SPARE_STEPS if x.is_periodic else self._recovery * (x.rows + 8) for x in self._places)
        self.spare_steps = min(spare, MOST_SPARE_STEPS) * has_spare_steps

    def _columns_at(self, place: Place) -> Columns:
        tables = [(self._tables.value(table), axis) for table, axis in place.axes.items()]
        return Columns(tables, None if place.abscissa is None else self._tables.value(place.abscissa), place.rows)

    def init(self, y0: Packed) -> Following:
        zero = jnp.zeros_like(self._t1)
        counts = jnp.zeros(len(self._places), np.int32)
        return Following(zero - np.inf, zero, counts, np.int32(self._recovery), zero - np.inf, zero + 1)

    def mode(self, state: Following) -> None:
        return None

    def look_ahead(self, state: Following, start: Point) -> Following:
        t, are_followed = beside(start.t, 1), self._always | (state.counts > 0)

        def has_knot(end: Array) -> Scalar:
            spans = {i: self._tables.span(self._places[i], Bounds(t, end), start.y) for i in self._timed}
            flags = [are_followed[i] & (span.knots > 0) for i, span in spans.items()]
            return any_of([*flags, *(x.lie_in(spans[i]) for i, x in self._repeats.items())])

        def found(old: tuple[Array, Array]) -> tuple[Array, Array]:
            knot = _first_time(has_knot, t, start.t + old[1], beside(self._t1, 1))
            return knot, jnp.where(knot < np.inf, knot - start.t, 0)

        is_followed = any_of([jnp.any(are_followed), *(x.are_any for x in self._repeats.values())])
        knot, gap = when(is_followed & (state.knot <= t), found, state[:2])
        return state._replace(knot=jnp.where(is_followed, knot, -np.inf), gap=gap)

    def clip(self, state: Following, step: Interval, y0: Packed) -> tuple[Interval, Scalar | None]:
        is_reached = (state.knot > -np.inf) & step.reaches_jump(state.knot) & (step.t1 > step.t0)
        skipping = step.skipping(is_reached, state.knot, state.knot)
        due = cast(is_reached, np.int32) - 1 if self._repeats else None
        return skipping._replace(beyond_jump=jnp.minimum(skipping.beyond_jump, self._t1)), due  # type: ignore[arg-type]

    def moving_end(self, mode: None, due: Any, step: Interval, y0: Packed, t: Array) -> Array:
        for repeats in self._repeats.values():
            t = repeats.moving_end((due >= 0) & repeats.are_any, step, t)
        return t

    def crossed(self, state: Following, arrival: Arrival) -> tuple[Following, Change]:
        is_reached = arrival.accepted & (state.knot > -np.inf) & (arrival.t >= state.knot)
        counts = jnp.maximum(state.counts - cast(is_reached, np.int32), 0)
        calm = jnp.where(is_reached, 0, jnp.minimum(state.calm + 1, self._recovery))
        is_spare = bool(self.spare_steps) and calm < self._recovery
        return state._replace(counts=counts, calm=calm), Change(is_cut=is_reached, is_spare=is_spare)

    def measure(self, state: Following, taken: Taken, error: Error) -> Measured:
        if not self._columns:
            return Measured(error, state)
        none = jnp.zeros(len(self._places), np.int32)
        is_wanted = (taken.step.t1 > state.smooth_until) | (not self._is_timed.all())
        first = _Look(is_wanted, state.ahead, state.smooth_until, jnp.zeros_like(error.size), none)
        look = repeat(lambda x: x.is_wanted, functools.partial(self._looked, taken), first)
        begins = (look.size >= 1) & (look.rows > 0) & (look.rows <= _FOLLOWED) & self._is_timed
        followed = jnp.where(state.calm < 2, np.int32(_FOLLOWED), look.rows + 1)
        state = state._replace(
            knot=jnp.where(jnp.any(begins), -np.inf, state.knot),
            counts=jnp.where(begins, followed, state.counts),
            calm=jnp.where(look.size > error.size, 0, state.calm),
            smooth_until=look.smooth_until,
            ahead=look.ahead,
        )
        return Measured(error.raised_to(look.size), state)

    def _looked(self, taken: Taken, look: _Look) -> _Look:
        """If something rough lies ahead, the step's own rows are to be looked at next."""
        step, looks_ahead = taken.step, (look.ahead >= 1) & bool(self._is_timed.all())
        end = jnp.where(looks_ahead, jnp.minimum(step.t1 + look.ahead * (step.t1 - step.t0), self._t1), step.t1)
        times, states = _inside(step.t0, end), list(map(_between, taken.start.y, taken.trial.y1))
        spans = [self._tables.span(place, times, states) for place in self._places[: len(self._columns)]]
        counts = jnp.stack([span.knots for span in spans])

        def examined(none: tuple[Array, Array]) -> tuple[Array, Array]:
            outliers = [columns.outlier(*span[:2]) for columns, span in zip(self._columns, spans, strict=True)]
            flags = [is_significant(x, self._rtol) & (n > 0) for x, n in zip(outliers, counts, strict=True)]
            are_rough = jnp.stack(list(map(jnp.any, flags)))

            def size(_: Array) -> Array:
                sampled = self._sampled_times(times, taken.start.y, spans, outliers)
                size = self._size(taken, sampled, outliers, flags, counts)
                return jnp.where(jnp.any(are_rough & self._is_observed), jnp.maximum(size, _OBSERVED), size)

            return when(jnp.any(are_rough) & ~looks_ahead, size, none[0]), are_rough

        size, are_rough = when(jnp.any(counts > 0), examined, (look.size, counts < 0))
        is_rough = jnp.any(are_rough)
        ahead = jnp.where(looks_ahead, jnp.where(is_rough, 0.25, 1.5 * look.ahead), 1.1 * look.ahead)
        rows = jnp.pad(jnp.where(are_rough, counts, 0), (0, len(self._places) - len(spans)))
        smooth_until = jnp.where(is_rough, -np.inf, end)
        return _Look(is_rough & looks_ahead, jnp.minimum(ahead, _FARTHEST), smooth_until, size, rows)

    def _sampled_times(self, times: Bounds, y: Packed, spans: list[Span], outliers: list[Outlier]) -> Array:
        """The first time at which the tables are read, a guess at that of the worst outlier, and the last time.

        Beyond its ends a table may not be read at all, so a step that comes to an end is sampled at its first knot.
        """
        guarded = list(zip(self._places, spans, strict=False))

        def has_knot(end: Array) -> Scalar:
            found = (self._tables.span(place, Bounds(times.low, end), y) for place, _ in guarded)
            return any_of(span.knots > 0 for span in found)

        def first_knot(_: Array) -> Array:
            return jnp.minimum(_first_time(has_knot, times.low, times.low, times.high), times.high)

        is_at_end = any_of((n > 0) & jnp.any((low < 2) | (high > x.rows - 3)) for x, (low, high, n, _) in guarded)
        (low, high), outlier = (cast(x[0], times.low.dtype) for x in spans[0][:2]), outliers[0]
        row = cast(outlier.place[jnp.argmax(abs(outlier.value - outlier.smooth))], low.dtype)
        guess = times.low + (times.high - times.low) * jnp.clip((row - low) / jnp.maximum(high - low, 1), 0, 1)
        return jnp.stack([when(is_at_end, first_knot, times.low), guess, times.high])

    def _size(self, taken: Taken, times: Array, outliers: list[Outlier], flags: list[Array], counts: Array) -> Array:
        """The error of missing the flagged outliers, from what they do to the rate at some `times`."""
        y0, y1, length = list(taken.start.y), list(taken.trial.y1), taken.step.length

        def rate(case: Array) -> Packed:
            rows: dict[int, Array] = {}
            for place, columns, outlier, flag in zip(self._places, self._columns, outliers, flags, strict=False):
                tables = dict(zip(place.axes, columns.parted(_row(outlier, flag & (case % 2 == 1))), strict=True))
                rows |= {id(x.equation): tables[x.table] for x in place.reads if place.axes.get(x.table) == x.axis}
            t = read_row(times, case // 2)
            y = [a + scale((t - taken.step.t0) / length, b - a) for a, b in zip(y0, y1, strict=True)]
            return self._tables.rate_with(rows, t, y)

        rates = lax.map(rate, np.arange(2 * len(times), dtype=np.int32))
        widths = [jnp.max(jnp.where(flag, x.width, 0)) for x, flag in zip(outliers, flags, strict=True)]
        shares = jnp.stack([cast(x, length.dtype) for x in widths]) / cast(jnp.maximum(counts, 1), length.dtype)
        duration = length * jnp.minimum(jnp.max(shares), _WIDEST)
        changes = [functools.reduce(jnp.fmax, abs(x[1::2] - x[::2])) for x in rates]
        if self._dynamics.is_constrained:
            changes = list(map(jnp.fmax, changes, map(abs, self._dynamics.slope(changes))))
        if self._dynamics.counted is not None:  # A row may set a rate, whose own error does not count.
            changes = [jnp.fmax(x, jnp.max(jnp.where(self._dynamics.counted, 0, x))) for x in changes]
        missed = [cast(duration, y.dtype) * cast(x, y.dtype) for x, y in zip(changes, y0, strict=True)]
        size = cast(self._norm(missed, y0, y1), length.dtype)
        return jnp.where(size > 0, jnp.minimum(size, 10) ** _ORDER, 0)


def _row(outlier: Outlier, departs: Array) -> Array:
    """Each column departs by a little more than it does, so that two equal spikes cannot cancel."""
    departure = outlier.value - outlier.smooth
    factor = 1 + fractions(len(departure)) / 2
    return outlier.smooth + jnp.where(departs, cast(factor, departure.dtype) * departure, 0)


def _inside(t0: Array, t1: Array) -> Bounds:
    """A step that ends at a knot, to within rounding, does not span it."""
    margin = jnp.minimum(4 * eps(t0) * (abs(t0) + abs(t1)), 0.5 * (t1 - t0))
    return Bounds(t0 + margin, t1 - margin)


def _between(a: Array, b: Array) -> Array | Bounds:
    return a if jnp.iscomplexobj(a) else Bounds(jnp.fmin(a, b), jnp.fmax(a, b))


class _Bracket(NamedTuple):
    low: Array
    high: Array
    tries: Scalar


def _first_time(holds: Callable[[Array], Scalar], start: Array, guess: Array, last: Array) -> Array:
    """The first float from which something `holds` for good, or infinity if that is after `last`."""
    last = jnp.minimum(last, float(jnp.finfo(last.dtype).max) / 4)
    slack = 4 * eps(guess) * (abs(guess) + abs(start))

    def trial(bracket: _Bracket) -> Array:
        low, high, tries = bracket
        probe = jnp.minimum(jnp.where(tries == 0, guess - slack, jnp.where(tries == 1, guess + slack, last)), last)
        return jnp.where((low < probe) & (probe < high), probe, low + 0.5 * (jnp.minimum(high, last) - low))

    def narrowed(bracket: _Bracket) -> _Bracket:
        is_beyond = holds(t := trial(bracket))
        return _Bracket(jnp.where(is_beyond, bracket.low, t), jnp.where(is_beyond, t, bracket.high), bracket.tries + 1)

    def is_open(bracket: _Bracket) -> Scalar:
        return (bracket.low < (t := trial(bracket))) & (t < bracket.high)

    return repeat(is_open, narrowed, _Bracket(start, jnp.full_like(start, np.inf), jnp.int32(0))).high
