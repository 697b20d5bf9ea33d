"""Reading and writing parts of a recorded array."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import masks
from .graph import ADD_AT, ASSEMBLE, DOUBLE, ELEMENT, INTEGER, READ, WRITE, Node, kind
from .operands import as_array, known, node_of, own, placeholder, recorded, result, stacked, value_of
from .templates import filled, template
from .values import UNKNOWN, Array, Recording, Scalar, StandIn, Value


def element(recording: Recording, node: Node, place: int) -> Any:
    if node.is_known:
        return node.like.flat[place]
    if node.op is INTEGER:
        return Scalar(recording, recorded(recording, INTEGER, [element(recording, node.args[0], place).node], 0))
    like = DOUBLE if (dtype := node.like.dtype) == DOUBLE.dtype else np.zeros((), dtype)[()]
    return Scalar(recording, recording.add(ELEMENT, (node,), like, place))


def as_element(recording: Recording, value: Any, dtype: np.dtype) -> Any:
    """`None` if it is no scalar."""
    if type(value) is Scalar:
        return value.copy() if value.node.like is DOUBLE and dtype == DOUBLE.dtype else value.astype(dtype)
    return dtype.type(value) if isinstance(value, int | float | np.generic) else None


def assembled(recording: Recording, array: Array, old: Node) -> Node:
    """With the elements that were written singly, as one operation."""
    places = tuple(sorted(array.written))
    elements = [array.elements[i] for i in places]
    if old.is_known and not any(type(x) is Scalar for x in elements):
        (new := old.like.copy("K")).flat[list(places)] = elements
        return known(recording, new)
    if len(places) == array.size:
        return stacked(recording, elements, array.like)
    return recorded(recording, ASSEMBLE, (old, *(node_of(recording, x) for x in elements)), array.like, places)


def _part(recording: Recording, x: Any) -> Any:
    if type(x) is slice:
        return slice(*(None if i is None else i.__index__() for i in (x.start, x.stop, x.step)))
    if type(x) in (list, tuple, range) or issubclass(type(x), StandIn):
        return (found := as_array(recording, x)).astype(found.dtype if found.size else int, copy=False)
    return own(recording, x)


def _axes_taken(x: Any) -> int:
    if x is None or x is ... or isinstance(x, bool | np.bool_):
        return 0
    return x.ndim if isinstance(x, Value) and x.dtype == bool else 1


def _require_inside(array: Value, parts: Sequence[Any]) -> None:
    """JAX would clip an index, or drop a write."""
    axis = 0
    for x in parts:
        if isinstance(x, Value) and not x.node.is_known:
            if x.dtype == bool:
                array.recording.refuse(
                    f"indexes some axes of an array with a mask that is {UNKNOWN}", "Use `np.where`."
                )
            is_inside = (x >= -array.shape[axis]) & (x < array.shape[axis])
            array.recording.require(np.all(is_inside) if x.ndim else is_inside, IndexError)
        axis += array.ndim - sum(map(_axes_taken, parts)) if x is ... else _axes_taken(x)


def _is_known_mask(x: Any) -> bool:
    return type(x) is Array and x.dtype == bool and x.ndim > 0 and x.node.is_known


def _by_places(array: Value, parts: Sequence[Any]) -> list[Any]:
    """With the places that each known mask selects. JAX can choose between places in a branch, but not masks."""
    array.like[tuple(placeholder(x.node) if isinstance(x, Value) else x for x in parts)]  # For its errors.
    places = [np.nonzero(x.node.like) if _is_known_mask(x) else [x] for x in parts]
    return [own(array.recording, x) for part in places for x in part]


def _parsed(array: Value, index: Any) -> tuple[Hashable, list[Node]]:
    """The template of an index, and the nodes of its arrays."""
    parts, nodes = [_part(array.recording, x) for x in (index if type(index) is tuple else (index,))], list[Node]()
    if any(isinstance(x, Value) and not x.node.is_known for x in parts):
        _require_inside(array, parts)
    if any(map(_is_known_mask, parts)):
        parts = _by_places(array, parts)
    return template(tuple(parts), lambda x: x.node if isinstance(x, Value) else None, nodes), nodes


class _Slice(NamedTuple):
    """How a view lies in its base. The `indices` are scalars."""

    base: Array
    arguments: Hashable
    indices: Sequence[Node]

    def read(self, node: Node) -> Node:
        like = placeholder(node)[filled(self.arguments, map(placeholder, self.indices))]
        return result(self.base.recording, READ, [node, *self.indices], like, self.arguments).node

    def write(self, node: Node) -> None:
        _update(self.base, self.arguments, self.indices, value_of(self.base.recording, node), WRITE)


def read(recording: Recording, array: Value, index: Any) -> Any:
    if masks.is_mask(array, index):
        return masks.selected(array, index)
    (arguments, nodes), node = _parsed(array, index), array.node
    like = np.asarray(node.like if node.is_known else array.like)[filled(arguments, map(placeholder, nodes))]
    value = result(recording, READ, [node, *nodes], like, arguments)
    is_view = type(value) is type(array) is Array and like.base is not None and not any(kind(x)[0] for x in nodes)
    return Array(recording, value.node, like, _Slice(array, arguments, nodes)) if is_view else value  # type: ignore[arg-type]


def _update(array: Array, arguments: Hashable, indices: Sequence[Node], value: Any, op: str) -> None:
    recording = array.recording
    assign: Any = np.ndarray.__setitem__ if op is WRITE else np.add.at
    new = node_of(recording, as_array(recording, value, array.dtype if op is WRITE else None))
    nodes, like = [array.node, new, *indices], np.array(array.node.like if array.node.is_known else array.like)
    if not np.can_cast(kind(new)[1], array.dtype, "same_kind"):
        recording.refuse(f"adds `{kind(new)[1]}` to an array of `{array.dtype}`")
    assign(like, filled(arguments, map(placeholder, indices)), placeholder(new))
    array.replace(result(recording, op, nodes, like, arguments).node)


def write(recording: Recording, array: Array, index: Any, value: Any) -> None:
    if masks.is_mask(array, index):
        return masks.write(array, index, value)
    return _update(array, *_parsed(array, index), value, WRITE)


def accumulate(array: Array, index: Any, value: Any) -> None:
    """`np.add.at`."""
    _update(array, *_parsed(array, index), value, ADD_AT)
