"""What the loop carries from step to step besides its `Point`, and what it records of each step."""

from typing import NamedTuple

from jax import Array

from .._control.norm import States
from .._core.types import PyTree, Scalar
from .._events.locator import Pending, Stop
from .counts import Counts
from .pace import Pacing


class Carry(NamedTuple):
    """What only decisions need. None of it is differentiated."""

    pacing: Pacing
    pending: Pending
    cache: PyTree  # The method's.
    states: States  # Of the sources and the norms.
    rows: tuple[Array, ...]  # How many each recorder has written.
    counts: Counts
    code: Scalar  # Of `RESULTS`. Any but success ends the solve.
    meter: PyTree


class Attempt(NamedTuple):
    pending: Pending
    modes: States  # Of the sources.
    t_end: Array
    lag: Array | None
    choice: PyTree  # The method's, such as its order or the roots that Newton found.


class Record(NamedTuple):
    """What was decided about a step, so that `replay` need not decide again."""

    attempt: Attempt
    place: Scalar | None  # On a fixed grid.
    stop: Stop
    is_completed: Scalar | None  # Whether the output needed the further stages of the dense output.
    nudges: States
