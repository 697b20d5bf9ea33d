"""The precision of a solve. The rules are Diffrax's, so that a program keeps its accuracy when it switches."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .trees import cast, widest_dtype
from .types import PyTree


def time_dtype(times: Iterable[Any]) -> np.dtype:
    """The widest floating dtype among `times`. Python numbers and integers adapt, and alone give JAX's default."""
    arrays = [t for t in times if t is not None and type(t) not in (int, float)]
    if not arrays:
        return jax.dtypes.canonicalize_dtype(np.float64)
    return widest_dtype([*(t for t in arrays if jnp.issubdtype(jnp.result_type(t), jnp.floating)), float])


def promote_state(y: PyTree, dtype: np.dtype) -> PyTree:
    """Each leaf as an array that is at least as precise as the time."""
    return jax.tree.map(lambda leaf: cast(leaf, widest_dtype([leaf, dtype])), y)
