"""Tsit5 with nothing else in the loop: no saving, checks or failure handling. It is the floor for a solve."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from odesolve import Tsit5
from odesolve._core.experimental import as_one_kernel


def _combine(weights: Any, vectors: list[Array]) -> Any:
    return sum(float(w) * v for w, v in zip(weights, vectors, strict=False) if w != 0)


def bare_tsit5(f: Callable[..., Array], t1: float, y0: Array, tolerance: float) -> Array:
    tableau = Tsit5.tableau

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        t, y, k1, h, n = state
        h, ks, y1 = jnp.minimum(h, t1 - t), [k1], y
        for row, node in zip(tableau.a_lower, tableau.c, strict=True):
            y1 = y + h * _combine(row, ks)
            ks.append(f(t + float(node) * h, y1, None))
        scaled = h * _combine(tableau.b_error, ks) / (tolerance + tolerance * jnp.maximum(abs(y), abs(y1)))
        norm = jnp.sqrt(jnp.mean(scaled**2))
        t, y, k1 = (jnp.where(norm <= 1, new, old) for new, old in ((t + h, t), (y1, y), (ks[-1], k1)))
        return t, y, k1, h * jnp.clip(0.9 * jnp.nan_to_num(norm, nan=np.inf) ** -0.2, 0.2, 10.0), n + 1

    def solve(y0: Array) -> Array:
        t0 = jnp.zeros((), y0.dtype)
        start = (t0, y0, f(t0, y0, None), t0 + 1e-3, 0)
        return lax.while_loop(lambda s: (s[0] < t1) & (s[4] < 1_000_000), attempt, start)[1]

    return as_one_kernel(solve)(y0)
