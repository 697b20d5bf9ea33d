"""The public protocol of adjoints."""

import abc
from typing import Any

import equinox as eqx
from jax.tree_util import Partial

from .._core.types import PyTree, Scalar
from .._driver.problem import Integrate, Outcome, Problem
from .._driver.progress import NoProgressMeter

# The keywords of `loop` that are fields of a `Problem`, and their names there.
_FIELDS = {name: name for name in ("args", "terms", "solver", "event", "saveat", "t0", "t1", "dt0", "max_steps")} | {
    "stepsize_controller": "controller",
    "progress_meter": "progress_meter",
}


class AbstractAdjoint(eqx.Module):
    """How a solve is differentiated. A subclass defines `loop`, and passes the work on to a built-in adjoint's.

    Example:
        >>> import jax
        >>> import odesolve
        >>> class FixedArgs(odesolve.AbstractAdjoint):
        ...     def loop(self, *, args, **others):
        ...         return odesolve.RecursiveCheckpointAdjoint().loop(args=jax.lax.stop_gradient(args), **others)
        >>> def final(rate):
        ...     term = odesolve.ODETerm(lambda t, y, rate: rate * y)
        ...     return odesolve.diffeqsolve(term, odesolve.Euler(), 0, 1, 0.5, 1.0, rate, adjoint=FixedArgs()).ys[0]
        >>> float(jax.grad(final)(1.0))
        0.0
    """

    @abc.abstractmethod
    def loop(
        self,
        *,
        args: PyTree,
        terms: PyTree,
        solver: Any,
        stepsize_controller: Any,
        event: Any,
        saveat: Any,
        t0: Scalar,
        t1: Scalar,
        dt0: Scalar | None,
        max_steps: int | None,
        throw: bool,
        init_state: PyTree,
        passed_solver_state: bool,
        passed_controller_state: bool,
        progress_meter: Any,
    ) -> tuple[PyTree, dict[str, Any]]:
        """Run the solve, and return its final state and any further `stats`. Both states are opaque pytrees."""


class AbstractBuiltInAdjoint(AbstractAdjoint):
    @abc.abstractmethod
    def _solve(self, integrate: Integrate, problem: Problem, throw: bool) -> Outcome: ...

    def loop(self, *, init_state: PyTree, throw: bool, **others: Any) -> tuple[PyTree, dict[str, Any]]:
        integrate, rest = init_state
        if type(others["progress_meter"]) is NoProgressMeter:
            others["progress_meter"] = None
        return self._solve(integrate, rest._replace(**{_FIELDS[name]: others[name] for name in _FIELDS}), throw), {}


def solve_with(adjoint: AbstractAdjoint, integrate: Integrate, problem: Problem, throw: bool) -> tuple[Outcome, Any]:
    rest = problem._replace(**dict.fromkeys(_FIELDS.values()))  # type: ignore[arg-type]
    problem = problem._replace(progress_meter=problem.progress_meter or NoProgressMeter())
    return adjoint.loop(
        **{name: getattr(problem, field) for name, field in _FIELDS.items()},
        throw=throw,
        init_state=(Partial(integrate), rest),
        passed_solver_state=problem.resume.solver_state is not None,
        passed_controller_state=problem.resume.controller_state is not None,
    )
