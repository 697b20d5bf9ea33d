"""Noticing that a differentiated solve has stepped across a jump, whose motion its derivative then leaves out.

Whether a switch that is not located does any harm shows only as the solve runs: it may never flip, or the field may
be continuous there after all. So the straight line across each step is searched for a jump in the field itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._control.norm import Taken
from ..._core.derivatives import is_differentiated
from ..._core.trees import cast, either, scale
from ..._core.types import Packed, Scalar
from ..._field.hidden import Suspect, crossing_test
from ..._field.sites import Site
from ..._field.switched import Levels, each_element
from ..._tracing.flow import repeat, when
from ..source import Arrival, Change, End, Source
from .gauge import JumpGauge
from .survey import Survey
from .switches import Switches

# The roughest quarter of the line is taken so many times over. In each, a kink's roughness falls to a quarter, and that
# of a square root to a half. A jump keeps more than this share.
_ROUNDS, _KEPT = 10, 0.7
_QUARTERS = np.linspace(0, 1, 5)


class _Zoom(NamedTuple):
    start: Array
    rounds: Scalar
    size: Array  # Of the roughest quarter, where 1 is the least that matters.
    before: Array


class MissedSwitches(Source):
    """It ends no step. Its state is whether a jump was missed.

    `unlocated` are the sites that may move and are never located. Located ones count while they are let go, or always
    if the derivative `ignores_all` of them. The survey's suspects count in a step that may have crossed one.
    """

    name = "missed switches"

    def __init__(
        self, survey: Survey, gauge: JumpGauge, unlocated: list[Site], is_wanted: Scalar, ignores_all: bool
    ) -> None:
        self._gauge, self._ignores_all, field = gauge, ignores_all, gauge.field
        self._may_move = ~each_element(field.watched, lambda site: site.is_fixed)
        watched = [x for group in field.watched for x in group.sites if not x.is_fixed]

        def timed_move(sites: Sequence[Site | Suspect]) -> Scalar:
            return is_differentiated(survey.inputs_of([x for x in sites if not survey.reads_state(x)]))

        def moves(sites: Sequence[Site | Suspect]) -> Scalar:
            return timed_move(sites) | (is_wanted & any(map(survey.reads_state, sites)))

        self._is_wanted = is_wanted
        self._is_always = moves(unlocated) | (is_wanted & bool(ignores_all and watched))
        self._suspects_move = moves(list(survey.suspects))
        self._may_jump = survey.suspects and crossing_test(survey.function, survey.constants, survey.suspects)
        # Otherwise the line stays at one time, so that it passes no switch that does not move.
        unheld: list[Site | Suspect] = [*unlocated, *survey.suspects]
        of_state = filter(survey.reads_state, unheld)
        self._moves_in_time = timed_move(unheld) | any(map(survey.reads_time, [*of_state, *watched]))

    def init(self, y0: Packed) -> Scalar:
        return np.False_

    def mode(self, state: Scalar) -> None:
        return None

    def crossed(self, state: Scalar, arrival: Arrival) -> tuple[Scalar, Change]:
        levels, is_let_go = self._levels(arrival)
        may_have_jumped = either(self._is_always, self._is_wanted & is_let_go, self._crosses_suspect(arrival))
        is_wanted = arrival.accepted & ~state & may_have_jumped
        return when(is_wanted, lambda _: self._has_jump(levels, arrival.taken, (arrival.t, arrival.y)), state), Change()

    def _crosses_suspect(self, arrival: Arrival) -> Scalar:
        if not (may_jump := self._may_jump):
            return False
        (t0, y0, *_), unpack = arrival.taken.start, self._gauge.unpack
        ends = (t0, unpack(y0)), (arrival.t, unpack(arrival.y))
        return when(self._suspects_move, lambda _: may_jump(*ends), np.False_)

    def _levels(self, arrival: Arrival) -> tuple[Levels, Scalar]:
        """Those of the step without the ones that are let go by its end, and whether any of these may move."""
        if (mode := arrival.taken.recalled.choice.modes.get(Switches.name)) is None:
            return Levels(*jnp.zeros((2, 0), self._gauge.field.dtype)), False
        if (watch := arrival.states[Switches.name].watch) is None:
            return mode.hold.levels, False
        is_let_go = watch.is_released | mode.is_loose | self._ignores_all
        levels = mode.hold.levels._replace(watched=jnp.where(is_let_go, np.nan, mode.hold.levels.watched))
        return levels, jnp.any(is_let_go & self._may_move)

    def _has_jump(self, levels: Levels, taken: Taken, end: End) -> Scalar:
        (t0, y0, *_), (t1, y1) = taken.start, end

        def values(theta: Array) -> Array:
            t = t0 + jnp.where(self._moves_in_time, theta, 0.5) * (t1 - t0)
            y = [jnp.where(theta < 1, a + scale(theta, b - a), b) for a, b in zip(y0, y1, strict=True)]
            return self._gauge.values(levels, t, y)

        def closer(zoom: _Zoom) -> _Zoom:
            width = 0.25 ** cast(zoom.rounds, t0.dtype)
            samples = lax.map(values, zoom.start + width * cast(_QUARTERS, t0.dtype))
            rises = samples[1:] - samples[:-1]
            median = (rises.sum(0) - rises.max(0) - rises.min(0)) / 2
            sizes = jnp.nan_to_num(abs(rises - median[None]) / self._gauge.least(samples, y0)[None]).max(1, initial=0)
            start = zoom.start + width * 0.25 * cast(jnp.argmax(sizes), t0.dtype)
            return _Zoom(start, zoom.rounds + 1, sizes.max(), zoom.size)

        zero = jnp.zeros_like(t0)
        found = repeat(lambda x: (x.size > 1) & (x.rounds < _ROUNDS), closer, _Zoom(zero, jnp.int32(0), zero + 2, zero))
        return (found.size > 1) & (found.size > _KEPT * found.before)
