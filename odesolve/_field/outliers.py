"""The row of a table that a smooth curve explains least, among those that a step spans."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.kinds import real_dtype
from .._core.times import eps
from .._core.trees import cast, select, widest_dtype
from .._tracing.flow import repeat

# The curve is the polynomial through the rows nearest to Chebyshev's points. Its degree is above that of the methods.
_FRACTIONS = (1 - np.cos(np.linspace(0, np.pi, 9))) / 2
# The fewest rows that are looked at, for which those nine differ. Rows are also scanned so many at a time.
_WINDOW = 16
# Departures that are spread over many rows mostly cancel, and the method's own estimate sees them. They count less.
_SPREAD = 0.1
# Noise is in every row, so the method sees it. It reaches so many times the typical second difference, by a mean in
# which large ones count for little and zeros for much: a method can miss every spike of a train with flat rows between
# them, as rain has. And this share of a table's own second differences is lost among its kinks.
_NOISE, _KINKS = 4.75, 0.05
# Nor has noise a floor, on which so many of the curve's nine rows lie, or a ceiling.
_ON_A_FLOOR = 3
# The method also sees rows that only rise or only fall, as rounded data do, by the step's two ends. They depart by up
# to so many times their largest stair.
_STAIRS = 1.5


class Outlier(NamedTuple):
    """For each column."""

    value: Array
    smooth: Array  # What the curve has there.
    width: Array  # Of all departures together, in rows that depart as far as this one.
    place: Array  # Its row.
    variation: Array  # Of the column.
    usual: Array  # A departure up to which the table's noise, rounding or kinks explain it.


class Columns:
    """The tables that are read at one place, as one matrix with a row for each knot."""

    def __init__(self, tables: Sequence[tuple[Array, int]], abscissa: Array | None, rows: int) -> None:
        """Each table comes with its axis of knots."""
        self._tables, self._abscissa, self._rows = tables, abscissa, rows
        self._dtype = widest_dtype([np.float32, *(x.dtype for x, _ in tables)])

    def _joined(self, parts: Sequence[Array]) -> Array:
        moved = (jnp.moveaxis(x, axis, 0) for x, (_, axis) in zip(parts, self._tables, strict=True))
        return jnp.concatenate([cast(x, self._dtype).reshape(len(x), -1) for x in moved], axis=1)

    def parted(self, row: Array) -> list[Array]:
        """One row of each table, from one of the matrix."""
        shapes = [(*x.shape[:axis], 1, *x.shape[axis + 1 :]) for x, axis in self._tables]
        parts = zip(lax.split(row, list(map(math.prod, shapes))), shapes, self._tables, strict=True)
        return [cast(x if jnp.iscomplexobj(y) else x.real, y.dtype).reshape(shape) for x, shape, (y, _) in parts]

    def _block(self, start: Array, length: int) -> Array:
        return self._joined([_rows_from(x, start, length, axis) for x, axis in self._tables])

    def outlier(self, low: Array, high: Array) -> Outlier:
        """Among the rows from `low` to `high` and some after them, for each of some spans."""
        if self._rows < _WINDOW:
            return self._extremes()
        if len(low) == 1:
            return self._outlier(low[0], high[0])
        each = jax.vmap(self._outlier)(low, high)
        return Outlier(*_at_largest(abs(each.value - each.smooth), each))

    def _extremes(self) -> Outlier:
        """So short a table cannot show that it is smooth."""
        rows = self._block(np.int32(0), self._rows)  # type: ignore[arg-type]
        lowest, highest = (_at_largest(sign * rows.real, [rows])[0] for sign in (-1, 1))
        variation = abs(highest - lowest)
        zero = jnp.zeros_like(variation)
        return Outlier(highest, lowest, jnp.full_like(variation, self._rows), zero + self._rows / 2, variation, zero)

    def _outlier(self, low: Array, high: Array) -> Outlier:
        first = jnp.clip(low - 1, 0, self._rows - _WINDOW)
        last = jnp.clip(high + 1, first + _WINDOW - 1, self._rows - 1)
        curve = self._curve(first, last)
        samples = curve.values

        def scan(carry: tuple[Array, _Departures, _Changes]) -> tuple[Array, _Departures, _Changes]:
            start = jnp.minimum(carry[0], last + 1 - _WINDOW)
            values = self._block(start, _WINDOW)
            departures = _finite(values - curve.at(self._positions(start, first)), _finite(values, 0))
            found = carry[1].adding(start, values, departures), carry[2].adding(values, departures)
            return carry[0] + (_WINDOW - 1), *found

        zeros = jnp.zeros_like(samples, shape=(_WINDOW, samples.shape[1]))
        steps, roots = zeros.real[1:], jnp.zeros_like(zeros.real[2:], np.float32)
        none = _Departures(zeros, zeros, *[zeros.real] * 3), _Changes(steps, steps, roots, roots)
        end, departures, changes = repeat(lambda carry: carry[0] < last, scan, (first, *none))
        variation = jnp.max(abs(samples - samples[:1]), 0)
        usual = changes.usual((end - first) // (_WINDOW - 1), _has_floor(samples))
        return Outlier(*departures.worst(), variation, usual)

    def _positions(self, start: Array, first: Array) -> Array:
        """Of a block of rows, from the row `first`."""
        if self._abscissa is None:
            return cast(start - first + np.arange(_WINDOW, dtype=np.int32), real_dtype(self._dtype))
        positions = _rows_from(self._abscissa, start, _WINDOW, 0) - _rows_from(self._abscissa, first, 1, 0)
        return cast(positions, real_dtype(self._dtype))

    def _curve(self, first: Array, last: Array) -> "_Polynomial":
        offsets = cast(cast(last - first, np.float32) * _FRACTIONS.astype(np.float32) + 0.5, np.int32)
        rows = jnp.minimum(first + offsets, last)
        values = self._joined([jnp.take(x, rows, axis, mode="clip") for x, axis in self._tables])
        nodes = rows if self._abscissa is None else jnp.take(self._abscissa, rows, mode="clip")
        return _Polynomial.through(cast(nodes - nodes[0], real_dtype(self._dtype)), values)


def _at_largest(sizes: Array, arrays: Sequence[Array]) -> list[Array]:
    """From each column of the `arrays`, the entry in the row where `sizes` is largest."""
    is_chosen = lax.broadcasted_iota(np.int32, sizes.shape, 0) == lax.argmax(sizes, 0, np.int32)[None]
    return [jnp.sum(jnp.where(is_chosen, x, 0), 0) for x in arrays]


def _rows_from(x: Array, start: Array, length: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, length, axis, allow_negative_indices=False)


class _Polynomial(NamedTuple):
    """In Newton's form, on nodes that are scaled to end at 1."""

    nodes: Array
    scale: Array
    values: Array
    differences: list[Array]

    @classmethod
    def through(cls, nodes: Array, values: Array) -> "_Polynomial":
        scale = 1 / nodes[-1]
        nodes, column, differences = scale * nodes, values, [values[:1]]
        for order in range(1, len(nodes)):
            column = (column[1:] - column[:-1]) / cast(nodes[order:] - nodes[:-order], values.dtype)[:, None]
            differences.append(column[:1])
        return cls(nodes, scale, values, differences)

    def at(self, positions: Array) -> Array:
        x, value = (self.scale * positions)[:, None], self.differences[-1]
        for i in reversed(range(len(self.differences) - 1)):
            value = self.differences[i] + cast(x - self.nodes[i], value.dtype) * value
        return value


def _finite(x: Array, otherwise: Array | int) -> Array:
    """Repeated knots or padding leave no curve. A row then departs by its whole value."""
    return jnp.where(jnp.isfinite(x), x, otherwise)


class _Departures(NamedTuple):
    """Of the rows from a curve, for each place in a block and each column."""

    largest: Array
    value: Array  # The row's own, where that is.
    start: Array  # Of its block.
    total: Array
    squares: Array

    def adding(self, start: Array, values: Array, departures: Array) -> "_Departures":
        size = abs(departures)
        new = departures, values, jnp.full_like(size, cast(start, size.dtype))
        largest, value, start = select(size > abs(self.largest), new, self[:3])
        return _Departures(largest, value, start, self.total + size, self.squares + size * size)

    def worst(self) -> tuple[Array, Array, Array, Array]:
        rows = self.start + lax.broadcasted_iota(self.start.dtype, self.start.shape, 0)
        departure, value, row = _at_largest(abs(self.largest), (self.largest, self.value, rows))
        area = jnp.maximum(jnp.sqrt(self.squares.sum(0)), _SPREAD * self.total.sum(0))
        return value, value - departure, jnp.fmax(area / abs(departure), 1), row


class _Changes(NamedTuple):
    """From row to row, for each place in a block and each column."""

    rise: Array  # The largest.
    fall: Array
    bends: Array  # The sum of the eighth roots of the second differences.
    noise: Array  # The same for the departures from the curve.

    def adding(self, values: Array, departures: Array) -> "_Changes":
        steps = values[1:] - values[:-1]
        rise, fall = (abs(steps),) * 2 if jnp.iscomplexobj(values) else (steps, -steps)
        bends, noise = (_eighth_root(abs(x[2:] - 2 * x[1:-1] + x[:-2])) for x in (values, departures))
        rise, fall = jnp.maximum(self.rise, rise), jnp.maximum(self.fall, fall)
        return _Changes(rise, fall, self.bends + bends, self.noise + noise)

    def usual(self, blocks: Array, has_floor: Array) -> Array:
        rise, fall = self.rise.max(0), self.fall.max(0)
        bend, noise = (cast(x.mean(0) / cast(blocks, x.dtype), rise.dtype) ** 8 for x in (self.bends, self.noise))
        stair = jnp.where((rise == 0) | (fall == 0), rise + fall, 0)
        return jnp.where(has_floor, 0, _NOISE * jnp.minimum(bend, noise)) + _KINKS * bend + _STAIRS * stair


def _has_floor(samples: Array) -> Array:
    """For each column, whether its least or its greatest value keeps coming back."""
    ties = (jnp.sum(x == x.min(0, keepdims=True), 0, np.int32) for x in (samples.real, -samples.real))
    return jnp.maximum(*ties) >= _ON_A_FLOOR


def _eighth_root(x: Array) -> Array:
    """In float32, which is far quicker. Beyond its range, no departure passes for noise."""
    return jnp.sqrt(jnp.sqrt(jnp.sqrt(cast(x, np.float32))))


def is_significant(outlier: Outlier, rtol: Array) -> Array:
    """For each column, whether it departs by more than is usual, than its rounding, and than a part of `rtol`."""
    share = jnp.maximum(0.1 * cast(rtol, outlier.width.dtype), 500 * eps(outlier.width))
    allowed = share * outlier.variation + outlier.usual
    noise = 16 * eps(outlier.width) * abs(outlier.value)
    return abs(outlier.value - outlier.smooth) > jnp.where(allowed < np.inf, allowed, 0) + noise
