"""The switches of a solve. Within a step all are held, so that its field is smooth; a step ends where one changes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.derivatives import is_differentiated, with_caveat
from ..._core.times import Times, eps
from ..._core.trees import all_finite, any_of, cast, select
from ..._core.types import Packed, PyTree, Scalar
from ..._solvers.method import ErrorNorm, Interval, Method, Trial
from ..._tracing.closure import rebound
from ..._tracing.flow import branch, frozen, when
from ..conditions import End
from .field import Levels, SwitchedField
from .survey import Hold, caveat
from .timed import Spell, Timetable
from .watched import Crossing, Lookout, Watch

# Steps that end at a timed switch may be this many times `max_steps`, or this share of it if each step needs a row.
SPARE_STEPS, SHARE_OF_ROWS = 16, 0.25
TOO_MANY = (
    "The vector field switches with time more often than `max_steps` allows for, so the later switches were not "
    "located and a pulse among them may be missed. Raise `max_steps`, or pass `locate_switches=False`."
)
_SLIDES = caveat(
    "a switch",
    "since the solution slides along it, or a branch is NaN beyond it",
    "Smooth the switch, as with `jax.nn.sigmoid`, or make each branch finite on both sides",
)


class Mode(NamedTuple):
    """How the switches stand in a step."""

    hold: Hold
    is_loose: Scalar | None  # Whether the watched ones are let go for it, as holding them made the last attempt NaN.


class SwitchState(NamedTuple):
    spell: Spell | None
    watch: Watch | None
    is_loose: Scalar | None
    count: Scalar  # Of the switches so far.
    spells: Scalar  # Likewise.
    missed: Scalar | None  # Whether a watched one has passed without its derivative.


class Cut(NamedTuple):
    """Where the switches let an accepted step end."""

    t: Array
    y: Packed
    crossing: Crossing | None = None
    growth: Scalar = np.inf  # The most by which the next step may be longer.

    def end(self, step: Interval) -> End:
        """A step that is not cut ends beyond any jump at its end."""
        if self.crossing is None:
            return step.t_next, self.y
        return jnp.where(self.crossing.index >= 0, self.t, step.t_next), self.y

    def unless(self, is_overtaken: Scalar) -> "Cut":
        """Without its crossing, if something else came before that."""
        if self.crossing is None or is_overtaken is False:
            return self
        return self._replace(crossing=self.crossing._replace(index=jnp.where(is_overtaken, -1, self.crossing.index)))


class Switched(NamedTuple):
    """What `replay` needs to know of a step's end."""

    timed: Scalar | None  # The element whose time it is, or -1.
    crossing: Crossing | None


class Passed(NamedTuple):
    state: SwitchState | None
    record: Switched | None
    jumped: Scalar
    is_spare: Scalar  # Whether the step is not to count against `max_steps`.


class NoSwitches:
    are_located = False
    spare_steps = 0

    def starting(self, fn: Callable[[], PyTree]) -> PyTree:
        """`fn()`, with the timed switches as they are just after `t0`."""
        return fn()

    def init(self, y0: Packed) -> SwitchState | None:
        return None

    def mode(self, state: Any) -> Mode | None:
        return None

    def holding(self, mode: Any, fn: Callable[[], PyTree]) -> PyTree:
        """`fn()`, in which the field is in this mode. Anywhere else it is as it was written."""
        return fn()

    def clip(self, step: Interval, y0: Packed, state: Any) -> Interval:
        return step

    def locate(self, step: Interval, y0: Packed, trial: Trial, state: Any, accepted: Scalar) -> Cut:
        return Cut(step.t1, list(trial.y1))

    def after(self, state: Any, step: Interval, y0: Packed, cut: Cut, is_pinned: Scalar, accepted: Scalar) -> Passed:
        """Switch where the solve has come to. `is_pinned` says that a breakpoint or an event is there too."""
        return Passed(None, None, False, False)

    def next_end(self, cut: Cut, passed: Passed, step: Interval, wanted: Array, proposed: Array, t_end: Array) -> Array:
        """`t_end`, unless a switch has a say. The controller `wanted` one length and then `proposed` another."""
        return t_end

    def end_source(self, step: Interval, mode: Any, record: Any, source: Array) -> Array:
        """An expression with the derivative of a recorded step's end: `source`, unless a switch is due there."""
        return source

    def arrival(self, step: Interval, y0: Packed, trial: Trial, mode: Any, record: Any) -> End:
        """The time and state at which a recorded step ends, with their derivatives."""
        return step.t_next, list(trial.y1)

    def with_caveat(self, tree: PyTree, state: Any) -> PyTree:
        return tree

    def gave_up(self, state: Any) -> Scalar | None:
        """Whether there were too many timed switches to locate, if there can be."""
        return None


class Limit(NamedTuple):
    max_steps: int | None
    has_rows: bool  # Whether each step fills one of `max_steps` rows.


class Switches(NoSwitches):
    """The method's terms close over `hold`. Something other than a step can change the state if it `may_be_moved`."""

    are_located = True

    def __init__(
        self, field: SwitchedField, hold: Hold, method: Method, norm: ErrorNorm, times: Times, limit: Limit,
        may_be_moved: bool, inputs: PyTree,
    ) -> None:  # fmt: skip
        self._hold, self._norm, self._times, self._may_be_moved = hold, norm, times, may_be_moved
        self._timetable = timetable = Timetable(field, times) if field.timed else None
        self._first_spell = None if timetable is None else frozen(lambda: timetable.first(times.t0))
        self._lookout = Lookout(field, method.dense, method.dynamics.equation.layout.unpack) if field.watched else None
        self._inputs, self._most_spells = (inputs, field.constants), None
        # Things that happen at one time may not move together. So for a derivative they act in turn, in empty steps.
        self._take_turns = is_differentiated(self._inputs)
        self._timed_take_turns = is_differentiated(field.constants_of(field.timed))
        if self._timetable is not None and limit.max_steps is not None:
            self._most_spells = int((SHARE_OF_ROWS if limit.has_rows else SPARE_STEPS) * limit.max_steps)
            self.spare_steps = 0 if limit.has_rows else self._most_spells
            if self._timetable.switch_once:
                self._most_spells, self.spare_steps = None, 0 if limit.has_rows else self._timetable.size

    def starting(self, fn: Callable[[], PyTree]) -> PyTree:
        return self.holding(self.mode(SwitchState(self._first_spell, None, None, 0, 0, None)), fn)

    def init(self, y0: Packed) -> SwitchState:
        lookout, spell, zero, no = self._lookout, self._first_spell, jnp.int32(0), jnp.array(False)
        if lookout is None:
            return SwitchState(spell, None, None, zero, zero, None)
        watch = frozen(lambda: lookout.first(self._timed(spell), self._times.t0, y0))
        return SwitchState(spell, watch, no, zero, zero, no)

    def _timed(self, spell: Spell | None) -> Array:
        return self._hold.levels.timed if spell is None else spell.levels

    def mode(self, state: SwitchState) -> Mode:
        window = self._hold.window if state.spell is None else state.spell.window
        watched = self._hold.levels.watched if state.watch is None else state.watch.levels
        return Mode(Hold(window, Levels(self._timed(state.spell), watched)), state.is_loose)

    def holding(self, mode: Mode, fn: Callable[[], PyTree]) -> PyTree:
        (window, levels), is_loose = mode
        if is_loose is not None:
            levels = levels._replace(watched=jnp.where(is_loose, np.nan, levels.watched))
        return rebound(fn, self._hold, Hold(window, levels))

    def clip(self, step: Interval, y0: Packed, state: SwitchState) -> Interval:
        """A switch that a jump in the state has carried across its edge changes after an empty step."""
        t, end = step[:2]
        is_empty = jnp.array(False)
        if state.spell is not None:
            end, is_empty = jnp.minimum(end, state.spell.until), state.spell.until <= t
        if self._lookout and state.watch and self._may_be_moved:
            is_off = self._lookout.clearances(state.watch, self._timed(state.spell), t, y0) < 0
            is_empty |= step.after_jump & jnp.any(is_off & ~state.watch.due)
        return step._replace(t1=jnp.where(is_empty, t, end), is_empty=is_empty)

    def locate(self, step: Interval, y0: Packed, trial: Trial, state: SwitchState, accepted: Scalar) -> Cut:
        if not (self._lookout and state.watch):
            return Cut(step.t1, list(trial.y1))
        crossing, y, growth = self._lookout.locate(
            state.watch, self._timed(state.spell), step, y0, trial.stages, accepted
        )
        t, y = select(crossing.index >= 0, (crossing.t, y), (step.t1, list(trial.y1)))
        return Cut(t, y, crossing, growth)

    def after(
        self, state: SwitchState, step: Interval, y0: Packed, cut: Cut, is_pinned: Scalar, accepted: Scalar
    ) -> Passed:
        is_crossed: Scalar = False if cut.crossing is None else cut.crossing.index >= 0
        is_due: Scalar = False
        timed = None
        if (spell := state.spell) is not None:
            is_due = accepted & (cut.t >= spell.until) & (cut.t < self._times.t1)
            is_due &= ~(self._take_turns & (is_pinned | is_crossed | (cut.t > step.t1)))
            timed = jnp.where(step.t1 >= spell.until, spell.index, -1)
            spells = state.spells + cast(is_due, np.int32)
            new = when(is_due, lambda old: self._next_spell(old, spells), spell)
            count = state.count + cast(is_due & (spell.index >= 0) & ~new.flickers_after(spell), np.int32)
            state = state._replace(spell=new, count=count, spells=spells)
        jumped = is_due
        if state.watch is not None:
            jumped = any_of([is_due, is_crossed, accepted & step.is_empty])
            state = self._watched(state, y0, cut, jumped, accepted)
        return Passed(state, Switched(timed, cut.crossing), jumped, bool(self.spare_steps) and is_due & ~step.is_empty)

    def _next_spell(self, old: Spell, spells: Scalar) -> Spell:
        assert self._timetable is not None
        spell = self._timetable.after(old.until, old.levels, old.tied & self._timed_take_turns)
        if self._most_spells is None:
            return spell
        return select(spells > self._most_spells, spell.endless(), spell)

    def _watched(self, state: SwitchState, y0: Packed, cut: Cut, jumped: Scalar, accepted: Scalar) -> SwitchState:
        lookout, timed, crossing = self._lookout, self._timed(state.spell), cut.crossing
        assert lookout and state.watch and crossing
        is_crossed = crossing.index >= 0
        moved = cast(self._norm([a - b for a, b in zip(cut.y, y0, strict=True)], y0, cut.y), cut.t.dtype)
        watch = state.watch._replace(travel=state.watch.travel + jnp.where(accepted, moved, 0))

        def switch(watch: Watch) -> Watch:
            return lookout.switched(watch, timed, cut.t, cut.y, crossing.index, self._take_turns & is_crossed)

        watch = when(jumped, switch, watch)
        return state._replace(
            watch=watch,
            is_loose=jnp.logical_not(accepted) & (state.is_loose | ~all_finite(cut.y)),
            count=state.count + cast(is_crossed, np.int32),
            missed=state.missed | (state.is_loose & is_crossed) | jnp.any(watch.is_released),
        )

    def next_end(self, cut: Cut, passed: Passed, step: Interval, wanted: Array, proposed: Array, t_end: Array) -> Array:
        """A step that was cut short says nothing against a longer one."""
        length = step.t1 - step.t0
        least = eps(length) * abs(cut.t) + float(jnp.finfo(length.dtype).tiny) ** 0.9
        onward = jnp.fmax(jnp.fmax(proposed, least), jnp.where(length < 0.999 * wanted, wanted, 0))
        t_end = jnp.where(passed.jumped | step.is_empty, cut.t + onward, t_end)
        if cut.growth is np.inf:
            return t_end
        return jnp.where(cut.growth < 10, jnp.minimum(t_end, cut.t + jnp.maximum(cut.growth * length, least)), t_end)

    def end_source(self, step: Interval, mode: Mode, record: Switched, source: Array) -> Array:
        if (timetable := self._timetable) is None:
            return source
        index, levels = record.timed, mode.hold.levels.timed
        return branch(index >= 0, lambda: timetable.root(levels, index, step.t1, source), lambda: source)  # type: ignore[operator]

    def arrival(self, step: Interval, y0: Packed, trial: Trial, mode: Mode, record: Switched) -> End:
        lookout, crossing, end = self._lookout, record.crossing, (step.t_next, list(trial.y1))
        if lookout is None or crossing is None:
            return end
        levels = mode.hold.levels
        return branch(
            crossing.index >= 0, lambda: lookout.arrival(levels, crossing, step, y0, trial.stages), lambda: end
        )

    def with_caveat(self, tree: PyTree, state: SwitchState) -> PyTree:
        return tree if state.missed is None else with_caveat(tree, self._inputs, _SLIDES, state.missed)

    def gave_up(self, state: SwitchState) -> Scalar | None:
        return None if self._most_spells is None else state.spells > self._most_spells
