"""Nonlinear equations whose Jacobian is the matrix M − τJ of a `System`: their root, or the rows that forbid one."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.random import scattered
from .._core.trees import all_finite, stop_gradient
from .._core.types import PyTree, Scalar
from .._linalg.implicit import root_of
from .._linalg.mass import entries_of
from .._linalg.pencil import MatrixFreePencil
from .damped import Correction, damped_newton
from .system import System

_MOST_ITERATIONS = 100
# A matrix is singular if a solve with it is wrong by this share, in double and in single precision.
_SINGULAR = {8: 0.02, 4: 0.5}
# Rounding leaves up to so many ulps of a row's terms in its residual.
_ROUNDING = 16
# A row is at fault if it has this share of the largest part in a dependence, or in the residual.
_AT_FAULT = 1e-3


class Matrix(NamedTuple):
    """M − τJ. τ is a number, or one for each row."""

    system: System
    jacobian: PyTree
    tau: Array

    def times(self, v: Array) -> Array:
        return self.system.mass_times(v) - self.tau * self.system.times(self.jacobian, v)

    def factors(self) -> PyTree:
        system, jacobian, tau = stop_gradient(self)
        return system.factor(jacobian, tau)

    def row_sizes(self, sizes: Array) -> Array:
        """About the largest term of each row, for unknowns of these `sizes`."""
        return jnp.maximum(abs(self.times(sizes * scattered(sizes, 0.3))), abs(self.times(sizes)))


class Posed(Protocol):
    """Equations, as a pytree that holds all their arrays."""

    def residual(self, x: Array) -> Array: ...

    def matrix(self, x: Array) -> Matrix: ...

    def tolerances(self, sizes: Array) -> Array: ...

    def weights(self, sizes: Array) -> Array:
        """Of the corrections, where 1 is the tolerance."""

    def rescued(self, x: Array) -> Array:
        """Another guess, for an iterate at which the equations overflow or their Jacobian is singular."""


def _is_regular(matrix: Matrix, factors: PyTree, tolerances: Array) -> Scalar:
    """Each unknown is measured by how far the others can move it, so that units such as femtofarads do not matter."""
    if isinstance(matrix.system.traits.pencil, MatrixFreePencil):
        return True
    probe = scattered(tolerances, 0.2)
    reach = matrix.system.solve(factors, matrix.row_sizes(tolerances) * scattered(tolerances, 0.7))
    scales = jnp.maximum(tolerances, abs(reach))
    error = matrix.system.solve(factors, matrix.times(scales * probe)) / scales - probe
    return jnp.max(abs(error)) < _SINGULAR[probe.dtype.itemsize]


def _correction(posed: Posed, x: Array) -> Correction:
    matrix, residual = posed.matrix(x), posed.residual(x)
    factors, noise = matrix.factors(), _ROUNDING * matrix.system.traits.eps * matrix.row_sizes(abs(x))
    full = -matrix.system.solve(factors, residual)
    weights = posed.weights(jnp.maximum(abs(x), abs(x + full)))
    size = jnp.max(abs(full) * weights)
    is_lost, is_exact = ~all_finite(residual) | ~(size < np.inf), jnp.all((abs(residual) <= noise) & (noise < np.inf))
    size = jnp.where(is_lost, np.inf, jnp.where(is_exact, 0, size))

    def left_after(factor: Array) -> tuple[Array, Scalar]:
        left = -weights * matrix.system.solve(factors, posed.residual(x + factor * full))
        return jnp.max(abs(left)), jnp.sum(left / size * (weights * full / size)) > 0

    def taken(factor: Array, _: Array) -> tuple[Array, Array]:
        return jnp.where(is_lost, posed.rescued(x), x + factor * full), size

    return Correction(size, left_after, taken, _is_regular(matrix, factors, posed.tolerances(abs(x))))


def _residual(x: Array, posed: Posed) -> Array:
    return posed.residual(x)


def solve_at(x: Array, posed: Posed, b: Array) -> Array:
    """With the Jacobian at `x`, differentiably."""
    matrix = posed.matrix(x)
    return matrix.system.solve_differentiably(matrix.jacobian, matrix.tau, matrix.factors(), b)


def root(posed: Posed, guess: Array) -> tuple[Array, Scalar]:
    """The root with its derivatives, and whether it was found."""
    fixed = stop_gradient(posed)
    x, is_found, _ = damped_newton(lambda x: _correction(fixed, x), stop_gradient(guess), guess.dtype, _MOST_ITERATIONS)
    return root_of(_residual, solve_at, x, posed), is_found


def _dependent(matrix: Matrix, tolerances: Array, sizes: Array) -> Array:
    """Each row's part in a combination that vanishes, by a step of inverse iteration with a small shift."""
    system, jacobian, _ = matrix
    shift = system.traits.eps**0.5 * sizes / tolerances
    shift = jnp.diag(shift) if jacobian.ndim == 2 else entries_of(shift, system.traits.pencil.pattern)  # type: ignore[arg-type]
    factors = matrix._replace(jacobian=jacobian + shift).factors()
    return abs(system.solve(factors, scattered(sizes, 0.1) / tolerances, transposed=True)) * sizes


def faulty_rows(posed: Posed, x: Array) -> Array:
    """Flags on the rows that depend on each other at `x`, or if none do, on those that it does not satisfy."""
    posed, x = stop_gradient((posed, x))
    matrix, tolerances = posed.matrix(x), posed.tolerances(abs(x))
    sizes = matrix.row_sizes(tolerances)
    sizes = jnp.where(sizes > 0, sizes, 1)
    unsatisfied = ~(abs(posed.residual(x)) <= sizes)
    if isinstance(matrix.system.traits.pencil, MatrixFreePencil):
        return unsatisfied
    parts = _dependent(matrix, tolerances, sizes)
    is_singular = jnp.max(parts) > _AT_FAULT * matrix.system.traits.eps**-0.5
    return jnp.where(is_singular, parts > _AT_FAULT * jnp.max(parts), unsatisfied)
