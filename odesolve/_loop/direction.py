"""A fixed pseudo-random direction, whose size in each entry does not depend on that entry's unit."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.trees import cast, real_dtype, scale
from .._core.types import Leaves

# So many points are probed. An influence counts only if a few of them see it, and so not in the far tail of a pulse.
_PROBES, _AGREEING, _COMPARABLE = 16, 3, 1e-3
_GOLDEN = (5**0.5 - 1) / 2


def scattered(like: Array, salt: float) -> Array:
    """Real numbers of either sign, from 0.5 to 1.5 in size, with the shape, dtype and sharding of `like`."""
    wave = jnp.sin((jnp.arange(like.size, dtype=np.float32) % 1009 + np.float32(salt)) ** 2).reshape(like.shape)
    return jnp.zeros_like(like) + cast(wave + 0.5 * jnp.sign(wave), like.dtype)


def magnitude(x: Array) -> Array:
    """Each entry's own size. A zero has a sensitivity too, and takes the mean size of its array, or else 1."""
    size = jnp.where(jnp.isfinite(x), abs(x), 0)
    mean = jnp.mean(size) if x.size > 1 else size
    return jnp.where(x == 0, jnp.where(mean > 0, mean, 1), size)


def influential(
    rate: Callable[[Leaves, Array, Leaves], Leaves], params: Leaves, y0: Leaves, unit: Array, t0: Array, t1: Array
) -> Leaves:
    """For each entry of `params`, the change that would alter some component of `rate(params, t, y)` by its own size.

    That is never less than the entry itself. It is measured at times across the solve and at states near `y0`, whose
    size is `unit`. Where those show nothing, it is the entry's `magnitude`.
    """

    def copies(x: Array) -> Array:
        return jnp.broadcast_to(x, (_PROBES, *x.shape))

    def displaced(y: Array) -> Array:
        return y + 0.1 * scattered(y, 2.3) * y + scale(0.1 * unit, cast(abs(scattered(y, 4.1)), y.dtype))

    def weights(f: Array) -> Array:
        size = jnp.where(jnp.isfinite(f), abs(f), 0).mean(axis=0, keepdims=True)
        return scattered(f, 5.9) / cast(jnp.maximum(size, cast(unit / (t1 - t0), size.dtype)), f.dtype)

    ts = t0 + cast(np.arange(1, _PROBES + 1) * _GOLDEN % 1, t0.dtype) * (t1 - t0)
    ys = [displaced(copies(y)) for y in y0]
    rates, pull = jax.vjp(lambda rows: jax.vmap(rate)(rows, ts, ys), list(map(copies, params)))
    return list(map(_change, params, pull(list(map(weights, rates)))[0]))


def _change(param: Array, slopes: Array) -> Array:
    slopes = jnp.where(jnp.isfinite(slopes), abs(slopes), 0)
    steepest = slopes.max(axis=0)
    agreeing = jnp.sum(slopes > _COMPARABLE * steepest[None], axis=0)
    is_known = (agreeing >= _AGREEING) & (steepest > float(jnp.finfo(real_dtype(param.dtype)).tiny) ** 0.9)
    return jnp.where(is_known & jnp.isfinite(param), jnp.maximum(abs(param), 1 / steepest), magnitude(param))
