"""NumPy's functions that are recorded as a few others. Each has NumPy's own parameters, or some of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .graph import DOUBLE, NUMBER, SEARCH, TAKE, WHOLE, Node, literal
from .operands import as_array, is_unknown, plain
from .ufuncs import into
from .values import UNKNOWN, Array, Recording, Scalar, StandIn


def _known(recording: Recording, name: str, x: Any) -> np.ndarray:
    if is_unknown(x):
        recording.refuse(f"gives as `{name}` {UNKNOWN}")
    return np.asarray(plain(x))


def _clip(
    recording: Recording, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None,
    max: Any = None,
) -> Any:  # fmt: skip
    low, high, found = min if a_min is None else a_min, max if a_max is None else a_max, as_array(recording, a)
    for fn, bound in (np.maximum, low), (np.minimum, high):
        found = found.copy() if bound is None else recording.ufunc(fn, "__call__", (found, bound), {})
    return into(recording, out, found)


def _average(
    recording: Recording, a: Any, axis: int | None = None, weights: Any = None, *, keepdims: bool = False
) -> Any:
    a = as_array(recording, a)
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    if (weights := as_array(recording, weights)).shape != a.shape:
        if axis is None or weights.shape != (a.shape[axis],):
            raise TypeError("The shapes of `a` and `weights` differ.")
        weights = np.expand_dims(weights, [i for i in range(a.ndim) if i != axis % a.ndim])
    weights = weights.astype(np.result_type(a.dtype, weights.dtype, *[float] * (a.dtype.kind in "biu")), copy=False)
    total = np.sum(weights, axis, keepdims=keepdims)
    recording.require(np.all(total != 0), ZeroDivisionError)
    return np.sum(a * weights, axis, keepdims=keepdims) / total


def _bincount(recording: Recording, x: Any, weights: Any = None, minlength: int = 0) -> Any:
    """The bins must be known, as the length of the result follows from them."""
    bins = _known(recording, "x", x)
    totals = as_array(recording, np.zeros(len(np.bincount(bins, minlength=minlength))))
    np.add.at(totals, bins.astype(int), as_array(recording, weights, float).reshape(bins.shape))
    return totals


def _digitize(recording: Recording, x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = _known(recording, "bins", bins), "left" if right else "right"
    np.digitize(0, bins)  # For its errors.
    if len(bins) and bins[0] > bins[-1]:
        return len(bins) - recording.function(np.searchsorted, (bins[::-1].copy(), x, side), {})
    return recording.function(np.searchsorted, (bins, x, side), {})


def _take(
    recording: Recording, a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise"
) -> Any:
    a, indices = as_array(recording, a), as_array(recording, indices)
    a, axis = (a.ravel(), 0) if axis is None else (a, range(a.ndim)[axis])
    if indices.dtype.kind not in "iu" or mode not in ("clip", "raise", "wrap"):
        recording.refuse("calls `take` with flags, or an unknown `mode`")
    size = a.shape[axis]
    indices = indices % size if mode == "wrap" else np.clip(indices, 0, size - 1) if mode == "clip" else indices
    return into(recording, out, a[(slice(None),) * axis + (indices,)].copy())


def _slope_at_end(f: Any, near: Any, far: Any, order: int) -> Any:
    """That of the polynomial through the first rows of `f`, which lie these distances apart."""
    first = (f[1:2] - f[:1]) / near
    return first if order == 1 else first - near * ((f[2:3] - f[1:2]) / far - first) / (near + far)


def _gradient_along(recording: Recording, f: Any, spacing: Any, axis: int, order: int) -> Any:
    f, spacing = np.moveaxis(f, axis, 0), as_array(recording, spacing, float)
    if len(f) <= order or spacing.shape not in ((), f.shape[:1]):
        raise ValueError("`gradient` has too few points, or a spacing of the wrong shape.")
    if spacing.ndim and not is_unknown(spacing) and len(gaps := np.unique(np.diff(plain(spacing)))) == 1:
        spacing = gaps[0]
    if spacing.ndim:
        h = np.diff(spacing).reshape(-1, *[1] * (f.ndim - 1))
        slopes = (f[1:] - f[:-1]) / h
        inside = (h[1:] * slopes[:-1] + h[:-1] * slopes[1:]) / (h[:-1] + h[1:])
        ends = (h[:1], h[1:2]), (-h[-1:], -h[-2:-1])
    else:
        inside, ends = (f[2:] - f[:-2]) / (2 * spacing), ((spacing, spacing), (-spacing, -spacing))
    first, last = _slope_at_end(f, *ends[0], order), _slope_at_end(f[:-4:-1], *ends[1], order)
    return np.moveaxis(np.concatenate([first, inside, last]), 0, axis).astype(f.dtype)


def _gradient(recording: Recording, f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = as_array(recording, f)
    axes = range(f.ndim) if axis is None else np.atleast_1d(plain(axis)).tolist()
    is_shared = len(varargs) == 1 and not np.ndim(as_array(recording, varargs[0]))
    spacings = varargs * len(axes) if is_shared else varargs or [1.0] * len(axes)
    if edge_order not in (1, 2) or len(spacings) != len(axes):
        raise TypeError("`gradient` has the wrong number of spacings, or an `edge_order` above 2.")
    found = tuple(_gradient_along(recording, 1.0 * f, *x, edge_order) for x in zip(spacings, axes, strict=True))
    return found[0] if len(found) == 1 else found


def _of_selected(recording: Recording, piece: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """NumPy calls no function whose selection is empty, so one that may raise for that, as `max` does, is refused."""
    if not issubclass(type(args[0]), StandIn):
        return piece(*args, **options)
    before = recording.may_raise, recording.catches
    recording.may_raise = recording.catches = False
    found = piece(*args, **options)
    if recording.may_raise:
        recording.refuse("gives `piecewise` a function that may raise")
    recording.may_raise, recording.catches = before
    return found


def _piecewise(recording: Recording, x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **options: Any) -> Any:
    """Each function is given the elements for which its condition holds. A further one is for where none does."""
    x = as_array(recording, x)
    is_single = as_array(recording, condlist).ndim == x.ndim <= 1
    conditions = [as_array(recording, flags, bool) for flags in ([condlist] if is_single else condlist)]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~as_array(recording, conditions).any(0))
    if len(funclist) != len(conditions) or any(flags.shape != x.shape for flags in conditions):
        raise TypeError("`piecewise` has the wrong number of functions, or conditions of the wrong shape.")
    flat = as_array(recording, np.ravel(x))
    found = np.zeros_like(flat)
    for flags, piece in zip(conditions, funclist, strict=True):
        index = np.ravel(flags) if x.ndim else slice(None) if flags else None
        if index is not None and (is_unknown(index) or not x.ndim or index.any()):  # type: ignore[union-attr]
            if callable(piece):
                piece = _of_selected(recording, piece, flat[index], *args, **options)
            found[index] = piece
    return found.reshape(x.shape) if x.ndim else found[0]


def _block(recording: Recording, arrays: Any) -> Any:
    """Of a list of arrays, or of a list of rows of them."""
    rows = arrays if all(type(row) is list for row in arrays) else [arrays]
    if any(type(x) in (list, tuple) for row in rows for x in row) or type(arrays) is not list:
        recording.refuse("calls `block` with more than two levels of lists")
    least = np.atleast_2d if rows is arrays else np.atleast_1d
    rows = [[least(as_array(recording, x)) for x in row] for row in rows]
    joined = [as_array(recording, np.concatenate(row, -1)) for row in rows]
    return joined[0] if len(joined) == 1 else np.concatenate(joined, -2)


def vectorized(recording: Recording, pyfunc: Callable[..., Any], otypes: Any = None) -> Callable[..., Any]:
    """`np.vectorize`. The function is given Python's numbers, and its first result decides the dtype."""

    def mapped(*args: Any) -> Any:
        arrays = [as_array(recording, x) for x in args]
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        flat = [np.broadcast_to(x, shape).ravel() for x in arrays]
        if otypes is None:
            before, recording.keeps_types = recording.keeps_types, True
            first, recording.keeps_types = pyfunc(*(x[0] for x in flat)), before
        dtype = as_array(recording, first).dtype if otypes is None else otypes[0]
        found = as_array(recording, list(map(pyfunc, *(x.tolist() for x in flat))), dtype)
        return found.reshape(shape) if shape else found.reshape(1)[0]

    return mapped


def nearest(recording: Recording, distances: Any) -> Scalar | None:
    """`argmin(abs(times - t))` as a search among the midpoints, whose switches can be located. `None` for any other."""
    node = distances.node if type(distances) is Array and distances.ndim == 1 else None
    is_square = node is not None and node.op == "power" and node.args[1].is_known and np.all(node.args[1].like == 2)
    if node is None or not (is_square or node.op in ("absolute", "fabs", "square")) or node.args[0].op != "subtract":
        return None
    table, t = sorted(node.args[0].args, key=lambda x: not x.is_known)
    if t.like is not DOUBLE or not table.is_known or not np.isrealobj(table.like) or not np.isfinite(table.like).all():
        return None
    times, rows = np.unique(table.like, return_index=True)
    if len(times) < 2:
        return None
    edges = times[:-1] / 2 + times[1:] / 2
    edges = np.where(rows[:-1] < rows[1:], np.nextafter(edges, np.inf), edges)  # The earlier row wins a tie.
    place = recording.add(SEARCH, (Node(NUMBER, (), edges), t), WHOLE)
    return Scalar(recording, recording.add(TAKE, (literal(rows), place), WHOLE))


def is_close(a: Any, b: Any, options: dict[str, Any]) -> Scalar | None:
    """`np.isclose` of a double and a known number, as an interval, which can be part of a schedule. Else `None`."""
    rtol, atol = options.get("rtol", 1e-5), options.get("atol", 1e-8)
    are_known = all(type(x) in (float, int, np.float64, np.int64) and abs(x) < 2**53 for x in (b, rtol, atol))
    if not (type(a) is Scalar and a.node.like is DOUBLE and are_known and options.keys() <= {"atol", "rtol"}):
        return None
    return np.abs(a - b) <= max(atol + rtol * abs(b), 0)


COMPOSITES: dict[Any, Callable[..., Any]] = {
    np.average: _average,
    np.bincount: _bincount,
    np.block: _block,
    np.clip: _clip,
    np.digitize: _digitize,
    np.gradient: _gradient,
    np.piecewise: _piecewise,
    np.take: _take,
}
