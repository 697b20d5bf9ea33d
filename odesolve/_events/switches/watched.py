"""Switches that depend on the state. Each step's dense output is searched for the first, as for an event."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._control.norm import Taken
from ..._core.power import single_power
from ..._core.trees import any_of, cast, select
from ..._core.types import Packed, Scalar
from ..._field.switched import Levels, each_element, size_of
from ..crossings import first_index, first_root, moving_root, roughness
from ..source import End
from .gauge import JumpGauge

# Stop locating a switch that keeps flipping while the state barely moves: after so many strikes, of which it gets so
# many for flipping again within so many tolerances. A solution that slides does the first, and one that spirals in the
# second.
_STRIKES, _PENALTIES = 64, ((0.1, 15), (30, 1))
# Each crossing costs a search of all the elements, which is dear if a switch has more than a few. So such a one is
# let go after so many crossings, if the field was continuous at all of them, as it is at a flux limiter's.
_FEW_ELEMENTS, _MOST_KINKS = 128, 16
# It is also let go once crossings × elements is this large, unless a derivative needs it. That takes about a second.
_MOST_WORK = 2**25


class Watch(NamedTuple):
    levels: Array
    due: Array  # The elements that switched together with the last one, and have yet to take their turn.
    strikes: Array
    travel: Array  # Of the state since each element last switched, in tolerances.
    ways: Array  # 1 if it then went up, and -1 if down.
    crossings: Array  # For each switch of many elements.
    has_jumped: Array  # Likewise.

    @property
    def is_released(self) -> Array:
        return self.strikes >= _STRIKES


class Watcher:
    """If the solve `is_differentiated`, elements that switch together take turns. It has room for so many `rows`."""

    def __init__(self, gauge: JumpGauge, is_differentiated: Scalar, rows: int) -> None:
        field = self.field = gauge.field
        self.size, self._gauge, self._unpack = size_of(field.watched), gauge, gauge.unpack
        self._is_differentiated, self._most_crossings = is_differentiated, min(rows, _MOST_WORK // self.size)
        large = [site for group in field.watched for site in group.sites if site.aval.size > _FEW_ELEMENTS]
        self._members = [each_element(field.watched, lambda site, own=own: site is own) for own in large]  # type: ignore[misc]
        self._are_fixed = np.array([site.is_fixed for site in large], bool)
        self.is_fixed = each_element(field.watched, lambda site: site.is_fixed)
        self._read_time = each_element(field.watched, lambda site: len(field.constants) in site.flow.sources)

    def first(self, timed: Array, t: Array, y: Packed) -> Watch:
        zeros, none = jnp.zeros(self.size, self.field.dtype), jnp.zeros(self.size, bool)
        strikes, crossings = (jnp.zeros(n, np.int32) for n in (self.size, len(self._are_fixed)))
        watch = Watch(zeros, none, strikes, jnp.full_like(t, np.inf, shape=self.size), zeros, crossings, crossings > 0)
        return self._settled(watch, timed, t, y, none)

    def _settled(self, watch: Watch, timed: Array, t: Array, y: Packed, kept: Array) -> Watch:
        """On the levels that the state is on. The elements that are `kept` stay as they are, and may then be due."""
        levels, due = watch.levels, []
        for group in self.field.watched:
            (stairs,) = self.field.staircases([group], Levels(timed, levels), t, self._unpack(y))
            k, old = stairs.level(stairs.position), levels[group.part]
            due.append(kept[group.part] & (k != old) & ~watch.is_released[group.part])
            k = jnp.where(watch.is_released[group.part], np.nan, jnp.where(due[-1], old, k))
            levels = jnp.concatenate([levels[: group.part.start], k, levels[group.part.stop :]])
        return watch._replace(levels=levels, due=jnp.concatenate(due))

    def margins(self, watch: Watch, timed: Array, t: Array, y: Packed) -> Array:
        """Each is positive just where its element is on its level, whatever the rounding."""
        groups, parts = self.field.watched, []
        staircases = self.field.staircases(groups, Levels(timed, watch.levels), t, self._unpack(y))
        least = float(jnp.finfo(self.field.dtype).tiny) ** 0.9
        for stairs, group in zip(staircases, groups, strict=True):
            k, found = watch.levels[group.part], stairs.level(stairs.position)
            is_off, margin = (found != k) & (found == found), stairs.margin(k)
            parts.append(jnp.where(is_off, jnp.fmin(margin, -least), jnp.fmax(margin, least)))
        return jnp.where(watch.is_released, 1, jnp.concatenate(parts))

    def search(
        self, watch: Watch, timed: Array, taken: Taken, end: End, wanted: Scalar
    ) -> tuple[Scalar, Array, Packed, Scalar | None]:
        """The first element to switch in a step, the time and state just beyond, and the next step's most growth."""
        margins, start = functools.partial(self.margins, watch, timed), (taken.step.t0, list(taken.start.y))
        is_due = wanted & jnp.any(watch.due)
        root = first_root(margins, taken.path(), start, end, wanted & ~is_due)
        index, t, y = select(is_due, (first_index(watch.due), *start), root)
        return index, t, y, self._growth(margins, taken, wanted & ~is_due)

    def _growth(self, margins: Callable[[Array, Packed], Array], taken: Taken, wanted: Scalar) -> Scalar | None:
        """Steps follow the state, but nothing else would make them follow a margin that swings with time."""
        if not self._read_time.any():
            return None
        path, (t0, t1, *_) = taken.path(), taken.step
        times = [*(t0 + theta * (t1 - t0) for theta in (0.25, 0.5, 0.75)), t1]
        samples = jnp.stack([margins(t0, taken.start.y), *(margins(t, path(t)) for t in times)])
        roughest = cast(jnp.max(jnp.where(wanted & self._read_time, roughness(samples), 0)), t0.dtype)
        return jnp.maximum(single_power(10 * roughest, -0.25), 0.7)

    def switched(self, watch: Watch, timed: Array, end: End, first: Scalar) -> Watch:
        """With each element on the level that the state is on, or only the `first` if they take turns."""
        is_off, is_first = self.margins(watch, timed, *end) < 0, np.arange(self.size, dtype=np.int32) == first
        kept = self._is_differentiated & (first >= 0) & is_off & ~is_first & ~self.is_fixed
        new = _with_strikes(self._settled(watch, timed, *end, kept), watch.levels)
        if not self._members:
            return new
        jumps = self._gauge.jumps(Levels(timed, watch.levels), Levels(timed, new.levels), *end)
        return self._giving_up(new, is_first, jumps)

    def _giving_up(self, watch: Watch, is_crossed: Array, jumps: Scalar) -> Watch:
        """Without the switches of many elements that are not worth locating."""
        are_crossed = jnp.stack([jnp.any(is_crossed & members) for members in self._members])
        crossings, has_jumped = watch.crossings + cast(are_crossed, np.int32), watch.has_jumped | (are_crossed & jumps)
        are_needed = self._is_differentiated & ~self._are_fixed
        give_up = ((crossings > _MOST_KINKS) & ~has_jumped) | ((crossings > self._most_crossings) & ~are_needed)
        is_let_go = any_of(flag & members for flag, members in zip(give_up, self._members, strict=True))
        return watch._replace(
            levels=jnp.where(is_let_go, np.nan, watch.levels),
            due=watch.due & ~is_let_go,
            strikes=jnp.where(is_let_go, _STRIKES, watch.strikes),
            crossings=crossings,
            has_jumped=has_jumped,
        )

    def arrival(self, levels: Levels, taken: Taken, index: Scalar, t: Array) -> End:
        """The time of a switch and the state there, with their derivatives."""
        path = taken.path()

        def margins(t: Array) -> Array:
            return self.field.margins(self.field.watched, levels, t, self._unpack(path(t)))

        moving = moving_root(margins, index, t, taken.step.t0)
        t = jnp.where(jnp.asarray(self.is_fixed)[index], t, moving) if self.is_fixed.any() else moving
        return t, path(t)


def _with_strikes(watch: Watch, old_levels: Array) -> Watch:
    """For each element that has just gone back the way that it came."""
    ways = jnp.nan_to_num(jnp.sign(watch.levels - old_levels))
    penalty = cast(sum(count * cast(watch.travel < most, np.int32) for most, count in _PENALTIES), np.int32)
    is_struck, flips = (penalty > 0) & (ways * watch.ways < 0), ways != 0
    strikes = jnp.where(flips, jnp.where(is_struck, watch.strikes + penalty, 0), watch.strikes)
    return watch._replace(
        levels=jnp.where(strikes >= _STRIKES, np.nan, watch.levels),
        strikes=strikes,
        travel=jnp.where(flips, 0, watch.travel),
        ways=jnp.where(flips, ways, watch.ways),
    )
