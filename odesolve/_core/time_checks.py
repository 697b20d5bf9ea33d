"""Checks of the times that a user gives."""

from typing import Any

import numpy as np

from .checks import show
from .errors import InputError
from .kinds import dtypes, is_jax_array, is_numeric, is_real, is_traced
from .lazy import jax, jnp

# How many rounding errors a time may lie beyond an end of the solve and still count as that end.
ROUNDING_SLACK = 16


def rounding_slack(xp: Any, t0: Any, t1: Any, ts: Any) -> Any:
    eps = max(float(dtypes().finfo(x.dtype).eps) for x in (t0, ts) if dtypes().issubdtype(x.dtype, np.floating))
    return ROUNDING_SLACK * eps * xp.maximum(abs(t0), xp.where(xp.isfinite(t1), abs(t1), 0))


def as_times(name: str, times: Any) -> Any:
    """A one-dimensional real array: NumPy if `times` is a sequence of known numbers."""
    if isinstance(times, list | tuple | range):
        if not (all(map(is_numeric, times)) or all(map(is_numeric, jax.tree.leaves(list(times))))):
            raise InputError(f"`{name}` must hold real numbers, but got {show(times)}.")
        times = jnp.asarray(times) if is_traced(*times) else np.asarray(times)
    elif type(times) is not np.ndarray and hasattr(times, "__array__") and not is_jax_array(times):
        times = np.asarray(times)
    if not (isinstance(times, np.ndarray) or is_jax_array(times)) or times.ndim != 1:
        cure = " To give each member of a batch its own times, use `jax.vmap`." if np.ndim(times) > 1 else ""
        raise InputError(f"`{name}` must be a one-dimensional sequence of times, but got {show(times)}.{cure}")
    if not (times.dtype == np.float64 or is_real(times.dtype)):
        raise InputError(f"`{name}` must hold real numbers, but its dtype is {times.dtype}.")
    return times


def require_real_scalar(name: str, value: Any) -> None:
    if type(value) in (float, int):
        return
    if not is_numeric(value) or np.ndim(value) != 0 or not is_real(dtypes().result_type(value)):
        cure = " For a batch, use `jax.vmap`." if is_numeric(value) and np.ndim(value) else ""
        raise InputError(f"`{name}` must be a real scalar, but got {show(value)}.{cure}")
