"""Sparsity patterns, and the graph algorithms on them. All of it runs once, in NumPy, while tracing."""

from functools import cached_property
from typing import Any

import numpy as np

from .._core.checks import show
from .._core.errors import InputError
from .._core.kinds import holds_tracers

_SHORTEST_LONG_ROW = 32


def sparse() -> Any:
    """`scipy.sparse`, which is slow to import."""
    import scipy.sparse.csgraph
    import scipy.sparse.linalg

    return scipy.sparse


class Pattern:
    """Where a square matrix may be nonzero, in row-major order. Equal patterns hash alike."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = sparse().csr_array(sparse().csr_array(matrix) != 0)
        self.matrix.sum_duplicates()
        self.size = self.matrix.shape[0]
        self.rows = np.repeat(np.arange(self.size, dtype=np.int32), np.diff(self.matrix.indptr))
        self.columns = self.matrix.indices.astype(np.int32)
        self._key = self.size, self.rows.tobytes(), self.columns.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._key == other._key

    def __repr__(self) -> str:
        return f"Pattern(size={self.size}, nonzeros={len(self.rows)})"

    def with_diagonal(self) -> "Pattern":
        return Pattern(self.matrix + sparse().identity(self.size, bool, "csr"))

    def places_of(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The positions of some of its entries."""
        mine, theirs = (i.astype(np.int64) * self.size + j for i, j in ((self.rows, self.columns), (rows, columns)))
        return np.searchsorted(mine, theirs)

    @cached_property
    def column_colours(self) -> np.ndarray:
        """Columns of one colour share no row: Curtis, Powell and Reid, J. Inst. Math. Appl. 13 (1974)."""
        return _greedy_colours(self.matrix)

    @cached_property
    def row_colours(self) -> np.ndarray:
        return _greedy_colours(self.matrix.T)

    @cached_property
    def by_length(self) -> "tuple[Pattern, Pattern] | None":
        """Its short rows and its long ones, if taking the long ones singly saves at least half the derivatives."""
        lengths = np.diff(self.matrix.indptr)
        order = np.argsort(-lengths)
        count = np.argmin(derivatives := 2 * np.arange(self.size) + lengths[order])
        if lengths.max() < max(2 * derivatives[count], _SHORTEST_LONG_ROW):
            return None
        is_long = np.isin(np.arange(self.size), order[:count])
        short, long = (Pattern(self.matrix.multiply(flags[:, None])) for flags in (~is_long, is_long))
        return short, long

    @cached_property
    def band(self) -> tuple[np.ndarray, int]:
        """A new position for each unknown, and how far from the diagonal the entries then lie."""
        order = sparse().csgraph.reverse_cuthill_mckee(self.matrix, symmetric_mode=False)
        options = [np.arange(self.size, dtype=np.int32), np.argsort(order).astype(np.int32)]
        widths = [int(np.max(abs(place[self.rows] - place[self.columns]), initial=0)) for place in options]
        return options[np.argmin(widths)], min(widths)


def as_sparsity(value: Any) -> Pattern | str | None:
    if value is None or isinstance(value, Pattern) or (isinstance(value, str) and value == "auto"):
        return value
    if holds_tracers(value):
        raise InputError(
            "`jacobian_sparsity` shapes the compiled program, so it cannot be traced. Build it with NumPy or SciPy, "
            "or outside `jit`."
        )
    if hasattr(value, "todense") and not hasattr(value, "toarray"):  # One of JAX's sparse matrices.
        value = value.todense()
    matrix = value if hasattr(value, "toarray") else np.asarray(value)
    if len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1] or matrix.dtype.kind not in "biufc":
        raise InputError(
            f'`jacobian_sparsity` must be "auto", or a square array or SciPy sparse matrix, but got {show(value)}.'
        )
    return Pattern(matrix)


def _greedy_colours(matrix: Any) -> np.ndarray:
    by_column = sparse().csc_array(matrix)
    starts, all_rows = by_column.indptr.tolist(), by_column.indices.tolist()
    taken = [0] * matrix.shape[0]  # For each row, the colours of its columns so far, as bits.
    colours = np.zeros(matrix.shape[1], np.int32)
    for column in range(len(colours)):
        rows, used = all_rows[starts[column] : starts[column + 1]], 0
        for row in rows:
            used |= taken[row]
        free = ~used & (used + 1)
        colours[column] = free.bit_length() - 1
        for row in rows:
            taken[row] |= free
    return colours
