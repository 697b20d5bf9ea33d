"""The three forms of an array: a tile in registers, a block of memory, or a formula for any part of it.

A formula is not evaluated until its reader asks for a block, so the operations on a large array share one loop.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .blocks import block_shape, for_blocks, grid, indices
from .code import Code
from .memory import FIRST, Index, Storage, allocate, load, store, table
from .tiles import FEWEST_PACKED, Shape, Tile, apply, each, tile_of, vector_width
from .values import Value, equal, select

Place = Sequence[Index]
# Among so few positions, choosing in registers is quicker than going through memory.
MOST_CHOICES = 8
_LONG_FORMULA = 4


@dataclass(frozen=True, eq=False)
class Stored:
    """In row-major order. A part of a complex number or of a key lies at `offset` in each pair."""

    storage: Storage
    shape: Shape
    tile: Tile | None = None  # A copy in registers.
    stride: int = 1
    offset: int = 0

    def address(self, place: Place) -> Index:
        address, stride = FIRST.plus(self.offset), self.stride
        for index, size in zip(place[::-1], self.shape[::-1], strict=True):
            address, stride = address.plus(index.times(stride)), stride * size
        return address


@dataclass(frozen=True, eq=False)
class Formula:
    shape: Shape
    dtype: np.dtype
    is_varying: bool
    evaluate: Callable[[Place], Tile]
    reads: frozenset[Storage] = frozenset()
    moves: frozenset[Storage] = frozenset()  # Those that it reads elsewhere than at the place that is asked for.
    depth: int = 0  # Of its arithmetic. At 0 it is only a view.
    minor: int = -1  # The axis along which it is quickest to read.
    scalar: Value | None = None  # What it is filled with, if anything.
    is_unset: bool = False  # Whether its values do not matter.
    source: tuple[Storage, Callable[[Place], Index]] | None = None  # If it is a view, where each element lies.
    run: int = 1  # See `run_length`.


Array = Tile | Stored | Formula


def reads(*arrays: Array) -> frozenset[Storage]:
    parts = ({x.storage} if isinstance(x, Stored) else x.reads for x in arrays if not isinstance(x, np.ndarray))
    return frozenset().union(*parts)


def moves(*arrays: Array) -> frozenset[Storage]:
    return frozenset().union(*(x.moves for x in arrays if isinstance(x, Formula)))


def depth(x: Array) -> int:
    return x.depth if isinstance(x, Formula) else 0


def minor_axis(x: Array) -> int:
    if isinstance(x, Formula) and x.minor >= 0:
        return x.minor
    return max((axis for axis, size in enumerate(x.shape) if size > 1), default=len(x.shape) - 1)


def strides_of(address: Callable[[Place], Index], ndim: int) -> list[int]:
    """Of an affine `address`."""
    start = address([FIRST] * ndim).static
    return [int(address([FIRST.plus(i) for i in step]).static - start) for step in np.eye(ndim, dtype=int).tolist()]


def _evenly_spaced(shape: Shape, address: Callable[[Place], Index]) -> int:
    """How many elements at the end of the shape lie at equal distances."""
    axes = [(size, stride) for size, stride in zip(shape, strides_of(address, len(shape)), strict=True) if size > 1]
    count = 1
    for size, stride in axes[::-1]:
        if stride != count * axes[-1][1]:
            break
        count *= size
    return count


def run_length(x: Array) -> int:
    """The size of the last axes that can be gone through as one, by an index that runs on past the last long axis."""
    if isinstance(x, np.ndarray):
        return 1
    if isinstance(x, Stored) or x.scalar is not None:
        return math.prod(x.shape)
    return x.run if x.source is None else _evenly_spaced(x.shape, x.source[1])


def _merged(shape: Shape, run: int) -> Shape:
    """With the axes of a `run` taken as one."""
    axes = [axis for axis, size in enumerate(shape) if size > 1 and math.prod(shape[axis:]) <= run]
    return tuple(size if axis not in axes else run if axis == axes[-1] else 1 for axis, size in enumerate(shape))


def at(code: Code, x: Array, place: Place) -> Tile:
    """The elements at `place`, which must lie inside or in a run. The result broadcasts to the shape of the indices."""
    if isinstance(x, Formula):
        return x.evaluate(place)
    tile = x.tile if isinstance(x, Stored) else x
    moving = [axis for axis, index in enumerate(place) if index.dynamic is not None and x.shape[axis] > 1]
    if tile is not None and not moving:
        fixed = [index.static if size > 1 else 0 * index.static for index, size in zip(place, x.shape, strict=True)]
        found = tile.flat[x.address(list(map(Index, fixed))).static] if isinstance(x, Stored) else tile[*fixed]
        return found if isinstance(found, np.ndarray) else tile_of([found], ())
    if isinstance(x, Stored):
        return load(code, x.storage, x.address(place))
    choices, count = math.prod(x.shape[axis] for axis in moving), math.prod(index.static.size for index in place)
    count *= max(place[axis].dynamic.size for axis in moving)  # type: ignore[union-attr]
    if choices > MOST_CHOICES or choices * count > 4 * MOST_CHOICES * code.width:
        return at(code, addressable(code, x), place)
    return _chosen(code, x, place, moving[0])


def _chosen(code: Code, tile: Tile, place: Place, axis: int) -> Tile:
    position = place[axis].as_tile(code)
    first, *others = (
        at(code, tile, [*place[:axis], FIRST.plus(i), *place[axis + 1 :]]) for i in range(tile.shape[axis])
    )
    for i, other in enumerate(others, 1):
        first = apply(code, select, each(lambda x, i=i: equal(x, i), position), other, first)
    return first


def spread(tile: Tile, shape: Shape) -> Tile:
    return tile if tile.shape == shape else np.broadcast_to(tile, shape)


def whole(code: Code, x: Array) -> Tile:
    return x if isinstance(x, np.ndarray) else spread(at(code, x, grid(x.shape)), x.shape)


def visit_parts(code: Code, x: Array, visit: Callable[[Place, Tile], object], run: int = 1) -> None:
    if not isinstance(x, np.ndarray):
        shape = _merged(x.shape, run)
        # The processor overlaps the turns of a long formula by itself. But a block must be large enough to be packed.
        room = code.width * (4 if depth(x) < _LONG_FORMULA else 1)
        block = block_shape(shape, room if code.width == 1 else max(room, vector_width(FEWEST_PACKED)))
        outer, code.is_in_array = code.is_in_array, True
        for_blocks(code, shape, lambda spans: visit(place := indices(spans), at(code, x, place)), block)
        code.is_in_array = outer
    elif x.size:
        visit(grid(x.shape), x)


def write(code: Code, target: Stored, x: Array, placed: Callable[[Place], Place] = lambda place: place) -> None:
    """Put each element of `x` where it is `placed`, which is affine."""

    def address(place: Place) -> Index:
        return target.address(placed(place))

    if not (isinstance(x, Formula) and x.is_unset):
        run = min(run_length(x), _evenly_spaced(x.shape, address)) if len(x.shape) > 1 else 1
        visit_parts(code, x, lambda place, tile: store(code, target.storage, address(place), tile), run)


def empty(code: Code, shape: Shape, dtype: np.dtype, is_varying: bool) -> Stored:
    return Stored(allocate(code, dtype, math.prod(shape), is_varying), shape)


def filled(shape: Shape, scalar: Tile, is_unset: bool = False) -> Formula:
    value = scalar.flat[0]
    return Formula(shape, value.dtype, value.width > 1, lambda _: tile_of([value], ()), scalar=value, is_unset=is_unset)


def scalar_of(x: Array) -> Value | None:
    """The value of every element, if that is plain."""
    if isinstance(x, np.ndarray):
        return x.item() if x.size == 1 else None
    return x.scalar if isinstance(x, Formula) else None


def in_memory(code: Code, x: Array) -> Stored:
    if isinstance(x, Stored):
        return x
    if isinstance(x, Formula):
        write(code, stored := empty(code, x.shape, x.dtype, x.is_varying), x)
        return stored
    elements = x.ravel().tolist()
    if not elements:
        return empty(code, x.shape, np.dtype(np.uint8), False)
    if all(value.known is not None for value in elements):
        return Stored(table(code, np.array([value.known for value in elements], elements[0].dtype)), x.shape, x)
    write(code, stored := empty(code, x.shape, elements[0].dtype, any(value.width > 1 for value in elements)), x)
    return Stored(stored.storage, x.shape, x)


def addressable(code: Code, x: Array) -> Array:
    """In a form that a loop can read."""
    if not isinstance(x, np.ndarray) or not x.size:
        return x
    first = x.flat[0]
    return filled(x.shape, x) if all(value is first for value in x.flat) else in_memory(code, x)


def computed(code: Code, x: Array) -> Array:
    """In a form that can be read many times."""
    return in_memory(code, x) if depth(x) else x
