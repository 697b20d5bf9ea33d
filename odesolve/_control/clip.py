"""Making an adaptive controller step to given times. A solve gives them to its `Breakpoints`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.checks import optional_count, require_instance, show
from .._core.conditions import Condition
from .._core.dtypes import time_dtype
from .._core.errors import InputError
from .._core.kinds import is_traced
from .._core.overrides import replace_fields
from .._core.results import RESULTS, code_of, first_failure, result_of
from .._core.time_checks import as_times
from .._core.times import beside
from .._core.trees import cast, read_row, stop_gradient, write_row
from .._core.types import Norm, PyTree, Scalar
from .base import AbstractAdaptiveStepSizeController, Adapted


def _first_after(times: Any, t: Array) -> Array:
    """The first of the sorted `times` after `t`, or infinity."""
    times = cast(times, t.dtype)
    index = jnp.searchsorted(stop_gradient(times), t, side="right")
    return jnp.where(index < len(times), read_row(times, index), np.inf)


def _sorted_times(name: str, times: Any) -> Any:
    if times is None or len(times := as_times(name, times)) == 0:
        return None
    if is_traced(times):
        return jnp.sort(times)
    if np.isnan(times).any():
        raise InputError(f"`{name}` must not hold NaN, but got {show(times)}.")
    return np.sort(times)


class _ClipState(NamedTuple):
    inner: PyTree
    rejected: Array | None  # A stack of the ends of rejected steps, the earliest on top.
    depth: Array | None


class ClipStepSizeController(AbstractAdaptiveStepSizeController):
    """Shorten the steps of an adaptive `controller` so that they end at given times.

    Args:
        controller: Chooses the steps otherwise.
        step_ts: Times to step to exactly, in any order. Those outside the solve are ignored.
        jump_ts: Times at which the field is discontinuous. A step ends at the float before each and the next
            starts at the float after, so no stage sees the wrong side. Derivatives flow through these times.
        store_rejected_steps: Step later to the end of every rejected step, remembering up to this many. Noise
            that has been sampled there then cannot bias the solution.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import ClipStepSizeController, ODETerm, PIDController, Tsit5, diffeqsolve
        >>> term = ODETerm(lambda t, y, args: jnp.where(t < 0.25, 2.0, 0.0))
        >>> controller = ClipStepSizeController(PIDController(rtol=1e-3, atol=1e-3), jump_ts=[0.25])
        >>> round(float(diffeqsolve(term, Tsit5(), 0, 1, 1.0, 0.0, stepsize_controller=controller).ys[0]), 6)
        0.5
    """

    controller: AbstractAdaptiveStepSizeController
    step_ts: Any
    jump_ts: Any
    store_rejected_steps: int | None = eqx.field(static=True)

    def __init__(
        self,
        controller: AbstractAdaptiveStepSizeController,
        step_ts: Any = None,
        jump_ts: Any = None,
        store_rejected_steps: int | None = None,
    ) -> None:
        require_instance("controller", controller, AbstractAdaptiveStepSizeController, "PIDController(rtol, atol)")
        self.controller = controller
        self.step_ts = _sorted_times("step_ts", step_ts)
        self.jump_ts = _sorted_times("jump_ts", jump_ts)
        self.store_rejected_steps = optional_count("store_rejected_steps", store_rejected_steps, 1)

    @property  # type: ignore[misc]
    def rtol(self) -> PyTree:
        return self.controller.rtol

    @property  # type: ignore[misc]
    def atol(self) -> PyTree:
        return self.controller.atol

    @property  # type: ignore[misc]
    def norm(self) -> Norm:  # type: ignore[override]
        return self.controller.norm

    def wrap(self, direction: Scalar) -> "ClipStepSizeController":
        def turned(times: Any) -> Any:
            return None if times is None else jnp.where(direction > 0, times, -times[::-1])

        inner = self.controller.wrap(direction)
        return replace_fields(self, controller=inner, step_ts=turned(self.step_ts), jump_ts=turned(self.jump_ts))

    def _next_jump(self, start: Array) -> Array:
        """One that is only a float away leaves no room for a step, and counts as passed."""
        return _first_after(self.jump_ts, beside(start, 1))

    def _clipped(self, start: Array, end: Array) -> Array:
        if self.step_ts is not None:
            end = jnp.minimum(end, _first_after(self.step_ts, start))
        if self.jump_ts is not None:
            jump = self._next_jump(start)
            end = jnp.where(jump < np.inf, jnp.minimum(end, beside(jump, -1)), end)
        return end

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
    ) -> tuple[Scalar, _ClipState]:
        end, inner = self.controller.init(terms, t0, t1, y0, dt0, args, func, error_order)
        dtype = time_dtype([t0, end])
        return self._clipped(cast(t0, dtype), cast(end, dtype)), self._first_state(inner, dtype)

    def _first_state(self, inner: PyTree, dtype: Any) -> _ClipState:
        if self.store_rejected_steps is None:
            return _ClipState(inner, None, None)
        return _ClipState(inner, jnp.zeros(self.store_rejected_steps + 1, dtype), jnp.zeros((), int))

    def adapt_step_size(
        self,
        t0: Scalar,
        t1: Scalar,
        y0: PyTree,
        y1_candidate: PyTree,
        args: PyTree,
        y_error: PyTree | None,
        error_order: Scalar | None,
        controller_state: _ClipState,
    ) -> Adapted:
        keep, start, end, jumped, inner, result = self.controller.adapt_step_size(
            t0, t1, y0, y1_candidate, args, y_error, error_order, controller_state.inner
        )
        dtype = time_dtype([t0, t1, end])
        t0, t1, start, end = (cast(t, dtype) for t in (t0, t1, start, end))
        state = controller_state._replace(inner=inner)
        if self.jump_ts is not None:
            jump = self._next_jump(t0)
            reached = keep & (jump < np.inf) & (t1 >= beside(jump, -1))
            start = jnp.where(reached, beside(jump, 1), start)
            # After a very short step, the next must still get beyond the floats that the jump skips.
            end = jnp.where(reached, jnp.maximum(end, beside(start, 1)), end)
            jumped = jumped | reached
        end, state, code = self._revisit(keep, t1, start, end, state, code_of(result))
        return keep, start, self._clipped(start, end), jumped, state, result_of(code)

    def _revisit(self, keep: Scalar, t1: Array, start: Array, end: Array, state: Any, code: Scalar) -> tuple[Any, ...]:
        def top(stack: Array, depth: Array) -> Array:
            return jnp.where(depth > 0, read_row(stack, jnp.maximum(depth - 1, 0)), np.inf)

        if self.store_rejected_steps is None:
            return end, state, code
        earliest = top(state.rejected, state.depth)
        stack = write_row(state.rejected, state.depth, t1)
        pushed, popped = jnp.logical_not(keep) & (t1 < earliest), keep & (start >= earliest)
        depth = state.depth + cast(pushed, int) - cast(popped, int)
        code = first_failure(code, depth > len(stack) - 1, RESULTS.max_steps_rejected)
        return jnp.minimum(end, top(stack, depth)), state._replace(rejected=stack, depth=depth), code

    def _conditions(self, t0: Scalar, t1: Scalar, y0: PyTree) -> Iterable[Condition]:
        return self.controller._conditions(t0, t1, y0)
