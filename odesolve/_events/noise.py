"""Events whose condition Brownian motion drives.

A path has no slope where it meets such a condition, so the event's time has no derivative. That of the interpolated
steps is no estimate of the mean time's derivative, however short the steps.
"""

import jax
import jax.numpy as jnp
from jax import Array

from .._core.trees import any_of, stop_gradient
from .._core.types import Packed, Scalar
from .._terms.base import brownian_paths
from .._terms.conform import conform
from .._terms.directed import summands
from .conditions import Conditions


def is_driven_by_noise(conditions: Conditions, t_end: Array, ts: Array, ys: Packed, indices: Array) -> Scalar:
    """Whether any of these events is. An index beyond the conditions' marks a row that is unused."""
    equation = conditions.equation
    terms, args, t0, t_end, ts, ys = stop_gradient((equation.terms, equation.args, equation.t0, t_end, ts, ys))
    noisy = [(term, term.contr(t0, t_end)) for term in summands(terms) if brownian_paths(term)]

    def is_driven(t: Array, y: Packed, index: Array) -> Scalar:
        state = equation.layout.unpack(y)
        kicks = (conform(term.vf_prod(t, state, args, noise), state, "A term's product") for term, noise in noisy)
        return any_of(abs(conditions.slope(index, t, y, stop_gradient(equation.layout.pack(x)))) > 0 for x in kicks)

    return jnp.any(jax.vmap(is_driven)(ts, ys, indices))
