"""The public protocol of step size controllers."""

import abc
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import equinox as eqx

from .._core.conditions import Condition
from .._core.types import Norm, PyTree, Scalar

ControllerState = TypeVar("ControllerState")
FirstStep = TypeVar("FirstStep")

Adapted = tuple[Scalar, Scalar, Scalar, Scalar, Any, Any]


class AbstractStepSizeController(eqx.Module, Generic[ControllerState, FirstStep]):
    """Decides whether to keep a step, and where the next one ends.

    Within `diffeqsolve` its time always increases: in a backward solve it sees `-t`, after a call of `wrap(-1)`.
    Its choices are held fixed when a solve is differentiated.
    """

    @abc.abstractmethod
    def wrap(self, direction: Scalar) -> "AbstractStepSizeController":
        """The controller with any times that it holds multiplied by `direction`, 1 or -1."""

    @abc.abstractmethod
    def init(
        self,
        terms: PyTree,
        t0: Scalar,
        t1: Scalar,
        y0: PyTree,
        dt0: FirstStep,
        args: PyTree,
        func: Callable[..., PyTree],
        error_order: Scalar | None,
    ) -> tuple[Scalar, ControllerState]:
        """The end of the first step, and the controller's state. `func(terms, t, y, args)` is the vector field."""

    @abc.abstractmethod
    def adapt_step_size(
        self,
        t0: Scalar,
        t1: Scalar,
        y0: PyTree,
        y1_candidate: PyTree,
        args: PyTree,
        y_error: PyTree | None,
        error_order: Scalar | None,
        controller_state: ControllerState,
    ) -> Adapted:
        """Judge the step from `t0` to `t1`.

        Returns:
            Whether to keep it, the next step's start and end, whether that start follows a jump in the
            field, the new state, and a `RESULTS` member.
        """

    def _conditions(self, t0: Scalar, t1: Scalar, y0: PyTree) -> Iterable[Condition]:
        """What must hold of the controller's values, in true time."""
        return ()


class AbstractAdaptiveStepSizeController(AbstractStepSizeController[ControllerState, Any]):
    """A controller that holds the error to tolerances, which solvers may also read."""

    rtol: eqx.AbstractVar[PyTree]
    atol: eqx.AbstractVar[PyTree]
    norm: eqx.AbstractVar[Norm]
