"""The error of a derivative on a mesh. One tangent, in a fixed direction of whatever is differentiated, stands for all.

A mesh that suits the solution need not suit its derivative, as in a load whose size is zero.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._adjoints.direction import magnitude
from .._core.random import scattered
from .._core.trees import pick, put
from .._core.types import Mask, PyTree
from .collocation import Collocation
from .mesh import Mesh, Unknowns, each, part, with_part
from .newton import OnMesh, scales_of
from .refine import Assessed


class StandIn(NamedTuple):
    is_moved: Mask  # Flags the leaves of the equations that are differentiated.

    def _pushed(self, fn: Callable[..., PyTree], equations: Collocation, *others: tuple[PyTree, PyTree]) -> PyTree:
        """The tangent of `fn(equations, ...)`. The `others` are its further arguments, each with its tangent."""
        moved = pick(equations, self.is_moved)
        direction = [scattered(x, 1.3 + 0.37 * i) * magnitude(x) for i, x in enumerate(moved)]
        primals, tangents = zip((moved, direction), *others, strict=True)
        return jax.jvp(lambda moved, *rest: fn(put(equations, self.is_moved, moved), *rest), primals, tangents)[1]

    def _negated_tangent(self, on_mesh: OnMesh, z: Unknowns) -> Unknowns:
        def residual(equations: Collocation) -> Unknowns:
            mesh = on_mesh.mesh._replace(x=equations.stretched(on_mesh.mesh.x))
            return OnMesh(equations, mesh).residual(z, jnp.zeros((), z.rows.dtype), z)

        return on_mesh.factors(z, on_mesh.sizes(z)).solve(self._pushed(residual, on_mesh.equations))

    def added(self, equations: Collocation, mesh: Mesh, z: Unknowns, found: Assessed) -> Assessed:
        """With the tangent's local error, relative to each component's size, wherever that exceeds the residual."""
        on_mesh, (size, _, length, *_) = OnMesh(equations, mesh), equations.form
        v = self._negated_tangent(on_mesh, z)
        weights = 1 / scales_of(on_mesh.sizes(v)[:size])[:, None, None]

        def add(start: Array, old: Assessed) -> Assessed:
            def defects(equations: Collocation, rows: Array, p: Array) -> Array:
                batch = equations.batch(mesh, rows, start)
                batch = batch._replace(left=equations.stretched(batch.left), right=equations.stretched(batch.right))
                polynomials = equations.polynomials(batch, equations.slopes(batch, p))
                return (batch.right - batch.left) * equations.defects(batch, polynomials, p)[0]

            rows, changes = part((z.rows, v.rows), start, length + 1)
            errors = jnp.max(abs(self._pushed(defects, equations, (rows, -changes), (z.p, -v.p))) * weights, (0, 1))
            errors = jnp.maximum(part(old.residuals, start, length), jnp.where(errors < np.inf, errors, 0))
            largest = jnp.maximum(old.largest, jnp.max(errors))
            return old._replace(residuals=with_part(old.residuals, start, errors), largest=largest)

        return each(mesh.count, add, found, length)
