"""The rules of the operations that `graph.py` names. Each takes its options first, if it has any."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.trees import cast
from ..._linalg.products import Places, sparse_product
from ..._tracing.jaxprs import CONTINUOUS
from .. import graph
from ..templates import filled
from .functions import called


def typed(dtype: np.dtype, value: Any) -> Array:
    if dtype.kind == "b" and jnp.iscomplexobj(value):
        return value != 0
    return cast(value, jax.dtypes.canonicalize_dtype(dtype))


def _element(place: int, x: Array) -> Array:
    return lax.index_in_dim(x if x.ndim == 1 else jnp.ravel(x), place, keepdims=False)


def _are_static(indices: tuple[Any, ...]) -> bool:
    return all(isinstance(i, int | np.ndarray) for i in indices)


def _read(index: Hashable, x: Any, *indices: Any) -> Array:
    return jnp.asarray(x)[filled(index, indices)]


def _whole(shape: tuple[int, ...], x: Any) -> Array:
    return jnp.broadcast_to(jnp.reshape(x, jnp.shape(x)[max(jnp.ndim(x) - len(shape), 0) :]), shape)


def _at_places(x: Array, places: np.ndarray, new: Array) -> Array:
    """They are flat, and the last write to each wins. A block needs no scatter, which XLA is slow at."""
    ends = [(i.min(), i.max() + 1) for i in np.unravel_index(places, x.shape)]
    block = np.arange(x.size).reshape(x.shape)[tuple(slice(*pair) for pair in ends)]
    for way in (1, -1):
        if np.array_equal(block.ravel(), places[::way]):
            return lax.dynamic_update_slice(x, new[::way].reshape(block.shape), [int(low) for low, _ in ends])
    targets, sources = np.unique(places[::-1], return_index=True)
    return x.ravel().at[targets].set(new[len(places) - 1 - sources], unique_indices=True).reshape(x.shape)


def _last_wins(x: Array, places: Array, new: Array) -> Array:
    """The same for places that are traced. JAX leaves it open which of two writes to one place wins."""
    last = jnp.full(x.size, -1, np.int32).at[places].max(jnp.arange(len(places), dtype=np.int32))
    return jnp.where(last < 0, x.ravel(), new[jnp.maximum(last, 0)]).reshape(x.shape)


def _write(index: Hashable, x: Any, new: Any, *indices: Any) -> Array:
    x, new, own = jnp.asarray(x), jnp.asarray(new, jnp.result_type(x)), filled(index, indices)
    if _are_static(indices):
        places = np.asarray(np.arange(x.size).reshape(x.shape)[own])
        return _at_places(x, places.ravel(), _whole(places.shape, new).ravel()) if places.size else x
    if not any(map(jnp.ndim, indices)):
        return x.at[own].set(_whole(x[own].shape, new))
    traced = jnp.arange(x.size).reshape(x.shape)[own]
    return _last_wins(x, traced.ravel(), _whole(traced.shape, new).ravel())


def _assemble(places: tuple[int, ...], x: Array, *elements: Any) -> Array:
    return _at_places(x := jnp.asarray(x), np.array(places), jnp.array(elements, x.dtype))


def _truncate(x: Array) -> Array:
    """The cast is a switch. Beyond the range of the integers there is no result."""
    whole = cast(x, jnp.result_type(int))
    return jnp.where(abs(whole // 2) < jnp.iinfo(whole.dtype).max // 2, cast(whole, x.dtype), np.nan)


def _first_extreme(name: str, x: Array) -> Array:
    """Python's `max` passes over a NaN, unless that comes first."""
    return getattr(jnp, name)(jnp.where(x != x, x[0], x))


def _sparse_product(data: Array, rows: np.ndarray, columns: np.ndarray, count: int, x: Array) -> Array:
    dtype = jnp.result_type(data, x)
    return sparse_product(Places(rows, columns, (count, len(x))), data.astype(dtype), x.astype(dtype))


def _polynomials(options: tuple[Any, bool], knots: Array, coefficients: Array, t: Array) -> Array:
    """The search is a switch if it `is_located`."""
    extrapolates, is_located = options
    with contextlib.nullcontext() if is_located else jax.named_scope(CONTINUOUS):
        t = knots[0] + (t - knots[0]) % (knots[-1] - knots[0]) if extrapolates == "periodic" else t
        piece = jnp.searchsorted(knots[1:-1], t, "right") if len(knots) > 2 else jnp.zeros(t.shape, int)
    with jax.named_scope(CONTINUOUS):
        offset = t - knots[piece]
        offset = offset if extrapolates else jnp.where((t >= knots[0]) & (t <= knots[-1]), offset, np.nan)
    offset = offset.reshape(t.shape + (1,) * (coefficients.ndim - 2))
    first, *others = (row[piece] for row in coefficients)
    for row in others:
        first = first * offset + row
    return first if others else first + 0 * offset


OPERATIONS: dict[str, Callable[..., Any]] = {
    graph.ADD_AT: lambda index, x, new, *i: jnp.asarray(x).at[filled(index, i)].add(cast(new, jnp.result_type(x))),
    graph.ASSEMBLE: _assemble,
    graph.CALL: called,
    graph.CAST: typed,
    graph.ELEMENT: _element,
    graph.FIRST_EXTREME: _first_extreme,
    graph.GATE: lambda mask, x: jnp.where(mask, x, lax.stop_gradient(x)),
    graph.GUARD: lambda x, holds: x if holds is True else jnp.where(holds, x, np.nan),
    graph.INTEGER: lambda x: x,
    graph.IS_EXACT: lambda x: abs(x) <= 2 / jnp.finfo(x.dtype).eps,
    graph.PICK: jnp.where,
    graph.POLYNOMIALS: _polynomials,
    graph.READ: _read,
    graph.SEARCH: lambda edges, x: jnp.searchsorted(edges, cast(x, edges.dtype), "right"),
    graph.SPARSE_PRODUCT: _sparse_product,
    graph.STACK: lambda shape, *parts: jnp.array(parts).reshape(shape),
    graph.TAKE: lambda table, i: lax.dynamic_index_in_dim(jnp.asarray(table), i, keepdims=False),
    graph.TRUNCATE: _truncate,
    graph.WRITE: _write,
}
