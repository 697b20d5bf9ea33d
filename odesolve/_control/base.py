"""The public protocol of step size controllers."""

import abc
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import equinox as eqx

from .._core.conditions import Condition
from .._core.layout import Layout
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

    # The rest tells the driver what it may assume. The defaults hold for any controller.

    def _conditions(self, t0: Scalar, t1: Scalar, y0: PyTree) -> Iterable[Condition]:
        """What must hold of the controller's values, in true time."""
        return ()

    def _on_packed(self, layout: Layout, y0: PyTree) -> "AbstractStepSizeController | None":
        """An equivalent controller for packed states, if there is one."""
        return None

    def _resume(self, fresh: ControllerState, passed: ControllerState) -> ControllerState:
        """The state to start from, given `init`'s and the one that the user passed."""
        return passed

    def _may_jump(self) -> bool:
        return True

    def _horizon(self, start: Scalar) -> Scalar | None:
        """The last time before the first known jump after `start`, with that jump's derivative."""
        return None

    def _shortest(self) -> Scalar | None:
        return None

    def _rejects_nan(self) -> bool:
        """Whether it is sure to reject a step whose error has a NaN."""
        return False

    def _lands_exactly(self) -> bool:
        """Whether a step that ends a rounding error short of `t1` is meant to."""
        return False

    def _end_source(self, t0: Scalar, start: Scalar, end: Scalar, dt0: Scalar, index: Scalar) -> Scalar:
        """An expression with the derivative that `end` has, for accepted step `index` of a solve from `t0`."""
        return start


class AbstractAdaptiveStepSizeController(AbstractStepSizeController[ControllerState, Any]):
    """A controller that holds the error to tolerances, which solvers may also read."""

    rtol: eqx.AbstractVar[PyTree]
    atol: eqx.AbstractVar[PyTree]
    norm: eqx.AbstractVar[Norm]
