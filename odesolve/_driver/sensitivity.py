"""Where the derivative of a solve has a say in its steps. Here it has none; an adjoint supplies a subclass."""

from collections.abc import Callable
from typing import Any

from jax import Array

from .._control.controller import Error
from .._core.types import PyTree, Scalar
from .._loop.build import Heeding
from .._solvers.method import Method, Point, Trial
from .carry import Attempt, Carry

Replay = Callable[[Method, Point, Attempt, PyTree], Trial]
Aided = tuple[Attempt, PyTree]


class Sensitivity:
    has_knots = False
    first_blame: Scalar | None = None

    def next_knot(self, point: Point, t_end: Array) -> Array | None:
        """Where a table that is being differentiated next moves on to another row, or infinity."""
        return None

    def widen(self, error: Error, point: Point, attempt: Aided, trial: Trial, carry: Carry) -> tuple[Error, Any]:
        """The larger of the solution's `error` and the tangent's, and the `RESULTS` code that would be its fault."""
        return error, None

    def heeding(self, replay: Replay) -> Heeding | None:
        return None
