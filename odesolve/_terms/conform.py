"""Making what a vector field returns look like the state, or saying why it cannot."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.checks import show
from .._core.errors import InputError
from .._core.kinds import broadcasts_to, is_array, is_numeric
from .._core.trees import cast
from .._core.types import PyTree


def conform(value: PyTree, y: PyTree, source: str) -> PyTree:
    """`value` with the structure, shapes and dtypes of `y`."""
    paths_and_leaves, structure = jax.tree.flatten_with_path(y)
    if isinstance(value, int | float | complex):
        parts = [value] * structure.num_leaves
    else:
        value = _as_sequence_like(value, y)
        if not _has_prefix(value, structure):
            raise InputError(
                f"{source} must return a pytree with the structure of `y0`, {structure}, but it returned "
                f"{jax.tree.structure(value)}."
            )
        parts = structure.flatten_up_to(value)
    leaves = [
        _conform_leaf(part, leaf, source, f"y0{jax.tree_util.keystr(path)}")
        for part, (path, leaf) in zip(parts, paths_and_leaves, strict=True)
    ]
    return structure.unflatten(leaves)


def _as_sequence_like(value: Any, y: PyTree) -> Any:
    """Let any sequence or array stand for a list, tuple or named tuple of the same length."""
    is_sequence = isinstance(value, list | tuple) or (is_array(value) and value.ndim > 0)
    if not (isinstance(y, list | tuple) and is_sequence) or type(value) is type(y) or len(value) != len(y):
        return value
    if hasattr(value, "_fields"):  # Its names may mean another order.
        return value
    return jax.tree.structure(y, is_leaf=lambda x: x is not y).unflatten(list(value))


def _has_prefix(value: PyTree, structure: Any) -> bool:
    if jax.tree_util.treedef_is_leaf(structure) and structure.num_leaves == 1:
        return True
    children, top = jax.tree.flatten(value, is_leaf=lambda x: x is not value)
    if top.node_data() != structure.node_data() or len(children) != len(structure.children()):
        return False
    return all(_has_prefix(child, part) for child, part in zip(children, structure.children(), strict=True))


def _conform_leaf(part: Any, leaf: Any, source: str, name: str) -> Array:
    if not (is_numeric(part) or isinstance(part, list | tuple)):
        hint = " Is a `return` missing?" if part is None else ""
        raise InputError(f"{source} must return an array for `{name}`, but it returned {show(part)}.{hint}")
    part, shape, dtype = jnp.asarray(part), jnp.shape(leaf), jnp.result_type(leaf)
    if not broadcasts_to(part.shape, shape):
        raise InputError(
            f"{source} returned shape {part.shape} for `{name}`, which has shape {shape}. Return one value for "
            "each component of the state."
        )
    if jnp.iscomplexobj(part) and not jnp.iscomplexobj(leaf):
        raise InputError(
            f"{source} returned complex values for `{name}`, which is real. Make `y0` complex, as in `y0 + 0j`."
        )
    if not jnp.issubdtype(dtype, np.inexact):
        dtype = jnp.result_type(float)
    return jnp.broadcast_to(cast(part, dtype), shape)
