"""Blocks of memory: loads and stores of tiles, and a place for each block in the kernel's scratch."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .code import Code, Extent, Mask, table_text
from .elementwise import convert
from .tiles import FEWEST_PACKED, Tile, apply, constants, each, elements_of, groups, packed, tile_of, vector_width
from .values import BOOL, I8, I64, Element, Value, constant, put, select, suffix, type_of, vector_of, widened

_CACHE_LINE = 64


class Index(NamedTuple):
    """The positions `static + dynamic` along an axis, for all elements of a tile. The two broadcast together."""

    static: np.ndarray
    dynamic: Tile | None = None

    @classmethod
    def of(cls, tile: Tile) -> "Index":
        numbers = [x.known for x in tile.flat]
        return cls(np.zeros((), int), tile) if None in numbers else cls(np.array(numbers, int).reshape(tile.shape))

    def plus(self, other: "Index | int") -> "Index":
        if not isinstance(other, Index):
            return Index(np.asarray(self.static + other), self.dynamic)
        parts = [x for x in (self.dynamic, other.dynamic) if x is not None]
        dynamic = each(Value.__add__, *parts) if len(parts) == 2 else next(iter(parts), None)
        return Index(np.asarray(self.static + other.static), dynamic)

    def times(self, factor: int) -> "Index":
        if factor == 1:
            return self
        dynamic = None if self.dynamic is None else each(lambda x: x * factor, self.dynamic)
        return Index(np.asarray(self.static * factor), dynamic)

    def as_tile(self, code: Code) -> Tile:
        static = constants(code, self.static.astype(I64))
        return static if self.dynamic is None else apply(code, Value.__add__, self.dynamic, static)


FIRST = Index(np.zeros((), int))


@dataclass(eq=False)
class Storage:
    """If it `is_varying`, each lane has its own copy of every element, side by side."""

    pointer: str
    dtype: np.dtype
    size: int
    is_scratch: bool = False
    is_varying: bool = False
    is_constant: bool = False
    mask: Mask | None = None  # Lanes outside this have nothing in it.
    first: int = 0  # The lines between which it is used.
    last: Extent | None = None
    declaration: str = ""

    @property
    def stored_dtype(self) -> np.dtype:
        return I8 if self.dtype == BOOL else self.dtype


def allocate(code: Code, dtype: np.dtype, size: int, is_varying: bool) -> Storage:
    is_varying = is_varying and code.lanes > 1
    storage = Storage(f"%{code.name()}", dtype, size, True, is_varying, mask=code.mask, first=len(code.lines))
    code.storages.append(storage)
    return storage


def table(code: Code, numbers: np.ndarray) -> Storage:
    name = f"@{code.name()}"
    return Storage(name, numbers.dtype, numbers.size, is_constant=True, declaration=table_text(name, numbers.tobytes()))


def touch(code: Code, storage: Storage) -> None:
    """What was there before a loop began is needed until the loop ends."""
    now = Extent(len(code.lines), len(code.lines))
    storage.last = next((loop for loop in code.loops if loop.start >= storage.first), now)


def place_in_scratch(code: Code, storages: Iterable[Storage]) -> int:
    """Define their pointers, so that those in use at once do not overlap. Return the bytes that they need."""
    taken: list[tuple[int, int, int]] = []
    total = 0
    for storage in storages:
        if storage.last is None:
            continue
        size = storage.size * storage.dtype.itemsize * (code.lanes if storage.is_varying else 1)
        size, offset = _CACHE_LINE * math.ceil(size / _CACHE_LINE), 0
        taken = sorted(x for x in taken if x[2] >= storage.first)
        for start, end, _ in taken:
            if offset + size > start:
                offset = max(offset, end)
        taken.append((offset, offset + size, storage.last.end))
        code.prelude.append(f"{storage.pointer} = getelementptr i8, ptr %scratch, i64 {offset}")
        total = max(total, offset + size)
    return total


def lane_numbers(code: Code) -> Value:
    return vector_of([constant(code, I64, i) for i in range(code.lanes)])


def pointer_to(code: Code, storage: Storage, static: int, dynamic: Value | None) -> str:
    """A vector of pointers, if `dynamic` differs between lanes."""
    if storage.declaration:
        code.declare(storage.declaration)
    scalar, pointer = type_of(storage.stored_dtype), storage.pointer
    element = f"[{code.lanes} x {scalar}]" if storage.is_varying else scalar
    if dynamic is not None and dynamic.width == 1:
        pointer = code.shared(f"getelementptr {element}, ptr {pointer}, {dynamic.typed}")
    if static:
        pointer = code.shared(f"getelementptr {element}, ptr {pointer}, i64 {static}")
    if dynamic is None or dynamic.width == 1:
        return f"ptr {pointer}"
    offsets = dynamic * code.lanes + lane_numbers(code) if storage.is_varying else dynamic
    return f"<{code.lanes} x ptr> " + code.shared(f"getelementptr {scalar}, ptr {pointer}, {offsets.typed}")


def _masked(code: Code, verb: str, pointer: str, value: Value, flags: Value) -> str:
    """The call of one of LLVM's masked loads and stores. A load takes `value` for the idle lanes."""
    pointer_type, flags = pointer.rpartition(" ")[0], widened(flags, value.width)
    name = f"@llvm.masked.{verb}.{suffix(value.dtype, value.width)}.{f'v{value.width}' * (pointer_type != 'ptr')}p0"
    arguments = [(pointer_type, pointer), ("i32", "i32 1"), (flags.type, flags.typed)]
    arguments.insert(3 if verb in ("load", "gather") else 0, (value.type, value.typed))
    result, (types, texts) = value.type if verb in ("load", "gather") else "void", zip(*arguments, strict=True)
    code.declare(f"declare {result} {name}({', '.join(types)})")
    return f"call {result} {name}({', '.join(texts)})"


def leading(code: Code, count: int, width: int) -> Value:
    return vector_of([constant(code, BOOL, i < count) for i in range(width)])


def load_vector(
    code: Code, storage: Storage, static: int, dynamic: Value | None, count: int = 1, width: int = 0
) -> Value:
    """So many adjacent elements, in a vector that is `width` long if that is given."""
    pointer, dtype = pointer_to(code, storage, static, dynamic), storage.stored_dtype
    is_gather = dynamic is not None and dynamic.width > 1
    width = code.lanes if is_gather or storage.is_varying else width or vector_width(count)
    if is_gather or 1 < count < width:
        flags = constant(code, BOOL, True) if is_gather else leading(code, count, width)
        text = _masked(
            code, "gather" if is_gather else "load", pointer, widened(constant(code, dtype, 0), width), flags
        )
    else:
        text = f"load {type_of(dtype, width)}, {pointer}, align {dtype.itemsize}"
        text += ", !invariant.load !{}" * storage.is_constant
    value = put(code, text, dtype, width) if storage.is_constant else Value(code, code.define(text), dtype, width)
    return convert(value, storage.dtype)


def store_vector(
    code: Code, storage: Storage, static: int, dynamic: Value | None, value: Value, count: int = 1
) -> None:
    flags = None if code.mask is None or storage.mask is code.mask else code.mask.flags
    is_scatter = dynamic is not None and dynamic.width > 1
    if flags is not None and storage.is_varying and not is_scatter:
        value = select(flags, value, load_vector(code, storage, static, dynamic))
    width = code.lanes if is_scatter or storage.is_varying else max(vector_width(count), value.width)
    pointer, value = pointer_to(code, storage, static, dynamic), widened(convert(value, storage.stored_dtype), width)
    if is_scatter:
        code.do(_masked(code, "scatter", pointer, value, code.mask.flags if code.mask else constant(code, BOOL, True)))
    elif count < width and not storage.is_varying:
        code.do(_masked(code, "store", pointer, value, leading(code, count, width)))
    else:
        code.do(f"store {value.typed}, {pointer}, align {value.dtype.itemsize}")


def _places(address: Index, *shapes: tuple[int, ...]) -> tuple[tuple[int, ...], list[tuple[int, Value | None]]]:
    dynamic = np.full((), None) if address.dynamic is None else address.dynamic
    shape = np.broadcast_shapes(address.static.shape, dynamic.shape, *shapes)
    parts = (np.broadcast_to(x, shape).ravel().tolist() for x in (address.static, dynamic))
    return shape, list(zip(*parts, strict=True))


def _are_adjacent(places: list[tuple[int, Value | None]]) -> bool:
    first, dynamic = places[0]
    return len(places) > 1 and places == [(first + i, dynamic) for i in range(len(places))]


def load(code: Code, storage: Storage, address: Index) -> Tile:
    shape, places = _places(address)
    found: dict[tuple[int, Value | None], Value] = {}
    for group in groups(shape, code.width_of(storage.dtype)) if len(places) >= FEWEST_PACKED else ():
        if _are_adjacent(run := places[group]):
            found.update(zip(run, elements_of(load_vector(code, storage, *run[0], len(run)), len(run)), strict=True))
    for place in places:
        if place not in found:
            found[place] = load_vector(code, storage, *place)
    touch(code, storage)
    return tile_of([found[place] for place in places], shape)


def store(code: Code, storage: Storage, address: Index, tile: Tile) -> None:
    shape, places = _places(address, tile.shape)
    elements = np.broadcast_to(tile, shape).ravel().tolist()
    for group in groups(shape, code.width_of(storage.dtype)):
        run, values = places[group], elements[group]
        if _are_adjacent(run) and (len(places) >= FEWEST_PACKED or isinstance(values[0], Element)):
            store_vector(code, storage, *run[0], packed(values), len(run))
        else:
            for place, value in zip(run, values, strict=True):
                store_vector(code, storage, *place, value)
    touch(code, storage)
