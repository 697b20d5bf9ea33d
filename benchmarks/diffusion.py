"""Reaction–diffusion equations by the method of lines."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from .sundials import declarations

BRUSSELATOR_END, GRAY_SCOTT_END = 11.5, 5000.0
_ALPHA = 10.0


def _grid(side: int) -> tuple[np.ndarray, ...]:
    return np.meshgrid(*[np.arange(side) / side] * 2, indexing="ij")


def _two_fields(y: Any) -> Any:
    side = math.isqrt(len(y) // 2)
    return y.reshape(2, side, side)


def _five_points(fields: Any, xp: Any) -> Any:
    return sum(xp.roll(fields, shift, axis) for shift in (1, -1) for axis in (-2, -1)) - 4 * fields


@functools.cache
def _source(side: int) -> np.ndarray:
    x, y = _grid(side)
    return 5.0 * ((x - 0.3) ** 2 + (y - 0.6) ** 2 <= 0.01)


def brusselator_start(side: int) -> np.ndarray:
    x, y = _grid(side)
    return np.stack([22 * (y * (1 - y)) ** 1.5, 27 * (x * (1 - x)) ** 1.5]).ravel()


def brusselator(t: Any, y: Any, args: None = None, xp: Any = jnp) -> Any:
    """On a periodic square of any side, after Hairer and Wanner, Solving ODEs II (1996), section IV.10.

    The source is on from the start, so that no solver has a jump to find. Diffusion has α = 10.
    """
    u, v = fields = _two_fields(y)
    spread, reaction = _ALPHA * len(u) ** 2 * _five_points(fields, xp), u * u * v
    return (spread + xp.stack([1 + reaction - 4.4 * u + _source(len(u)), 3.4 * u - reaction])).ravel()


def _laplacian(side: int) -> Any:
    ring = scipy.sparse.diags([1.0, 1, -2, 1, 1], [1 - side, -1, 0, 1, side - 1], (side, side))
    return _ALPHA * side**2 * scipy.sparse.kron(scipy.sparse.identity(2), scipy.sparse.kronsum(ring, ring), "csr")


def brusselator_pattern(side: int) -> Any:
    pattern = scipy.sparse.csr_matrix(
        abs(_laplacian(side)) + scipy.sparse.kron(np.ones((2, 2)), scipy.sparse.identity(side**2))
    )
    pattern.eliminate_zeros()
    pattern.sort_indices()
    return pattern


def brusselator_in_c(side: int) -> str:
    """The header for `cvode.c`."""
    pattern = brusselator_pattern(side)
    tables = {
        "ROW_STARTS": pattern.indptr,
        "COLUMNS": pattern.indices,
        "LINEAR": np.asarray(_laplacian(side)[pattern.nonzero()]),
        "SOURCE": _source(side),
    }
    return f"""{declarations({"N": pattern.shape[0], "NONZEROS": pattern.nnz}, tables)}
static void field(const double *y, const double *p, double *restrict out) {{
  for (int i = 0; i < N; i++) {{
    out[i] = 0;
    for (int k = ROW_STARTS[i]; k < ROW_STARTS[i + 1]; k++) out[i] += LINEAR[k] * y[COLUMNS[k]];
  }}
  for (int i = 0; i < N / 2; i++) {{
    double u = y[i], reaction = u * u * y[i + N / 2];
    out[i] += 1 + reaction - 4.4 * u + SOURCE[i];
    out[i + N / 2] += 3.4 * u - reaction;
  }}
}}
static void jacobian(const double *y, const double *p, double *restrict out) {{
  for (int i = 0; i < N; i++) {{
    int cell = i % (N / 2);
    double u = y[cell], v = y[cell + N / 2], sign = i == cell ? 1 : -1;
    for (int k = ROW_STARTS[i]; k < ROW_STARTS[i + 1]; k++) {{
      out[k] = LINEAR[k];
      if (COLUMNS[k] == cell) out[k] += sign * 2 * u * v + (i == cell ? -4.4 : 3.4);
      if (COLUMNS[k] == cell + N / 2) out[k] += sign * u * u;
    }}
  }}
}}
"""


def gray_scott(t: Any, y: Any, args: None = None, xp: Any = jnp) -> Any:
    """On a periodic square with unit spacing. It is only mildly stiff: the eigenvalues reach about −1.3."""
    u, v = _two_fields(y)
    reaction, feed, kill = u * v * v, 0.035, 0.06
    du = 0.16 * _five_points(u, xp) - reaction + feed * (1 - u)
    dv = 0.08 * _five_points(v, xp) + reaction - (feed + kill) * v
    return xp.stack([du, dv]).ravel()


def gray_scott_start(side: int = 32) -> np.ndarray:
    """A seed in the middle, with noise, so that rounding errors are not what breaks the symmetry."""
    x, y = _grid(side)
    seed = (abs(x - 0.5) < 0.15) & (abs(y - 0.5) < 0.15)
    noise = np.random.default_rng(0).uniform(0, 0.02, (2, side, side))
    return (np.stack([1 - 0.5 * seed, 0.25 * seed]) + noise).ravel()


def fisher(t: Any, u: Any, args: None) -> Any:
    """u′ = 0.01 u″ + u (1 − u) on the unit interval, with no flux at the ends."""
    padded = jnp.concatenate([u[:1], u, u[-1:]])
    return 0.01 * len(u) ** 2 * (padded[2:] - 2 * u + padded[:-2]) + u * (1 - u)


def fisher_start(size: int) -> np.ndarray:
    return np.exp(-100 * ((np.arange(size) + 0.5) / size) ** 2)
