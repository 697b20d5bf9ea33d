"""The pattern of a system's matrices, and the rows on which they pivot."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from .._core.errors import InputError
from .._core.kinds import is_traced
from .._core.types import PyTree
from .._linalg.choice import GREATEST_FILL, LARGEST_ALWAYS_DENSE, LARGEST_FACTORED_WHOLE, LinearAlgebra
from .._linalg.detect import TooDenseError, detect_pattern
from .._linalg.jacobian import sparse_jacobian
from .._linalg.mass import SparseMass
from .._linalg.ordering import matched_rows
from .._linalg.pattern import Pattern, sparse
from .._tracing.jaxprs import walk
from .._tracing.primitives import CUSTOM_DERIVATIVES, UNSAFE_TO_PROBE
from .flat import Flat

# Unless it was asked for, the search for a pattern gives up at so many entries for each state.
_MOST_IN_A_ROW, _MOST_IN_ALL = 500, 2 * 10**7
# The sizes by which pivots are chosen, beside 1 for an entry of M or the largest of a constraint.
_BESIDE_MASS, _NEGLIGIBLE = 1e-6, 1e-12


@dataclass(frozen=True)
class WithMass:
    """A term's `jacobian_sparsity`, with the pattern that its mass matrix had before it was traced."""

    sparsity: Pattern | str | None
    mass: Pattern


def pattern_of_mass(mass: Any) -> Pattern:
    mass = np.asarray(mass) != 0
    return Pattern(sparse().diags(mass, dtype=bool) if mass.ndim == 1 else mass)


def given_sparsity(term: Any) -> Any:
    sparsity = term.jacobian_sparsity
    return sparsity.sparsity if isinstance(sparsity, WithMass) else sparsity


def require_size(name: str, shape: tuple[int, ...], flat: Flat) -> None:
    if shape[0] != flat.components:
        n = flat.components
        raise InputError(f"`{name}` must have shape ({n}, {n}) for the {n} components of `y0`, but it has {shape}.")


class Sparsity:
    """Of the terms whose field is `function(control, t, y)`."""

    def __init__(self, terms: list[Any], flat: Flat, function: Partial, control: PyTree, t: Any) -> None:
        self._flat, self._function, self._control, self._t = flat, function, control, t
        self._jaxpr, self._given = function.func.jaxpr, list(map(given_sparsity, terms))  # type: ignore[attr-defined]
        self._with_mass = next((term for term in terms if term.mass_matrix is not None), None)
        self.operations = {equation.primitive.name for equation in walk(self._jaxpr.eqns)}
        self.obstacle: str | None = None  # The operation at which `pattern` gave up its search.

    @property
    def is_certain(self) -> bool:
        """Whether the pattern needs no test. A custom derivative may have entries that its function does not show."""
        return not any(self._given) and self.operations.isdisjoint(CUSTOM_DERIVATIVES)

    @functools.cached_property
    def _mass(self) -> Pattern | None:
        """`None` if there is no mass matrix, or its zeros are unknown."""
        if (term := self._with_mass) is None or self._flat.size != self._flat.components:
            return None
        if isinstance(term.mass_matrix, SparseMass):
            return term.mass_matrix.pattern
        if isinstance(term.jacobian_sparsity, WithMass):
            return term.jacobian_sparsity.mass
        return None if is_traced(term.mass_matrix) else pattern_of_mass(term.mass_matrix)

    @property
    def _needs_search(self) -> bool:
        """Whether only a dense LU can find pivots."""
        return self._with_mass is not None and self._mass is None and self._flat.size <= LARGEST_FACTORED_WHOLE

    def _detected(self, **limit: float) -> Pattern:
        others = [*jax.tree.leaves((self._function, self._control)), jax.typeof(self._t)]
        found = detect_pattern(self._jaxpr, others, self._flat.size, **limit)
        return found if self._mass is None else Pattern(found.matrix + self._mass.matrix)

    def _by_default(self) -> Pattern | None:
        size, term = self._flat.size, self._with_mass
        if size <= LARGEST_ALWAYS_DENSE or (term is not None and self._mass is None and term.mass_matrix.ndim > 1):
            return None
        try:
            found = self._detected(most=max(_MOST_IN_A_ROW * min(size, 2 * 10**5), _MOST_IN_ALL))
        except TooDenseError as error:
            self.obstacle = error.operation
            return None
        return found if len(found.rows) <= GREATEST_FILL * size**2 else None

    def pattern(self, algebra: LinearAlgebra) -> Pattern | None:
        patterns = [pattern for pattern in self._given if isinstance(pattern, Pattern)]
        for pattern in patterns:
            require_size("jacobian_sparsity", pattern.matrix.shape, self._flat)
        if not any(self._given) or not self._flat.size:
            found = self._by_default() if algebra.is_automatic else None
        elif len(patterns) == len(self._given):
            parts = [*patterns, *filter(None, [self._mass])]
            found = self._flat.pattern(functools.reduce(lambda a, b: Pattern(a.matrix + b.matrix), parts))
        else:
            found = self._detected()
        return found and found.with_diagonal()

    def _typical_jacobian(self, pattern: Pattern) -> np.ndarray:
        """The sizes of its entries if all that is traced were near 1, or ones where that could call out or not end."""
        if self.operations & (UNSAFE_TO_PROBE | {"custom_vjp_call"}):
            return np.ones(len(pattern.rows))
        function, control, t = jax.tree.map(
            lambda x: np.ones(x.shape, x.dtype) if is_traced(x) else x, (self._function, self._control, self._t)
        )
        y = np.asarray(0.6 + 0.1 * np.cos(np.arange(pattern.size) ** 2.0), self._flat.dtype)
        field = functools.partial(function, control, t)
        with jax.core.eval_context():
            entries = jax.jit(lambda y: sparse_jacobian("forward", field, y, y, pattern, True))(y)
            return np.nan_to_num(abs(np.asarray(entries, float)), nan=1, posinf=1)

    def pivots(self, pattern: Pattern) -> np.ndarray | None:
        """A differential equation pivots on an entry of M, and a constraint on a large one of J."""
        if (mass := self._mass) is None or mass.matrix.diagonal().all():
            return None if self._needs_search else np.arange(pattern.size)
        sizes, starts = self._typical_jacobian(pattern), pattern.matrix.indptr[:-1]
        sizes = sizes / np.maximum(np.maximum.reduceat(sizes, starts), np.finfo(float).tiny)[pattern.rows]
        sizes[np.diff(mass.matrix.indptr)[pattern.rows] > 0] *= _BESIDE_MASS
        sizes[pattern.places_of(mass.rows, mass.columns)] = 1
        return matched_rows(pattern, np.maximum(sizes, _NEGLIGIBLE))
