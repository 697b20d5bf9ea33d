"""The symbolic factorisation: which square tiles of the reordered matrix its LU factors fill."""

import functools
import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .ordering import candidate_orders, delayed, elimination_tree, narrow_band
from .pattern import Pattern, sparse

# A column of a tile is one or two SIMD registers. On a grid, tiles hold about twice the factors' entries.
SIDE = 8


@dataclass(frozen=True, eq=False)
class Tiling:
    """The tiles lie row by row, and each has a mirror image.

    Attributes:
        rows: The row of the matrix that stands at each position.
        columns: The same for its columns.
        tiles: Where the factors have a tile.
        is_complete: Whether that covers all fill.
    """

    pattern: Pattern
    rows: np.ndarray
    columns: np.ndarray
    tiles: Pattern
    is_complete: bool

    @cached_property
    def bounds(self) -> np.ndarray:
        """For each row of tiles: its first, the one on the diagonal, and the next row's first."""
        starts, diagonal = self.tiles.matrix.indptr, np.flatnonzero(self.tiles.rows == self.tiles.columns)
        return np.stack([starts[:-1], diagonal, starts[1:]], 1).astype(np.int32)

    @cached_property
    def mirrors(self) -> np.ndarray:
        return self.tiles.places_of(self.tiles.columns, self.tiles.rows).astype(np.int32)

    @cached_property
    def places(self) -> np.ndarray:
        """Of the pattern's entries among the tiles' elements, and then of the diagonal that pads the last tile."""
        padding = np.arange(self.pattern.size, SIDE * self.tiles.size)
        i = np.r_[np.argsort(self.rows)[self.pattern.rows], padding]
        j = np.r_[np.argsort(self.columns)[self.pattern.columns], padding]
        return ((self.tiles.places_of(i // SIDE, j // SIDE) * SIDE + j % SIDE) * SIDE + i % SIDE).astype(np.int32)

    @property
    def entries(self) -> int:
        return len(self.tiles.rows) * SIDE**2

    @cached_property
    def multiplications(self) -> int:
        """In one factorisation."""
        return int(np.sum((self.bounds[:, 2] - self.bounds[:, 1]).astype(np.int64) ** 2)) * SIDE**3


def _tiles_of(graph: Any) -> Any:
    entries, count = graph.tocoo(), -(-graph.shape[0] // SIDE)
    return sparse().csr_array((entries.data, (entries.row // SIDE, entries.col // SIDE)), (count, count))


def _filled(graph: Any, most: float) -> Pattern | None:
    """A column fills where its children in the elimination tree do. `None` beyond so many multiplications."""
    starts, neighbours, size = graph.indptr.tolist(), (graph.indices // SIDE).tolist(), graph.shape[0]
    parents, inherited, columns = elimination_tree(graph), dict[int, set[int]](), list[list[int]]()
    for tile, first in enumerate(range(0, size, SIDE)):
        column = {tile}
        for j in range(first, min(first + SIDE, size)):
            own = inherited.pop(j, set())
            own.update(neighbours[starts[j] : starts[j + 1]])
            column |= own
            if parents[j] < size:
                own = own if parents[j] // SIDE == tile else {i for i in own if i > tile}
                inherited[parents[j]] = own | inherited[parents[j]] if parents[j] in inherited else own
        columns.append([i for i in column if i >= tile])
        if (most := most - len(columns[-1]) ** 2 * SIDE**3) < 0:
            return None
    rows, ends = list(itertools.chain(*columns)), np.cumsum([0, *map(len, columns)])
    lower = sparse().csr_array((np.ones(len(rows), bool), rows, ends), (len(columns),) * 2)
    return Pattern(lower + lower.T)


@functools.lru_cache(8)
def tiling_of(pattern: Pattern, pivots: bytes, most: float, late: bytes = b"") -> Tiling:
    """With the fewest tiles. If factorising would take more than `most` multiplications, it has no fill.

    `pivots` holds the row that each column pivots on. The pattern must have those entries. `late` may flag
    the columns that are late, as in `Pivots`.
    """
    rows, found = np.frombuffer(pivots, int), []
    graph = sparse().csr_array(pattern.matrix[rows] + pattern.matrix[rows].T)

    def in_time(order: np.ndarray) -> np.ndarray:
        return delayed(order, graph, np.frombuffer(late, bool)) if late else order

    for order in map(in_time, candidate_orders(graph)):
        if (tiles := _filled(graph[order][:, order], most)) is not None:
            found.append(Tiling(pattern, rows[order], order, tiles, True))
    if not found:
        orders = map(in_time, (np.arange(pattern.size), narrow_band(graph)))
        found = [Tiling(pattern, rows[x], x, Pattern(_tiles_of(graph[x][:, x])), False) for x in orders]
    return min(found, key=lambda tiling: tiling.entries)
