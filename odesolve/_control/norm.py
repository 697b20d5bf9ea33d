"""What can have an attempt rejected, besides the method's own estimate of its error."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from .._core.results import SUCCESS
from .._core.types import Packed, PyTree, Scalar
from .._solvers.method import Dense, Interval, Point, Trial
from .controller import Error

States = dict[str, PyTree]
"""What each part of a step carries to the next, by its name."""


class Taken(NamedTuple):
    """A step that the method has taken. A replayed one has only the first five fields."""

    start: Point
    step: Interval
    trial: Trial
    dense: Dense
    quadrature: Any  # Of the running integrals, if there are any.
    before: Any = None  # The point before the effect of any event or impulse at the start.
    wanted_end: Any = None  # Where the controller wanted it to end.
    recalled: Any = None  # What a replay of it needs.
    attempts: Scalar = 0  # Before this one.
    tangent: Array | None = None  # The polynomial of the stand-in tangent, for the past of a delay equation.

    def path(self) -> Callable[[Array], Packed]:
        """The state as a function of time."""
        interpolant = self.dense.interpolant(self.step, self.start.y, self.trial.stages)
        return lambda t: list(self.dense.evaluate(self.step, interpolant, t))


class Measured(NamedTuple):
    error: Error  # The largest so far.
    state: PyTree = None  # For `Norm.after`.
    nudge: PyTree = None  # For `Norm.nudged`. It is recorded.
    is_spare: Scalar = False  # Whether the attempt is not to count against `max_steps`.
    taken: Taken | None = None  # The attempt, if the norm has added to it.


class Part:
    """A part of a step that has a state. One that a solve does not need is left out of it."""

    name: str
    spare_steps = 0  # The most attempts that it adds to `max_steps`.

    def init(self, y0: Packed) -> PyTree:
        return None

    def result(self, state: Any) -> Scalar:
        """A `RESULTS` code. Any but success ends the solve."""
        return SUCCESS


class Norm(Part):
    def measure(self, state: Any, taken: Taken, error: Error) -> Measured:
        """`error` is the largest of the norms before this one."""
        raise NotImplementedError

    def after(self, measured: Any, taken: Taken, end: tuple[Array, Packed], accepted: Scalar) -> PyTree:
        """The state for the next attempt. `end` is the time and state at which this one ends if it is accepted."""
        return measured

    def nudged(self, y: Packed, nudge: Any) -> Packed:
        """The state from which the next step starts."""
        return y
