"""Steps that are shorter than the spacing of floats, for a fast transient at the start or after a jump.

The state moves on while the time stays on its float, until the steps add up to the next one. So the field is never
shown a time that is off by more than one float.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.results import RESULTS, SUCCESS, code_of
from .._core.times import Times, beside, eps
from .._core.trees import select, stop_gradient
from .._native.hints import rarely
from .._solvers.method import Interval
from .._tracing.flow import when
from .controller import Verdict

# They are allowed within so many floats of a start, if one float is at most this share of the solve. A solve that
# needs them elsewhere has blown up, or its times are too coarse for it.
_FLOATS, _SHARE = 256, 1e-4


class SubFloat(NamedTuple):
    start: Array  # `t0`, or the last jump.
    spent: Array  # How far the state is beyond the time.
    length: Array  # Of the next step, if that stays on its float.


class SubFloatSteps:
    def __init__(self, times: Times) -> None:
        self._times = times

    def init(self) -> SubFloat:
        t0 = stop_gradient(self._times.t0)
        return SubFloat(t0, jnp.zeros_like(t0), jnp.zeros_like(t0))

    def first_end(self, t_end: Array) -> Array:
        t0 = stop_gradient(self._times.t0)
        return jnp.where((t_end == t0) & (t0 < self._times.t1), beside(t0, 1), t_end)

    def lagging(self, step: Interval, subfloat: SubFloat) -> Interval:
        """`step` with its true length."""
        lag = jnp.where(rarely(step.t1 == step.t0), -subfloat.length, subfloat.spent)
        return step._replace(lag=select(step.is_empty, jnp.zeros_like(lag), lag))

    def revised(self, verdict: Verdict, step: Interval, subfloat: SubFloat) -> tuple[Verdict, SubFloat]:
        """A way on, where the step has collapsed."""
        subfloat = subfloat._replace(start=select(step.after_jump, step.t0, subfloat.start))
        is_due = (verdict.code == code_of(RESULTS.step_size_collapsed)) | (step.lag != 0)
        t_end, code, subfloat = when(
            is_due, lambda old: self._onward(verdict, step, old[2]), (verdict.t_end, verdict.code, subfloat)
        )
        return verdict._replace(t_end=t_end, code=code), subfloat

    def _onward(self, verdict: Verdict, step: Interval, subfloat: SubFloat) -> tuple[Array, Array, SubFloat]:
        """A step either stays on its float or ends on a later one. Once one has stayed, that is the very next."""
        (t0, t1, *_), t, length = self._times, verdict.t_next, verdict.length
        assert length is not None
        spent = jnp.where(t > step.t0, 0, subfloat.spent + jnp.where(verdict.accepted, step.length, 0))
        following = beside(t, 1)
        gap, later = following - t, jnp.where(verdict.accepted, verdict.t_end, beside(step.t1, -1))
        t_end = jnp.where(spent + length < gap, t, jnp.where(spent > 0, following, jnp.maximum(later, following)))
        is_early = (t - subfloat.start <= _FLOATS * gap) & (gap <= _SHARE * (t1 - t0))
        moves = length > 16 * eps(t) * spent + float(jnp.finfo(t.dtype).tiny) ** 0.9
        collapsed = code_of(RESULTS.step_size_collapsed)
        code = jnp.where((verdict.code == collapsed) & is_early & moves, SUCCESS, verdict.code)
        return t_end, code, SubFloat(subfloat.start, spent, length)
