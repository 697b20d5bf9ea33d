"""Factors of small matrices and solves with them, with the results that LAPACK gives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.trees import read_row, write_row


def _for_each_matrix(fn: Callable[..., Any]) -> Callable[..., Any]:
    def mapped(*matrices: Array, **params: Any) -> Any:
        return functools.reduce(lambda fn, _: jax.vmap(fn), matrices[0].shape[2:], functools.partial(fn, **params))(
            *matrices
        )

    return mapped


def _each_step(count: int, step: Callable[[Any, Any], Any], start: Any, reverse: bool = False) -> Any:
    return lax.scan(lambda carry, k: (step(carry, k), None), start, np.arange(count, dtype=np.int32), reverse=reverse)[
        0
    ]


def _column(a: Array, k: Array) -> Array:
    return lax.dynamic_index_in_dim(a, k, 1, keepdims=False, allow_negative_indices=False)


def _lu(a: Array) -> tuple[Array, Array, Array]:
    rows, columns = (np.arange(size, dtype=np.int32) for size in a.shape)

    def eliminate(carry: tuple[Array, Array, Array], k: Array) -> tuple[Array, Array, Array]:
        (a, pivots, order), column = carry, _column(carry[0], k)
        p = lax.argmax(jnp.where(rows >= k, abs(column.real) + abs(column.imag), -1), 0, np.int32)
        a, order = write_row(write_row((a, order), p, read_row((a, order), k)), k, read_row((a, order), p))
        row, column = read_row(a, k), _column(a, k)
        factors = (column / jnp.where(read_row(row, k) == 0, 1, read_row(row, k)))[:, None]
        changed = jnp.where(columns == k, factors, a - factors * row)
        return jnp.where((rows[:, None] > k) & (columns >= k), changed, a), write_row(pivots, k, p), order

    return _each_step(min(a.shape), eliminate, (a, rows[: min(a.shape)], rows))


def _triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Array:
    """By columns, on the transpose of a right-hand side that stands on the left."""
    a, positions = a.conj() if conjugate_a else a, np.arange(len(a), dtype=np.int32)
    columns, descends = (a, not lower) if transpose_a == left_side else (a.T, lower)

    def substitute(x: Array, k: Array) -> Array:
        column, found = read_row(columns, k), _column(x, k)[:, None]
        found = found if unit_diagonal else found / read_row(column, k)
        return jnp.where(
            positions > k if descends else positions < k, x - found * column, jnp.where(positions == k, found, x)
        )

    solved = _each_step(len(a), substitute, b.T if left_side else b, not descends)
    return solved.T if left_side else solved


def _cholesky(a: Array) -> Array:
    positions = np.arange(len(a), dtype=np.int32)

    def eliminate(a: Array, k: Array) -> Array:
        column = _column(a, k)
        square = read_row(column, k).real
        column = (column / jnp.sqrt(jnp.where(square > 0, square, np.nan)))[:, None]
        return jnp.where(positions == k, column, jnp.where(positions > k, a - column * column.T.conj(), a))

    factor = _each_step(len(a), eliminate, a)
    return jnp.where(jnp.isnan(factor[-1, -1]), np.nan, jnp.tril(factor))


FACTORS = {
    "cholesky": _for_each_matrix(_cholesky),
    "lu": _for_each_matrix(_lu),
    "triangular_solve": _for_each_matrix(_triangular_solve),
}
