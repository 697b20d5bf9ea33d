"""Switching between an explicit and a stiff method while a solve runs."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.avals import zeros_of
from ..._core.checks import require_instance
from ..._core.errors import InputError
from ..._core.results import SUCCESS
from ..._core.trees import all_finite, cast, select
from ..._core.types import Packed, PyTree, Scalar
from ..._paths.local import AbstractLocalInterpolation
from ..._paths.path import increment
from ..._terms.equation import Equation
from ..._tracing.closure import closure_convert
from ..._tracing.flow import when, zeros_unless
from ..base import AbstractSolver
from ..explicit import ExplicitMethod
from ..explicit_methods import Tsit5
from ..method import Accuracy, Dense, Hint, Interval, Method, Trial, Work, total
from ..runge_kutta import AbstractERK
from ..stages import real_stability_bound
from .base import Cache, StiffMethod
from .methods import AbstractBuiltInStiff, BySize
from .payoff import LARGEST_SMALL, Always, Window, payoff_at, payoff_of

# The evidence that it takes to go to the stiff method, and to come back. Each attempt adds or takes away 1 or 2.
_TO_STIFF, _TO_NONSTIFF = 10, 4
# The explicit method takes over where the stiff one's steps would use less than this much of its stability region.
_COMFORTABLE = 0.5
# While they use this many times as much, that is checked in only one attempt of so many.
_FAR, _SELDOM = 4, 16
_LARGEST_SURVEYED = 2**15
# The code with which `UntilStiff` hands over. No member of `RESULTS` has it, so its caller must solve again.
TURNED_STIFF = np.int32(-1)


class _Memory(NamedTuple):
    history: PyTree  # The stiff method's.
    was_stiff: Scalar  # In the last step.


class _Mode(NamedTuple):
    """The fastest, by power iteration."""

    vector: Array
    radius: Array  # Its |λ|.


class _Cache(NamedTuple):
    nonstiff: PyTree
    stiff: PyTree
    is_stiff: Scalar  # For the next attempt.
    evidence: Scalar  # For the other method.
    stint: Scalar  # Attempts since the last switch.
    delay: Scalar  # The shortest stint of the stiff method. It grows when the explicit method keeps giving up.
    mode: _Mode
    window: Window | None
    has_stiff_derivative: Scalar  # In the last attempt.


def _attempt_if(wanted: Scalar, fn: Callable[[PyTree], Trial], cache: PyTree = None) -> Trial:
    """The trial, or zeros. With its `cache`, the matrices in it pass through untouched."""

    def arrays(cache: PyTree) -> Trial:
        return jax.tree.map(jnp.asarray, fn(cache)._replace(near_stability_limit=None))

    converted, constants = closure_convert(arrays, cache)
    blank = zeros_of(converted.out_avals)
    blank = blank if cache is None else blank._replace(cache=cache)

    def attempt(old: Trial) -> Trial:
        return jax.tree.map(jnp.asarray, converted(constants, None if cache is None else old.cache))

    return when(wanted, attempt, blank)


def _is_limited(method: ExplicitMethod, y0: Packed, trial: Trial) -> Scalar:
    return method.is_near_limit(y0, trial) | ~all_finite(trial.y1)


def _switching(is_stiff: Scalar, switches: Scalar) -> Work:
    return {"num_stiff_steps": is_stiff, "num_switches": switches}


def _either_hint(is_stiff: Scalar, stiff: Hint, order: Scalar) -> Hint:
    """The stiff method's, or one that says no more than the explicit method's `order`."""
    silent = order, np.inf, np.inf, False, False, 1
    return Hint(*(x if x is None else jnp.where(is_stiff, x, other) for x, other in zip(stiff, silent, strict=True)))


class _EitherDense(Dense):
    """Its stages are whether the step was stiff, and those of both methods."""

    def __init__(self, nonstiff: Dense, stiff: Dense) -> None:
        self.nonstiff, self.stiff, self.evaluations = nonstiff, stiff, nonstiff.evaluations

    def completed(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        is_stiff, nonstiff, stiff = stages
        if not self.evaluations:
            return stages
        return is_stiff, zeros_unless(~is_stiff, lambda: self.nonstiff.completed(step, y0, nonstiff)), stiff

    def interpolant(self, step: Interval, y0: Packed, stages: PyTree) -> PyTree:
        return stages[0], self.nonstiff.interpolant(step, y0, stages[1]), self.stiff.interpolant(step, y0, stages[2])

    def evaluate(self, step: Interval, interpolant: PyTree, t: Scalar) -> Packed:
        is_stiff, nonstiff, stiff = interpolant
        values = self.stiff.evaluate(step, stiff, t), self.nonstiff.evaluate(step, nonstiff, t)
        return select(is_stiff, *map(list, values))

    def info(self, step: Interval, y0: Packed, y1: Packed, stages: PyTree) -> dict[str, PyTree]:
        nonstiff, stiff = self.nonstiff.info(step, y0, y1, stages[1]), self.stiff.info(step, y0, y1, stages[2])
        return {"is_stiff": stages[0], "nonstiff": nonstiff, "stiff": stiff}


class _SwitchMethod(Method):
    is_stiff = takes_lag = True

    def __init__(self, nonstiff: ExplicitMethod, stiff: StiffMethod, order: Scalar) -> None:
        self.nonstiff, self.stiff, self.order, self.payoff = nonstiff, stiff, order, payoff_of(nonstiff, stiff)
        self.dynamics, self.dense = stiff.dynamics, _EitherDense(nonstiff.dense, stiff.dense)
        self.explicit, self.spare_steps = nonstiff.tableau, stiff.spare_steps

    def init(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, Work]:
        """Steps that cannot be rejected are all taken by the stiff method, as one unstable step would be too many."""
        history, was_stiff = solver_state or (None, False)
        _, nonstiff, nonstiff_work = self.nonstiff.init(first, y0, None)
        history, stiff, stiff_work = self.stiff.init(first, y0, history)
        was_stiff = cast(was_stiff, bool) | (not self.stiff.is_adaptive)
        zero = jnp.int32(0)
        mode = _Mode(self._scattered(), jnp.zeros_like(stiff.length))
        cache = _Cache(nonstiff, stiff, was_stiff, zero, zero, zero, mode, self.payoff.init(y0), np.False_)
        return _Memory(history, was_stiff), cache, total(nonstiff_work, stiff_work, _switching(False, False))

    def solver_state(self, t: Scalar, y: Packed, memory: _Memory) -> PyTree:
        return self.stiff.solver_state(t, y, memory.history), memory.was_stiff

    def _scattered(self) -> Array:
        return jnp.sin(jnp.arange(1, self.stiff.flat.size + 1, dtype=self.stiff.flat.dtype) ** 2)

    def _restarting(self, step: Interval, memory: _Memory, is_stiff: Scalar) -> Interval:
        """To the method that takes over, a switch is like a jump."""
        return step._replace(after_jump=(is_stiff != memory.was_stiff) | step.after_jump)

    def _joined(self, is_stiff: Scalar, memory: _Memory, nonstiff: Trial, stiff: Trial) -> Trial:
        y1, history = select(is_stiff, (list(stiff.y1), stiff.memory), (list(nonstiff.y1), memory.history))
        stages = is_stiff, nonstiff.stages, stiff.stages
        return Trial(y1, _Memory(history, is_stiff), stages, select(is_stiff, stiff.error, nonstiff.error))

    def attempt(self, step: Interval, y0: Packed, memory: _Memory, cache: _Cache) -> Trial:
        is_stiff = cache.is_stiff
        step = self._restarting(step, memory, is_stiff)
        nonstiff = _attempt_if(~is_stiff, lambda _: self.nonstiff.attempt(step, y0, None, cache.nonstiff))
        stiff = _attempt_if(
            is_stiff,
            lambda old: self.stiff.within_domain(step, y0, self.stiff.solved(step, y0, memory.history, old)),
            cache.stiff,
        )
        following, stiff = self._weighed(step, y0, nonstiff, stiff, cache), self.stiff.advised(stiff, cache.stiff)
        # The method that did not run keeps its cache, and has not failed.
        first_stages = [select(is_stiff, cache.nonstiff, x) for x in (nonstiff.cache, nonstiff.retry)]
        retry = stiff.retry._replace(failures=jnp.where(is_stiff, stiff.retry.failures, 0))
        return self._joined(is_stiff, memory, nonstiff, stiff)._replace(
            work=total(nonstiff.work, stiff.work, _switching(is_stiff, following.is_stiff != is_stiff)),
            cache=following._replace(nonstiff=first_stages[0], stiff=stiff.cache),
            retry=_Cache(first_stages[1], retry, *[None] * 7),  # type: ignore[arg-type]
            choice=(is_stiff, stiff.choice),
            hint=_either_hint(is_stiff, stiff.hint, self.order),
            code=None if stiff.code is None else jnp.where(is_stiff, stiff.code, SUCCESS),
            is_explicit=~is_stiff,
            is_spare=stiff.is_spare,
        )

    def _weighed(self, step: Interval, y0: Packed, nonstiff: Trial, stiff: Trial, cache: _Cache) -> _Cache:
        """Count the attempts that speak for the other method, and switch when there are enough."""
        if not self.stiff.is_adaptive or not self.stiff.flat.size:
            return cache

        limit = _COMFORTABLE * self.payoff.ratio * real_stability_bound(self.nonstiff.tableau)
        mode = self._fastest_mode(stiff.cache, cache, limit)
        comfortable = mode.radius * stiff.cache.length < limit
        comfortable &= cache.stint >= jnp.maximum(cache.delay, max(self.payoff.run_up, self.stiff.run_up))
        limited = _is_limited(self.nonstiff, y0, nonstiff) | cache.has_stiff_derivative
        change = jnp.where(cache.is_stiff, jnp.where(comfortable, 1, -2), jnp.where(limited, 1, -1))
        evidence = jnp.clip(cache.evidence + change, 0, _TO_STIFF)
        returns = cache.is_stiff & (evidence >= _TO_NONSTIFF)
        window, pays = self.payoff.after(cache.window, step, y0, returns)  # type: ignore[arg-type]
        switches = returns | (~cache.is_stiff & (evidence >= _TO_STIFF) & pays)
        delay = jnp.where(cache.stint < 3 * _TO_STIFF, jnp.minimum(4 * cache.delay + 8, 512), 0)
        evidence, stint = (jnp.where(switches, 0, x) for x in (evidence, cache.stint + 1))
        delay = jnp.where(switches & ~cache.is_stiff, delay, cache.delay)
        return cache._replace(
            is_stiff=cache.is_stiff ^ switches, evidence=evidence, stint=stint, delay=delay, mode=mode, window=window
        )

    def _fastest_mode(self, stiff: Cache, cache: _Cache, limit: float) -> _Mode:
        """It is seldom renewed while the steps are far beyond the `limit` of h|λ| for an explicit one."""
        system, jacobian, h = self.stiff.system, stiff.reuse.jacobian, stiff.length

        def iterated(mode: _Mode) -> _Mode:
            """Two products at a time, which also measures a complex pair of eigenvalues."""
            image = h * system.times(jacobian, h * system.times(jacobian, mode.vector))
            size = jnp.max(abs(image))
            return _Mode(jnp.where((size > 0) & (size < np.inf), image / size, self._scattered()), jnp.sqrt(size) / h)

        is_due = ~(h * cache.mode.radius > _FAR * limit) | (cache.stint % _SELDOM == 0)
        return when(cache.is_stiff & is_due, iterated, cache.mode)

    def explicit_stages(self, stages: PyTree) -> PyTree:
        return stages[1]

    def told(self, cache: _Cache, is_stiff: Scalar) -> _Cache:
        return cache._replace(has_stiff_derivative=is_stiff)

    def reusable(self, cache: _Cache, is_rough: bool) -> PyTree:
        return self.stiff.reusable(cache.stiff, is_rough)

    def renewed(self, step: Interval, y0: Packed, memory: _Memory, choice: PyTree, reused: PyTree) -> PyTree:
        step = self._restarting(step, memory, choice[0])
        return when(choice[0], lambda reused: self.stiff.renewed(step, y0, memory.history, choice[1], reused), reused)

    def replay(self, step: Interval, y0: Packed, memory: _Memory, choice: PyTree) -> Trial:
        return self.replay_reusing(step, y0, memory, choice, None)

    def replay_reusing(self, step: Interval, y0: Packed, memory: _Memory, choice: PyTree, reused: PyTree) -> Trial:
        is_stiff, own = choice
        step = self._restarting(step, memory, is_stiff)
        nonstiff = zeros_unless(~is_stiff, lambda: self.nonstiff.replay(step, y0, None, None)[:4])
        stiff = zeros_unless(is_stiff, lambda: self.stiff.replay_reusing(step, y0, memory.history, own, reused)[:4])
        return self._joined(is_stiff, memory, Trial(*nonstiff), Trial(*stiff))

    def filtered(self, error: Packed, attempt: Trial) -> Packed:
        stiff = self.stiff.filtered(error, attempt._replace(cache=attempt.cache.stiff))
        return select(attempt.choice[0], list(stiff), list(error))

    def restart(self, t: Scalar, y: Packed, memory: _Memory) -> _Memory:
        return memory._replace(history=self.stiff.restart(t, y, memory.history))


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

    def _series(self) -> Array | None:
        if (stiff := self.stiff._series()) is None or (nonstiff := self.nonstiff._series()) is None:
            return None
        terms = max(len(stiff), len(nonstiff))
        stiff, nonstiff = (jnp.pad(x, [(0, terms - len(x)), (0, 0)]) for x in (stiff, nonstiff))
        return jnp.where(self.is_stiff, stiff, nonstiff)


class _EitherOf(eqx.Module):
    """The `interpolation_cls` that picks the interpolant of the method that took the step."""

    nonstiff: Callable[..., AbstractLocalInterpolation] = eqx.field(static=True)
    stiff: Callable[..., AbstractLocalInterpolation] = eqx.field(static=True)

    def __call__(self, *, t0: Scalar, t1: Scalar, is_stiff: Scalar, nonstiff: PyTree, stiff: PyTree) -> _Either:
        return _Either(t0, t1, is_stiff, self.nonstiff(t0=t0, t1=t1, **nonstiff), self.stiff(t0=t0, t1=t1, **stiff))


class AutoSwitch(AbstractBuiltInStiff):
    """Use `nonstiff` while accuracy limits the steps, and `stiff` while stability would.

    Choose it when you do not know whether a problem is stiff, or it is so only at times. `stats` gains
    `num_stiff_steps` and `num_switches`. Without an adaptive controller, every step is the stiff method's. With many
    states it counts what a stiff step costs, and stays explicit where that would not be won back. Its stiff steps
    stay short enough for an oscillation or a pattern that sets in slowly.

    Args:
        nonstiff: An explicit Runge–Kutta method with an error estimate.
        stiff: A stiff solver for a single term. The default is `Rodas5P` for a small system, and `BDF` otherwise.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import AutoSwitch, ODETerm, PIDController, diffeqsolve
        >>> term = ODETerm(lambda t, y, args: -1e6 * (y - jnp.cos(t)))
        >>> solution = diffeqsolve(term, AutoSwitch(), 0, 1, None, 0.0, stepsize_controller=PIDController(1e-4, 1e-4))
        >>> round(float(solution.ys[0]), 3), int(solution.stats["num_switches"])
        (0.54, 1)
    """

    nonstiff: AbstractSolver = Tsit5()
    stiff: AbstractSolver = BySize()
    _follows_growth: ClassVar[bool] = True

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

    def _built_in(self, equation: Equation, accuracy: Accuracy) -> Method:
        nonstiff: Any = self.nonstiff._bind(equation, accuracy)
        if not isinstance(nonstiff, ExplicitMethod) or nonstiff.tableau.b_error is None:
            name = type(self.nonstiff).__name__
            raise InputError(
                f"`nonstiff` must be a tableau with an error estimate, such as `Tsit5()`, but got `{name}`."
            )
        stiff = self.stiff._bind(equation, accuracy)
        if not isinstance(stiff, StiffMethod):
            name = type(self.stiff).__name__
            raise InputError(f"`stiff` must be a built-in stiff solver, such as `Rodas5P()`, but got `{name}`.")
        stiff.require_ode(self)
        return _SwitchMethod(nonstiff, stiff, self.error_order(equation.terms))


class _Watch(NamedTuple):
    first_stage: PyTree
    evidence: Scalar
    window: Window | None
    has_stiff_derivative: Scalar


class _UntilStiffMethod(ExplicitMethod):
    def __init__(self, plain: ExplicitMethod, payoff: Always) -> None:
        super().__init__(plain.dynamics.equation, plain.tableau, plain.dense, plain.norm)
        self.payoff, self.explicit = payoff, plain.tableau

    def init(self, first: Interval, y0: Packed, solver_state: PyTree) -> tuple[PyTree, PyTree, Work]:
        memory, cache, work = super().init(first, y0, solver_state)
        return memory, _Watch(cache, jnp.int32(0), self.payoff.init(y0), np.False_), work

    def attempt(self, step: Interval, y0: Packed, memory: PyTree, cache: _Watch) -> Trial:
        """Once the evidence is enough it stays so, as only an attempt that is accepted can end the solve."""
        trial = super().attempt(step, y0, memory, cache.first_stage)
        window, pays = self.payoff.after(cache.window, step, y0, False)  # type: ignore[arg-type]
        is_limited = _is_limited(self, y0, trial) | cache.has_stiff_derivative
        evidence = jnp.clip(cache.evidence + jnp.where(is_limited, 1, -1), 0, _TO_STIFF)
        gives_up = (cache.evidence > _TO_STIFF) | ((evidence >= _TO_STIFF) & pays)
        return trial._replace(
            cache=cache._replace(
                first_stage=trial.cache, evidence=jnp.where(gives_up, _TO_STIFF + 1, evidence), window=window
            ),
            retry=_Watch(trial.retry, None, None, None),
            code=jnp.where(gives_up, TURNED_STIFF, SUCCESS),
        )

    def explicit_stages(self, stages: PyTree) -> PyTree:
        return stages

    def told(self, cache: _Watch, is_stiff: Scalar) -> _Watch:
        return cache._replace(has_stiff_derivative=is_stiff)


class UntilStiff(Tsit5):
    """The explicit half of `AutoSwitch()`. Where that would switch, it ends the solve with `TURNED_STIFF`."""

    def _bind(self, equation: Equation, accuracy: Accuracy) -> Method:
        """A very large system may never turn stiff, so its pattern is not sought. It is taken for a plane grid."""
        plain: Any = super()._bind(equation, accuracy)
        if (size := equation.layout.size) <= LARGEST_SMALL:
            return _UntilStiffMethod(plain, Always())
        if size > _LARGEST_SURVEYED:
            return _UntilStiffMethod(plain, payoff_at(size**0.5 / 8, accuracy))
        return _UntilStiffMethod(plain, payoff_of(plain, BySize()._bind(equation, accuracy)))  # type: ignore[arg-type]
