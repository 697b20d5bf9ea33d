"""Newton's method from a poor guess. It knows nothing of the equations, nor of how the unknowns are stored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.types import PyTree, Scalar
from .._tracing.flow import repeat

_LEAST_DAMPING, _MOST_STRETCH = 1e-8, 1e3
# It stops at a correction of this many tolerances. One of a whole tolerance is a root if the iterations run out.
CONVERGED = 0.01


class Correction(NamedTuple):
    """Newton's, at an iterate. Its sizes are in tolerances."""

    size: Array  # It is infinite if there is no correction.
    # After a multiple of it: the size of the next with the same Jacobian, and whether that points the same way.
    left_after: Callable[[Array], tuple[Array, Scalar]]
    # Given the multiple and the size that it leaves, or infinity if none helps: the next iterate, and how far off it
    # is. NaN there gives up.
    taken: Callable[[Array, Array], tuple[PyTree, Array]]
    is_regular: Scalar  # Whether the Jacobian's inverse has any correct digit. A root counts only if it has.


class Root(NamedTuple):
    x: PyTree
    is_found: Scalar
    is_regular: Scalar


class _Search(NamedTuple):
    factor: Array  # The multiple of Newton's correction to try next, or 0 at the end.
    best: Array  # The multiple that has done best.
    left: Array  # The size of the correction that is left there.


def _searched(correction: Correction) -> _Search:
    """The correction is damped until the next shrinks: Deuflhard, Newton Methods for Nonlinear Problems (2004), 3.3.

    It is stretched while that falls short in the same direction, as it does all the way down an exponential. Where
    nothing helps, the multiple is 1, since a full step leaves a local minimum.
    """
    size = correction.size

    def look(search: _Search) -> _Search:
        factor, (rest, falls_short) = search.factor, correction.left_after(search.factor)
        helps = jnp.where(factor > 1, (rest < search.left) & falls_short, rest < (1 - 0.25 * factor) * size)
        stretches = (
            helps & falls_short & (factor < _MOST_STRETCH) & ((factor > 1) | (factor == 1) & (rest > 0.2 * size))
        )
        damps = ~helps & (factor <= 1) & (factor > _LEAST_DAMPING)
        best, left = jnp.where(helps, factor, search.best), jnp.where(helps, rest, search.left)
        return _Search(jnp.where(stretches, 2 * factor, jnp.where(damps, 0.25 * factor, 0)), best, left)

    one, is_large = jnp.ones_like(size), (size > 1) & (size < np.inf)
    start = _Search(jnp.where(is_large, one, 0), one, jnp.where(is_large, np.inf, size))
    return repeat(lambda search: search.factor > 0, look, start)


class _Iterate(NamedTuple):
    count: Scalar
    x: PyTree
    size: Array
    is_regular: Scalar


def damped_newton(correction_at: Callable[[PyTree], Correction], guess: PyTree, dtype: Any, most: Scalar) -> Root:
    """In at `most` so many iterations. It is not for differentiated code: `root_of` gives the root its derivatives."""

    def iterate(old: _Iterate) -> _Iterate:
        correction = correction_at(old.x)
        return _Iterate(
            old.count + 1, *correction.taken(*_searched(correction)[1:]), jnp.asarray(correction.is_regular)
        )

    start = _Iterate(jnp.int32(0), guess, jnp.full((), np.inf, dtype), jnp.array(False))
    end = repeat(lambda x: (x.count < most) & (x.size > CONVERGED), iterate, start)
    return Root(end.x, (end.size <= 1) & end.is_regular, end.is_regular)
