"""A jump in a constraint as the limit of a fast ramp, for equations in which the way there decides the state.

A capacitance that depends on the voltage is such a case. Newton's correction, with the residual held fixed, is the rate
at which the state moves while the ramp goes from 0 to 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.norms import largest
from .._core.trees import select, stop_gradient, write_row
from .._linalg.dense import product
from .._tracing.flow import branch, fold

# Merson's method of order 4: Hairer, Nørsett and Wanner, Solving ODEs I (1993), section II.4.
_A = np.array([[0, 0, 0, 0, 0], [8, 0, 0, 0, 0], [4, 4, 0, 0, 0], [3, 0, 9, 0, 0], [12, 0, -36, 48, 0]]) / 24
_B, _ERROR = np.array([1, 0, 0, 4, 1]) / 6, np.array([2, 0, -9, 8, -1]) / 30
# Steps are kept so long that this many reach the end.
_MOST_STEPS = 200
# The ramp is given up if its errors add up to this share of the way. It has then passed a singular Jacobian.
_LOST = 1e-2


class _Ramp(NamedTuple):
    x: Array
    left: Array  # Of the ramp.
    step: Array
    error: Array  # The sum of the steps' errors, in tolerances.


def ramped(rate: Callable[[Array], Array], weights: Callable[[Array], Array], x0: Array) -> Array:
    """The end of x′ = `rate(x)` on [0, 1], differentiably, or else `x0`. `weights(sizes)` give errors in tolerances."""

    def attempt(old: _Ramp, steps_left: Array) -> _Ramp:
        least = old.left / steps_left
        h = jnp.clip(old.step, least, old.left)

        def stage(rates: Array, row: tuple[Array, Array]) -> Array:
            return write_row(rates, row[0], rate(old.x + h * product(row[1], rates)))

        rows = np.arange(len(_A), dtype=np.int32), _A.astype(x0.dtype)
        rates = fold(stage, jnp.zeros((len(_A), len(x0)), x0.dtype), rows)
        x, error = old.x + h * product(_B.astype(x0.dtype), rates), h * product(_ERROR.astype(x0.dtype), rates)
        error = stop_gradient(largest(error * weights(jnp.maximum(abs(x), abs(old.x)))))
        step = h * jnp.where(error < np.inf, jnp.clip(0.8 * error**-0.25, 0.2, 5), 0.2)
        is_accepted = (error <= 1) | (h <= least)
        return select(is_accepted, _Ramp(x, old.left - h, step, old.error + error), old._replace(step=step))

    def advanced(ramp: _Ramp, steps_left: Array) -> _Ramp:
        return branch((ramp.left > 0) & (ramp.error < np.inf), lambda: attempt(ramp, steps_left), lambda: ramp)

    one = jnp.ones((), x0.dtype)
    end = fold(advanced, _Ramp(x0, one, one, 0 * one), np.arange(_MOST_STEPS, 0, -1, dtype=x0.dtype))
    way = largest((end.x - x0) * weights(jnp.maximum(abs(end.x), abs(x0))))
    return jnp.where(end.error <= jnp.maximum(_LOST * way, _MOST_STEPS), end.x, x0)
