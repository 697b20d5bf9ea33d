"""The public solver protocol, which users subclass and call by hand."""

import abc
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax

from .._core.types import PyTree, Scalar
from .._paths.local import AbstractLocalInterpolation
from .._terms.equation import Equation
from .stepper import ErrorNorm, ProtocolStepper, Stepper

SolverState = TypeVar("SolverState")


class AbstractSolver(eqx.Module, Generic[SolverState]):
    """A method for one step.

    A subclass sets `term_structure`, a pytree of the term classes that it takes, and `interpolation_cls`, which
    is called as `interpolation_cls(t0=t0, t1=t1, **dense_info)`. Within `diffeqsolve`, its time always increases:
    the terms that it receives undo the sign in a backward solve.
    """

    term_structure: eqx.AbstractClassVar[PyTree]
    interpolation_cls: eqx.AbstractClassVar[Callable[..., AbstractLocalInterpolation]]

    @property
    def term_compatible_contr_kwargs(self) -> PyTree:
        """The keyword arguments that the solver passes to each term's `contr`."""
        return jax.tree.map(lambda _: {}, self.term_structure)

    def order(self, terms: PyTree) -> int | None:
        """The order of convergence on an ODE."""
        return None

    def strong_order(self, terms: PyTree) -> Scalar | None:
        """The strong order of convergence on an SDE."""
        return None

    def error_order(self, terms: PyTree) -> Scalar | None:
        """The power of the step size at which the error estimate shrinks."""
        return self.order(terms)

    @abc.abstractmethod
    def init(self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree) -> SolverState:
        """The solver's state before a first step from `t0` to `t1`."""

    @abc.abstractmethod
    def step(
        self,
        terms: PyTree,
        t0: Scalar,
        t1: Scalar,
        y0: PyTree,
        args: PyTree,
        solver_state: SolverState,
        made_jump: Scalar,
    ) -> tuple[PyTree, PyTree | None, dict[str, PyTree], SolverState, Any]:
        """Step from `t0` to `t1`; `made_jump` says that the field is discontinuous at `t0`.

        Returns:
            `y1`, its error estimate or `None`, the `dense_info`, the new state, and a `RESULTS` member.
        """

    @abc.abstractmethod
    def func(self, terms: PyTree, t0: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        """The vector field, from which a controller can choose the first step."""

    def _stepper(self, equation: Equation, norm: ErrorNorm) -> Stepper:
        """How the driver steps. A built-in solver goes round `step`, unless a subclass has overridden it."""
        return ProtocolStepper(self, equation)


class AbstractAdaptiveSolver(AbstractSolver[SolverState]):
    """A solver whose `step` gives an error estimate."""


class AbstractItoSolver(AbstractSolver[SolverState]):
    """A solver that converges to the Itô solution of an SDE."""


class AbstractStratonovichSolver(AbstractSolver[SolverState]):
    """A solver that converges to the Stratonovich solution of an SDE."""


class AbstractWrappedSolver(AbstractSolver[SolverState]):
    """A solver that is built on another, `solver`."""

    solver: eqx.AbstractVar[AbstractSolver]
