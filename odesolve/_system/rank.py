"""Which rates a residual leaves open where ∂F/∂y′ is singular although its pattern is not, as in a floating capacitor.

At a start, each rate that is open keeps its value. In return y may change, but only where ∂F/∂y′ does not see it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from .._core.memory import require_memory
from .._core.random import scattered
from .._core.trees import read_row, stop_gradient, write_row
from .._core.types import Scalar
from .._linalg.choice import LARGEST_ALWAYS_DENSE
from .._linalg.dense import product
from .._linalg.pattern import sparse
from .._linalg.products import taken
from .._tracing.flow import count
from .lift import Structure
from .pivots import typical_jacobian
from .system import System

# A typical matrix with a smaller pivot than this in its normal equations may be singular.
_LEAST_PIVOT = 1e-10


class Pins(NamedTuple):
    is_determined: Array  # For each rate.
    rows: Array | None  # The row of ∂F/∂y′ on which each such pivots, or `None` if only whole columns can vanish.

    def residual(self, of_state: Array, of_rates: Array) -> Array:
        """Given the changes in both."""
        return jnp.where(self.is_determined, of_state if self.rows is None else product(self.rows, of_state), of_rates)


def _scaled(matrix: Array) -> Array:
    for axis in (1, 0):
        sizes = jnp.max(abs(matrix), axis=axis, keepdims=True)
        matrix = matrix / jnp.where(sizes == 0, 1, sizes)
    return matrix


def _pivot_rows(matrix: Array, least: float) -> Array:
    """For each column the row of its pivot, or -1 if it has none above `least`. The pivoting is complete."""

    def eliminate(_: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        work, rows = carry
        i = lax.argmax(jnp.max(abs(work), axis=1), 0, np.int32)
        j = lax.argmax(abs(row := read_row(work, i)), 0, np.int32)
        pivot, column = read_row(row, j), lax.dynamic_index_in_dim(work, j, 1, allow_negative_indices=False)
        counts = abs(pivot) > least
        work = jnp.where(counts & (lax.iota(np.int32, len(row)) != j)[None], work - column * (row / pivot)[None], 0)
        return work, write_row(rows, j, jnp.where(counts, i, read_row(rows, j)))

    return count(matrix.shape[1], eliminate, (_scaled(matrix), jnp.full(matrix.shape[1], -1, np.int32)))[1]


class _Block(NamedTuple):
    """The entries of the pattern that are in ∂F/∂y′."""

    entries: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def of(cls, structure: Structure) -> "_Block":
        pattern, width = structure.pattern, len(structure.implicit)
        entries = np.flatnonzero(~structure.is_differential[pattern.rows] & (pattern.columns >= structure.size))
        used, rows = np.unique(pattern.rows[entries], return_inverse=True)
        return cls(entries, rows, pattern.columns[entries] - structure.size, (len(used), width))


def _entries(structure: Structure, system: System, t: Array, u: Array) -> Array:
    """Those of the pattern. The rates are arbitrary, since one that enters by a power would vanish at a guess of 0."""
    point = t, jnp.where(structure.is_counted, u, (1 + abs(u)) * scattered(u, 0.45))
    if len(u) > LARGEST_ALWAYS_DENSE:
        return system.entries(point, structure.pattern)
    return taken(system.entries(point, None).ravel(), structure.pattern.rows * len(u) + structure.pattern.columns)


def _by_columns(structure: Structure, block: _Block, system: System, t: Array, u: Array) -> Pins:
    sizes = abs(taken(_entries(structure, *stop_gradient((system, t, u))), block.entries))
    return Pins(jnp.zeros(block.shape[1], sizes.dtype).at[block.columns].add(sizes) > 0, None)


def _by_elimination(structure: Structure, block: _Block, system: System, t: Array, u: Array) -> Pins:
    places = np.full(block.shape, len(structure.pattern.rows))
    places[block.rows, block.columns] = block.entries
    matrix, traits = taken(jnp.pad(_entries(structure, system, t, u), (0, 1)), places), system.traits
    least = traits.eps**0.5 if traits.mode == "finite_difference" else 10 * block.shape[1] * traits.eps
    rows = _pivot_rows(stop_gradient(matrix), least)
    # The identity says the same of a regular matrix, and leaves y just as it is.
    return Pins(
        rows >= 0, jnp.where(jnp.all(rows >= 0), np.eye(len(rows), dtype=u.dtype), matrix[jnp.maximum(rows, 0)])
    )


def _seems_regular(block: _Block, entries: np.ndarray) -> bool:
    matrix: Any = sparse().csr_array((entries[block.entries], (block.rows, block.columns)), block.shape)
    for _ in range(2):
        matrix = (sparse().diags_array(1 / np.maximum(abs(matrix).sum(1), 1e-300)) @ matrix).T
    try:
        return abs(sparse().linalg.splu(sparse().csc_array(matrix.T @ matrix)).U.diagonal()).min() > _LEAST_PIVOT
    except RuntimeError:  # It is exactly singular.
        return False


def may_be_singular(system: System, structure: Structure, t: Array) -> bool:
    """Whether ∂F/∂y′ may have a null space other than that of some columns."""
    block, function = _Block.of(structure), system.for_derivatives().function
    is_simple = len(block.entries) == block.shape[0]
    return not (is_simple or _seems_regular(block, typical_jacobian(function, None, t, structure.pattern)))  # type: ignore[arg-type]


def pins_of(system: System, structure: Structure, t: Array) -> Callable[[Array, Array], Pins]:
    """A pytree and a function of `(t, u)`. Elimination is dense, so a large matrix must seem singular to get it."""
    block, system = _Block.of(structure), system.for_derivatives()
    is_large = block.shape[1] > LARGEST_ALWAYS_DENSE
    is_simple = not may_be_singular(system, structure, t) if is_large else len(block.entries) == block.shape[0]
    if not is_simple:
        what = f"A singular ∂F/∂y′ of {block.shape[1]:,} rates, with its factors,"
        cure = "Make each combination of rates that appears, such as a difference, the rate of one unknown."
        require_memory(16 * len(structure.depths) ** 2 * system.rtol.dtype.itemsize, what, cure)
    return Partial(functools.partial(_by_columns if is_simple else _by_elimination, structure, block), system)
