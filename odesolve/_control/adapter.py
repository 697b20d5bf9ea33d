"""Any controller on the public protocol, as a `Controller`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.errors import InputError
from .._core.kinds import is_numeric
from .._core.norms import rms_norm
from .._core.overrides import keeps
from .._core.results import code_of
from .._core.times import Times
from .._core.trees import all_finite, cast, read_row, stop_gradient, widest_dtype, zeros_like
from .._core.types import Packed, PyTree, Scalar
from .._solvers.method import Interval, Trial
from .._terms.equation import Equation
from .._tracing.jit import split_arrays
from .clip import ClipStepSizeController
from .controller import PID, Controller, Error, Rate
from .fixed import ConstantStepSize, StepTo
from .pid import PIDController
from .tolerance import error_size


class ControllerAdapter(Controller):
    """Its own state is the arrays of the public one, and the rest of that. `func` is the solver's."""

    may_jump = True

    def __init__(self, func: Callable[..., PyTree], *others: Any) -> None:
        super().__init__(*others)
        self._func, self._frozen, self._unpack = func, stop_gradient(self.public), self.equation.layout.unpack

    def _error_norm(self, error: Packed, y0: Packed, y1: Packed) -> Scalar:
        frozen = self._frozen
        return error_size(frozen.rtol, frozen.atol, frozen.norm, *map(self._unpack, (error, y0, y1)))

    def _init(self, y0: Packed, counted: Callable[..., Any], rate: Rate) -> tuple[Array, PyTree]:
        terms, args, (t0, t1, dt0, _) = stop_gradient((self.equation.terms, self.equation.args, self.times))
        func = partial(counted, self._func)
        t_end, state = self._frozen.init(terms, t0, t1, self._unpack(y0), dt0, args, func, self.order)
        return t_end, self._resumed(None, state)

    def _resumed(self, own: PyTree, passed: PyTree) -> PyTree:
        """With the dtypes that it has after a step: a user's `init` may hold Python numbers."""
        arrays, skeleton = split_arrays(stop_gradient(passed), is_numeric)
        arrays, y0, step = list(map(jnp.asarray, arrays)), self.equation.y0, Interval(*self.times[:2])
        later = jax.eval_shape(lambda: self._call(step, y0, y0, zeros_like(y0), self.order, (arrays, skeleton))[4])
        return [cast(x, widest_dtype([x, new.dtype])) for x, new in zip(arrays, later, strict=True)], skeleton

    def _public_state(self, own: PyTree) -> PyTree:
        return own[1].fill(own[0])

    def _call(self, step: Interval, y0: Packed, y1: Packed, error: Packed | None, order: Any, own: PyTree) -> Any:
        states, estimate = map(self._unpack, (y0, y1)), None if error is None else self._unpack(error)
        *verdict, state, result = self._frozen.adapt_step_size(
            step.t0, step.t1, *states, self.equation.args, estimate, order, self._public_state(own)
        )
        arrays, skeleton = split_arrays(state, is_numeric)
        if skeleton.structure != own[1].structure:
            raise InputError(
                f"`{type(self.public).__name__}.adapt_step_size` must return a state with the structure of "
                f"`init`'s, {own[1].structure}, but it returned {skeleton.structure}."
            )
        return *verdict, arrays, code_of(result)

    def norm(self, y0: Packed, trial: Trial) -> Error:
        """Only for sensitivity control to compare with. The controller measures the error in its own way."""
        if not self.is_adaptive or trial.error is None:
            return super().norm(y0, trial)
        return Error(cast(error_size(*self.tolerances(), rms_norm, trial.error, y0, trial.y1), self.times.t0.dtype))

    def _shown(self, y0: Packed, trial: Trial, error: Error) -> Packed | None:
        """The estimate: infinite if the trial overflowed, and spread evenly if it is not the method's."""
        finite, shown = all_finite(trial.y1), trial.error
        if shown and error.is_foreign is not False:
            rtol, atol = (x if isinstance(x, list) else [x] * len(shown) for x in self.tolerances())
            scales = [a + r * jnp.maximum(abs(x), abs(y)) for r, a, x, y in zip(rtol, atol, y0, trial.y1, strict=True)]
            spread = [
                cast(cast(error.size, scale.dtype) * scale, x.dtype) for scale, x in zip(scales, shown, strict=True)
            ]
            shown = [jnp.where(error.is_foreign, *pair) for pair in zip(spread, shown, strict=True)]
        return shown and [jnp.where(finite & ~jnp.isnan(x), x, np.array(np.inf, x.dtype)) for x in shown]

    def _adapt(self, step: Interval, y0: Packed, trial: Trial, error: Error, own: PyTree) -> tuple[Any, ...]:
        order = self.order if trial.hint.order is None else trial.hint.order
        keep, *times, jumped, arrays, code = self._call(step, y0, trial.y1, self._shown(y0, trial, error), order, own)
        t_next, t_end = (cast(t, step.t0.dtype) for t in times)
        arrays = [cast(x, old.dtype) for x, old in zip(arrays, own[0], strict=True)]
        t_next = jnp.minimum(t_next, self.times.t1) if self.may_jump else t_next
        return keep, t_next, t_end, jumped, (arrays, own[1]), code, None


class Grid(ControllerAdapter):
    """`ConstantStepSize` or `StepTo`. Their states begin with the number of the step, and are never resumed."""

    may_jump, lands_exactly = False, True

    def _resumed(self, own: PyTree, passed: PyTree) -> PyTree:
        return own or split_arrays(passed, is_numeric)

    def place(self, state: PyTree) -> Scalar:
        return state[0][0][0]

    def moving_end(self, t: Array, place: Scalar | None) -> Array:
        if isinstance(self.public, StepTo):
            return cast(read_row(self.public.ts, place), t.dtype)
        return self.times.t0 + cast(place, t.dtype) * self.times.dt0  # type: ignore[operator]


def bind_controller(public: Any, solver: Any, equation: Equation, times: Times) -> Controller:
    """A built-in controller goes round `adapt_step_size`, unless a subclass has overridden it."""

    def is_plain(*kinds: type) -> bool:
        return any(keeps(public, kind, "init", "adapt_step_size") for kind in kinds)

    clips: list[ClipStepSizeController] = []
    while is_plain(ClipStepSizeController):
        public, clips = public.controller, [public, *clips]
    others = public, clips, equation, times, solver.error_order(equation.terms)
    if is_plain(PIDController):
        return PID(*others)
    return (Grid if is_plain(ConstantStepSize, StepTo) else ControllerAdapter)(solver.func, *others)
