"""What kind of value or dtype something is. None of this imports JAX, whose values cannot exist before it."""

import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from .lazy import has_jax, jax, jnp

_NEVER_ARRAYS = frozenset({bool, int, float, str, types.FunctionType})  # A shortcut: `jax.Array` is slow to test for.
_NUMPYS, _NUMBERS = (np.ndarray, np.generic), (bool, int, float, complex)


def is_jax_array(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("jax"), "Array", ()))


def is_array(x: Any) -> bool:
    return type(x) not in _NEVER_ARRAYS and (isinstance(x, _NUMPYS) or is_jax_array(x))


def is_numeric(x: Any) -> bool:
    return isinstance(x, _NUMBERS) or is_array(x)


def is_traced(*values: Any) -> bool:
    tracer = getattr(sys.modules.get("jax.core"), "Tracer", ())
    for x in values:  # noqa: SIM110
        if isinstance(x, tracer):
            return True
    return False


def holds_tracers(tree: Any) -> bool:
    return has_jax() and is_traced(*jax.tree.leaves(tree))


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def dtypes() -> Any:
    """A module with `finfo`, `issubdtype` and `result_type`. JAX's knows further dtypes, such as bfloat16."""
    return jnp if has_jax() else np


def is_real(dtype: Any) -> bool:
    return dtypes().issubdtype(dtype, np.floating) or dtypes().issubdtype(dtype, np.integer)


def real_dtype(dtype: Any) -> np.dtype:
    return np.dtype(dtypes().finfo(dtype).dtype)
