"""Equations of a jaxpr on known arrays. JAX would compile each one, so the commonest are left to NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from .._tracing.jaxprs import apply_equation


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _reshape(x: Any, *, new_sizes: Any, dimensions: Any, **_: Any) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _pad(x: Any, value: Any, *, padding_config: Any) -> Any:
    """Only at the ends, and outwards."""
    is_plain = x.ndim and all(low >= 0 and high >= 0 and not between for low, high, between in padding_config)
    return np.pad(x, [edges[:2] for edges in padding_config], constant_values=value) if is_plain else None


def _gather(x: Any, indices: Any, *, dimension_numbers: Any, slice_sizes: Any, **_: Any) -> Any:
    """Only of whole rows that lie inside."""
    is_plain = tuple(dimension_numbers[1:4]) == ((0,), (0,), ()) and slice_sizes[1:] == x.shape[1:]
    is_plain &= dimension_numbers[0] == tuple(range(indices.ndim - 1, indices.ndim + x.ndim - 2))
    return x[indices[..., 0]] if is_plain and np.all((indices >= 0) & (indices < len(x))) else None


def _dynamic_slice(x: Any, *starts: Any, slice_sizes: Any) -> Any:
    firsts = np.clip(np.array(starts, int), 0, np.subtract(x.shape, slice_sizes, dtype=int))
    return x[tuple(map(slice, firsts, firsts + slice_sizes))]


_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, **_: x + y,
    "add_any": np.add,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *x, dimension, **_: np.concatenate(x, dimension),
    "convert_element_type": lambda x, new_dtype, **_: x.astype(new_dtype) if x.dtype.kind in "biu" else None,
    "dynamic_slice": _dynamic_slice,
    "eq": np.equal,
    "gather": _gather,
    "iota": lambda dtype, shape, dimension, **_: (
        np.indices(shape, dtype, sparse=True)[dimension] + np.zeros(shape, dtype)
    ),
    "lt": np.less,
    "neg": np.negative,
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda x, dimensions, **_: np.flip(x, dimensions),
    "select_n": lambda which, *x, **_: np.select([which == i for i in range(len(x))], x, x[0]),
    "slice": _slice,
    "split": lambda x, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions, **_: x.squeeze(dimensions),
    "stack": lambda *x, axis, **_: np.stack(x, axis),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
    "unstack": lambda x, axis, **_: list(np.moveaxis(x, axis, 0)),
}


def in_numpy(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any] | None:
    """It is `None` for an equation that has no rule here."""
    is_plain = all(isinstance(x.aval.dtype, np.dtype) for x in equation.invars)  # type: ignore[attr-defined]
    rule = _IN_NUMPY.get(equation.primitive.name) if is_plain else None
    if rule is None or (result := rule(*map(np.asarray, operands), **equation.params)) is None:
        return None
    return result if equation.primitive.multiple_results else [result]


def evaluate(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    found = in_numpy(equation, operands)
    return apply_equation(equation, list(operands)) if found is None else found
