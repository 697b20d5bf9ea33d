"""What can end a step: a breakpoint, a knot of a table, a switch, a delay, an event or an impulse.

They are one idea. A function of `(t, y)` changes sign, the step ends there, that time has an implicit derivative, and
something changes. A source whose time is known ahead defines `next_time`, and any other defines `margins`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._control.norm import Part, States, Taken
from .._core.results import SUCCESS, first_code
from .._core.trees import either
from .._core.types import Packed, PyTree, Scalar
from .._solvers.method import Interval, Point
from .crossings import first_root, moving_root

# Switches and knots that recur may end so many steps that `max_steps` does not count. That takes some seconds.
MOST_SPARE_STEPS = 2**24

End = tuple[Array, Packed]
"""A time and the state then."""


class Room(NamedTuple):
    """For the steps of a solve."""

    max_steps: int | None
    has_rows: bool  # Whether each step fills one of `max_steps` rows, so that there can be no spare ones.


class Change(NamedTuple):
    """What happens where a step ends. A flag that can never be set in a solve is a Python `False`."""

    is_pinned: Scalar = False  # Whether some source has that time for its own.
    state_jumps: Scalar = False  # Whether an effect is to act as the next step begins.
    field_jumps: Scalar = False
    restarts: Scalar = False  # Whether the method must start afresh, though neither jumps.
    is_cut: Scalar = False  # Whether the step's length says nothing against a longer one.
    is_spare: Scalar = False  # Whether the step is not to count against `max_steps`.
    code: Scalar = SUCCESS
    growth: Scalar | None = None  # The most by which the next step may be longer.

    def joined(self, other: "Change") -> "Change":
        flags = map(either, self[:-2], other[:-2])
        growths = [x.growth for x in (self, other) if x.growth is not None]
        growth = jnp.minimum(*growths) if len(growths) > 1 else next(iter(growths), None)
        return Change(*flags, code=first_code(self.code, other.code), growth=growth)  # type: ignore[misc]


class Found(NamedTuple):
    """What a source found in a step."""

    index: Scalar  # Of the element whose root cuts the step short, or -1.
    t: Array
    y: Packed
    state: PyTree
    note: PyTree = None  # It is recorded, for `arrival` and `row`.
    change: Change = Change()


class Arrival(NamedTuple):
    """The end of a step, as one source sees it."""

    taken: Taken
    t: Array
    y: Packed
    accepted: Scalar
    due: Any  # Its element whose known time this is, or -1.
    root: Any  # Its element whose root this is, or -1.
    change: Change  # What the sources before it have found to happen here.
    states: States  # Theirs are those after the step.


class Source(Part):
    """Its *mode* is the part of its state that a replay of the step needs."""

    searches = False  # Whether it has `margins`.
    finds_roots = True  # Whether its search can cut a step short.
    changes_state = False  # Whether it has an `effect`.
    changes_field = False
    skips_floats = False  # Whether it ends a step on the float before a jump, and goes on from the float beyond.
    empty_steps = 0  # The most steps of no length that it takes, beyond its `spare_steps`.

    @property
    def reads_path(self) -> bool:
        """Whether it reads the dense output of every step."""
        return self.searches

    def begin(self, state: Any, first: Interval, y0: Packed) -> tuple[PyTree, Scalar]:
        """Its state once the first step is known, and a `RESULTS` code."""
        return state, SUCCESS

    def mode(self, state: Any) -> PyTree:
        return state

    def context(self, mode: Any, point: Point, past: PyTree) -> tuple[PyTree, PyTree] | None:
        """The arrays through which the field reads this source, and their values in a step from `point`."""
        return None

    def context_within(self, mode: Any, taken: Taken) -> tuple[PyTree, PyTree] | None:
        """The same for any that change once the step has been taken."""
        return None

    def effect(self, mode: Any, t: Array, y: Packed) -> Packed:
        """The state from which a step starts, if the last one ended with `state_jumps`."""
        return y

    def look_ahead(self, state: Any, start: Point) -> PyTree:
        """Its state as an attempt begins."""
        return state

    def next_time(self, state: Any, step: Interval, y0: Packed) -> tuple[Array, Scalar] | None:
        """The next time that it knows ahead, or infinity, and the element whose time that is."""
        return None

    def clip(self, state: Any, step: Interval, y0: Packed) -> tuple[Interval, Scalar | None]:
        """`step` up to `next_time`, and the element that is due at its end, or -1."""
        if (ahead := self.next_time(state, step, y0)) is None:
            return step, None
        t, index = ahead
        return step.ending_by(t), jnp.where(t <= step.t1, index, np.int32(-1))

    def horizon(self, mode: Any) -> Array | None:
        """The last time before its next jump, for a method whose stages lie beyond the step."""
        return None

    def margins(self, mode: Any, t: Array, y: Packed) -> Array:
        """A vector that is positive, until an element changes sign where the step is to end."""
        raise NotImplementedError

    def search(self, state: Any, taken: Taken, end: End, accepted: Scalar) -> Found:
        """The first root of the `margins` in a step, up to its `end` so far."""
        mode = self.mode(state)
        start = taken.step.t0, list(taken.start.y)
        return Found(*first_root(lambda t, y: self.margins(mode, t, y), taken.path(), start, end, accepted), state)

    def crossed(self, state: Any, arrival: Arrival) -> tuple[PyTree, Change]:
        """Its state after an attempt, which may be a rejected one, and what it makes happen there."""
        return state, Change()

    def goes_on(self, state: Any) -> Scalar:
        """Whether it has more to do at `t1`, in an empty step."""
        return False

    def moving_end(self, mode: Any, due: Any, step: Interval, y0: Packed, t: Array) -> Array:
        """An expression with the derivative of a replayed step's end: `t`, unless this source is `due` there."""
        return t if due is None else jnp.where(due >= 0, self.next_time(mode, step, y0)[0], t)  # type: ignore[index]

    def arrival(self, mode: Any, taken: Taken, index: Scalar, t: Array, note: Any) -> End:
        """The root `t` of a replayed step and the state there, with their derivatives."""
        return at_moving_root(lambda t, y: self.margins(mode, t, y), taken, index, t)

    def row(self, mode: Any, taken: Taken, t_next: Array, note: Any) -> PyTree:
        """What a recorder is to be given of a step."""
        return None


def at_moving_root(margins: Callable[[Array, Packed], Array], taken: Taken, index: Scalar, t: Array) -> End:
    path = taken.path()
    t = moving_root(lambda t: margins(t, path(t)), index, t, taken.step.t0)
    return t, path(t)
