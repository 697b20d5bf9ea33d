"""Reductions and small products. Each keeps a block of its result in registers while it goes through the terms."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import Array, Place, addressable, at, depth, minor_axis, spread, whole
from .blocks import Span, block_shape, fold_blocks, for_blocks
from .code import Code
from .elementwise import ELEMENTWISE
from .memory import store
from .moving import Site
from .tiles import Shape, Tile, apply, reduced, tile_of
from .values import Value, constant

# Up to so many times the size of a tile, the terms are written out with no loop.
_UNROLLED = 4
_ACCUMULATORS = 8


def _identity(name: str, dtype: np.dtype) -> Any:
    if name in ("add", "and", "mul", "or", "xor"):
        return {"and": -1, "mul": 1}.get(name, 0)
    ends = {"f": (-math.inf, math.inf), "b": (False, True)}.get(dtype.kind) or (
        np.iinfo(dtype).min,
        np.iinfo(dtype).max,
    )
    return ends[name == "min"]


@dataclass(frozen=True)
class _Contraction:
    """The axes of `shape` are the result's, and then those that are reduced. Vectors lie along the axis `along`."""

    site: Site
    name: str
    shape: Shape
    along: int
    term: Callable[[Place], Tile]

    @functools.cached_property
    def _kept(self) -> int:
        return len(self.site.out.shape)

    @functools.cached_property
    def _axes(self) -> list[int]:
        """Those of a tile of terms."""
        return [*(axis for axis in range(self._kept) if axis != self.along), self.along]

    def _place(self, spans: Sequence[Span]) -> Place:
        axes = self._axes
        return [x.positions(axes.index(i), len(axes)) if i in axes else x.positions() for i, x in enumerate(spans)]

    def _joined(self, a: Tile, b: Tile) -> Tile:
        return apply(self.site.code, ELEMENTWISE[self.name], a, b, adds=self.name == "add")

    def _terms(self, spans: Sequence[Span]) -> list[Tile]:
        """A tile for each position along the reduced axes, other than that of the vectors."""
        choices = [
            [x] if i in self._axes else [x._replace(offset=x.offset + j) for j in range(x.length)]
            for i, x in enumerate(spans)
        ]
        shape = tuple(spans[axis].length for axis in self._axes)
        return [spread(self.term(self._place(chosen)), shape) for chosen in itertools.product(*choices)]

    def _total(self, terms: list[Tile]) -> Tile:
        """In pairs if there are too few vectors to keep the processor busy."""
        while len(terms) > 3 and terms[0].size < 4 * self.site.code.width:
            terms = [*map(self._joined, terms[::2], terms[1::2]), *terms[len(terms) & ~1 :]]
        return functools.reduce(self._joined, terms)

    def _finished(self, totals: Tile) -> Tile:
        return totals if self.along < self._kept else reduced(self.site.code, ELEMENTWISE[self.name], totals)[..., None]

    def unrolled(self) -> Tile:
        totals = self._finished(self._total(self._terms([Span(None, 0, size) for size in self.shape])))
        return np.moveaxis(totals, -1, self.along) if self.along < self._kept else totals[..., 0]

    def in_loops(self) -> Array:
        code, out, kept = self.site.code, self.site.out, self._kept
        vectors = (4 if kept > 1 else _ACCUMULATORS) if self.along < kept else (4 if out.size < 4 else 1)
        room = min(self.shape[self.along], vectors * code.width)
        rows = block_shape(
            tuple(self.shape[axis] for axis in self._axes[:-1]), max(_ACCUMULATORS * code.width // room, 1)
        )
        sizes = dict(zip(self._axes, (*rows, room), strict=True))
        block, result = tuple(sizes.get(axis, 1) for axis in range(len(self.shape))), self.site.empty()

        def add(outer: list[Span], inner: list[Span], totals: Tile) -> Tile:
            (terms,) = self._terms([*outer, *inner])
            count = terms.shape[-1]
            return np.concatenate([self._joined(totals[..., :count], terms), totals[..., count:]], -1)

        def compute(spans: list[Span]) -> None:
            shape = tuple(spans[axis].length if axis < kept else room for axis in self._axes)
            start = spread(tile_of([constant(code, out.dtype, _identity(self.name, out.dtype))], ()), shape)
            totals = fold_blocks(
                code, self.shape[kept:], block[kept:], functools.partial(add, spans), start, out.is_varying
            )
            store(code, result.storage, result.address(self._place(spans)), self._finished(totals))

        for_blocks(code, out.shape, compute, block[:kept])
        return whole(code, result) if self.site.is_small else result


def contract(site: Site, name: str, sizes: Shape, operands: Sequence[Array], labels: Sequence[Sequence[int]]) -> Array:
    """Reduce the product of the operands, whose axes have `labels`, over further axes of these `sizes`."""
    code, out = site.code, site.out
    shape = (*out.shape, *sizes)
    if not math.prod(sizes):
        return site.formula(lambda _: tile_of([constant(code, out.dtype, _identity(name, out.dtype))], ()))
    is_unrolled = site.is_small and math.prod(shape) <= (1 if any(map(depth, operands)) else _UNROLLED) * code.limit
    along = max(range(len(shape)), key=lambda axis: _speed(code, shape, axis, axis < len(out.shape), operands, labels))
    if not is_unrolled:
        operands = [addressable(code, x) for x in operands]

    def term(place: Place) -> Tile:
        factors = [at(code, x, [place[i] for i in axes]) for x, axes in zip(operands, labels, strict=True)]
        return apply(code, Value.__mul__, *factors) if len(factors) > 1 else factors[0]

    contraction = _Contraction(site, name, shape, along, term)
    return contraction.unrolled() if is_unrolled else contraction.in_loops()


def _speed(
    code: Code, shape: Shape, axis: int, is_kept: bool, operands: Sequence[Array], labels: Sequence[Sequence[int]]
) -> float:
    """Roughly, with vectors along `axis`. They must be full, lie as the operands do, and not need adding up."""
    speed = min(shape[axis], code.width) * (1 if is_kept else 0.6) + 1e-3 * axis
    for x, axes in zip(operands, labels, strict=True):
        if axis in axes and axes[minor_axis(x)] != axis:
            speed *= 0.1 + 0.4 * (math.prod(x.shape) < math.prod(shape) / code.width)
    return speed


def _reduce(site: Site, x: Array, *, combine: str, axes: Sequence[int]) -> Array:
    order = [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes]
    if isinstance(x, np.ndarray) and x.size:
        return reduced(site.code, ELEMENTWISE[combine], x.transpose(order).reshape(*site.out.shape, -1))
    return contract(site, combine, tuple(x.shape[axis] for axis in axes), [x], [np.argsort(order).tolist()])


REDUCING: dict[str, Callable[..., Array]] = {"reduce": _reduce}
