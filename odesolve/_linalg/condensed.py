"""A dense solver that first eliminates unknowns whose block of the matrix is diagonal, as that of positions is."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.types import PyTree
from .dense import DirectSolver, dense_solver, product
from .pattern import Pattern
from .products import taken

# With fewer, the elimination saves less than it costs.
_FEWEST_ELIMINATED = 3


class _Factors(NamedTuple):
    """Of [[I, upper], [lower, D]]."""

    upper: Array
    lower: Array
    rest: PyTree  # Those of D − lower × upper.


def _part(x: Array, places: np.ndarray) -> Array:
    return x[places[0] : places[-1] + 1] if np.all(np.diff(places) == 1) else taken(x, places)


def _block(matrix: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    if np.all(np.diff(columns) == 1):
        return _part(matrix, rows)[:, columns[0] : columns[-1] + 1]
    return _part(_part(matrix, rows).T, columns).T


@dataclass(frozen=True, eq=False)
class Condensed(DirectSolver):
    """The block of the `eliminated` unknowns must be the identity."""

    eliminated: np.ndarray
    kept: np.ndarray
    inner: DirectSolver

    def factor(self, entries: Array) -> _Factors:
        upper, lower = _block(entries, self.eliminated, self.kept), _block(entries, self.kept, self.eliminated)
        rest = _block(entries, self.kept, self.kept) - product(lower, upper)
        return _Factors(upper.T, lower.T, self.inner.factor(rest))

    def solve(self, factors: _Factors, b: Array, transposed: bool) -> Array:
        first, second = _part(b, self.eliminated), _part(b, self.kept)
        if transposed:
            second = self.inner.solve(factors.rest, second - product(factors.upper, first), True)
            first -= product(factors.lower, second)
        else:
            second = self.inner.solve(factors.rest, second - product(first, factors.lower), False)
            first -= product(second, factors.upper)
        return _part(jnp.concatenate([first, second]), np.argsort(np.r_[self.eliminated, self.kept]))


def _uncoupled(matrix: np.ndarray, has_mass: np.ndarray) -> np.ndarray:
    """Flags on unknowns that have a rate, and whose rates read none of them. The search is greedy."""
    chosen = np.zeros(len(matrix), bool)
    for i in np.flatnonzero(has_mass & ~matrix.diagonal()):
        chosen[i] = not np.any(chosen & (matrix[i] | matrix[:, i]))
    return chosen


def _condensed(matrix: np.ndarray, has_mass: np.ndarray) -> DirectSolver:
    chosen = _uncoupled(matrix, has_mass)
    if chosen.sum() < _FEWEST_ELIMINATED or chosen.all():
        return dense_solver(len(matrix))
    eliminated, kept = np.flatnonzero(chosen), np.flatnonzero(~chosen)
    filled = matrix[np.ix_(kept, kept)] | matrix[np.ix_(kept, eliminated)] @ matrix[np.ix_(eliminated, kept)]
    return Condensed(eliminated, kept, _condensed(filled, has_mass[kept]))


def condensed_solver(pattern: Pattern, has_mass: np.ndarray) -> DirectSolver:
    """For M − τJ, where J has this `pattern`, and M is 1 on the flagged part of its diagonal and 0 elsewhere."""
    return _condensed(pattern.matrix.toarray(), has_mass)
