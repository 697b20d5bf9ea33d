"""Where a step ends, among all its sources.

Each source shortens or searches only what those before it have left of the step. If several have one time, the first
gives it its derivative. Effects act in the opposite order.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._control.controller import Verdict
from .._control.norm import States, Taken
from .._core.results import RESULTS, SUCCESS, first_code, first_failure
from .._core.trees import all_finite, either, select, with_tangent_of
from .._core.types import Packed, PyTree, Scalar
from .._solvers.method import Interval, Method, Point
from .._tracing.closure import with_replaced
from .._tracing.flow import branch
from .source import Arrival, Change, End, Source

_NONE = np.int32(-1)

FreeEnd = Callable[[Array], Array]


class Pending(NamedTuple):
    """What happened where the solve now stands. Each is `None` if the solve has no such thing.

    An effect is pending until the next step begins, so that saved rows hold the state before it.
    """

    jumped: Scalar | None  # Whether the field jumps here, or the state is about to.
    has_effect: Scalar | None

    @property
    def after_jump(self) -> Scalar:
        return False if self.jumped is None else self.jumped

    def after(self, change: Change, accepted: Scalar) -> "Pending":
        jumped = either(change.state_jumps, change.field_jumps, change.restarts)
        pairs = zip(self, (jumped, change.state_jumps), strict=True)
        return Pending(*(None if old is None else jnp.where(accepted, new, old) for old, new in pairs))


class Root(NamedTuple):
    """The first in a step."""

    source: Scalar  # Its place in the list, or -1 if the step is whole.
    index: Scalar
    t: Array


class Stop(NamedTuple):
    """What a replay needs to know of a step's end."""

    beyond_jump: Array | None  # Where the next step starts, if that can differ from where a whole one ends.
    due: States  # For each source, the element whose known time it is, or -1.
    root: Root | None
    notes: States


class Located(NamedTuple):
    end: End
    stop: Stop
    states: States
    change: Change


class Locator:
    """The controller `may_jump` if it can start a step beyond the end of the last."""

    def __init__(self, sources: Sequence[Source], may_jump: bool) -> None:
        self.sources, self.named = sources, {x.name: x for x in sources}
        self.changes_state = any(x.changes_state for x in sources)
        self.skips_floats = may_jump or any(x.skips_floats for x in sources)
        self.may_jump = self.skips_floats or self.changes_state or any(x.changes_field for x in sources)
        self._searching = [(place, x) for place, x in enumerate(sources) if x.searches]

    def begin(self, states: States, first: Interval, y0: Packed) -> tuple[States, Scalar]:
        begun = {x.name: x.begin(states[x.name], first, y0) for x in self.sources}
        return states | {name: x[0] for name, x in begun.items()}, first_code(*(x[1] for x in begun.values()))

    def modes(self, states: States) -> States:
        return {x.name: x.mode(states[x.name]) for x in self.sources}

    def in_context(self, modes: States, point: Point, past: PyTree, fn: Callable[[], PyTree]) -> PyTree:
        """`fn()`, with the field as it is in one step: its switches held, and its delays reading this `past`."""
        return with_replaced([x.context(modes[x.name], point, past) for x in self.sources], fn)

    def _within(self, modes: States, taken: Taken, fn: Callable[[], PyTree]) -> PyTree:
        return with_replaced([x.context_within(modes[x.name], taken) for x in self.sources], fn)

    def start(self, method: Method, point: Point, pending: Pending, modes: States) -> tuple[Point, Scalar]:
        """The point after any pending effect, and a `RESULTS` code. A DAE's constraints follow any jump."""
        (t, y, memory, integrals), code = point, SUCCESS
        if self.changes_state:
            for source in reversed(self.sources):
                y = source.effect(modes[source.name], t, y)
            code = first_failure(code, ~all_finite(y), RESULTS.nonfinite_effect)
        if method.dynamics.is_constrained:
            same = list(y), jnp.asarray(SUCCESS)
            y, found = branch(pending.after_jump, lambda: method.dynamics.consistent(t, same[0]), lambda: same)
            code = first_code(code, found)
        if pending.has_effect is not None and jax.tree.leaves(memory):
            memory = branch(pending.has_effect, lambda: method.restart(t, y, point.memory), lambda: point.memory)
        return Point(t, y, memory, integrals), code

    def clip(self, step: Interval, start: Point, states: States) -> tuple[Interval, States, States]:
        """`step` up to the first time that is known ahead, the elements that are due there, and the states."""
        states = states | {x.name: x.look_ahead(states[x.name], start) for x in self.sources}
        ends = {}
        for source in self.sources:
            step, index = source.clip(states[source.name], step, start.y)
            ends[source.name] = step.t1, index
        due = {name: None if i is None else jnp.where(step.t1 >= t, i, _NONE) for name, (t, i) in ends.items()}
        return step._replace(horizon=self.horizon(self.modes(states))), due, states

    def horizon(self, modes: States) -> Array | None:
        return next((t for x in self.sources if (t := x.horizon(modes[x.name])) is not None), None)

    def locate(self, taken: Taken, due: States, states: States, verdict: Verdict) -> Located:
        """End an accepted step at its first root, and move each source on to there."""
        stop = Stop(verdict.t_next if self.skips_floats else None, due, None, dict.fromkeys(due))
        whole = Located((taken.step.t1, list(taken.trial.y1)), stop, states, Change(field_jumps=verdict.jumped))

        def located() -> Located:
            return self._crossed(self._searched(whole, taken, verdict.accepted), taken, verdict.accepted)

        return self._within(self.modes(states), taken, located)

    def _searched(self, whole: Located, taken: Taken, accepted: Scalar) -> Located:
        end, stop, states, change = whole
        t_next = end[0] if stop.beyond_jump is None else stop.beyond_jump
        if not self._searching:
            return whole._replace(end=(t_next, end[1]))
        root, notes, states = Root(_NONE, _NONE, end[0]), dict(stop.notes), dict(states)
        for place, source in self._searching:
            found = source.search(states[source.name], taken, end, accepted)
            first = Root(np.int32(place), found.index, found.t), (found.t, found.y)
            root, end = select(found.index >= 0, first, (root, end))
            states[source.name], notes[source.name] = found.state, found.note
            change = change.joined(found.change)
        is_cut = root.source >= 0
        end = jnp.where(is_cut, root.t, t_next), end[1]
        return Located(end, stop._replace(root=root, notes=notes), states, change.joined(Change(is_pinned=is_cut)))

    def _crossed(self, located: Located, taken: Taken, accepted: Scalar) -> Located:
        end, (_, due, root, _), states, change = located
        states = dict(states)
        for place, source in enumerate(self.sources):
            own_due, own_root = due[source.name], None
            if root is not None and own_due is not None:  # A step that was cut short did not reach that time.
                own_due = jnp.where(root.source < 0, own_due, _NONE)
            if root is not None and source.searches:
                own_root = jnp.where(root.source == place, root.index, _NONE)
            arrival = Arrival(taken, *end, accepted, own_due, own_root, change, states)
            states[source.name], own_change = source.crossed(states[source.name], arrival)
            change = change.joined(own_change)
        return located._replace(states=states, change=change)

    def goes_on(self, states: States) -> Scalar:
        return either(*(x.goes_on(states[x.name]) for x in self.sources))

    def moving(self, step: Interval, y0: Packed, modes: States, stop: Stop, free_end: FreeEnd) -> Interval:
        """A replayed `step`, whose end moves with the source that pinned it, and otherwise with `free_end(t0)`.

        The cotangent of a multistep method's length can exceed that of the time by more than a float's digits. If the
        whole step moves, it must cancel in a copy of `t0`, before it is added to the time's.
        """
        step, origin = step._replace(beyond_jump=stop.beyond_jump), jnp.copy(step.t0)
        t = free_end(origin)
        if stop.beyond_jump is not None:
            t = jnp.where(stop.beyond_jump > step.t1, step.t1, t)
        for source in reversed(self.sources):
            t = source.moving_end(modes[source.name], stop.due[source.name], step, y0, t)
        stretch = t - origin
        t1 = with_tangent_of(step.t0 + stretch, step.t1)
        beyond = None if stop.beyond_jump is None else with_tangent_of(t1, stop.beyond_jump)
        return step._replace(t1=t1, horizon=self.horizon(modes), beyond_jump=beyond, stretch=stretch)

    def arrival(self, taken: Taken, modes: States, stop: Stop) -> End:
        """Where a replayed step ends, with its derivatives."""
        whole: End = taken.step.t_next, list(taken.trial.y1)
        if (root := stop.root) is None:
            return whole

        def if_at_root(place: int, source: Source, otherwise: End) -> End:
            mode, note = modes[source.name], stop.notes[source.name]
            return branch(root.source == place, lambda: source.arrival(mode, taken, *root[1:], note), lambda: otherwise)

        def at_any_root() -> End:
            end = whole
            for place, source in self._searching:
                end = if_at_root(place, source, end) if source.finds_roots else end
            return end

        return self._within(modes, taken, at_any_root)

    def rows(self, taken: Taken, modes: States, stop: Stop, t_next: Array) -> States:
        return {x.name: x.row(modes[x.name], taken, t_next, stop.notes[x.name]) for x in self.sources}
