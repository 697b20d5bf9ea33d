"""Switches that depend on time alone. The next one is found ahead of the steps, and so none is missed."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.times import Times, beside, eps
from ..._core.trees import cast
from ..._core.types import Scalar
from ..._field.intervals import Bounds, as_bounds, bounded
from ..._field.sites import Motion
from ..._field.switched import Group, Levels, SwitchedField, each_element, size_of
from ..._tracing.closure import closure_convert
from ..._tracing.flow import repeat, when
from ..._tracing.jaxprs import interpret
from ..crossings import first_index, moving_root

# A search that bounds are too loose to finish gives up its place after so many intervals, and goes on from there.
_MOST_INTERVALS = 4096


class Phase(NamedTuple):
    """The time from one switch to the next."""

    levels: Array
    window: Array  # The first and the last time that the field is shown. They lie just inside the phase.
    until: Array
    index: Scalar  # Of the element that switches at its end, or -1.
    tied: Array  # The others that do.

    def endless(self) -> "Phase":
        """A phase that holds nothing, so that the field is as it was written."""
        window = jnp.full_like(self.window, np.inf) * np.array([-1, 1], self.window.dtype)
        return self._replace(levels=jnp.full_like(self.levels, np.nan), window=window, until=window[1])

    def flickers_after(self, last: "Phase") -> Array:
        """Whether it is no more than rounding, which carries a slow position to and fro across its edge."""
        return (self.index == last.index) & (self.until - last.until < 4096 * eps(self.until) * abs(last.until))


class _March(NamedTuple):
    t: Array  # No level changes up to here.
    width: Array
    streak: Scalar  # Of intervals that were clear.
    tries: Scalar
    changed: Array


def _differs(a: Array, b: Array) -> Array:
    return (a != b) & ((a == a) | (b == b))


def _agreed(x: Array, t: Array) -> Array:
    """One value of `x` for all its readers. XLA would copy its formula into each, and on an edge they round apart.

    A barrier is dropped before that happens, but a loop is not.
    """
    return when(t == t, lambda _: x, jnp.zeros_like(x))


class Timetable:
    def __init__(self, field: SwitchedField, times: Times) -> None:
        self.field, self.size, self._t1 = field, size_of(field.timed), times.t1
        self._span = jnp.where(times.t1 < np.inf, times.t1 - times.t0, 1)
        self._curved = [group for group in field.timed if group.motion == Motion.CURVED]
        self.switch_once = not self._curved and all(x.stairs.has_one_edge for g in field.timed for x in g.sites)

    def _held(self, levels: Array) -> Levels:
        return Levels(levels, levels[:0])

    def first(self, t0: Array) -> Phase:
        return self.after(t0, jnp.zeros(self.size, self.field.dtype), jnp.zeros(self.size, bool))

    def after(self, t: Array, old: Array, kept: Array) -> Phase:
        """The phase that begins at `t`. The elements that are `kept` stay on their `old` levels, for no time."""
        levels, roots, inside = old, [], t + self._resolution(t)
        for group in self.field.timed:
            if group.motion == Motion.AFFINE:
                k, root = self._affine(group, levels, t)
            else:
                (stairs,) = self.field.staircases([group], self._held(levels), inside)
                k, root = _agreed(stairs.level(stairs.position), t), jnp.full(stairs.position.shape, np.inf, t.dtype)
            is_due = kept[group.part] & (k != old[group.part])
            k = jnp.where(is_due, old[group.part], k)
            levels = jnp.concatenate([levels[: group.part.start], k, levels[group.part.stop :]])
            roots.append(jnp.where(is_due, t, root))
        return self._phase(t, levels, _agreed(jnp.concatenate(roots), t))

    def _phase(self, t: Array, levels: Array, roots: Array) -> Phase:
        until = jnp.min(roots)
        if self._curved:
            limit = jnp.minimum(jnp.minimum(until, self._t1), float(jnp.finfo(t.dtype).max) / 4)
            march = self._march(levels, t + self._resolution(t), limit)
            roots = jnp.where(march.changed, march.t, roots)
            until = jnp.where(jnp.any(march.changed) | (march.t < limit), jnp.minimum(march.t, until), until)
        index = first_index((roots <= until) & (until < np.inf))
        tied = (roots <= until + 4 * eps(t) * abs(until)) & (np.arange(self.size, dtype=np.int32) != index)
        ends, length = jnp.stack([t, until]), jnp.minimum(until - t, self._span)
        gaps = jnp.minimum(eps(t) * (abs(ends) + length), 0.5 * (until - t))
        window = jnp.where(ends < np.inf, ends + np.array([1, -1], t.dtype) * gaps, np.inf)
        return Phase(levels, window, until, index, tied)

    def _affine(self, group: Group, levels: Array, t: Array) -> tuple[Array, Array]:
        """The levels just after `t`, and when each is left. The line is taken from time 0, so `t < D` ends at D."""

        def position(t: Array) -> Array:
            return self.field.staircases([group], self._held(levels), t)[0].position

        def edge_ahead(k: Array) -> tuple[Array, Array]:
            edge = stairs.edge(jnp.where(slope > 0, k + 1, k))
            root = cast((edge - offset) / slope, t.dtype)
            return edge, jnp.where((slope != 0) & jnp.isfinite(root), root, np.inf)

        (stairs,) = self.field.staircases([group], self._held(levels), t)
        offset, slope = jax.jvp(position, (jnp.zeros_like(t),), (jnp.ones_like(t),))
        k = stairs.level(offset + slope * cast(t, slope.dtype))
        edge, root = edge_ahead(k)
        k = jnp.where(root <= t, stairs.level(jnp.where(slope > 0, beside(edge, 1), beside(edge, -1))), k)
        k = _agreed(k, t)
        return k, jnp.maximum(edge_ahead(k)[1], beside(t, 1))

    def _resolution(self, t: Array) -> Array:
        return eps(t) * (abs(t) + 1e-3 * self._span)

    def _leaving(self, levels: Array, t: Array) -> Callable[[Array | Bounds], Array]:
        """Which curved elements are off their levels at a time, or may be within bounds on it."""
        staircases = self.field.staircases(self._curved, self._held(levels), t)
        positions, constants = closure_convert(
            lambda t: [x.position for x in self.field.staircases(self._curved, self._held(levels), t)], t, hoist=False
        )

        def leaving(times: Array | Bounds) -> Array:
            flags = {group.part.start: jnp.zeros(len(levels[group.part]), bool) for group in self.field.timed}
            found = interpret(positions.jaxpr, [*constants, times], bounded)
            for group, stairs, x in zip(self._curved, staircases, found, strict=True):
                low, high = (_differs(stairs.level(end), levels[group.part]) for end in as_bounds(x))
                flags[group.part.start] = low | high
            return jnp.concatenate(list(flags.values()))

        return leaving

    def _march(self, levels: Array, start: Array, limit: Array) -> _March:
        """Go on over intervals in which no curved element can leave its level, and halve any other."""
        leaving = self._leaving(levels, start)

        def look(march: _March) -> _March:
            end, finest = jnp.minimum(march.t + march.width, limit), self._resolution(march.t)
            is_clear, is_finest = ~jnp.any(leaving(Bounds(march.t, end))), march.width <= finest
            # A root is likely to lie just beyond the first few clear intervals, so those go on bisecting.
            streak = jnp.where(is_clear, march.streak + 1, 0)
            width = jnp.maximum(jnp.where(streak > 3, 2.0, 0.5).astype(end.dtype) * (end - march.t), finest)
            t = jnp.where(is_clear | is_finest, end, march.t)
            return _March(t, width, streak, march.tries + 1, is_finest & leaving(end))

        def is_open(march: _March) -> Scalar:
            return (march.t < limit) & ~jnp.any(march.changed) & (march.tries < _MOST_INTERVALS)

        zero = jnp.int32(0)
        return repeat(is_open, look, _March(start, self._span, zero + 3, zero, jnp.zeros(self.size, bool)))

    def root(self, levels: Array, index: Scalar, t: Array, start: Array) -> Array:
        """The end `t` of a phase, with its derivatives."""
        moving = moving_root(lambda t: self.field.margins(self.field.timed, self._held(levels), t), index, t, start)
        is_fixed = each_element(self.field.timed, lambda site: site.is_fixed)
        return jnp.where(jnp.asarray(is_fixed)[index], t, moving) if is_fixed.any() else moving
