"""What `ODETerm`s say about their mass matrix and their derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.checks import require_function, show
from .._core.errors import InputError
from .._core.kinds import is_array, is_numeric, is_traced
from .._core.memory import require_memory
from .._core.trees import cast
from .._linalg.mass import Mass, SparseMass, dense_mass, sparse_mass
from .flat import Flat

MODES = ("forward", "reverse", "finite_difference")
# The matrices that are held to find the null space of a dense mass matrix.
_DECOMPOSITION = 8


def require_room_for_mass(size: int) -> None:
    require_memory(
        _DECOMPOSITION * size**2 * np.dtype(float).itemsize,
        f"A dense `mass_matrix` of {size:,} states, with its decomposition,",
        "It stays sparse only if it is real, mostly zero, not traced, and regular but for components whose rows and "
        "columns are both zero.",
    )


def _from_scipy(matrix: Any) -> Any:
    if not np.subtract(*matrix.nonzero()).any():
        return matrix.diagonal()
    if (compact := sparse_mass(matrix)) is not None:
        return compact
    require_room_for_mass(matrix.shape[0])
    return matrix.toarray()


def as_mass_matrix(value: Any) -> Any:
    if hasattr(value, "toarray") and value.shape[0] == value.shape[-1]:
        value = _from_scipy(value)
    if callable(value):
        require_function("mass_matrix", value, "t", "y", "args")
    if value is None or callable(value) or isinstance(value, SparseMass):
        return value
    if isinstance(value, list | tuple) and all(map(is_numeric, leaves := jax.tree.leaves(value))):
        value = jnp.asarray(value) if is_traced(*leaves) else np.asarray(value)
    if not is_array(value) or value.ndim not in (1, 2) or value.shape[0] != value.shape[-1]:
        raise InputError(
            f"`mass_matrix` must be a square matrix, its diagonal, or a function for either, but got {show(value)}."
        )
    if not is_traced(value) and not np.isfinite(value).all():
        raise InputError(f"`mass_matrix` must be finite, but got {show(value)}.")
    return value


def flat_mass(given: Any, flat: Flat) -> Mass:
    """As a map of the one real vector."""
    if isinstance(given, SparseMass) and flat.size == flat.components:
        return SparseMass(cast(given.entries, flat.dtype), given.pattern)
    mass = dense_mass(given)
    if not jnp.iscomplexobj(mass):
        return flat.spread(mass) if mass.ndim == 1 else flat.matrix(mass)
    if flat.size < 2 * flat.components:
        raise InputError("`mass_matrix` is complex and `y0` is not. Make `y0` complex, as in `y0 + 0j`.")
    return flat.matrix(jnp.diag(mass) if mass.ndim == 1 else mass)


def check_derivatives(jacobian: Any, time_derivative: Any) -> None:
    if not (jacobian is None or callable(jacobian) or (isinstance(jacobian, str) and jacobian in MODES)):
        raise InputError(
            f"`jacobian` must be a function of `(t, y, args)` or one of {MODES}, but got {show(jacobian)}."
        )
    for name, value in (("jacobian", jacobian if callable(jacobian) else None), ("time_derivative", time_derivative)):
        if value is not None:
            require_function(name, value, "t", "y", "args")
