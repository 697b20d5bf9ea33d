"""Recording NumPy's ufuncs. Each runs on placeholders too, which gives NumPy's own shapes, dtypes and errors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import indexing, sparse
from .graph import DOUBLE, LITERAL, NUMBER, WHOLE, Node, as_double, kind, literal
from .operands import as_array, foreign, is_unknown, node_of, placeholder, result
from .signatures import DOMAINS, SPECIAL, op_of
from .values import COMPARISONS, UNKNOWN, Array, Recording, Scalar, StandIn, revealed

_REDUCTIONS: dict[Any, Any] = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
_REDUCTIONS |= {np.logical_and: np.all, np.logical_or: np.any}
_ACCUMULATIONS: dict[Any, Any] = {np.add: np.cumsum, np.multiply: np.cumprod}
_REAL_ONLY = SPECIAL | {"fmax", "fmin", "maximum", "minimum", "sign"}


@functools.cache
def _keeps_doubles(fn: np.ufunc) -> bool:
    return "d" * fn.nin + "->d" in fn.types and not fn.signature and op_of(fn) not in (None, *DOMAINS)


def _number(recording: Recording, fn: np.ufunc, place: int, x: Any) -> Node:
    """Among floats an integer is one too, so that 10 and 10.5 share a program. An exponent in the code stays there."""
    is_exponent = place == 1 and fn in (np.power, np.float_power) and x in recording.literals
    return Node(LITERAL if is_exponent or (x == 0 and fn.types[-1].endswith("?")) else NUMBER, (), float(x))


def _weak_type(x: Any) -> type | None:
    """That of one of Python's numbers, which adapts to the width of the other operand."""
    cls = x.python if type(x) is Scalar else type(x)
    return cls if cls in (int, float, complex) else None


def _as_in_the_loop(recording: Recording, fn: np.ufunc, inputs: Sequence[Any], nodes: Sequence[Node]) -> list[Node]:
    """Operands of which some are narrow, in the dtypes that NumPy computes with. Integers are compared exactly."""
    given = [_weak_type(x) or kind(node)[1] for x, node in zip(inputs, nodes, strict=True)]
    *dtypes, _ = fn.resolve_dtypes((*given, None))
    if fn in COMPARISONS.values() and dtypes[0].kind in "iu":
        dtypes = [DOUBLE.dtype] * 2
    return [node_of(recording, as_array(recording, *pair)) for pair in zip(inputs, dtypes, strict=True)]


def _is_narrow(dtype: np.dtype) -> bool:
    return dtype.char not in "?dD" and dtype != WHOLE.dtype


def _operands(recording: Recording, fn: np.ufunc, inputs: Sequence[Any]) -> list[Node]:
    nodes = [literal(x) if type(x) is int else node_of(recording, x) for x in inputs]
    if all([x.is_known for x in nodes]):
        return nodes
    dtypes = [kind(x)[1] for x in nodes]
    if any([_is_narrow(x) and not _weak_type(y) for x, y in zip(dtypes, inputs, strict=True)]) and fn.nin > 1:
        return _as_in_the_loop(recording, fn, inputs, nodes)
    if fn is not np.divide and not any([x.kind in "fc" for x in dtypes]):
        return nodes
    pairs = enumerate(zip(inputs, map(as_double, nodes), strict=True))
    return [_number(recording, fn, i, x) if type(x) in (int, float, np.int64) else node for i, (x, node) in pairs]


def _doubles(recording: Recording, fn: np.ufunc, inputs: Sequence[Any]) -> tuple[Node, ...] | None:
    """The operands in the commonest case, whose result is a double too: an unknown one, and perhaps a number."""
    if type(first := inputs[0]) is not Scalar or first.node.like is not DOUBLE or not _keeps_doubles(fn):
        return None
    if len(inputs) == fn.nin == 1:
        return (first.node,)
    is_plain = len(inputs) == fn.nin == 2 and type(inputs[1]) in (float, int)
    return (first.node, _number(recording, fn, 1, inputs[1])) if is_plain else None


def _negated(recording: Recording, x: Any, dtype: np.dtype) -> Any:
    """To be added to an array of this `dtype`. An unsigned integer would wrap around in its own."""
    x = as_array(recording, x)
    return -x.astype(np.result_type(x.dtype, dtype), copy=False)


def _by_method(recording: Recording, fn: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    if method == "at" and fn in (np.add, np.subtract) and type(inputs[0]) is Array:
        array, index, value = inputs
        return indexing.accumulate(array, index, value if fn is np.add else _negated(recording, value, array.dtype))
    function = {"reduce": _REDUCTIONS, "accumulate": _ACCUMULATIONS}.get(method, {}).get(fn)
    if function is not None and len(inputs) <= 2:
        options = options | {"out": options["out"][0]} if type(options.get("out")) is tuple else options
        return recording.function(function, inputs, {"axis": 0} | options if len(inputs) == 1 else options)
    if method == "outer":
        a, b = (as_array(recording, x) for x in inputs)
        return ufunc(recording, fn, "__call__", (np.reshape(a, np.shape(a) + (1,) * np.ndim(b)), b), options)
    if method == "at":
        recording.refuse(f"calls `{fn.__name__}.at`")
    return foreign(recording, getattr(fn, method), inputs, options)


def ufunc(recording: Recording, fn: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    if method == "__call__" and not options and (nodes := _doubles(recording, fn, inputs)):
        return Scalar(recording, recording.add(op_of(fn), nodes, DOUBLE))  # type: ignore[arg-type]
    if others := [x for x in inputs if issubclass(type(x), StandIn)]:
        return max(others, key=is_unknown)._in_ufunc(recording, fn, method, inputs, options)
    if method != "__call__":
        return _by_method(recording, fn, method, inputs, options)
    if options or len(inputs) > fn.nin:
        return _with_options(recording, fn, inputs, dict(options))
    if (op := op_of(fn)) is None:
        return foreign(recording, fn, inputs, options)
    if fn is np.matmul and (found := sparse.if_mostly_zero(recording, *inputs)) is not None:
        return found
    operands = _operands(recording, fn, inputs)
    value = result(recording, op, operands, like := fn(*map(placeholder, operands)))
    if (like.dtype.kind != "f" or op in DOMAINS) and is_unknown(value):
        _check_domain(recording, op, like.dtype, inputs)
    return value


def _check_domain(recording: Recording, op: str, dtype: np.dtype, inputs: Sequence[Any]) -> None:
    """Where the rule would differ from NumPy or SciPy."""
    if (dtype.kind == "c" and op in _REAL_ONLY) or (dtype.kind in "iu" and op == "reciprocal"):
        recording.refuse(f"calls `{op}` on `{dtype}`")
    if dtype.kind in "iu" and op == "power":
        recording.require(np.all(np.greater_equal(inputs[1], 0)), ValueError)
    if op == "betainc" and is_unknown(list(inputs[:2])):
        recording.refuse("calls `betainc` with parameters that vary, in which JAX has no derivative")
    if op in DOMAINS:
        holds = np.all(DOMAINS[op](*(as_array(recording, x) for x in inputs)))
        recording.guard(node_of(recording, holds))


def _with_options(recording: Recording, fn: np.ufunc, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    out, where, dtype = options.pop("out", None), options.pop("where", True), options.pop("dtype", None)
    out = inputs[fn.nin] if len(inputs) > fn.nin else out[0] if type(out) is tuple else out
    if options or fn.nout > 1:
        recording.refuse(f"calls `{fn.__name__}` with `{next(iter(options), 'out')}`")
    operands = (
        inputs[: fn.nin] if dtype is None else [as_array(recording, x, revealed(dtype)) for x in inputs[: fn.nin]]
    )
    if where is not True:
        operands = _gated(recording, operands, where)
    found = ufunc(recording, fn, "__call__", operands, {})
    if dtype is not None and found.dtype != revealed(dtype):
        recording.refuse(f"calls `{fn.__name__}` with `dtype`")
    if where is not True:
        found = recording.function(np.where, (where, found, np.zeros((), found.dtype) if out is None else out), {})
    return into(recording, out, found)


def _gated(recording: Recording, operands: Sequence[Any], where: Any) -> list[Any]:
    """What `where` leaves out must not make a derivative NaN, as in `np.divide(a, b, where=b != 0)`."""
    return [np.where(where, x, np.ones((), x.dtype)) if type(x) in (Array, Scalar) else x for x in operands]


def into(recording: Recording, out: Any, found: Any) -> Any:
    """The `out` argument of a call."""
    if out is None:
        return found
    if type(out) is not Array:
        recording.refuse(f"writes {UNKNOWN} to a `{type(revealed(out)).__name__}`")
    if not np.can_cast(found.dtype, out.dtype, "same_kind"):
        raise TypeError(f"Cannot cast {found.dtype} to {out.dtype}.")
    out[...] = found
    return out
