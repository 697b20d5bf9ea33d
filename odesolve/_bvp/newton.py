"""Newton's method for the collocation equations on one mesh."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.trees import read_row, write_row
from .._core.types import Scalar
from .._linalg.jacobian import Mode, dense_jacobian, finite_or_zero, increments
from .._system.damped import CONVERGED, Correction, Root, damped_newton
from .collocation import Collocation
from .mesh import Mesh, Unknowns, buffer, each, in_use, part, with_part
from .structured import Factors, Sweep

# It gives up on a mesh where the correction must be damped more than this.
_LEAST_DAMPING = 1e-4
_SINGULAR = {8: 2e-13, 4: 1e-6}  # The least pivot of a regular matrix, in double and in single precision.
_FAR = 2  # A correction of so many times an unknown's size.
# A component counts as at least this share of the largest.
_LEAST_SCALE = 1e-6


class Aim(NamedTuple):
    """Its tolerances are relative to each component's largest value."""

    sought: Array
    enough: Array  # If the iteration gets no further.
    iterations: Scalar  # The most.
    is_level: Scalar  # Whether small components count as 1. Otherwise one that must grow from nothing is held back.


class Iterate(NamedTuple):
    z: Unknowns
    least_pivot: Array  # Of the Jacobian that led here.


class OnMesh(NamedTuple):
    equations: Collocation
    mesh: Mesh

    def _in_use(self, rows: Array, start: Scalar) -> Array:
        """A batch of rows, for each point and component, with zeros beyond the last value."""
        size, points, length, *_ = self.equations.form
        flags = in_use(start * (points - 1), length * (points - 1), self.mesh.count * (points - 1) + 1)
        return jnp.where(flags[:, None], part(rows, start, length).reshape(-1, size), 0)

    def _folded(self, body: Callable[[Array, Any], Any], init: Any) -> Any:
        """Over the batches of all the rows."""
        return each(self.mesh.count + 1, body, init, self.equations.form.batch)

    def sizes(self, z: Unknowns) -> Array:
        """The largest value of each component, and the size of each parameter."""
        zeros = jnp.zeros(self.equations.form.size, z.rows.dtype)
        largest = self._folded(lambda i, x: jnp.maximum(x, jnp.max(abs(self._in_use(z.rows, i)), 0)), zeros)
        return jnp.concatenate([largest, abs(z.p)])

    def overlaps(self, a: Unknowns, b: Unknowns, weights: Array) -> Array:
        """The weighted means of a² and of a b."""
        size, points = self.equations.form[:2]

        def products(a: Array, b: Array, weights: Array) -> Array:
            return jnp.stack([jnp.sum((weights * a) * (weights * x)) for x in (a, b)])

        def added(i: Array, total: Array) -> Array:
            return total + products(self._in_use(a.rows, i), self._in_use(b.rows, i), weights[None, :size])

        total = self._folded(added, jnp.zeros(2, weights.dtype))
        return total / (self.mesh.count * (points - 1) + 1).astype(weights.dtype) + products(a.p, b.p, weights[size:])

    def moved(self, z: Unknowns, factor: Array, change: Unknowns, shift: Scalar = 0) -> Unknowns:
        """`z` less a multiple of the `change`, which may be NaN if that multiple is zero."""
        length = self.equations.form.batch

        def less(old: Array, change: Array) -> Array:
            return old + shift - jnp.where(factor == 0, 0, factor * change)

        rows = self._folded(lambda i, rows: with_part(rows, i, less(*part((rows, change.rows), i, length))), z.rows)
        return Unknowns(rows, less(z.p, change.p))

    def residual(self, z: Unknowns, factor: Array, change: Unknowns) -> Unknowns:
        """At `z` less a multiple of the `change`."""
        equations, mesh = self
        p, length = z.p - factor * change.p, equations.form.batch

        def add(i: Array, rows: Array) -> Array:
            batch = equations.batch(mesh, part(z.rows, i, length + 1) - factor * part(change.rows, i, length + 1), i)
            return with_part(rows, i, equations.residuals(batch, equations.slopes(batch, p)))

        rows = each(mesh.count, add, buffer(len(z.rows), z.rows[0]), length)
        return equations.closed(mesh, rows, equations.ends(mesh, z) - factor * equations.ends(mesh, change))

    def factors(self, z: Unknowns, sizes: Array) -> Factors:
        """A parameter is scaled by its own size, however small, as an energy in joules is."""
        (equations, mesh), (size, _, length, mode, _) = self, self.equations.form
        scales = jnp.concatenate([scales_of(sizes[:size]), jnp.where(sizes[size:] > 0, sizes[size:], 1)])
        ends = equations.ends(mesh, z)

        def over_batch(start: Array, sweep: Sweep) -> Sweep:
            batch = equations.batch(mesh, part(z.rows, start, length + 1), start)
            blocks = equations.blocks(batch, equations.derivatives(batch, z.p, scales))
            count = jnp.minimum(length, mesh.count - start)
            return each(count, lambda i, sweep: sweep.over(start + i, read_row(blocks, i), scales), sweep)

        sweep = each(mesh.count, over_batch, Sweep.first(len(z.rows), z.rows.shape[1], size, scales), length)
        steps = increments(ends, jnp.concatenate([scales[:size], scales]), float(jnp.finfo(ends.dtype).eps))
        return sweep.closed(finite_or_zero(_jacobian(mode, equations.conditions, ends, steps)), scales, mesh.count)

    def _snapped(self, z: Unknowns, change: Unknowns, sizes: Array) -> Unknowns:
        """An end's value that the `change` takes to zero but for rounding gets there: the field may take its root."""
        size, rows = self.equations.form.size, change.rows
        noise = jnp.pad(8 * float(jnp.finfo(sizes.dtype).eps) * sizes[:size], (0, rows.shape[1] - size))
        for i in (np.int32(0), self.mesh.count):
            old, own = read_row((z.rows, rows), i)
            rows = write_row(rows, i, jnp.where(abs(old - own) < noise, old, own))
        return change._replace(rows=rows)

    def _correction(self, z: Unknowns, aim: Aim) -> Correction:
        sizes, count = self.sizes(z), self.equations.form.size
        factors, zero = self.factors(z, sizes), jnp.zeros_like(aim.sought)
        full = self._snapped(z, factors.solve(self.residual(z, zero, z)), sizes)
        changes = self.sizes(full)
        weights = 1 / (aim.sought * scales_of(jnp.maximum(sizes, changes), aim.is_level))
        is_regular = is_sound(factors)
        size = jnp.sqrt(self.overlaps(full, full, weights)[0])
        size = jnp.where(is_regular & (size < np.inf), size, np.inf)

        def left_after(factor: Array) -> tuple[Array, Scalar]:
            square, overlap = self.overlaps(factors.solve(self.residual(z, factor, full)), full, weights)
            return jnp.sqrt(square), overlap > 0

        def taken(factor: Array, left: Array) -> tuple[Iterate, Array]:
            helps = (left < np.inf) & (factor >= _LEAST_DAMPING)
            # A guess of zero at which the equations are singular or NaN is moved off.
            is_blank = (size == np.inf) & jnp.all(sizes[:count] == 0)
            # An eigenfunction that is guessed far too small throws its eigenvalue far. So it is first corrected alone.
            is_far = (changes > _FAR * sizes) & (sizes > 0) & (size < np.inf)
            is_rescaled = jnp.any(is_far[:count]) & jnp.any(is_far[count:]) & ~aim.is_level & (left > CONVERGED)
            factor = jnp.where(is_rescaled, 1, jnp.where(helps, factor, 0))
            new = self.moved(
                z, factor, full._replace(p=jnp.where(is_rescaled, 0, full.p)), jnp.where(is_blank, 1, zero)
            )

            is_enough, is_settled = size * aim.sought <= aim.enough, (factor == 1) & (left < 1e-4 * CONVERGED)
            cases = [is_blank | is_rescaled, is_settled, is_enough & helps, is_enough, helps]
            distance = jnp.select(cases, [zero + np.inf, zero, jnp.minimum(size, 1), zero, size], np.nan)
            return Iterate(new, factors.least_pivot), distance

        return Correction(size, left_after, taken, is_regular)

    def solved(self, z: Unknowns, aim: Aim) -> Root:
        start = Iterate(z, jnp.ones_like(aim.sought))
        return damped_newton(lambda x: self._correction(x.z, aim), start, aim.sought.dtype, aim.iterations)


def _jacobian(mode: Mode, fn: Callable[[Array], Array], x: Array, steps: Array) -> Array:
    return jax.jacrev(fn)(x) if mode == "reverse" else dense_jacobian(mode, fn, x, steps)


def is_sound(factors: Factors) -> Scalar:
    return factors.least_pivot > _SINGULAR[factors.inverse.dtype.itemsize]


def scales_of(sizes: Array, is_level: Scalar = False) -> Array:
    """A component that is only rounding has no size of its own."""
    largest, eps = jnp.minimum(jnp.max(sizes), 1), float(jnp.finfo(sizes.dtype).eps)
    least = jnp.where(is_level | (sizes < 100 * eps * largest), largest, _LEAST_SCALE * largest)
    return jnp.where(sizes > 0, jnp.maximum(sizes, least), 1)
