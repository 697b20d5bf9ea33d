"""Checking a sparsity pattern or a user's derivatives against the field, once, before a solve relies on them."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.results import RESULTS, SUCCESS, first_failure
from .._core.trees import stop_gradient
from .._core.types import Scalar
from .._linalg.pencil import MatrixFreePencil
from .._system.system import System


def inspect_system(system: System, t: Array, y: Array, needs_exact_derivatives: bool) -> Scalar:
    """A `RESULTS` code. It looks beside `y`, since many entries vanish where a solve starts."""
    stores = not isinstance(system.traits.pencil, MatrixFreePencil) and y.size > 0
    pattern = system.traits.pattern if stores and not system.traits.is_certain else None
    given = needs_exact_derivatives and (system.given_jacobian, system.given_time_derivative) != (None, None)
    if not (pattern or given):
        return SUCCESS
    system, t, y = stop_gradient((system, t, y))
    exact, code = system.for_derivatives(), SUCCESS
    irregular = 1 + 0.5 * jnp.sin(jnp.arange(len(y), dtype=y.dtype) ** 2)
    v = irregular * (abs(y) + 1e-3 * jnp.where(jnp.any(y != 0), jnp.max(abs(y), initial=0), 1))
    y += 1e-3 * v
    if pattern and isinstance(system.mass, Array) and system.mass.ndim == 2:
        covered = system.mass[pattern.rows, pattern.columns]
        code = first_failure(
            code, jnp.count_nonzero(covered) < jnp.count_nonzero(system.mass), RESULTS.invalid_sparsity
        )
    if system.traits.automatic == "finite_difference":
        return code
    if pattern:
        code = first_failure(code, _jacobian_differs(exact, exact, t, y, v), RESULTS.invalid_sparsity)
    if given and stores and system.given_jacobian is not None:
        code = first_failure(code, _jacobian_differs(system, exact, t, y, v), RESULTS.invalid_jacobian)
    if given and system.given_time_derivative is not None:
        stated, true = (x.time_derivative(t, y, t) for x in (system, exact))
        true = jnp.zeros_like(y) if true is None else true
        code = first_failure(code, _differs(stated, true, abs(true), system.traits.eps), RESULTS.invalid_jacobian)
    return code


def _jacobian_differs(system: System, exact: System, t: Array, y: Array, v: Array) -> Scalar:
    jacobian = system.jacobian(t, y)
    scale = system.times(abs(jacobian), v)
    return _differs(system.times(jacobian, v), exact.directional((t, y), v), scale, system.traits.eps)


def _differs(stated: Array, true: Array, scale: Array, eps: float) -> Scalar:
    allowed = eps ** (1 / 3) * scale + 100 * eps * jnp.max(scale, initial=0)
    return jnp.any((abs(stated - true) > allowed) & (abs(true) < np.inf))
