"""Discontinuities that come back through a delay, each time one derivative smoother, and end a step where they do.

A constant delay's next one is known ahead. Otherwise the step's dense output is searched, as for an event.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._control.controller import Error
from .._core.results import RESULTS, SUCCESS, first_failure
from .._core.times import eps
from .._core.trees import cast, read_row, select, stop_gradient
from .._core.types import Packed, PyTree, Scalar
from .._events.conditions import End
from .._events.crossings import first_index, narrowed, search, signs_at
from .._events.switches.field import moving_root
from .._solvers.method import Accuracy, Interval, Method, Point, Trial
from .._tracing.flow import branch, repeat, when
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


class Crossing(NamedTuple):
    """Of a delay into another piece."""

    index: Scalar  # Of the delay that ends the step, or -1.
    t: Array
    inside: Scalar  # Whether it cuts the step short.

    def unless(self, is_overtaken: Scalar) -> "Crossing":
        return Crossing(jnp.where(is_overtaken, -1, self.index), self.t, self.inside & jnp.logical_not(is_overtaken))


class Passage(NamedTuple):
    tracking: Tracking | None
    jumped: Scalar  # Whether the method must start afresh.
    is_cut: Scalar
    code: Scalar


class NoDelays:
    past_avals: PyTree = None
    are_tracked, spare_steps = False, 0
    function: Callable[[Array, PyTree], Array] | None = None  # The delays at `(t, y)`, if they vary.

    def bound(self, method: Method, accuracy: Accuracy, function: Any) -> Method:
        """`function` is its own, with the switches in it held."""
        return method

    def widen(self, error: Error, step: Interval, y0: Packed, trial: Trial) -> Error:
        return error

    def init(self) -> tuple[Tracking | None, Scalar]:
        """Also a `RESULTS` code."""
        return None, SUCCESS

    def holding(self, tracking: Any, past: Any, point: Point, fn: Callable[[], PyTree]) -> PyTree:
        """`fn()`, in which the field reads this past."""
        return fn()

    def within(self, step: Interval, trial: Trial, fn: Callable[[], PyTree]) -> PyTree:
        """The same, with the step that has just been taken."""
        return fn()

    def clip(self, step: Interval, y0: Packed) -> tuple[Interval, Crossing | None]:
        return step, None

    def locate(self, step: Interval, y0: Packed, trial: Trial, due: Any, end: End, wanted: Scalar) -> tuple[Any, End]:
        """The first crossing up to `end`, and where the step then ends."""
        return None, end

    def after(self, tracking: Any, step: Interval, crossing: Any, end: End, jumps: Any, accepted: Scalar) -> Passage:
        """`jumps` tells whether the state and whether the field jump at `end` for another cause."""
        return Passage(None, False, False, SUCCESS)

    def row(self, tracking: Any, step: Interval, trial: Trial, t_next: Array) -> Row | None:
        return None

    def end_source(self, crossing: Any, source: Array) -> Array:
        return source

    def arrival(self, step: Interval, y0: Packed, trial: Trial, crossing: Any, end: End) -> End:
        return end


def _depth(order: int, delays: int) -> int:
    """The highest derivative whose jumps cut the past. Steps end where those come back, one derivative higher."""
    return next(k for k in range(order, -1, -1) if k == 0 or math.comb(delays + k + 1, k + 1) <= _MOST_SUMS)


class Delays(NoDelays):
    are_tracked = True

    def __init__(self, lookup: Lookup, order: int, max_steps: int, is_coarse: bool) -> None:
        """The method's interpolant `is_coarse` if its order is at least two below the method's."""
        self.lookup, self.past_avals, self._is_coarse = lookup, lookup.past_avals, is_coarse
        self._depth = _depth(order, lookup.size)
        self.function = lookup.delays if lookup.varies else None
        self.capacity = len(lookup.view.past.order)
        self.spare_steps = self.capacity - max_steps

    def bound(self, method: Method, accuracy: Accuracy, function: Any) -> Method:
        """An adaptive stiff method controls the error of its interpolant."""
        resamples = self._is_coarse and not (method.is_stiff and accuracy.tolerances is not None)
        bound = DelayMethod(method, self.lookup, accuracy, resamples)
        self._dense, self._is_adaptive = bound.dense, accuracy.tolerances is not None
        self._delays = function or self.lookup.delays
        return bound

    def init(self) -> tuple[Tracking, Scalar]:
        """Even if `y0` meets the history, its tangent may not."""
        code = first_failure(SUCCESS, ~jnp.all(self.lookup.first_delays >= 0), RESULTS.invalid_delays)
        return Tracking(self.lookup.view.pieces, jnp.int32(0), jnp.int32(0)), code

    def holding(self, tracking: Tracking, past: Row, point: Point, fn: Callable[[], PyTree]) -> PyTree:
        current = constant_row(point.t, self.lookup.flat.ravel(point.y), self.lookup.degree, tracking.order)
        return self.lookup.holding(View(past, tracking.pieces, current), fn)

    def within(self, step: Interval, trial: Trial, fn: Callable[[], PyTree]) -> PyTree:
        return self.lookup.within(row_of(step, trial.stages.coefficients), fn)

    def row(self, tracking: Tracking, step: Interval, trial: Trial, t_next: Array) -> Row:
        """The slope of a sliver is noise. It continues the row before it or, if it begins a piece, is passed over."""
        row = row_of(step, trial.stages.coefficients, tracking.order)
        last = jax.tree.map(lambda x: x[0], self.lookup.view.rows(tracking.pieces.count[None] - 1))
        length, follows_sliver = row.times[2], last.times[1] == -np.inf
        is_short = (length <= _SLIVER * last.times[2]) | follows_sliver
        is_sliver = is_short & (length <= 4 * eps(length) ** 0.5 * abs(step.t0))
        continues = is_sliver & (tracking.order == SMOOTH) & ~follows_sliver
        span, coefficients = select(continues, (last.times[2:], last.coefficients), (row.times[2:], row.coefficients))
        ends = jnp.stack([step.t0, jnp.where(is_sliver & ~continues, -np.inf, t_next)])
        return row._replace(times=jnp.concatenate([ends, span]), coefficients=coefficients)

    def _edges(self) -> tuple[Array, Array]:
        """When each delay's piece begins and ends."""
        view, (_, first, stop, _) = self.lookup.view, self.lookup.view.pieces
        low, high = (view.rows(x).times[:, 0] for x in (first, stop))
        return jnp.where(first == HISTORY, -np.inf, low), jnp.where(stop == OPEN, np.inf, high)

    def _times(self, t: Array, y: Packed) -> Array:
        return reached(t, self._delays(t, self.lookup.flat.layout.unpack(y)))

    def _margins(self, t: Array, y: Packed) -> Array:
        """How far each delay's time lies from the two ends of its piece. An edge belongs to the later piece."""
        times, (low, high), rounding = self._times(t, y), self._edges(), self._rounding(t, y)
        margins, least = (
            jnp.stack([times - low + 2 * rounding, high - times - rounding / 2]),
            jnp.finfo(t.dtype).tiny ** 0.9,
        )
        margins = jnp.where(margins == 0, np.array([[least], [-least]], t.dtype), margins)
        return jnp.where(margins < np.inf, margins, 1)

    def _rounding(self, t: Array, y: Packed) -> Array:
        return _TIED * eps(t) * (abs(t) + jnp.minimum(abs(self._times(t, y)), abs(self._edges()[1])))

    def _due(self) -> Array:
        """When each constant delay leaves its piece."""
        return self._edges()[1] + self.lookup.first_delays

    def clip(self, step: Interval, y0: Packed) -> tuple[Interval, Crossing]:
        """A crossing that is as good as at the step's end is left to an empty step, or to `after`."""
        t, rounding = step.t0, self._rounding(step.t0, y0)
        if self.lookup.varies:
            index, end = first_index(jnp.any(self._margins(t, y0) < 0, 0)), t
        else:
            due = self._due()
            is_sooner = (due < step.t1 - rounding - _TIED * eps(t) * abs(step.t1)) | (due <= t + rounding)
            index = jnp.where(jnp.any(is_sooner), lax.argmin(jnp.where(is_sooner, due, np.inf), 0, np.int32), -1)
            end = read_row(jnp.where(due <= t + rounding, t, due), jnp.maximum(index, 0))
        index = jnp.where(step.is_empty, -1, index)
        beyond = None if step.beyond_jump is None else jnp.where(index >= 0, end, step.beyond_jump)
        is_empty = step.is_empty | ((index >= 0) & (end == t))
        clipped = step._replace(t1=jnp.where(index >= 0, end, step.t1), beyond_jump=beyond, is_empty=is_empty)
        return clipped, Crossing(index, clipped.t1, jnp.array(False))

    def _path(self, step: Interval, y0: Packed, trial: Trial) -> Callable[[Array], Packed]:
        interpolant = self._dense.interpolant(step, y0, trial.stages)
        return lambda t: list(self._dense.evaluate(step, interpolant, t))

    def widen(self, error: Error, step: Interval, y0: Packed, trial: Trial) -> Error:
        """Within a piece, nothing else would make the steps follow a delay that swings out of it and back."""
        if not (self.lookup.varies and self._is_adaptive):
            return error
        path, h, rounding = self._path(step, y0, trial), step.t1 - step.t0, self._rounding(step.t0, y0)
        x = lax.map(lambda t: self._margins(t, path(t)), step.t0 + h * np.linspace(0, 1, 5, dtype=h.dtype))
        roughness = abs(x[0] + x[4] - 4 * (x[1] + x[3]) + 6 * x[2]) / (jnp.max(abs(x), 0) + 100 * rounding[None])
        is_long = h > _NEGLIGIBLE * (step.t0 - self._times(step.t0, y0)) + 1000 * rounding
        size = stop_gradient(
            cast(10 * jnp.max(jnp.where(is_long[None] & (roughness > 0), roughness, 0)), error.size.dtype)
        )
        return Error(jnp.maximum(error.size, size), (size > error.size) | error.is_foreign)

    def locate(
        self, step: Interval, y0: Packed, trial: Trial, due: Crossing, end: End, wanted: Scalar
    ) -> tuple[Any, End]:
        if not self.lookup.varies:
            return due, end
        path, length = self._path(step, y0, trial), end[0] - step.t0

        def time(theta: Array) -> Array:
            return jnp.where(theta >= 1, end[0], step.t0 + theta * length)

        def margins(theta: Array) -> Array:
            return self._margins(time(theta), path(time(theta))).ravel()

        def refined(_: PyTree) -> tuple[Crossing, tuple[Array, Any]]:
            low, flags = jnp.maximum(found.theta - found.width, 0), found.signs.values < 0
            theta = narrowed(lambda x: jnp.min(jnp.where(flags, margins(x), np.inf)), low, found.theta, precision)
            index = lax.argmin(margins(theta), 0, np.int32) % self.lookup.size
            return Crossing(index, time(theta), jnp.array(True)), (time(theta), path(time(theta)))

        precision = jnp.maximum(eps(length) * abs(end[0]) / length, eps(length) ** 0.85)
        signs = signs_at(abs(self._margins(step.t0, y0).ravel()))
        found = search(margins, signs, np.zeros(0), precision, wanted & (length > 0), brackets=True)
        return when(found.index >= 0, refined, (due, (end[0], list(end[1]))))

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

    def _ways(self, crossing: Crossing, end: End) -> tuple[Array, Array]:
        """1 for each delay that goes on to its next piece and -1 for each that goes back, and the orders crossed.

        Jumps of the state that come back at one time need not move together, so they take turns, in empty steps.
        """
        view, times, (low, high) = self.lookup.view, self._times(*end), self._edges()
        is_own = np.arange(self.lookup.size, dtype=np.int32) == crossing.index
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

    def after(
        self, tracking: Tracking, step: Interval, crossing: Crossing, end: End, jumps: Any, accepted: Scalar
    ) -> Passage:
        ways, orders = self._ways(crossing, end)
        lowest = jnp.min(jnp.where(ways != 0, orders, SMOOTH))
        order = jnp.where(jumps[0], 0, jnp.where(jumps[1], 1, jnp.where(lowest < self._depth, lowest + 1, SMOOTH)))
        # What comes back at once, through a delay that vanishes, is not tracked again.
        known = jnp.where(step.is_empty, tracking.lowest, SMOOTH)
        order = jnp.where((order >= known) & (order > 0), SMOOTH, order)
        moved = Tracking(self._moved(ways, self._times(*end), order), order, jnp.minimum(order, known))
        tracking, jumped = select(accepted, moved, tracking), (lowest == 0) | crossing.inside | step.is_empty
        code = self._code(step, end, tracking, accepted)
        return Passage(tracking, jumped, (crossing.index >= 0) | step.is_empty, code)

    def _code(self, step: Interval, end: End, tracking: Tracking, accepted: Scalar) -> Scalar:
        lookup, code = self.lookup, SUCCESS
        if lookup.varies:
            delays = self._delays(end[0], lookup.flat.layout.unpack(end[1]))
            is_valid = jnp.all(delays >= -_NEGLIGIBLE * (step.t1 - step.t0) - self._rounding(*end))
            code = first_failure(code, accepted & ~is_valid, RESULTS.invalid_delays)
        return first_failure(code, tracking.pieces.count >= self.capacity, RESULTS.past_too_long)

    def end_source(self, crossing: Crossing, source: Array) -> Array:
        if self.lookup.varies:
            return source
        due = jnp.sum(jnp.where(np.arange(self.lookup.size, dtype=np.int32) == crossing.index, self._due(), 0))
        return jnp.where(crossing.index >= 0, due, source)

    def arrival(self, step: Interval, y0: Packed, trial: Trial, crossing: Crossing, end: End) -> End:
        if not self.lookup.varies:
            return end
        path, (low, high) = self._path(step, y0, trial), self._edges()
        times = stop_gradient(self._times(crossing.t, path(crossing.t)))
        edges = jnp.where(times - low < high - times, low, high)

        def at_root() -> End:
            t = moving_root(lambda t: self._times(t, path(t)) - edges, crossing.index, crossing.t, step.t0)
            return t, path(t)

        return branch(crossing.inside, at_root, lambda: (end[0], list(end[1])))
