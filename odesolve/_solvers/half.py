"""An error estimate for any solver, by step doubling."""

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
from .method import Accuracy, Dense, Interval, Method, Trial, Work, total


def _middle(t0: Scalar, t1: Scalar) -> Scalar:
    return t0 + 0.5 * (t1 - t0)


def _halves(step: Interval) -> tuple[Interval, Interval]:
    middle = _middle(step.t0, step.t1)
    return step.part(step.t0, middle), step.part(middle, step.t1)._replace(after_jump=False)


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


class _HalvedDense(Dense):
    """Its stages are those of the first half, the state between the halves, and those of the second."""

    def __init__(self, inner: Dense) -> None:
        self.inner, self.evaluations = inner, 2 * inner.evaluations

    def completed(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        (early, late), (first, y, second) = _halves(step), stages
        return self.inner.completed(early, y0, first), y, self.inner.completed(late, y, second)

    def interpolant(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        (early, late), (first, y, second) = _halves(step), stages
        return self.inner.interpolant(early, y0, first), self.inner.interpolant(late, y, second)

    def evaluate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed:
        halves = _halves(step)
        values = (self.inner.evaluate(*pair, t) for pair in zip(halves, interpolant, strict=True))
        return select(t <= halves[0].t1, *values)

    def info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        (early, late), (first, y, second) = _halves(step), stages
        return {"first": self.inner.info(early, y0, y, first), "second": self.inner.info(late, y, y1, second)}


def _joined(first: Trial, second: Trial, whole: Trial) -> Trial:
    stages = first.stages, first.y1, second.stages
    return Trial(second.y1, second.memory, stages, increment(list(whole.y1), list(second.y1)))


class _HalfMethod(Method):
    def __init__(self, inner: Method) -> None:
        self.inner, self.dynamics, self.is_stiff = inner, inner.dynamics, inner.is_stiff
        self.dense = _HalvedDense(inner.dense)

    def init(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, Work]:
        return self.inner.init(first, y0, solver_state)

    def restart(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        return self.inner.restart(t, y, memory)

    def attempt(self, step: Interval, y0: Packed, memory: PyTree, cache: PyTree) -> Trial:
        early, late = _halves(step)
        whole, first = (self.inner.attempt(part, y0, memory, cache) for part in (step, early))
        second = self.inner.attempt(late, first.y1, first.memory, first.cache)
        trials = first, second, whole
        return _joined(*trials)._replace(
            work=total(*(trial.work for trial in trials)),
            cache=second.cache,
            retry=first.next_cache(False),
            choice=tuple(trial.choice for trial in trials),
            code=None if whole.code is None else first_code(*(trial.code for trial in trials)),
            near_stability_limit=whole.near_stability_limit,
        )

    def replay(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree) -> Trial:
        early, late = _halves(step)
        first = self.inner.replay(early, y0, memory, choice[0])
        second = self.inner.replay(late, first.y1, first.memory, choice[1])
        return _joined(first, second, self.inner.replay(step, y0, memory, choice[2]))

    def solver_state(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        return self.inner.solver_state(t, y, memory)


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

    def _bind(self, equation: Equation, accuracy: Accuracy) -> Method:
        if keeps(self, HalfSolver, "init", "step", "interpolation_cls"):
            return _HalfMethod(self.solver._bind(equation, accuracy))
        return super()._bind(equation, accuracy)

    def _takes_mass_matrix(self) -> bool:
        return self.solver._takes_mass_matrix()
