"""Small arrays in registers. A tile is a NumPy array of values, so moving its elements about costs nothing.

An operation gathers neighbouring elements into SIMD vectors, by shuffles if they are not already so.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .code import Code
from .values import Element, Value, Zero, constant, inserted, like, shuffle, vector_of, widened

Tile = np.ndarray
Shape = tuple[int, ...]

# Fewer scalars gain less from a vector than it takes to gather them.
FEWEST_PACKED = 5


def tile_of(elements: Sequence[Any], shape: Shape) -> Tile:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def constants(code: Code, numbers: np.ndarray) -> Tile:
    return tile_of([constant(code, numbers.dtype, x) for x in numbers.ravel().tolist()], numbers.shape)


def each(fn: Callable[..., Value], *tiles: Tile) -> Tile:
    """One element at a time."""
    shape, columns = _columns(tiles)
    return tile_of(list(map(fn, *columns)), shape)


def _columns(tiles: Sequence[Tile]) -> tuple[Shape, list[list[Value]]]:
    shape = tiles[0].shape
    if any(x.shape != shape for x in tiles):
        shape = np.broadcast_shapes(*(x.shape for x in tiles))
    size = math.prod(shape)
    return shape, [
        x.ravel().tolist() * (size // x.size) if x.size in (1, size) else np.broadcast_to(x, shape).ravel().tolist()
        for x in tiles
    ]


@functools.cache
def groups(shape: Shape, width: int) -> tuple[slice, ...]:
    """The flat elements that share a vector. Rows begin new ones, unless that leaves too many places idle."""
    row = 1
    for size in shape[::-1]:
        row *= size
        if row >= 0.75 * width * math.ceil(row / width):
            break
    starts = range(0, math.prod(shape), max(row, 1))
    return tuple(slice(start + i, start + min(i + width, row)) for start in starts for i in range(0, row, width))


def vector_width(count: int) -> int:
    return 1 << (count - 1).bit_length()


def elements_of(vector: Value, count: int) -> list[Value]:
    if vector.width == 1:
        return [vector] * count
    if (elements := vector.code.constants.get((vector, count))) is None:
        elements = vector.code.constants[vector, count] = [Element(vector, i) for i in range(count)]
    return elements


def packed(elements: Sequence[Value]) -> Value:
    """A vector that begins with them, or the one value that they all are."""
    first, key = elements[0], tuple(elements)
    if elements.count(first) == len(elements):
        return first
    if (vector := first.code.known.get(key)) is None:
        vector = first.code.known[key] = _gathered(elements, vector_width(len(elements)))
    return vector


def _gathered(elements: Sequence[Value], width: int) -> Value:
    sources: dict[Value, dict[int, int]] = {}
    for i, x in enumerate(elements):
        if isinstance(x, Element):
            sources.setdefault(x.vector, {})[i] = x.place
    vector = None
    if not sources or any(x.known is not None for x in elements):
        zero = like(elements[0], 0)
        vector = vector_of([zero if x.known is None else x for x in elements] + [zero] * (width - len(elements)))
    for source, places in sources.items():
        if source.width != width or any(i != place for i, place in places.items()):
            source = shuffle(source, None, [places.get(i, min(places.values())) for i in range(width)])
        vector = shuffle(vector, source, [i + width * (i in places) for i in range(width)]) if vector else source
    assert vector is not None
    for i, x in enumerate(elements):
        if x.known is None and not isinstance(x, Element):
            vector = inserted(vector, x, i)
    return vector


def _is_sparse(elements: list[Value]) -> bool:
    return 2 * list(map(type, elements)).count(Zero) > len(elements)


def _pays_to_pack(columns: list[list[Value]], size: int, adds: bool) -> bool:
    """Not if most of the work folds away, or if a few scalars would have to be gathered."""
    count = len(columns[0])
    if None not in (x.known for column in columns for x in column):
        return False
    if adds and any(count <= 2 * [x.known for x in column].count(0) < 2 * count for column in columns):
        return False
    if size >= FEWEST_PACKED:
        return count > 1
    scalars = ({x for x in column if x.known is None and not isinstance(x, Element)} for column in columns)
    return count > 1 and all(len(x) <= 1 for x in scalars) and any(isinstance(x[-1], Element) for x in columns)


def apply(code: Code, fn: Callable[..., Value], *tiles: Tile, adds: bool = False) -> Tile:
    """`fn` on all elements, in vectors where that pays. It `adds` if zeros among the operands fold away."""
    shape, columns = _columns(tiles)
    if code.width == 1 or len(columns[0]) <= 1 or _is_sparse(columns[0]) or _is_sparse(columns[-1]):
        return tile_of(list(map(fn, *columns)), shape)
    results: list[Value] = []
    for group in groups(shape, code.width_of(columns[-1][0].dtype)):
        parts = [column[group] for column in columns]
        if _pays_to_pack(parts, len(columns[0]), adds):
            results += elements_of(fn(*map(packed, parts)), len(parts[0]))
        else:
            results += map(fn, *parts)
    return tile_of(results, shape)


def reduced(code: Code, combine: Callable[[Value, Value], Value], tile: Tile) -> Tile:
    """Along the last axis, by halves."""
    while (size := tile.shape[-1]) > 1:
        half = vector_width(size) // 2
        joined = apply(code, combine, tile[..., : size - half], tile[..., half:], adds=True)
        tile = np.concatenate([joined, tile[..., size - half : half]], axis=-1)
    return tile[..., 0]


def _carried_groups(code: Code, shape: Shape, dtype: np.dtype) -> Sequence[slice]:
    size = math.prod(shape)
    return groups(shape, code.width_of(dtype)) if size >= FEWEST_PACKED else [slice(i, i + 1) for i in range(size)]


def to_registers(code: Code, tile: Tile, is_varying: bool) -> list[Value]:
    """The form in which a tile passes from one block to another. It `is_varying` if it differs between lanes."""
    elements = tile.ravel().tolist()
    if code.width == 1 or not elements:
        return [widened(x, code.lanes if is_varying else 1) for x in elements]
    return [
        widened(packed(elements[x]), vector_width(x.stop - x.start))
        for x in _carried_groups(code, tile.shape, elements[0].dtype)
    ]


def from_registers(code: Code, registers: list[Value], shape: Shape) -> Tile:
    """It takes its own from the front of the list."""
    if code.width == 1 or 0 in shape:
        return tile_of([registers.pop(0) for _ in range(math.prod(shape))], shape)
    counts = [group.stop - group.start for group in _carried_groups(code, shape, registers[0].dtype)]
    return tile_of([x for count in counts for x in elements_of(registers.pop(0), count)], shape)
