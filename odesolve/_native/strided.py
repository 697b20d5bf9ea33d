"""Routines on strided memory. Each is a function of its own, compiled once however often a kernel calls it.

Here the lanes of a batch are one more axis, which lies last in memory.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .arrays import Array, Formula, empty, in_memory, strides_of
from .blocks import Span, for_blocks
from .code import Code
from .memory import FIRST, Storage, allocate, load_vector, pointer_to, store_vector, touch
from .tiles import vector_width
from .values import Value, like, shuffle, widened

LANE = "lane"
Label = Hashable


class Strided(NamedTuple):
    """An array whose axes have labels. It is the same all along an axis that has no stride."""

    storage: Storage
    pointer: str
    strides: Mapping[Label, int]


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # In each operand of a routine. It writes the first.


def strided(code: Code, x: Array, labels: Sequence[Label]) -> Strided:
    """A view is not copied, unless each lane has its own place in it."""
    source = x.source if isinstance(x, Formula) else None
    storage, address = source or ((stored := in_memory(code, x)).storage, stored.address)
    start = address([FIRST] * len(labels))
    offset = None if start.dynamic is None else start.dynamic.item()
    if offset is not None and offset.width > 1:
        return strided(code, in_memory(code, x), labels)
    lanes, steps = code.lanes if storage.is_varying else 1, strides_of(address, len(labels))
    strides = {LANE: int(lanes > 1)} | {label: lanes * step for label, step in zip(labels, steps, strict=True)}
    return Strided(storage, pointer_to(code, storage, int(start.static), offset), strides)


def axes_of(sizes: Mapping[Label, int], *operands: Strided) -> dict[Label, Axis]:
    return {x: Axis(size, tuple(y.strides.get(x, 0) for y in operands)) for x, size in sizes.items() if size > 1}


def like_but_last(code: Code, x: Strided, sizes: Mapping[Label, int], last: Label) -> Strided:
    """Room for the elements of `x`, in which they are adjacent along the axis `last`."""
    strides, size = {}, 1
    for label in sorted(sizes, key=lambda label: (label != last, abs(x.strides.get(label, 0)))):
        if x.strides.get(label):
            strides[label], size = size, size * sizes[label]
    storage = allocate(code, x.storage.dtype, size, False)
    return Strided(storage, f"ptr {storage.pointer}", strides)


class Routine:
    """The text of a function that goes through its operands' `axes` in vectors of `width` elements."""

    def __init__(self, outer: Code, dtype: np.dtype, axes: Sequence[Axis], width: int) -> None:
        self.code, self.axes, self.width = Code(width, 1, 0, outer.target), axes, width
        self.code.declarations = outer.declarations
        self._operands = [Storage(f"%x{i}", dtype, 0) for i in range(len(axes[0].strides))]

    def _place(self, operand: int, spans: Sequence[Span]) -> tuple[Storage, int, Value | None]:
        strides = [axis.strides[operand] for axis in self.axes]
        moving = [x.start * stride for x, stride in zip(spans, strides, strict=False) if x.start and stride]
        static = sum(x.offset * stride for x, stride in zip(spans, strides, strict=False))
        return self._operands[operand], static, sum(moving[1:], moving[0]) if moving else None

    def load(self, operand: int, spans: Sequence[Span], count: int) -> Value:
        """So many adjacent elements from the start of the `spans`, and then zeros. One gives a scalar."""
        return load_vector(self.code, *self._place(operand, spans), count, self.width if count > 1 else 1)

    def store(self, spans: Sequence[Span], value: Value, count: int, adds: bool) -> None:
        store_vector(self.code, *self._place(0, spans), value + self.load(0, spans, count) if adds else value, count)

    def text(self, name: str) -> str:
        parameters = ", ".join(f"ptr noalias {x.pointer}" for x in self._operands)
        return "\n".join([f"define internal void {name}({parameters}) #0 {{", "start:", *self.code.lines, "ret void }"])


def defined(code: Code, make: Callable[..., Routine], *description: Hashable) -> str:
    """The name of the routine `make(code, *description)`."""
    if (name := code.constants.get(key := (make, *description))) is None:
        name = code.constants[key] = f"@routine.{code.name()}"
        code.functions[name] = make(code, *description).text(name)
    return name


def run(code: Code, call: str, operands: Sequence[Strided], *others: str) -> None:
    code.do(f"call void {call}({', '.join([*(x.pointer for x in operands), *others])})")
    for x in operands:
        touch(code, x.storage)


def moved(spans: Sequence[Span], steps: Mapping[int, int]) -> list[Span]:
    return [x._replace(offset=x.offset + steps.get(i, 0)) for i, x in enumerate(spans)]


def _transposed(rows: list[Value]) -> list[Value]:
    """Of a square, by as many perfect shuffles as its side has bits."""
    half = len(rows) // 2
    orders = [[i // 2 + start + len(rows) * (i % 2) for i in range(len(rows))] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [shuffle(a, b, order) for a, b in zip(rows[:half], rows[half:], strict=True) for order in orders]
    return rows


def _transposing(code: Code, dtype: np.dtype, axes: Sequence[Axis], adds: bool) -> Routine:
    """The source is adjacent along the last axis but one, and the target along the last."""
    width = min(code.target.vector_bytes // dtype.itemsize, vector_width(max(x.size for x in axes[-2:])))
    routine, last = Routine(code, dtype, axes, width), len(axes) - 1

    def square(spans: list[Span]) -> None:
        across, along = (x.length for x in spans[-2:])
        rows = [widened(routine.load(1, moved(spans, {last: i}), across), width) for i in range(along)]
        rows += [widened(like(rows[0], 0), width)] * (width - along)
        for i, row in enumerate(_transposed(rows)[:across]):
            routine.store(moved(spans, {last - 1: i}), row, along, adds)

    for_blocks(routine.code, tuple(x.size for x in axes), square, (*[1] * (last - 1), width, width))
    return routine


def adjacent_axis(x: Strided, sizes: Mapping[Label, int]) -> Label | None:
    return next((label for label, size in sizes.items() if size > 1 and x.strides.get(label) == 1), None)


def transpose(code: Code, target: Strided, x: Strided, sizes: Mapping[Label, int], adds: bool = False) -> None:
    """Copy `x`, or add it. The two are adjacent along different axes."""
    axes = {label: axis for label, axis in axes_of(sizes, target, x).items() if any(axis.strides)}
    last = [axes.pop(adjacent_axis(y, sizes)) for y in (x, target)]
    run(code, defined(code, _transposing, x.storage.dtype, (*axes.values(), *last), adds), [target, x])


def is_invariant(code: Code, x: Strided) -> bool:
    """Whether it is an argument of the kernel that a loop reads again and again."""
    return bool(code.loops) and x.storage.is_constant and x.pointer == f"ptr {x.storage.pointer}"


def transposed(code: Code, x: Strided, sizes: Mapping[Label, int], last: Label) -> Strided:
    """A copy whose elements are adjacent along the axis `last`. An invariant is copied once, as the kernel begins."""
    copy = like_but_last(code, x, sizes, last)
    if not is_invariant(code, x):
        transpose(code, copy, x, sizes)
        return copy
    key = x.pointer, frozenset(axis for axis in axes_of(sizes, copy, x).values() if any(axis.strides))
    if key not in code.constants:
        code.constants[key], copy.storage.first = copy.storage, 0
        code.storages.insert(0, code.storages.pop())
        transpose(code, copy, x, sizes)
        code.preparations.append(code.lines.pop())
    return Strided(code.constants[key], f"ptr {code.constants[key].pointer}", copy.strides)


def straightened(code: Code, x: Array) -> Array:
    """A view that lies across its source's rows is copied in squares, and not read element by element."""
    if not (isinstance(x, Formula) and x.source and code.lanes == 1 and x.dtype.kind == "f"):
        return x
    sizes: dict[Label, int] = {axis: size for axis, size in enumerate(x.shape) if size > 1}
    source = strided(code, x, range(len(x.shape)))
    across, along = adjacent_axis(source, sizes), next(reversed(sizes), None)
    if across in (None, along) or min(sizes[across], sizes[along]) < 4 or 0 in map(source.strides.get, sizes):
        return x
    copy = empty(code, x.shape, x.dtype, False)
    transpose(code, strided(code, copy, range(len(x.shape))), source, sizes)
    return copy
