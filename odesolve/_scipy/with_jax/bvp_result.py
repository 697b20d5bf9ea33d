"""What `solve_bvp` returns."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._bvp.solve import Status
from ..._core.kinds import is_traced
from ..._core.trees import cast, horner
from ..._tracing.jaxprs import CONTINUOUS
from ..result import OdeResult

# Programs compare the first four with SciPy's.
MESSAGES = {
    Status.CONVERGED: "The algorithm converged to the desired accuracy.",
    Status.MAX_NODES: "The maximum number of mesh nodes is exceeded.",
    Status.SINGULAR: "A singular Jacobian encountered when solving the collocation system.",
    Status.CONDITIONS_UNMET: "The solver was unable to satisfy boundary conditions tolerance on iteration 10.",
    Status.DIVERGED: (
        "Newton's method did not converge on any mesh, so there is no solution near the guess, or none at all. Try "
        "another guess, such as the solution at an easier value of a parameter."
    ),
    Status.NONFINITE: (
        "`fun` or `bc` is NaN or infinite at the guess, or where Newton's method leads from it. Keep a root's argument "
        "positive, as by `np.maximum(y, 0)`, and pass a term in 1 / (x − a) as `S`."
    ),
    Status.UNRESOLVED: (
        "Shorter intervals do not bring the residual within `tol`: `fun` jumps or is singular there, or `tol` is "
        "beyond the precision. Put a node of `x` at any jump, make `bc` imply S y(a) = 0, or loosen `tol`."
    ),
    Status.INVALID_MESH: "`x` must be finite and strictly increasing.",
    Status.NOT_POINTWISE: (
        "`fun` must treat each column on its own, as it gets the points in any order and number. It cannot read the "
        "interval from `x[-1]`, nor take differences or sums across the columns."
    ),
}


@jax.tree_util.register_pytree_with_keys_class
class BVPResult(OdeResult):
    """A dictionary whose entries are also attributes. From a traced solve, it works `message` out when asked."""

    def __missing__(self, name: str) -> Any:
        if name != "message" or "status" not in self:
            raise KeyError(name)
        if is_traced(self["status"]):
            return "The solve is being traced: test `success`, or read `message` outside the transform."
        return np.vectorize(MESSAGES.get, otypes=[object])(np.asarray(self["status"])).tolist()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedPolynomials:
    """The solution of a traced solve as a function of x. Beyond its ends, the nearest polynomial goes on."""

    x: Array  # The nodes, padded with infinity.
    coefficients: Array  # Of 1, θ, θ², … on each interval, over which θ runs from 0 to 1.
    intervals: Array

    def __call__(self, x: Any, nu: int = 0) -> Array:
        """The solution, or its derivative of order `nu`. The axis of the components comes before those of `x`."""
        if self.x.ndim != 1:
            raise ValueError("This solution is a batch. Evaluate it under `jax.vmap`, or inside the mapped function.")
        x = cast(jnp.asarray(x), self.x.dtype)
        with jax.named_scope(CONTINUOUS):
            index = jnp.clip(jnp.searchsorted(self.x, x, "right") - 1, 0, self.intervals - 1)
        left, own = self.x[index], jnp.moveaxis(self.coefficients[index], (-2, -1), (0, 1))
        length, rows = cast(self.x[index + 1] - left, own.dtype)[None], list(own)
        for _ in range(nu):
            rows = [k * row / length for k, row in enumerate(rows)][1:] or [0 * rows[0]]
        return horner(rows, cast(x - left, own.dtype)[None] / length)
