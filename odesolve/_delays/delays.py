"""Discontinuities that come back through a delay, each time one derivative smoother, and end a step where they do.

A constant delay's next one is known ahead. Otherwise the step's dense output is searched, as for an event.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._control.controller import Error
from .._control.norm import Measured, Norm, Taken
from .._core.results import RESULTS, SUCCESS, first_failure
from .._core.times import eps
from .._core.trees import cast, read_row, select, stop_gradient
from .._core.types import Packed, Scalar
from .._events.crossings import first_index, roughness
from .._events.source import Arrival, Change, End, Source, at_moving_root
from .._solvers.method import Accuracy, Interval, Method, Point
from .._tracing.flow import repeat, when
from .lookup import HISTORY, OPEN, SMOOTH, Lookup, Pieces, Row, View, constant_row, reached
from .overlap import DelayMethod, row_of

# Times that differ by so many floats are one time.
_TIED = 8
# A jump comes back at every sum of delays. With many delays, only the first so many sums end a step.
_MOST_SUMS = 1000
# The share of a step by which a vanishing delay may fall short of zero, and that of a delay below which a step is not
# shortened for its roughness.
_NEGLIGIBLE = 1e-3
# A row is a sliver if it is shorter than this share of the one before, and spans few floats.
_SLIVER = 0.01


class Tracking(NamedTuple):
    pieces: Pieces
    order: Scalar  # Of the discontinuity where the solve now stands.
    lowest: Scalar  # Of all those at this time, between which there are empty steps.


def _depth(order: int, delays: int) -> int:
    """The highest derivative whose jumps cut the past. Steps end where those come back, one derivative higher."""
    return next(k for k in range(order, -1, -1) if k == 0 or math.comb(delays + k + 1, k + 1) <= _MOST_SUMS)


class Delays(Source, Norm):
    name, changes_field = "delays", True

    def __init__(self, lookup: Lookup, order: int, max_steps: int, is_coarse: bool) -> None:
        """The method's interpolant `is_coarse` if its order is at least two below the method's."""
        self.lookup, self.past_avals, self._is_coarse = lookup, lookup.past_avals, is_coarse
        self._depth = _depth(order, lookup.size)
        self.searches = lookup.varies
        self.function = lookup.delays if lookup.varies else None  # The delays at `(t, y)`.
        self.capacity = len(lookup.view.past.order)
        self.empty_steps = self.capacity - max_steps

    def bound(self, method: Method, accuracy: Accuracy, function: Any) -> Method:
        """`function` is its own, with the switches in it held. An adaptive stiff method controls its interpolant."""
        resamples = self._is_coarse and not (method.is_stiff and accuracy.tolerances is not None)
        self._delays = function or self.lookup.delays
        return DelayMethod(method, self.lookup, accuracy, resamples)

    def init(self, y0: Packed) -> Tracking:
        """Even if `y0` meets the history, its tangent may not."""
        return Tracking(self.lookup.view.pieces, jnp.int32(0), jnp.int32(0))

    def begin(self, state: Tracking, first: Interval, y0: Packed) -> tuple[Tracking, Scalar]:
        return state, first_failure(SUCCESS, ~jnp.all(self.lookup.first_delays >= 0), RESULTS.invalid_delays)

    def context(self, mode: Tracking, point: Point, past: Row | None) -> tuple[View, View] | None:
        """Before the first step there is no past, as the field was traced."""
        current = constant_row(point.t, self.lookup.flat.ravel(point.y), self.lookup.degree, mode.order)
        return past and (self.lookup.view, View(past, mode.pieces, current))

    def context_within(self, mode: Tracking, taken: Taken) -> tuple[Row, Row]:
        return self.lookup.view.current, row_of(taken.step, taken.trial.stages.coefficients, mode.order)

    def row(self, mode: Tracking, taken: Taken, t_next: Array, note: None) -> Row:
        """The slope of a sliver is noise. It continues the row before it or, if it begins a piece, is passed over."""
        tracking, step = mode, taken.step
        row = row_of(step, taken.trial.stages.coefficients, tracking.order)
        last = jax.tree.map(lambda x: x[0], self.lookup.view.rows(tracking.pieces.count[None] - 1))
        length, follows_sliver = row.times[2], last.times[1] == -np.inf
        is_short = (length <= _SLIVER * last.times[2]) | follows_sliver
        is_sliver = is_short & (length <= 4 * eps(length) ** 0.5 * abs(step.t0))
        continues = is_sliver & (tracking.order == SMOOTH) & ~follows_sliver
        span, coefficients = select(continues, (last.times[2:], last.coefficients), (row.times[2:], row.coefficients))
        ends = jnp.stack([step.t0, jnp.where(is_sliver & ~continues, -np.inf, t_next)])
        tangent = row.tangent if taken.tangent is None else taken.tangent
        return Row(jnp.concatenate([ends, span]), row.order, coefficients, tangent)

    def _edges(self) -> tuple[Array, Array]:
        """When each delay's piece begins and ends."""
        view, (_, first, stop, _) = self.lookup.view, self.lookup.view.pieces
        low, high = (view.rows(x).times[:, 0] for x in (first, stop))
        return jnp.where(first == HISTORY, -np.inf, low), jnp.where(stop == OPEN, np.inf, high)

    def _times(self, t: Array, y: Packed) -> Array:
        return reached(t, self._delays(t, self.lookup.flat.layout.unpack(y)))

    def margins(self, mode: Any, t: Array, y: Packed) -> Array:
        """How far each delay's time lies from the two ends of its piece. An edge belongs to the later piece."""
        times, (low, high), rounding = self._times(t, y), self._edges(), self._rounding(t, y)
        margins, least = (
            jnp.stack([times - low + 2 * rounding, high - times - rounding / 2]),
            jnp.finfo(t.dtype).tiny ** 0.9,
        )
        margins = jnp.where(margins == 0, np.array([[least], [-least]], t.dtype), margins)
        return jnp.where(margins < np.inf, margins, 1).ravel()

    def _rounding(self, t: Array, y: Packed) -> Array:
        return _TIED * eps(t) * (abs(t) + jnp.minimum(abs(self._times(t, y)), abs(self._edges()[1])))

    def _due(self) -> Array:
        """When each constant delay leaves its piece."""
        return self._edges()[1] + self.lookup.first_delays

    def next_time(self, state: Tracking, step: Interval, y0: Packed) -> tuple[Array, Scalar]:
        """A crossing that is as good as at the step's end is left to an empty step, or to `crossed`."""
        t, rounding = step.t0, self._rounding(step.t0, y0)
        if self.lookup.varies:
            index, time = first_index(self.margins(state, t, y0) < 0), t
        else:
            due = self._due()
            is_sooner = (due < step.t1 - rounding - _TIED * eps(t) * abs(step.t1)) | (due <= t + rounding)
            index = jnp.where(jnp.any(is_sooner), lax.argmin(jnp.where(is_sooner, due, np.inf), 0, np.int32), -1)
            time = read_row(jnp.where(due <= t + rounding, t, due), jnp.maximum(index, 0))
        return jnp.where((index < 0) | step.is_empty, np.inf, time), index

    def measure(self, state: Tracking, taken: Taken, error: Error) -> Measured:
        """Within a piece, nothing else would make the steps follow a delay that swings out of it and back."""
        (t, y, *_), path, h = taken.start, taken.path(), taken.step.t1 - taken.step.t0
        rounding = self._rounding(t, y)
        samples = lax.map(lambda t: self.margins(state, t, path(t)), t + h * np.linspace(0, 1, 5, dtype=h.dtype))
        is_long = h > _NEGLIGIBLE * (t - self._times(t, y)) + 1000 * rounding
        sizes = jnp.where(jnp.tile(is_long, 2), roughness(samples, 100 * jnp.tile(rounding, 2)), 0)
        return Measured(error.raised_to(10 * jnp.max(sizes)), state)

    def _next_edge(self, start: Array, ways: Array) -> Array:
        """The nearest rows beyond `start` that begin with a discontinuity. At a way of 0 it stays."""
        view = self.lookup.view

        def moves(places: Array) -> Array:
            return (ways != 0) & (places >= 0) & (places <= view.pieces.count) & (view.rows(places).order == SMOOTH)

        places = repeat(lambda x: jnp.any(moves(x)), lambda x: x + ways * cast(moves(x), np.int32), start + ways)
        return jnp.where((ways > 0) & (places > view.pieces.count), OPEN, places)

    def _crossed(self, ways: Array) -> tuple[Array, Array]:
        _, first, stop, _ = self.lookup.view.pieces
        edges = self._next_edge(jnp.where(ways > 0, stop, first), ways)
        ahead, behind = ways > 0, ways < 0
        new_first = jnp.where(ahead, stop, jnp.where(behind, edges, first))
        return new_first, jnp.where(ahead, edges, jnp.where(behind, first, stop))

    def _ways(self, index: Scalar, end: End) -> tuple[Array, Array]:
        """1 for each delay that goes on to its next piece and -1 for each that goes back, and the orders crossed.

        Jumps of the state that come back at one time need not move together, so they take turns, in empty steps.
        """
        view, times, (low, high) = self.lookup.view, self._times(*end), self._edges()
        is_own = (np.arange(self.lookup.size, dtype=np.int32) == index % self.lookup.size) & (index >= 0)
        is_back = is_own & (times - low < high - times) & self.lookup.varies
        orders = view.rows(jnp.where(is_back, view.pieces.first, view.pieces.stop)).order
        is_tied = (high - times <= self._rounding(*end)) & (high < np.inf) & (orders > 0)
        return jnp.where(is_back, np.int32(-1), cast(is_own | is_tied, np.int32)), orders

    def _moved(self, ways: Array, times: Array, order: Scalar) -> Pieces:
        """Where the delays read in the next step, which begins with a discontinuity of this `order`."""
        view, count = self.lookup.view, self.lookup.view.pieces.count
        first, stop = when(jnp.any(ways != 0), lambda _: self._crossed(ways), tuple(view.pieces[1:3]))
        moved = Pieces(count, first, stop, jnp.clip(view.pieces.cursor, first, jnp.minimum(stop - 1, count)))
        stop = jnp.where((stop == OPEN) & (order != SMOOTH), count + 1, stop)
        return Pieces(count + 1, first, stop, view._replace(pieces=moved).places(times))

    def crossed(self, state: Tracking, arrival: Arrival) -> tuple[Tracking, Change]:
        step, end, change = arrival.taken.step, (arrival.t, arrival.y), arrival.change
        is_root = arrival.root is not None and arrival.root >= 0
        index = select(is_root, arrival.root, arrival.due)
        ways, orders = self._ways(index, end)
        lowest = jnp.min(jnp.where(ways != 0, orders, SMOOTH))
        order = jnp.where(lowest < self._depth, lowest + 1, SMOOTH)
        order = jnp.where(change.state_jumps, 0, jnp.where(change.field_jumps, 1, order))
        # What comes back at once, through a delay that vanishes, is not tracked again.
        known = jnp.where(step.is_empty, state.lowest, SMOOTH)
        order = jnp.where((order >= known) & (order > 0), SMOOTH, order)
        moved = Tracking(self._moved(ways, self._times(*end), order), order, jnp.minimum(order, known))
        state = select(arrival.accepted, moved, state)
        restarts, is_cut = (lowest == 0) | is_root | step.is_empty, (index >= 0) | step.is_empty
        return state, Change(restarts=restarts, is_cut=is_cut, code=self._code(step, end, state, arrival.accepted))

    def _code(self, step: Interval, end: End, tracking: Tracking, accepted: Scalar) -> Scalar:
        lookup, code = self.lookup, SUCCESS
        if lookup.varies:
            delays = self._delays(end[0], lookup.flat.layout.unpack(end[1]))
            is_valid = jnp.all(delays >= -_NEGLIGIBLE * (step.t1 - step.t0) - self._rounding(*end))
            code = first_failure(code, accepted & ~is_valid, RESULTS.invalid_delays)
        return first_failure(code, tracking.pieces.count >= self.capacity, RESULTS.past_too_long)

    def moving_end(self, mode: Tracking, due: Scalar, step: Interval, y0: Packed, t: Array) -> Array:
        if self.lookup.varies:
            return t
        time = jnp.sum(jnp.where(np.arange(self.lookup.size, dtype=np.int32) == due, self._due(), 0))
        return jnp.where(due >= 0, time, t)

    def arrival(self, mode: Tracking, taken: Taken, index: Scalar, t: Array, note: None) -> End:
        low, high = self._edges()
        times = stop_gradient(self._times(t, taken.path()(t)))
        edges = jnp.where(times - low < high - times, low, high)
        return at_moving_root(lambda t, y: self._times(t, y) - edges, taken, index % self.lookup.size, t)
