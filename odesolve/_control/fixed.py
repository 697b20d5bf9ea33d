"""Controllers whose steps are known beforehand."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.checks import show
from .._core.conditions import Condition
from .._core.direction import directed
from .._core.dtypes import time_dtype
from .._core.errors import InputError
from .._core.overrides import replace_fields
from .._core.results import RESULTS
from .._core.time_checks import as_times, rounding_slack
from .._core.trees import cast, read_row
from .._core.types import PyTree, Scalar
from .base import AbstractStepSizeController, Adapted


class _Grid(NamedTuple):
    step: Array  # Counting from 1.
    last: Array
    t0: Array
    t1: Array
    dt: Array

    @property
    def end(self) -> Array:
        step = cast(self.step, self.dt.dtype)
        return jnp.where(step >= self.last, self.t1, self.t0 + step * self.dt)


class ConstantStepSize(AbstractStepSizeController):
    """Steps of `dt0`, and a shorter last one if `dt0` does not divide the interval. The default.

    Step k ends at `t0 + k * dt0`, so rounding errors do not add up. Nothing controls the error: choose
    `PIDController` unless you know that `dt0` is small enough.

    Example:
        >>> from odesolve import Euler, ODETerm, SaveAt, diffeqsolve
        >>> term = ODETerm(lambda t, y, args: -y)
        >>> print(diffeqsolve(term, Euler(), 0, 1, 0.375, 1.0, saveat=SaveAt(steps=True), max_steps=4).ts)
        [0.375 0.75  1.      inf]
    """

    def wrap(self, direction: Scalar) -> "ConstantStepSize":
        return self

    def init(
        self,
        terms: PyTree,
        t0: Scalar,
        t1: Scalar,
        y0: PyTree,
        dt0: Scalar | None,
        args: PyTree,
        func: Callable[..., PyTree],
        error_order: Scalar | None,
    ) -> tuple[Scalar, _Grid]:
        if dt0 is None:
            raise InputError(
                "`dt0` is None, but constant steps need a size. Pass `dt0`, or choose adaptive steps with "
                "`stepsize_controller=PIDController(rtol=..., atol=...)`."
            )
        dtype = time_dtype([t0, t1, dt0])
        t0, t1, dt = (cast(t, dtype) for t in (t0, t1, dt0))
        steps, eps = (t1 - t0) / dt, float(jnp.finfo(dtype).eps)
        # A remainder that rounding `t0`, `t1` and `dt0` could have made is not a step of its own.
        rounding = jnp.minimum(eps * ((abs(t0) + abs(t1)) / abs(dt) + 2 * steps), 0.5)
        grid = _Grid(jnp.ones((), int), jnp.ceil(steps - rounding), t0, t1, dt)
        return grid.end, grid

    def adapt_step_size(
        self,
        t0: Scalar,
        t1: Scalar,
        y0: PyTree,
        y1_candidate: PyTree,
        args: PyTree,
        y_error: PyTree | None,
        error_order: Scalar | None,
        controller_state: _Grid,
    ) -> Adapted:
        grid = controller_state._replace(step=controller_state.step + 1)
        return True, t1, grid.end, False, grid, RESULTS.successful


def _runs_from_t0_to_t1(xp: Any, t0: Any, t1: Any, ts: Any) -> Scalar:
    slack = rounding_slack(xp, t0, t1, ts)
    monotonic = xp.all(xp.where(t1 > t0, ts[1:] > ts[:-1], ts[1:] < ts[:-1]))
    return monotonic & (abs(ts[0] - t0) <= slack) & (abs(ts[-1] - t1) <= slack)


class StepTo(AbstractStepSizeController):
    """Step to exactly the times `ts`, which run from `t0` to `t1`. Pass `dt0=None`.

    Choose it to follow a grid of data, or to repeat the steps of another solve.

    Example:
        >>> from odesolve import Euler, ODETerm, StepTo, diffeqsolve
        >>> term = ODETerm(lambda t, y, args: y)
        >>> print(diffeqsolve(term, Euler(), 0, 3, None, 1.0, stepsize_controller=StepTo([0, 1, 3])).ys)
        [6.]
    """

    ts: Any

    def __init__(self, ts: Any) -> None:
        self.ts = as_times("ts", ts)
        if len(self.ts) < 2:
            raise InputError(f"`ts` must hold at least `t0` and `t1`, but got {show(ts)}.")

    def wrap(self, direction: Scalar) -> "StepTo":
        return replace_fields(self, ts=directed(direction, self.ts))

    def init(
        self,
        terms: PyTree,
        t0: Scalar,
        t1: Scalar,
        y0: PyTree,
        dt0: None,
        args: PyTree,
        func: Callable[..., PyTree],
        error_order: Scalar | None,
    ) -> tuple[Scalar, tuple[Array, Array]]:
        if dt0 is not None:
            raise InputError("`dt0` must be None with `StepTo`, whose `ts` already give the first step.")
        state = (jnp.ones((), int), cast(t1, time_dtype([t1, self.ts])))
        return self._end(state), state

    def _end(self, state: tuple[Array, Array]) -> Array:
        index, t1 = state
        return jnp.where(index >= len(self.ts) - 1, t1, cast(read_row(self.ts, index), t1.dtype))

    def adapt_step_size(
        self,
        t0: Scalar,
        t1: Scalar,
        y0: PyTree,
        y1_candidate: PyTree,
        args: PyTree,
        y_error: PyTree | None,
        error_order: Scalar | None,
        controller_state: tuple[Array, Array],
    ) -> Adapted:
        state = (controller_state[0] + 1, controller_state[1])
        return True, t1, self._end(state), False, state, RESULTS.successful

    def _conditions(self, t0: Scalar, t1: Scalar, y0: PyTree) -> Iterable[Condition]:
        yield Condition(RESULTS.invalid_step_ts, _runs_from_t0_to_t1, {"t0": t0, "t1": t1, "ts": self.ts})
