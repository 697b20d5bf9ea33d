"""Derivatives of a steady state, by the implicit function theorem."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import lineax as lx

from .._core.checks import require_instance
from .._driver.integrator import Integrator
from .._driver.problem import Integrate, Outcome, Problem
from .._driver.saveat import SaveAt, is_sub
from .._driver.systems import system_of
from .._linalg.choice import LinearAlgebra
from .._linalg.lineax import is_iterative
from .._system.steady.derivative import Settling, settled
from .._terms.lifting import has_steady_states
from .._tracing.flow import frozen
from .base import AbstractBuiltInAdjoint
from .sensitivity import controlled


def _as_set(tags: Any) -> frozenset[object]:
    return frozenset(tags) if isinstance(tags, Iterable) else frozenset([tags])


class ImplicitAdjoint(AbstractBuiltInAdjoint):
    """Differentiate the equation f(y) = 0 that the final state satisfies, and none of the steps that led there.

    Choose it for a Diffrax program that solves to a steady state; `steady_state` does more. Conserved totals keep
    their derivative in `y0`. Where the equation does not give the derivative, the steps are differentiated after all:
    far from a steady state, where the state depends on the path, with delays or noise, and if `saveat` asks for
    more than the two ends.

    Args:
        linear_solver: The Lineax solver for ∂f/∂y. An iterative one needs no matrix.
        tags: Lineax tags that describe ∂f/∂y.

    Example:
        >>> import jax
        >>> from odesolve import Event, ImplicitAdjoint, ODETerm, Tsit5, diffeqsolve, steady_state_event
        >>> def level(rate):
        ...     term, event = ODETerm(lambda t, y, rate: 1 - rate * y), Event(steady_state_event(0, 1e-5))
        ...     return diffeqsolve(term, Tsit5(), 0, 100, 0.1, 0.0, rate, event=event, adjoint=ImplicitAdjoint()).ys[0]
        >>> round(float(jax.grad(level)(2.0)), 3)
        -0.25
    """

    linear_solver: lx.AbstractLinearSolver = lx.AutoLinearSolver(well_posed=None)
    tags: frozenset[object] = eqx.field(default=frozenset(), converter=_as_set, static=True)

    def __check_init__(self) -> None:
        require_instance("linear_solver", self.linear_solver, lx.AbstractLinearSolver, "lineax.LU()")

    def _algebra(self) -> LinearAlgebra | None:
        """A solver that relies on `tags` need not suit M − hJ. Ours of the same kind stands in for it."""
        if isinstance(self.linear_solver, lx.AutoLinearSolver):
            return None
        if not self.tags:
            return LinearAlgebra(self.linear_solver)
        return LinearAlgebra(preconditioner=lambda *given: given[-1]) if is_iterative(self.linear_solver) else None

    def _solve(self, integrate: Integrate, problem: Problem, throw: bool) -> Outcome:
        has_effects = bool(problem.event and jax.tree.leaves(problem.event.effect))
        if has_effects or not (_saves_only_the_end(problem.saveat) and has_steady_states(problem.terms)):
            return integrate(problem._replace(sensitivity=controlled), None)
        integrator = Integrator(problem)
        state = frozen(lambda: integrator.advance(integrator.init())._replace(rows=None))
        flat, system = system_of(integrator.driver.method.dynamics, integrator.accuracy, self._algebra())
        path, start = integrator.path(problem.t1, controlled), flat.ravel(integrator.y0)
        y = settled(flat.ravel(state.point.y), Settling(system, state.point.t, start, True, path))
        return integrator.finish(state._replace(point=state.point._replace(y=list(flat.unravel(y)))), is_settled=True)


def _saves_only_the_end(saveat: SaveAt) -> bool:
    subs = jax.tree.leaves(saveat.subs, is_leaf=is_sub)
    is_more = saveat.dense or saveat.solver_state or saveat.integrand is not None
    return not is_more and not any(sub.steps or sub.ts is not None for sub in subs)
