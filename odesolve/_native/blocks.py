"""Loops that go through a large array a block at a time. Each block is a tile."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .code import Code
from .flow import counted
from .memory import Index
from .tiles import Shape, Tile, from_registers, tile_of, to_registers
from .values import Value

NO_STATE = tile_of([], (0,))


class Span(NamedTuple):
    """`length` positions along an axis, from `start + offset`."""

    start: Value | None
    offset: int
    length: int

    def positions(self, axis: int | None = None, ndim: int = 0) -> Index:
        """The positions lie along `axis` of a tile. Without one, it is the first of them."""
        steps = np.zeros((), int) if axis is None else np.arange(self.length).reshape(-1, *[1] * (ndim - 1 - axis))
        return Index(np.asarray(self.offset + steps), None if self.start is None else tile_of([self.start], ()))


def indices(spans: Sequence[Span]) -> list[Index]:
    return [span.positions(axis, len(spans)) for axis, span in enumerate(spans)]


@functools.cache
def grid(shape: Shape) -> Sequence[Index]:
    """The positions of all elements."""
    return indices([Span(None, 0, size) for size in shape])


def block_shape(shape: Shape, room: int) -> Shape:
    """Whole trailing axes, and a part of the one before them. It has about `room` elements, a power of two."""
    sizes: list[int] = []
    for size in shape[::-1]:
        sizes.append(size if size <= 1.5 * room else 1 << (room.bit_length() - 1))
        room = max(room // max(sizes[-1], 1), 1)
    return tuple(sizes[::-1])


def fold_blocks(
    code: Code,
    shape: Shape,
    block: Shape,
    visit: Callable[[list[Span], Tile], Tile],
    state: Tile = NO_STATE,
    is_varying: bool = False,
) -> Tile:
    """Fold `visit` over the blocks of `shape`. The last along an axis may be shorter."""

    def along(spans: list[Span], state: Tile) -> Tile:
        if len(spans) == len(shape):
            return visit(spans, state)
        size, length, like = shape[len(spans)], max(block[len(spans)], 1), state.shape
        count, rest = divmod(size, length)

        def turn(start: Value, registers: list[Value]) -> list[Value]:
            new = along([*spans, Span(start, 0, length)], from_registers(code, registers, like))
            return to_registers(code, new, is_varying)

        if count > 1 and not math.prod(like):
            with code.array_loop():
                counted(code, count, length, [], turn)
        elif count > 1:
            state = from_registers(
                code, counted(code, count, length, to_registers(code, state, is_varying), turn), like
            )
        elif count:
            state = along([*spans, Span(None, 0, length)], state)
        return along([*spans, Span(None, size - rest, rest)], state) if rest else state

    return along([], state)


def for_blocks(code: Code, shape: Shape, visit: Callable[[list[Span]], object], block: Shape | None = None) -> None:
    def visited(spans: list[Span], state: Tile) -> Tile:
        visit(spans)
        return state

    fold_blocks(code, shape, block_shape(shape, 4 * code.width) if block is None else block, visited)
