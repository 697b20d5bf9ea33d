"""Reading and writing at computed places. An index is clamped, unless it is known to lie inside its array."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .analysis import MOST_REWRITTEN
from .arrays import (
    Array,
    Formula,
    Place,
    Stored,
    addressable,
    at,
    computed,
    in_memory,
    moves,
    reads,
    visit_parts,
    whole,
    write,
)
from .blocks import for_blocks, grid
from .blocks import indices as indices_of
from .code import Code
from .elementwise import ELEMENTWISE, convert, maximum, minimum
from .memory import FIRST, Index, Storage, store
from .moving import Site, shifted
from .tiles import Tile, apply, each, tile_of
from .values import BOOL, I64, Value, constant, equal, like, select

# A scatter at more computed places than these is a loop.
_MOST_UNROLLED = 4


def _clamped(code: Code, raw: Tile, most: int) -> tuple[Index, Tile]:
    """The nearest positions from 0 to `most`, and whether they are the `raw` ones."""

    def nearest(x: Value) -> Value:
        x = maximum(x, like(x, 0)) if x.dtype.kind == "i" else x
        return convert(minimum(x, like(x, min(most, np.iinfo(x.dtype).max))) if most else like(x, 0), I64)

    positions = apply(code, nearest, raw)
    return Index.of(positions), apply(code, lambda x, position: equal(convert(x, I64), position), raw, positions)


def _starts(code: Code, starts: Sequence[Array], shape: Sequence[int], sizes: Sequence[int]) -> list[Index]:
    rooms = zip(starts, shape, sizes, strict=True)
    return [
        _clamped(code, whole(code, start), size - taken)[0] if size > taken else FIRST for start, size, taken in rooms
    ]


def _detached(code: Code, x: Array) -> Array:
    """A row that stayed a view of a buffer would force a copy of the whole buffer at its next update."""
    return in_memory(code, x) if isinstance(x, Formula) and any(y.is_scratch for y in x.reads) else x


def _dynamic_slice(site: Site, x: Array, *starts: Array, slice_sizes: Sequence[int], is_final: bool = False) -> Array:
    """`x` `is_final` if nothing updates it while the slice is in use."""
    view = site.view(x, shifted(_starts(site.code, starts, x.shape, slice_sizes)))
    return view if is_final else _detached(site.code, view)


def is_spare(code: Code, x: Array, is_varying: bool, busy: frozenset[Storage] | set[Storage]) -> bool:
    """Whether `x` lies in memory that may be written over."""
    if not isinstance(x, Stored) or not x.storage.is_scratch or x.storage in busy:
        return False
    return x.storage.is_varying == (is_varying and code.lanes > 1) and (is_varying or x.storage.mask is code.mask)


def _writable(site: Site, x: Array, *others: Array) -> Stored:
    """`x` in memory that may be written over. A formula takes that of an array whose elements it replaces."""
    code, busy, out = site.code, site.busy() | reads(*others) | moves(x), site.out
    candidates = (Stored(y, x.shape) for y in sorted(reads(x), key=lambda y: y.pointer) if y.dtype == out.dtype)
    target = next((y for y in candidates if is_spare(code, y, out.is_varying, busy)), None) or site.empty()
    if not (isinstance(x, Stored) and x.storage is target.storage):
        write(code, target, x)
    return target


def _put(code: Code, target: Tile | Stored, place: Place, values: Tile) -> None:
    """A tile is changed in place. Along an axis with a computed index, it takes only one position."""
    if isinstance(target, Stored):
        return store(code, target.storage, target.address(place), values)
    axis = next((axis for axis, index in enumerate(place) if index.dynamic is not None), None)
    if axis is None:
        shape = np.broadcast_shapes(values.shape, *(index.static.shape for index in place))
        statics = tuple(np.broadcast_to(index.static, shape) for index in place)
        target[statics] = np.broadcast_to(values, shape) if shape else values.item()
        return None
    position = place[axis].as_tile(code)
    for i in range(target.shape[axis]):
        fixed = [*place[:axis], FIRST.plus(i), *place[axis + 1 :]]
        flags = each(lambda x, i=i: equal(x, i), position)
        _put(code, target, fixed, apply(code, select, flags, values, at(code, target, fixed)))
    return None


def _fits_registers(site: Site, window: Sequence[int], moving: Sequence[int]) -> bool:
    """A Jacobian that is filled entry by entry stays mostly zeros, which in registers are free."""
    if moving:
        return site.out.size <= MOST_REWRITTEN and all(window[axis] == 1 for axis in moving)
    return site.out.size <= site.code.limit ** (1 + site.out.is_sparse)


def _dynamic_update_slice(site: Site, x: Array, update: Array, *starts: Array) -> Array:
    code, place = site.code, _starts(site.code, starts, x.shape, update.shape)
    update = whole(code, update) if math.prod(update.shape) <= code.limit else update
    moving = [axis for axis, index in enumerate(place) if index.dynamic is not None]
    target = whole(code, x).copy() if _fits_registers(site, update.shape, moving) else _writable(site, x, update)
    if isinstance(target, Stored):
        write(code, target, update, shifted(place))
    else:
        visit_parts(code, update, lambda part, tile: _put(code, target, shifted(place)(part), tile))
    return target


def _window(
    code: Code, indices: Array, batch: Place, numbers: Any, shape: Sequence[int], sizes: Sequence[int], is_inside: bool
) -> tuple[list[Index], Tile]:
    """Where the windows of a gather or scatter start, and whether they lie inside the array."""
    _, _, indexed, batched, batch_axes = numbers
    starts, inside = [FIRST] * len(shape), tile_of([constant(code, BOOL, True)], ())
    for axis, batch_axis in zip(batched, batch_axes, strict=True):
        starts[axis] = batch[batch_axis]
    for i, axis in enumerate(indexed):
        if is_inside:
            with code.in_scalars():
                starts[axis] = Index.of(each(lambda x: convert(x, I64), at(code, indices, [*batch, FIRST.plus(i)])))
            continue
        starts[axis], fits = _clamped(code, at(code, indices, [*batch, FIRST.plus(i)]), shape[axis] - sizes[axis])
        inside = apply(code, Value.__and__, inside, fits)
    return starts, inside


def _window_axes(numbers: Any, ndim: int) -> dict[int, int]:
    """For the array's axes that a window keeps, those that they are in the windows."""
    kept = [axis for axis in range(ndim) if axis not in (*numbers[1], *numbers[3])]
    return dict(zip(kept, numbers[0], strict=True))


def _gather(
    site: Site, x: Array, indices: Array, *fill: Array, numbers: Any, slice_sizes: Sequence[int], is_inside: bool
) -> Array:
    code, axes = site.code, _window_axes(numbers, len(x.shape))

    def evaluate(place: Place, x: Array, indices: Array) -> Tile:
        batch = [index for axis, index in enumerate(place) if axis not in numbers[0]]
        starts, inside = _window(code, indices, batch, numbers, x.shape, slice_sizes, is_inside)
        found = at(code, x, [start.plus(place[axes[i]]) if i in axes else start for i, start in enumerate(starts)])
        return apply(code, select, inside, found, whole(code, fill[0])) if fill and not is_inside else found

    return _detached(code, site.formula(evaluate, computed(code, x), computed(code, indices), cost=4))


def _static_scatter(
    code: Code, target: Tile, windows: Tile, indices: Tile, numbers: Any, combine: str, clips: bool
) -> Tile:
    """The `windows` have the leading axes of the `indices`, and then those of the `target`."""
    _, _, indexed, batched, batch_axes = numbers
    for position in np.ndindex(indices.shape[:-1]):
        new, starts = windows[position], [0] * target.ndim
        for axis, start in (
            *zip(indexed, (x.known for x in indices[position]), strict=True),
            *zip(batched, (position[i] for i in batch_axes), strict=True),
        ):
            starts[axis] = start
        inside = [min(max(x, 0), size - taken) for x, size, taken in zip(starts, target.shape, new.shape, strict=True)]
        if clips or inside == starts:
            where = tuple(slice(x, x + taken) for x, taken in zip(inside, new.shape, strict=True))
            target[where] = (
                apply(code, ELEMENTWISE[combine], target[where], new, adds=combine == "add") if combine else new
            )
    return target


def _scatter(
    site: Site, x: Array, updates: Array, indices: Array, *, numbers: Any, combine: str, clips: bool, is_inside: bool
) -> Array:
    """One window after another, as in XLA."""
    code, axes, ndim = site.code, _window_axes(numbers, len(x.shape)), len(x.shape)
    window, batch = tuple(updates.shape[axes[i]] if i in axes else 1 for i in range(ndim)), indices.shape[:-1]
    known = indices.tile if isinstance(indices, Stored) else indices
    is_static = isinstance(known, np.ndarray) and all(value.known is not None for value in known.flat)
    if ndim and is_static and _fits_registers(site, window, ()):
        windows = np.moveaxis(whole(code, updates), numbers[0], range(-len(numbers[0]), 0)).reshape(*batch, *window)
        return _static_scatter(code, whole(code, x).copy(), windows, whole(code, indices), numbers, combine, clips)
    is_unrolled = math.prod(batch) <= _MOST_UNROLLED
    in_registers = is_unrolled and _fits_registers(site, window, numbers[2])
    target = whole(code, x).copy() if in_registers else _writable(site, x, updates, indices)
    if not is_unrolled or math.prod(window) > code.limit:
        updates, indices = addressable(code, updates), addressable(code, indices)

    def update(position: Place) -> None:
        starts, inside = _window(code, indices, position, numbers, x.shape, window, is_inside)

        def update_part(part: Place) -> None:
            others, sources = iter(position), {axis: part[i] for i, axis in axes.items()}
            new = at(code, updates, [sources[i] if i in sources else next(others) for i in range(len(updates.shape))])
            old = at(code, target, place := shifted(starts)(part))
            new = apply(code, ELEMENTWISE[combine], old, new) if combine else new
            _put(code, target, place, new if clips or is_inside else apply(code, select, inside, new, old))

        if math.prod(window) <= code.limit:
            return update_part(grid(window))
        return for_blocks(code, window, lambda spans: update_part(indices_of(spans)))

    if is_unrolled:
        for position in itertools.product(*map(range, batch)):
            update([FIRST.plus(i) for i in position])
    else:
        for_blocks(code, batch, lambda spans: update([span.positions() for span in spans]), (1,) * len(batch))
    return target


INDEXING: dict[str, Callable[..., Array]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": _scatter,
}
