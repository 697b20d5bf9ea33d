"""Reaction–diffusion equations by the method of lines."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse

SIDE, END = 32, 11.5
_DIFFUSION = 10.0 * SIDE**2
_X, _Y = np.meshgrid(*[np.arange(SIDE) / SIDE] * 2, indexing="ij")
_SOURCE = 5.0 * ((_X - 0.3) ** 2 + (_Y - 0.6) ** 2 <= 0.01)
BRUSSELATOR_START = np.stack([22 * (_Y * (1 - _Y)) ** 1.5, 27 * (_X * (1 - _X)) ** 1.5]).ravel()


def brusselator(t: Any, y: Any, args: None = None, xp: Any = jnp) -> Any:
    """On a periodic square, after Hairer and Wanner, Solving ODEs II (1996), section IV.10.

    The source is on from the start, so that no solver has a jump to find. Diffusion has α = 10.
    """
    u, v = fields = y.reshape(2, SIDE, SIDE)
    spread = _DIFFUSION * (sum(xp.roll(fields, shift, axis) for shift in (1, -1) for axis in (1, 2)) - 4 * fields)
    reaction = u * u * v
    return (spread + xp.stack([1 + reaction - 4.4 * u + _SOURCE, 3.4 * u - reaction])).ravel()


def _laplacian() -> Any:
    ring = scipy.sparse.diags([1.0, 1, -2, 1, 1], [1 - SIDE, -1, 0, 1, SIDE - 1], (SIDE, SIDE))
    return _DIFFUSION * scipy.sparse.kron(scipy.sparse.identity(2), scipy.sparse.kronsum(ring, ring), "csr")


def brusselator_pattern() -> Any:
    pattern = scipy.sparse.csr_matrix(
        abs(_laplacian()) + scipy.sparse.kron(np.ones((2, 2)), scipy.sparse.identity(SIDE**2))
    )
    pattern.eliminate_zeros()
    pattern.sort_indices()
    return pattern


def brusselator_in_c() -> str:
    """The header for `cvode.c`."""
    pattern = brusselator_pattern()
    arrays = {
        "int ROW_STARTS": pattern.indptr,
        "int COLUMNS": pattern.indices,
        "double LINEAR": np.asarray(_laplacian()[pattern.nonzero()]).ravel(),
        "double SOURCE": _SOURCE.ravel(),
    }
    tables = "".join(f"static const {name}[] = {{{', '.join(map(repr, x.tolist()))}}};\n" for name, x in arrays.items())
    return f"""
#define N {pattern.shape[0]}
#define NONZEROS {pattern.nnz}
{tables}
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


def fisher(t: Any, u: Any, args: None) -> Any:
    """u′ = 0.01 u″ + u (1 − u) on the unit interval, with no flux at the ends."""
    padded = jnp.concatenate([u[:1], u, u[-1:]])
    return 0.01 * len(u) ** 2 * (padded[2:] - 2 * u + padded[:-2]) + u * (1 - u)


def fisher_start(size: int) -> np.ndarray:
    return np.exp(-100 * ((np.arange(size) + 0.5) / size) ** 2)
