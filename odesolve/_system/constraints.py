"""The algebraic equations that a singular mass matrix hides, and states that satisfy them.

The state moves only within the null space of M, so M y, the charges or the differential components, keeps its value.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.trees import select, stop_gradient, with_tangent_of
from .._core.types import Scalar
from .._linalg.dense import dense_solver, product
from .._linalg.mass import SparseMass, mass_times, row_sizes
from .._linalg.pencil import DensePencil
from .roots import Matrix, faulty_rows, root
from .system import System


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
        y, found = root(_Start(self, t, y0), y0)
        return select(found, y, y0), found

    def faulty_equations(self, t: Array, y: Array) -> Array:
        """Flags on those that keep `satisfy` from finding a state."""
        rows, algebraic = faulty_rows(_Start(self, t, y), y), stop_gradient(self.algebraic)
        if algebraic.ndim == 1:
            return rows & (algebraic != 0)
        return rows & (jnp.diagonal(algebraic) > self.system.traits.eps**0.5 * jnp.max(abs(algebraic), axis=0))


class _Start(NamedTuple):
    constraints: Constraints
    t: Array
    y0: Array

    def residual(self, y: Array) -> Array:
        system, algebraic, *_ = self.constraints
        return system.mass_times(y - self.y0) - mass_times(algebraic, system(self.t, y))

    def matrix(self, y: Array) -> Matrix:
        system, algebraic, *_ = self.constraints
        system = system.for_derivatives()
        jacobian = system.jacobian(self.t, y)
        if algebraic.ndim == 1:
            return Matrix(system, jacobian, algebraic)
        dense = DensePencil(len(y), dense_solver(len(y)))
        if not isinstance(system.traits.pencil, DensePencil):
            jacobian = lax.map(lambda v: system.times(jacobian, v), jnp.eye(len(y), dtype=y.dtype)).T
        system = system.replace(traits=dataclasses.replace(system.traits, pencil=dense))
        return Matrix(system, product(algebraic, jacobian), jnp.ones((), y.dtype))

    def tolerances(self, sizes: Array) -> Array:
        return self.constraints.system.tolerances((self.t, sizes))

    def weights(self, sizes: Array) -> Array:
        return 1 / self.tolerances(sizes)

    def rescued(self, y: Array) -> Array:
        """Where the equations overflow or are NaN, the unknowns are halved."""
        return y - 0.5 * mass_times(self.constraints.free, y)
