"""Finding an eigenvalue λ of M y′ = J y that has a positive real part, from a few solves with M − τJ.

The operator (M − τJ)⁻¹ M has the eigenvalues μ = 1 / (1 − τλ). Arnoldi's process on it resolves those with |λ| near
1 / τ, and λ grows exactly if |2μ − 1| > 1: Meerbergen and Roose, IMA J. Numer. Anal. 16 (1996).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.times import eps
from .._core.trees import read_row, select, write_row
from .._core.types import Scalar
from .._tracing.flow import count, repeat
from .dense import product
from .krylov import Linear

KRYLOV_SIZE = 12
# So many squarings tell a growth of a ten-thousandth in each radian from none.
_SQUARINGS = 22
_MOST_RESCALINGS = 24


class Mode(NamedTuple):
    """An estimate of an eigenvalue. It may be NaN."""

    modulus: Array  # τ|λ|
    growth: Array  # Re λ / |λ|, from −1 to 1.
    doubt: Array  # The relative error of λ that its residual suggests.
    vector: Array  # A real one in its invariant subspace.

    @property
    def may_grow(self) -> Scalar:
        return self.growth > -jnp.minimum(3 * self.doubt, 0.5)


def _unit(v: Array, least: Scalar = 0) -> tuple[Array, Array]:
    """`v` with length 1, and its length. Both are zero if that is no more than `least`."""
    length = jnp.sqrt(jnp.sum(v * v))
    is_lost = length <= least
    return v * jnp.where(is_lost, 0, 1 / length), jnp.where(is_lost, 0, length)


def _arnoldi(operator: Linear, start: Array, size: int) -> tuple[Array, Array]:
    """Orthonormal rows V and a matrix H, such that the operator takes row k of V to row k of H V."""
    index = np.arange(size + 1, dtype=np.int32)

    def extended(k: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        def orthogonalised(_: Scalar, parts: tuple[Array, Array]) -> tuple[Array, Array]:
            overlaps = product(basis, parts[0])
            return parts[0] - product(overlaps, basis), parts[1] + overlaps

        basis, images = carry
        rest, overlaps = count(2, orthogonalised, (operator(read_row(basis, k)), jnp.zeros_like(images[0])))
        new, length = _unit(rest, 100 * eps(start))
        return write_row(basis, k + 1, new), write_row(images, k, jnp.where(index == k + 1, length, overlaps))

    basis = jnp.pad(_unit(start)[0][None], ((0, size), (0, 0)))
    return count(size, extended, (basis, jnp.zeros((size, size + 1), start.dtype)))


def _dominant(matrix: Array, squarings: int) -> Array:
    """A row in the invariant subspace of the eigenvalue, or complex pair, with the largest modulus."""

    def squared(_: Scalar, power: Array) -> Array:
        power = product(power, power)
        return power * (1 / jnp.max(abs(power)))

    return _unit(count(squarings, squared, matrix)[0])[0]


def _ritz_mode(images: Array, first: Array) -> Mode:
    """From the plane of `first` and its image, in the coordinates of Arnoldi's basis."""
    image = product(first, images)
    a = jnp.sum(image[:-1] * first)
    second, b = _unit(image[:-1] - a * first, eps(first) ** 0.5)
    other = product(second, images)
    c, d = jnp.sum(other[:-1] * first), jnp.where(b == 0, a, jnp.sum(other[:-1] * second))
    residuals = image - jnp.pad(a * first + b * second, (0, 1)), other - jnp.pad(c * first + d * second, (0, 1))

    mean, discriminant = (a + d) / 2, ((a - d) / 2) ** 2 + b * c
    real = mean + jnp.sign(mean - 0.5) * jnp.sqrt(jnp.maximum(discriminant, 0))  # Of μ.
    imaginary_squared = jnp.maximum(-discriminant, 0)
    size, distance = jnp.sqrt(real**2 + imaginary_squared), jnp.sqrt((real - 1) ** 2 + imaginary_squared)
    growth = (real * (real - 1) + imaginary_squared) / (size * distance)
    return Mode(distance / size, growth, _unit(jnp.concatenate(residuals))[1] / (size * distance), first)


def rules_out_growth(diagonal: Array, magnitudes: Linear, scales: Array, least: Array) -> Scalar:
    """Whether Gershgorin's discs show that no λ beyond the modulus `least` grows. `magnitudes` multiplies by |J|.

    That holds if each radius is below the distance from its disc's centre to all such λ. The radii depend on the
    `scales` of the components, which each product improves.
    """
    distances = jnp.where(diagonal < 0, jnp.hypot(least, diagonal), least - diagonal)

    def rescaled(carry: tuple[Scalar, Array, Scalar]) -> tuple[Scalar, Array, Scalar]:
        done, x, _ = carry
        radii = (magnitudes(x) - abs(diagonal) * x) / distances
        return done + 1, scales + radii, jnp.all(radii < x)

    is_possible = jnp.all(distances > 0)
    start = jnp.int32(0), scales, jnp.array(False)
    return repeat(lambda carry: is_possible & ~carry[2] & (carry[0] < _MOST_RESCALINGS), rescaled, start)[2]


def least_stable_mode(operator: Linear, start: Array) -> Mode:
    """Of those that the `operator` (M − τJ)⁻¹ M reaches from `start`.

    If none seems to grow, it is the one that oscillates most clearly, which a better τ may show to grow after all.
    """
    size = min(KRYLOV_SIZE, len(start))
    basis, images = _arnoldi(operator, start, size)
    identity = np.eye(size, dtype=start.dtype)
    cayley = 2 * images[:, :-1] - identity
    mode = _ritz_mode(images, _dominant(cayley, _SQUARINGS))
    if size < len(start):
        # Chebyshev's polynomial is at most 1 on the real eigenvalues that decay, and larger off the real axis.
        other = _ritz_mode(images, _dominant(2 * product(cayley, cayley) - identity, 6))
        is_clear = (mode.growth > 0) & (mode.modulus > 0.01) & (mode.modulus < 100)
        mode = select(is_clear & ~(other.may_grow & (other.doubt < mode.doubt)), mode, other)
    return mode._replace(vector=product(mode.vector, basis[:-1]))
