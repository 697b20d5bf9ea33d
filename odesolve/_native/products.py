"""Large matrix products, and any others that sum over the axes of two strided arrays, such as convolutions.

A block of the result stays in registers while its terms pass: Goto and van de Geijn, "Anatomy of high-performance
matrix multiplication", ACM TOMS 34 (2008). An operand is copied only if its elements are not adjacent along vectors.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from .blocks import Span, fold_blocks, for_blocks
from .code import Code
from .elementary import fma
from .memory import leading
from .strided import (
    Axis,
    Label,
    Routine,
    Strided,
    adjacent_axis,
    axes_of,
    defined,
    is_invariant,
    like_but_last,
    moved,
    run,
    transpose,
    transposed,
)
from .tiles import Tile, tile_of, vector_width
from .values import Element, Value, constant, select, shuffle, widened

# So many sums must be under way at once to keep the multipliers busy.
_IN_FLIGHT = 8
# In the time of one product of vectors: transposing a vector, adding up the elements of one, and loading one.
_TRANSPOSING, _ADDING_UP, _LOADING = 6, 5, 0.4
# A loop is taken to use the copy of an invariant so many times.
_REUSES = 32
# A thread is worth waking for so many multiplications.
_LEAST_SHARE = 2**20


def _width(code: Code, dtype: np.dtype, size: int) -> int:
    return min(code.target.vector_bytes // dtype.itemsize, vector_width(size))


def _cost(code: Code, operands: Sequence[Strided], axes: Mapping[Label, Axis], along: Label) -> float:
    """With vectors `along` this axis."""
    sizes = {label: axis.size for label, axis in axes.items()}
    width = code.target.vector_bytes // operands[0].storage.dtype.itemsize
    vectors = math.ceil(sizes[along] / width) / sizes[along]
    cost = math.prod(sizes.values()) * vectors
    for i, x in enumerate(operands):
        count, stride = (
            math.prod(size for label, size in sizes.items() if x.strides.get(label)),
            x.strides.get(along, 0),
        )
        if stride not in (0, 1):
            if (across := adjacent_axis(x, sizes)) is None:
                return math.inf
            squares = count * vectors * width * math.ceil(sizes[across] / width) / sizes[across]
            cost += _TRANSPOSING * squares / (_REUSES if is_invariant(code, x) else 1)
        cost += _ADDING_UP * count * (i == 0 and not stride)
    return cost


def _kinds(size: int, length: int) -> list[tuple[int, int]]:
    """How many blocks there are of each length."""
    return [(count, each) for count, each in ((size // length, length), (1, size % length)) if count and each]


def _register_block(sizes: Sequence[int], has_vectors: Sequence[bool], registers: int) -> tuple[int, ...]:
    """How many vectors, rows of the first factor and rows of the second, out of so many as `sizes`."""

    def loads(vectors: int, *rows: int) -> list[int]:
        return [count * (vectors if flag else 1) for count, flag in zip(rows, has_vectors, strict=True)]

    def cost(block: tuple[int, ...]) -> float:
        kinds = [list(zip(*x, strict=True)) for x in itertools.product(*map(_kinds, sizes, block))]
        total = sum(math.prod(n) * (max(math.prod(x), _IN_FLIGHT) + _LOADING * sum(loads(*x))) for n, x in kinds)
        return total * (1 + 0.03 * len(kinds))  # Each kind is more code.

    most = [min(size, limit) for size, limit in zip(sizes, (8, 16, 16), strict=True)]
    blocks = itertools.product(*(range(1, n + 1) for n in most))
    return min((x for x in blocks if math.prod(x) < registers and math.prod(x) + min(loads(*x)) < registers), key=cost)


def _added_up(vectors: list[Value]) -> list[Value]:
    """The sum of each one's elements. Two vectors share each addition."""
    count, width = len(vectors), vectors[0].width
    for _ in range(width.bit_length() - 1):
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2])
        vectors = [
            shuffle(a, b or a, range(0, 2 * width, 2)) + shuffle(a, b or a, range(1, 2 * width, 2)) for a, b in pairs
        ]
    return [Element(vectors[i // width], i % width) for i in range(count)]


class _Product(Routine):
    """Its axes are the result's, and then those that are summed."""

    def __init__(self, outer: Code, dtype: np.dtype, axes: Sequence[Axis], along: int, adds: bool) -> None:
        super().__init__(outer, dtype, axes, _width(outer, dtype, axes[along].size))
        self._along, self._adds, self._kept = along, adds, sum(bool(x.strides[0]) for x in axes)
        self._zero = widened(constant(self.code, dtype, 0), self.width)
        self._block = self._block_shape(outer.target.registers)
        for_blocks(self.code, self._sizes[: self._kept], self._compute, self._block[: self._kept])

    @property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(x.size for x in self.axes)

    def _block_shape(self, registers: int) -> tuple[int, ...]:
        sizes, along, kept = self._sizes, self._along, self._kept
        own = ([i for i in range(kept) if i != along and not self.axes[i].strides[other]] for other in (2, 1))
        first = max(next(own), key=sizes.__getitem__, default=None)
        second = max((i for i in next(own) if i != first), key=sizes.__getitem__, default=None)
        counts = (
            math.ceil(sizes[along] / self.width) if along < kept else 1,
            *(1 if i is None else sizes[i] for i in (first, second)),
        )
        vectors, *rows = _register_block(counts, [bool(x) for x in self.axes[along].strides[1:]], registers)
        block = dict(zip((first, second), rows, strict=True)) | {along: vectors * self.width}
        if kept < len(sizes):  # The innermost loop is unrolled if it is short, or has few sums.
            last, sums = len(sizes) - 1, vectors * math.prod(rows)
            turns = sizes[last] if sizes[last] <= 3 else math.ceil(_IN_FLIGHT / sums)
            block[last] = block.get(last, 1) * turns
        return tuple(block.get(i, 1) for i in range(len(sizes)))

    def _positions(self, spans: Sequence[Span], first: int) -> list[dict[int, int]]:
        """Of the vectors in a block, along the axes from the `first`."""
        ranges = {i: range(0, x.length, self.width if i == self._along else 1) for i, x in enumerate(spans, first)}
        return [dict(zip(ranges, steps, strict=True)) for steps in itertools.product(*ranges.values())]

    def _streamed(self, places: list[dict[int, int]]) -> list[dict[int, int]]:
        """In an order that uses up each load of the factor with more of them, so only the other's need registers."""
        loads = [[tuple(x[i] for i in x if self.axes[i].strides[factor]) for x in places] for factor in (1, 2)]
        most = max(loads, key=lambda x: len(set(x)))
        return [places[i] for i in sorted(range(len(places)), key=most.__getitem__)]

    def _count(self, spans: Sequence[Span], steps: Mapping[int, int]) -> int:
        return min(spans[self._along].length - steps[self._along], self.width)

    def _compute(self, outer: list[Span]) -> None:
        places = self._streamed(self._positions(outer, 0))
        chains = max(min(_IN_FLIGHT // len(places), self._block[-1] if self._kept < len(self.axes) else 1), 1)
        start = tile_of([self._zero] * (chains * len(places)), (chains, len(places)))

        def add(inner: list[Span], sums: Tile) -> Tile:
            spans, sums = [*outer, *inner], sums.copy()
            for turn, steps in enumerate(self._positions(inner, self._kept)):
                row, loaded = sums[turn % chains], dict[object, Value]()
                row[:] = [
                    self._plus_term(total, spans, place | steps, loaded)
                    for total, place in zip(row, places, strict=True)
                ]
            return sums

        sums = fold_blocks(self.code, self._sizes[self._kept :], self._block[self._kept :], add, start, True)
        totals, is_summed = [sum(x[1:], x[0]) for x in sums.T], self._along >= self._kept
        for place, total in zip(places, _added_up(totals) if is_summed else totals, strict=True):
            count = 1 if is_summed else self._count(outer, place)
            self.store(moved(outer, place), Element(total, 0) if count == 1 < total.width else total, count, self._adds)

    def _plus_term(self, total: Value, spans: list[Span], steps: dict[int, int], loaded: dict[object, Value]) -> Value:
        count, factors = self._count(spans, steps), []
        for operand in (1, 2):
            own = {i: step for i, step in steps.items() if self.axes[i].strides[operand]}
            if (key := (operand, *own.items())) not in loaded:
                loaded[key] = self.load(operand, moved(spans, own), count if self._along in own else 1)
            factors.append(widened(loaded[key], self.width))
        result = fma(factors[0], factors[1], total)
        is_partial = self._along >= self._kept and count < self.width
        return select(leading(self.code, count, self.width), result, total) if is_partial else result


def _loop_order(axes: Mapping[Label, Axis], along: Label) -> list[Label]:
    """The largest operand is gone through once, in the order in which it lies."""
    sizes = [math.prod(x.size for x in axes.values() if x.strides[i]) for i in range(3)]
    order = sorted(range(3), key=lambda i: -sizes[i])
    return sorted(
        axes,
        key=lambda x: (
            not axes[x].strides[0],
            x == along and not axes[x].strides[0],
            *(-abs(axes[x].strides[i]) for i in order),
        ),
    )


def _share_out(code: Code, operands: Sequence[Strided], axes: list[Axis], along: int, adds: bool) -> None:
    """Threads take equal pieces of the outermost axis. How they divide it changes no sum."""
    dtype, outer, work = operands[0].storage.dtype, axes[0], math.prod(x.size for x in axes)
    shortest = (4 * _width(code, dtype, outer.size)) if along == 0 else 8
    most = min(work // _LEAST_SHARE, outer.size // shortest) if outer.strides[0] else 1
    pieces = next(n for n in range(max(most, 1), 0, -1) if outer.size % n == 0)
    name = defined(code, _Product, dtype, (piece := outer._replace(size=outer.size // pieces), *axes[1:]), along, adds)
    if pieces == 1:
        return run(code, name, operands)
    steps = (f"i64 {piece.size * stride * dtype.itemsize}" for stride in outer.strides)
    return run(code, "%divide", operands, *steps, f"i64 {pieces}", f"ptr {name}", "ptr %frame")


def multiply(code: Code, operands: Sequence[Strided], sizes: Mapping[Label, int], adds: bool) -> bool:
    """Set the first operand to the product of the other two, summed over the axes that it lacks. Or add that to it.

    Return whether it was done, which takes an axis along which vectors can be had.
    """
    axes = axes_of(sizes, *operands)
    costs = {label: _cost(code, operands, axes, label) for label in axes}
    if min(costs.values(), default=math.inf) == math.inf:
        return False
    along = min(costs, key=costs.__getitem__)
    packed = [
        x if x.strides.get(along, 0) in (0, 1) else copy(code, x, sizes, along)
        for x, copy in zip(operands, (like_but_last, transposed, transposed), strict=True)
    ]
    order, is_direct = _loop_order(axes := axes_of(sizes, *packed), along), packed[0] is operands[0]
    _share_out(code, packed, [axes[label] for label in order], order.index(along), adds and is_direct)
    if not is_direct:
        transpose(code, operands[0], packed[0], sizes, adds)
    return True
