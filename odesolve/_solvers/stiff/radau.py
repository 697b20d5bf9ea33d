"""Radau IIA of order 5: Hairer and Wanner, Solving ODEs II (1996), section IV.8."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.trees import cast, horner, stop_gradient
from ..._core.types import Packed, PyTree, Scalar
from ..._linalg.choice import LinearAlgebra
from ..._linalg.implicit import linear_solve, oriented, root_of
from ..._linalg.krylov import Linear, gmres
from ..._linalg.newton import Equations, Reuse, Tally, newton
from ..._linalg.pencil import EXACT, Effort
from ..._linalg.refine import Refinement, refined
from ..._system.system import System
from ..._terms.equation import Equation
from ..._tracing.flow import when
from ..method import Accuracy, Interval, Trial, Work
from ..tableau import numbers, read_method
from .base import Cache, PolynomialDense, mix, node_times
from .iterating import ROUGH, IteratingMethod, ReusedFactors, opposes

_DATA = read_method("radau5")
_C, _A, _T, _T_INVERSE, _ERROR = (numbers(_DATA[key]) for key in ("c", "A", "T", "T_inv", "error_weights"))
_DENSE = numbers(_DATA["dense"]["P"]).T[1:]
# The eigenvalues of A⁻¹.
_REAL = float(_DATA["eigenvalues"]["mu"])
_COMPLEX = complex(_DATA["eigenvalues"]["alpha"], -_DATA["eigenvalues"]["beta"])


class _Collocation(NamedTuple):
    """The equations M Zᵢ = h Σ Aᵢⱼ f(tⱼ, y0 + Zⱼ)."""

    system: System
    times: Array
    y0: Array
    h: Array

    def combined(self, z: Array, slopes: list[Array]) -> Array:
        return jax.vmap(self.system.mass_times)(z) - self.h * mix(_A, jnp.stack(slopes))


def _residual(z: Array, step: _Collocation) -> Array:
    return step.combined(z, [step.system(t, step.y0 + row) for t, row in zip(step.times, z, strict=True)])


def _residual_of_pair(z: Array, pair: tuple[_Collocation, ReusedFactors | None]) -> Array:
    return _residual(z, pair[0])


def _factors(system: System, jacobian: PyTree, tau: Array) -> PyTree:
    ratio = _REAL / _COMPLEX
    return system.factor(jacobian, tau), system.factor(jacobian, lax.complex(ratio.real * tau, ratio.imag * tau))


def _decoupled(system: System, factors: PyTree, right: Array, effort: Effort, transposed: bool = False) -> Array:
    """Solve the linearised equations as if all stages had one Jacobian: by a real and a complex solve."""
    into, back, sign = (_T.T, _T_INVERSE.T, -1) if transposed else (_T_INVERSE, _T, 1)
    first, second, third = mix(into, right)
    pair = system.solve(factors[1], lax.complex(second, sign * third), effort, transposed)
    return mix(back, jnp.stack([system.solve(factors[0], first, effort, transposed), pair.real, sign * pair.imag]))


def _solve(z: Array, pair: tuple[_Collocation, ReusedFactors | None], b: Array) -> Array:
    """With each stage's own Jacobian, by a few iterations that `_decoupled` preconditions."""
    step, reused = pair
    system, points = step.system.for_derivatives(), [(t, step.y0 + row) for t, row in zip(step.times, z, strict=True)]
    if reused is None:
        products: list[Linear] = [functools.partial(system.times, system.jacobian(*point)) for point in points]
    else:
        products = [jax.linearize(functools.partial(system, t), y)[1] for t, y in points]

    def operator(v: Array) -> Array:
        return step.combined(v, [times(row) for times, row in zip(products, v, strict=True)])

    def factored() -> PyTree:
        frozen, middle, h = stop_gradient((system, points[1], step.h))
        return _factors(frozen, frozen.jacobian(*middle), h / _REAL)

    own = factored() if reused is None else None

    def iterate(b: Array, transposed: bool) -> Array:
        times = oriented(operator, b, transposed)
        if reused is None:
            return _by_gmres(system.frozen(), own, times, b, transposed)
        nearby = reused.refinement(step.h / _REAL, lambda b: _decoupled(system, reused.factors, b, ROUGH, transposed))
        exact, scales = lambda b: _by_gmres(system, factored(), times, b, transposed), system.scales(points[1])[None]
        return refined(Refinement(times, nearby, exact, scales), b, reused.reduction, transposed)

    return linear_solve(operator, b, iterate)


def _by_gmres(system: System, factors: PyTree, operator: Linear, b: Array, transposed: bool) -> Array:
    def preconditioned(x: Array) -> Array:
        return _decoupled(system, factors, x, EXACT, transposed).ravel()

    right = preconditioned(b)
    tolerance = system.traits.eps**0.75 * jnp.sqrt(jnp.sum(right**2))
    x = gmres(lambda v: preconditioned(operator(v.reshape(b.shape))), lambda v: v, right, tolerance, EXACT.cycles)
    return x.reshape(b.shape)


class RadauMethod(IteratingMethod):
    """Its stages are the increments Z. It carries those of the last step, to extrapolate the next."""

    error_order = 4

    def __init__(self, solver: Any, equation: Equation, accuracy: Accuracy) -> None:
        super().__init__(equation, accuracy, LinearAlgebra(solver.linear_solver, solver.preconditioner))
        self.require_ode(solver)
        self.dense = PolynomialDense(self.flat, _DENSE)

    def factors(self, system: System, jacobian: PyTree, tau: Array) -> PyTree:
        return _factors(system, jacobian, tau)

    def init(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, Work]:
        y = self.flat.ravel(y0)
        return None, self.first_cache(first.t0, y, jnp.zeros((3, len(y)), y.dtype)), self.work(0)

    def _collocation(self, step: Interval, y0: Packed) -> _Collocation:
        return _Collocation(self.system, node_times(step, _C), self.flat.ravel(y0), self.length(step))

    def _guess(self, h: Array, cache: Cache) -> Array:
        if not self.is_adaptive:
            return jnp.zeros_like(cache.carried)
        theta = 1 + cast(_C, h.dtype)[:, None] * h / cache.length
        extrapolated = theta * horner([row[None] for row in mix(_DENSE, cache.carried)], theta) - cache.carried[2:]
        return jnp.where((cache.length > 0) & (cache.failures < 2), extrapolated, 0)

    def _equations(self, step: _Collocation) -> Equations:
        system, y0, tau = step.system, step.y0, step.h / _REAL

        def size(correction: Array, z: Array) -> Scalar:
            return self.size(jnp.max(abs(correction), axis=0), y0, y0 + z[2] + correction[2])

        return Equations(
            lambda z: system.jacobian(step.times[1], y0 + z[1]),
            lambda jacobian: _factors(system, jacobian, tau),
            lambda factors, z: -_decoupled(system, factors, _residual(z, step), self.effort(0.01)),
            size,
            tau,
            jnp.zeros((3, len(y0)), y0.dtype),
            None if self.is_adaptive else lambda z: opposes(system.mass_times(z[2]), _residual(z, step)[2]),
        )

    def solved(self, step: Interval, y0: Packed, memory: PyTree, old: Cache) -> Trial:
        problem, cache = self._collocation(step, y0), self.resumed(step, old)
        # The estimate is of order 3 and the step of order 5, so the iteration must go further than the tolerance.
        tolerance = jnp.clip(10 * jnp.sqrt(jnp.min(self.system.rtol, initial=1)), 1e-4, 0.03)
        policy, guess = self.policy(cache, tolerance, 7, 2, 4), self._guess(problem.h, cache)
        z, code, reuse, tally = newton(
            self._equations(problem), policy, guess, self.rounding(problem.y0), cache.reuse, Tally()
        )
        error, evaluations = self._error(step, problem, z, reuse, (cache.failures > 0) | (cache.length == 0))
        new, work = Cache(reuse, problem.h, cache.failures, z), self.work(3 * tally.iterations + evaluations, tally)
        trial = Trial(self.flat.unravel(problem.y0 + z[2]), None, z, None)
        return self.concluded(self.attempted(trial, error, new, work), code, z)

    def _error(
        self, step: Interval, problem: _Collocation, z: Array, reuse: Reuse, doubtful: Scalar
    ) -> tuple[Array, Scalar]:
        """After a start or a rejection, an estimate that fails is filtered once more: it may be only stiffness."""
        system, _, y0, _ = problem

        def solve(v: Array) -> Array:
            return system.solve(reuse.factors[0], v, self.effort(0.01))

        def estimate(error: Scalar) -> Array:
            return solve(self._unfiltered(step, y0 + error, z))

        error = estimate(0.0)
        again = doubtful & (self.size(error, y0, y0 + z[2]) >= 1) & self.is_adaptive
        error = self.with_dense_error(when(again, estimate, error), step, self.flat.unravel(y0), z, solve, 1 / _REAL)
        return error, 1 + cast(again, np.int32) + self.defect_evaluations

    def _unfiltered(self, step: Interval, y0: Array, z: Array) -> Array:
        return (self.increment(step, step.t0, y0) + self.system.mass_times(mix(_ERROR, z))) / _REAL

    def linearised_at(self, step: Interval, y0: Array, memory: PyTree, choice: Array) -> tuple[Array, Array, Array]:
        return node_times(step, _C)[1], y0 + choice[1], self.length(step) / _REAL

    def replay_reusing(
        self, step: Interval, y0: Packed, memory: PyTree, choice: Array, reused: ReusedFactors | None
    ) -> Trial:
        problem = self._collocation(step, y0)
        z = root_of(_residual_of_pair, _solve, choice, (problem, reused))
        y1, error = problem.y0 + z[2], self._unfiltered(step, problem.y0, z)
        return Trial(self.flat.unravel(y1), None, z, self.flat.unravel(error))

    def filtered(self, error: Packed, attempt: Trial) -> Packed:
        factors = attempt.cache.reuse.factors[0]
        solved = self.system.solve(factors, self.flat.ravel(error), self.effort(0.01))
        return self.flat.unravel(self.without_algebraic(solved, factors))
