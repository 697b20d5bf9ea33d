"""Restarted GMRES: Saad and Schultz, SIAM J. Sci. Stat. Comput. 7 (1986).

Lineax's always runs a whole cycle, and JAX's must transpose the preconditioner even for a plain solve. This one stops
at the first iteration that is good enough, which in a time step is often the second or third.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.trees import cast, read_row, write_row
from .._core.types import Scalar
from .._tracing.flow import repeat, when
from .dense import product

Linear = Callable[[Array], Array]

_RESTART = 30


class _Arnoldi(NamedTuple):
    k: Scalar
    basis: Array
    rotation: Array  # The product of the Givens rotations so far.
    triangle: Array  # The rotated Hessenberg matrix, a column in each row.


def _norm(x: Array) -> Array:
    return jnp.sqrt(jnp.sum((x * x.conj()).real))


def _extend(operator: Linear, state: _Arnoldi) -> _Arnoldi:
    k, basis, rotation, triangle = state

    def project_out(carry: tuple[Scalar, Array, Array]) -> tuple[Scalar, Array, Array]:
        i, w, column = carry
        v = read_row(basis, i)
        overlap = jnp.sum(v.conj() * w)
        return i + 1, w - overlap * v, write_row(column, i, overlap)

    start = jnp.int32(0), operator(read_row(basis, k)), jnp.zeros_like(rotation[0])
    _, w, column = repeat(lambda carry: carry[0] <= k, project_out, start)
    length = cast(_norm(w), w.dtype)
    column = product(rotation, column)
    radius = cast(jnp.hypot(abs(read_row(column, k)), length.real), w.dtype)
    cos, sin = read_row(column, k) / radius, length / radius
    upper, lower = read_row(rotation, k), read_row(rotation, k + 1)
    rotation = write_row(write_row(rotation, k, cos.conj() * upper + sin * lower), k + 1, cos * lower - sin * upper)
    basis = write_row(basis, k + 1, w / jnp.where(length == 0, 1, length))
    return _Arnoldi(k + 1, basis, rotation, write_row(triangle, k, write_row(column, k, radius)[:-1]))


def _cycle(operator: Linear, residual: Array, tolerance: Scalar) -> tuple[Array, Scalar]:
    """A correction, and the size of the residual that it leaves."""
    m, size = min(_RESTART, len(residual)), _norm(residual)

    def left(state: _Arnoldi) -> Scalar:
        return size * abs(read_row(state.rotation, state.k)[0])

    basis = write_row(jnp.zeros((m + 1, len(residual)), residual.dtype), 0, residual / cast(size, residual.dtype))
    start = _Arnoldi(jnp.int32(0), basis, *(jnp.eye(n, dtype=residual.dtype) for n in (m + 1, m)))
    end = repeat(lambda state: (state.k < m) & (left(state) > tolerance), lambda state: _extend(operator, state), start)

    def substitute(carry: tuple[Scalar, Array, Array]) -> tuple[Scalar, Array, Array]:
        i, right, x = carry
        column = read_row(end.triangle, i)
        weight = read_row(right, i) / read_row(column, i)
        return i - 1, right - weight * column, x + weight * read_row(end.basis, i)

    last = end.k - 1, cast(size, residual.dtype) * end.rotation[:m, 0], jnp.zeros_like(residual)
    return repeat(lambda carry: carry[0] >= 0, substitute, last)[2], left(end)


def gmres(operator: Linear, precondition: Linear, b: Array, tolerance: Scalar, cycles: int) -> Array:
    """Solve `operator(x) = b` until the residual's 2-norm is within `tolerance`; NaN if that is not reached.

    The preconditioner acts on the right, so a poor one cannot hide a residual.
    """

    def restart(carry: tuple[Scalar, Array, Scalar]) -> tuple[Scalar, Array, Scalar]:
        done, x, _ = carry
        residual = when(done > 0, lambda b: b - operator(x), b)
        correction, left = _cycle(lambda v: operator(precondition(v)), residual, tolerance)
        return done + 1, x + precondition(correction), left

    start = jnp.int32(0), jnp.zeros_like(b), _norm(b)
    _, x, left = repeat(lambda carry: (carry[0] < cycles) & (carry[2] > tolerance), restart, start)
    return jnp.where((left <= tolerance) & (left < np.inf), x, np.nan)
