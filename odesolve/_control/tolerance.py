"""Measuring an error against tolerances that may differ between components."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.checks import show
from .._core.conditions import Condition
from .._core.errors import InputError
from .._core.kinds import broadcasts_to, is_numeric, is_traced, real_dtype
from .._core.layout import Layout
from .._core.results import RESULTS
from .._core.trees import cast
from .._core.types import Norm, PyTree, Scalar


def _is_number_list(x: Any) -> bool:
    return isinstance(x, list | tuple) and len(x) > 0 and all(is_numeric(v) or _is_number_list(v) for v in x)


def _as_array(x: Any) -> Any:
    if not isinstance(x, list | tuple):
        return x
    return jnp.asarray(x) if is_traced(*jax.tree.leaves(x)) else np.asarray(x, float)


def per_leaf(name: str, tolerance: PyTree, y: PyTree, path: str = "y0") -> list[Any]:
    """A tolerance for each leaf of `y`, given one for all of it or a pytree that mirrors its upper levels."""
    if is_numeric(y):
        tolerance = _as_array(tolerance) if _is_number_list(tolerance) else tolerance
        if is_numeric(tolerance) and broadcasts_to(np.shape(tolerance), np.shape(y)):
            return [tolerance]
        raise InputError(f"`{name}` must broadcast to `{path}`, of shape {np.shape(y)}, but got {show(tolerance)}.")
    children, top = jax.tree.flatten_with_path(y, is_leaf=lambda x: x is not y)
    if is_numeric(tolerance) and isinstance(y, list | tuple) and np.shape(tolerance) == (len(y),) and _all_scalar(y):
        parts = list(tolerance)
    elif is_numeric(tolerance):
        parts = [tolerance] * len(children)
    else:
        parts, given = jax.tree.flatten(tolerance, is_leaf=lambda x: x is not tolerance)
        both_sequences = type(tolerance) in (list, tuple) and isinstance(y, list | tuple) and len(tolerance) == len(y)
        if given != top and not both_sequences:
            raise InputError(f"`{name}` must be a number or mirror `{path}`, {top}, but got {show(tolerance)}.")
    return [
        leaf
        for part, (key, child) in zip(parts, children, strict=True)
        for leaf in per_leaf(name, part, child, path + jax.tree_util.keystr(key))
    ]


def _all_scalar(y: Iterable[Any]) -> bool:
    return all(is_numeric(x) and np.ndim(x) == 0 for x in y)


def per_component(name: str, values: PyTree, y: PyTree, dtype: np.dtype) -> Array:
    """As one vector."""
    pairs = zip(per_leaf(name, values, y), jax.tree.leaves(y), strict=True)
    return jnp.concatenate([jnp.broadcast_to(cast(x, dtype), leaf.shape).ravel() for x, leaf in pairs])


def packed(name: str, tolerance: PyTree, layout: Layout, y: PyTree) -> PyTree:
    """The tolerance for a packed state."""
    if is_numeric(tolerance) and np.ndim(tolerance) == 0:
        return tolerance
    leaves = zip(per_leaf(name, tolerance, y), jax.tree.leaves(y), strict=True)
    full = [jnp.broadcast_to(cast(x, real_dtype(leaf.dtype)), leaf.shape) for x, leaf in leaves]
    return layout.pack(layout.structure.unflatten(full))


def error_size(rtol: PyTree, atol: PyTree, norm: Norm, error: PyTree, y0: PyTree, y1: PyTree) -> Scalar:
    """‖error / (atol + rtol · max(|y0|, |y1|))‖, where a component without error counts as zero."""

    def ratio(rtol: Any, atol: Any, error: Any, y0: Any, y1: Any) -> Array:
        error, size = jnp.asarray(error), jnp.maximum(jnp.abs(y0), jnp.abs(y1))
        dtype = real_dtype(error.dtype)
        scale = jnp.broadcast_to(cast(atol, dtype), size.shape)
        scale += jnp.broadcast_to(cast(rtol, dtype), size.shape) * cast(size, dtype)
        if not (isinstance(atol, float | int) and atol >= jnp.finfo(dtype).tiny):
            scale = jnp.where(error == 0, 1, scale)
        return error / cast(scale, error.dtype)

    leaves = map(ratio, per_leaf("rtol", rtol, y0), per_leaf("atol", atol, y0), *map(jax.tree.leaves, (error, y0, y1)))
    return norm(jax.tree.unflatten(jax.tree.structure(y0), list(leaves)))


def _usable(xp: Any, rtol: Any, atol: Any) -> Scalar:
    return xp.all((rtol >= 0) & (atol >= 0) & ((rtol > 0) | (atol > 0)))


def tolerance_conditions(rtol: PyTree, atol: PyTree, y: PyTree) -> Iterable[Condition]:
    if type(rtol) is type(atol) is float and rtol > 0 and atol > 0:
        return
    pairs = [(rtol, atol)]
    if not all(is_numeric(x) and np.ndim(x) == 0 for x in (rtol, atol)):
        pairs = list(zip(per_leaf("rtol", rtol, y), per_leaf("atol", atol, y), strict=True))
    for rtol, atol in pairs:
        yield Condition(RESULTS.invalid_tolerances, _usable, {"rtol": rtol, "atol": atol})
