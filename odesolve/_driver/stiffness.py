"""Telling whether a solve that ran out of steps was held back by stability rather than accuracy."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._control.pacer import Pacer
from .._core.avals import vary, varying_axes
from .._core.norms import rms_norm
from .._core.trees import cast, scale, stop_gradient
from .._core.types import Packed, Scalar
from .._solvers.stepper import Stepper

_POWER_ITERATIONS = 8


def looks_stiff(stepper: Stepper, pacer: Pacer, ran_out: Scalar, t: Array, y: Packed, h: Array) -> Scalar:
    """Whether `h` is near the method's stability bound although the solution hardly changes in a step.

    The Jacobian's spectral radius comes from power iteration on finite differences. It runs only if `ran_out`.
    """
    bound = stepper.stability_bound
    if bound is None or not (pacer.is_adaptive and stepper.equation.has_field and any(x.size for x in y)):
        return np.False_
    t, y, h = stop_gradient((t, list(y), h))

    def size(x: Packed) -> Array:
        return cast(rms_norm(x), t.dtype)

    def iterate(carry: tuple[Array, Packed, Packed, Array]) -> tuple[Array, Packed, Packed, Array]:
        # The first pass evaluates the field at `y` itself, so that it is compiled only once.
        i, base, direction, log_growth = carry
        nudge = np.sqrt(jnp.finfo(t.dtype).eps) * jnp.where(size(y) > 0, size(y), 1)
        offset = jnp.where(i == 0, 0, nudge / size(direction))
        slope = stepper.rate(t, [a + scale(offset, b) for a, b in zip(y, direction, strict=True)])
        base = [jnp.where(i == 0, new, old) for new, old in zip(slope, base, strict=True)]
        direction = [jnp.where(i == 0, d, new - old) for d, new, old in zip(direction, slope, base, strict=True)]
        log_growth += jnp.where(i > _POWER_ITERATIONS // 2, jnp.log(size(direction) / nudge), 0)
        return i + 1, base, direction, log_growth

    # Its signs and sizes are irregular, so that no mode is likely to be orthogonal to it.
    start = [cast(jnp.cos(2.4 * lax.iota(t.dtype, x.size)), x.dtype).reshape(x.shape) for x in y]
    init = vary((jnp.zeros((), int), y, start, jnp.zeros_like(t)), varying_axes(t))
    _, slope, _, log_growth = lax.while_loop(lambda carry: ran_out & (carry[0] <= _POWER_ITERATIONS), iterate, init)
    radius = jnp.exp(log_growth / (_POWER_ITERATIONS // 2))
    change = pacer.error_norm([scale(h, x) for x in slope], y, y)
    return ran_out & (h * radius > 0.5 * bound) & (change <= 0.1 * pacer.error_norm(y, y, y) + 100)
