"""What an SDE asks of the other arguments of a solve."""

import warnings
from collections.abc import Iterator

import numpy as np

from .._control.base import AbstractAdaptiveStepSizeController
from .._control.fixed import ConstantStepSize, StepTo
from .._core.conditions import Condition
from .._core.errors import InputError
from .._core.kinds import is_traced
from .._core.types import PyTree
from .._driver.problem import Problem
from .._paths.brownian import UnsafeBrownianPath, VirtualBrownianTree
from .._solvers.base import AbstractItoSolver, AbstractSolver, AbstractStratonovichSolver
from .._solvers.euler import Euler
from .._solvers.stochastic.milstein import EulerHeun, ItoMilstein, StratonovichMilstein
from .._terms.base import MultiTerm, ODETerm, brownian_paths, is_term

_CALLER = 4  # Of `diffeqsolve`, from a warning here.


def summed_if_paired(terms: PyTree, solver: AbstractSolver) -> PyTree:
    """Diffrax still takes `(drift, diffusion)` for its oldest SDE solvers."""
    is_pair = type(terms) is tuple and len(terms) == 2 and isinstance(terms[0], ODETerm) and is_term(terms[1])
    if not (is_pair and isinstance(solver, (EulerHeun, ItoMilstein, StratonovichMilstein))):
        return terms
    warnings.warn("`terms=(drift, diffusion)` is deprecated. Use `MultiTerm(drift, diffusion)`.", stacklevel=_CALLER)
    return MultiTerm(*terms)


def check_noise(problem: Problem) -> list[Condition]:
    """Raise or warn for what cannot converge, and return what must hold of the times."""
    paths, name = brownian_paths(problem.terms), type(problem.solver).__name__
    if not paths:
        return []
    if isinstance(problem.controller, AbstractAdaptiveStepSizeController):
        if isinstance(problem.solver, Euler):
            raise InputError(
                "With adaptive steps, `Euler` need not converge to the solution of an SDE. Use constant steps, or "
                "`HalfSolver(ItoMilstein())`."
            )
        if any(isinstance(path, UnsafeBrownianPath) for path in paths):
            raise InputError("`UnsafeBrownianPath` cannot be used with adaptive steps. Use `VirtualBrownianTree`.")
    if not isinstance(problem.solver, (AbstractItoSolver, AbstractStratonovichSolver)):
        warnings.warn(
            f"`{name}` is not marked as converging to either the Itô or the Stratonovich solution of an SDE. `Euler` "
            "gives the first and `Heun` the second.",
            stacklevel=_CALLER,
        )
    trees = [path for path in paths if isinstance(path, VirtualBrownianTree)]
    return [condition for tree in trees for condition in _tree_conditions(tree, problem)]


def _tree_conditions(tree: VirtualBrownianTree, problem: Problem) -> Iterator[Condition]:
    yield tree._is_valid()
    # An event may stop the solve before it leaves the tree.
    yield tree._covers(problem.t0, problem.t1 if problem.event is None else problem.t0)
    controller = problem.controller
    given = controller.ts if isinstance(controller, StepTo) else problem.dt0
    if (
        not isinstance(controller, ConstantStepSize | StepTo)
        or given is None
        or is_traced(given, tree.t1, tree.t0, tree.tol)
    ):
        return
    step = np.median(abs(np.diff(given))) if np.ndim(given) else abs(given)
    if 0 < step < tree.resolution:
        raise InputError(
            f"Steps of {step:.3g} are too short for a `VirtualBrownianTree` with `tol={tree.tol:.3g}`: their noise "
            "would be too weak. Lower `tol` to about the step."
        )
