"""NumPy's functions that make arrays, ask about them or write to them, and so are no operations of JAX's."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from .operands import as_array, foreign, is_unknown, own
from .values import Array, Recording, Value


def _as_ordered(recording: Recording, a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    """`np.asarray`."""
    found = as_array(recording, a, dtype)
    if type(found) is not Array:
        return found
    is_in_order = order not in ("C", "F") or found.like.flags[order]
    return found if is_in_order and not copy else found.copy(order or "K")


def _array(
    recording: Recording, object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0
) -> Any:
    is_new = type(object) in (list, tuple)
    found = _as_ordered(recording, object, dtype, order, copy=copy and not is_new)
    if ndmin <= np.ndim(found):
        return found
    return recording.function(np.reshape, (found, (1,) * (ndmin - found.ndim) + found.shape), {})


def _like(recording: Recording, x: Any) -> Any:
    """Something known that has its type, shape and dtype."""
    x = as_array(recording, x) if type(x) in (list, tuple) and is_unknown(x) else own(recording, x)
    if not isinstance(x, Value):
        return x
    return x.like if type(x) is Array else x.python() if x.python else x.like[()]


def _of_placeholder(fn: Callable[..., Any], name: str = "a") -> Callable[..., Any]:
    """For a function that reads only the shape and dtype of its first argument, whose keyword is `name`."""

    def model(recording: Recording, *args: Any, **options: Any) -> Any:
        options = {key: _like(recording, x) if key == name else x for key, x in options.items()}
        return foreign(recording, fn, [*(_like(recording, x) for x in args[:1]), *args[1:]], options)

    return model


def _full_like(recording: Recording, a: Any, fill_value: Any, *args: Any, **options: Any) -> Any:
    found = CONSTRUCTORS[np.zeros_like](recording, a, *args, **options)
    if type(found) is not Array or not found.ndim:
        return as_array(recording, fill_value, found.dtype)
    found[...] = fill_value
    return found


def _copy_to(recording: Recording, dst: Any, src: Any, *, where: Any = True) -> None:
    if not np.can_cast(as_array(recording, src).dtype, dst.dtype, "same_kind"):
        recording.refuse("calls `copyto` with another kind of dtype")
    dst[...] = src if where is True else np.where(where, src, dst)


def _fill_diagonal(recording: Recording, a: Any, val: Any) -> None:
    """The values are repeated, or cut short, to fit."""
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError("The array has no diagonal.")
    places, val = np.arange(min(a.shape)), as_array(recording, val)
    a[(places,) * a.ndim] = val.ravel()[places % val.size] if val.ndim else val


def _from_iter(recording: Recording, iter: Any, dtype: Any, count: int = -1) -> Any:
    items = list(itertools.islice(iter, None if count < 0 else count))
    if len(items) < count:
        raise ValueError("The iterator is too short.")
    return as_array(recording, items, dtype)


CONSTRUCTORS: dict[Any, Callable[..., Any]] = {
    np.array: _array,
    np.asarray: _as_ordered,
    np.asanyarray: _as_ordered,
    np.ascontiguousarray: lambda recording, a, dtype=None: _array(recording, a, dtype, copy=None, order="C", ndmin=1),
    np.copy: lambda recording, a, order="K": _array(recording, a, order=order),
    **{fn: _of_placeholder(fn) for fn in (np.ndim, np.ones_like, np.shape, np.size, np.zeros_like)},
    **{fn: _of_placeholder(fn, "x") for fn in (np.iscomplexobj, np.isrealobj)},
    np.isscalar: _of_placeholder(np.isscalar, "element"),
    np.iterable: _of_placeholder(np.iterable, "y"),
    np.result_type: lambda recording, *args: foreign(
        recording, np.result_type, [_like(recording, x) for x in args], {}
    ),
    np.copyto: _copy_to,
    np.empty: lambda recording, *args, **options: foreign(recording, np.zeros, args, options),
    np.empty_like: _of_placeholder(np.zeros_like),
    np.fill_diagonal: _fill_diagonal,
    np.fromiter: _from_iter,
    np.full_like: _full_like,
}
