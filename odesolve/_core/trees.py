"""Small operations on pytrees of arrays."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .kinds import is_traced
from .types import Leaves, PyTree, Scalar


def pick(tree: PyTree, mask: PyTree) -> Leaves:
    """The leaves of `tree` whose flag in `mask` is set."""
    flags = jax.tree.leaves(mask)
    return [x for x, flag in zip(jax.tree.leaves(tree), flags, strict=True) if flag]


def put(tree: PyTree, mask: PyTree, leaves: Iterable[Any]) -> PyTree:
    """`tree` with `leaves` in the places that `mask` flags: the inverse of `pick`."""
    old, structure = jax.tree.flatten(tree)
    new = iter(leaves)
    flags = jax.tree.leaves(mask)
    return structure.unflatten([next(new) if flag else x for x, flag in zip(old, flags, strict=True)])


def spread(mask: Sequence[bool], leaves: Iterable[Any]) -> Leaves:
    """A list with `leaves` in the flagged places and `None` in the others."""
    new = iter(leaves)
    return [next(new) if flag else None for flag in mask]


def select(predicate: Scalar, on_true: PyTree, on_false: PyTree) -> PyTree:
    """Choose between two pytrees of one type. A Python `bool` chooses while tracing."""
    if isinstance(predicate, bool):
        return on_true if predicate else on_false
    return jax.tree.map(lambda a, b: a if a is b else lax.select(predicate, a, b), on_true, on_false)


def any_of(flags: Iterable[Scalar]) -> Scalar:
    flags = list(flags)
    return functools.reduce(jnp.logical_or, flags) if flags else np.False_


def either(*flags: Scalar) -> Scalar:
    """Whether any is set. That is a Python `False` if each one is."""
    open_flags = [x for x in flags if x is not False]
    return any_of(open_flags) if open_flags else False


def all_finite(tree: PyTree) -> Scalar:
    return ~any_of(~jnp.all(jnp.isfinite(x)) for x in jax.tree.leaves(tree))


def any_nonzero(tree: PyTree) -> Scalar:
    return any_of(jnp.any(x != 0) for x in jax.tree.leaves(tree))


def zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, tree)


def read_row(tree: PyTree, index: Scalar) -> PyTree:
    """Row `index` of every leaf. An index past the end reads the last row."""
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False), tree
    )


def write_row(tree: PyTree, index: Scalar, row: PyTree) -> PyTree:
    """Replace row `index` of every leaf, in place and without a scatter."""
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_index_in_dim(x, new, index, 0, allow_negative_indices=False), tree, row
    )


def stop_gradient(tree: PyTree) -> PyTree:
    """`lax.stop_gradient` for trees that also hold functions and other static leaves."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if is_traced(x) else x, tree)


def planned(count: Any) -> int:
    """A count as a plain number. One that is symbolic, as under `jax.export`, is planned for as if it were moderate."""
    return 256 if jax.export.is_symbolic_dim(count) else count


def nbytes(tree: PyTree) -> int:
    """The size of a pytree of arrays or of abstract values."""
    return sum(planned(math.prod(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def cast(x: Any, dtype: Any) -> Array:
    """`x` as a strongly typed array, whatever the dtype promotion mode."""
    if isinstance(x, jax.Array) and x.dtype == dtype and not jax.typeof(x).weak_type:
        return x
    return lax.convert_element_type(x, dtype)


def as_inexact(x: Any) -> Array:
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)


def widest_dtype(dtypes: Iterable[Any]) -> np.dtype:
    """The dtype that standard promotion gives, also when the user has made promotion strict."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


@jax.custom_jvp
def with_tangent_of(source: Array, value: Array) -> Array:
    """`value`, with the derivatives of `source`."""
    return value


@with_tangent_of.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return with_tangent_of(*primals), tangents[0]


def marker(tree: PyTree, dtype: Any) -> Array:
    """A zero that has a tangent if any leaf does. Its value depends on none of them."""
    source = sum((cast(jnp.sum(x).real, dtype) for x in jax.tree.leaves(tree)), jnp.zeros((), dtype))
    return with_tangent_of(source, jnp.zeros_like(source))


def scale(factor: Scalar, x: Array) -> Array:
    """`factor * x` in the dtype of `x`, for a real scalar `factor`."""
    return cast(factor, x.dtype) * x


def horner(coefficients: Sequence[Any], x: Array) -> Array:
    """The polynomial with `coefficients` from the constant term upwards."""
    value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = coefficient + x * value
    return value
