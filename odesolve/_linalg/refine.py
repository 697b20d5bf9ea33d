"""Solving with the factors of a nearby matrix, by iterative refinement."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.types import Scalar
from .._tracing.flow import repeat, when
from .krylov import Linear

# It gives up after so many iterations, or if one leaves more than this much of the residual.
_MOST_ITERATIONS, _SLOWEST = 16, 0.7
# The last correction is not checked, and is taken to leave at least this much.
_FASTEST = 0.1


class Refinement(NamedTuple):
    """`approximate` and `exact` apply the inverse of `operator`. `scales` are the sizes of the state's components."""

    operator: Linear
    approximate: Linear
    exact: Linear
    scales: Array


class _Iterate(NamedTuple):
    k: Scalar
    x: Array
    residual: Array  # Before the last correction.
    size: Scalar  # Of that, against the right-hand side.
    rate: Scalar
    error: Scalar  # The relative error that is expected once the residual is corrected for.
    is_done: Scalar


def _against(weights: Array, whole: Array) -> Callable[[Array], Scalar]:
    size = jnp.max(abs(whole) * weights)
    return lambda part: jnp.max(abs(part) * weights) / jnp.where(size == 0, 1, size)


def refined(how: Refinement, b: Array, reduction: Scalar, transposed: bool) -> Array:
    """To within this `reduction` of the error. Where the iteration is slow, the exact solve takes over.

    A residual of the transposed system spoils a gradient by its product with a tangent, which has the size of the state
    or is a unit vector. In the plain system the stiff components dominate it, so the next correction is estimated too.
    """
    weights = how.scales if transposed else 1 / how.scales
    weighted, plain = _against(weights, b), _against(jnp.ones_like(weights), b)

    def measured(state: _Iterate, correction: Array) -> _Iterate:
        size = weighted(residual := b - how.operator(state.x))
        rate = jnp.where(size == 0, 0, size / state.size)
        other = plain(residual) if transposed else rate * _against(weights, state.x)(correction)
        error = jnp.maximum(size, other) * jnp.maximum(rate, _FASTEST)
        return state._replace(residual=residual, size=size, rate=rate, error=error)

    def iterate(old: _Iterate) -> _Iterate:
        correction = how.approximate(old.residual)
        new = old._replace(k=old.k + 1, x=old.x + correction, is_done=old.error <= reduction)
        return when(~new.is_done, lambda state: measured(state, correction), new)

    def goes_on(state: _Iterate) -> Scalar:
        return ~state.is_done & (state.k < _MOST_ITERATIONS) & (state.rate < _SLOWEST)

    one = jnp.ones_like(jnp.max(b * weights))
    start = _Iterate(jnp.int32(0), jnp.zeros_like(b), b, one, 0 * one, np.inf * one, jnp.array(False))
    end = repeat(goes_on, iterate, start)
    return when(~end.is_done, lambda _: how.exact(b), end.x)
