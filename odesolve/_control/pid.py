"""Adaptive steps by a PID controller: Söderlind, "Digital filters in adaptive time-stepping", ACM TOMS 29 (2003)."""

from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.checks import require_function, show
from .._core.conditions import Condition, enforce
from .._core.dtypes import time_dtype
from .._core.errors import InputError
from .._core.kinds import is_numeric, is_traced
from .._core.norms import rms_norm
from .._core.overrides import ModuleMeta
from .._core.power import single_power
from .._core.results import RESULTS
from .._core.time_checks import require_real_scalar
from .._core.trees import cast, select, stop_gradient
from .._core.types import Norm, PyTree, Scalar
from .._solvers.method import Hint, Interval
from .._terms.directed import is_ode
from .base import AbstractAdaptiveStepSizeController, Adapted
from .clip import ClipStepSizeController
from .first_step import first_step
from .tolerance import error_size, per_leaf, tolerance_conditions


class _TakesClipTimes(ModuleMeta):
    def __call__(cls, *args: Any, step_ts: Any = None, jump_ts: Any = None, **kwargs: Any) -> Any:
        controller = super().__call__(*args, **kwargs)
        if step_ts is None and jump_ts is None:
            return controller
        return ClipStepSizeController(controller, step_ts, jump_ts)


_RANGES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "pcoeff": (np.isfinite, "finite"),
    "icoeff": (np.isfinite, "finite"),
    "dcoeff": (np.isfinite, "finite"),
    "dtmin": (lambda x: 0 <= x < np.inf, "None or at least 0, also in a backward solve"),
    "dtmax": (lambda x: x > 0, "None or positive, also in a backward solve"),
    "factormin": (lambda x: 0 <= x < 1, "at least 0 and below 1"),
    "factormax": (lambda x: x >= 1, "at least 1"),
    "safety": (lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "error_order": (lambda x: x > 0, "None or positive"),
}


def _check_options(options: dict[str, Any]) -> None:
    tolerances = options["rtol"], options["atol"]
    if not all(type(x) is float and x > 0 for x in tolerances):
        for name in ("rtol", "atol"):
            leaves = jax.tree.leaves(options[name])
            if not leaves or not all(is_numeric(x) and np.isrealobj(x) for x in leaves):
                raise InputError(f"`{name}` must hold real numbers, but got {show(options[name])}.")
        if all(is_numeric(x) and not is_traced(x) and np.ndim(x) == 0 for x in tolerances):
            enforce(tolerance_conditions(*tolerances, None))
    require_function("norm", options["norm"], "error")
    for name, (in_range, expected) in _RANGES.items():
        if (value := options[name]) is not getattr(PIDController, name):
            require_real_scalar(name, value)
            if not (is_traced(value) or in_range(float(value))):
                raise InputError(f"`{name}` must be {expected}, but got {show(value)}.")
    dtmin, dtmax = options["dtmin"], options["dtmax"]
    if dtmin is not None and dtmax is not None and not is_traced(dtmin, dtmax) and float(dtmin) > float(dtmax):
        raise InputError(f"`dtmin` must not exceed `dtmax`, but they are {dtmin} and {dtmax}.")


class PIDController(AbstractAdaptiveStepSizeController, metaclass=_TakesClipTimes):
    """Adapt the steps so that each one's error is at most `atol + rtol * |y|`.

    That bounds the error made in one step, not the sum over a solve. Tighten both tolerances to check a result.

    Args:
        rtol: The relative tolerance: a number, an array that broadcasts to the state, or a pytree that mirrors it.
            New values in arrays do not recompile; new Python numbers do.
        atol: The absolute tolerance, in the same forms.
        norm: Reduces the scaled error, a pytree like the state, to a scalar.
        pcoeff: The proportional gain. `pcoeff=0.3, icoeff=0.4` smooths the steps when many are rejected.
        icoeff: The integral gain.
        dcoeff: The derivative gain.
        dtmin: The shortest step.
        dtmax: The longest step.
        force_dtmin: Whether to accept steps of `dtmin` whatever their error, rather than fail.
        factormin: The smallest factor by which a step shrinks. An accepted explicit step does not shrink the next.
        factormax: The largest factor by which a step grows.
        safety: A margin on the step size that the error suggests.
        error_order: Overrides the order of the solver's error estimate.
        step_ts: Times to step to exactly. With this or `jump_ts`, the result is a `ClipStepSizeController`.
        jump_ts: Times at which the field is discontinuous.

    Example:
        >>> from odesolve import ODETerm, PIDController, Tsit5, diffeqsolve
        >>> term = ODETerm(lambda t, y, args: {"x": y["v"], "v": -y["x"]})
        >>> controller = PIDController(rtol=1e-6, atol={"x": 1e-6, "v": 1e-4})
        >>> solution = diffeqsolve(term, Tsit5(), 0, 1, None, {"x": 1.0, "v": 0.0}, stepsize_controller=controller)
        >>> round(float(solution.ys["x"][0]), 4)
        0.5403
    """

    rtol: PyTree
    atol: PyTree
    norm: Norm = rms_norm
    pcoeff: Scalar = 0
    icoeff: Scalar = 1
    dcoeff: Scalar = 0
    dtmin: Scalar | None = None
    dtmax: Scalar | None = None
    force_dtmin: bool = True
    factormin: Scalar = 0.2
    factormax: Scalar = 10.0
    safety: Scalar = 0.9
    error_order: Scalar | None = None

    def __check_init__(self) -> None:
        _check_options(vars(self))

    def wrap(self, direction: Scalar) -> "PIDController":
        return self

    def _order(self, error_order: Scalar | None) -> Scalar:
        order = error_order if self.error_order is None else self.error_order
        if order is None:
            raise InputError("The solver has no `order`. Define it, or pass `PIDController(..., error_order=...)`.")
        return order

    def _limited(self, dt: Array) -> Array:
        if self.dtmax is not None:
            dt = jnp.minimum(dt, cast(self.dtmax, dt.dtype))
        return dt if self.dtmin is None else jnp.maximum(dt, cast(self.dtmin, dt.dtype))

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
    ) -> tuple[Scalar, tuple[Array, Array]]:
        """The state is the inverse of the scaled error in each of the last two accepted steps."""
        dtype = time_dtype([t0, t1, dt0])
        t0, t1 = cast(t0, dtype), cast(t1, dtype)
        if dt0 is None and is_ode(terms):
            y0 = jax.tree.map(lambda y: y if eqx.is_inexact_array(y) else 1.0 * jnp.asarray(y), y0)
            dt0 = lax.stop_gradient(
                first_step(
                    lambda t, y: func(terms, t, y, args), self._size_at(y0), t0, t1, y0, self._order(error_order)
                )
            )
        elif dt0 is None:  # The field alone says little about a step that another control drives.
            dt0 = jnp.minimum(0.01, t1 - t0)
        return t0 + self._limited(cast(dt0, dtype)), (jnp.ones((), dtype), jnp.ones((), dtype))

    def _size_at(self, y0: PyTree) -> Callable[[PyTree], Scalar]:
        """Measure against the tolerances at `y0`, leaving out components whose tolerance is still zero."""
        atols = jax.tree.unflatten(jax.tree.structure(y0), per_leaf("atol", self.atol, y0))

        def where_scaled(x: Array, y: Array, atol: Any) -> Array:
            if isinstance(atol, float) and atol > 0:
                return x
            return jnp.where((y == 0) & jnp.broadcast_to(atol == 0, y.shape), 0, x)

        return lambda x: error_size(self.rtol, self.atol, self.norm, jax.tree.map(where_scaled, x, y0, atols), y0, y0)

    def _factor(self, error: Array, history: tuple[Array, Array], hint: Hint, keep: Array) -> Array:
        def typed(x: Scalar) -> Scalar:
            return x if isinstance(x, int | float) else cast(x, error.dtype)

        p, i, d, order, safety = map(
            typed, (self.pcoeff, self.icoeff, self.dcoeff, self._order(hint.order), self.safety)
        )
        factor = safety * single_power(error, -(p + i + d) / order)
        for inverse_error, exponent in zip(history, (-(p + 2 * d) / order, d / order), strict=True):
            if not (isinstance(exponent, float) and exponent == 0):
                factor *= single_power(jnp.clip(inverse_error, 1e-20, 1e20), exponent)
        if hint.trend is not None and all(isinstance(gain, int | float) and gain == 0 for gain in (p, d)):
            trend = typed(hint.trend) * single_power(jnp.maximum(1 / history[0], 0.01) / error, 1 / order)
            factor = jnp.where(keep & (trend < 1), trend * factor, factor)
        if hint.most is not None:
            factor = jnp.where(hint.insists, typed(hint.most), jnp.minimum(factor, typed(hint.most)))
        grown = jnp.clip(factor, typed(jnp.where(hint.shrinks, self.factormin, 1)), typed(self.factormax))
        shrunk = jnp.clip(factor, typed(self.factormin), safety)
        # A NaN or infinite error says nothing of how much shorter the step must be.
        return jnp.where(keep, grown, jnp.where(error < np.inf, shrunk, jnp.maximum(typed(self.factormin), 0.01)))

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
        dtype = controller_state[0].dtype
        error = cast(self._size(y_error, y0, y1_candidate), dtype)
        return self._judged(Interval(cast(t0, dtype), cast(t1, dtype)), error, Hint(error_order), controller_state)[0]

    def _size(self, error: PyTree | None, y0: PyTree, y1: PyTree) -> Scalar:
        if error is None and y0 is not None:
            raise InputError(
                "`PIDController` needs an error estimate, and this solver gives none. Choose one that does, such as "
                "`Tsit5()`, wrap it as `HalfSolver(solver)`, or use constant steps."
            )
        size = error_size(self.rtol, self.atol, self.norm, error, y0, y1)
        if jnp.shape(size) != ():
            raise InputError(f"`norm` must return a scalar, but it returned {show(size)}.")
        return stop_gradient(size)

    def _judged(self, step: Interval, error: Array, hint: Hint, history: tuple[Array, Array]) -> tuple[Adapted, Array]:
        """Also the next step's length, which its end may be too coarse to show."""
        (t0, t1), keep, dtype = step[:2], error < 1, error.dtype
        factor = self._factor(error, history, hint, keep)
        dt, result = stop_gradient(step.length * factor), RESULTS.successful
        if self.dtmin is not None and self.force_dtmin:
            keep |= t1 <= t0 + cast(self.dtmin, dtype)
        elif self.dtmin is not None:
            result = RESULTS.where(~keep & (dt < cast(self.dtmin, dtype)), RESULTS.dt_min_reached, result)
        inverse = jnp.where((error > 0) & (error < np.inf), 1 / error, 1)
        state = select(keep, (inverse, history[0]), tuple(history))
        start, dt = jnp.where(keep, t1, t0), self._limited(dt)
        return (keep, start, start + dt, False, state, result), dt

    def _conditions(self, t0: Scalar, t1: Scalar, y0: PyTree) -> Iterable[Condition]:
        return tolerance_conditions(self.rtol, self.atol, y0)
