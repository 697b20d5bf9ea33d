"""Error control for the derivative of a solve: one more norm, that of the local error of a stand-in tangent."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._control.controller import Controller, Error
from .._core.closure import closure_convert
from .._core.flow import when
from .._core.norms import largest
from .._core.power import single_power
from .._core.random import scattered
from .._core.results import RESULTS, SUCCESS, code_of
from .._core.times import Times, eps
from .._core.trees import cast, is_traced, marker, scale, select, stop_gradient, with_tangent_of
from .._core.types import Leaves, Packed, PyTree, Scalar
from .._driver.carry import Attempt, Carry, Record
from .._driver.problem import Problem
from .._driver.sensitivity import Replay, Sensitivity
from .._loop.build import Heeding
from .._loop.heeding import Heeder, heed
from .._loop.program import Inputs
from .._solvers.method import Accuracy, Interval, Method, Point, Trial
from .._terms.base import is_term
from .._terms.tables import find_reads, first_knot
from .stand_in import Functions, StandIn
from .tables import uncontrolled

BLAMELESS = np.int32(-1)
# The tangent's error may be this many times the tolerance. Where it follows the solution's, no step is then changed.
_SLACK = 20
# Unless the tangent has limited one of the last so many steps, an explicit method pushes it through only one of them.
# It is a power of 2.
_SAMPLING = 8
# A tangent that is not finite may have overflowed in too long a step. After so many tries, the true one is not either.
_TRIES = 4
_RECENT_WEIGHT, _FADING = 30, 0.97


def controlled(problem: Problem, method: Method, controller: Controller, accuracy: Accuracy) -> Sensitivity:
    equation = method.dynamics.equation
    if not (controller.is_adaptive and equation.layout.size):
        return Sensitivity()
    if method.dynamics.is_constrained:
        method = problem.solver._bind(equation.with_mass_nudged(), accuracy)
    return _Marking(method, controller, problem.solver.func, problem.max_steps)


class _Marking(Sensitivity):
    """It marks what to revise. A `_Control` does that, and only in a solve that is being differentiated."""

    first_blame = BLAMELESS

    def __init__(
        self, method: Method, controller: Controller, func: Callable[..., PyTree], max_steps: int | None
    ) -> None:
        equation = method.dynamics.equation
        self.method, self.controller, self.max_steps = method, controller, max_steps
        self._rate = Partial(*closure_convert(functools.partial(_rate, method, func), equation.t0, equation.y0))
        constants = self._rate.args[0]
        reads = [x for x in find_reads(self._rate.func.jaxpr, len(constants)) if x.moves and not x.by_state]  # type: ignore[attr-defined]
        tables = [constants[x.table] for x in reads if x.table is not None]
        self.has_knots = any(is_traced(x) and jnp.issubdtype(x.dtype, jnp.inexact) for x in tables)
        self._of_y0 = marker(equation.y0, equation.t0.dtype) if method.dynamics.is_constrained else None

    def next_knot(self, point: Point, t_end: Array) -> Array | None:
        return heed(_Control.next_knot, jnp.full_like(t_end, np.inf), point, t_end) if self.has_knots else None

    def widen(self, error: Error, point: Point, attempt: Attempt, trial: Trial, carry: Carry) -> tuple[Error, Any]:
        filtered = Partial(*closure_convert(lambda x: self.method.filtered(x or [], trial), trial.error))
        return heed(_Control.widen, (error, carry.blame), point, attempt, filtered, carry.counts.attempts)

    def _first(self, point: Point) -> Point:
        """A DAE's first state depends on the parameters, so only a marker tells whether `y0` is differentiated."""
        t, y = point[:2]
        if self._of_y0 is not None:
            change = self._of_y0 * cast(_unit(stop_gradient(y)), t.dtype)
            y = [with_tangent_of(scale(change, scattered(x, 1.1)), x) for x in y]
            y = self.method.dynamics.consistent(t, y)[0]
        return Point(t, list(y), self.method.restart(t, y, point.memory))

    def heeding(self, replay: Replay) -> Heeding:
        def functions(point: Point, record: Record) -> Functions:
            trial = replay(self.method, point, record.attempt)
            step = Point(point.t, list(trial.y1), trial.memory), list(trial.error or [])
            return Functions((self._first(point), []), step, self._rate(point.t, point.y))  # type: ignore[arg-type]

        controller, is_ode = self.controller, self.method.dynamics.equation.has_field
        dtype = controller.times.t0.dtype
        tightest = [jnp.min(jnp.hstack(list(map(jnp.ravel, jax.tree.leaves(x))))) for x in controller.tolerances()]
        limits = [cast(x, dtype) for x in (*tightest, controller.dtmin)]
        plan = functools.partial(_plan, self.max_steps, self.method.is_stiff, is_ode)
        return Heeding(functions, (controller.times[:2], *limits, jnp.asarray(controller.forces_dtmin)), plan)


def _rate(method: Method, func: Callable[..., PyTree], t: Array, y: Packed) -> PyTree:
    """dy/dt of an ODE. For other terms, something that reads what they read at `t`."""
    equation = method.dynamics.equation
    if equation.has_field:
        return list(method.dynamics.slope(equation.field(t, y)))
    terms, state = equation.terms, equation.layout.unpack(y)
    if is_term(terms):  # One that serves only its own solver may have no product.
        return jax.tree.leaves(terms.vf_prod(t, state, equation.args, terms.contr(equation.t0, t)))
    return jax.tree.leaves(func(terms, t, state, equation.args))


def _unit(y: Packed) -> Array:
    return jnp.where((size := largest(y)) > 0, size, 1)


def _plan(
    max_steps: int | None,
    is_stiff: bool,
    is_ode: bool,
    functions: Functions,
    given: Inputs,
    active: Inputs,
    talks: bool,
) -> Heeder | None:
    # A multistep method starts again from order 1 at each knot.
    is_multistep = is_stiff and any(jax.tree.leaves(active.state.memory))
    stand_in = StandIn(functions, given, active, (max_steps or np.inf) / (32 if is_multistep else 2), is_ode)
    if stand_in.is_zero or not functions.step.out_avals[1]:
        return None
    if talks or not stand_in.can_be_pushed():
        why = "holds a collective" if talks else "has a reverse derivative that cannot be transposed"
        warnings.warn(
            uncontrolled(f"since the field {why}", "Compare with a solve at tighter tolerances"), stacklevel=1
        )
        return None
    stand_in.tables.warn_if_long()
    return _Control(stand_in, is_stiff)


class _Settings(NamedTuple):
    params: Leaves
    direction: Leaves
    follows_knots: Scalar
    t1: Array
    rtol: Array
    atol: Array
    dtmin: Array
    forces_dtmin: Scalar
    unit: Array


class _Log(NamedTuple):
    tangent: Leaves
    due: Scalar  # The attempt from which it is to be pushed again.
    longest: Array  # The step that its error last allowed.
    alert: Scalar  # For how many more pushes its error counts, even if it is within the tolerance.
    tries: Scalar  # Pushes in a row that were not finite.
    held_down: Scalar  # Attempts that were shorter than the solution needed.
    peak: Array  # Its largest size in an accepted step.
    seen: Array  # The same in any attempt, but no more than the state's unit.
    recent: Array  # Its peak, but fading. It keeps the steps from shrinking wherever the tangent passes through zero.
    debt: Array  # The largest error that was let through, as the step was too short to shorten.
    blame: Scalar


class _Control(Heeder):
    def __init__(self, stand_in: StandIn, is_stiff: bool) -> None:
        self.stand_in, self.is_stiff = stand_in, is_stiff

    def start(self, inputs: Inputs, operands: PyTree) -> tuple[_Settings, _Log]:
        (t0, t1), rtol, atol, dtmin, forces_dtmin = operands
        times, zero, count = Times(t0, t1, None, False), jnp.zeros_like(inputs.state.t), jnp.int32(0)
        rows_at = functools.partial(self.stand_in.rows_at, inputs.params, inputs.state)
        unit = cast(_unit(inputs.state.y), zero.dtype)
        follows_knots = self.stand_in.tables.can_follow_knots(rows_at, times)
        direction = self.stand_in.direction(inputs, times, unit, follows_knots)
        tangent = [jnp.where(jnp.isfinite(x), x, 0) for x in self.stand_in.first(inputs, direction, unit)]
        log = _Log(tangent, cast(0, int), zero, count, count, count, zero, zero, zero, zero, BLAMELESS)
        return _Settings(inputs.params, direction, follows_knots, t1, rtol, atol, dtmin, forces_dtmin, unit), log

    def next_knot(self, settings: _Settings, log: _Log, none: Array, point: Point, t_end: Array) -> tuple[Array, _Log]:
        if not any(self.stand_in.tables.followed):
            return none, log
        rows_at = functools.partial(self.stand_in.rows_at, settings.params, point)
        knot = first_knot(rows_at, point.t, jnp.minimum(t_end, settings.t1), settings.follows_knots)
        return knot, log._replace(held_down=log.held_down + cast(2 * knot < point.t + t_end, np.int32))

    def widen(
        self,
        settings: _Settings,
        log: _Log,
        value: Any,
        point: Point,
        attempt: Attempt,
        filtered: Partial,
        attempts: Array,
    ) -> tuple[tuple[Error, Scalar], _Log]:
        own, is_forced = value[0].size, settings.forces_dtmin & (attempt.t_end <= point.t + settings.dtmin)

        def measure(carry: tuple[Array, _Log]) -> tuple[Array, _Log]:
            tangent, error = self.stand_in.pushed(settings.params, settings.direction, carry[1].tangent, point, attempt)
            size = largest([self._y(x) for x in (carry[1].tangent, tangent)])
            step = Interval.over(point.t, attempt.t_end, attempt.lag)
            return _measured(
                settings, carry[1], step, is_forced, own, point.y, tangent, size, filtered(error), attempts
            )

        # Attempts, unlike accepted steps, are counted alike in all members of a batch, which so are due together.
        due = (log.alert > 0) | (attempts >= log.due) | (attempt.t_end - point.t > 0.99 * log.longest)
        due = (due | attempt.pending.after_jump | self.is_stiff) & ((own < 1) | is_forced)
        norm, log = when(due, measure, (jnp.zeros_like(own), log))
        return (Error(jnp.maximum(own, norm), (norm > own) | value[0].is_foreign), log.blame), log

    def _y(self, tangent: Leaves) -> Leaves:
        return tangent[: sum(self.stand_in.active.y)]


def _allowed(settings: _Settings, y: Packed, size: Array, reach: Array) -> Array:
    """The error that a tangent of this `size` may have. It is proportional to the tangent, so no unit enters.

    Components are held to the largest one, and to a small part of the `reach` that the tangent has shown.
    """
    precision, atol = max(map(eps, y)), settings.atol / jnp.maximum(cast(largest(y), size.dtype), 1)
    allowed = (settings.rtol + atol) * size + 1e-3 * jnp.maximum(atol, precision) * reach
    allowed = jnp.maximum(jnp.minimum(_SLACK * allowed, jnp.maximum(allowed, 0.01 * size)), 100 * precision * size)
    # The solution's RMS norm lets one error in n be √n times the tolerance. The tangent gets a little of that.
    return allowed * float(np.clip(np.sqrt(sum(x.size for x in y)) / 2, 1, 4))


def _measured(
    settings: _Settings, log: _Log, step: Interval, is_forced: Scalar, own: Array, y: Packed, tangent: Leaves,
    size: Array, error: Packed, attempts: Array,
) -> tuple[Array, _Log]:  # fmt: skip
    size, worst, length = cast(size, own.dtype), cast(largest(error), own.dtype), step.length
    is_finite = size + worst < np.inf
    seen = jnp.where(is_finite, jnp.minimum(jnp.maximum(log.seen, size), settings.unit), log.seen)
    reach = jnp.maximum(jnp.maximum(log.peak, seen), _RECENT_WEIGHT * log.recent)
    norm = jnp.where(worst == 0, 0, worst / _allowed(settings, y, size, reach))
    norm = jnp.where(is_finite, norm, jnp.where(log.tries < _TRIES, np.inf, 0))
    is_shortest = length <= 16 * eps(length) * abs(step.t1) + float(jnp.finfo(length.dtype).tiny) ** 0.75
    debt = jnp.where(is_shortest & is_finite & (norm >= 1), jnp.maximum(log.debt, worst), log.debt)
    norm = jnp.where(is_shortest, 0, norm)
    longest = length * jnp.clip(0.9 * single_power(norm, -1 / 6), 0.1, 10)
    alert = jnp.where((norm >= 1) | ((log.alert > 0) & (norm > own)), _SAMPLING, jnp.maximum(log.alert - 1, 0))
    held_down = log.held_down + cast((alert > 0) & (norm > own), np.int32)

    is_kept = is_finite & ((norm < 1) | is_forced)
    peak = jnp.where(is_kept, jnp.maximum(log.peak, size), log.peak)
    recent = jnp.where(is_kept, jnp.maximum(_FADING * log.recent, size), log.recent)
    blame = jnp.where(2 * cast(held_down, attempts.dtype) > attempts, code_of(RESULTS.max_steps_reached), BLAMELESS)
    blame = jnp.where((norm >= 1) & (0.2 * length < settings.dtmin), code_of(RESULTS.dt_min_reached), blame)
    blame = jnp.where(debt > 10 * _allowed(settings, y, peak, peak), SUCCESS, blame)
    # Its size means nothing, and must not overflow. Scaling it puts a kink in what drives it, so that comes late.
    most = jnp.maximum(1e8 * settings.unit, float(jnp.finfo(size.dtype).max) ** 0.4)
    weight = jnp.where(is_kept, jnp.minimum(most / size, 1), 1)
    tangent = select(is_kept, [scale(weight, x) for x in tangent], log.tangent)
    tries, due = jnp.where(is_finite, 0, log.tries + 1), (attempts | (_SAMPLING - 1)) + 1
    sizes = weight * peak, seen, weight * recent, weight * debt
    log = _Log(tangent, due, longest, alert, tries, held_down, *sizes, cast(blame, np.int32))
    return jnp.where(alert > 0, norm, 0), log
