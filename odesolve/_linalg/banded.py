"""A direct solver for sparse matrices that reordering makes banded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.flow import count
from .._core.trees import read_row, write_row
from .._core.types import PyTree, Scalar
from .dense import DirectSolver, invert, product
from .pattern import Pattern

_LARGEST_UNROLLED_BLOCK = 4
_Pass = Callable[[Scalar, tuple[Array, Array]], tuple[Array, Array]]


class _Factors(NamedTuple):
    """Each has a block for each block row i. Sᵢ = Dᵢ − Lᵢ Sᵢ₋₁⁻¹ Uᵢ₋₁ is its Schur complement."""

    lower: Array  # Lᵢ
    inverse: Array  # Sᵢ⁻¹
    upper: Array  # Sᵢ⁻¹ Uᵢ


def _times(a: Array, b: Array) -> Array:
    """`a @ b`. For tiny blocks it is written out, so that the loop around it can be one kernel."""
    if len(a) > _LARGEST_UNROLLED_BLOCK:
        return product(a, b)
    terms = [a[:, i] * b[i] if b.ndim == 1 else a[:, i, None] * b[None, i] for i in range(len(a))]
    return sum(terms[1:], terms[0])


@dataclass(frozen=True)
class Banded(DirectSolver):
    """Block tridiagonal LU, with blocks as wide as the band: Golub and Van Loan, Matrix Computations, section 4.5.

    It pivots within a block and not between blocks. Its entries are those of `pattern`.
    """

    pattern: Pattern

    @property
    def _shape(self) -> tuple[int, int]:
        width = max(self.pattern.band[1], 1)
        return -(-self.pattern.size // width), width

    def _blocks(self, entries: Array) -> _Factors:
        """The three block diagonals, padded with the identity."""
        (length, width), place = self._shape, self.pattern.band[0]
        padding = np.arange(self.pattern.size, length * width, dtype=np.int32)
        i, j = (np.concatenate([place[x], padding]) for x in (self.pattern.rows, self.pattern.columns))
        entries = jnp.concatenate([entries, jnp.ones(len(padding), entries.dtype)])

        def diagonal(offset: int) -> Array:
            (chosen,) = np.nonzero(j // width - i // width == offset)
            flat = jnp.zeros(length * width * width, entries.dtype)
            flat = flat.at[i[chosen] * width + j[chosen] % width].set(entries[chosen], unique_indices=True)
            return flat.reshape(length, width, width)

        return _Factors(*map(diagonal, (-1, 0, 1)))

    def factor(self, entries: Array) -> _Factors:
        lower, middle, upper = self._blocks(entries)

        def eliminate(i: Scalar, carry: PyTree) -> PyTree:
            middle, upper, previous = carry
            inverse = invert(read_row(middle, i) - _times(read_row(lower, i), previous))
            following = _times(inverse, read_row(upper, i))
            return write_row(middle, i, inverse), write_row(upper, i, following), following

        return _Factors(lower, *count(len(lower), eliminate, (middle, upper, jnp.zeros_like(upper[0])))[:2])

    def solve(self, factors: _Factors, b: Array, transposed: bool) -> Array:
        (length, width), place = self._shape, self.pattern.band[0]
        reordered = not np.array_equal(place, np.arange(len(b)))
        x = jnp.pad(b[np.argsort(place)] if reordered else b, (0, length * width - len(b))).reshape(length, width)
        x = (_sweep_transposed if transposed else _sweep)(factors, x).ravel()
        return x[place] if reordered else x[: len(b)]


def _sweep(factors: _Factors, x: Array) -> Array:
    def down(i: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, previous = carry
        row = _times(read_row(factors.inverse, i), read_row(x, i) - _times(read_row(factors.lower, i), previous))
        return write_row(x, i, row), row

    def up(k: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (x, previous), i = carry, len(factors.upper) - 1 - k
        row = read_row(x, i) - _times(read_row(factors.upper, i), previous)
        return write_row(x, i, row), row

    return _both_ways(down, up, x)


def _sweep_transposed(factors: _Factors, x: Array) -> Array:
    def down(i: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        row = read_row(carry[0], i) - carry[1]
        return write_row(carry[0], i, row), _times(read_row(factors.upper, i).T, row)

    def up(k: Scalar, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        i = len(factors.upper) - 1 - k
        row = _times(read_row(factors.inverse, i).T, read_row(carry[0], i) - carry[1])
        return write_row(carry[0], i, row), _times(read_row(factors.lower, i).T, row)

    return _both_ways(down, up, x)


def _both_ways(down: _Pass, up: _Pass, x: Array) -> Array:
    for direction in (down, up):
        x, _ = count(len(x), direction, (x, jnp.zeros_like(x[0])))
    return x
