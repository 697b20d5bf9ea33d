"""Direct solvers for dense matrices."""

import abc
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.materialise import materialise
from .._core.trees import cast, read_row, write_row
from .._core.types import PyTree, Scalar
from .._native.hints import with_native_form
from .._native.readiness import may_be_native
from .._tracing.flow import count

# Up to this size, elimination in plain array operations beats LAPACK, whose call keeps a loop from being one kernel.
LARGEST_SMALL = 40
# The same, for the native back end.
_LARGEST_NATIVE = 64


class DirectSolver(abc.ABC):
    """Factorise once and solve many times. A singular matrix gives solutions that are not finite."""

    @abc.abstractmethod
    def factor(self, entries: Array) -> PyTree: ...

    @abc.abstractmethod
    def solve(self, factors: PyTree, b: Array, transposed: bool) -> Array: ...


def product(a: Array, b: Array) -> Array:
    """`a @ b` in full precision, which accelerators do not give by default."""
    if jnp.iscomplexobj(a) and a.ndim + b.ndim == 3 and max(a.size, b.size) <= LARGEST_SMALL**2:
        # A complex product is a library call on CPU, which would keep the loop around it from being one kernel.
        return jnp.sum(a * materialise(b)[None], 1) if b.ndim == 1 else jnp.sum(materialise(a)[:, None] * b, 0)
    return jnp.matmul(a, b, precision="highest")


def magnitude(x: Array) -> Array:
    """Within a factor of √2 of `abs`, which is slow for complex numbers."""
    return abs(x.real) + abs(x.imag) if jnp.iscomplexobj(x) else abs(x)


def _row_scales(matrix: Array) -> Array:
    """Pivots are compared after scaling, as rates and the rows of constraints can be many orders apart."""
    return 1 / jnp.max(magnitude(matrix), axis=1)


def _gauss_jordan(matrix: Array) -> Array:
    """In place, with scaled partial pivoting. Rows stay where they are until the end, so it needs no scatter.

    Shifting the pivot's entries in its row and column makes each elimination one update of rank 1, with no special
    case. That loses no digits, since no pivot of a scaled matrix is much above 1.
    """
    index, scales = np.arange(len(matrix), dtype=np.int32), materialise(cast(_row_scales(matrix), matrix.dtype))

    def eliminate(k: Scalar, carry: PyTree) -> PyTree:
        work, pivot_rows, pivot_columns = carry
        column = materialise(lax.dynamic_index_in_dim(work, k, 1, keepdims=False, allow_negative_indices=False))
        p = materialise(lax.argmax(jnp.where(pivot_columns < 0, magnitude(column), -1), 0, np.int32))
        inverse = materialise(1 / read_row(column, p))
        row = materialise(read_row(work, p) * inverse + jnp.where(index == k, inverse, 0))
        column = materialise(column - cast(index == p, column.dtype))
        return work - column[:, None] * row[None], write_row(pivot_rows, k, p), jnp.where(index == p, k, pivot_columns)

    work, rows, columns = count(len(matrix), eliminate, (scales[:, None] * matrix, index, np.full_like(index, -1)))
    return work.at[rows].get(mode="promise_in_bounds").at[:, columns].get(mode="promise_in_bounds") * scales[None]


def invert(matrix: Array) -> Array:
    if len(matrix) <= 1:
        return 1 / matrix
    if len(matrix) <= LARGEST_SMALL:
        return _gauss_jordan(matrix)
    scales = cast(_row_scales(matrix), matrix.dtype)
    return jnp.linalg.solve(scales[:, None] * matrix, jnp.diag(scales))


def _on_the_diagonal(matrix: Array) -> tuple[Array, Array]:
    """The inverse with no search for pivots, and whether it is sound.

    A pivot that is too small makes a later one far larger than its own entry, however rows and columns are scaled.
    """
    index, most = np.arange(len(matrix), dtype=np.int32), float(jnp.finfo(matrix.dtype).eps) ** -0.2

    def eliminate(carry: tuple[Array, Array], k: Scalar) -> tuple[tuple[Array, Array], None]:
        (work, is_sound), row = carry, read_row(carry[0], k)
        column = lax.dynamic_index_in_dim(work, k, 1, allow_negative_indices=False)
        pivot, entry = (
            lax.dynamic_slice(x, (k, k), (1, 1), allow_negative_indices=False)[0, 0] for x in (work, matrix)
        )
        row = jnp.where(index == k, 1, row) * (1 / pivot)
        work = write_row(jnp.where(index[None] == k, 0, work) - column * row[None], k, row)
        return (work, is_sound & (magnitude(pivot) > 0) & (magnitude(pivot) <= most * magnitude(entry))), None

    return lax.scan(eliminate, (matrix, jnp.array(True)), index)[0]


def _transposed_inverse(matrix: Array) -> Array:
    return invert(matrix).T


def _optimistic_inverse(matrix: Array) -> Array:
    """In registers the search takes longer than the elimination, and most matrices of a stiff solve need none."""
    inverse, is_sound = _on_the_diagonal(matrix.T)
    return lax.cond(is_sound, lambda: inverse, lambda: _gauss_jordan(matrix).T)


_small_inverse = with_native_form("odesolve_inverse", _transposed_inverse, _optimistic_inverse)


@dataclass(frozen=True)
class Inverse(DirectSolver):
    """For small matrices: each solve is then one product."""

    def factor(self, entries: Array) -> Array:
        return _small_inverse(entries) if len(entries) > 1 else 1 / entries

    def solve(self, factors: Array, b: Array, transposed: bool) -> Array:
        return product(factors, b) if transposed else product(b, factors)


@dataclass(frozen=True)
class LU(DirectSolver):
    """LAPACK's, or the accelerator's."""

    def factor(self, entries: Array) -> PyTree:
        scales = cast(_row_scales(entries), entries.dtype)
        lu, _, order = lax.linalg.lu(scales[:, None] * entries)
        # Flattened by columns, it stays in the layout that LAPACK reads, and no solve copies it.
        return lu.T.ravel(), order, scales

    def solve(self, factors: PyTree, b: Array, transposed: bool) -> Array:
        stored, order, scales = factors

        def triangular(x: Array, lower: bool) -> Array:
            return lax.linalg.triangular_solve(
                stored.reshape(len(b), -1).T,
                x[:, None],
                left_side=True,
                lower=lower,
                unit_diagonal=lower,
                transpose_a=transposed,
            )[:, 0]

        if transposed:
            return scales * jnp.zeros_like(b).at[order].set(triangular(triangular(b, False), True))
        return triangular(triangular((scales * b)[order], True), False)


def dense_solver(size: int) -> DirectSolver:
    return Inverse() if size <= (_LARGEST_NATIVE if may_be_native() else LARGEST_SMALL) else LU()
