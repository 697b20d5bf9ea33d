"""Adjoints that differentiate the solver's own steps."""

import equinox as eqx

from .._core.checks import optional_count
from .._driver.problem import Integrate, Outcome, Problem
from .base import AbstractBuiltInAdjoint
from .sensitivity import controlled


class RecursiveCheckpointAdjoint(AbstractBuiltInAdjoint):
    """The exact derivative of the accepted steps, in forward and reverse mode and at any order. The default.

    Args:
        checkpoints: How many states reverse mode keeps; it recomputes the others. This trades memory for time
            and never changes the result. The default is at least √(2 `max_steps`), and every step for a small state.
        control_sensitivities: Whether adaptive steps are also kept short enough for the derivative. Turn it off only
            if a differentiated solve must take the very steps of a plain one.

    Example:
        >>> import jax
        >>> from odesolve import ODETerm, Tsit5, diffeqsolve
        >>> def final(rate):
        ...     return diffeqsolve(ODETerm(lambda t, y, rate: rate * y), Tsit5(), 0, 2, 0.1, 1.0, rate).ys[0]
        >>> round(float(jax.grad(final)(0.0)), 3), round(float(jax.hessian(final)(0.0)), 3)
        (2.0, 4.0)
    """

    checkpoints: int | None = None
    control_sensitivities: bool = eqx.field(default=True, kw_only=True)

    def __check_init__(self) -> None:
        optional_count("checkpoints", self.checkpoints, 1)

    def _solve(self, integrate: Integrate, problem: Problem, throw: bool) -> Outcome:
        problem = problem._replace(sensitivity=controlled) if self.control_sensitivities else problem
        return integrate(problem, optional_count("checkpoints", self.checkpoints, 1))


class _AbstractAlias(AbstractBuiltInAdjoint):
    def _solve(self, integrate: Integrate, problem: Problem, throw: bool) -> Outcome:
        return integrate(problem._replace(sensitivity=controlled), None)


class ForwardMode(_AbstractAlias):
    """For programs written on Diffrax. It is the default adjoint, whose forward mode keeps no checkpoints."""


class DirectAdjoint(_AbstractAlias):
    """For programs written on Diffrax. It is the default adjoint, which serves both modes."""
