"""Any function of a vector, with as many entries, as equations for `root`. Their algebra suits their sparsity."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._core.types import PyTree
from .._linalg.choice import GREATEST_FILL, LARGEST_ALWAYS_DENSE, LinearAlgebra, choose_pencil
from .._linalg.detect import TooDenseError
from .._linalg.ordering import Pivots
from .._linalg.pattern import Pattern
from .._tracing.closure import closure_convert
from .pivots import pivots_by_role, typical_jacobian
from .residual import incidence
from .roots import Matrix
from .system import System

# Where the Jacobian is singular, an unknown that is a mere guess moves by this share of its size, or of 1.
_NUDGE = 0.1


class Square(NamedTuple):
    """The `system`'s function is the residual, and its control is whatever else that reads."""

    system: System
    t: Array
    is_measured: Any  # Flags the unknowns whose corrections must become small.
    is_guess: Any  # Flags those that may start anywhere.
    is_rate: Any  # Flags those of them that are rates. Zero is a poor guess for a rate that enters by a power.

    def residual(self, x: Array) -> Array:
        return self.system(self.t, x)

    def matrix(self, x: Array) -> Matrix:
        return Matrix(self.system, self.system.jacobian(self.t, x), -jnp.ones((), x.dtype))

    def tolerances(self, sizes: Array) -> Array:
        return self.system.tolerances((self.t, sizes))

    def weights(self, sizes: Array) -> Array:
        return jnp.where(self.is_measured, 1 / self.tolerances(sizes), 0)

    def rescued(self, x: Array) -> Array:
        """Guesses are halved, as the equations may have overflowed."""
        return jnp.where(self.is_guess, 0.5 * x, x) + jnp.where(self.is_rate & (x == 0), _NUDGE, 0)


def _pattern(function: Partial, given: PyTree, t: Array, x: Array) -> Pattern | None:
    if len(x) <= LARGEST_ALWAYS_DENSE:
        return None
    try:
        found = Pattern(incidence(function, given, t, x)).with_diagonal()
    except TooDenseError:
        return None
    return found if len(found.rows) <= GREATEST_FILL * len(x) ** 2 else None


def square_system(
    residual: Callable[[PyTree, Array, Array], Array],
    given: PyTree,
    t: Array,
    places: np.ndarray,
    roles: np.ndarray,
    like: System,
) -> System:
    """Of `residual(given, t, x)`. Its unknowns have the tolerances of these `places` in the other system."""
    x = jnp.zeros(len(places), like.rtol.dtype)
    function = Partial(*closure_convert(residual, given, t, x, hoist=False))
    pattern = _pattern(function, given, t, x)

    def pivots() -> Pivots:
        assert pattern is not None
        return pivots_by_role(pattern, typical_jacobian(function, given, t, pattern), roles)

    pencil = choose_pencil(len(x), x.dtype.itemsize, pattern, pivots, LinearAlgebra(is_free=True))
    rtol, atol = (x[places] if x.ndim else x for x in (like.rtol, like.atol))
    traits = dataclasses.replace(like.traits, pencil=pencil, pattern=pattern, mode=like.traits.automatic)
    return System(
        function, given, jnp.zeros_like(x), rtol, atol, None, None, None, jax.tree_util.Partial(_none), traits
    )


def _none() -> None:
    """It has no Lineax solver."""
