"""Rosenbrock methods, in the variables of Hairer and Wanner, Solving ODEs II (1996), section IV.7."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.trees import cast, stop_gradient, write_row
from ..._core.types import Packed, PyTree, Scalar
from ..._linalg.choice import LinearAlgebra
from ..._linalg.implicit import root_of
from ..._linalg.newton import Tally
from ..._linalg.pencil import Effort
from ..._system.system import System
from ..._terms.equation import Equation
from ..._tracing.flow import fold, when
from ..method import Accuracy, Interval, Trial, Work
from ..tableau import numbers, read_method
from .base import Cache, PolynomialDense, StiffMethod, mix, node_times


@dataclass(frozen=True, eq=False)
class RosenbrockTableau:
    order: int
    error_order: int
    gamma: float
    a: np.ndarray
    coupling: np.ndarray
    c: np.ndarray
    d: np.ndarray
    m: np.ndarray
    m_error: np.ndarray
    dense: np.ndarray  # A row of weights for each of θ, θ², …

    @classmethod
    def load(cls, name: str) -> "RosenbrockTableau":
        data = read_method(name)
        a, coupling, c, d, m, m_error = (numbers(data[key]) for key in ("a", "C", "c", "d", "m", "m_error"))
        bumps = numbers(data["dense"]["H"])  # Row r multiplies θʳ (1 − θ).
        dense = np.vstack([bumps, 0 * m]) - np.vstack([-m, bumps])
        error_order = min(data["order"], data["embedded_order"]) + 1
        return cls(data["order"], error_order, float(numbers(data["gamma"])), a, coupling, c, d, m, m_error, dense)


class _Linear(NamedTuple):
    """The equation (M − τJ) u = right, with the factors of its matrix."""

    system: System
    jacobian: PyTree
    tau: Array
    factors: PyTree
    right: Array


def _residual(u: Array, linear: _Linear) -> Array:
    return linear.system.mass_times(u) - linear.tau * linear.system.times(linear.jacobian, u) - linear.right


def _solve(u: Array, linear: _Linear, b: Array) -> Array:
    return linear.system.solve_differentiably(linear.jacobian, linear.tau, linear.factors, b)


class RosenbrockMethod(StiffMethod):
    """The Jacobian is part of the formula, so it is new in each step, and is differentiated with the rest."""

    needs_exact_derivatives = True
    lifetime = 1
    usage = 8, 1, 1

    def __init__(self, solver: Any, tableau: RosenbrockTableau, equation: Equation, accuracy: Accuracy) -> None:
        super().__init__(equation, accuracy, LinearAlgebra(solver.linear_solver, solver.preconditioner))
        self.require_ode(solver)
        self.tableau, self.error_order = tableau, tableau.error_order
        self.dense = PolynomialDense(self.flat, tableau.dense)

    @property
    def _effort(self) -> Effort:
        return self.effort(1e-4)  # No iteration follows to correct what a linear solve leaves.

    def factors(self, system: System, jacobian: PyTree, tau: Array) -> None:
        return None

    def init(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, Work]:
        return None, self.first_cache(first.t0, self.flat.ravel(y0)), self.work(0)

    def _take(self, system: System, step: Interval, y0: Array, solve: Callable[[Array], Array]) -> Trial:
        """Each stage's equation is multiplied by γh, which leaves it valid for a step of no length."""
        tableau, h = self.tableau, self.length(step)
        f_t = system.time_derivative(step.t0, y0, h)

        def next_stage(stages: Array, row: tuple[Array, ...]) -> Array:
            i, t, a, coupling, d = row
            slope = system(t, y0 + mix(a, stages[:-1]))
            slope = slope if f_t is None else slope + d * h * f_t
            return write_row(
                stages, i, solve(tableau.gamma * (h * slope + system.mass_times(mix(coupling, stages[:-1]))))
            )

        weights = (np.asarray(x, y0.dtype) for x in (tableau.a[:, :-1], tableau.coupling[:, :-1], tableau.d))
        rows = np.arange(len(tableau.c), dtype=np.int32), node_times(step, tableau.c), *weights
        stages = fold(next_stage, jnp.zeros((len(tableau.c), len(y0)), y0.dtype), rows)
        y1, error = y0 + mix(tableau.m, stages), mix(tableau.m_error, stages)
        return Trial(self.flat.unravel(y1), None, stages, self.flat.unravel(error))

    def solved(self, step: Interval, y0: Packed, memory: PyTree, cache: Cache) -> Trial:
        system, y, h, reuse = self.system, self.flat.ravel(y0), self.length(step), self.resumed(step, cache).reuse
        outdated = reuse.age >= 1
        jacobian = when(outdated, lambda _: system.jacobian(step.t0, y), reuse.jacobian)
        factors = system.factor(jacobian, self.tableau.gamma * h)

        def solve(right: Array) -> Array:
            return system.solve(factors, right, self._effort)

        trial = self._take(system, step, y, solve)
        error = mix(self.tableau.m_error, trial.stages)
        error = self.with_dense_error(error, step, y0, trial.stages, solve, self.tableau.gamma)
        new = cache._replace(reuse=reuse._replace(jacobian=jacobian, age=jnp.zeros_like(reuse.age)), length=h)
        evaluations: Scalar = len(self.tableau.c) + self.defect_evaluations + system.evaluations_per_time_derivative
        return self.attempted(trial, error, new, self.work(evaluations, Tally(cast(outdated, np.int32), np.int32(1))))

    def replay(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree) -> Trial:
        system, y, tau = self.system.for_derivatives(), self.flat.ravel(y0), self.tableau.gamma * self.length(step)
        jacobian, frozen = system.jacobian(step.t0, y), system.frozen()
        factors = frozen.factor(*stop_gradient((jacobian, tau)))

        def solve(right: Array) -> Array:
            u = frozen.solve(factors, stop_gradient(right), self._effort)
            return root_of(_residual, _solve, u, _Linear(system, jacobian, tau, factors, right))

        return self._take(system, step, y, solve)
