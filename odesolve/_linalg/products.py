"""Products with sparse matrices whose entries have known places."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._core.avals import in_shard_map, mesh_of
from .._native.expansions import DEFINITIONS
from .pattern import Pattern

# Padding by so many entries costs less than another group of rows.
_MOST_DIAGONALS, _FEWEST_PADDED = 32, 256


def taken(x: Array, places: np.ndarray) -> Array:
    """The rows of `x` at `places`, which lie inside it."""
    places = places.astype(np.int32 if len(x) < 2**31 else np.int64)
    return jnp.asarray(x).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


@dataclass(frozen=True, eq=False, repr=False)
class Places:
    """Of the entries of a matrix. Those at one place add up."""

    rows: np.ndarray
    columns: np.ndarray
    shape: tuple[int, int]

    @cached_property
    def transposed(self) -> "Places":
        return Places(self.columns, self.rows, self.shape[::-1])

    @cached_property
    def offsets(self) -> list[int] | None:
        """Of its diagonals, if those are few and full."""
        offsets, distinct = (
            np.unique(self.columns - self.rows),
            np.unique(self.rows * np.int64(self.shape[1]) + self.columns),
        )
        are_few = len(offsets) <= min(2 * len(self.rows) / max(self.shape[0], 1), _MOST_DIAGONALS)
        return offsets.tolist() if are_few and len(distinct) == len(self.rows) else None

    @cached_property
    def groups(self) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray]:
        """Rows of like length side by side, as their entries and columns, and where each row then stands.

        Kreutzer et al., SIAM J. Sci. Comput. 36 (2014). A short row is padded with a zero in its own first column.
        """
        lengths, by_row = np.bincount(self.rows, minlength=self.shape[0]), np.argsort(self.rows, kind="stable")
        starts, allowed = np.cumsum(lengths) - lengths, max(len(self.rows) // 8, _FEWEST_PADDED)
        is_even = np.sum(lengths.max() - lengths) <= allowed + len(lengths)
        order = rest = np.arange(len(lengths)) if is_even else np.argsort(-lengths, kind="stable")
        groups = []
        while len(rest):
            count = len(rest) if is_even else np.searchsorted(np.cumsum(lengths[rest[0]] - lengths[rest]), allowed)
            rows, rest = rest[:count], rest[count:]
            ranks = np.arange(max(lengths[rows].max(), 1))[:, None]
            entries = by_row.take(starts[rows] + ranks * (ranks < lengths[rows]), mode="clip")
            groups.append((np.where(ranks < lengths[rows], entries, len(by_row)), self.columns[entries]))
        return groups, np.argsort(order)


def _by_diagonals(entries: Array, x: Array, places: Places) -> Array:
    """Each is a product with a shifted `x`, which needs no gather of it."""
    count, offsets = places.shape[0], places.columns - places.rows
    total = jnp.zeros((count, *x.shape[1:]), x.dtype)
    for offset in places.offsets or ():
        start, stop = max(-offset, 0), min(count, len(x) - offset)
        sources = np.full(stop - start, len(entries) - 1)
        sources[places.rows[offsets == offset] - start] = np.flatnonzero(offsets == offset)
        terms = taken(entries, sources) * x[start + offset : stop + offset]
        total += jnp.pad(terms, [(start, count - stop)] + [(0, 0)] * (x.ndim - 1))
    return total


def _product(entries: Array, x: Array, *, places: Places) -> Array:
    entries = jnp.pad(entries, (0, 1)).reshape(-1, *[1] * (x.ndim - 1))
    if places.offsets is not None:
        return _by_diagonals(entries, x, places)
    groups, positions = places.groups
    parts = [jnp.sum(taken(entries, sources) * taken(x, columns), 0) for sources, columns in groups]
    return parts[0] if np.all(np.diff(positions) > 0) and len(parts) == 1 else taken(jnp.concatenate(parts), positions)


def sparse_product(places: Places, entries: Any, x: Array) -> Array:
    """The matrix times `x`, which has the dtype of its `entries`. Its transpose too is taken row by row."""
    is_sharded = in_shard_map() or mesh_of((entries, x)) is not None
    return (_product if is_sharded else _product_p.bind)(entries, x, places=places)


def _of_entries(cotangent: Array, _: Any, x: Array, *, places: Places) -> Array:
    return jnp.sum(taken(cotangent, places.rows) * taken(x, places.columns), tuple(range(1, x.ndim)))


def _batched(operands: Sequence[Array], dims: Sequence[int | None], *, places: Places) -> tuple[Array, int]:
    """A batch of vectors goes on the last axis, where each entry multiplies a run of numbers."""
    (entries, x), (of_entries, of_x) = operands, dims
    if of_entries is None and of_x is not None:
        return sparse_product(places, entries, jnp.moveaxis(x, of_x, -1)), x.ndim - 1
    return jax.vmap(functools.partial(_product, places=places), tuple(dims))(entries, x), 0


_product_p = Primitive("odesolve_sparse_product")
_product_p.def_impl(_product)
_product_p.def_abstract_eval(lambda _, x, *, places: jax.core.ShapedArray((places.shape[0], *x.shape[1:]), x.dtype))
ad.defbilinear(
    _product_p,
    _of_entries,
    lambda cotangent, entries, _, *, places: sparse_product(places.transposed, entries, cotangent),
)
batching.primitive_batchers[_product_p], DEFINITIONS[_product_p.name] = _batched, _product
mlir.register_lowering(_product_p, mlir.lower_fun(_product, multiple_results=False))


def sparse_times(pattern: Pattern, entries: Array, v: Array, transposed: bool = False) -> Array:
    """For a matrix that is seldom multiplied, so that its entries are not worth rearranging."""
    rows, columns = (pattern.columns, pattern.rows) if transposed else (pattern.rows, pattern.columns)
    return jnp.zeros_like(v).at[rows].add(entries * taken(v, columns), mode="clip", wrap_negative_indices=False)


def located(pattern: Pattern, rows: Array, columns: Array) -> Array:
    """The places of these entries in `pattern`, by bisection in their rows. Those that it lacks lie past its end."""
    starts, own = jnp.asarray(pattern.matrix.indptr), jnp.asarray(pattern.columns)
    low, high = starts.at[rows].get(mode="clip"), starts.at[rows + 1].get(mode="clip")
    for _ in range(int(np.diff(pattern.matrix.indptr).max()).bit_length()):
        middle = (low + high) // 2
        is_beyond = own.at[middle].get(mode="clip") > columns
        low, high = jnp.where(is_beyond, low, middle), jnp.where(is_beyond, middle, high)
    return jnp.where((own.at[low].get(mode="clip") == columns) & (rows < pattern.size), low, len(own))
