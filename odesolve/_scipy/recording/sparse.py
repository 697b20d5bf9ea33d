"""Products with SciPy's sparse matrices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import constructors, operations
from .paths import Recording


def _by_diagonals(data: Array, x: Array, rows: np.ndarray, offsets: np.ndarray, count: int) -> Array:
    """Each is a product with a shifted `x`, which needs no gather in a step."""
    total = jnp.zeros((count, *x.shape[1:]), jnp.result_type(data, x))
    for offset in np.unique(offsets).tolist():
        start, stop = max(-offset, 0), min(count, len(x) - offset)
        places = np.full(stop - start, len(data))
        places[rows[offsets == offset] - start] = np.flatnonzero(offsets == offset)
        diagonal = jnp.concatenate([data, jnp.zeros_like(data[:1])])[places]
        total += jnp.pad(
            diagonal * x[start + offset : stop + offset], [(start, count - stop)] + [(0, 0)] * (x.ndim - 1)
        )
    return total


def _product(data: Array, columns: np.ndarray, starts: np.ndarray, x: Array) -> Array:
    count, data = len(starts) - 1, jnp.reshape(data, (-1,) + (1,) * (x.ndim - 1))
    rows = np.repeat(np.arange(count), np.diff(starts))
    if len(np.unique(columns - rows)) <= min(2 * len(rows) / max(count, 1), 32):
        return _by_diagonals(data, x, rows, columns - rows, count)
    return jax.ops.segment_sum(data * x[columns], rows, count, indices_are_sorted=True)


def product(recording: Recording, matrix: Any, x: Any) -> Any:
    """`matrix @ x`. The places of its entries are part of the program, and their values are not."""
    rows, x = matrix.tocsr(), constructors.array(recording, x)
    if not rows.has_canonical_format:
        (rows := rows.copy()).sum_duplicates()
    arrays = rows.data.astype(np.result_type(rows.dtype, float), copy=False), rows.indices, rows.indptr, x
    return operations.result(recording, _product, [operations.node_of(recording, y) for y in arrays], rows @ x.like)
