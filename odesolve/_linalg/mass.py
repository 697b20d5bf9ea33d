"""Mass matrices: a diagonal, a dense matrix, or a large sparse one such as finite elements give."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.density import FEWEST_ELEMENTS, GREATEST_DENSITY
from .._core.trees import cast
from .dense import product
from .implicit import linear_solve
from .krylov import gmres
from .pattern import Pattern, sparse
from .products import sparse_times

# With its rows scaled, a matrix is regular if no pivot is smaller than this.
_LEAST_PIVOT, _CYCLES = 1e-6, 200


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseMass:
    """It is real, and regular but for some components whose rows and columns are both zero."""

    entries: Any
    pattern: Pattern = field(metadata={"static": True})
    ndim = 2

    def __len__(self) -> int:
        return self.pattern.size

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self)

    @property
    def is_algebraic(self) -> np.ndarray:
        return np.diff(self.pattern.matrix.indptr) == 0

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = np.zeros(self.shape, dtype or self.entries.dtype)
        whole[self.pattern.rows, self.pattern.columns] = self.entries
        return whole

    def __matmul__(self, v: Any) -> Array:
        return dense_mass(self) @ v

    def slope(self, f: Array) -> Array:
        """The solution of M x = f in the differential components. GMRES suits a matrix that is so well conditioned."""
        entries, is_algebraic, sizes = jax.lax.stop_gradient(self.entries), self.is_algebraic, row_sizes(self)
        sizes = jax.lax.stop_gradient(jnp.where(is_algebraic, 1, sizes))

        def operator(entries: Array, v: Array, transposed: bool = False) -> Array:
            return sparse_times(self.pattern, entries, v, transposed) + jnp.where(is_algebraic, v, 0)

        def solve(b: Array, transposed: bool) -> Array:
            tolerance = float(jnp.finfo(b.dtype).eps) ** 0.6 * jnp.linalg.norm(b / sizes)
            return gmres(lambda v: operator(entries, v, transposed) / sizes, lambda v: v, b / sizes, tolerance, _CYCLES)

        return linear_solve(lambda v: operator(self.entries, v), jnp.where(is_algebraic, 0, f), solve)


Mass = Array | SparseMass


def sparse_mass(matrix: Any) -> SparseMass | None:
    """From a known matrix, dense or sparse, if it suits."""
    matrix = sparse().csr_array(matrix, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    elements, is_used = matrix.shape[0] ** 2, np.diff(matrix.indptr) > 0
    if (
        elements < FEWEST_ELEMENTS
        or not 0 < matrix.nnz <= GREATEST_DENSITY * elements
        or matrix.dtype.kind not in "iuf"
    ):
        return None
    if not (is_used[matrix.indices].all() and np.isfinite(matrix.data).all()):
        return None
    used = matrix[is_used][:, is_used].astype(float)
    try:
        factors = sparse().linalg.splu(sparse().csc_array(sparse().diags(1 / abs(used).sum(1)) @ used))
    except RuntimeError:  # It is exactly singular.
        return None
    return SparseMass(1.0 * matrix.data, Pattern(matrix)) if abs(factors.U.diagonal()).min() > _LEAST_PIVOT else None


def dense_mass(mass: Mass) -> Array:
    """A diagonal stays one."""
    if not isinstance(mass, SparseMass):
        return jnp.asarray(mass)
    entries = jnp.asarray(mass.entries)
    return jnp.zeros(mass.shape, entries.dtype).at[mass.pattern.rows, mass.pattern.columns].set(entries)


def mass_times(mass: Mass | None, v: Array, transposed: bool = False) -> Array:
    if mass is None:
        return v
    if isinstance(mass, SparseMass):
        return sparse_times(mass.pattern, cast(mass.entries, v.dtype), v, transposed)
    return cast(mass, v.dtype) * v if mass.ndim == 1 else product(cast(mass.T if transposed else mass, v.dtype), v)


def entries_of(mass: Mass | None, pattern: Pattern) -> Array:
    if isinstance(mass, SparseMass):
        places = pattern.places_of(mass.pattern.rows, mass.pattern.columns)
        return jnp.zeros(len(pattern.rows), mass.entries.dtype).at[places].set(mass.entries, unique_indices=True)
    if mass is None or mass.ndim == 1:
        return jnp.where(pattern.rows == pattern.columns, 1 if mass is None else mass[pattern.rows], 0)
    return mass[pattern.rows, pattern.columns]


def row_sizes(mass: Mass) -> Array:
    if isinstance(mass, SparseMass):
        return jnp.zeros(len(mass), mass.entries.dtype).at[mass.pattern.rows].add(abs(mass.entries))
    return abs(mass) if mass.ndim == 1 else jnp.max(abs(mass), axis=1)
