"""Discontinuities that come back through a delay, each time one derivative smoother, and end a step where they do.

A constant delay's next one is known ahead. Otherwise the step's dense output is searched, as for an event.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.flow import branch, repeat, when
from .._core.results import RESULTS, SUCCESS, first_failure
from .._core.times import eps
from .._core.trees import cast, read_row, select, stop_gradient
from .._core.types import Packed, PyTree, Scalar
from .._events.conditions import End
from .._events.crossings import first_index, narrowed
from .._events.switches.field import moving_root
from .._solvers.method import Accuracy, Interval, Method, Point, Trial
from .._terms.delay import delays_at
from .lookup import HISTORY, OPEN, SMOOTH, Lookup, Pieces, Row, View, constant_row
from .overlap import DelayMethod, row_of

# Times that differ by so many floats are one time.
_TIED = 8
# A jump comes back at every sum of delays. With many delays, only the first so many sums end a step.
_MOST_SUMS = 1000
# A step is searched at these fractions. A delay may fall short of zero by this share of it, as a vanishing one does.
_PROBES, _NEGLIGIBLE = np.array([0.25, 0.5, 0.75, 1]), 1e-3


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

    def bound(self, method: Method, accuracy: Accuracy) -> Method:
        return method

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
        self.capacity = len(lookup.view.past.order)
        self.spare_steps = self.capacity - max_steps

    def bound(self, method: Method, accuracy: Accuracy) -> Method:
        """An adaptive stiff method controls the error of its interpolant."""
        resamples = self._is_coarse and not (method.is_stiff and accuracy.tolerances is not None)
        bound = DelayMethod(method, self.lookup, accuracy, resamples)
        self._dense = bound.dense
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
        row = row_of(step, trial.stages.coefficients, tracking.order)
        return row._replace(times=jnp.stack([step.t0, t_next, row.times[2]]))

    def _edges(self) -> tuple[Array, Array]:
        """When each delay's piece begins and ends."""
        view, (_, first, stop, _) = self.lookup.view, self.lookup.view.pieces
        low, high = (view.rows(x).times[:, 0] for x in (first, stop))
        return jnp.where(first == HISTORY, -np.inf, low), jnp.where(stop == OPEN, np.inf, high)

    def _times(self, t: Array, y: Packed) -> Array:
        return self.lookup.times(t, self.lookup.flat.layout.unpack(y))

    def _margins(self, t: Array, y: Packed) -> Array:
        """How far each delay's time lies inside its piece."""
        times, (low, high) = self._times(t, y), self._edges()
        return jnp.where(times - low < high - times, times - low, high - times)

    def _rounding(self, t: Array, y: Packed) -> Array:
        return _TIED * eps(t) * (abs(t) + jnp.minimum(abs(self._times(t, y)), abs(self._edges()[1])))

    def _due(self) -> Array:
        """When each constant delay leaves its piece."""
        return self._edges()[1] + self.lookup.first_delays

    def clip(self, step: Interval, y0: Packed) -> tuple[Interval, Crossing]:
        """A crossing that is as good as at the step's end is left to an empty step, or to `after`."""
        t, rounding = step.t0, self._rounding(step.t0, y0)
        if self.lookup.varies:
            index, end = first_index(self._margins(t, y0) < -rounding), t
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

    def locate(
        self, step: Interval, y0: Packed, trial: Trial, due: Crossing, end: End, wanted: Scalar
    ) -> tuple[Any, End]:
        if not self.lookup.varies:
            return due, end
        path, length = self._path(step, y0, trial), end[0] - step.t0

        def time(theta: Array) -> Array:
            return jnp.where(theta >= 1, end[0], step.t0 + theta * length)

        def least(theta: Array) -> Array:
            return jnp.min(self._margins(time(theta), path(time(theta))))

        def found(_: PyTree) -> tuple[Crossing, tuple[Array, Any]]:
            high, precision = read_row(probes, beyond), eps(length) * jnp.maximum(abs(end[0]) / length, 1)
            t = time(narrowed(least, high - probes[0], high, precision))
            return Crossing(lax.argmin(self._margins(t, path(t)), 0, np.int32), t, jnp.array(True)), (t, path(t))

        probes = cast(_PROBES, length.dtype)
        beyond = first_index(lax.map(least, probes) < 0)
        return when(wanted & (beyond >= 0) & (length > 0), found, (due, (end[0], list(end[1]))))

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
            delays = delays_at(lookup.term, end[0], lookup.flat.layout.unpack(end[1]), lookup.args)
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
