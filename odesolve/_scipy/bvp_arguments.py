"""Checking the arguments of `solve_bvp`, and how its functions are called."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import show
from .._core.errors import InputError, warn
from .._core.kinds import is_traced
from .._core.time_checks import require_real_scalar
from .arguments import as_numbers, require
from .callers import Fn, as_array
from .late import is_eager

_UNLIMITED = 2**22  # Nodes.


class Given(NamedTuple):
    """NumPy values where they are known. The last three arrays have one dtype."""

    x: Any
    y: Any
    p: Any  # It is empty if there are no parameters.
    singular: Any  # S, or `None`.
    tol: Any
    bc_tol: Any
    max_nodes: int


class Sizes(NamedTuple):
    states: int
    parameters: int

    @property
    def takes_p(self) -> bool:
        return self.parameters > 0


def _tolerance(name: str, value: Any, dtype: np.dtype) -> Any:
    require_real_scalar(name, value)
    require(value > 0, name, "be positive", value)
    least = 100 * np.finfo(dtype).eps
    if not is_traced(value) and value < least:
        warn(f"`{name}` = {value:.1e} is beyond the precision of {dtype}. Using {least:.1e}.")
        return least
    return value


def checked(x: Any, y: Any, p: Any, singular: Any, tol: Any, bc_tol: Any, max_nodes: Any) -> Given:
    x, y, p = as_numbers("x", x), as_numbers("y", y), as_numbers("p", () if p is None else p)
    require(x.ndim == 1 and len(x) > 1 and x.dtype.kind == "f", "x", "be a vector of at least two real nodes", x)
    columns = f"have a column for each of the {len(x)} nodes of `x`, and so the shape (n, {len(x)})"
    require(y.ndim == 2 and len(y) > 0 and y.shape[1] == len(x), "y", columns, y.shape)
    if not is_traced(x):  # The result of a transformed solve repeats its last node.
        used = max(len(x) - int(np.sum(np.cumprod(x[::-1] == x[-1]))) + 1, 2)
        x, y = x[:used], y[:, :used]
        require(np.isfinite(x).all() and (x[1:] > x[:-1]).all(), "x", "be finite and strictly increasing", x)
    require(p.ndim == 1, "p", "be one-dimensional, as in `[1.0]`", p)
    for name, value in (("y", y), ("p", p)):
        require(abs(value) < np.inf, name, "be finite", value)
    if singular is not None:
        singular = as_numbers("S", singular)
        require(singular.shape == (len(y),) * 2, "S", f"have the shape {(len(y),) * 2}", singular.shape)
    kinds = [value.dtype for value in (x, y, p, singular) if value is not None]
    dtype, real = np.result_type(*kinds), np.finfo(np.result_type(*kinds)).dtype
    tol = _tolerance("tol", tol, real)
    bc_tol = tol if bc_tol is None else _tolerance("bc_tol", bc_tol, real)
    singular = None if singular is None else singular.astype(dtype)
    return Given(x.astype(real), y.astype(dtype), p.astype(dtype), singular, tol, bc_tol, _most_nodes(max_nodes, x))


def _most_nodes(max_nodes: Any, x: Any) -> int:
    """SciPy takes a float such as 1e5, and a first mesh that has more."""
    max_nodes = _UNLIMITED if is_eager() and isinstance(max_nodes, float) and max_nodes == np.inf else max_nodes
    is_count = isinstance(max_nodes, numbers.Real) and 1 <= float(max_nodes) < np.inf
    require(is_count, "max_nodes", "be a positive number, which under a transform is finite and known", max_nodes)
    return max(int(max_nodes), len(x))


def _returned(name: str, value: Any, shape: tuple[int, ...], meaning: str, like: Any) -> Any:
    if value is None:
        raise InputError(f"`{name}` must return numbers, but it returned {show(value)}. Is a `return` missing?")
    try:
        value = as_array(value, like)
    except ValueError as error:
        raise InputError(f"`{name}` must return {meaning}, but its parts have unequal shapes.") from error
    if value.shape != shape:
        raise InputError(f"`{name}` must return {meaning}, of shape {shape}, but it returned shape {value.shape}.")
    if value.dtype.kind == "c" and like.dtype.kind != "c":
        raise InputError(f"`{name}` returned complex values, and `y` is real. Make it complex, as in `y + 0j`.")
    return value if value.dtype == like.dtype else value.astype(like.dtype)


def field(sizes: Sizes, fn: Fn, _: Any, point: Any, args: tuple[Any, ...]) -> Any:
    """The `point` is some nodes, each component at those, and the parameters."""
    end, is_complex = len(point) - sizes.parameters, point.dtype.kind == "c"
    rows = (point[:end] if sizes.takes_p else point).reshape(sizes.states + 1, -1)
    value = fn(rows[0].real if is_complex else rows[0], rows[1:], *_parameters(sizes, point), *args)
    return _returned("fun", value, (sizes.states, rows.shape[1]), "a rate for each component at each node", point)


def conditions(sizes: Sizes, fn: Fn, _: Any, point: Any, args: tuple[Any, ...]) -> Any:
    """The `point` is y(a), y(b) and the parameters."""
    n, k = sizes
    value = fn(point[:n], point[n : 2 * n], *_parameters(sizes, point), *args)
    return _returned("bc", value, (n + k,), "a condition for each component and each parameter", point)


def _parameters(sizes: Sizes, point: Any) -> list[Any]:
    return [point[len(point) - sizes.parameters :]] if sizes.takes_p else []
