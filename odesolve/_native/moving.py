"""Operations that compute each element of their result alone: arithmetic, and views of other arrays."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .arrays import (
    Array,
    Formula,
    Place,
    Stored,
    addressable,
    at,
    computed,
    depth,
    empty,
    filled,
    in_memory,
    minor_axis,
    moves,
    reads,
    run_length,
    scalar_of,
    spread,
    whole,
    write,
)
from .blocks import grid
from .code import Code
from .elementwise import ELEMENTWISE, convert
from .graph import Var
from .memory import FIRST, Index, Storage, table
from .strided import straightened
from .tiles import Shape, Tile, apply, constants, tile_of
from .values import constant, structural_zero

_LONG = frozenset({"cos", "exp", "expm1", "log", "log1p", "logistic", "odesolve_softplus_rest", "pow", "sin", "tanh"})


class Site(NamedTuple):
    """Where a rule is applied."""

    code: Code
    out: Var
    busy: Callable[[], frozenset[Storage]]  # What must keep its contents.

    @property
    def is_small(self) -> bool:
        return self.out.fits_registers(self.code)

    def empty(self) -> Stored:
        return empty(self.code, self.out.shape, self.out.dtype, self.out.is_varying)

    def formula(self, evaluate: Callable[..., Tile], *sources: Array, cost: int = 0, minor: int = -1) -> Array:
        """The array whose elements are `evaluate(place, *sources)`."""
        out = self.out
        if self.is_small:
            return spread(evaluate(grid(out.shape), *sources), out.shape)
        sources = tuple(addressable(self.code, x) for x in sources)
        read, deepest = reads(*sources), cost + max(map(depth, sources), default=0)
        return Formula(
            out.shape, out.dtype, out.is_varying, lambda x: evaluate(x, *sources), read, read, deepest, minor
        )

    def view(self, x: Array, placed: Callable[[Place], Place], minor: int = -1) -> Array:
        """`placed` is affine."""
        x = x if self.is_small else addressable(self.code, x)
        view = self.formula(lambda place, x: at(self.code, x, placed(place)), x, minor=minor)
        source = (x.storage, x.address) if isinstance(x, Stored) else getattr(x, "source", None)
        if not isinstance(view, Formula) or source is None:
            return view
        return replace(view, source=(source[0], lambda place: source[1](placed(place))))


def elementwise(name: str, site: Site, *operands: Array, **params: Any) -> Array:
    """Each operand has the result's shape, or is a scalar."""
    code, fn, adds = site.code, functools.partial(ELEMENTWISE[name], **params), name in ("add", "add_any", "sub")
    if name == "select_n" and (which := scalar_of(operands[0])) is not None and which.known is not None:
        return operands[1 + min(max(int(which.known), 0), len(operands) - 2)]
    if site.is_small:
        return apply(code, fn, *(whole(code, x) for x in operands), adds=adds)

    def evaluate(place: Place, *operands: Array) -> Tile:
        return apply(code, fn, *(at(code, x, place if x.shape else ()) for x in operands), adds=adds)

    operands = tuple(straightened(code, x) for x in operands)
    formula = site.formula(evaluate, *operands, cost=4 if name in _LONG else 1)
    assert isinstance(formula, Formula)
    run = min((run_length(x) for x in operands if x.shape), default=1) if len(formula.shape) > 1 else 1
    return replace(formula, moves=moves(*operands), run=run)


def _constant(site: Site, data: bytes) -> Array:
    numbers = np.frombuffer(data, site.out.dtype).reshape(site.out.shape)
    tile = constants(site.code, numbers)
    return tile if site.is_small else Stored(table(site.code, numbers), numbers.shape, tile)


def _seeds(site: Site, colours: tuple[int, ...]) -> Array:
    code, dtype = site.code, site.out.dtype
    flags = np.arange(site.out.shape[0])[:, None] == np.array(colours)
    tile = tile_of([structural_zero(code, dtype), constant(code, dtype, 1)], (2,))[flags.astype(int)]
    return tile if site.is_small else Stored(table(code, flags.astype(dtype)), flags.shape, tile)


def _unset(site: Site, zeros: Array) -> Array:
    return zeros if site.is_small else filled(site.out.shape, constants(site.code, np.zeros((), site.out.dtype)), True)


def _iota(site: Site, axis: int) -> Array:
    to_dtype = functools.partial(convert, new_dtype=site.out.dtype)
    return site.formula(lambda place: apply(site.code, to_dtype, place[axis].as_tile(site.code)))


def _broadcast(site: Site, x: Array, axes: Sequence[int]) -> Array:
    def placed(place: Place) -> Place:
        return [place[axis] if size > 1 else FIRST for axis, size in zip(axes, x.shape, strict=True)]

    if not site.is_small and (value := scalar_of(x)) is not None:
        return filled(site.out.shape, tile_of([value], ()))
    if site.out.size == np.prod(x.shape):
        return _reshape(site, x)
    return site.view(computed(site.code, x), placed)


def _reshape(site: Site, x: Array) -> Array:
    shape = site.out.shape
    if isinstance(x, np.ndarray):
        return x.reshape(shape)
    old, new = ([axis for axis, size in enumerate(sizes) if size > 1] for sizes in (x.shape, shape))
    if isinstance(x, Formula) and [x.shape[axis] for axis in old] == [shape[axis] for axis in new]:
        axes = dict(zip(old, new, strict=True))
        minor = axes.get(minor_axis(x), -1)
        view = site.view(x, lambda place: [place[axes[i]] if i in axes else FIRST for i in range(len(x.shape))], minor)
        return replace(view, run=run_length(x)) if isinstance(view, Formula) else view
    stored = in_memory(site.code, x)
    return replace(stored, shape=shape, tile=None if stored.tile is None else stored.tile.reshape(shape))


def _transpose(site: Site, x: Array, order: Sequence[int]) -> Array:
    return site.view(x, lambda place: [place[order.index(i)] for i in range(len(order))], order.index(minor_axis(x)))


def _stepping(starts: Sequence[int], steps: Sequence[int]) -> Callable[[Place], Place]:
    return lambda place: [
        index.times(step).plus(start) for index, start, step in zip(place, starts, steps, strict=True)
    ]


def _slice(site: Site, x: Array, starts: Sequence[int], steps: Sequence[int]) -> Array:
    """Steps may be negative."""
    return site.view(x, _stepping(starts, steps), x.minor if isinstance(x, Formula) else -1)


def _windows(site: Site, x: Array, steps: Sequence[int], gaps: Sequence[int]) -> Array:
    """The last axes of `x` become the places of the windows, and then the positions within one."""
    first, count = len(x.shape) - len(steps), len(steps)

    def placed(place: Place) -> Place:
        parts = zip(place[first : first + count], steps, place[first + count :], gaps, strict=True)
        return [*place[:first], *(start.times(step).plus(inner.times(gap)) for start, step, inner, gap in parts)]

    return site.view(computed(site.code, x), placed)


def _concatenate(site: Site, *parts: Array, axis: int) -> Array:
    if site.is_small:
        return np.concatenate([whole(site.code, x) for x in parts], axis)
    joined, ndim = site.empty(), len(site.out.shape)
    for x, start in zip(parts, itertools.accumulate((x.shape[axis] for x in parts), initial=0), strict=False):
        write(site.code, joined, x, _stepping([start * (i == axis) for i in range(ndim)], [1] * ndim))
    return joined


def _pad(site: Site, x: Array, padding: Tile, starts: Shape, steps: Shape) -> Array:
    """All of `x` lies inside the result."""
    placed = _stepping(starts, steps)
    if site.is_small:
        tile = np.broadcast_to(padding, site.out.shape).copy()
        tile[tuple(index.static for index in placed(grid(x.shape)))] = whole(site.code, x)
        return tile
    write(site.code, padded := site.empty(), filled(site.out.shape, padding))
    write(site.code, padded, x, placed)
    return padded


def shifted(starts: Sequence[Index]) -> Callable[[Place], Place]:
    return lambda place: [index.plus(start) for index, start in zip(place, starts, strict=True)]


MOVING: dict[str, Callable[..., Array]] = {
    **{name: functools.partial(elementwise, name) for name in ELEMENTWISE},
    "broadcast": _broadcast,
    "concatenate": _concatenate,
    "constant": _constant,
    "iota": _iota,
    "nothing": lambda site: tile_of([], site.out.shape),
    "odesolve_seeds": _seeds,
    "odesolve_unset": _unset,
    "odesolve_windows": _windows,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
    "transpose": _transpose,
}
