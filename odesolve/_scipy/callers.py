"""How each kind of function is called, and what it returns made one array. That is of the same sort as `y`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.checks import show
from .._core.errors import InputError
from .._core.kinds import real_dtype
from .._core.lazy import jnp
from .._linalg.pattern import Pattern, sparse
from .._numpy.numbers import as_python
from .._numpy.record import as_array_like

Fn = Callable[..., Any]


def as_array(value: Any, y: Any) -> Any:
    return np.asarray(value) if type(y) is np.ndarray else as_array_like(value, y, lambda x: jnp.asarray(x))


def _fitted(name: str, value: Any, shape: tuple[int, ...], y: Any) -> Any:
    if value is None or isinstance(value, str | dict):
        raise InputError(f"`{name}` must return numbers, but it returned {show(value)}. Is a `return` missing?")
    value = as_array(value.toarray() if len(shape) == 2 and hasattr(value, "toarray") else value, y)
    if value.shape == shape and value.dtype == y.dtype and shape:
        return value
    dtype = y.dtype if shape else real_dtype(y.dtype)
    if value.shape != shape and not (value.size == 1 and (len(shape) < 2 or shape == (1, 1))):
        raise InputError(f"`{name}` must return shape {shape}, but it returned shape {value.shape}.")
    if value.dtype.kind == "c" and dtype.kind != "c":
        cure = " Make `y0` complex, as in `y0 + 0j`." if shape else ""
        raise InputError(f"`{name}` must return real values, but it returned complex ones.{cure}")
    if value.shape != shape:
        value = value.reshape(()) + as_array(np.zeros(shape), y) if shape else value.reshape(())
    return value.astype(dtype)


def field(fn: Fn, t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    return _fitted("fun", fn(t, y, *args), y.shape, y)


def vectorized(fn: Fn, t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    return _fitted("fun", as_array(fn(t, y[:, None], *args), y).ravel(), y.shape, y)


def event(fn: Fn, t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    return _fitted("events", fn(t, y, *args), (), y)


def jacobian(fn: Fn, t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    return _fitted("jac", fn(t, y, *args) if callable(fn) else fn, y.shape * 2, y)


def mass(fn: Fn, t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    """A matrix or its diagonal."""
    value = fn(t, y, *args)
    value = value if value is None or hasattr(value, "toarray") else as_array(value, y)
    return _fitted("mass_matrix", value, y.shape * (1 if getattr(value, "shape", None) == y.shape else 2), y)


def square_mass(fn: Fn, t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    return np.diag(value) if (value := mass(fn, t, y, args)).ndim == 1 else value


class WiderPatternError(Exception):
    """It holds a pattern that has the entries that a sparse `jac` has newly shown."""


def sparse_jacobian(pattern: Pattern, fn: Fn, t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    """The entries of `pattern`."""
    matrix = sparse().csr_array(fn(t, y, *args) if callable(fn) else fn)
    if matrix.shape != y.shape * 2:
        raise InputError(f"`jac` must return shape {y.shape * 2}, but it returned shape {matrix.shape}.")
    entries = matrix[pattern.rows, pattern.columns]
    if np.count_nonzero(entries) < matrix.count_nonzero():
        raise WiderPatternError(Pattern(pattern.matrix + (matrix != 0)))
    return _fitted("jac", entries, pattern.rows.shape, y)


def lsoda_field(fn: Fn, t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    return _fitted("fun", _as_lsoda_calls(True, fn, t, y, args), y.shape, y)


def _as_lsoda_calls(is_t_first: bool, fn: Fn, t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    """Its time is Python's float, whose comparisons add up as integers. But it seldom lands on a pole at the end."""
    try:
        return fn(as_python(t), y, *args) if is_t_first else fn(y, as_python(t), *args)
    except ZeroDivisionError:
        return fn(t, y, *args) if is_t_first else fn(y, t, *args)


def odeint_field(is_t_first: bool, fn: Fn, t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    return _fitted("func", _as_lsoda_calls(is_t_first, fn, t, y, args), y.shape, y)


def odeint_jacobian(is_t_first: bool, is_transposed: bool, fn: Fn, t: Any, y: Any, args: tuple[Any, ...]) -> Any:
    matrix = _fitted("Dfun", _as_lsoda_calls(is_t_first, fn, t, y, args), y.shape * 2, y)
    return matrix.T if is_transposed else matrix
