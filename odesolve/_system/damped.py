"""Newton's method from a poor guess. It knows nothing of the equations, nor of how their matrix is solved."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.types import Scalar
from .._linalg.krylov import Linear
from .._tracing.flow import repeat

_LEAST_DAMPING, _MOST_STRETCH = 1e-8, 1e3
# It stops at a correction of this many tolerances. One of a whole tolerance is a root if the iterations run out.
_CONVERGED = 0.01


class Linearised(NamedTuple):
    """The equations at an iterate."""

    residual: Array
    solve: Linear  # Applies the inverse of the Jacobian.
    is_regular: Scalar = True  # Whether that has any correct digit. A root counts only if it has.
    is_exact: Scalar = False  # Whether the residual is no more than rounding leaves.
    is_lost: Scalar = False  # Whether the equations say nothing here, as where they overflow.


class Equations(NamedTuple):
    residual: Callable[[Array], Array]
    linearised: Callable[[Array], Linearised]
    weights: Callable[[Array], Array]  # From the sizes of the unknowns to the inverses of their tolerances.
    rescued: Callable[[Array], Array]  # Another guess, for an iterate that is lost or whose Jacobian is singular.


class Root(NamedTuple):
    x: Array
    is_found: Scalar
    iterations: Scalar


class _Search(NamedTuple):
    factor: Array  # The multiple of Newton's correction to try next, or 0 at the end.
    best: Array  # The multiple that has done best, or 0.
    size: Array  # Of the correction that is left there.


def _step_factor(correction_at: Callable[[Array], Array], full: Array) -> Array:
    """The multiple of the `full` correction to take. Corrections are in tolerances.

    It is damped until the next correction shrinks: Deuflhard, Newton Methods for Nonlinear Problems (2004), 3.3. It is
    stretched while that falls short in the same direction, as it does all the way down an exponential. Where nothing
    helps, the full step leaves the local minimum.
    """
    size = jnp.max(abs(full))

    def look(search: _Search) -> _Search:
        factor, left = search.factor, correction_at(search.factor)
        rest, falls_short = jnp.max(abs(left)), jnp.sum(left / size * (full / size)) > 0
        helps = jnp.where(factor > 1, (rest < search.size) & falls_short, rest < (1 - 0.25 * factor) * size)
        stretches = (
            helps & falls_short & (factor < _MOST_STRETCH) & ((factor > 1) | (factor == 1) & (rest > 0.2 * size))
        )
        damps = ~helps & (factor <= 1) & (factor > _LEAST_DAMPING)
        best = jnp.where(helps, factor, search.best)
        return _Search(jnp.where(stretches, 2 * factor, jnp.where(damps, 0.25 * factor, 0)), best, rest)

    one = jnp.ones_like(size)
    return repeat(lambda search: search.factor > 0, look, _Search(jnp.where(size > 1, one, 0), one, size)).best


class _Iterate(NamedTuple):
    count: Scalar
    x: Array
    size: Array  # Of the correction that led here, in tolerances.
    is_regular: Scalar


def _next(equations: Equations, old: _Iterate) -> _Iterate:
    x, linearised = old.x, equations.linearised(old.x)
    full = -linearised.solve(linearised.residual)
    weights = equations.weights(jnp.maximum(abs(x), abs(x + full)))

    def correction_at(factor: Array) -> Array:
        return -weights * linearised.solve(equations.residual(x + factor * full))

    size = jnp.max(abs(full) * weights)
    is_lost = linearised.is_lost | ~(size < np.inf)
    size = jnp.where(is_lost, np.inf, jnp.where(linearised.is_exact, 0, size))
    factor = _step_factor(correction_at, jnp.where(is_lost | (size == 0), 0, weights * full))
    x = jnp.where(is_lost, equations.rescued(x), x + factor * full)
    return _Iterate(old.count + 1, x, size, jnp.asarray(linearised.is_regular))


def damped_newton(equations: Equations, guess: Array, most_iterations: int = 100) -> Root:
    """It is not for differentiated code: `root_of` gives the root its derivatives."""

    def goes_on(iterate: _Iterate) -> Scalar:
        return (iterate.count < most_iterations) & (iterate.size > _CONVERGED)

    start = _Iterate(jnp.int32(0), guess, jnp.full((), np.inf, guess.dtype), jnp.array(False))
    end = repeat(goes_on, lambda iterate: _next(equations, iterate), start)
    return Root(end.x, (end.size <= 1) & end.is_regular, end.count)
