"""A mesh and a solution on it, in buffers of which only a part is in use. No loop here goes beyond that part."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.types import PyTree, Scalar
from .._native.hints import unset
from .._tracing.flow import repeat

Carry = TypeVar("Carry")


class Mesh(NamedTuple):
    x: Array  # The nodes.
    is_given: Array  # Flags the user's own, which stay.
    count: Scalar  # Of the intervals.


class Unknowns(NamedTuple):
    # For each interval, the values at all its points but the last. One more row begins with the last value.
    rows: Array
    p: Array


def buffer(length: int, like: PyTree) -> PyTree:
    """Room for so many rows. It is not cleared."""
    return jax.tree.map(lambda x: unset(jnp.zeros((length, *x.shape), x.dtype)), like)


def part(tree: PyTree, start: Scalar, length: int) -> PyTree:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, length, allow_negative_indices=False), tree)


def with_part(tree: PyTree, start: Scalar, new: PyTree) -> PyTree:
    def written(x: Array, rows: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, rows, start, 0, allow_negative_indices=False)

    return jax.tree.map(written, tree, new)


def each(stop: Scalar, body: Callable[[Array, Carry], Carry], init: Carry, stride: int = 1) -> Carry:
    """Fold `body(i, carry)` over `range(0, stop, stride)`."""
    return repeat(lambda c: c[0] < stop, lambda c: (c[0] + np.int32(stride), body(*c)), (jnp.int32(0), init))[1]


def in_use(start: Scalar, length: int, stop: Scalar) -> Array:
    return start + np.arange(length, dtype=np.int32) < stop
