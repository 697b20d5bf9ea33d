"""Switching between an explicit and a stiff method while a solve runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.avals import zeros_of
from ..._core.checks import require_instance
from ..._core.closure import closure_convert
from ..._core.errors import InputError
from ..._core.flow import when, zeros_unless
from ..._core.results import SUCCESS
from ..._core.trees import all_finite, any_nonzero, cast, select
from ..._core.types import Packed, PyTree, Scalar
from ..._paths.local import AbstractLocalInterpolation
from ..._paths.path import increment
from ..._terms.equation import Equation
from ..base import AbstractSolver
from ..explicit import ExplicitStepper
from ..explicit_methods import Tsit5
from ..runge_kutta import AbstractERK
from ..stages import real_stability_bound
from ..stepper import Accuracy, Advice, Interval, Stepper, Taken, Trial
from .methods import AbstractBuiltInStiff, Rodas5P
from .stepper import StiffStepper

# The evidence that it takes to go to the stiff method, and to come back. Each attempt adds or takes away 1 or 2.
_TO_STIFF, _TO_NONSTIFF = 10, 4
# The explicit method takes over where the stiff one's steps would use less than this much of its stability region.
_COMFORTABLE = 0.5


class _Memory(NamedTuple):
    history: PyTree  # The stiff method's.
    was_stiff: Scalar  # In the last step.


class _Cache(NamedTuple):
    nonstiff: PyTree
    stiff: PyTree
    is_stiff: Scalar  # For the next attempt.
    evidence: Scalar  # For the other method.
    stint: Scalar  # Attempts since the last switch.
    delay: Scalar  # The shortest stint of the stiff method. It grows when the explicit method keeps giving up.
    mode: Array  # The power iteration's vector.


class _Attempts(NamedTuple):
    """A trial's cache. The method that did not run has a placeholder."""

    nonstiff: Trial
    stiff: Trial
    next: _Cache


def _attempt_if(wanted: Scalar, fn: Callable[[PyTree], Trial], cache: PyTree = None) -> Trial:
    """The trial, or zeros. With its `cache`, the matrices in it pass through untouched."""
    converted, constants = closure_convert(lambda cache: jax.tree.map(jnp.asarray, fn(cache)), cache)
    blank = zeros_of(converted.out_avals)
    blank = blank if cache is None else blank._replace(cache=cache)
    return when(wanted, lambda old: converted(constants, None if cache is None else old.cache), blank)


class _SwitchStepper(Stepper):
    """Its stages are whether the step was stiff, and those of both methods."""

    is_stiff = True

    def __init__(self, nonstiff: ExplicitStepper, stiff: StiffStepper, order: Scalar) -> None:
        self.nonstiff, self.stiff, self.equation, self.order = nonstiff, stiff, stiff.equation, order
        self.dense_evaluations = nonstiff.dense_evaluations
        self.counters = (*stiff.counters, "num_stiff_steps", "num_switches")

    def inspect(self, t: Scalar, y: Packed) -> Scalar | None:
        return self.stiff.inspect(t, y)

    def start(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, int]:
        """Steps that cannot be rejected are all taken by the stiff method, as one unstable step would be too many."""
        history, was_stiff = solver_state or (None, False)
        _, nonstiff, first_evaluations = self.nonstiff.start(first, y0, None)
        history, stiff, second_evaluations = self.stiff.start(first, y0, history)
        was_stiff = cast(was_stiff, bool) | (not self.stiff.is_adaptive)
        zero = jnp.int32(0)
        cache = _Cache(nonstiff, stiff, was_stiff, zero, zero, zero, self._scattered())
        return _Memory(history, was_stiff), cache, first_evaluations + second_evaluations

    def solver_state(self, t: Scalar, y: Packed, memory: _Memory) -> PyTree:
        return self.stiff.solver_state(t, y, memory.history), memory.was_stiff

    def _scattered(self) -> Array:
        return jnp.sin(jnp.arange(1, self.stiff.flat.size + 1, dtype=self.stiff.flat.dtype) ** 2)

    def _restarting(self, step: Interval, memory: _Memory, is_stiff: Scalar) -> Interval:
        """To the method that takes over, a switch is like a jump."""
        return step._replace(after_jump=(is_stiff != memory.was_stiff) | step.after_jump)

    def _joined(self, is_stiff: Scalar, memory: _Memory, nonstiff: Taken, stiff: Taken) -> Taken:
        y1, history = select(is_stiff, (list(stiff.y1), stiff.memory), (list(nonstiff.y1), memory.history))
        return Taken(y1, _Memory(history, is_stiff), (is_stiff, nonstiff.stages, stiff.stages))

    def attempt(self, step: Interval, y0: Packed, memory: _Memory, cache: _Cache) -> Trial:
        is_stiff = cache.is_stiff
        step = self._restarting(step, memory, is_stiff)
        nonstiff = _attempt_if(~is_stiff, lambda _: self.nonstiff.attempt(step, y0, None, cache.nonstiff))
        stiff = _attempt_if(is_stiff, lambda old: self.stiff.attempt(step, y0, memory.history, old), cache.stiff)
        following = self._weighed(nonstiff, stiff, cache)
        return Trial(
            self._joined(is_stiff, memory, nonstiff.taken, stiff.taken),
            select(is_stiff, stiff.error, nonstiff.error),
            _Attempts(nonstiff, stiff, following),
            cast(nonstiff.evaluations, int) + cast(stiff.evaluations, int),
            None if stiff.code is None else jnp.where(is_stiff, stiff.code, SUCCESS),
            (is_stiff, stiff.choice),
            (*stiff.counts, is_stiff, following.is_stiff != is_stiff),
        )

    def _weighed(self, nonstiff: Trial, stiff: Trial, cache: _Cache) -> _Cache:
        """Count the attempts that speak for the other method, and switch when there are enough."""
        if not self.stiff.is_adaptive or not self.stiff.flat.size:
            return cache._replace(nonstiff=None, stiff=None)

        def power_iteration(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """Two products at a time, which also measures a complex pair of eigenvalues."""
            system, jacobian, h = self.stiff.system, stiff.cache.reuse.jacobian, stiff.cache.length
            image = h * system.times(jacobian, h * system.times(jacobian, carry[0]))
            size = jnp.max(abs(image))
            return jnp.where((size > 0) & (size < np.inf), image / size, self._scattered()), size

        mode, squared = when(cache.is_stiff, power_iteration, (cache.mode, jnp.zeros_like(stiff.cache.length)))
        comfortable = squared < (_COMFORTABLE * real_stability_bound(self.nonstiff.tableau)) ** 2
        limited = self.nonstiff.near_stability_limit(nonstiff)() | ~all_finite(nonstiff.taken.y1)  # type: ignore[misc]
        change = jnp.where(
            cache.is_stiff, jnp.where(comfortable & (cache.stint >= cache.delay), 1, -2), jnp.where(limited, 1, -1)
        )
        evidence = jnp.maximum(cache.evidence + change, 0)
        switches = evidence >= jnp.where(cache.is_stiff, _TO_NONSTIFF, _TO_STIFF)
        delay = jnp.where(cache.stint < 3 * _TO_STIFF, jnp.minimum(4 * cache.delay + 8, 512), 0)
        evidence, stint = (jnp.where(switches, 0, x) for x in (evidence, cache.stint + 1))
        delay = jnp.where(switches & ~cache.is_stiff, delay, cache.delay)
        return _Cache(None, None, cache.is_stiff ^ switches, evidence, stint, delay, mode)

    def commit(self, trial: Trial, accepted: Scalar, cache: _Cache) -> _Cache:
        nonstiff, stiff, following = trial.cache
        committed = self.stiff.commit(stiff, accepted & cache.is_stiff, cache.stiff)
        return following._replace(
            nonstiff=select(cache.is_stiff, cache.nonstiff, self.nonstiff.commit(nonstiff, accepted, cache.nonstiff)),
            stiff=committed._replace(failures=jnp.where(cache.is_stiff, committed.failures, 0)),
        )

    def advice(self, trial: Trial, cache: _Cache) -> Advice:
        stiff = self.stiff.advice(trial.cache.stiff, cache.stiff)

        def revise(factor: Scalar, keep: Scalar, change: Scalar) -> Scalar:
            explicit = jnp.where(keep, jnp.maximum(factor, 1), factor)
            return jnp.where(cache.is_stiff, cast(stiff.revise(factor, keep, change), factor.dtype), explicit)

        return Advice(jnp.where(cache.is_stiff, stiff.order, self.order), revise)

    def replay(self, step: Interval, y0: Packed, memory: _Memory, choice: PyTree) -> Taken:
        is_stiff, own = choice
        step = self._restarting(step, memory, is_stiff)
        nonstiff = zeros_unless(~is_stiff, lambda: self.nonstiff.replay(step, y0, None, None))
        stiff = zeros_unless(is_stiff, lambda: self.stiff.replay(step, y0, memory.history, own))
        return self._joined(is_stiff, memory, nonstiff, stiff)

    def estimate(self, step: Interval, y0: Packed, memory: _Memory, choice: PyTree) -> tuple[Taken, PyTree]:
        """Its error is that of both methods, one of which is zero."""
        is_stiff, own = choice
        step = self._restarting(step, memory, is_stiff)
        nonstiff = zeros_unless(~is_stiff, lambda: self.nonstiff.estimate(step, y0, None, None))
        stiff = zeros_unless(is_stiff, lambda: self.stiff.estimate(step, y0, memory.history, own))
        return self._joined(is_stiff, memory, nonstiff[0], stiff[0]), [nonstiff[1], stiff[1]]

    def filtered(self, error: PyTree, cache: _Cache) -> Packed:
        return select(any_nonzero(error[1]), list(self.stiff.filtered(error[1], cache.stiff)), list(error[0]))

    def restart(self, t: Scalar, y: Packed, memory: _Memory) -> _Memory:
        return memory._replace(history=self.stiff.restart(t, y, memory.history))

    def densify(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        is_stiff, nonstiff, stiff = stages
        if not self.dense_evaluations:
            return stages
        return is_stiff, zeros_unless(~is_stiff, lambda: self.nonstiff.densify(step, y0, nonstiff)), stiff

    def interpolant(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        return stages[0], self.nonstiff.interpolant(step, y0, stages[1]), self.stiff.interpolant(step, y0, stages[2])

    def interpolate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed:
        is_stiff, nonstiff, stiff = interpolant
        return select(
            is_stiff, list(self.stiff.interpolate(step, stiff, t)), list(self.nonstiff.interpolate(step, nonstiff, t))
        )

    def dense_info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        nonstiff, stiff = (
            self.nonstiff.dense_info(step, y0, y1, stages[1]),
            self.stiff.dense_info(step, y0, y1, stages[2]),
        )
        return {"is_stiff": stages[0], "nonstiff": nonstiff, "stiff": stiff}


class _Either(AbstractLocalInterpolation):
    t0: Scalar
    t1: Scalar
    is_stiff: Scalar
    nonstiff: AbstractLocalInterpolation
    stiff: AbstractLocalInterpolation

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True) -> PyTree:
        if t1 is not None:
            return increment(self.evaluate(t0, left=left), self.evaluate(t1, left=left))
        return select(self.is_stiff, self.stiff.evaluate(t0, left=left), self.nonstiff.evaluate(t0, left=left))


class _EitherOf(eqx.Module):
    """The `interpolation_cls` that picks the interpolant of the method that took the step."""

    nonstiff: Callable[..., AbstractLocalInterpolation] = eqx.field(static=True)
    stiff: Callable[..., AbstractLocalInterpolation] = eqx.field(static=True)

    def __call__(self, *, t0: Scalar, t1: Scalar, is_stiff: Scalar, nonstiff: PyTree, stiff: PyTree) -> _Either:
        return _Either(t0, t1, is_stiff, self.nonstiff(t0=t0, t1=t1, **nonstiff), self.stiff(t0=t0, t1=t1, **stiff))


class AutoSwitch(AbstractBuiltInStiff):
    """Use `nonstiff` while accuracy limits the steps, and `stiff` while stability would.

    Choose it when you do not know whether a problem is stiff, or it is so only at times. `stats` gains
    `num_stiff_steps` and `num_switches`. Without an adaptive controller, every step is the stiff method's.

    Args:
        nonstiff: An explicit Runge–Kutta method with an error estimate.
        stiff: A stiff solver for a single term.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import AutoSwitch, ODETerm, PIDController, diffeqsolve
        >>> term = ODETerm(lambda t, y, args: -1e6 * (y - jnp.cos(t)))
        >>> solution = diffeqsolve(term, AutoSwitch(), 0, 1, None, 0.0, stepsize_controller=PIDController(1e-4, 1e-4))
        >>> round(float(solution.ys[0]), 3), int(solution.stats["num_switches"])
        (0.54, 1)
    """

    nonstiff: AbstractSolver = Tsit5()
    stiff: AbstractSolver = Rodas5P()

    def __check_init__(self) -> None:
        require_instance("nonstiff", self.nonstiff, AbstractERK, "Tsit5()")
        require_instance("stiff", self.stiff, AbstractSolver, "Rodas5P()")

    @property
    def interpolation_cls(self) -> Callable[..., AbstractLocalInterpolation]:  # type: ignore[override]
        return _EitherOf(self.nonstiff.interpolation_cls, self.stiff.interpolation_cls)

    def order(self, terms: PyTree) -> int | None:
        return min(self.nonstiff.order(terms), self.stiff.order(terms))  # type: ignore[type-var]

    def error_order(self, terms: PyTree) -> Scalar | None:
        """That of the first step."""
        return self.nonstiff.error_order(terms)

    def _built_in(self, equation: Equation, accuracy: Accuracy) -> Stepper:
        nonstiff: Any = self.nonstiff._stepper(equation, accuracy)
        if not isinstance(nonstiff, ExplicitStepper) or nonstiff.tableau.b_error is None:
            name = type(self.nonstiff).__name__
            raise InputError(
                f"`nonstiff` must be a tableau with an error estimate, such as `Tsit5()`, but got `{name}`."
            )
        stiff = self.stiff._stepper(equation, accuracy)
        if not isinstance(stiff, StiffStepper):
            name = type(self.stiff).__name__
            raise InputError(f"`stiff` must be a built-in stiff solver, such as `Rodas5P()`, but got `{name}`.")
        stiff.require_ode(self)
        return _SwitchStepper(nonstiff, stiff, self.error_order(equation.terms))
