"""A residual as M u′ = f(t, u) with a constant diagonal M, which every method for DAEs can step.

The state u is y, then the rates that have no formula, then multipliers μ. A constraint g that is differentiated
stays in the system beside its derivative, so that it cannot drift. To make up the count of unknowns, the rates of
the positions gain the term (∂g/∂u)ᵀ μ, and the exact solution has μ = 0: Gear, Leimkuhler and Gupta, J. Comput. Appl.
Math. 12 (1985).
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from .._core.random import scattered
from .._core.trees import stop_gradient
from .._linalg.pattern import Pattern, sparse
from .._linalg.products import taken
from .._tracing.closure import closure_convert
from .._tracing.flow import frozen
from .._tracing.jaxprs import CONTINUOUS
from .differentiate import with_rate
from .index import Reduction
from .pivots import Role
from .residual import Residual
from .rows import rows_of

Field = Callable[[Array, Array], Array]


@dataclass(frozen=True, eq=False)
class Structure:
    """Each array has an entry for each place in u, which is both an unknown and a row of f."""

    size: int  # Of y.
    implicit: np.ndarray  # The unknowns of y whose rates follow it in u.
    is_differential: np.ndarray
    is_promoted: np.ndarray  # Whether it is differential only because a constraint on it is differentiated.
    distances: np.ndarray  # As in `Reduction`, and -1 for a multiplier.
    depths: np.ndarray  # How many further derivatives of the row's constraint are rows too.
    is_differentiated: np.ndarray  # Whether the row is the last derivative of its constraint.
    equations: np.ndarray  # The row of the residual that it comes from, or -1.
    pattern: Pattern

    @property
    def is_counted(self) -> np.ndarray:
        """Flags on y, whose error alone is controlled."""
        return np.arange(len(self.depths)) < self.size

    @property
    def roles(self) -> np.ndarray:
        kinds = [self.is_differential, self.is_differentiated, self.depths > 0]
        return np.select(kinds, [Role.UNIT, Role.FORCE, Role.MULTIPLIER], Role.MATCHED)


class _Kept(NamedTuple):
    """Constraints that are differentiated equally often, after so many of their differentiations."""

    constraints: np.ndarray
    level: int
    depth: int
    places: np.ndarray  # Of their rows and their multipliers in u.


def _kept(reduction: Reduction) -> list[_Kept]:
    found, end = [], len(reduction.is_differential)
    for count in np.unique(reduction.counts).tolist():
        constraints = np.flatnonzero(reduction.counts == count)
        for level in range(count):
            found.append(_Kept(constraints, level, count - level, end + np.arange(len(constraints))))
            end += len(constraints)
    return found


def placed(size: int, parts: list[tuple[np.ndarray, Array]]) -> Array:
    """A vector that has each part's values at its places, and zeros elsewhere."""
    places, values = np.concatenate([x for x, _ in parts]), [x for _, x in parts]
    sources = np.full(size, len(places))
    sources[places] = np.arange(len(places))
    return taken(jnp.concatenate([*values, jnp.zeros(1, values[0].dtype)]), sources)


class Lift:
    """`t` and `y` are the start, and `slope` is a guess at y′ there."""

    def __init__(self, residual: Residual, reduction: Reduction, t: Array, y: Array, slope: Array) -> None:
        self._residual, self._reduction, self._kept = residual, reduction, _kept(reduction)
        self._plain, self._constraints = (np.flatnonzero(x) for x in (residual.is_plain, ~residual.is_plain))
        self._size = len(reduction.is_differential) + int(reduction.counts.sum())
        self._t, self.u0 = t, placed(self._size, [(np.arange(len(y) + len(residual.implicit)), self._start(y, slope))])
        self._scales = lax.stop_gradient(frozen(lambda: self._row_scales(t, y)))
        self.structure = self._structure()

    def _start(self, y: Array, slope: Array) -> Array:
        return jnp.concatenate([y, taken(slope, self._residual.implicit)])

    def _row_scales(self, t: Array, y: Array) -> Array:
        """They give each row that reads a rate the unit of that rate, in which jumps and spikes are judged."""
        if not len(self._residual.implicit):
            return jnp.ones_like(y)
        slope = scattered(y, 0.5)
        sizes = abs(self._residual.function(t, y, slope) - self._residual.function(t, y, -slope))
        return jnp.where((sizes > 0) & (sizes < np.inf), 2 / sizes, 1)

    def _rows(self, t: Array, u: Array) -> Array:
        """The residual, in which each plain row lacks its rate."""
        implicit, n = self._residual.implicit, len(self._residual.is_plain)
        return self._residual.function(t, u[:n], placed(n, [(implicit, u[n : n + len(implicit)])]))

    def _rates(self, u: Array, plain: Array, chosen: Any = slice(None)) -> list[tuple[np.ndarray, Array]]:
        """Of the differential unknowns, given the `chosen` of the plain rows."""
        residual = self._residual
        others = np.r_[residual.implicit, self._reduction.promoted]
        first, coefficients = len(residual.is_plain), taken(residual.coefficients, np.arange(len(self._plain))[chosen])
        return [(residual.explicit[chosen], -plain / coefficients), (others, u[first : first + len(others)])]

    def _along(self, fn: Field, reads: np.ndarray) -> list[Field]:
        """The value and the rate of a function that `reads` these unknowns."""
        chosen = np.flatnonzero(np.isin(self._residual.explicit, reads))
        plain = rows_of(self._rows, self._plain[chosen], self._t, self.u0)

        def along(t: Array, u: Array) -> tuple[Array, Array]:
            return with_rate(fn, t, u, placed(self._size, self._rates(u, plain(t, u), chosen)))

        both, constants = closure_convert(along, self._t, self.u0, hoist=False)
        return [Partial(both.part(i), constants) for i in (0, 1)]

    def _derivatives(self, constraints: np.ndarray) -> list[Field]:
        """Of constraints that are differentiated equally often, from the 0th to the last.

        Each is written as its derivative is, so that a step sees both on the same side of a kink.
        """
        last: Field = rows_of(self._rows, self._constraints[constraints], self._t, self.u0)
        found = []
        for level in self._reduction.levels[: self._reduction.counts[constraints[0]]]:
            value, last = self._along(last, level[constraints].indices)
            found.append(value)
        return [*found, last]

    def _correction(self, kept: _Kept, constraint: Field, t: Array, u: Array) -> Array:
        """(∂g/∂u)ᵀ μ. As μ is zero, the derivative of the matrix adds nothing, and a jump in it is no switch."""
        with jax.named_scope(CONTINUOUS):
            (pulled,) = stop_gradient(jax.vjp(functools.partial(constraint, t), u)[1])(taken(u, kept.places))
        moved = np.flatnonzero(self.structure.distances == kept.depth)
        return placed(self._size, [(moved, taken(pulled, moved))])

    def field(self) -> Field:
        counts, determined = self._reduction.counts, self._reduction.determined
        derivatives = {
            k: self._derivatives(np.flatnonzero(counts == k)) for k in np.unique(counts[counts > 0]).tolist()
        }
        unchanged = self._constraints[counts == 0]

        def field(t: Array, u: Array) -> Array:
            rows = self._rows(t, u)
            parts = self._rates(u, taken(rows, self._plain))
            parts.append((determined[counts == 0], -taken(self._scales * rows, unchanged)))
            parts += [(determined[counts == count], own[-1](t, u)) for count, own in derivatives.items()]
            kept = [(x, derivatives[x.level + x.depth][x.level]) for x in self._kept]
            parts += [(x.places, constraint(t, u)) for x, constraint in kept]
            return sum((self._correction(x, constraint, t, u) for x, constraint in kept), placed(self._size, parts))

        return rows_of(field, np.arange(self._size), self._t, self.u0)

    def _structure(self) -> Structure:
        residual, reduction, size = self._residual, self._reduction, self._size
        extra, determined = size - len(reduction.is_differential), reduction.determined
        depths, equations = np.zeros(size, int), np.full(size, -1)
        equations[determined] = self._constraints
        for kept in self._kept:
            depths[kept.places], equations[kept.places] = kept.depth, self._constraints[kept.constraints]
        distances = np.pad(reduction.distances(), (0, extra), constant_values=-1)
        return Structure(
            len(residual.is_plain),
            residual.implicit,
            np.pad(reduction.is_differential, (0, extra)),
            np.isin(np.arange(size), reduction.promoted),
            distances,
            depths,
            np.isin(np.arange(size), determined[reduction.counts > 0]),
            equations,
            self._pattern(distances),
        )

    def _pattern(self, distances: np.ndarray) -> Pattern:
        reduction = self._reduction
        rates, last = reduction.rates.tocoo(), reduction.levels[-1].tocoo()
        links = [(rates.row, rates.col), (reduction.determined[last.row], last.col)]
        for kept in self._kept:
            own = reduction.levels[kept.level][kept.constraints].tocoo()
            is_moved = distances[own.col] == kept.depth
            links += [(kept.places[own.row], own.col), (own.col[is_moved], kept.places[own.row][is_moved])]
        rows, columns = map(np.concatenate, zip(*links, strict=True))
        return Pattern(sparse().csr_array((np.ones(len(rows), bool), (rows, columns)), (self._size, self._size)))
