"""An error estimate for any solver, by step doubling."""

import copy
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.checks import require_instance
from .._core.overrides import keeps
from .._core.results import code_of, first_code, result_of
from .._core.trees import select
from .._core.types import Packed, PyTree, Scalar
from .._paths.local import AbstractLocalInterpolation
from .._paths.path import increment
from .._terms.base import brownian_paths
from .._terms.equation import Equation
from .base import AbstractAdaptiveSolver, AbstractSolver, AbstractWrappedSolver
from .stepper import Accuracy, Interval, Stepper, Taken, Trial


def _middle(t0: Scalar, t1: Scalar) -> Scalar:
    return t0 + 0.5 * (t1 - t0)


def _halves(step: Interval) -> tuple[Interval, Interval]:
    middle = _middle(step.t0, step.t1)
    return step._replace(t1=middle), step._replace(t0=middle, after_jump=False)


class _Halves(AbstractLocalInterpolation):
    t0: Scalar
    t1: Scalar
    first: AbstractLocalInterpolation
    second: AbstractLocalInterpolation

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True) -> PyTree:
        if t1 is not None:
            return increment(self.evaluate(t0, left=left), self.evaluate(t1, left=left))
        early = abs(t0 - self.t0) <= abs(self.t1 - t0)
        return select(early, self.first.evaluate(t0, left=left), self.second.evaluate(t0, left=left))


class _HalvesOf(eqx.Module):
    """The `interpolation_cls` that joins the interpolants of the two half steps."""

    inner: Callable[..., AbstractLocalInterpolation] = eqx.field(static=True)

    def __call__(self, *, t0: Scalar, t1: Scalar, first: PyTree, second: PyTree) -> _Halves:
        middle = _middle(t0, t1)
        return _Halves(t0, t1, self.inner(t0=t0, t1=middle, **first), self.inner(t0=middle, t1=t1, **second))


class _HalfStepper(Stepper):
    """Its stages are those of the first half, the state between the halves, and those of the second."""

    def __init__(self, inner: Stepper) -> None:
        self.inner, self.equation, self.dense_evaluations = inner, inner.equation, 2 * inner.dense_evaluations
        self.counters, self.is_constrained = inner.counters, inner.is_constrained
        self.is_stiff, self.needs_restart = inner.is_stiff, inner.needs_restart

    def restart(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        return self.inner.restart(t, y, memory)

    def consistent(self, t: Scalar, y: Packed) -> tuple[Packed, Scalar]:
        return self.inner.consistent(t, y)

    def inspect(self, t: Scalar, y: Packed) -> Scalar | None:
        return self.inner.inspect(t, y)

    def start(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, int]:
        return self.inner.start(first, y0, solver_state)

    def attempt(self, step: Interval, y0: Packed, memory: PyTree, cache: PyTree) -> Trial:
        early, late = _halves(step)
        whole, first = (self.inner.attempt(part, y0, memory, cache) for part in (step, early))
        between = self.inner.commit(first, True, cache)
        second = self.inner.attempt(late, first.taken.y1, first.taken.memory, between)
        trials = (first, second, whole)
        return Trial(
            self._joined(first.taken, second.taken),
            increment(list(whole.taken.y1), list(second.taken.y1)),
            (self.inner.commit(second, True, between), self.inner.commit(first, False, cache), whole),
            sum(trial.evaluations for trial in trials),
            None if whole.code is None else first_code(*(trial.code for trial in trials)),
            (first.choice, second.choice, whole.choice),
            tuple(map(sum, zip(*(trial.counts for trial in trials), strict=True))),
        )

    def commit(self, trial: Trial, accepted: Scalar, cache: PyTree) -> PyTree:
        return select(accepted, *trial.cache[:2])

    def near_stability_limit(self, trial: Trial) -> Callable[[], Scalar] | None:
        return self.inner.near_stability_limit(trial.cache[2])

    def _joined(self, first: Taken, second: Taken) -> Taken:
        return second._replace(stages=(first.stages, first.y1, second.stages))

    def replay(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree) -> Taken:
        early, late = _halves(step)
        first = self.inner.replay(early, y0, memory, choice[0])
        return self._joined(first, self.inner.replay(late, first.y1, first.memory, choice[1]))

    def estimate(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree) -> tuple[Taken, Packed]:
        taken = self.replay(step, y0, memory, choice)
        return taken, increment(list(self.inner.replay(step, y0, memory, choice[2]).y1), list(taken.y1))

    def densify(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        (early, late), (first, y, second) = _halves(step), stages
        return self.inner.densify(early, y0, first), y, self.inner.densify(late, y, second)

    def interpolant(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        (early, late), (first, y, second) = _halves(step), stages
        return self.inner.interpolant(early, y0, first), self.inner.interpolant(late, y, second)

    def interpolate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed:
        halves = _halves(step)
        return select(
            t <= halves[0].t1, *(self.inner.interpolate(*pair, t) for pair in zip(halves, interpolant, strict=True))
        )

    def dense_info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        (early, late), (first, y, second) = _halves(step), stages
        return {
            "first": self.inner.dense_info(early, y0, y, first),
            "second": self.inner.dense_info(late, y, y1, second),
        }

    def solver_state(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        return self.inner.solver_state(t, y, memory)

    def with_fixed_mass(self) -> Stepper:
        fixed = copy.copy(self)
        fixed.inner = self.inner.with_fixed_mass()
        return fixed

    def rate(self, t: Scalar, y: Packed) -> Packed:
        return self.inner.rate(t, y)


class HalfSolver(AbstractAdaptiveSolver, AbstractWrappedSolver):
    """Take two half steps with `solver`, and estimate the error from their difference to one whole step.

    Choose it to make a solver adaptive that has no error estimate. It costs three of that solver's steps.

    Example:
        >>> from odesolve import SSPRK33, HalfSolver, ODETerm, PIDController, diffeqsolve
        >>> term, controller = ODETerm(lambda t, y, args: -y), PIDController(rtol=1e-6, atol=1e-6)
        >>> solution = diffeqsolve(term, HalfSolver(SSPRK33()), 0, 1, None, 1.0, stepsize_controller=controller)
        >>> round(float(solution.ys[0]), 4)
        0.3679
    """

    solver: AbstractSolver

    def __check_init__(self) -> None:
        require_instance("solver", self.solver, AbstractSolver, "Euler()")

    @property
    def term_structure(self) -> PyTree:
        return self.solver.term_structure

    @property
    def interpolation_cls(self) -> Callable[..., AbstractLocalInterpolation]:  # type: ignore[override]
        return _HalvesOf(self.solver.interpolation_cls)

    @property
    def term_compatible_contr_kwargs(self) -> PyTree:
        return self.solver.term_compatible_contr_kwargs

    def order(self, terms: PyTree) -> int | None:
        return self.solver.order(terms)

    def strong_order(self, terms: PyTree) -> Scalar | None:
        return self.solver.strong_order(terms)

    def error_order(self, terms: PyTree) -> Scalar | None:
        if brownian_paths(terms):
            return super().error_order(terms)
        order = self.order(terms)
        return None if order is None else order + 1

    def init(self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        return self.solver.init(terms, t0, t1, y0, args)

    def step(
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, solver_state: PyTree, made_jump: Scalar
    ) -> tuple[PyTree, PyTree, dict[str, PyTree], PyTree, Any]:
        middle = _middle(t0, t1)
        y, _, first, between, early = self.solver.step(terms, t0, middle, y0, args, solver_state, made_jump)
        y1, _, second, state, late = self.solver.step(terms, middle, t1, y, args, between, False)
        coarse, _, _, _, whole = self.solver.step(terms, t0, t1, y0, args, solver_state, made_jump)
        result = result_of(first_code(*map(code_of, (early, late, whole))))
        return y1, jax.tree.map(jnp.abs, increment(coarse, y1)), {"first": first, "second": second}, state, result

    def func(self, terms: PyTree, t0: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        return self.solver.func(terms, t0, y0, args)

    def _stepper(self, equation: Equation, accuracy: Accuracy) -> Stepper:
        if keeps(self, HalfSolver, "init", "step", "interpolation_cls"):
            return _HalfStepper(self.solver._stepper(equation, accuracy))
        return super()._stepper(equation, accuracy)

    def _takes_mass_matrix(self) -> bool:
        return self.solver._takes_mass_matrix()
