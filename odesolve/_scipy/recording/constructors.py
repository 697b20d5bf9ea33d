"""NumPy's functions that make arrays, ask about them or write to them, and so are no operations of JAX's."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from . import operations, values
from .graph import DOUBLE, Node
from .paths import Recording


def _stacked(shape: tuple[int, ...], *parts: Any) -> Any:
    return jnp.array(parts).reshape(shape)


def stacked(recording: Recording, parts: Sequence[Any], like: np.ndarray) -> Node:
    nodes = [x.node if type(x) is values.Scalar else _part(recording, x, like.dtype) for x in parts]
    return operations.recorded(recording, _stacked, nodes, like, like.shape)


def _part(recording: Recording, x: Any, dtype: np.dtype) -> Node:
    """Among floats an integer is one too, so that it can change."""
    return operations.node_of(recording, float(x) if type(x) is int and dtype.kind in "fc" else x)


def _of_parts(recording: Recording, parts: Sequence[Any]) -> Any:
    if all(type(x) is values.Scalar and x.node.like is DOUBLE for x in parts):
        like = np.ones(len(parts))
    else:
        parts = [array(recording, x) if type(x) in (list, tuple) else operations.own(recording, x) for x in parts]
        like = np.array([x.like if isinstance(x, values.Value) else x for x in parts])
    return values.Array(recording, stacked(recording, parts, like))


def array(recording: Recording, x: Any, dtype: Any = None, order: Any = None, **_: Any) -> Any:
    """`np.asarray`."""
    dtype = None if dtype is None else np.dtype(operations.revealed(dtype))
    if type(x) in (list, tuple) and operations.is_unknown(x):
        x = _of_parts(recording, x)
    elif not isinstance(x := operations.own(recording, x), values.Value):
        x = operations.foreign(recording, lambda x: np.array(x, dtype)[()], [x], {})
    return x if dtype is None or dtype == x.dtype else x.astype(dtype)


def _copied(
    recording: Recording, x: Any, dtype: Any = None, *, copy: Any = True, ndmin: int = 0, **options: Any
) -> Any:
    found = array(recording, x, dtype)
    found = found.copy(options.get("order") or "K") if copy and found is x and type(x) is values.Array else found
    return np.reshape(found, (1,) * (ndmin - found.ndim) + found.shape) if ndmin > np.ndim(found) else found


def _of_placeholder(fn: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that reads only shapes and dtypes."""

    def like(recording: Recording, x: Any) -> Any:
        x = (
            array(recording, x)
            if type(x) in (list, tuple) and operations.is_unknown(x)
            else operations.own(recording, x)
        )
        return x.like[()] if isinstance(x, values.Value) else x

    return lambda recording, *x, **options: operations.foreign(recording, fn, [like(recording, y) for y in x], options)


def _full_like(recording: Recording, x: Any, fill_value: Any, *args: Any, **options: Any) -> Any:
    found = BY_NUMPY[np.zeros_like](recording, x, *args, **options)
    if type(found) is not values.Array:
        return array(recording, fill_value, found.dtype)
    found[...] = fill_value
    return found


def _copy_to(recording: Recording, target: Any, source: Any, where: Any = True) -> None:
    target[...] = source if where is True else np.where(where, source, target)


def _fill_diagonal(recording: Recording, matrix: Any, value: Any) -> None:
    matrix[(np.arange(min(matrix.shape)),) * matrix.ndim] = value


def _piecewise(recording: Recording, x: Any, conditions: Any, pieces: Sequence[Any], *args: Any, **options: Any) -> Any:
    """Later conditions win. A further piece is for where none holds."""
    conditions, x = conditions if type(conditions) in (list, tuple) else [conditions], array(recording, x)
    *chosen, found = (f(x, *args, **options) if callable(f) else f for f in [*pieces, 0][: len(conditions) + 1])
    for condition, value in zip(conditions, chosen, strict=True):
        found = operations.function(recording, np.where, (condition, value, found), {})
    return array(recording, found, x.dtype)


def _vectorized(recording: Recording, fn: Callable[..., Any], otypes: Any = None) -> Callable[..., Any]:
    def mapped(*args: Any) -> Any:
        arrays = [array(recording, x) for x in args]
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        flat = [np.broadcast_to(x, shape).ravel() for x in arrays]
        found = array(recording, list(map(fn, *flat)), otypes and otypes[0])
        return found.reshape(shape)[()]

    return mapped


BY_NUMPY: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((np.asarray, np.asanyarray, np.ascontiguousarray), array),
    **{fn: _of_placeholder(fn) for fn in (np.iscomplexobj, np.isrealobj, np.isscalar, np.ndim, np.result_type)},
    **{fn: _of_placeholder(fn) for fn in (np.ones_like, np.shape, np.size, np.zeros_like)},
    np.array: _copied,
    np.copy: lambda recording, x, order="K": _copied(recording, x, order=order),
    np.copyto: _copy_to,
    np.empty: lambda recording, *args, **options: operations.foreign(recording, np.zeros, args, options),
    np.empty_like: _of_placeholder(np.zeros_like),
    np.fill_diagonal: _fill_diagonal,
    np.fromiter: lambda recording, x, dtype, count=-1: array(recording, list(x)[: None if count < 0 else count], dtype),
    np.full_like: _full_like,
    np.piecewise: _piecewise,
    np.vectorize: _vectorized,
}
