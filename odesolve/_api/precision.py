"""Warning of tolerances that the floating-point precision cannot meet."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._control.base import AbstractAdaptiveStepSizeController
from .._core.errors import warn
from .._core.kinds import is_traced, real_dtype
from .._core.trees import widest_dtype
from .._driver.problem import Problem

_SWITCH = 'Switch to float64 with `jax.config.update("jax_enable_x64", True)` at the start, and pass float64 values'
_LEAST_RTOL = 10 * float(np.finfo(np.float64).eps)


def _smallest(tolerance: Any) -> float:
    """The least positive value that is known, or infinity."""
    if type(tolerance) is float:
        return tolerance or np.inf
    known = [np.asarray(x, float) for x in jax.tree.leaves(tolerance) if not is_traced(x)]
    return min((float(np.min(x, where=x > 0, initial=np.inf)) for x in known), default=np.inf)


def _is_zero(tolerance: Any) -> bool:
    return not any(is_traced(x) or np.any(x) for x in jax.tree.leaves(tolerance))


def check_precision(problem: Problem) -> None:
    """Rounding alone changes the state by half of `eps` in every step."""
    controller: Any = problem.controller
    leaves = jax.tree.leaves(problem.y0)
    if AbstractAdaptiveStepSizeController not in type(controller).__mro__ or not leaves:
        return
    name, tolerance, size = "rtol", _smallest(controller.rtol), 1.0
    if tolerance == np.inf and _is_zero(controller.rtol):
        name, tolerance = "atol", _smallest(controller.atol)
        size = 1.0 if is_traced(*leaves) else max(float(np.max(abs(np.asarray(x, complex)), initial=0)) for x in leaves)
    if problem.t0.dtype == np.float64 and tolerance >= _LEAST_RTOL * size:
        return
    dtype = max((real_dtype(widest_dtype([x, problem.t0.dtype])) for x in leaves), key=lambda x: -x.itemsize)
    _check_tolerance(name, tolerance, size, dtype)


def _check_tolerance(name: str, tolerance: float, size: float, dtype: np.dtype) -> None:
    if tolerance < (eps := float(jnp.finfo(dtype).eps)) / 2 * size:
        cure = "Loosen it" if dtype == np.float64 else f"{_SWITCH}, or loosen it"
        warn(
            f"`{name}` = {tolerance:.1e} is beyond the precision of {dtype}, {eps:.1e}, so the solve will be slower "
            f"and less accurate than you asked for. {cure}."
        )


def check_rtol(rtol: Any, dtype: np.dtype) -> None:
    _check_tolerance("rtol", _smallest(rtol), 1, real_dtype(dtype))
