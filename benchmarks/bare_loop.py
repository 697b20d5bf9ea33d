"""Tsit5 with nothing else in the loop: no saving, checks or failure handling. It is the floor for a solve."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from odesolve import Tsit5
from odesolve._core.experimental import as_one_kernel


def _combine(weights: Any, vectors: list[Array]) -> Any:
    return sum(float(w) * v for w, v in zip(weights, vectors, strict=False) if w != 0)


def _solver(f: Callable[..., Array], t1: float, tolerance: float) -> Callable[[Array], Array]:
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

    return solve


def bare_tsit5(f: Callable[..., Array], t1: float, y0: Array, tolerance: float) -> Array:
    return as_one_kernel(_solver(f, t1, tolerance))(y0)


def bare_lanes(f: Callable[..., Array], t1: float, y0s: Array, tolerance: float, lanes: int = 32) -> Array:
    """A batch in chunks, with the members on the last axis."""
    solve = jax.vmap(_solver(f, t1, tolerance), -1, -1)
    chunks = y0s.reshape(-1, lanes, y0s.shape[-1]).swapaxes(1, 2)
    return as_one_kernel(lambda chunks: lax.map(solve, chunks))(chunks).swapaxes(1, 2).reshape(y0s.shape)


def lorenz_in_c(t1: float, y0s: np.ndarray, tolerance: float) -> Callable[[], np.ndarray]:
    """The same method in `lorenz.c`, one member after another."""
    tableau = Tsit5.tableau
    rows = ",".join("{" + ",".join(map(float.hex, row)) + "}" for row in (*tableau.a_lower, tableau.b_error))
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("lorenz.c"), Path(folder, "lorenz.so")
        options = ["-O3", "-march=native", "-shared", "-fPIC", f"-DWEIGHTS={rows}"]
        subprocess.run(["cc", *options, source, "-o", library, "-lm"], check=True)
        solve = ctypes.CDLL(str(library)).solve
    solve.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_double, ctypes.c_double]

    def run() -> np.ndarray:
        ys = y0s.copy()
        solve(ys.ctypes.data, len(ys), t1, tolerance)
        return ys

    return run
