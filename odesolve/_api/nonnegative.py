"""Checking `nonnegative`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._control.tolerance import per_leaf
from .._core.checks import flagged, show
from .._core.errors import InputError
from .._core.kinds import is_numeric, is_traced
from .._core.types import PyTree
from .._terms.base import is_term
from .._terms.directed import is_ode
from .._terms.implicit import ResidualTerm


def as_mask(given: PyTree, y0: PyTree) -> PyTree:
    """A flag for every component of `y0`. One that is traced is checked by the solve."""
    leaves = jax.tree.leaves(given)
    if not (leaves and all(is_numeric(x) and jnp.result_type(x) == np.bool_ for x in leaves)):
        raise InputError(
            f"`nonnegative` must be True, or booleans in the shape of `y0`, but got {show(given)}. Numbers could mean "
            "indices or flags: write `[True, False]`."
        )
    flags = jax.tree.unflatten(jax.tree.structure(y0), per_leaf("nonnegative", given, y0))
    mask = jax.tree.map(_broadcast, flags, y0)
    if is_traced(*leaves):
        return mask
    if names := flagged("y0", jax.tree.map(lambda flag, y: flag & np.iscomplexobj(y), mask, y0)):
        raise InputError(f"`nonnegative` is for real components, but {names} is complex. Leave it out of the mask.")
    if names := flagged("y0", jax.tree.map(lambda flag, y: not is_traced(y) and flag & (np.real(y) < 0), mask, y0)):
        raise InputError(f"`y0` must not be negative where it is `nonnegative`, but it is in {names}.")
    return mask


def _broadcast(flag: Any, y: Any) -> Any:
    return (jnp if is_traced(flag) else np).broadcast_to(flag != 0, np.shape(y))


def require_field(terms: PyTree) -> None:
    if not (isinstance(terms, ResidualTerm) or (is_term(terms) and is_ode(terms))):
        raise InputError(
            "`nonnegative` needs an `ODETerm`, or a `MultiTerm` of them. With other terms, clip the state in the "
            "field, as in `jnp.sqrt(jnp.maximum(y, 0))`."
        )
