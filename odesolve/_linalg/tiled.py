"""A sparse LU in small dense tiles, whose loops the native back end compiles.

The order is fixed, so the pivots are too: Li and Demmel, ACM TOMS 29 (2003). L has the identity on its diagonal, and
U's diagonal tiles are stored inverted. Each tile is stored by columns.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.trees import cast, read_row, write_row
from .._core.types import Scalar
from .._native.hints import unset
from .._tracing.flow import count, repeat
from .dense import magnitude
from .products import taken
from .tiling import SIDE, Tiling

Carry = TypeVar("Carry")


def _between(start: Scalar, stop: Scalar, body: Callable[[Scalar, Carry], Carry], init: Carry) -> Carry:
    return repeat(lambda c: c[0] < stop, lambda c: (c[0] + 1, body(*c)), (start, init))[1]


def _plus_product(total: Array, a: Array, b: Array) -> Array:
    for column, row in zip(lax.split(a, [1] * SIDE), lax.split(b, [1] * SIDE, 1), strict=True):
        total = lax.add(total, lax.mul(row, column))
    return total


def _added_up(tile: Array, axis: int) -> Array:
    """By pairs of neighbours, which takes the fewest moves between registers."""
    while tile.shape[axis] > 1:
        tile = lax.add(*(lax.slice_in_dim(tile, first, None, 2, axis) for first in (0, 1)))
    return tile.ravel()


def _inverse(tile: Array, least: Array) -> Array:
    """By Gauss and Jordan. A pivot that is smaller than its entry of `least` is replaced by that."""
    index = np.arange(SIDE, dtype=np.int32)

    def eliminate(work: Array, k: Scalar) -> tuple[Array, None]:
        row, column = read_row(work, k), lax.dynamic_index_in_dim(work, k, 1, allow_negative_indices=False)
        pivot, bound = read_row((row, least), k)
        row = jnp.where(index == k, 1, row) * (1 / jnp.where(magnitude(pivot) < bound, cast(bound, row.dtype), pivot))
        return write_row(jnp.where(index[None] == k, 0, work) - column * row[None], k, row), None

    return lax.scan(eliminate, tile, index)[0]


@dataclass(frozen=True)
class TiledLU:
    tiling: Tiling

    def _in_tiles(self, x: Array, order: np.ndarray) -> Array:
        padded = np.resize(order, SIDE * self.tiling.tiles.size).reshape(-1, SIDE)
        return taken(x, padded)

    def blank(self, dtype: Any) -> Array:
        return unset(jnp.zeros((len(self.tiling.tiles.rows) + 1, SIDE, SIDE), dtype))

    def _assembled(self, entries: Array) -> Array:
        """One more tile takes the updates that have no place: those are zero, unless the tiling is incomplete."""
        places = self.tiling.places
        entries = jnp.concatenate([entries, jnp.ones(len(places) - len(entries), entries.dtype)])
        zeros = jnp.zeros(self.tiling.entries + SIDE**2, entries.dtype)
        return zeros.at[places].set(entries, mode="clip", wrap_negative_indices=False).reshape(-1, SIDE, SIDE)

    def factor(self, entries: Array, least: Array) -> Array:
        """Row by row of tiles. `least` has the smallest pivot that each row of the matrix is allowed."""
        bounds, columns = jnp.asarray(self.tiling.bounds), jnp.asarray(self.tiling.tiles.columns)
        nowhere, least = np.int32(len(columns)), self._in_tiles(least, self.tiling.rows)

        def eliminate_row(i: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (tiles, places), (first, diagonal, stop) = carry, read_row(bounds, i)
            places = _between(first, stop, lambda s, places: write_row(places, read_row(columns, s), s), places)

            def eliminate(s: Scalar, tiles: Array) -> Array:
                _, pivot, end = read_row(bounds, read_row(columns, s))
                lower = _plus_product(jnp.zeros_like(tiles[0]), read_row(tiles, s), read_row(tiles, pivot))
                negated = -lower

                def update(u: Scalar, tiles: Array) -> Array:
                    target = read_row(places, read_row(columns, u))
                    target = jnp.where(target < first, nowhere, target)  # An earlier row left it.
                    return write_row(tiles, target, _plus_product(read_row(tiles, target), negated, read_row(tiles, u)))

                return _between(pivot + 1, end, update, write_row(tiles, s, lower))

            tiles = _between(first, diagonal, eliminate, tiles)
            return write_row(tiles, diagonal, _inverse(read_row(tiles, diagonal), read_row(least, i))), places

        start = self._assembled(entries), jnp.full(len(bounds), nowhere)
        return count(len(bounds), eliminate_row, start)[0]

    def solve(self, tiles: Array, b: Array, transposed: bool) -> Array:
        tiling, axis = self.tiling, int(transposed)
        bounds, columns, mirrors = map(jnp.asarray, (tiling.bounds, tiling.tiles.columns, tiling.mirrors))

        def terms(s: Scalar, x: Array) -> Array:
            """They add up along `axis` to the product with a tile."""
            return read_row(tiles, s) * lax.expand_dims(x, [1 - axis])

        def substitute(is_upper: bool, i: Scalar, x: Array) -> Array:
            first, diagonal, stop = read_row(bounds, i)

            def add(s: Scalar, total: Array) -> Array:
                s = stop + diagonal - s if is_upper else s  # The unknowns that were found last are read last.
                return total + terms(read_row(mirrors, s) if transposed else s, read_row(x, read_row(columns, s)))

            span = (diagonal + 1, stop) if is_upper else (first, diagonal)
            row = read_row(x, i) - _added_up(_between(*span, add, jnp.zeros_like(tiles[0])), axis)
            return write_row(x, i, _added_up(terms(diagonal, row), axis) if is_upper != transposed else row)

        given, sought = (tiling.columns, tiling.rows) if transposed else (tiling.rows, tiling.columns)
        x = count(len(bounds), lambda i, x: substitute(False, i, x), self._in_tiles(b, given))
        x = count(len(bounds), lambda i, x: substitute(True, len(bounds) - 1 - i, x), x)
        return taken(x.ravel(), np.argsort(sought))
