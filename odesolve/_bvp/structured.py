"""The linear equations of collocation, by structured QR: Wright, SIAM J. Sci. Stat. Comput. 13 (1992).

It goes through the intervals with n equations in y(a), the present node and p. Reflections combine those with an
interval's own, and leave n for the next node. Unlike elimination, that is stable whichever modes grow or decay, and
whichever ends the conditions join.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.trees import read_row, write_row
from .._core.types import Scalar
from .._linalg.dense import product
from .mesh import Unknowns, buffer, each


def _reduced(work: Array, count: int) -> tuple[Array, Array]:
    """With its first `count` columns made those of the identity. Also the least pivot.

    Each column is reflected onto the diagonal, and then cleared above it.
    """
    index = np.arange(len(work), dtype=np.int32)

    def eliminate(carry: tuple[Array, Array], k: Scalar) -> tuple[tuple[Array, Array], None]:
        work, least = carry
        column = lax.dynamic_index_in_dim(work, k, 1, keepdims=False, allow_negative_indices=False)
        lower, head = jnp.where(index >= k, column, 0), read_row(column, k)
        length = jnp.sqrt(jnp.sum(lower * lower))
        pivot = jnp.where(head < 0, length, -length)
        row = product(lower, work) * (1 / (length * length))  # What row k becomes, over the pivot.
        image = (pivot * row - read_row(work, k)) * (1 / (head - pivot))
        above = jnp.where(index < k, column, 0)
        work = work + lower[:, None] * image[None] - above[:, None] * row[None]
        return (write_row(work, k, row), jnp.minimum(least, length)), None

    return lax.scan(eliminate, (work, jnp.ones((), work.dtype)), index[:count])[0]


def _row_scales(matrix: Array, scales: Array) -> Array:
    sizes = jnp.max(abs(matrix) * scales[None], axis=1)
    return 1 / jnp.where(sizes > 0, sizes, 1)


class Sweep(NamedTuple):
    """A factorisation that has reached some node."""

    carried: Array  # The equations in y(a), that node and p.
    # For each interval, and transposed: the map of the carried residual and its own to its row of the solution and the
    # next carried residual; and how that row depends on y(a), its right node and p.
    maps: Array
    couplings: Array

    @classmethod
    def first(cls, length: int, width: int, size: int, scales: Array) -> "Sweep":
        """The `scales` are those of the components and then of the parameters."""
        identity, columns = jnp.diag(1 / scales[:size]), size + len(scales)
        carried = jnp.pad(jnp.concatenate([identity, -identity], 1), ((0, 0), (0, len(scales) - size)))
        like = jnp.zeros((width + size,) * 2, scales.dtype), jnp.zeros((columns, width), scales.dtype)
        return cls(carried, *buffer(length, like))

    def over(self, i: Scalar, block: Array, scales: Array) -> "Sweep":
        """Interval i, with the Jacobian of its residuals."""
        size, width = len(self.carried), len(block)
        first, node, of_p = jnp.split(self.carried, [size, 2 * size], 1)
        weights = _row_scales(block, jnp.concatenate([*[scales[:size]] * (width // size + 1), scales[size:]]))
        inner, rest = jnp.split(weights[:, None] * block, [width], 1)
        top = [jnp.pad(node, ((0, 0), (0, width - size))), first, 0 * first, of_p]
        matrix = jnp.block([top, [inner, jnp.zeros((width, size), block.dtype), rest]])
        work = jnp.concatenate([matrix, jnp.diag(jnp.pad(weights, (size, 0), constant_values=1))], 1)
        _, outer, maps = jnp.split(_reduced(work, width)[0], [width, matrix.shape[1]], 1)
        return Sweep(outer[width:], write_row(self.maps, i, maps.T), write_row(self.couplings, i, outer[:width].T))

    def closed(self, conditions: Array, scales: Array, count: Scalar) -> "Factors":
        """With the Jacobian of the boundary conditions."""
        size = len(self.carried)
        matrix, sizes = jnp.concatenate([self.carried, conditions]), jnp.concatenate([scales[:size], scales])
        weights = _row_scales(matrix, sizes)
        scaled = weights[:, None] * matrix
        lengths = jnp.sqrt(jnp.sum(scaled**2, 0))
        work, least = _reduced(jnp.concatenate([scaled / lengths[None], jnp.diag(weights)], 1), len(matrix))
        return Factors(self.maps, self.couplings, work[:, len(matrix) :] / lengths[:, None], count, least)


class Factors(NamedTuple):
    """A right-hand side has the form of the unknowns. The conditions take the places of y(b) and p."""

    maps: Array
    couplings: Array
    inverse: Array  # Of the equations in y(a), y(b) and p.
    count: Scalar
    least_pivot: Array

    @property
    def _sizes(self) -> tuple[int, int]:
        return self.maps.shape[1] - self.couplings.shape[2], self.couplings.shape[2]

    def solve(self, b: Unknowns) -> Unknowns:
        size, width = self._sizes

        def forward(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            carried, rows = carry
            mapped = product(jnp.concatenate([carried, read_row(rows, i)]), read_row(self.maps, i))
            return mapped[width:], write_row(rows, i, mapped[:width])

        carried, rows = each(self.count, forward, (jnp.zeros(size, b.rows.dtype), b.rows))
        ends = product(self.inverse, jnp.concatenate([carried, read_row(rows, self.count)[:size], b.p]))
        first, last, p = jnp.split(ends, [size, 2 * size])

        def backward(done: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (node, rows), i = carry, self.count - 1 - done
            row = read_row(rows, i) - product(jnp.concatenate([first, node, p]), read_row(self.couplings, i))
            return row[:size], write_row(rows, i, row)

        rows = write_row(rows, self.count, jnp.pad(last, (0, width - size)))
        return Unknowns(each(self.count, backward, (last, rows))[1], p)

    def solve_transposed(self, b: Unknowns) -> Unknowns:
        size, width = self._sizes

        def forward(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            ends, rows = carry
            row = read_row(rows, i) + jnp.pad(ends[size : 2 * size], (0, width - size))
            others = jnp.where(np.arange(len(ends)) // size == 1, 0, ends)
            return others - product(read_row(self.couplings, i), row), write_row(rows, i, row)

        ends, rows = each(self.count, forward, (jnp.pad(b.p, (2 * size, 0)), b.rows))
        ends += jnp.pad(read_row(rows, self.count)[:size], (size, len(b.p)))
        carried, last, p = jnp.split(product(ends, self.inverse), [size, 2 * size])

        def backward(done: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (carried, rows), i = carry, self.count - 1 - done
            mapped = product(read_row(self.maps, i), jnp.concatenate([read_row(rows, i), carried]))
            return mapped[:size], write_row(rows, i, mapped[size:])

        rows = write_row(rows, self.count, jnp.pad(last, (0, width - size)))
        return Unknowns(each(self.count, backward, (carried, rows))[1], p)
