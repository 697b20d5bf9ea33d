"""Making nodes of what a function computes with, and values of the results."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._core.kinds import is_jax_array
from .graph import CAST, DOUBLE, FLAG, INTEGER, LITERAL, NUMBER, STACK, TRACER, WHOLE, Node, as_double, blank, kind
from .values import UNKNOWN, Array, Recording, Scalar, StandIn, Value, revealed

_SEQUENCES = list, tuple


def is_tracer(x: Any) -> bool:
    return issubclass(type(x), getattr(sys.modules.get("jax.core"), "Tracer", ()))


def is_unknown(x: Any) -> bool:
    if (cls := type(x)) in (list, tuple, dict):
        return any(map(is_unknown, x.values() if cls is dict else x))
    if issubclass(cls, Value):
        return not x.node.is_known
    return x._is_unknown if issubclass(cls, StandIn) else is_tracer(x)


def plain(x: Any, arrays: list[Array] | None = None) -> Any:
    """A known `x`, as a library's function would get it. Our arrays in it are added to `arrays`."""
    if (cls := type(x)) in _SEQUENCES:
        return cls([plain(part, arrays) for part in x])
    if cls is dict:
        return {key: plain(value, arrays) for key, value in x.items()}
    if cls is Array and arrays is not None:
        arrays.append(x)
    return x.buffer() if cls is Array else x.enumerated() if cls is Scalar else revealed(x)


def known(recording: Recording, value: Any) -> Node:
    """A zero that the code itself holds stays in sight, since it can show that two branches meet."""
    cls = type(value)
    if (cls is float and value) or (cls is np.ndarray and value.dtype.kind in "fc"):
        return Node(NUMBER, (), value)
    is_number = cls is np.ndarray or issubclass(cls, np.generic | int | float | complex)
    if not is_number or np.result_type(value).kind not in "biufc":
        recording.refuse(f"computes with a `{type(revealed(value)).__name__}` and {UNKNOWN}")
    is_zero = cls is not np.ndarray and value == 0 and 0 in recording.literals
    return Node(NUMBER if np.result_type(value).kind in "fc" and not is_zero else LITERAL, (), value)


def _traced(x: Any) -> Node:
    """A float counts as a double, as it would be in a call from SciPy. JAX's weak integer is one of Python's."""
    node, is_integer = Node(TRACER, (), x), x.weak_type and x.dtype.kind == "i" and not x.shape
    if x.dtype.kind in "biuc" and not is_integer:
        return node
    node = Node(CAST, (node,), blank(x.shape, DOUBLE.dtype), DOUBLE.dtype)
    return Node(INTEGER, (node,), WHOLE) if is_integer else node


def _of_tracer(recording: Recording, x: Any) -> Any:
    node = recording.tracers.get(id(x)) or recording.tracers.setdefault(id(x), _traced(x))
    python = {"f": float, "i": int, "c": complex}.get(x.dtype.kind) if x.weak_type else None
    if x.shape:
        return Array(recording, node, placeholder(node))
    if node.is_known:
        return python(node.like) if python else node.like
    return Scalar(recording, node, python)


def own(recording: Recording, x: Any) -> Any:
    """A plain array of NumPy's or JAX's as one of ours. Anything else stays as it is."""
    if type(x) is not np.ndarray:
        if not is_jax_array(x):
            return x
        if is_tracer(x):
            return _of_tracer(recording, x)
        x, recording.uses_jax = np.asarray(x)[()], True
    return Array(recording, known(recording, x)) if type(x) is np.ndarray and x.dtype.kind in "biufc" else x


def node_of(recording: Recording, x: Any) -> Node:
    if not isinstance(x, Value):
        x = as_array(recording, x) if type(x) in (list, tuple, range) else own(recording, x)
    return x.node if isinstance(x, Value) else known(recording, x)


def placeholder(node: Node) -> Any:
    return blank(*kind(node)) if node.op is TRACER else node.like


def recorded(recording: Recording, op: str, args: Sequence[Node], like: Any, options: Hashable = None) -> Node:
    like = np.asarray(like)
    if not like.shape and like.dtype in (float, bool):
        return recording.add(op, tuple(args), DOUBLE if like.dtype == float else FLAG, options)
    if like.dtype.kind not in "biufc":
        recording.refuse(f"makes an array of `{like.dtype}` from {UNKNOWN}")
    return recording.add(op, tuple(args), (np.zeros_like(like) if like.dtype.kind in "iu" else like)[()], options)


def value_of(recording: Recording, node: Node) -> Any:
    if np.ndim(node.like):
        return Array(recording, node)
    return node.like if node.is_known else Scalar(recording, node)


def result(recording: Recording, op: str, args: Sequence[Node], like: Any, options: Hashable = None) -> Any:
    """Of an operation that gives `like` on the placeholders of its `args`. That is its value, if they are known."""
    if all([x.is_known for x in args]):
        return own(recording, like) if np.ndim(like) else like
    return value_of(recording, recorded(recording, op, args, like, options))


def converted(recording: Recording, x: Value, dtype: np.dtype) -> Any:
    node = as_double(x.node) if dtype.kind in "fc" else x.node
    if dtype == kind(node)[1] or (dtype.kind == "O" and not node.is_known):
        return x.copy("K") if node is x.node else value_of(recording, node)
    like = np.asarray(node.like if node.is_known else x.like)
    return result(recording, CAST, [node], like.astype(dtype)[()], dtype)


def stacked(recording: Recording, parts: Sequence[Any], like: np.ndarray) -> Node:
    """Among floats an integer is one too, so that it can change."""
    is_inexact = like.dtype.kind in "fc"
    nodes = [
        x.node if type(x) is Scalar else node_of(recording, float(x) if type(x) is int and is_inexact else x)
        for x in parts
    ]
    if not is_inexact and not (like.dtype == int and any(x.op is INTEGER for x in nodes)):
        return recorded(recording, STACK, nodes, like, like.shape)
    doubles = recorded(recording, STACK, list(map(as_double, nodes)), like if is_inexact else like + 1.0, like.shape)
    return doubles if is_inexact else recorded(recording, INTEGER, [doubles], like)


def _of_parts(recording: Recording, parts: Sequence[Any]) -> Array:
    if all(type(x) is Scalar and x.node.like is DOUBLE for x in parts):
        like = np.ones(len(parts))
    else:
        parts = [x if type(x) in (Scalar, float, int) else as_array(recording, x) for x in parts]
        like = np.array([x.like if isinstance(x, Value) else x for x in parts])
    return Array(recording, stacked(recording, parts, like))


def as_array(recording: Recording, x: Any, dtype: Any = None) -> Any:
    """`np.asarray`, but it gives a scalar in place of an array with no axes."""
    dtype = None if dtype is None else np.dtype(revealed(dtype))
    if type(x) in _SEQUENCES and is_unknown(x):
        x = _of_parts(recording, x)
    elif issubclass(type(x), StandIn):
        x = x._as_array(recording)
    elif type(x) is Scalar:
        x = x.copy()
    elif not isinstance(x := own(recording, x), Value):
        x = foreign(recording, lambda x: np.array(x, dtype)[()], [x], {})
    return x if dtype is None or dtype == x.dtype else x.astype(dtype)


def _scalars_in(x: Any) -> list[Any]:
    """What is unknown in it."""
    if type(x) in (list, tuple, dict):
        return [y for part in (x.values() if type(x) is dict else x) for y in _scalars_in(part)]
    return [x] if is_unknown(x) else []


def _may_share(found: Any, buffer: np.ndarray) -> bool:
    if isinstance(found, list | tuple):
        return any(_may_share(x, buffer) for x in found)
    if isinstance(found, np.ndarray):
        return np.may_share_memory(found, buffer)
    return not isinstance(found, int | float | complex | str | bytes | np.generic | np.dtype | None)


def _owned(recording: Recording, found: Any, lent: list[Array]) -> Any:
    if type(found) in _SEQUENCES:
        return type(found)([_owned(recording, x, lent) for x in found])
    if type(value := own(recording, found)) is Array and type(found) is np.ndarray:
        value.is_lent = any(np.may_share_memory(found, x.buffer()) for x in lent)
    return value


def name_of(fn: Any) -> str:
    return getattr(fn, "__name__", None) or type(fn).__name__


def foreign(recording: Recording, fn: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """The call of a library's function that has no rule. What it returns may be a view of an argument."""
    if not all(type(x) is Scalar and x.enumerated() is not None for x in _scalars_in([*args, options])):
        others = [x for x in args if issubclass(type(x), StandIn) and not x._is_unknown]
        beside = f" and a `{type(revealed(others[0])).__name__}`" if others else ""
        recording.refuse(f"calls `{name_of(fn)}` on {UNKNOWN}{beside}")
    arrays: list[Array] = []
    found = fn(*plain(list(args), arrays), **plain(options, arrays))
    lent = [x for x in arrays if _may_share(found, x.buffer())]
    for array in lent:
        array.lend()
    return _owned(recording, found, lent)
