"""The size of the first step, after Hairer, Nørsett and Wanner, Solving ODEs I (1993), section II.4."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from .._core.trees import cast, scale
from .._core.types import PyTree, Scalar


def first_step(
    rate: Callable[[Scalar, PyTree], PyTree],
    size: Callable[[PyTree], Scalar],
    t0: Array,
    t1: Array,
    y0: PyTree,
    order: Scalar,
) -> Array:
    """Estimate y″ with one Euler step, never past `t1`, and aim for an error of 1% of the tolerance.

    The error is modelled as amplitude × (speed × h)^order, which unlike the book's formula does not depend on
    the unit of time. `size` measures against the tolerances at `y0`.
    """

    def measured(x: PyTree) -> Array:
        return cast(size(x), t0.dtype)

    span = t1 - t0
    f0 = rate(t0, y0)
    state, slope = measured(y0), measured(f0)
    unscaled = 1e-6 * jnp.where(jnp.isfinite(span), span, 1)
    probe = 0.01 * state / slope
    probe = jnp.where((state > 1e-5) & (probe > 0) & jnp.isfinite(probe), probe, unscaled)
    probe = jnp.minimum(probe, span)

    f1 = rate(jnp.minimum(t0 + probe, t1), jax.tree.map(lambda y, f: y + scale(probe, f), y0, f0))
    curvature = measured(jax.tree.map(jnp.subtract, f1, f0)) / probe
    amplitude = jnp.maximum(jnp.maximum(state, 100 * probe * slope), 1)
    speed = jnp.maximum(slope / amplitude, jnp.sqrt(curvature / amplitude))
    fitted = (0.01 / amplitude) ** (1 / cast(order, t0.dtype)) / speed
    step = jnp.minimum(100 * probe, jnp.where(fitted > 0, fitted, probe))
    return jnp.maximum(step, 16 * float(jnp.finfo(t0.dtype).eps) * abs(t0))
