"""What the loop carries from step to step besides its `Point`, and what it records of each step."""

from typing import NamedTuple

from jax import Array

from .._control.breakpoints import Cursors
from .._control.creep import Creep
from .._core.types import PyTree, Scalar
from .._delays.delays import Crossing, Tracking
from .._events.conditions import Hit, Seen
from .._events.events import Pending
from .._events.switches.switches import Mode, Switched, SwitchState
from .._solvers.method import Work
from .growth import Watch
from .positivity import Balance
from .sensitivity import Standing
from .strays import Strays


class Counts(NamedTuple):
    attempts: Scalar
    accepted: Scalar
    empty: Scalar  # Attempts of no length. They are neither accepted nor rejected steps.
    spare: Scalar | None  # Steps that `max_steps` does not count, such as those that a timed switch ended.
    near_stability_limit: Scalar  # Of the last few attempts that `max_steps` allows.
    work: Work

    @property
    def steps(self) -> Scalar:
        return self.attempts - self.empty

    @property
    def charged(self) -> Scalar:
        return self.steps if self.spare is None else self.steps - self.spare


class Carry(NamedTuple):
    """What only decisions need. None of it is differentiated."""

    t_end: Array  # Where the controller wants the next attempt to end.
    is_retry: Scalar | None  # Whether the last attempt was rejected. It matters only after a change of the state.
    pending: Pending
    cache: PyTree
    controller: PyTree
    breakpoints: Cursors
    creep: Creep | None
    conditions: Seen | None
    switches: SwitchState | None
    delays: Tracking | None
    balance: Balance | None
    strays: Strays | None
    watch: Watch | None
    rows: tuple[Array, ...]  # How many each recorder has written.
    counts: Counts
    code: Scalar  # Of `RESULTS`. Any but success ends the solve.
    standing: Standing | None
    meter: PyTree


class Attempt(NamedTuple):
    pending: Pending
    breakpoints: Cursors
    mode: Mode | None
    delays: Tracking | None
    t_end: Array
    lag: Array | None
    choice: PyTree  # The method's, such as its order or the roots that Newton found.


class Record(NamedTuple):
    """What was decided about a step, so that `replay` need not decide again."""

    attempt: Attempt
    t_next: Array | None  # Where the next step starts, if that can differ from where this one ends.
    place: Scalar | None  # On a fixed grid.
    hit: Hit | None
    switched: Switched | None
    crossing: Crossing | None
    is_completed: Scalar | None  # Whether the output needed the further stages of the dense output.
    reflects: Scalar | None  # The depth below zero from which strays were put back, or 0.
    seeds: Scalar | None  # Whether an oscillation that had begun to grow was given a new start.
