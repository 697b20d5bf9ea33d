"""Norms of pytrees."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from .trees import cast, widest_dtype
from .types import PyTree


def rms_norm(x: PyTree) -> Array:
    """The root mean square of all components of a pytree; zero if it has none."""
    leaves = [leaf for leaf in map(jnp.asarray, jax.tree.leaves(x)) if leaf.size]
    if not leaves:
        return jnp.zeros(())
    sums = [jnp.sum(jnp.square(abs(leaf) if jnp.iscomplexobj(leaf) else leaf)) for leaf in leaves]
    dtype = widest_dtype([*sums, float])
    total = sum((cast(part, dtype) for part in sums[1:]), cast(sums[0], dtype))
    return jnp.sqrt(total * (1 / sum(leaf.size for leaf in leaves)))


def largest(tree: PyTree) -> Array:
    """The largest magnitude of any component; zero if there is none."""
    sizes = [cast(jnp.max(abs(x), initial=0), float) for x in jax.tree.leaves(tree)]
    return functools.reduce(jnp.maximum, sizes, jnp.zeros(()))


def least_entry(tree: PyTree, dtype: DTypeLike) -> Array:
    return functools.reduce(jnp.minimum, [cast(jnp.min(x), dtype) for x in jax.tree.leaves(tree)])
