"""Conditions on input values, written once for values that are known and for those that are traced."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .checks import show
from .errors import InputError
from .kinds import is_traced
from .results import SUCCESS, first_failure, text_of
from .types import Scalar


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
