"""Pencils that store only the entries of a pattern."""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.random import scattered
from .._core.trees import cast
from .._core.types import PyTree, Scalar
from .._native.subroutines import subroutine
from .._tracing.flow import repeat, when
from .banded import Banded
from .dense import magnitude
from .krylov import gmres
from .mass import entries_of
from .pattern import Pattern
from .pencil import Effort, Field, Pencil
from .products import sparse_times, taken
from .tiled import TiledLU
from .tiling import Tiling

_RECOVERY = Effort(None, 10)


class SparsePencil(Pencil):
    pattern: Pattern

    def diagonal(self, jacobian: Array) -> Array:
        return taken(jacobian, self.pattern.places_of(*[np.arange(self.size)] * 2))

    def times(self, field: Field, jacobian: Array, v: Array) -> Array:
        return sparse_times(self.pattern, jacobian, v)

    def factor(self, field: Field, jacobian: Array, tau: Array) -> PyTree:
        rows, mass = self.pattern.rows, entries_of(field.mass, self.pattern)
        return self._factor(cast(mass, tau.dtype) - (tau[rows] if tau.ndim else tau) * cast(jacobian, tau.dtype))

    @abc.abstractmethod
    def _factor(self, entries: Array) -> PyTree: ...


class BandedPencil(SparsePencil):
    """For XLA. `pivots` holds the row that each column pivots on."""

    def __init__(self, pattern: Pattern, pivots: np.ndarray) -> None:
        self.pattern, self.size, self.pivots = pattern, pattern.size, pivots
        self.matched = Pattern(pattern.matrix[pivots])
        width = self.matched.band[1]
        self.cost, self.work = min(4 + width / 2, 40), (2 * self.size * (width + 1) ** 2, 2 * self.size * (width + 1))

    def _reordered(self, x: Array, order: np.ndarray) -> Array:
        return x if np.array_equal(order, np.arange(len(x))) else x[order]

    def _factor(self, entries: Array) -> PyTree:
        places = self.pattern.places_of(self.pivots[self.matched.rows], self.matched.columns)
        return Banded(self.matched).factor(self._reordered(entries, places))

    def solve(self, field: Field, factors: PyTree, b: Array, effort: Effort, transposed: bool) -> Array:
        x = Banded(self.matched).solve(factors, b if transposed else self._reordered(b, self.pivots), transposed)
        return self._reordered(x, np.argsort(self.pivots)) if transposed else x


class _Factors(NamedTuple):
    tiles: Array
    entries: Array  # Of the matrix.
    sizes: Array  # Of its rows.
    is_sound: Scalar  # Whether a solve with the tiles needs no iteration.


class TiledPencil(SparsePencil):
    """Each factorisation is tested. If fixed pivots have spoilt it, or it is incomplete, it preconditions GMRES."""

    def __init__(self, tiling: Tiling) -> None:
        self.pattern, self.size, self._tiling, self._lu = tiling.pattern, tiling.pattern.size, tiling, TiledLU(tiling)
        self.work = tiling.multiplications + 8 * tiling.entries, tiling.entries * (1 if tiling.is_complete else 20)
        self.cost = min(6 + self.work[0] / self.work[1] / 4, 40)
        self._factorise, self._solvers = subroutine(self._tested_factors), functools.cache(self._solver)
        self._substitute = [subroutine(functools.partial(self._lu.solve, transposed=flag)) for flag in (False, True)]

    def _backward_error(self, tiles: Array, entries: Array, sizes: Array) -> Scalar:
        """Of one solve, row by row."""
        b = sparse_times(self.pattern, entries, 1 + 0.5 * scattered(jnp.zeros(self.size, entries.dtype), 0.9))
        residual = b - sparse_times(self.pattern, entries, self._substitute[False](tiles, b))
        return jnp.max(magnitude(residual) / sizes)

    def _tested_factors(self, entries: Array) -> _Factors:
        """If the first try is far off, the second raises the pivots that are tiny beside their rows."""
        sizes = jax.ops.segment_sum(magnitude(entries), self.pattern.rows, self.size, mode="promise_in_bounds")
        eps = float(jnp.finfo(entries.dtype).eps)
        if not self._tiling.is_complete:
            return _Factors(self._lu.factor(entries, eps**0.5 * sizes), entries, sizes, jnp.array(False))

        def attempt(carry: tuple[Scalar, Array, Scalar]) -> tuple[Scalar, Array, Scalar]:
            tiles = self._lu.factor(entries, carry[0] * eps**0.5 * sizes)
            return carry[0] + 1, tiles, self._backward_error(tiles, entries, sizes)

        start = jnp.zeros_like(sizes[0]), self._lu.blank(entries.dtype), jnp.ones_like(sizes[0])
        _, tiles, error = repeat(lambda carry: (carry[0] < 2) & ~(carry[2] < eps**0.25), attempt, start)
        return _Factors(tiles, entries, sizes, error < eps**0.7)

    def _factor(self, entries: Array) -> _Factors:
        return self._factorise(entries)

    def _iterated(self, factors: _Factors, b: Array, effort: Effort, transposed: bool) -> Array:
        """Rows are scaled to one size, so that none hides the residual of another."""
        sizes = jnp.ones_like(b) if transposed else cast(factors.sizes, b.dtype)
        reduction = max(1e-3 * (effort.reduction or 0), float(jnp.finfo(b.dtype).eps) ** 0.7)
        return gmres(
            lambda v: sparse_times(self.pattern, factors.entries, v, transposed) / sizes,
            lambda v: self._substitute[transposed](factors.tiles, sizes * v),
            b / sizes,
            reduction * jnp.linalg.norm(b / sizes),
            effort.cycles,
        )

    def _solver(self, effort: Effort, transposed: bool) -> Callable[[_Factors, Array], Array]:
        def solve(factors: _Factors, b: Array) -> Array:
            if not self._tiling.is_complete:
                return self._iterated(factors, b, effort, transposed)
            x = self._substitute[transposed](factors.tiles, b)
            return when(~factors.is_sound, lambda _: self._iterated(factors, b, effort, transposed), x)

        return subroutine(solve)

    def solve(self, field: Field, factors: _Factors, b: Array, effort: Effort, transposed: bool) -> Array:
        return self._solvers(_RECOVERY if self._tiling.is_complete else effort, transposed)(factors, b)
