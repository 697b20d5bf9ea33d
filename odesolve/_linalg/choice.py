"""Which pencil suits a system, by its size and its pattern."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from .._core.memory import available_memory, require_memory
from .._native.readiness import may_be_native
from .dense import dense_solver
from .lineax import LineaxDirect, is_iterative
from .ordering import Pivots
from .pattern import Pattern
from .pencil import DensePencil, MatrixFreePencil, Pencil
from .sparse import BandedPencil, TiledPencil
from .tiling import tiling_of

# Up to this size a dense LU is so quick that no pattern is looked for.
LARGEST_ALWAYS_DENSE = 48
# A pattern that is fuller than this saves nothing.
GREATEST_FILL = 1 / 3
# A dense LU is quicker than GMRES with no preconditioner up to this size.
LARGEST_FACTORED_WHOLE = 3000
# A step holds J, a matrix and its factors, complex ones too for Radau5, and the compiler copies some.
_MATRICES_HELD = 8
_MOST_BAND_ENTRIES, _MOST_TILED_ENTRIES = 2**25, 2**30
# Beyond so many multiplications, in all and for each unknown, GMRES with incomplete factors is quicker than full ones.
_MOST_MULTIPLICATIONS, _MOST_FOR_EACH = 2e9, 3e5
_MATRIX_FREE = "go matrix-free, by giving the solver a `preconditioner` or `linear_solver=lineax.GMRES(rtol, atol)`"


class LinearAlgebra(NamedTuple):
    """A solver's options."""

    solver: Any = None  # The user's Lineax solver.
    preconditioner: Callable[..., Any] | None = None
    is_free: bool = False  # Whether a large system with no pattern may go matrix-free.

    @property
    def is_automatic(self) -> bool:
        return self.solver is None and self.preconditioner is None


@functools.lru_cache(8)
def _tiled(pattern: Pattern, pivots: bytes, late: bytes, itemsize: int) -> TiledPencil:
    tiling = tiling_of(pattern, pivots, max(_MOST_MULTIPLICATIONS, _MOST_FOR_EACH * pattern.size), late)
    if tiling.entries > min(available_memory() / (_MATRICES_HELD * itemsize), _MOST_TILED_ENTRIES):
        tiling = tiling_of(pattern, pivots, 0, late)
    what = f"A Jacobian with {len(pattern.rows):,} entries, with its incomplete factors,"
    require_memory(_MATRICES_HELD * tiling.entries * itemsize, what, f"Use fewer states, or {_MATRIX_FREE}.")
    return TiledPencil(tiling)


def _sparse_pencil(pattern: Pattern, pivots: Pivots, itemsize: int) -> Pencil | None:
    if may_be_native():
        late = b"" if pivots.is_late is None else pivots.is_late.tobytes()
        return _tiled(pattern, pivots.rows.astype(int).tobytes(), late, itemsize)
    width = (banded := BandedPencil(pattern, pivots.rows)).matched.band[1]
    if 4 * width <= pattern.size and pattern.size * width <= _MOST_BAND_ENTRIES:
        return banded
    return MatrixFreePencil() if pattern.size > LARGEST_FACTORED_WHOLE else None


def choose_pencil(
    size: int, itemsize: int, pattern: Pattern | None, pivots: Callable[[], Pivots | None], algebra: LinearAlgebra
) -> Pencil:
    """`pattern` holds the diagonal. `pivots` gives `None` if only a search can find them."""
    solver = algebra.solver
    if is_iterative(solver) or (algebra.preconditioner is not None and solver is None):
        return MatrixFreePencil()
    may_be_sparse = pattern is not None and solver is None and size > LARGEST_ALWAYS_DENSE
    if pattern is not None and may_be_sparse and len(pattern.rows) <= GREATEST_FILL * size**2:
        rows = pivots()
        if rows is not None and (pencil := _sparse_pencil(pattern, rows, itemsize)) is not None:
            return pencil
    if algebra.is_free and size > LARGEST_FACTORED_WHOLE:
        return MatrixFreePencil()
    require_memory(
        _MATRICES_HELD * size * size * itemsize,
        f"A dense Jacobian of {size:,} states, with its factors,",
        "If it is sparse, give its pattern as `jacobian_sparsity` of `ODETerm` or `jac_sparsity` of `solve_ivp`, and "
        f'no direct `linear_solver`; "auto" there names the operation that hides it. Or {_MATRIX_FREE}. The '
        "default method goes matrix-free by itself.",
    )
    return DensePencil(size, dense_solver(size) if solver is None else LineaxDirect(solver), pattern)
