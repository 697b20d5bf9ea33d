"""The switches of a solve. Within a step all are held, so that its field is smooth; a step ends where one changes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._control.norm import Taken
from ..._core.derivatives import is_differentiated
from ..._core.times import Times, eps
from ..._core.trees import all_finite, cast, either, select
from ..._core.types import Packed, PyTree, Scalar
from ..._field.switched import Levels
from ..._solvers.method import Interval, Point
from ..._tracing.flow import branch, frozen, when
from ..source import MOST_SPARE_STEPS, Arrival, Change, End, Found, Room, Source
from .gauge import JumpGauge
from .survey import Hold
from .timed import Phase, Timetable
from .watched import Watch, Watcher

# A staircase in time that can hide no pulse is stepped across after so many stairs, as that of `round(t, 9)` must be.
_MOST_STAIRS = 2**20
# If each step fills a row of the output, switches that need not be located get this share of the rows.
_SHARE_OF_ROWS = 0.25
# Each element of a switch in the state may end so many steps that `max_steps` does not count.
_SPARE_FOR_AN_ELEMENT = 64


class Mode(NamedTuple):
    """How the switches stand in a step."""

    hold: Hold
    is_loose: Scalar | None  # Whether the watched ones are let go for it, as holding them made the last attempt NaN.


class SwitchState(NamedTuple):
    phase: Phase | None
    watch: Watch | None
    is_loose: Scalar | None
    count: Scalar  # Of the switches so far.
    phases: Scalar  # Likewise.


class Switches(Source):
    """The equation's terms close over `hold`. Something other than a step can change the state if it `may_be_moved`.

    Things that happen at one time may not move together. So if any of the `inputs` is differentiated they act in turn,
    with empty steps between them.
    """

    name, changes_field = "switches", True

    def __init__(
        self, gauge: JumpGauge, hold: Hold, times: Times, room: Room, may_be_moved: bool, inputs: PyTree
    ) -> None:
        self._hold, self._gauge, self._times, self._may_be_moved = hold, gauge, times, may_be_moved
        field = gauge.field
        self._timetable = timetable = Timetable(field, times) if field.timed else None
        self._first_phase = None if timetable is None else frozen(lambda: timetable.first(times.t0))
        self._take_turns = is_differentiated((inputs, field.constants))
        self._timed_move = is_differentiated(field.constants_of(field.timed))
        rows = int(_SHARE_OF_ROWS * room.max_steps) if room.has_rows and room.max_steps else MOST_SPARE_STEPS
        self._watcher = watcher = Watcher(gauge, self._take_turns, rows) if field.watched else None
        self.searches, self._most_phases = watcher is not None, None
        if timetable is not None and not (field.may_pulse or (field.reads_tables and not room.has_rows)):
            is_needed = self._timed_move | is_differentiated(times.t0)
            self._most_phases = jnp.where(is_needed, np.iinfo(np.int32).max, np.int32(min(rows, _MOST_STAIRS)))
        timed = 0 if timetable is None else timetable.size if timetable.switch_once else MOST_SPARE_STEPS
        watched = 0 if watcher is None else _SPARE_FOR_AN_ELEMENT * watcher.size
        self.spare_steps = 0 if room.has_rows else min(timed + watched, MOST_SPARE_STEPS)

    @property
    def first_context(self) -> tuple[Hold, Hold]:
        """With the timed switches as they are just after `t0`, and no others held."""
        return self.context(self.mode(SwitchState(self._first_phase, None, None, 0, 0)), None, None)

    def init(self, y0: Packed) -> SwitchState:
        watcher, phase, zero = self._watcher, self._first_phase, jnp.int32(0)
        if watcher is None:
            return SwitchState(phase, None, None, zero, zero)
        watch = frozen(lambda: watcher.first(self._timed(phase), self._times.t0, y0))
        return SwitchState(phase, watch, jnp.array(False), zero, zero)

    def _timed(self, phase: Phase | None) -> Array:
        return self._hold.levels.timed if phase is None else phase.levels

    def mode(self, state: SwitchState) -> Mode:
        window = self._hold.window if state.phase is None else state.phase.window
        watched = self._hold.levels.watched if state.watch is None else state.watch.levels
        return Mode(Hold(window, Levels(self._timed(state.phase), watched)), state.is_loose)

    def context(self, mode: Mode, point: Point | None, past: PyTree) -> tuple[Hold, Hold]:
        (window, levels), is_loose = mode
        if is_loose is not None:
            levels = levels._replace(watched=jnp.where(is_loose, np.nan, levels.watched))
        return self._hold, Hold(window, levels)

    def next_time(self, state: SwitchState, step: Interval, y0: Packed) -> tuple[Array, Scalar]:
        """A switch that a jump in the state has carried across its edge changes after an empty step."""
        phase = state.phase
        t, index = (jnp.full_like(step.t0, np.inf), -1) if phase is None else (phase.until, phase.index)
        if self._watcher and state.watch and self._may_be_moved:
            is_off = self._watcher.margins(state.watch, self._timed(state.phase), step.t0, y0) < 0
            is_moved = step.after_jump & jnp.any(is_off & ~state.watch.due) & (t > step.t0)
            t, index = jnp.where(is_moved, step.t0, t), jnp.where(is_moved, -1, index)
        return t, cast(index, np.int32)

    def search(self, state: SwitchState, taken: Taken, end: End, accepted: Scalar) -> Found:
        assert self._watcher and state.watch
        index, t, y, growth = self._watcher.search(state.watch, self._timed(state.phase), taken, end, accepted)
        return Found(index, t, y, state, None, Change(growth=growth))

    def crossed(self, state: SwitchState, arrival: Arrival) -> tuple[SwitchState, Change]:
        step = arrival.taken.step
        is_due = state.phase is not None and self._is_due(state.phase, arrival)
        if state.phase is not None:
            state = self._next_phase(state, is_due, arrival.y)
        is_crossed = state.watch is not None and arrival.root >= 0
        jumps = either(is_due, is_crossed, state.watch is not None and arrival.accepted & step.is_empty)
        if state.watch is not None:
            state = self._next_levels(state, arrival, jumps)
        is_spare = bool(self.spare_steps) and either(is_due, is_crossed)
        return state, Change(field_jumps=jumps, is_cut=jumps | step.is_empty, is_spare=is_spare)

    def _is_due(self, phase: Phase, arrival: Arrival) -> Scalar:
        is_due = arrival.accepted & (arrival.t >= phase.until) & (arrival.t < self._times.t1)
        is_shared = either(arrival.change.is_pinned, arrival.t > arrival.taken.step.t1)
        return is_due & ~(self._take_turns & is_shared)

    def _next_phase(self, state: SwitchState, is_due: Scalar, y: Packed) -> SwitchState:
        timetable, old, phases = self._timetable, state.phase, state.phases + cast(is_due, np.int32)
        assert timetable and old

        def following(old: Phase) -> Phase:
            phase = timetable.after(old.until, old.levels, old.tied & self._timed_move)
            if timetable.size > 1:
                is_instant = self._timed_move & (phase.until - old.until <= 4 * eps(old.until) * abs(old.until))
                phase = when(is_instant, lambda x: self._off_the_edge(state._replace(phase=x), y), phase)
            return phase if self._most_phases is None else select(phases > self._most_phases, phase.endless(), phase)

        new = when(is_due, following, old)
        count = state.count + cast(is_due & (old.index >= 0) & ~new.flickers_after(old), np.int32)
        return state._replace(phase=new, count=count, phases=phases)

    def _off_the_edge(self, state: SwitchState, y: Packed) -> Phase:
        """An instant between two switches, in which the field is shown a time just after or else just before it.

        On the edge itself a branch may be NaN, as one with a logarithm of the time since its onset is. A side will not
        do if the field rises there as a root does: steps that move along such a slope have no accurate derivative.
        """
        phase = state.phase
        assert phase
        t, levels = phase.window[0], self.mode(state).hold.levels
        sides = t + 16 * eps(t) * abs(t) * np.array([[1, -1], [4, -4], [16, -16]], t.dtype)
        near, middle, far = lax.map(lambda t: self._gauge.values(levels, t, y), sides.ravel()).reshape(3, 2, -1)
        are_gentle = jnp.all(3 * abs(middle - near) <= abs(far - middle) + 32 * eps(t) * abs(near), 1)
        shown = jnp.where(are_gentle[0], sides[0, 0], jnp.where(are_gentle[1], sides[0, 1], t))
        return phase._replace(window=jnp.stack([shown, shown]))

    def _next_levels(self, state: SwitchState, arrival: Arrival, jumps: Scalar) -> SwitchState:
        watcher, (taken, t, y, accepted, *_), y0 = self._watcher, arrival, arrival.taken.start.y
        assert watcher and state.watch
        is_crossed = arrival.root >= 0
        moved = cast(self._gauge.norm([a - b for a, b in zip(y, y0, strict=True)], y0, y), t.dtype)
        watch = state.watch._replace(travel=state.watch.travel + jnp.where(accepted, moved, 0))
        count = state.count + cast(is_crossed, np.int32)

        def switched(watch: Watch) -> Watch:
            return watcher.switched(watch, self._timed(state.phase), (t, y), arrival.root)

        is_loose = jnp.logical_not(accepted) & (state.is_loose | ~all_finite(taken.trial.y1))
        return state._replace(watch=when(jumps, switched, watch), is_loose=is_loose, count=count)

    def moving_end(self, mode: Mode, due: Scalar, step: Interval, y0: Packed, t: Array) -> Array:
        if (timetable := self._timetable) is None:
            return t
        return branch(due >= 0, lambda: timetable.root(mode.hold.levels.timed, due, step.t1, t), lambda: t)

    def arrival(self, mode: Mode, taken: Taken, index: Scalar, t: Array, note: Any) -> End:
        assert self._watcher
        return self._watcher.arrival(mode.hold.levels, taken, index, t)
