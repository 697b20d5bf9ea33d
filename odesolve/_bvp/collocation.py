"""The collocation equations, a batch of intervals at a time."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.trees import cast, read_row, stop_gradient, with_tangent_of, write_row
from .._core.types import PyTree, Scalar
from .._linalg.jacobian import Mode, dense_jacobian, finite_or_zero, increments, jacobian_times
from .lobatto import Lobatto, lobatto
from .mesh import Mesh, Unknowns, in_use, part


class Form(NamedTuple):
    size: int  # Of the real state.
    points: int  # In each interval.
    batch: int  # Of intervals. The field is evaluated at all their points at once.
    mode: Mode
    is_complex: bool  # If so, the real state is the real parts and then the imaginary ones.


class Batch(NamedTuple):
    """Beyond the end of the mesh, it repeats its first interval. Its last axis runs over the intervals."""

    left: Array
    right: Array
    values: Array  # For each component, at each point.
    in_use: Array


def beside(node: Any, neighbour: Any) -> Any:
    """Just past the node, so that rounding cannot put it on the other side of a jump there."""
    xp = np if type(node) is np.ndarray else jnp
    return node + 4 * float(np.finfo(node.dtype).eps) * xp.maximum(abs(node), abs(neighbour)) * xp.sign(
        neighbour - node
    )


def combined(weights: np.ndarray, values: Array) -> Array:
    """The rows of `weights`, applied to the points of each component."""
    columns = cast(weights.T, values.dtype)
    terms = [columns[i][None, :, None] * values[:, i, None] for i in range(len(columns))]
    return sum(terms[1:], terms[0])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Collocation:
    """y′ = f(x, y, p) with bc(y(a), y(b), p) = 0, all of it real."""

    f: Callable[..., Array]  # Of `(x, y, p, a, singular)`. It takes and gives a column for each point.
    bc: Callable[[Array, Array, Array], Array]
    span: tuple[Array, Array]  # a and b.
    singular: PyTree  # The matrices of any singular term. Few changes of them leave a solution that is smooth at a.
    form: Form = dataclasses.field(metadata={"static": True})

    @property
    def rule(self) -> Lobatto:
        return lobatto(self.form.points)

    def field(self, x: Array, y: Array, p: Array) -> Array:
        return self.f(x, y, p, self.span[0], self.singular)

    def stretched(self, x: Array) -> Array:
        """Nodes, with the derivatives that they have if the mesh stretches with its ends."""
        (a, b), (fixed_a, fixed_b) = self.span, stop_gradient(self.span)
        return with_tangent_of(a + (b - a) * ((x - fixed_a) / (fixed_b - fixed_a)), x)

    def batch(self, mesh: Mesh, rows: Array, start: Scalar, spare: Batch | None = None) -> Batch:
        """`rows` are those from `start` on, and one more. If none may be in use, a `spare` batch has the first."""
        (size, points, length, *_), x = self.form, part(mesh.x, start, self.form.batch + 1)
        values = jnp.concatenate([rows[:-1], rows[1:, :size]], 1).T.reshape(points, size, length).transpose(1, 0, 2)
        flags = in_use(start, length, mesh.count)
        own = x[:-1], x[1:], values
        left, right, values = (jnp.where(flags, x, y[..., :1]) for x, y in zip(own, spare or own, strict=False))
        return Batch(left, right, values, flags)

    def _slopes(self, x: Array, values: Array, p: Array) -> Array:
        return self.field(x.ravel(), values.reshape(len(values), -1), p).reshape(values.shape)

    def places(self, batch: Batch) -> Array:
        """At a node inside the mesh each interval keeps to its own side, in case the field jumps there."""
        x = batch.left[None] + cast(self.rule.points[1:-1, None], batch.left.dtype) * (batch.right - batch.left)[None]
        (left, right), (a, b) = stop_gradient(batch[:2]), stop_gradient(self.span)
        first = with_tangent_of(batch.left, jnp.where(left > a, beside(left, right), left))
        last = with_tangent_of(batch.right, jnp.where(right < b, beside(right, left), right))
        return jnp.concatenate([first[None], x, last[None]])

    def slopes(self, batch: Batch, p: Array) -> Array:
        return self._slopes(self.places(batch), batch.values, p)

    def residuals(self, batch: Batch, slopes: Array) -> Array:
        """A row for each interval."""
        changes = batch.values[:, 1:] - batch.values[:, :1]
        errors = changes - (batch.right - batch.left) * combined(self.rule.integrals, slopes)
        return errors.transpose(1, 0, 2).reshape(-1, self.form.batch).T

    def derivatives(self, batch: Batch, p: Array, scales: Array) -> Array:
        """Of the slopes, in each component and then in each parameter. `scales` are the sizes of those."""
        x, size, mode = self.places(batch), self.form.size, self.form.mode

        def moved(change: Array) -> Array:
            return self._slopes(x, batch.values + change[:size, None, None], p + change[size:])

        zero = jnp.zeros_like(scales)
        steps = increments(zero, scales, float(jnp.finfo(zero.dtype).eps))
        directions = np.eye(len(scales), dtype=scales.dtype)
        if mode == "reverse":
            return finite_or_zero(jax.lax.map(lambda v: jacobian_times(mode, moved, zero, steps, v), directions))
        found = dense_jacobian(mode, lambda change: moved(change).ravel(), zero, steps)
        return finite_or_zero(found.T.reshape(len(scales), *batch.values.shape))

    def blocks(self, batch: Batch, derivatives: Array) -> Array:
        """For each interval, the Jacobian of its residuals in its values and then in the parameters."""
        (size, points, length, *_), dtype = self.form, derivatives.dtype
        scaled, weights = (batch.right - batch.left) * derivatives, cast(self.rule.integrals, dtype)
        of_values = weights[:, None, :, None, None] * scaled[:size].transpose(1, 2, 0, 3)[None]
        differences = np.kron(np.eye(points)[1:] - np.eye(points)[:1], np.eye(size)).astype(dtype)
        columns = [differences[..., None] - of_values.reshape(*differences.shape, length)]
        for own in scaled[size:]:
            columns.append(-combined(self.rule.integrals, own).transpose(1, 0, 2).reshape(-1, 1, length))
        return jnp.concatenate(columns, 1).transpose(2, 0, 1)

    def ends(self, mesh: Mesh, z: Unknowns) -> Array:
        """y(a), y(b) and p."""
        size = self.form.size
        return jnp.concatenate([z.rows[0, :size], read_row(z.rows, mesh.count)[:size], z.p])

    def conditions(self, ends: Array) -> Array:
        return self.bc(*jnp.split(ends, [self.form.size, 2 * self.form.size]))

    def closed(self, mesh: Mesh, rows: Array, ends: Array) -> Unknowns:
        """The intervals' residuals, with those of the conditions in the places of y(b) and p."""
        first, rest = jnp.split(self.conditions(ends), [self.form.size])
        return Unknowns(write_row(rows, mesh.count, jnp.pad(first, (0, rows.shape[1] - len(first)))), rest)

    def polynomials(self, batch: Batch, slopes: Array) -> Array:
        """For each component, the coefficients of 1, θ, θ², …"""
        first, ends = batch.values[:, :1], (batch.right - batch.left) * slopes[:, :: self.form.points - 1]
        higher = combined(self.rule.coefficients[1:], jnp.concatenate([batch.values - first, ends], 1))
        return jnp.concatenate([first, higher], 1)

    def defects(self, batch: Batch, polynomials: Array, p: Array) -> tuple[Array, Array]:
        """y′ − f, and f, between the points."""
        samples, length, orders = self.rule.samples[:, None], batch.right - batch.left, np.arange(self.form.points + 1)
        x = batch.left[None] + cast(samples, length.dtype) * length[None]
        f = self._slopes(x, combined(samples**orders, polynomials), p)
        return combined(np.roll(samples**orders, 1, 1) * orders, polynomials) / length - f, f

    def rms_residuals(self, batch: Batch, polynomials: Array, p: Array) -> Array:
        """SciPy's measure: of |y′ − f| / (1 + |f|) over each interval, and summed over the components."""
        errors, f = self.defects(batch, polynomials, p)
        sizes: Any = jnp.tile(jnp.hypot(*jnp.split(f, 2)), (2, 1, 1)) if self.form.is_complex else abs(f)
        return jnp.sqrt(jnp.sum(cast(self.rule.weights[:, None], f.dtype) * jnp.sum((errors / (1 + sizes)) ** 2, 0), 0))

    def is_pointwise(self, batch: Batch, p: Array) -> Scalar:
        """Whether every other column of the field stays as it is when the rest are replaced."""
        x, y = self.places(batch).ravel(), batch.values.reshape(self.form.size, -1)
        is_kept = np.arange(len(x)) % 2 == 1
        is_kept[-1] = False

        def evaluated(flags: Array) -> Array:
            return self.field(jnp.where(flags, x, x[1]), jnp.where(flags[None], y, y[:, 1:2]), p)

        plain, changed = jax.lax.map(evaluated, np.stack([np.ones_like(is_kept), is_kept]))
        allowed = float(jnp.finfo(x.dtype).eps) ** 0.5 * jnp.max(abs(plain), 1, keepdims=True)
        return ~jnp.any(is_kept[None] & (abs(plain - changed) > allowed))
