"""A step size controller bound to one solve. It acts on packed states in solver time, and settles each step's fate."""

import abc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.errors import InputError
from .._core.norms import rms_norm
from .._core.overrides import replace_fields
from .._core.power import single_power
from .._core.results import RESULTS, SUCCESS, code_of, first_code, first_failure
from .._core.times import Times, beside, eps
from .._core.trees import all_finite, cast, either, select, stop_gradient
from .._core.types import Packed, PyTree, Scalar
from .._solvers.method import Accuracy, Hint, Interval, Trial
from .._terms.equation import Equation
from .._tracing.flow import when
from .base import AbstractAdaptiveStepSizeController
from .clip import ClipStepSizeController, _ClipState
from .tolerance import error_size, packed

Rate = Callable[[Scalar, Packed], Packed]


class Error(NamedTuple):
    size: Scalar  # 1 is the tolerance.
    is_foreign: Scalar = False  # Whether another norm has raised it above the method's own.

    def raised_to(self, size: Scalar) -> "Error":
        size = cast(size, self.size.dtype)
        return Error(jnp.maximum(self.size, size), either(size > self.size, self.is_foreign))


class Verdict(NamedTuple):
    accepted: Scalar
    t_next: Array  # Where the next attempt starts.
    t_end: Array  # Where it would end, but for the breakpoints.
    jumped: Scalar  # Whether the field jumps before `t_next`.
    state: PyTree
    code: Scalar
    length: Array | None = None  # Of the next attempt, if the controller `resolves_lengths`.

    def unless_failed(self, failure: Scalar) -> "Verdict":
        """A rejection that ends the solve, if the `RESULTS` code `failure` reports one."""
        if failure is SUCCESS:  # Known while tracing.
            return self
        return self._replace(accepted=self.accepted & (failure == SUCCESS), code=first_code(failure, self.code))


class Controller(abc.ABC):
    """Its state is that of `public`, and the stack of rejected steps of each of the `clips` that wrapped it."""

    may_jump = lands_exactly = rejects_nan = False
    resolves_lengths = False  # Whether it can go on with steps below the spacing of floats.
    dtmin: Scalar = 0
    forces_dtmin = False

    def __init__(
        self, public: Any, clips: Sequence[ClipStepSizeController], equation: Equation, times: Times, order: Any
    ) -> None:
        self.public, self.clips, self.equation, self.times, self.order = public, clips, equation, times, order
        self.is_adaptive = isinstance(public, AbstractAdaptiveStepSizeController)

    def tolerances(self) -> tuple[PyTree, PyTree]:
        public, layout = stop_gradient(self.public), self.equation.layout
        y0 = layout.unpack(self.equation.y0)
        return packed("rtol", public.rtol, layout, y0), packed("atol", public.atol, layout, y0)

    def accuracy(self, interpolates: bool) -> Accuracy:
        if not self.is_adaptive:
            return Accuracy(interpolates=interpolates)
        return Accuracy(self._error_norm, self.tolerances, interpolates)

    def init(self, y0: Packed, rate: Rate, passed: PyTree) -> tuple[Array, PyTree, int]:
        """The end of the first step, the state, and how often it evaluated the field. `passed` is the user's state."""
        calls: list[None] = []

        def counted(fn: Callable[..., PyTree], *arguments: Any) -> PyTree:
            calls.append(None)
            return fn(*arguments)

        t_end, own = self._init(stop_gradient(list(y0)), counted, rate)
        stacks = [clip._first_state(None, self.times.t0.dtype) for clip in self.clips]
        if passed is not None:
            fresh = self.public_state((own, stacks))
            own = self._resumed(own, stop_gradient(_innermost(passed, fresh, len(stacks))))
        t_end = select(self.times.empty, self.times.t1, cast(t_end, self.times.t0.dtype))
        return stop_gradient(t_end), (own, stacks), len(calls)

    def restart(self, t: Array, y: Packed, rate: Rate, t_end: Array, wanted: Scalar) -> Array:
        """The end of the coming step: `t_end`, unless the state has changed and a new first step is `wanted`."""
        return t_end

    def norm(self, y0: Packed, trial: Trial) -> Error:
        return Error(cast(0, self.times.t0.dtype))

    def judge(self, step: Interval, y0: Packed, trial: Trial, error: Error, state: PyTree) -> Verdict:
        accepted, t_next, t_end, jumped, own, code, length = self._adapt(step, y0, trial, error, state[0])
        if not self.rejects_nan:
            finite = all_finite(trial.y1)
            accepted, code = accepted & finite, first_failure(code, accepted & ~finite, RESULTS.nonfinite)
        if step.beyond_jump is not None:
            at_jump = accepted & (step.beyond_jump > step.t1)
            t_next, jumped = jnp.where(at_jump, step.beyond_jump, t_next), jumped | at_jump
            # After a very short step, the next must still get beyond the floats that the jump skips.
            t_end = jnp.where(at_jump, jnp.maximum(t_end, beside(t_next, 1)), t_end)
        stacks = list(state[1])
        for i, clip in enumerate(self.clips):
            t_end, stacks[i], code = clip._revisit(accepted, step.t1, t_next, t_end, stacks[i], code)
        # A rejected step of a few floats can round back to the same end, and be tried for ever.
        stuck = ~accepted & (t_end >= step.t1) & (step.t1 - step.t0 <= 1024 * eps(t_end) * abs(step.t0))
        collapsed = (t_next < self.times.t1) & (~(t_end > t_next) | stuck)
        code = first_failure(code, collapsed, RESULTS.step_size_collapsed)
        if trial.code is not None:  # A step that failed ends the solve, unless it is to be tried again.
            fatal = (trial.code != SUCCESS) & (accepted | (code == code_of(RESULTS.nonfinite)))
            code, accepted = jnp.where(fatal, trial.code, code), accepted & (trial.code == SUCCESS)
        kept = jnp.array(True), step.t1, jnp.asarray(SUCCESS)
        accepted, t_next, code = select(step.is_empty, kept, (accepted, t_next, code))
        return Verdict(accepted, t_next, t_end, jumped, (own, stacks), code, length)

    def place(self, state: PyTree) -> Scalar | None:
        """What `moving_end` needs to know of the coming step."""
        return None

    def moving_end(self, t: Array, place: Scalar | None) -> Array:
        """An expression with the derivative that the end of a step from `t` has. An adaptive step keeps its size."""
        return t

    def public_state(self, state: PyTree) -> PyTree:
        public = self._public_state(state[0])
        for stack in state[1]:
            public = stack._replace(inner=public)
        return public

    def _public_state(self, own: PyTree) -> PyTree:
        return own

    def _resumed(self, own: PyTree, passed: PyTree) -> PyTree:
        return jax.tree.map(lambda x, like: cast(x, like.dtype), passed, own)

    @abc.abstractmethod
    def _error_norm(self, error: Packed, y0: Packed, y1: Packed) -> Scalar: ...

    @abc.abstractmethod
    def _init(self, y0: Packed, counted: Callable[..., Any], rate: Rate) -> tuple[Array, PyTree]: ...

    @abc.abstractmethod
    def _adapt(self, step: Interval, y0: Packed, trial: Trial, error: Error, own: PyTree) -> tuple[Any, ...]:
        """The fields of a `Verdict`."""


def _innermost(passed: PyTree, fresh: PyTree, clips: int) -> PyTree:
    inner, expected = passed, fresh
    for _ in range(clips):
        inner, expected = inner.inner if isinstance(inner, _ClipState) else (), expected.inner
    if jax.tree.structure(inner) != jax.tree.structure(expected):
        raise InputError(
            f"`controller_state` must come from a solve with the same kind of controller: expected "
            f"{jax.tree.structure(fresh)}, but got {jax.tree.structure(passed)}."
        )
    return inner


def _bounded(hint: Hint, error: Error) -> Hint:
    """A hint is about the method's own error. A larger one from elsewhere bounds the next step too."""
    hint = hint._replace(shrinks=hint.shrinks | error.is_foreign)
    if hint.aim is None or hint.most is None:
        return hint._replace(insists=hint.insists & jnp.logical_not(error.is_foreign))
    # A multistep method is upset by every change of step, so small ones are not made.
    factor = single_power(error.size / cast(hint.aim, error.size.dtype), -1 / cast(hint.order, error.size.dtype))
    factor = cast(jnp.where(abs(factor - 1) < 0.15, 1, factor), jnp.result_type(hint.most))
    return hint._replace(most=jnp.where(error.is_foreign & hint.insists, jnp.minimum(hint.most, factor), hint.most))


class PID(Controller):
    """A `PIDController`, which measures packed states and takes the method's hints."""

    def __init__(self, public: Any, *others: Any) -> None:
        super().__init__(stop_gradient(public), *others)
        layout, is_rms, (rtol, atol) = self.equation.layout, public.norm is rms_norm, self.tolerances()
        norm = rms_norm if is_rms else lambda x: self.public.norm(layout.unpack(x))
        self._packed = replace_fields(self.public, rtol=rtol, atol=atol, norm=norm)
        if public.dtmin is not None:
            self.dtmin, self.forces_dtmin = self.public.dtmin, public.force_dtmin
        self.rejects_nan = is_rms and not self.forces_dtmin
        self.resolves_lengths = public.dtmin is None and all(x.store_rejected_steps is None for x in self.clips)

    def _error_norm(self, error: Packed, y0: Packed, y1: Packed) -> Scalar:
        return error_size(self._packed.rtol, self._packed.atol, self._packed.norm, error, y0, y1)

    def _first(self, t: Array, y: Packed, dt0: Array | None, rate: Rate) -> tuple[Array, PyTree]:
        terms, t, t1, dt0 = stop_gradient((self.equation.terms, t, self.times.t1, dt0))
        return self._packed.init(terms, t, t1, list(y), dt0, None, lambda _, t, y, __: rate(t, y), self.order)

    def _init(self, y0: Packed, counted: Callable[..., Any], rate: Rate) -> tuple[Array, PyTree]:
        return self._first(self.times.t0, y0, self.times.dt0, partial(counted, rate))

    def restart(self, t: Array, y: Packed, rate: Rate, t_end: Array, wanted: Scalar) -> Array:
        return when(wanted, lambda _: self._first(t, y, None, rate)[0], t_end) if self.equation.is_ode else t_end

    def norm(self, y0: Packed, trial: Trial) -> Error:
        """A trial that overflowed can have a small estimate, and a user's `norm` can overlook a NaN."""
        if self.rejects_nan and trial.error is not None:
            error = [x + (y - y) for x, y in zip(trial.error, trial.y1, strict=True)]
            return Error(cast(self._packed._size(error, y0, trial.y1), self.times.t0.dtype))
        size = cast(self._packed._size(trial.error, y0, trial.y1), self.times.t0.dtype)
        return Error(jnp.where(all_finite((trial.y1, trial.error)), size, np.inf))

    def _adapt(self, step: Interval, y0: Packed, trial: Trial, error: Error, own: PyTree) -> tuple[Any, ...]:
        hint = trial.hint._replace(order=self.order if trial.hint.order is None else trial.hint.order)
        hint = hint if error.is_foreign is False else _bounded(hint, error)
        (*verdict, result), length = self._packed._judged(step, error.size, hint, own)
        return *verdict, code_of(result), length
