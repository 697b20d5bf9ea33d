"""Where the derivative of a solve has a say in its steps. Here it has none; an adjoint supplies a subclass."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from .._control.controller import Error
from .._core.trees import zeros_like
from .._core.types import Packed, Scalar
from .._loop.build import Heeding
from .._loop.program import Recalled
from .._solvers.method import Method, Point, Trial
from .carry import Carry


class Replayed(NamedTuple):
    end: Point
    error: Packed
    error_of_integrals: Packed
    coefficients: Array | None  # Of its row in the past of a delay equation.


Replay = Callable[[Method, Point, Recalled], Replayed]
"""The choice that it recalls is an `Attempt`."""


class Sensitivity:
    has_knots = False
    first_blame: Scalar | None = None

    def next_knot(self, point: Point, t_end: Array) -> Array | None:
        """Where a table that is being differentiated next moves on to another row, or infinity."""
        return None

    def widen(
        self, error: Error, point: Point, recalled: Recalled, trial: Trial, carry: Carry
    ) -> tuple[Error, Any, Any]:
        """The larger of the solution's `error` and the tangent's, and the `RESULTS` code that would be its fault.

        In a delay equation, also the tangent's row for the past.
        """
        return error, None, recalled.past and zeros_like(trial.stages.coefficients)

    def heeding(self, replay: Replay) -> Heeding | None:
        return None
