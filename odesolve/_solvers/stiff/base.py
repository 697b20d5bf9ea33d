"""What the stiff methods share: the system, the cache, the check of dense output, and hints for the next step."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.avals import zeros_of
from ..._core.errors import InputError
from ..._core.trees import cast, horner, stop_gradient, with_tangent_of
from ..._core.types import Packed, PyTree, Scalar
from ..._linalg.choice import LinearAlgebra
from ..._linalg.newton import Reuse, Tally
from ..._linalg.pencil import Effort, MatrixFreePencil
from ..._paths.local import AbstractFractionInterpolation, fraction
from ..._system.system import System
from ..._terms.dynamics import StiffDynamics
from ..._terms.equation import Equation
from ..._terms.flat import Flat
from ..._terms.linearise import build_system
from ..._tracing.closure import closure_convert
from ..._tracing.flow import count, fold, when
from ..method import EVALUATIONS, Accuracy, Dense, Hint, Interval, Method, Trial, Work, total
from ..root_finder import tight_tolerance

# Where the defect of the dense output is measured, twice as it may change sign, and its weight against the tolerances.
_DEFECT_AT, _DEFECT_WEIGHT = np.array([0.3, 0.8]), 0.4
# The primitives that may be NaN for a negative operand.
_PARTIAL = frozenset({"log", "odesolve_callback", "pow", "pure_callback", "rsqrt", "sqrt"})
# For each multiplication of a factorisation and of a solve; and the usual iterations of GMRES.
_NANOSECONDS, _KRYLOV_ITERATIONS = np.array([0.05, 0.2]), 10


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

    def _series(self) -> Array:
        return jnp.concatenate([self.y0[None], self.coefficients])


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


class PolynomialDense(Dense):
    """The stages are a stack of vectors, from which `weights` make the coefficients of θ, θ², …"""

    def __init__(self, flat: Flat, weights: np.ndarray) -> None:
        self.flat, self.weights = flat, weights

    def interpolant(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        return self.flat.ravel(y0), mix(self.weights, stages)

    def evaluate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed:
        y0, coefficients = interpolant
        return self.flat.unravel(horner([y0, *coefficients], cast(fraction(step.t0, t, step.t1), y0.dtype)))

    def info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        return {"y0": self.flat.layout.unpack(y0), "coefficients": self.flat.unravel_rows(mix(self.weights, stages))}


class StiffMethod(Method):
    dynamics: StiffDynamics
    is_stiff = takes_lag = True
    needs_exact_derivatives: ClassVar[bool] = False
    error_order: Scalar
    run_up = 0  # The steps that it takes to find its stride.
    lifetime: float  # The most steps that a Jacobian serves.
    usage: ClassVar[tuple[float, float, float]] = (
        10,
        0.5,
        0.1,
    )  # Solves, factorisations and Jacobians in a typical step.

    def __init__(
        self, equation: Equation, accuracy: Accuracy, algebra: LinearAlgebra, implicit: Equation | None = None
    ) -> None:
        self.equation, self.accuracy, self.flat = equation, accuracy, Flat(equation.layout, equation.y0)
        self.is_adaptive = accuracy.tolerances is not None
        self.system = build_system(implicit or equation, self.flat, flat_tolerances(self.flat, accuracy), algebra)
        self.dynamics = StiffDynamics(equation, self.flat, self.system, self.needs_exact_derivatives)

    def require_ode(self, solver: Any) -> None:
        if not self.equation.has_field:
            raise InputError(
                f"`{type(solver).__name__}` needs an `ODETerm`, or a `MultiTerm` of them. For other terms, use an "
                "implicit Runge–Kutta method such as `Kvaerno5`."
            )

    def step_cost(self, field: float) -> float:
        """In nanoseconds, given those of one evaluation."""
        traits, (solves, factorisations, jacobians), size = self.system.traits, self.usage, self.flat.size
        if isinstance(traits.pencil, MatrixFreePencil):
            return solves * _KRYLOV_ITERATIONS * 2 * (field + size)
        factor, solve = (_NANOSECONDS * np.array(traits.pencil.work)).tolist()
        return 6 * size + solves * (field + solve) + factorisations * factor + jacobians * self.system.columns * field

    def effort(self, reduction: float) -> Effort:
        return Effort(reduction, 10 if self.is_adaptive else 200)

    def length(self, step: Interval) -> Array:
        """That of a DAE is never zero, where its matrix would be singular."""
        h = cast(step.length, self.flat.dtype)
        if self.system.mass is None and self.equation.has_field:
            return h
        return with_tangent_of(h, jnp.where(h == 0, self.flat.eps**0.6, stop_gradient(h)))

    def without_algebraic(self, error: Array, factors: PyTree) -> Array:
        """In a lifted DAE, only what follows from a derivative's `error` in the differential components.

        The others have noise from the rates, which no short step cures. One filter leaves rounding over the step's
        length of that, so there are two.
        """
        if self.dynamics.counted is None:
            return error
        return count(2, lambda _, x: self.system.solve(factors, self.system.mass_times(x), self.effort(0.01)), error)

    def size(self, v: Array, y0: Array, y1: Array) -> Scalar:
        """Of a change in a step from `y0` to `y1`, where 1 is the tolerance."""
        if self.is_adaptive:
            return cast(self.accuracy.norm(*map(self.flat.unravel, (v, y0, y1))), v.dtype)
        scaled = v / self.system.tolerances((y0, jnp.maximum(abs(y0), abs(y1))))
        scaled = scaled if (counted := self.dynamics.counted) is None else jnp.where(counted, scaled, 0)
        return jnp.sqrt(jnp.sum(scaled**2) / max(len(v), 1))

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
        reuse = cache.reuse._replace(age=jnp.where(step.after_jump, 1, cache.reuse.age))
        return cache._replace(reuse=reuse, length=jnp.where(step.after_jump, 0, cache.length))

    def work(self, evaluations: Scalar, tally: Tally = Tally()) -> Work:
        return {
            EVALUATIONS: evaluations + tally.jacobians * self.system.evaluations_per_jacobian,
            "num_jacobian_evals": tally.jacobians,
            "num_factorisations": tally.factorisations,
            "num_newton_iterations": tally.iterations,
        }

    def attempt(self, step: Interval, y0: Packed, memory: PyTree, cache: Cache) -> Trial:
        return self.advised(self.within_domain(step, y0, self.solved(step, y0, memory, cache)), cache)

    @abc.abstractmethod
    def solved(self, step: Interval, y0: Packed, memory: PyTree, old: Cache) -> Trial:
        """An attempt, with the cache as it left it."""

    def within_domain(self, step: Interval, y0: Packed, trial: Trial) -> Trial:
        """A step never evaluates the field at its very end, and no step could go on from where that is NaN.

        So it is checked where a component has changed sign, if the field has a root, a power or a logarithm.
        """
        field = self.equation.traced
        if not (self.is_adaptive and field and _PARTIAL.intersection(field.operations)):
            return trial
        start, end = self.flat.ravel(y0), self.flat.ravel(trial.y1)
        crosses = jnp.any((start < 0) != (end < 0))
        is_outside = when(crosses, lambda _: jnp.any(jnp.isnan(self.system(step.t1, end))), jnp.array(False))
        return trial._replace(
            error=trial.error and [jnp.where(is_outside, np.array(np.inf, x.dtype), x) for x in trial.error],
            work=total(trial.work, {EVALUATIONS: crosses}),
        )

    def attempted(self, trial: Trial, error: Array | None, new: Cache, work: Work) -> Trial:
        return trial._replace(error=None if error is None else self.flat.unravel(error), work=work, cache=new)

    def advised(self, trial: Trial, old: Cache) -> Trial:
        """`trial` with the cache for either verdict, in which the matrices stay, and with a hint unless it has one.

        The next step follows a falling step size, as in Gustafsson, ACM TOMS 20 (1994), and does not grow after a
        rejection.
        """
        new, most = trial.cache, jnp.where(old.failures > 0, np.float32(1), np.float32(np.inf))
        aged = new.reuse._replace(age=new.reuse.age + 1 / self.lifetime)
        hint = Hint(self.error_order, most, new.length / old.length, True) if trial.hint.order is None else trial.hint
        return trial._replace(
            cache=new._replace(reuse=aged, failures=jnp.zeros_like(old.failures)),
            retry=old._replace(reuse=Reuse(None, None, None, None, new.reuse.age), failures=old.failures + 1),
            hint=hint,
        )

    def with_dense_error(
        self, error: Array, step: Interval, y0: Packed, stages: PyTree, solve: Solve, gamma: Scalar
    ) -> Array:
        """Where dense output is used, widen `error` to cover it.

        A stiff component is drawn to the right value at the end of any step, so the step's own estimate lets it
        stride over detail that the interpolant then misses. The interpolant's defect, filtered, is that error.
        """
        if not (self.accuracy.interpolates and self.is_adaptive):
            return error
        interpolant, length = self.dense.interpolant(step, y0, stages), step.t1 - step.t0

        def widened(error: Array, t: Array) -> Array:
            y, change = jax.jvp(lambda t: self.flat.ravel(self.dense.evaluate(step, interpolant, t)), (t,), (length,))
            dense = _DEFECT_WEIGHT * solve(gamma * (self.system.mass_times(change) - self.increment(step, t, y)))
            dense = dense if step.lag is None else jnp.where(length > 0, dense, 0)  # Nothing is read within one float.
            return jnp.where(abs(dense) <= abs(error), error, dense + 0 * error)  # A NaN in either stays.

        return fold(widened, error, node_times(step, _DEFECT_AT))

    @property
    def defect_evaluations(self) -> int:
        return len(_DEFECT_AT) * (self.accuracy.interpolates and self.is_adaptive)

    def increment(self, step: Interval, t: Scalar, y: Array) -> Array:
        return self.length(step) * self.system(t, y)
