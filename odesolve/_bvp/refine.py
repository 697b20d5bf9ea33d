"""The next mesh: intervals with a large residual are split, and pairs with a very small one are joined."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.trees import cast, horner, read_row, write_row
from .._core.types import Scalar
from .._linalg.dense import product
from .._tracing.flow import count, repeat
from .collocation import Collocation
from .mesh import Mesh, Unknowns, buffer, each, in_use, part, with_part

# In tolerances: the residual that calls for a split, that which it aims for, and the most that a join should leave.
_SPLIT, _AIM, _JOINED = 0.7, 0.4, 0.03
# Above this, a residual says little of how short the interval must be.
_ROUGH = 0.1
_MOST_PIECES, _ROUGH_PIECES = 8, 2
# An interval at an end that spans so many e-foldings may hide a layer. Its pieces then shrink by this factor.
_STIFF, _GRADING = 30, 4.0


class Assessed(NamedTuple):
    """Each array has a row for each interval."""

    polynomials: Array
    residuals: Array
    end_slopes: Array
    largest: Array  # Of the residuals. It is infinite if any is NaN.


def assessed(equations: Collocation, mesh: Mesh, z: Unknowns) -> Assessed:
    size, points, length, *_ = equations.form

    def add(start: Array, old: Assessed) -> Assessed:
        batch = equations.batch(mesh, part(z.rows, start, length + 1), start)
        slopes = equations.slopes(batch, z.p)
        polynomials = equations.polynomials(batch, slopes)
        residuals = equations.rms_residuals(batch, polynomials, z.p)
        residuals = jnp.where(residuals < np.inf, residuals + _tiny(residuals), np.inf)
        new = polynomials.transpose(2, 1, 0), residuals, slopes[:, :: points - 1].transpose(2, 1, 0)
        return Assessed._make([*with_part(old[:3], start, new), jnp.maximum(old.largest, jnp.max(residuals))])

    zero = jnp.zeros((), z.rows.dtype)
    like = jnp.zeros((points + 1, size), zero.dtype), zero, jnp.zeros((2, size), zero.dtype)
    return each(mesh.count, add, Assessed._make([*buffer(len(z.rows), like), zero]), length)


def _tiny(x: Array) -> float:
    return float(jnp.finfo(x.dtype).tiny)


def _fastest_rate(matrix: Array) -> Array:
    """About the largest modulus of an eigenvalue."""

    def squared(k: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        size = jnp.maximum(jnp.max(abs(carry[0])), _tiny(matrix))
        return product(carry[0] / size, carry[0] / size), carry[1] + jnp.log(size) * jnp.exp2(-cast(k, size.dtype))

    return jnp.exp(count(6, squared, (matrix, jnp.zeros_like(matrix[0, 0])))[1])


def _layers(equations: Collocation, mesh: Mesh, z: Unknowns, is_rough: Array) -> Array:
    """How many pieces the first and the last interval need to reach any layer, or 0.

    Collocation does not damp what it fails to resolve, so a layer at an end makes every residual large.
    """
    size, _, length, *_ = equations.form

    def at_end(side: Scalar, pieces: Array) -> Array:
        start = side * (mesh.count - 1)
        batch = equations.batch(mesh, part(z.rows, start, length + 1), start)
        derivatives = equations.derivatives(batch, z.p, jnp.ones(size + len(z.p), z.rows.dtype))[:size, :, :, 0]
        jacobian = jnp.where(side == 0, derivatives[..., 0], derivatives[..., -1])
        span = (batch.right - batch.left)[0] * _fastest_rate(jacobian)
        wanted = jnp.minimum(jnp.ceil(jnp.log(span) / np.log(_GRADING)), _MOST_PIECES)
        return write_row(pieces, side, cast(jnp.where(read_row(is_rough, side) & (span > _STIFF), wanted, 0), np.int32))

    return each(jnp.where(jnp.any(is_rough), np.int32(2), np.int32(0)), at_end, jnp.zeros(2, np.int32))


class _Plan(NamedTuple):
    equations: Collocation
    mesh: Mesh
    found: Assessed
    tolerance: Array
    layers: Array
    least_split: Array  # The residual below which an interval is not split.

    def pieces(self, i: Array, residuals: Array) -> Array:
        """Into which the intervals `i` are split."""
        wanted = jnp.ceil((residuals / (_AIM * self.tolerance)) ** (1 / self.equations.form.points))
        wanted = cast(jnp.minimum(wanted, jnp.where(residuals > _ROUGH, _ROUGH_PIECES, _MOST_PIECES)), np.int32)
        wanted = jnp.where((residuals > self.least_split) & ~jnp.any(self.layers > 0), jnp.maximum(wanted, 2), 1)
        return jnp.where(self.graded(i) > 0, self.graded(i), wanted)

    def graded(self, i: Array) -> Array:
        return jnp.maximum(jnp.where(i == 0, self.layers[0], 0), jnp.where(i == self.mesh.count - 1, self.layers[1], 0))

    def joins(self, i: Array) -> Scalar:
        """Whether interval i and the next become one."""
        (a, b, c), residuals = part(self.mesh.x, i, 3), part(self.found.residuals, i, 2)
        expected = residuals * ((c - a) / jnp.stack([b - a, c - b])) ** self.equations.form.points
        is_free = (i + 1 < self.mesh.count) & ~read_row(self.mesh.is_given, i + 1)
        return is_free & jnp.all((expected < _JOINED * self.tolerance) & (residuals < self.least_split))

    def intervals(self) -> Array:
        def add(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            i, total = carry
            joins = self.joins(i)
            pieces = jnp.where(joins, 1, self.pieces(i, read_row(self.found.residuals, i)))
            return i + 1 + cast(joins, np.int32), total + pieces

        return repeat(lambda carry: carry[0] < self.mesh.count, add, (jnp.int32(0), jnp.int32(0)))[1]

    def fraction(self, i: Array, j: Array, pieces: Array) -> Array:
        """Where piece j of interval i begins."""
        j, pieces = (cast(x, self.tolerance.dtype) for x in (j, pieces))
        towards_left, towards_right = _GRADING ** (j - pieces), 1 - _GRADING**-j
        graded = jnp.where((i == 0) & (self.layers[0] > 0), towards_left, towards_right)
        return jnp.where(j == 0, 0, jnp.where(j == pieces, 1, jnp.where(self.graded(i) > 0, graded, j / pieces)))


def _fitted(plan: _Plan, most: Scalar) -> tuple[_Plan, Array]:
    """If there is no room for all the splits, only the worst intervals get theirs."""

    def stricter(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        least = jnp.where(carry[1] < 0, carry[0], jnp.maximum(4 * carry[0], plan.tolerance))
        return least, plan._replace(least_split=least).intervals()

    def goes_on(carry: tuple[Array, Array]) -> Scalar:
        return (carry[1] < 0) | ((carry[1] > most) & (4 * carry[0] < plan.found.largest))

    least, total = repeat(goes_on, stricter, (plan.least_split, jnp.int32(-1)))
    return plan._replace(least_split=least), total


def _interpolated(equations: Collocation, found: Assessed, i: Array, theta: Array) -> Array:
    """A rough polynomial may swing widely, so there it is the line between the ends."""
    polynomial, theta = read_row(found.polynomials, i), theta[:, None]
    line = polynomial[0][None] + theta * jnp.sum(polynomial[1:], 0)[None]
    return jnp.where(read_row(found.residuals, i) < 1, horner([x[None] for x in polynomial], theta), line)


def refined(
    equations: Collocation, mesh: Mesh, z: Unknowns, found: Assessed, tolerance: Array, most: Scalar, splits_all: Scalar
) -> tuple[Mesh, Unknowns, Scalar]:
    """Also whether the mesh has at `most` so many intervals. If not, nothing is of use."""
    least = jnp.where(splits_all, 0, _SPLIT * tolerance)
    is_rough = jnp.stack([found.residuals[0], read_row(found.residuals, mesh.count - 1)]) > least
    plan = _Plan(equations, mesh, found, tolerance, _layers(equations, mesh, z, is_rough), least)
    plan, total = _fitted(plan, most)
    points = cast(equations.rule.points[:-1], tolerance.dtype)

    def add(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        """Piece j of interval i, or that interval and the next, becomes interval `new`."""
        i, j, new, *rows = carry
        (a, b, c), joins = part(mesh.x, i, 3), plan.joins(i)
        pieces = jnp.where(joins, 1, plan.pieces(i, read_row(found.residuals, i)))
        start, end = plan.fraction(i, j, pieces), jnp.where(joins, (c - a) / (b - a), plan.fraction(i, j + 1, pieces))
        theta = start + (end - start) * points
        beyond = _interpolated(equations, found, i + 1, (theta - 1) * (b - a) / (c - b))
        values = jnp.where((theta > 1)[:, None], beyond, _interpolated(equations, found, i, theta))
        row = a + start * (b - a), (j == 0) & read_row(mesh.is_given, i), values.ravel()
        is_last = j + 1 == pieces
        i = i + cast(is_last, np.int32) + cast(joins, np.int32)
        return i, jnp.where(is_last, 0, j + 1), new + 1, *write_row(tuple(rows), new, row)

    last, zero = read_row((mesh.x, mesh.is_given, z.rows), mesh.count), jnp.int32(0)
    fits = total <= most
    start = zero, zero, zero, *buffer(len(mesh.x), last)
    _, _, total, *rows = repeat(lambda x: fits & (x[0] < mesh.count), add, start)
    x, is_given, values = write_row(tuple(rows), total, last)
    return Mesh(x, is_given, total), Unknowns(values, z.p), fits


def is_degenerate(mesh: Mesh, length: int) -> Scalar:
    """Whether some interval is so short that its points cannot be told apart."""

    def check(start: Array, found: Scalar) -> Scalar:
        x = part(mesh.x, start, length + 1)
        is_short = x[1:] - x[:-1] <= 32 * float(jnp.finfo(x.dtype).eps) * jnp.maximum(abs(x[1:]), abs(x[:-1]))
        return found | jnp.any(is_short & in_use(start, length, mesh.count))

    return each(mesh.count, check, jnp.array(False), length)
