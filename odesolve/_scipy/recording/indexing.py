"""Reading and writing parts of a recorded array."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import constructors, masks, operations, values
from .calls import filled, template
from .graph import DOUBLE, Node, kind
from .paths import Recording


def flat_place(shape: tuple[int, ...], index: Any) -> int | None:
    """Of the one element that `index` names, if it does and is inside."""
    if type(index) is int and len(shape) == 1:
        return index % shape[0] if -shape[0] <= index < shape[0] else None
    place, parts = 0, index if type(index) is tuple else (index,)
    for i, size in zip(parts, shape, strict=False):
        if not (type(i) is int or isinstance(i, np.integer)) or not -size <= i < size:
            return None
        place = place * size + int(i) % size
    return place if len(parts) == len(shape) > 0 else None


def _element(place: int, x: Array) -> Array:
    return lax.index_in_dim(x if x.ndim == 1 else jnp.ravel(x), place, keepdims=False)


def element(recording: Recording, node: Node, place: int) -> Any:
    if node.is_known:
        return node.like.flat[place]
    like = DOUBLE if (dtype := node.like.dtype) == DOUBLE.dtype else np.zeros((), dtype)[()]
    return values.Scalar(recording, recording.add(_element, (node,), like, place))


def as_element(value: Any, dtype: np.dtype) -> Any:
    """`None` if it is no scalar."""
    if type(value) is values.Scalar:
        return value.copy() if value.node.like is DOUBLE and dtype == DOUBLE.dtype else value.astype(dtype)
    return dtype.type(value) if isinstance(value, int | float | np.generic) else None


def _assembled(places: tuple[int, ...], x: Array, *elements: Any) -> Array:
    return _at_places(x := jnp.asarray(x), np.array(places), jnp.array(elements, x.dtype))


def assembled(array: "values.Array", old: Node) -> Node:
    """With the elements that were written singly, as one operation."""
    recording, places = array.recording, tuple(sorted(array.written))
    elements = [array.elements[i] for i in places]
    if old.is_known and not any(type(x) is values.Scalar for x in elements):
        (new := old.like.copy("K")).flat[list(places)] = elements
        return operations.known(recording, new)
    if len(places) == array.size:
        return constructors.stacked(recording, elements, array.like)
    nodes = (old, *(operations.node_of(recording, x) for x in elements))
    return operations.recorded(recording, _assembled, nodes, array.like, places)


def is_basic(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    return all(x is None or x is ... or isinstance(x, slice | int | np.integer) for x in parts)


def _parsed(recording: Recording, index: Any) -> tuple[Hashable, list[Node]]:
    def operand(x: Any) -> Node | None:
        return operations.node_of(recording, x) if isinstance(x, values.Value | np.ndarray) else None

    def part(x: Any) -> Any:
        if type(x) is slice:
            return slice(*(None if i is None else i.__index__() for i in (x.start, x.stop, x.step)))
        return constructors.array(recording, x) if type(x) in (list, tuple, range) else operations.own(recording, x)

    nodes: list[Node] = []
    arguments = template(tuple(map(part, index if type(index) is tuple else (index,))), operand, nodes)
    if any(not x.is_known and kind(x)[1].kind == "b" for x in nodes):
        recording.refuse("indexes some axes of an array with a mask that depends on `t` or `y`")
    return arguments, nodes


def _are_static(indices: tuple[Any, ...]) -> bool:
    return all(isinstance(i, int | np.ndarray) for i in indices)


def _read(index: Hashable, x: Any, *indices: Any) -> Array:
    """Where NumPy would raise, it gives NaN."""
    x, index = jnp.asarray(x), filled(index, indices)
    return x[index] if _are_static(indices) else x.at[index].get(mode="fill")


class _Slice(NamedTuple):
    base: "values.Array"
    index: Any
    arguments: Hashable

    def read(self, node: Node) -> Node:
        like = operations.placeholder(node)[self.index]
        return operations.result(self.base.recording, _read, [node], like, self.arguments).node

    def write(self, node: Node) -> None:
        write(self.base, self.index, operations.value_of(self.base.recording, node))


def _require_inside(array: "values.Value", index: Any) -> None:
    if not isinstance(index, values.Value):
        array.recording.refuse("could catch the error of an index that depends on `t` or `y`, beside other indices")
    if np.any((index < -array.shape[0]) | (index >= array.shape[0])):
        raise IndexError


def read(array: "values.Value", index: Any) -> Any:
    if masks.is_mask(array, index):
        return masks.selected(array, index)
    recording, (arguments, nodes), node = array.recording, _parsed(array.recording, index), array.node
    like = np.asarray(node.like if node.is_known else array.like)[filled(arguments, map(operations.placeholder, nodes))]
    if not all(x.is_known for x in nodes):
        recording.may_raise = True
        if recording.catches:
            _require_inside(array, index)
    value = operations.result(recording, _read, [node, *nodes], like, arguments)
    if nodes or type(value) is not values.Array or type(array) is not values.Array:
        return value
    return values.Array(recording, value.node, like, _Slice(array, index, arguments))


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


def _written(index: Hashable, x: Any, new: Any, *indices: Any) -> Array:
    x, new = jnp.asarray(x), jnp.asarray(new, jnp.result_type(x))
    if not _are_static(indices):
        return (places := x.at[filled(index, indices)]).set(_whole(places.get().shape, new))
    places = np.asarray(np.arange(x.size).reshape(x.shape)[filled(index, indices)])
    return _at_places(x, places.ravel(), _whole(places.shape, new).ravel()) if places.size else x


def _added(index: Hashable, x: Any, new: Any, *indices: Any) -> Array:
    return jnp.asarray(x).at[filled(index, indices)].add(new)


def _update(array: "values.Array", index: Any, value: Any, op: Any, assign: Any) -> None:
    recording, (arguments, indices) = array.recording, _parsed(array.recording, index)
    new = operations.node_of(recording, constructors.array(recording, value, array.dtype))
    nodes, like = [array.node, new, *indices], np.array(array.node.like if array.node.is_known else array.like)
    assign(like, filled(arguments, map(operations.placeholder, indices)), operations.placeholder(new))
    array.replace(operations.result(recording, op, nodes, like, arguments).node)


def write(array: "values.Array", index: Any, value: Any) -> None:
    if masks.is_mask(array, index):
        return masks.write(array, index, value)
    return _update(array, index, value, _written, np.ndarray.__setitem__)


def accumulate(array: "values.Array", index: Any, value: Any) -> None:
    """`np.add.at`."""
    _update(array, index, value, _added, np.add.at)
