"""A solution with its derivatives: those that the collocation equations imply on the final mesh.

The mesh stretches with the ends of the interval, but for nodes at a jump. The loops here have a fixed length, so that
reverse mode can turn them round, and skip the batches that are not in use.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from .._core.trees import stop_gradient, with_tangent_of
from .._core.types import PyTree, Scalar
from .._linalg.implicit import root_of
from .._native.hints import most_of_batch
from .._native.subroutines import subroutine
from .._tracing.flow import zeros_unless
from .collocation import Batch, Collocation
from .jumps import following_jumps
from .mesh import Mesh, Unknowns
from .newton import OnMesh
from .sensitivity import StandIn
from .solve import Guess, Limits, Solved, solve
from .structured import Factors


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def solved(equations: Collocation, guess: Guess, limits: Limits, room: int) -> Solved:
    """It has no derivative. But if its equations have one, the mesh is made fine enough for that."""
    return subroutine(functools.partial(solve, room=room))(equations, guess, limits)


@functools.partial(solved.defjvp, symbolic_zeros=True)
def _(room: int, primals: Any, tangents: Any) -> tuple[Solved, Solved]:
    flags = jax.tree.map(lambda x: not isinstance(x, SymbolicZero), tangents[0])
    is_moved = tuple(jax.tree.leaves(replace(flags, singular=jax.tree.map(lambda _: False, flags.singular))))
    stand_in = StandIn(is_moved) if any(is_moved) and primals[0].form.mode == "forward" else None
    result = subroutine(functools.partial(solve, room=room, stand_in=stand_in))(*stop_gradient(primals))
    return result, jax.tree.map(lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), result)


class Found(NamedTuple):
    equations: Collocation
    mesh: Mesh  # With no derivative.
    x: Array  # The same nodes, with theirs.
    has_derivative: Scalar

    @classmethod
    def of(cls, equations: Collocation, result: Solved) -> "Found":
        mesh = result.mesh
        x = equations.stretched(jnp.where(np.arange(len(mesh.x), dtype=np.int32) <= mesh.count, mesh.x, 0))
        return cls(equations, mesh, following_jumps(equations, mesh, result.z, result.found, x), result.has_derivative)


def _mapped(fn: Callable[[Batch], PyTree], found: Found, rows: Array) -> PyTree:
    """`fn` gives a row for each interval of a batch. Those beyond the mesh are of no use, and may be zero."""
    equations, mesh, length = found.equations, found.mesh, found.equations.form.batch
    spare = equations.batch(mesh, stop_gradient(rows[: length + 1]), np.int32(0))

    def of_batch(start: Array, own: tuple[Array, Array], after: tuple[Array, Array]) -> PyTree:
        x, rows = (jnp.concatenate([a, b[None]]) for a, b in zip(own, after, strict=True))
        batch = equations.batch(mesh, rows, start, spare)
        return fn(batch._replace(left=with_tangent_of(x[:-1], batch.left), right=with_tangent_of(x[1:], batch.right)))

    @jax.checkpoint
    def if_in_use(given: tuple[Array, Any, Any]) -> PyTree:
        return zeros_unless(given[0] < most, lambda: of_batch(*given))

    most, starts = most_of_batch(mesh.count), np.arange(0, len(rows) - length, length, dtype=np.int32)
    batches = tuple(x[:-length].reshape(len(starts), length, *x.shape[1:]) for x in (found.x, rows))
    results = lax.map(if_in_use, (starts, batches, (found.x[length::length], rows[length::length])))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)


def _residual(z: Unknowns, found: Found) -> Unknowns:
    equations, mesh = found[:2]

    def of_batch(batch: Batch) -> Array:
        return jnp.where(batch.in_use[:, None], equations.residuals(batch, equations.slopes(batch, z.p)), 0)

    rows = jnp.pad(_mapped(of_batch, found, z.rows), ((0, equations.form.batch), (0, 0)))
    return equations.closed(mesh, rows, equations.ends(mesh, z))


def _factors(z: Unknowns, found: Found) -> Factors:
    """Where there is no derivative, it is NaN."""
    on_mesh = OnMesh(found.equations, found.mesh)
    factors = on_mesh.factors(z, on_mesh.sizes(z))
    return factors._replace(inverse=jnp.where(found.has_derivative, factors.inverse, np.nan))


def _solve(z: Unknowns, found: Found, b: Unknowns) -> Unknowns:
    factors = subroutine(_factors)(*stop_gradient((z, found)))
    solves = (lambda _, b, fn=subroutine(fn): fn(factors, b) for fn in (Factors.solve, Factors.solve_transposed))

    def times(v: Unknowns) -> Unknowns:
        return jax.jvp(functools.partial(_residual, found=found), (z,), (v,))[1]

    # JAX 0.10 transposes a solve only if each part of its right side is linear, and a constant zero is not.
    return lax.custom_linear_solve(times, b._replace(p=b.p + 0 * b.rows[0, 0]), *solves)


class Pieces(NamedTuple):
    """Each array has a row for each interval. Those beyond the mesh are of no use."""

    polynomials: Array
    end_slopes: Array
    p: Array


def pieces(found: Found, z: Unknowns) -> Pieces:
    equations, z = found.equations, root_of(_residual, _solve, z, found)

    def of_batch(batch: Batch) -> tuple[Array, Array]:
        slopes = equations.slopes(batch, z.p)
        ends = slopes[:, :: equations.form.points - 1]
        return equations.polynomials(batch, slopes).transpose(2, 1, 0), ends.transpose(2, 1, 0)

    polynomials, end_slopes = _mapped(of_batch, found, z.rows)
    return Pieces(polynomials, end_slopes, z.p)
