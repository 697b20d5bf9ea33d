"""Where the derivative of a solve has a say in its steps. Here it has none; an adjoint supplies a subclass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from .._control.controller import Error
from .._core.results import RESULTS, code_of, is_okay, result_of
from .._core.trees import cast, zeros_like
from .._core.types import Packed, PyTree, Scalar
from .._loop.build import Heeding
from .._loop.program import Recalled
from .._solvers.method import Method, Point, Trial


class Replayed(NamedTuple):
    end: Point
    error: Packed
    error_of_integrals: Packed
    coefficients: Array | None  # Of its row in the past of a delay equation.
    stages: PyTree = None  # Those of an explicit method that may give way to a stiff one.


Replay = Callable[[Method, Point, Recalled], Replayed]
"""The choice that it recalls is an `Attempt`."""


class Standing(NamedTuple):
    """What the derivative has cost the solve so far."""

    held_down: Scalar  # Attempts that were shorter than the solution needed.
    is_singular: Scalar  # Whether it had a large error that no shorter step could mend.

    def is_to_blame(self, code: Scalar, attempts: Scalar) -> Scalar:
        """Whether a solve that ended with this `RESULTS` code has failed because of its derivative."""
        ran_out = (code == code_of(RESULTS.max_steps_reached)) & (self.held_down >= cast(attempts // 2, np.int32))
        return (ran_out & (self.held_down > 0)) | (self.is_singular & is_okay(result_of(code)))


class Judged(NamedTuple):
    error: Error  # The larger of the solution's and the derivative's.
    standing: Standing | None
    is_stiff: Scalar  # Whether the derivative's stability limits the step.
    row: Array | None  # The stand-in tangent's row for the past of a delay equation.


class Sensitivity:
    has_knots = False
    spare_steps = 0  # How many more than `max_steps` a differentiated solve may take.

    def init(self) -> Standing | None:
        return None

    def next_knot(self, point: Point, t_end: Array) -> Array | None:
        """Where a table that is being differentiated next moves on to another row, or infinity."""
        return None

    def widen(self, error: Error, point: Point, recalled: Recalled, trial: Trial, attempts: Scalar) -> Judged:
        """`error` is the solution's, in an attempt that follows so many others."""
        return Judged(error, self.init(), False, recalled.past and zeros_like(trial.stages.coefficients))

    def is_spare(self, before: Any, after: Any) -> Scalar:
        """Whether the attempt between two standings is not to count against `max_steps`."""
        if not self.spare_steps:
            return False
        return (after.held_down > before.held_down) & (before.held_down < self.spare_steps)

    def heeding(self, replay: Replay) -> Heeding | None:
        return None
