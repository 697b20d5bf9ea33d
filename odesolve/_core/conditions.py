"""Conditions on input values, written once for values that are known and for those that are traced."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .checks import show
from .errors import InputError
from .results import SUCCESS, first_failure, text_of
from .trees import is_numeric, is_traced
from .types import Scalar

# How many rounding errors a time may lie beyond an end of the solve and still count as that end.
ROUNDING_SLACK = 16


class Condition(NamedTuple):
    """`holds(xp, **values)` must be true, where `xp` is NumPy or `jax.numpy`. Otherwise the solve ends in `result`."""

    result: Any
    holds: Callable[..., Scalar]
    values: dict[str, Any]


def enforce(conditions: Iterable[Condition]) -> Scalar | None:
    """Raise for the first condition that is known to fail. Return a `RESULTS` code if any are traced."""
    code = None
    for result, holds, values in conditions:
        if is_traced(*values.values()):
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                fails = ~holds(jnp, **lax.stop_gradient(values))
                code = first_failure(SUCCESS if code is None else code, fails, result)
            continue
        with np.errstate(all="ignore"):
            if not holds(np, **{name: np.asarray(value) for name, value in values.items()}):
                came = ", ".join(f"{name} = {show(value)}" for name, value in values.items())
                raise InputError(f"{text_of(result)} Got {came}.")
    return code


def rounding_slack(xp: Any, t0: Any, t1: Any, ts: Any) -> Scalar:
    eps = max(float(jnp.finfo(x.dtype).eps) for x in (t0, ts) if jnp.issubdtype(x.dtype, jnp.floating))
    return ROUNDING_SLACK * eps * xp.maximum(abs(t0), xp.where(xp.isfinite(t1), abs(t1), 0))


def as_times(name: str, times: Any) -> Any:
    """A one-dimensional real array: NumPy if `times` is a sequence of known numbers."""
    if isinstance(times, list | tuple | range):
        if not all(is_numeric(x) for x in jax.tree.leaves(list(times))):
            raise InputError(f"`{name}` must hold real numbers, but got {show(times)}.")
        times = jnp.asarray(times) if is_traced(*times) else np.asarray(times)
    elif hasattr(times, "__array__") and not isinstance(times, jax.Array):
        times = np.asarray(times)
    if not isinstance(times, jax.Array | np.ndarray) or times.ndim != 1:
        cure = " To give each member of a batch its own times, use `jax.vmap`." if np.ndim(times) > 1 else ""
        raise InputError(f"`{name}` must be a one-dimensional sequence of times, but got {show(times)}.{cure}")
    if not (jnp.issubdtype(times.dtype, jnp.floating) or jnp.issubdtype(times.dtype, jnp.integer)):
        raise InputError(f"`{name}` must hold real numbers, but its dtype is {times.dtype}.")
    return times


def require_real_scalar(name: str, value: Any) -> None:
    if type(value) in (float, int):
        return
    if not is_numeric(value) or np.ndim(value) != 0 or not _is_real(jnp.result_type(value)):
        cure = " For a batch, use `jax.vmap`." if is_numeric(value) and np.ndim(value) else ""
        raise InputError(f"`{name}` must be a real scalar, but got {show(value)}.{cure}")


def _is_real(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
