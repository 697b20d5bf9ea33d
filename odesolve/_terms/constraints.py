"""The algebraic equations that a singular mass matrix hides, and states that satisfy them.

The state moves only within the null space of M, so M y, the charges or the differential components, keeps its value.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.trees import all_finite, select, stop_gradient, with_tangent_of
from .._core.types import PyTree, Scalar
from .._linalg.dense import dense_solver, product
from .._linalg.implicit import root_of
from .._linalg.mass import SparseMass, mass_times, row_sizes
from .._linalg.pencil import DensePencil
from .._tracing.flow import repeat
from .system import System

_MOST_ITERATIONS = 100
_LEAST_DAMPING, _MOST_STRETCH = 1e-8, 1e3


class Constraints(NamedTuple):
    """With rows scaled by D, the state solves D M (y − y0) = P D f(t, y), where P projects onto the algebraic rows.

    Each array is a matrix, or a diagonal if M is diagonal or sparse.
    """

    system: System  # With D M for its mass matrix.
    algebraic: Array  # P D
    inverse: Array  # A pseudo-inverse of M, which is lumped if M is sparse.
    free: Array  # Projects onto the null space of M.

    @classmethod
    def of(cls, system: System) -> "Constraints":
        mass = system.mass
        assert mass is not None
        if isinstance(mass, SparseMass) or mass.ndim == 1:
            lumped = row_sizes(mass) if isinstance(mass, SparseMass) else mass
            is_zero, free = lumped == 0, (lumped == 0).astype(lumped.dtype)
            return cls(system, free, jnp.where(is_zero, 0, 1 / jnp.where(is_zero, 1, lumped)), free)
        # Scaling the rows tells a small capacitance from none.
        rows = lax.stop_gradient(jnp.max(abs(mass), axis=1))
        scales = 1 / jnp.where(rows == 0, 1, rows)
        scaled, threshold = scales[:, None] * mass, 10 * len(mass) * system.traits.eps
        left, values, _ = jnp.linalg.svd(lax.stop_gradient(scaled))
        null = jnp.where((values <= threshold * values[0])[None], left, 0)
        inverse = jnp.linalg.pinv(scaled, rtol=threshold)
        # The first form has a derivative, and the second is exactly zero if M is regular.
        projector = with_tangent_of(-product(scaled, inverse), product(null, null.T))
        free = jnp.eye(len(mass), dtype=mass.dtype) - product(inverse, scaled)
        return cls(system.replace(mass=scaled), projector * scales[None], inverse * scales[None], free)

    def rough_slope(self, f: Array) -> Array:
        return mass_times(self.inverse, f)

    def slope(self, f: Array) -> Array:
        return mass.slope(f) if isinstance(mass := self.system.mass, SparseMass) else self.rough_slope(f)

    def satisfy(self, t: Array, y0: Array) -> tuple[Array, Scalar]:
        """The consistent state and whether it was found; if not, `y0`."""
        start = _Start(self, t, y0)
        y, found = _damped_newton(stop_gradient(start))
        return select(found, root_of(_residual, _solve, y, start), y0), found


class _Start(NamedTuple):
    constraints: Constraints
    t: Array
    y0: Array

    def linearised(self, y: Array) -> tuple[System, PyTree, Array]:
        """A system, J and τ whose M − τJ is the residual's Jacobian."""
        system, algebraic, *_ = self.constraints
        system = system.for_derivatives()
        jacobian = system.jacobian(self.t, y)
        if algebraic.ndim == 1:
            return system, jacobian, algebraic
        dense = DensePencil(len(y), dense_solver(len(y)))
        if not isinstance(system.traits.pencil, DensePencil):
            jacobian = lax.map(lambda v: system.times(jacobian, v), jnp.eye(len(y), dtype=y.dtype)).T
        system = system.replace(traits=dataclasses.replace(system.traits, pencil=dense))
        return system, product(algebraic, jacobian), jnp.ones((), y.dtype)


def _residual(y: Array, start: _Start) -> Array:
    system, algebraic, *_ = start.constraints
    return system.mass_times(y - start.y0) - mass_times(algebraic, system(start.t, y))


def _solve(y: Array, start: _Start, b: Array) -> Array:
    system, jacobian, tau = start.linearised(y)
    return system.solve_differentiably(jacobian, tau, system.frozen().factor(*stop_gradient((jacobian, tau))), b)


class _Search(NamedTuple):
    factor: Array  # The multiple of Newton's correction to try next, or 0 at the end.
    best: Array  # The multiple that has done best, or 0.
    size: Array  # Of the correction that is left there.


def _step_factor(correction_at: Callable[[Array], Array], full: Array) -> Array:
    """The multiple of the `full` correction to take. Corrections are in tolerances.

    It is damped until the next correction shrinks: Deuflhard, Newton Methods for Nonlinear Problems (2004), 3.3. It is
    stretched while that falls short in the same direction, as it does all the way down an exponential. Where nothing
    helps, the full step leaves the local minimum.
    """
    size = jnp.max(abs(full))

    def look(search: _Search) -> _Search:
        factor, left = search.factor, correction_at(search.factor)
        rest, falls_short = jnp.max(abs(left)), jnp.sum(left / size * (full / size)) > 0
        helps = jnp.where(factor > 1, (rest < search.size) & falls_short, rest < (1 - 0.25 * factor) * size)
        stretches = (
            helps & falls_short & (factor < _MOST_STRETCH) & ((factor > 1) | (factor == 1) & (rest > 0.2 * size))
        )
        damps = ~helps & (factor <= 1) & (factor > _LEAST_DAMPING)
        best = jnp.where(helps, factor, search.best)
        return _Search(jnp.where(stretches, 2 * factor, jnp.where(damps, 0.25 * factor, 0)), best, rest)

    one = jnp.ones_like(size)
    return repeat(lambda search: search.factor > 0, look, _Search(jnp.where(size > 1, one, 0), one, size)).best


def _damped_newton(start: _Start) -> tuple[Array, Scalar]:
    """Where the equations overflow or are NaN, the unknowns are halved instead."""

    def iterate(carry: tuple[Scalar, Array, Array]) -> tuple[Scalar, Array, Array]:
        done, y, _ = carry
        system, jacobian, tau = start.linearised(y)
        factors, residual = system.factor(jacobian, tau), _residual(y, start)
        full = -system.solve(factors, residual)
        weights = 1 / system.tolerances((start.t, jnp.maximum(abs(y), abs(y + full))))

        def correction_at(factor: Array) -> Array:
            return -weights * system.solve(factors, _residual(y + factor * full, start))

        size, factor = jnp.max(abs(full) * weights), _step_factor(correction_at, weights * full)
        is_lost = ~all_finite(residual) | (~all_finite(jacobian) & (size == 0) & jnp.any(residual != 0))
        y = jnp.where(is_lost, y - 0.5 * mass_times(start.constraints.free, y), y + factor * full)
        return done + 1, y, jnp.where(is_lost, np.inf, size)

    def unfinished(carry: tuple[Scalar, Array, Array]) -> Scalar:
        return (carry[0] < _MOST_ITERATIONS) & (carry[2] > 0.01)

    _, y, size = repeat(unfinished, iterate, (jnp.int32(0), start.y0, jnp.full((), np.inf, start.y0.dtype)))
    return y, size <= 1
