"""Any controller, bound to one solve: it acts on packed states, in solver time, and never passes `t1`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.errors import InputError
from .._core.jit import split_arrays
from .._core.norms import rms_norm
from .._core.results import RESULTS, code_of, first_failure
from .._core.trees import all_finite, cast, is_numeric, select, stop_gradient, widest_dtype, with_tangent_of, zeros_like
from .._core.types import Leaves, Packed, PyTree, Scalar
from .._solvers.stepper import Accuracy, Advice, Interval
from .._terms.equation import Equation
from .base import AbstractAdaptiveStepSizeController, AbstractStepSizeController
from .tolerance import error_size, packed

Rate = Callable[[Scalar, Packed], Packed]


@dataclass(frozen=True)
class Times:
    """The ends of a solve and its first step, in solver time."""

    t0: Array
    t1: Array
    dt0: Array | None
    may_be_empty: bool  # Whether `t0` can equal `t1`.

    @property
    def empty(self) -> Scalar:
        return self.t0 == self.t1 if self.may_be_empty else False


class Verdict(NamedTuple):
    accepted: Scalar
    start: Array  # Of the next attempt.
    end: Array
    jumped: Scalar
    state: Leaves
    code: Scalar


class Pacer:
    def __init__(
        self, controller: AbstractStepSizeController, equation: Equation, times: Times, y0: PyTree, error_order: Any
    ) -> None:
        self.controller = controller.wrap(equation.direction)
        self.equation, self.times, self.error_order = equation, times, error_order
        self.may_jump = self.controller._may_jump()
        self.is_adaptive = isinstance(controller, AbstractAdaptiveStepSizeController)
        frozen = stop_gradient(self.controller)
        on_packed = frozen._on_packed(equation.layout, stop_gradient(y0))
        self._takes_packed = on_packed is not None
        self._judge: Any = frozen if on_packed is None else on_packed

    def _view(self, x: Packed | None) -> PyTree:
        return x if self._takes_packed or x is None else self.equation.layout.unpack(x)

    def error_norm(self, error: Packed, y0: Packed, y1: Packed) -> Scalar:
        if not self.is_adaptive:
            return rms_norm(error)
        judge = self._judge
        return error_size(judge.rtol, judge.atol, judge.norm, *map(self._view, (error, y0, y1)))

    def tolerances(self) -> tuple[PyTree, PyTree]:
        controller, layout = stop_gradient(self.controller), self.equation.layout
        y0 = layout.unpack(self.equation.y0)
        return packed("rtol", controller.rtol, layout, y0), packed("atol", controller.atol, layout, y0)

    def accuracy(self, interpolates: bool) -> Accuracy:
        return Accuracy(self.error_norm, self.tolerances if self.is_adaptive else None, interpolates)

    @property
    def shortest(self) -> Array:
        given = self.controller._shortest()
        return stop_gradient(cast(0 if given is None else given, self.times.t0.dtype))

    @property
    def can_start_again(self) -> bool:
        return self._takes_packed and self.is_adaptive and self.equation.is_ode

    def first_end(self, t: Array, y: Packed, rate: Rate) -> Array:
        """The end of a step that is fitted to the problem as it is at `t`, like a first one."""
        terms, args = self.equation.terms, self.equation.args
        end, _ = self._judge.init(
            terms, t, self.times.t1, list(y), None, args, lambda _, t, y, __: rate(t, y), self.error_order
        )
        return self._clipped(t, end, True)

    def start(self, y0: Packed, rate: Rate, func: Callable[..., PyTree], passed: PyTree) -> tuple[Array, Leaves, int]:
        """The end of the first step, the controller's state, and how often it evaluated the field."""
        times, equation = self.times, self.equation
        terms, args, t0, t1, dt0, y0, passed = stop_gradient(
            (equation.terms, equation.args, times.t0, times.t1, times.dt0, list(y0), passed)
        )
        calls: list[None] = []

        def counted(terms: PyTree, t: Scalar, y: PyTree, args: PyTree) -> PyTree:
            calls.append(None)
            return rate(t, y) if self._takes_packed else func(terms, t, y, args)

        end, state = self._judge.init(terms, t0, t1, self._view(y0), dt0, args, counted, self.error_order)
        end = select(times.empty, t1, self._clipped(t0, cast(end, t0.dtype), True))
        if passed is not None:
            fresh, state = state, self._judge._resume(state, passed)
            if jax.tree.structure(state) != jax.tree.structure(fresh):
                raise InputError(
                    f"`controller_state` must come from a solve with the same kind of controller: expected "
                    f"{jax.tree.structure(fresh)}, but got {jax.tree.structure(passed)}."
                )
        arrays, self._skeleton = split_arrays(state, is_numeric)
        return stop_gradient(end), self._settled(stop_gradient([jnp.asarray(x) for x in arrays]), y0), len(calls)

    def _settled(self, state: Leaves, y0: Packed) -> Leaves:
        """`state` with the dtypes that it has after a step: a user's `init` may hold Python numbers."""
        if self._takes_packed or not state:
            return state
        t0, t1 = self.times.t0, self.times.t1
        later = jax.eval_shape(lambda: self._adapt(t0, t1, y0, y0, zeros_like(y0), state, None)[4])
        return [cast(x, widest_dtype([x, new.dtype])) for x, new in zip(state, later, strict=True)]

    def public_state(self, state: Leaves) -> PyTree:
        return self._skeleton.fill(state)

    def _adapt(
        self, t0: Array, t1: Array, y0: Packed, y1: Packed, error: Packed | None, state: Leaves, advice: Advice | None
    ) -> Any:
        # Only the built-in controllers, which are those that take packed states, understand advice.
        order = self.error_order if advice is None else advice if self._takes_packed else advice.order
        *verdict, new, result = self._judge.adapt_step_size(
            t0, t1, *map(self._view, (y0, y1)), self.equation.args, self._view(error), order,
            self.public_state(state),
        )  # fmt: skip
        arrays, skeleton = split_arrays(new, is_numeric)
        if skeleton.structure != self._skeleton.structure:
            raise InputError(
                f"`{type(self.controller).__name__}.adapt_step_size` must return a state with the structure of "
                f"`init`'s, {self._skeleton.structure}, but it returned {skeleton.structure}."
            )
        return *verdict, arrays, code_of(result)

    def judge(
        self, t0: Array, t1: Array, y0: Packed, y1: Packed, error: Packed | None, state: Leaves, advice: Advice | None
    ) -> Verdict:
        """A trial that overflowed can have a small estimate, so the controller is shown a non-finite one."""
        if self.controller._rejects_nan() and error is not None:
            error = [x + (y - y) for x, y in zip(error, y1, strict=True)]
            accepted, start, end, jumped, new, code = self._adapt(t0, t1, y0, y1, error, state, advice)
        else:
            finite = all_finite(y1)
            error = error and [jnp.where(finite & ~jnp.isnan(x), x, np.array(np.inf, x.dtype)) for x in error]
            accepted, start, end, jumped, new, code = self._adapt(t0, t1, y0, y1, error, state, advice)
            accepted, code = accepted & finite, first_failure(code, accepted & ~finite, RESULTS.nonfinite)
        start, end = (cast(t, t0.dtype) for t in (start, end))
        start = jnp.minimum(start, self.times.t1) if self.may_jump else start
        end = self._clipped(start, end, accepted)
        # A rejected step of a few floats can round back to the same end, and be tried for ever.
        stuck = jnp.logical_not(accepted) & (end >= t1) & (t1 - t0 <= 1024 * _eps(t0) * abs(t0))
        collapsed = (start < self.times.t1) & (~(end > start) | stuck)
        code = first_failure(code, collapsed, RESULTS.step_size_collapsed)
        return Verdict(
            accepted, start, end, jumped, [cast(x, old.dtype) for x, old in zip(new, state, strict=True)], code
        )

    def _clipped(self, start: Array, end: Array, may_stretch: Scalar) -> Array:
        """Stop at `t1`, and reach it rather than leave a step of a few rounding errors."""
        t1 = stop_gradient(self.times.t1)
        if self.controller._lands_exactly():
            return jnp.minimum(end, t1)
        sliver = jnp.minimum(100 * _eps(t1) * abs(t1), 0.01 * (end - start))
        return jnp.where((end >= t1) | (may_stretch & (t1 - end <= sliver)), t1, end)

    def interval(self, t0: Array, t1: Array, after_jump: Scalar | None) -> Interval:
        return Interval(t0, t1, False if after_jump is None else after_jump, self.controller._horizon(t0))

    def differentiable_end(self, start: Array, end: Array, index: Scalar) -> Array:
        """The recorded `end` of a step, moving with whatever pinned it there. Otherwise the step keeps its size."""
        times = self.times
        source = self.controller._end_source(times.t0, start, end, times.dt0, index)
        return with_tangent_of(jnp.where(end == times.t1, times.t1, source), end)


def _eps(t: Array) -> float:
    return float(jnp.finfo(t.dtype).eps)
