"""A direct solver for sparse matrices that reordering makes banded."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.materialise import materialise
from .._core.trees import read_row, write_row
from .._core.types import PyTree, Scalar
from .._tracing.flow import count
from .dense import DirectSolver, invert, product
from .pattern import Pattern

_MOST_UNROLLED = 8


class _Sparse(NamedTuple):
    """A block in each block row, as a fixed number of entries and their columns for each of its rows."""

    entries: Array
    columns: Array

    def times(self, i: Scalar, x: Array) -> Array:
        """Block `i` times a vector or a matrix."""
        entries, columns = read_row(tuple(self), i)
        entries = entries if x.ndim == 1 else entries[..., None]
        if len(entries) > _MOST_UNROLLED:
            return jnp.sum(entries * x.at[columns].get(mode="promise_in_bounds"), axis=0)
        rows = [x if len(x) == 1 else x.at[chosen].get(mode="promise_in_bounds") for chosen in columns]
        terms = [weights * row for weights, row in zip(entries, rows, strict=True)]
        return sum(terms[1:], terms[0])


class _Factors(NamedTuple):
    inverses: Array  # Of the Schur complements Sᵢ = Dᵢ − Lᵢ Sᵢ₋₁⁻¹ Uᵢ₋₁.
    entries: Array  # The matrix's, then a zero and a one.


@dataclass(frozen=True)
class Banded(DirectSolver):
    """Block tridiagonal LU, with blocks as wide as the band: Golub and Van Loan, Matrix Computations, section 4.5.

    It pivots within a block and not between blocks. Its entries are those of `pattern`, and the blocks off the
    diagonal stay sparse.
    """

    pattern: Pattern

    @cached_property
    def _shape(self) -> tuple[int, int]:
        width = max(self.pattern.band[1], 1)
        return -(-self.pattern.size // width), width

    def _within(self, offset: int, transposed: bool = False) -> tuple[np.ndarray, ...]:
        """The entries on one block diagonal, with their reordered rows and columns."""
        place, width = self.pattern.band[0], self._shape[1]
        i, j = (place[x] for x in (self.pattern.rows, self.pattern.columns)[:: -1 if transposed else 1])
        (chosen,) = np.nonzero(j // width - i // width == offset)
        chosen = chosen[np.argsort(i[chosen], kind="stable")]
        return chosen, i[chosen], j[chosen] % width

    def _off_diagonal(self, entries: Array, offset: int, transposed: bool) -> _Sparse:
        (length, width), (chosen, i, j) = self._shape, self._within(offset, transposed)
        rank = np.arange(len(i)) - np.searchsorted(i, i)
        sources = np.full((length, np.max(rank, initial=0) + 1, width), len(entries) - 2, np.int32)
        columns = np.zeros_like(sources)
        sources[i // width, rank, i % width], columns[i // width, rank, i % width] = chosen, j
        return _Sparse(materialise(entries[sources]), jnp.asarray(columns))

    def _diagonal(self, entries: Array) -> Array:
        """Dense, and padded with the identity."""
        (length, width), (chosen, i, j) = self._shape, self._within(0)
        padding = np.arange(self.pattern.size, length * width)
        places = np.concatenate([i * width + j, padding * width + padding % width]).astype(np.int32)
        values = entries[np.concatenate([chosen, np.full_like(padding, len(entries) - 1)]).astype(np.int32)]
        flat = jnp.zeros(length * width * width, entries.dtype).at[places].set(values, unique_indices=True)
        return flat.reshape(length, width, width)

    def factor(self, entries: Array) -> _Factors:
        entries = jnp.concatenate([entries, jnp.arange(2).astype(entries.dtype)])
        lower, upper_transposed = (self._off_diagonal(entries, -1, flag) for flag in (False, True))

        def eliminate(i: Scalar, carry: PyTree) -> PyTree:
            blocks, previous = carry
            coupling = upper_transposed.times(i, materialise(lower.times(i, previous).T)).T
            inverse = materialise(invert(materialise(read_row(blocks, i) - coupling)))
            return write_row(blocks, i, inverse), inverse

        blocks = self._diagonal(entries)
        return _Factors(count(len(blocks), eliminate, (blocks, jnp.zeros_like(blocks[0])))[0], entries)

    def solve(self, factors: _Factors, b: Array, transposed: bool) -> Array:
        (length, width), place = self._shape, self.pattern.band[0]
        lower, upper = (self._off_diagonal(factors.entries, offset, transposed) for offset in (-1, 1))

        def divided(i: Scalar, x: Array) -> Array:
            inverse, x = read_row(factors.inverses, i), materialise(x)
            return inverse[0] * x if width == 1 else product(x, inverse) if transposed else product(inverse, x)

        def down(i: Scalar, carry: PyTree) -> PyTree:
            row = divided(i, read_row(carry[0], i) - lower.times(i, carry[1]))
            return write_row(carry[0], i, row), row

        def up(k: Scalar, carry: PyTree) -> PyTree:
            i = length - 1 - k
            row = read_row(carry[0], i) - divided(i, upper.times(i, carry[1]))
            return write_row(carry[0], i, row), row

        reordered = not np.array_equal(place, np.arange(len(b)))
        x = jnp.pad(b[np.argsort(place)] if reordered else b, (0, length * width - len(b))).reshape(length, width)
        for sweep in (down, up):
            x, _ = count(length, sweep, (x, jnp.zeros_like(x[0])))
        return x.ravel()[place] if reordered else x.ravel()[: len(b)]
