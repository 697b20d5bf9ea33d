"""The pattern of a system's matrices, and the rows on which they pivot."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from .._core.errors import InputError
from .._core.types import PyTree
from .._linalg.choice import GREATEST_FILL, LARGEST_ALWAYS_DENSE, LARGEST_FACTORED_WHOLE, LinearAlgebra
from .._linalg.detect import TooDenseError, detect_pattern
from .._linalg.mass import SparseMass
from .._linalg.ordering import Pivots
from .._linalg.pattern import Pattern
from .._linalg.zeros import MassZeros, zeros_of_mass
from .._system.pivots import pivots_by_role, pivots_with_mass, typical_jacobian
from .._tracing.jaxprs import walk
from .._tracing.primitives import CUSTOM_DERIVATIVES
from .flat import Flat

# Unless it was asked for, the search for a pattern gives up at so many entries for each state.
_MOST_IN_A_ROW, _MOST_IN_ALL = 500, 2 * 10**7


@dataclass(frozen=True)
class WithMass:
    """A term's `jacobian_sparsity`, with the zeros that its mass matrix had before it was traced."""

    sparsity: Pattern | str | None
    mass: MassZeros


def mass_zeros(term: Any) -> MassZeros:
    sparsity = term.jacobian_sparsity
    return sparsity.mass if isinstance(sparsity, WithMass) else zeros_of_mass(term.mass_matrix)


def most_entries(size: int) -> int:
    return max(_MOST_IN_A_ROW * min(size, 2 * 10**5), _MOST_IN_ALL)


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
        zeros = mass_zeros(term)
        return zeros.pattern if zeros.is_known else None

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
            found = self._detected(most=most_entries(size))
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

    def pivots(self, pattern: Pattern) -> Pivots | None:
        if (structure := getattr(self._with_mass, "structure", None)) is not None:
            return pivots_by_role(pattern, self._typical(pattern), structure.roles)
        if (mass := self._mass) is None or mass.matrix.diagonal().all():
            return None if self._needs_search else Pivots(np.arange(pattern.size))
        return pivots_with_mass(pattern, self._typical(pattern), mass)

    def _typical(self, pattern: Pattern) -> np.ndarray:
        return typical_jacobian(self._function, self._control, self._t, pattern)
