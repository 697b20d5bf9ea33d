"""Making an adaptive controller step to given times."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.checks import optional_count, require_instance, show
from .._core.conditions import Condition, as_times
from .._core.dtypes import time_dtype
from .._core.errors import InputError
from .._core.layout import Layout
from .._core.overrides import keeps, replace_fields
from .._core.results import RESULTS, code_of, first_failure, result_of
from .._core.trees import cast, is_traced, read_row, stop_gradient, with_tangent_of, write_row
from .._core.types import Norm, PyTree, Scalar
from .base import AbstractAdaptiveStepSizeController, AbstractStepSizeController, Adapted

_LONGEST_LINEAR_SEARCH = 16


def _beside(t: Array, side: int) -> Array:
    """The nearest float before or after `t`. Subnormal numbers are skipped, as hardware may flush them to zero."""
    t, info = stop_gradient(t), jnp.finfo(t.dtype)
    nearest = jnp.nextafter(t, np.array(side * np.inf, t.dtype))
    smallest = side * float(info.tiny / info.eps)
    return jnp.where(abs(t) <= abs(smallest), t + smallest, nearest)


def _first_after(times: Any, t: Array, *, or_at: bool = False) -> Array:
    """The first of the sorted `times` after `t`, or infinity."""
    times = cast(times, t.dtype)
    method = "compare_all" if len(times) <= _LONGEST_LINEAR_SEARCH else "scan"
    index = jnp.searchsorted(stop_gradient(times), t, side="left" if or_at else "right", method=method)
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
        return _first_after(self.jump_ts, _beside(start, 1))

    def _clipped(self, start: Array, end: Array) -> Array:
        if self.step_ts is not None:
            end = jnp.minimum(end, _first_after(self.step_ts, start))
        if self.jump_ts is not None:
            jump = self._next_jump(start)
            end = jnp.where(jump < np.inf, jnp.minimum(end, _beside(jump, -1)), end)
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
        state = _ClipState(inner, None, None)
        if self.store_rejected_steps is not None:
            state = _ClipState(inner, jnp.zeros(self.store_rejected_steps + 1, dtype), jnp.zeros((), int))
        return self._clipped(cast(t0, dtype), cast(end, dtype)), state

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
            reached = keep & (jump < np.inf) & (t1 >= _beside(jump, -1))
            start = jnp.where(reached, _beside(jump, 1), start)
            # After a very short step, the next must still get beyond the floats that the jump skips.
            end = jnp.where(reached, jnp.maximum(end, _beside(start, 1)), end)
            jumped = jumped | reached
        if self.store_rejected_steps is not None:
            end, state, result = self._revisit(keep, t1, start, end, state, result)
        return keep, start, self._clipped(start, end), jumped, state, result

    def _revisit(self, keep: Scalar, t1: Array, start: Array, end: Array, state: Any, result: Any) -> tuple[Any, ...]:
        def top(stack: Array, depth: Array) -> Array:
            return jnp.where(depth > 0, read_row(stack, jnp.maximum(depth - 1, 0)), np.inf)

        earliest = top(state.rejected, state.depth)
        stack = write_row(state.rejected, state.depth, t1)
        pushed, popped = jnp.logical_not(keep) & (t1 < earliest), keep & (start >= earliest)
        depth = state.depth + cast(pushed, int) - cast(popped, int)
        result = result_of(first_failure(code_of(result), depth > len(stack) - 1, RESULTS.max_steps_rejected))
        return jnp.minimum(end, top(stack, depth)), state._replace(rejected=stack, depth=depth), result

    def _is_built_in(self) -> bool:
        return keeps(self, ClipStepSizeController, "init", "adapt_step_size")

    def _conditions(self, t0: Scalar, t1: Scalar, y0: PyTree) -> Iterable[Condition]:
        return self.controller._conditions(t0, t1, y0)

    def _on_packed(self, layout: Layout, y0: PyTree) -> AbstractStepSizeController | None:
        inner = self.controller._on_packed(layout, y0) if self._is_built_in() else None
        return None if inner is None else replace_fields(self, controller=inner)

    def _resume(self, fresh: _ClipState, passed: PyTree) -> PyTree:
        if not (self._is_built_in() and isinstance(passed, _ClipState)):
            return passed
        return fresh._replace(inner=self.controller._resume(fresh.inner, passed.inner))

    def _may_jump(self) -> bool:
        return self.jump_ts is not None or self.controller._may_jump() or not self._is_built_in()

    def _horizon(self, start: Scalar) -> Scalar | None:
        inner = self.controller._horizon(start)
        if self.jump_ts is None:
            return inner
        jump = self._next_jump(start)
        own = with_tangent_of(jump, _beside(jump, -1))
        return own if inner is None else jnp.minimum(own, inner)

    def _shortest(self) -> Scalar | None:
        return self.controller._shortest()

    def _rejects_nan(self) -> bool:
        return self._is_built_in() and self.controller._rejects_nan()

    def _lands_exactly(self) -> bool:
        return self.jump_ts is not None or self.controller._lands_exactly()

    def _end_source(self, t0: Scalar, start: Scalar, end: Scalar, dt0: Scalar, index: Scalar) -> Scalar:
        source = self.controller._end_source(t0, start, end, dt0, index)
        if self.step_ts is not None:
            knot = _first_after(self.step_ts, end, or_at=True)
            source = jnp.where(knot == end, knot, source)
        if self.jump_ts is not None:
            jump = _first_after(self.jump_ts, end)
            source = jnp.where(_beside(jump, -1) == end, jump, source)
        return source
