"""Explicit Runge–Kutta methods: their steps and their dense output."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.direction import directed
from .._core.results import RESULTS
from .._core.trees import cast, scale
from .._core.types import Packed, PyTree, Scalar
from .._native.readiness import may_be_native
from .._native.translate import instructions
from .._paths.local import AbstractFractionInterpolation, fraction
from .._terms.dynamics import Dynamics
from .._terms.equation import Equation
from .._tracing.flow import branch
from .adapter import PublicDense
from .method import EVALUATIONS, Dense, ErrorNorm, Interval, Method, Trial, Work
from .stages import (
    add,
    combine,
    continuous_extension,
    evaluate_polynomial,
    exceeds_stability_fraction,
    node_time,
    polynomial,
    rolled_stages,
    unrolled_stages,
)
from .tableau import ButcherTableau, DenseWeights

# Beyond this many operations in all the stages of a step, unrolling them costs more in compiling than it gains.
_MAX_UNROLLED_OPERATIONS = 1000
# A larger state is not held in registers, so the size of its arrays adds no code.
_MAX_STATE_WEIGHED = 128
# For a state up to this size, every step expands its interpolant into a polynomial, which makes each saved row
# cheaper. For a larger one, that would slow down the steps that save nothing.
_MAX_EXPANDED_STATE = 16


class RungeKuttaInterpolation(AbstractFractionInterpolation):
    """A method's own continuous extension. `k` stacks its stages, each times the step's length."""

    weights: eqx.AbstractClassVar[DenseWeights]

    t0: Scalar
    t1: Scalar
    y0: PyTree
    y1: PyTree
    k: PyTree

    def at_fraction(self, theta: Array) -> PyTree:
        def leaf(y0: Array, k: Array) -> Array:
            return y0 + continuous_extension(self.weights, theta, theta, 1.0, list(k))

        return jax.tree.map(leaf, self.y0, self.k)

    def _series(self) -> Array | None:
        if type(self).at_fraction is not RungeKuttaInterpolation.at_fraction:
            return None
        first, *others = self.k
        weights, differences = self.weights.b[1:].T, [k - first for k in others]
        terms = [
            sum((w * x for w, x in zip(row.tolist(), differences, strict=True) if w), 0 * first) for row in weights
        ]
        return jnp.stack([self.y0, first + terms[1], *terms[2:]])


def _field_cost(equation: Equation, stages: int) -> int:
    """In a kernel, that of an operation grows with its arrays. A loop's own sums must be cheap beside the field."""
    if (field := equation.traced) is None:
        return 0
    if not may_be_native() or equation.layout.size > _MAX_STATE_WEIGHED:
        return len(field.operations)
    cost = instructions(field.jaxpr, 4)
    return max(len(field.operations), cost * (cost > stages * equation.layout.size))


def _stage_loop(equation: Equation, tableau: ButcherTableau) -> Callable[..., tuple[list[Packed], Packed]]:
    stages = tableau.num_stages
    is_large = _field_cost(equation, stages) * stages > _MAX_UNROLLED_OPERATIONS and stages > 2
    return rolled_stages if is_large else unrolled_stages


def _elapsed(equation: Equation, step: Interval, t: Scalar) -> Scalar:
    """What multiplies a stage to give the change up to `t`."""
    if not equation.has_field:
        return fraction(step.t0, t, step.t1)
    elapsed = t - step.t0
    return directed(equation.direction, elapsed if step.lag is None else elapsed - jnp.where(elapsed > 0, step.lag, 0))


def _length(equation: Equation, step: Interval) -> Scalar:
    return directed(equation.direction, step.length) if equation.has_field else 1.0


def _stacked_info(equation: Equation, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
    unpack = equation.layout.unpack
    k = jax.tree.map(lambda *parts: scale(_length(equation, step), jnp.stack(parts)), *map(unpack, stages))
    return {"y0": unpack(y0), "y1": unpack(y1), "k": k}


class WeightedDense(Dense):
    """A continuous extension that is given by its weights."""

    def __init__(self, equation: Equation, tableau: ButcherTableau, weights: DenseWeights) -> None:
        self.equation, self.tableau, self.weights = equation, tableau, weights
        self.evaluations, self._is_expanded = len(weights.extra_c), equation.layout.size <= _MAX_EXPANDED_STATE

    def completed(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        if not self.evaluations:
            return stages
        slope, h = self.equation.over(step.t0, step.t1, step.length)
        extend = _stage_loop(self.equation, self.tableau)
        return extend(slope, step, h, y0, stages, self.weights.extra_a, self.weights.extra_c)[0]

    def interpolant(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        if not self._is_expanded:
            return y0, stages
        return [polynomial(self.weights, _length(self.equation, step), y, k) for y, *k in zip(y0, *stages, strict=True)]

    def evaluate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed:
        theta, elapsed = fraction(step.t0, t, step.t1), _elapsed(self.equation, step, t)
        if self._is_expanded:
            return [evaluate_polynomial(self.weights, coefficients, theta, elapsed) for coefficients in interpolant]
        (y0, stages), h = interpolant, _length(self.equation, step)
        return add(y0, [continuous_extension(self.weights, theta, elapsed, h, k) for k in zip(*stages, strict=True)])

    def info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        return _stacked_info(self.equation, step, y0, y1, stages)


class SubclassDense(PublicDense):
    """The `interpolation_cls` of a user's tableau."""

    def __init__(self, equation: Equation, tableau: ButcherTableau, interpolation_cls: Callable[..., Any]) -> None:
        super().__init__(equation, interpolation_cls)
        self.tableau = tableau

    def end(self, step: Interval, y0: Packed, stages: PyTree) -> Packed:
        return add(y0, combine(_length(self.equation, step), self.tableau.b_sol, stages))

    def info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        return _stacked_info(self.equation, step, y0, y1, stages)


class ExplicitMethod(Method):
    """Its cache is the next first stage, if the method is first-same-as-last. It has no memory."""

    takes_lag = True

    def __init__(
        self,
        equation: Equation,
        tableau: ButcherTableau,
        dense: Dense,
        norm: ErrorNorm,
        b_error_low: np.ndarray | None = None,
    ) -> None:
        self.equation, self.dynamics, self.tableau, self.dense = equation, Dynamics(equation), tableau, dense
        self.norm, self.b_error_low, self.fsal = norm, b_error_low, tableau.fsal and equation.has_field

    def init(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, Work]:
        # A first stage that the user passes is not trusted, as `y0` or `args` may have changed since.
        return None, self.equation.frozen_field(first.t0, y0) if self.fsal else None, {EVALUATIONS: int(self.fsal)}

    def _take(self, step: Interval, y0: Packed, first: Packed | None) -> tuple[Trial, Scalar]:
        tableau = self.tableau
        slope, h = self.equation.over(step.t0, step.t1, step.length)
        if first is None:
            first = slope(node_time(step, tableau.c1), y0)
        stages, y = _stage_loop(self.equation, tableau)(slope, step, h, y0, [first], tableau.a_lower, tableau.c)
        error = None if tableau.b_error is None else combine(h, tableau.b_error, stages)
        return Trial(y if tableau.ssal else add(y0, combine(h, tableau.b_sol, stages)), None, stages, error), h

    def attempt(self, step: Interval, y0: Packed, memory: PyTree, cache: PyTree) -> Trial:
        evaluations: Scalar = self.tableau.num_stages - self.fsal
        if self.fsal and step.after_jump is not False:
            cache = branch(step.after_jump, lambda: self.equation.field(step.t0, y0), lambda: list(cache))
            evaluations += cast(step.after_jump, int)
        trial, h = self._take(step, y0, cache)
        is_testable = trial.error and self.equation.has_field
        return trial._replace(
            error=self._combined_error(h, y0, trial),
            work={EVALUATIONS: evaluations},
            cache=trial.stages[-1] if self.fsal else None,
            retry=cache,
            near_stability_limit=(lambda: self.is_near_limit(y0, trial)) if is_testable else None,
        )

    def is_near_limit(self, y0: Packed, trial: Trial) -> Scalar:
        """Whether stability is about to limit the steps. A small component counts as much as its tolerance says."""
        return exceeds_stability_fraction(self.tableau, trial.stages, lambda x: self.norm(x, y0, trial.y1))

    def replay(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree) -> Trial:
        return self._take(step, y0, None)[0]

    def _combined_error(self, h: Scalar, y0: Packed, trial: Trial) -> Packed | None:
        """DOP853's estimate E₅² / √(E₅² + 0.01 E₃²) as a rescaled vector, so that any controller can measure it."""
        if self.b_error_low is None or trial.error is None:
            return trial.error
        high, low = (self.norm(x, y0, trial.y1) for x in (trial.error, combine(h, self.b_error_low, trial.stages)))
        both = jnp.hypot(high, 0.1 * low)
        return [scale(high / jnp.where(both == 0, 1, both), x) for x in trial.error]

    def solver_state(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        return (jnp.array(False), self.equation.layout.unpack(self.equation.field(t, y))) if self.fsal else None


def explicit_step(method: ExplicitMethod, step: Interval, y: Packed, solver_state: PyTree) -> tuple[Any, ...]:
    """The public `step`. Without a `solver_state` it keeps no stage for the next."""
    layout, cache, keeps_stage = method.equation.layout, None, method.fsal and solver_state is not None
    if keeps_stage:
        is_first, slope = solver_state
        step = step._replace(after_jump=jnp.logical_or(is_first, step.after_jump))
        cache = [cast(x, like.dtype) for x, like in zip(layout.pack(slope), y, strict=True)]
    elif method.fsal:
        step, cache = step._replace(after_jump=True), list(y)
    y1, _, stages, error, *_ = method.attempt(step, y, None, cache)
    info = method.dense.info(step, y, y1, method.dense.completed(step, y, stages))
    state = (jnp.array(False), layout.unpack(stages[-1])) if keeps_stage else None
    return layout.unpack(y1), None if error is None else layout.unpack(error), info, state, RESULTS.successful
