"""Switches that depend on the state. Each step's dense output is searched for the first, as for an event."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.power import single_power
from ..._core.times import eps
from ..._core.trees import cast
from ..._core.types import Packed, PyTree, Scalar
from ..._solvers.method import Dense, Interval
from ..._tracing.flow import when
from ..crossings import first_index, narrowed, search, signs_at
from .field import Levels, SwitchedField, moving_root, size_of

# An element is let go for good once it has so many strikes. It gets them for switching again when the state has moved
# by less than so many tolerances: a few times over if the solution slides, and many times if it spirals in.
_STRIKES, _PENALTIES = 64, ((0.1, 15), (30, 1))


class Watch(NamedTuple):
    levels: Array
    due: Array  # The elements that switched together with the last one, and have yet to take their turn.
    strikes: Array
    travel: Array  # Of the state since the last switch, in tolerances.

    @property
    def is_released(self) -> Array:
        return self.strikes >= _STRIKES


class Crossing(NamedTuple):
    index: Scalar  # Of the element that switches, or -1.
    t: Array


class Lookout:
    def __init__(self, field: SwitchedField, dense: Dense, unpack: Callable[[Packed], PyTree]) -> None:
        self.field, self.size, self._dense, self._unpack = field, size_of(field.watched), dense, unpack
        sites, time = [site for group in field.watched for site in group.sites], len(field.constants)
        self._read_time = np.repeat([time in x.flow.sources for x in sites], [x.aval.size for x in sites])

    def first(self, timed: Array, t: Array, y: Packed) -> Watch:
        zeros, none = jnp.zeros(self.size, self.field.dtype), jnp.zeros(self.size, bool)
        return self._settled(
            Watch(zeros, none, jnp.zeros(self.size, np.int32), jnp.full_like(t, np.inf)), timed, t, y, none
        )

    def _settled(self, watch: Watch, timed: Array, t: Array, y: Packed, kept: Array) -> Watch:
        """On the levels that the state is on. The elements that are `kept` stay as they are, and may then be due."""
        levels, due = watch.levels, []
        for group in self.field.watched:
            (flight,) = self.field.flights([group], Levels(timed, levels), t, self._unpack(y))
            k, old = flight.level(flight.position), levels[group.part]
            due.append(kept[group.part] & (k != old) & ~watch.is_released[group.part])
            k = jnp.where(watch.is_released[group.part], np.nan, jnp.where(due[-1], old, k))
            levels = jnp.concatenate([levels[: group.part.start], k, levels[group.part.stop :]])
        return watch._replace(levels=levels, due=jnp.concatenate(due))

    def clearances(self, watch: Watch, timed: Array, t: Array, y: Packed) -> Array:
        """The margins, which are positive just where the element is on its level, whatever the rounding."""
        flights, parts = self.field.flights(self.field.watched, Levels(timed, watch.levels), t, self._unpack(y)), []
        least = float(jnp.finfo(self.field.dtype).tiny) ** 0.9
        for flight, group in zip(flights, self.field.watched, strict=True):
            k, found = watch.levels[group.part], flight.level(flight.position)
            is_off, margin = (found != k) & (found == found), flight.margin(k)
            parts.append(jnp.where(is_off, jnp.fmin(margin, -least), jnp.fmax(margin, least)))
        return jnp.where(watch.is_released, 1, jnp.concatenate(parts))

    def locate(
        self, watch: Watch, timed: Array, step: Interval, y0: Packed, stages: PyTree, wanted: Scalar
    ) -> tuple[Crossing, Packed, Scalar]:
        """The first switch in a step, the state just beyond it, and by how much the next step may grow."""
        interpolant, length = self._dense.interpolant(step, y0, stages), step.t1 - step.t0

        def point(theta: Array) -> tuple[Array, Packed]:
            t = jnp.where(theta >= 1, step.t1, step.t0 + theta * length)
            return t, list(self._dense.evaluate(step, interpolant, t))

        def values_at(theta: Array) -> Array:
            return self.clearances(watch, timed, *point(theta))

        first, is_due = self.clearances(watch, timed, step.t0, y0), wanted & jnp.any(watch.due)
        precision, wanted = jnp.maximum(eps(length) * abs(step.t1) / length, eps(length) ** 0.85), wanted & ~is_due
        found = search(values_at, signs_at(abs(first)), np.zeros(0), precision, wanted & (length > 0), brackets=True)

        def refined(_: PyTree) -> tuple[Crossing, Packed]:
            low, flags = jnp.maximum(found.theta - found.width, 0), found.signs.values < 0
            theta = narrowed(lambda x: jnp.min(jnp.where(flags, values_at(x), np.inf)), low, found.theta, precision)
            t, y = point(theta)
            index = first_index(self.clearances(watch, timed, t, y) < 0)
            return Crossing(jnp.where(index < 0, found.index, index), t), y

        at_once: tuple[Crossing, Packed] = Crossing(jnp.where(is_due, first_index(watch.due), -1), step.t0), list(y0)
        crossing, y = when(found.index >= 0, refined, at_once)
        return crossing, y, self._growth(first, values_at, length, wanted)

    def _growth(self, first: Array, values_at: Callable[[Array], Array], like: Array, wanted: Scalar) -> Scalar:
        """Steps follow the state, but nothing else would make them follow a margin that swings with time."""
        if not self._read_time.any():
            return np.inf
        samples = jnp.stack([first, *(values_at(0 * like + theta) for theta in (0.25, 0.5, 0.75, 1))])
        fourth = abs(samples[0] + samples[4] - 4 * (samples[1] + samples[3]) + 6 * samples[2])
        roughness = jnp.where(self._read_time, fourth / jnp.max(abs(samples), axis=0), 0)
        roughness = cast(jnp.max(jnp.where(wanted & (roughness == roughness), roughness, 0)), like.dtype)
        return jnp.maximum(single_power(10 * roughness, -0.25), 0.7)

    def switched(self, watch: Watch, timed: Array, t: Array, y: Packed, first: Scalar, in_turn: Scalar) -> Watch:
        """With each element on the level that the state is on, or only the `first` if they go `in_turn`."""
        is_off = self.clearances(watch, timed, t, y) < 0
        kept = in_turn & is_off & (np.arange(self.size, dtype=np.int32) != first)
        penalty = cast(sum(count * cast(watch.travel < most, np.int32) for most, count in _PENALTIES), np.int32)
        strikes = watch.strikes + penalty * cast(is_off & ~kept, np.int32)
        strikes = jnp.where((penalty > 0) | watch.is_released, strikes, 0)
        travel = jnp.where(jnp.any(is_off), 0, watch.travel)
        return self._settled(watch._replace(strikes=strikes, travel=travel), timed, t, y, kept)

    def arrival(self, levels: Levels, crossing: Crossing, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        """The time of a switch and the state there, with their derivatives."""
        interpolant = self._dense.interpolant(step, y0, stages)

        def state(t: Array) -> Packed:
            return list(self._dense.evaluate(step, interpolant, t))

        def margins(t: Array) -> Array:
            return self.field.margins(self.field.watched, levels, t, self._unpack(state(t)))

        t = moving_root(margins, crossing.index, crossing.t, step.t0)
        return t, state(t)
