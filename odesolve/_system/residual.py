"""An equation F(t, y, y′) = 0 on one real vector, and what its pattern says. M y′ = f is the case F = M y′ − f."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.types import Leaves
from .._linalg.detect import TooDenseError, detect_incidence
from .._linalg.entries import known_results
from .._linalg.pattern import Pattern, sparse
from .._tracing.closure import closure_convert
from .index import Reduction, overdetermined, reduced

Function = Callable[[Array, Array, Array], Array]


class Residual(NamedTuple):
    """A row is *plain* if it is c y′ⱼ + g(t, y) with a constant c ≠ 0, and no other row reads y′ⱼ."""

    function: Function
    of_state: Any  # Which entries of y each row reads, as a boolean sparse matrix.
    of_slope: Any  # The same for y′.
    is_plain: np.ndarray
    coefficients: Any  # c, in the plain rows.

    @property
    def explicit(self) -> np.ndarray:
        """The unknown whose rate each plain row gives."""
        return self.of_slope[np.flatnonzero(self.is_plain)].indices

    @property
    def implicit(self) -> np.ndarray:
        """The unknowns whose rates the other rows read. Those rates are algebraic unknowns, which follow y."""
        return np.unique(self.of_slope[np.flatnonzero(~self.is_plain)].indices)

    def dependent(self) -> tuple[np.ndarray, np.ndarray]:
        """Flags on the rows that outnumber the unknowns that they read, and on the unknowns that are left over."""
        both = self.of_state + self.of_slope
        return overdetermined(both), overdetermined(both.T.tocsr())

    def reduction(self) -> Reduction:
        """Its constraints are the rows that are not plain."""
        (n, _), explicit, implicit = self.of_state.shape, self.explicit, self.implicit
        size, plain = n + len(implicit), self.of_state[np.flatnonzero(self.is_plain)].tocoo()
        links = np.r_[explicit[plain.row], implicit], np.r_[plain.col, np.arange(n, size)]
        rates = sparse().csr_array((np.ones(len(links[0]), bool), links), (size, size))
        constraints = sparse().hstack([self.of_state, self.of_slope[:, implicit]], "csr")
        is_differential = np.isin(np.arange(size), np.r_[explicit, implicit])
        return reduced(rates, is_differential, constraints[np.flatnonzero(~self.is_plain)])


def are_single(of_slope: Any) -> np.ndarray:
    """Flags on the rows that read one rate, which no other row reads."""
    readers = np.bincount(of_slope.indices, minlength=of_slope.shape[1])
    return of_slope.astype(int) @ readers == 1


def incidence(fn: Callable[..., Array], *args: Any, most: float = np.inf) -> Any:
    """Which entries of its last argument each entry of the result reads."""
    function, constants = closure_convert(fn, *args, hoist=False)
    others: Leaves = [*constants, *jax.tree.leaves(function.in_avals[:-1])]
    return detect_incidence(
        function.jaxpr, others, function.in_avals[-1].size, **({"most": most} if most < np.inf else {})
    )


def _within(given: Pattern | None, fn: Function, *args: Array) -> Any:
    """The user's pattern holds where an operation hides ours."""
    try:
        found = incidence(fn, *args)
    except TooDenseError:
        if given is None:
            raise
        return given.matrix
    return found if given is None else sparse().csr_array(found.multiply(given.with_diagonal().matrix) != 0)


def residual_of(function: Function, t: Array, y: Array, given: Pattern | None) -> Residual:
    def along_ones(t: Array, y: Array, slope: Array) -> Array:
        return jax.jvp(lambda slope: function(t, y, slope), (slope,), (jnp.ones_like(slope),))[1]

    of_state = _within(given, lambda t, slope, y: function(t, y, slope), t, y, y)
    of_slope = _within(given, function, t, y, y)
    try:
        traced, constants = closure_convert(along_ones, t, y, y, hoist=False)
        (coefficients,) = known_results(traced.jaxpr, [*constants, None, None, None])
    except (TypeError, ValueError, NotImplementedError):  # It has no forward derivative, as a callback has none.
        coefficients = np.zeros(len(y))
    is_plain = are_single(of_slope) & np.isfinite(coefficients) & (coefficients != 0)
    return Residual(function, of_state, of_slope, is_plain, coefficients[is_plain].astype(y.dtype))
