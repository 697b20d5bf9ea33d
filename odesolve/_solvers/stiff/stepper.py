"""What the stiff steppers share: the system, the cache, the check of dense output, and advice on the next step."""

import abc
import copy
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.avals import zeros_of
from ..._core.closure import closure_convert
from ..._core.errors import InputError
from ..._core.flow import fold
from ..._core.results import RESULTS, SUCCESS, code_of
from ..._core.trees import cast, horner, select, stop_gradient, with_tangent_of
from ..._core.types import Packed, PyTree, Scalar
from ..._linalg.newton import Reuse, Work
from ..._linalg.pencil import Effort
from ..._paths.local import AbstractFractionInterpolation, fraction
from ..._terms.constraints import Constraints
from ..._terms.equation import Equation
from ..._terms.flat import Flat
from ..._terms.inspection import inspect_system
from ..._terms.linearise import LinearAlgebra, build_system
from ..._terms.system import System
from ..root_finder import tight_tolerance
from ..stepper import Accuracy, Advice, Interval, Stepper, Taken, Trial

# Where the defect of the dense output is measured, twice as it may change sign, and its weight against the tolerances.
_DEFECT_AT, _DEFECT_WEIGHT = np.array([0.3, 0.8]), 0.4


Solve = Callable[[Array], Array]
"""Applies (M − γhJ)⁻¹."""


class Cache(NamedTuple):
    reuse: Reuse
    length: Array  # Of the last accepted step; zero after a start or a jump.
    failures: Scalar  # Rejections since then.
    carried: PyTree  # The method's own, from the last accepted step.


class PolynomialInterpolation(AbstractFractionInterpolation):
    """`y0` plus the stacked `coefficients` of θ, θ², …"""

    t0: Scalar
    t1: Scalar
    y0: PyTree
    coefficients: PyTree

    def at_fraction(self, theta: Array) -> PyTree:
        return jax.tree.map(lambda y0, c: horner([y0, *c], cast(theta, y0.dtype)), self.y0, self.coefficients)


def mix(weights: Any, rows: Array) -> Array:
    """`weights @ rows` as one elementwise expression, which unlike a matrix product can be in a CPU kernel."""
    weights = cast(weights, rows.dtype)
    terms = [weights[i] * row if weights.ndim == 1 else weights[:, i, None] * row[None] for i, row in enumerate(rows)]
    return sum(terms[1:], terms[0])


def node_times(step: Interval, nodes: np.ndarray) -> Array:
    """No stage is evaluated past a jump: a node at the step's end is exact, and one beyond it stops at the jump."""
    times = jnp.where(nodes == 1, step.t1, step.t0 + cast(nodes, step.t0.dtype) * (step.t1 - step.t0))
    return times if step.horizon is None or np.all(nodes <= 1) else jnp.where(times > step.horizon, step.horizon, times)


def flat_tolerances(flat: Flat, accuracy: Accuracy) -> tuple[Array, Array]:
    """Without a controller's, a tight `rtol`. `System.tolerances` makes up for an `atol` of zero."""

    def spread(tolerance: PyTree) -> Array:
        return (
            flat.spread(flat.ravel(tolerance)[: flat.components])
            if isinstance(tolerance, list)
            else cast(tolerance, flat.dtype)
        )

    rtol, atol = map(spread, (tight_tolerance(flat.eps), 0) if accuracy.tolerances is None else accuracy.tolerances())
    return jnp.maximum(rtol, flat.eps), atol


class StiffStepper(Stepper):
    """By default its stages are a stack of vectors, from which `dense_weights` make a polynomial."""

    counters = ("num_jacobian_evals", "num_factorisations", "num_newton_iterations")
    is_stiff = True
    needs_exact_derivatives: ClassVar[bool] = False
    dense_weights: np.ndarray
    error_order: Scalar
    lifetime: float  # The most steps that a Jacobian serves.

    def __init__(
        self, equation: Equation, accuracy: Accuracy, algebra: LinearAlgebra, implicit: Equation | None = None
    ) -> None:
        self.equation, self.accuracy, self.flat = equation, accuracy, Flat(equation.layout, equation.y0)
        self.is_adaptive = accuracy.tolerances is not None
        self.system = build_system(implicit or equation, self.flat, flat_tolerances(self.flat, accuracy), algebra)
        self.is_constrained = self.system.mass is not None and self.flat.size > 0
        self._constraints = Constraints.of(self.system) if self.is_constrained else None

    def require_ode(self, solver: Any) -> None:
        if not self.equation.has_field:
            raise InputError(
                f"`{type(solver).__name__}` needs an `ODETerm`, or a `MultiTerm` of them. For other terms, use an "
                "implicit Runge–Kutta method such as `Kvaerno5`."
            )

    def effort(self, reduction: float) -> Effort:
        return Effort(reduction, 10 if self.is_adaptive else 200)

    def length(self, step: Interval) -> Array:
        """That of a DAE is never zero, where its matrix would be singular."""
        h = cast(step.t1 - step.t0, self.flat.dtype)
        if self.system.mass is None and self.equation.has_field:
            return h
        return with_tangent_of(h, jnp.where(h == 0, self.flat.eps**0.6, stop_gradient(h)))

    def size(self, v: Array, y0: Array, y1: Array) -> Scalar:
        """Of a change in a step from `y0` to `y1`, where 1 is the tolerance."""
        if self.is_adaptive:
            return cast(self.accuracy.norm(*map(self.flat.unravel, (v, y0, y1))), v.dtype)
        scaled = v / self.system.tolerances((y0, jnp.maximum(abs(y0), abs(y1))))
        return jnp.sqrt(jnp.sum(scaled**2) / max(len(v), 1))

    def consistent(self, t: Scalar, y: Packed) -> tuple[Packed, Scalar]:
        assert self._constraints is not None
        corrected, found = self._constraints.satisfy(t, self.flat.ravel(y))
        return self.flat.unravel(corrected), jnp.where(found, SUCCESS, code_of(RESULTS.inconsistent_constraints))

    def inspect(self, t: Scalar, y: Packed) -> Scalar | None:
        return inspect_system(self.system, t, self.flat.ravel(y), self.needs_exact_derivatives)

    def slope(self, t: Scalar, y: Array) -> Array:
        """y′; for a DAE, that of its differential components."""
        f = self.system(t, y)
        return f if self._constraints is None else self._constraints.slope(f)

    def with_fixed_mass(self) -> Stepper:
        if self._constraints is None:
            return self
        fixed, (scaled, *projections) = copy.copy(self), self._constraints
        fixed.system, scaled = (x.replace(mass=stop_gradient(x.mass)) for x in (self.system, scaled))
        fixed._constraints = Constraints(scaled, *stop_gradient(projections))
        return fixed

    def rate(self, t: Scalar, y: Packed) -> Packed:
        if self._constraints is None:
            return super().rate(t, y)
        return self.flat.unravel(stop_gradient(self._constraints).slope(self.flat.ravel(super().rate(t, y))))

    @abc.abstractmethod
    def factors(self, system: System, jacobian: PyTree, tau: Array) -> PyTree:
        """What `Reuse` keeps."""

    def first_cache(self, t: Scalar, y: Array, carried: PyTree = None) -> Cache:
        def matrices() -> PyTree:
            jacobian = self.system.jacobian(t, y)
            return jacobian, self.factors(self.system, jacobian, zero)

        zero = jnp.zeros((), y.dtype)
        jacobian, factors = zeros_of(closure_convert(matrices)[0].out_avals)
        reuse = Reuse(jacobian, factors, zero, zero + 1, zero + 1)
        return Cache(reuse, zero, jnp.int32(0), carried)

    def resumed(self, step: Interval, cache: Cache) -> Cache:
        """Nothing that was learnt before a jump holds after it."""
        if step.after_jump is False:
            return cache
        reuse = cache.reuse._replace(wear=jnp.where(step.after_jump, 1, cache.reuse.wear))
        return cache._replace(reuse=reuse, length=jnp.where(step.after_jump, 0, cache.length))

    def trial(self, taken: Taken, error: Array | None, cache: Cache, evaluations: Scalar, work: Work) -> Trial:
        evaluations += work.jacobians * self.system.evaluations_per_jacobian
        return Trial(taken, None if error is None else self.flat.unravel(error), cache, evaluations, counts=tuple(work))

    def commit(self, trial: Trial, accepted: Scalar, cache: Cache) -> Cache:
        """A trial's cache is as it would be after acceptance, but for `failures`. The matrices stay either way."""
        new, zero = trial.cache, jnp.zeros_like(cache.failures)
        reuse = new.reuse._replace(wear=new.reuse.wear + cast(accepted, new.length.dtype) / self.lifetime)
        return Cache(
            reuse, *select(accepted, (new.length, zero, new.carried), (cache.length, cache.failures + 1, cache.carried))
        )

    def advice(self, trial: Trial, cache: Cache) -> Advice:
        """Follow a falling step size, as in Gustafsson, ACM TOMS 20 (1994), and do not grow after a rejection."""

        def revise(factor: Scalar, keep: Scalar, change: Scalar) -> Scalar:
            trend = cast(trial.cache.length / cache.length, factor.dtype) * change
            factor = jnp.where(keep & (trend < 1), trend * factor, factor)
            return jnp.where(cache.failures > 0, jnp.minimum(factor, 1), factor)

        return Advice(self.error_order, revise)

    def with_dense_error(
        self, error: Array, step: Interval, y0: Packed, stages: PyTree, solve: Solve, gamma: Scalar
    ) -> Array:
        """Where dense output is used, widen `error` to cover it.

        A stiff component is drawn to the right value at the end of any step, so the step's own estimate lets it
        stride over detail that the interpolant then misses. The interpolant's defect, filtered, is that error.
        """
        if not (self.accuracy.interpolates and self.is_adaptive):
            return error
        interpolant, length = self.interpolant(step, y0, stages), step.t1 - step.t0

        def widened(error: Array, t: Array) -> Array:
            y, change = jax.jvp(lambda t: self.flat.ravel(self.interpolate(step, interpolant, t)), (t,), (length,))
            dense = _DEFECT_WEIGHT * solve(gamma * (self.system.mass_times(change) - self.increment(step, t, y)))
            return jnp.where(abs(dense) <= abs(error), error, dense + 0 * error)  # A NaN in either stays.

        return fold(widened, error, node_times(step, _DEFECT_AT))

    @property
    def defect_evaluations(self) -> int:
        return len(_DEFECT_AT) * (self.accuracy.interpolates and self.is_adaptive)

    def increment(self, step: Interval, t: Scalar, y: Array) -> Array:
        return self.length(step) * self.system(t, y)

    def interpolant(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        return self.flat.ravel(y0), mix(self.dense_weights, stages)

    def interpolate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed:
        y0, coefficients = interpolant
        return self.flat.unravel(horner([y0, *coefficients], cast(fraction(step.t0, t, step.t1), y0.dtype)))

    def dense_info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        coefficients = self.flat.unravel_rows(self.interpolant(step, y0, stages)[1])
        return {"y0": self.equation.layout.unpack(y0), "coefficients": coefficients}

    def solver_state(self, t: Scalar, y: Packed, memory: PyTree) -> PyTree:
        return None
