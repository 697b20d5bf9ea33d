"""Explicit Runge–Kutta methods: the stepper and its dense output."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.direction import directed
from .._core.flow import branch
from .._core.results import RESULTS
from .._core.trees import cast, scale
from .._core.types import Packed, PyTree, Scalar
from .._paths.local import AbstractFractionInterpolation, fraction
from .._terms.equation import Equation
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
from .stepper import ErrorNorm, Interval, Stepper, Taken, Trial, evaluate_dense
from .tableau import ButcherTableau, DenseWeights

# Beyond this many operations in all the stages of a step, unrolling them costs more in compiling than it gains.
_MAX_UNROLLED_OPERATIONS = 1000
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


class ExplicitStepper(Stepper):
    """Its cache is the next first stage, if the method is first-same-as-last. It has no memory."""

    def __init__(
        self,
        equation: Equation,
        tableau: ButcherTableau,
        dense: DenseWeights | Callable[..., Any],
        norm: ErrorNorm,
        b_error_low: np.ndarray | None = None,
    ) -> None:
        self.equation, self.tableau, self.dense, self.norm, self.b_error_low = (
            equation,
            tableau,
            dense,
            norm,
            b_error_low,
        )
        self.fsal = tableau.fsal and equation.has_field
        self.dense_evaluations = len(dense.extra_c) if isinstance(dense, DenseWeights) else 0
        self._expands_polynomial = isinstance(dense, DenseWeights) and equation.layout.size <= _MAX_EXPANDED_STATE
        large = equation.field_size * tableau.num_stages > _MAX_UNROLLED_OPERATIONS and tableau.num_stages > 2
        self._extend = rolled_stages if large else unrolled_stages

    def start(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, int]:
        # A first stage that the user passes is not trusted, as `y0` or `args` may have changed since.
        return (None, self.equation.frozen_field(first.t0, y0), 1) if self.fsal else (None, None, 0)

    def _take(self, step: Interval, y0: Packed, first: Packed | None) -> tuple[Taken, Scalar]:
        tableau = self.tableau
        slope, h = self.equation.over(step.t0, step.t1)
        if first is None:
            first = slope(node_time(step, tableau.c1), y0)
        stages, y = self._extend(slope, step, h, y0, [first], tableau.a_lower, tableau.c)
        return Taken(y if tableau.ssal else add(y0, combine(h, tableau.b_sol, stages)), None, stages), h

    def attempt(self, step: Interval, y0: Packed, memory: PyTree, cache: PyTree) -> Trial:
        evaluations: Scalar = self.tableau.num_stages - self.fsal
        if self.fsal and step.after_jump is not False:
            cache = branch(step.after_jump, lambda: self.equation.field(step.t0, y0), lambda: list(cache))
            evaluations += cast(step.after_jump, int)
        taken, h = self._take(step, y0, cache)
        slopes = (cache, taken.stages[-1]) if self.fsal else None
        return Trial(taken, self._error(h, y0, taken), slopes, evaluations)

    def commit(self, trial: Trial, accepted: Scalar, cache: PyTree) -> PyTree:
        return super().commit(trial._replace(cache=trial.cache[1]), accepted, trial.cache[0]) if self.fsal else None

    def replay(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree) -> Taken:
        return self._take(step, y0, None)[0]

    def estimate(self, step: Interval, y0: Packed, memory: PyTree, choice: PyTree) -> tuple[Taken, Packed]:
        taken, h = self._take(step, y0, None)
        return taken, [] if self.tableau.b_error is None else combine(h, self.tableau.b_error, taken.stages)

    def _error(self, h: Scalar, y0: Packed, taken: Taken) -> Packed | None:
        if self.tableau.b_error is None:
            return None
        error = combine(h, self.tableau.b_error, taken.stages)
        if self.b_error_low is None:
            return error
        # DOP853's estimate E₅² / √(E₅² + 0.01 E₃²) as a rescaled vector, so that any controller can measure it.
        high, low = (self.norm(x, y0, taken.y1) for x in (error, combine(h, self.b_error_low, taken.stages)))
        both = jnp.hypot(high, 0.1 * low)
        return [scale(high / jnp.where(both == 0, 1, both), x) for x in error]

    def near_stability_limit(self, trial: Trial) -> Callable[[], Scalar] | None:
        if self.tableau.b_error is None or not (self.equation.has_field and trial.taken.y1):
            return None
        return lambda: exceeds_stability_fraction(self.tableau, trial.taken.stages)

    def densify(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        if not (isinstance(self.dense, DenseWeights) and self.dense_evaluations):
            return stages
        slope, h = self.equation.over(step.t0, step.t1)
        return self._extend(slope, step, h, y0, stages, self.dense.extra_a, self.dense.extra_c)[0]

    def _elapsed(self, step: Interval, t: Scalar) -> Scalar:
        """What multiplies a stage to give the change up to `t`."""
        return (
            directed(self.equation.direction, t - step.t0) if self.equation.has_field else fraction(step.t0, t, step.t1)
        )

    def _h(self, step: Interval) -> Scalar:
        return self._elapsed(step, step.t1) if self.equation.has_field else 1.0

    def interpolant(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        if not self._expands_polynomial:
            return y0, stages
        return [polynomial(self.dense, self._h(step), y, k) for y, *k in zip(y0, *stages, strict=True)]  # type: ignore[arg-type]

    def interpolate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed:
        theta, h, elapsed = fraction(step.t0, t, step.t1), self._h(step), self._elapsed(step, t)
        if self._expands_polynomial:
            return [evaluate_polynomial(self.dense, coefficients, theta, elapsed) for coefficients in interpolant]  # type: ignore[arg-type]
        y0, stages = interpolant
        if isinstance(self.dense, DenseWeights):
            return add(y0, [continuous_extension(self.dense, theta, elapsed, h, k) for k in zip(*stages, strict=True)])
        info = self.dense_info(step, y0, add(y0, combine(h, self.tableau.b_sol, stages)), stages)
        return evaluate_dense(self.dense, self.equation, step, y0, info, t)

    def dense_info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        unpack = self.equation.layout.unpack
        k = jax.tree.map(lambda *parts: scale(self._h(step), jnp.stack(parts)), *map(unpack, stages))
        return {"y0": unpack(y0), "y1": unpack(y1), "k": k}

    def solver_state(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        return (jnp.array(False), self.equation.layout.unpack(self.equation.field(t, y))) if self.fsal else None


def explicit_step(stepper: ExplicitStepper, step: Interval, y: Packed, solver_state: PyTree) -> tuple[Any, ...]:
    """The public `step`."""
    layout, cache = stepper.equation.layout, None
    if stepper.fsal:
        is_first, slope = solver_state
        step = step._replace(after_jump=jnp.logical_or(is_first, step.after_jump))
        cache = [cast(x, like.dtype) for x, like in zip(layout.pack(slope), y, strict=True)]
    trial = stepper.attempt(step, y, None, cache)
    y1, _, stages = trial.taken
    info = stepper.dense_info(step, y, y1, stepper.densify(step, y, stages))
    state = (jnp.array(False), layout.unpack(stages[-1])) if stepper.fsal else None
    error = None if trial.error is None else layout.unpack(trial.error)
    return layout.unpack(y1), error, info, state, RESULTS.successful
