"""A whole solve: assemble the driver and flatten once, loop, unflatten once."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._control.adapter import bind_controller
from .._control.breakpoints import Breakpoints
from .._control.controller import Controller
from .._control.creep import Creeping, WholeFloats
from .._core.avals import in_shard_map
from .._core.derivatives import is_differentiated
from .._core.direction import directed
from .._core.dtypes import promote_state
from .._core.results import RESULTS, SUCCESS, code_of, first_code, first_failure
from .._core.times import Times
from .._core.trees import all_finite, cast, select
from .._core.types import PyTree, Scalar
from .._delays.delays import NoDelays
from .._delays.setup import bind_delays
from .._events.conditions import Conditions, NoConditions
from .._events.event import locates_roots
from .._events.events import Events, Pending
from .._events.noise import is_driven_by_noise
from .._events.settling import settled
from .._events.switches.switches import Limit, NoSwitches, Switches, SwitchState
from .._loop.build import Loop, run_loop, strong
from .._loop.program import Limits, Meter, Recalled, Step
from .._solvers.base import require_mass_support
from .._solvers.method import EVALUATIONS, Accuracy, Interval, Method, Point, total
from .._terms.base import brownian_paths
from .._terms.dynamics import StiffDynamics
from .binding import bind_equation
from .carry import Carry, Counts
from .growth import GrowthWatch, NoWatch
from .integrals import Integrals, NoIntegrals
from .output import Ending, Output
from .positivity import NEGATIVE, AnySign, Positivity
from .problem import Outcome, Problem, Resume, varying_alike, with_void_rows
from .progress import NoProgressMeter
from .saveat import interpolates, is_sub
from .step import VOTERS, Driver
from .strays import NoStrays, StrayGuard


class State(NamedTuple):
    point: Point
    carry: Carry
    rows: dict[Any, PyTree] | None = None  # Each recorder's buffer, as the last `advance` filled it.


class Pause(NamedTuple):
    """A stretch ends after so many attempts in all, or so many rows at given times, or when a buffer is full."""

    attempts: Scalar
    times: Scalar


def integrate(problem: Problem, checkpoints: int | None) -> Outcome:
    integrator = Integrator(problem, checkpoints)
    return integrator.finish(integrator.advance(integrator.init()))


def _allows_relay(problem: Problem) -> bool:
    """Not if steps fill `max_steps` rows, or if the solution shows the method: stored ones must keep their form."""
    saveat = problem.saveat
    has_rows = problem.max_steps is not None and any(x.steps for x in jax.tree.leaves(saveat.subs, is_leaf=is_sub))
    return not (has_rows or saveat.dense or saveat.solver_state)


def _stray_guard(problem: Problem, method: Method, accuracy: Accuracy) -> NoStrays:
    equation = method.dynamics.equation
    may_be_stiff = method.is_stiff or method.explicit is not None
    has_signs = equation.has_field and equation.layout.size and not any(map(jnp.iscomplexobj, equation.y0))
    is_wanted = may_be_stiff and has_signs and accuracy.tolerances is not None and problem.nonnegative is None
    return StrayGuard(method.dynamics, accuracy) if is_wanted else NoStrays()


def _growth_watch(problem: Problem, method: Method, controller: Controller, delays: NoDelays) -> NoWatch:
    """The Jacobian of a delay equation says nothing of what grows in it."""
    is_wanted = getattr(problem.solver, "_follows_growth", False) and controller.is_adaptive and not delays.are_tracked
    dynamics = method.dynamics
    if is_wanted and isinstance(dynamics, StiffDynamics) and dynamics.flat.size:
        return GrowthWatch(dynamics, controller.times)
    return NoWatch()


class Integrator:
    """Its methods are traced. `room` sizes the buffers of a solve that has no `max_steps` and runs in stretches."""

    def __init__(self, problem: Problem, checkpoints: int | None = None, room: int | None = None) -> None:
        require_mass_support(problem.solver, problem.terms)
        problem = problem._replace(y0=promote_state(problem.y0, problem.t0.dtype))
        problem = varying_alike(problem) if in_shard_map() else problem
        terms, delays, most = bind_delays(*problem[:3], problem.y0, problem.args, problem.max_steps)
        self._is_bounded_by_past = most != problem.max_steps
        self.problem = problem = problem._replace(terms=terms, max_steps=most)
        direction = problem.direction or jnp.where(problem.t0 > problem.t1, -1, 1)
        ends: Any = (None if t is None else directed(direction, t) for t in (problem.t0, problem.t1, problem.dt0))
        self.times = times = Times(*ends, problem.direction is None)  # type: ignore[call-arg]
        self._bound = bound = bind_equation(problem, direction, times, delays.function)
        equation, public, is_watched = bound.equation, problem.controller.wrap(direction), bound.is_watched

        controller = bind_controller(public, problem.solver, equation, times)
        is_searched = locates_roots(problem.event) or is_watched or delays.are_tracked
        accuracy = controller.accuracy(interpolates(problem.saveat) or is_searched)
        allows_relay = _allows_relay(problem) and not delays.are_tracked
        accuracy = accuracy._replace(t1=times.t1, max_steps=problem.max_steps, allows_relay=allows_relay)
        method = delays.bound(problem.solver._bind(equation, accuracy), accuracy, bound.delays)
        integrals = NoIntegrals()
        if bound.integrand is not None:
            integrals = Integrals(bound.integrand, method, controller, problem.solver.order(problem.terms) or 1)
        conditions = NoConditions() if problem.event is None else Conditions(problem.event, method, problem.keywords)
        events = Events(equation, conditions, problem.impulses, is_watched or bound.integrand is not None)
        meter = problem.progress_meter or NoProgressMeter()
        self._checkpoints, self._display = checkpoints, meter._display()
        is_countable = problem.max_steps is not None and problem.max_steps < np.iinfo(jnp.result_type(int)).max // 32
        max_steps, rows = problem.max_steps if is_countable else None, room or problem.max_steps or 0
        is_cut = conditions.locates or is_watched or delays.are_tracked
        output = Output(problem.saveat, method, times, rows, events, is_cut, integrals, delays)
        switches, limit = NoSwitches(), Limit(max_steps, output.rows_follow_steps)
        if bound.field and bound.hold:
            may_be_moved = events.change_state or method.dynamics.is_constrained or delays.are_tracked
            switches = Switches(bound.field, bound.hold, method, accuracy.norm, times, limit, may_be_moved, problem)
        mask = None if bound.clipping is None else equation.layout.pack(bound.clipping.mask)
        may_creep = controller.resolves_lengths and method.heeds_lag and equation.has_field
        self.driver = Driver(
            method,
            controller,
            Breakpoints(times, public, events.impulse_ts, controller.lands_exactly),
            Creeping(times) if may_creep else WholeFloats(),
            events,
            switches,
            delays,
            integrals,
            AnySign() if mask is None else Positivity(mask, method, controller),
            _stray_guard(problem, method, accuracy),
            _growth_watch(problem, method, controller, delays),
            problem.sensitivity(problem, method, controller, accuracy, limit),
            output,
            meter if self._display is None else NoProgressMeter(),  # The loop itself reports for a built-in one.
            max_steps,
        )
        self.y0, self._code = switches.starting(lambda: self._checked_start(method))

    def _checked_start(self, method: Method) -> tuple[Any, Scalar]:
        (t0, t1, *_), dynamics, refusal = self.times, method.dynamics, self.problem.refusal
        code = SUCCESS if refusal is None else refusal
        code = first_failure(code, ~jnp.isfinite(t0) | jnp.isnan(t1), RESULTS.nonfinite_time)
        code = first_failure(code, ~all_finite(dynamics.equation.y0), RESULTS.nonfinite_input)
        y0, corrected = dynamics.consistent(t0, dynamics.equation.y0)
        return list(y0), first_code(code, dynamics.inspect(t0, dynamics.equation.y0), corrected)

    def init(self) -> State:
        switches = self.driver.switches
        first = switches.init(self.y0)
        return strong(switches.holding(switches.mode(first), lambda: self._first_state(first)))

    def _first_state(self, switches: SwitchState | None) -> State:
        driver, (t0, t1, *_), y0, resume = self.driver, self.times, self.y0, self.problem.resume
        t_end, controller, probes = driver.controller.init(y0, driver.method.dynamics.rate, resume.controller_state)
        t_end = driver.creeping.first_end(t_end)
        first = Interval(t0, jnp.minimum(t_end, t1))
        memory, cache, work = driver.method.init(first, y0, resume.solver_state)
        seen, fired = driver.events.conditions.init(first, y0)
        code = self._code if fired is None else first_failure(self._code, fired >= 0, RESULTS.event_occurred)
        code = first_failure(code, (t0 < t1) & ~(t_end > t0), RESULTS.step_size_collapsed)
        balance, (tracking, of_delays) = driver.positivity.init(y0), driver.delays.init()
        may_jump = any(x is not None for x in (switches, tracking, resume.made_jump))
        may_jump |= driver.may_jump or driver.events.change_state
        jumped = cast(False if resume.made_jump is None else resume.made_jump, bool) if may_jump else None
        carry = Carry(
            driver.breakpoints.stretched(t0, t_end),
            False if driver.events.change_state else None,
            Pending(jumped, fired, np.int32(-1) if driver.events.impulse_ts else None),
            cache,
            controller,
            driver.breakpoints.init(),
            driver.creeping.init(),
            seen,
            switches,
            tracking,
            balance,
            driver.strays.init(),
            driver.growth.init(),
            driver.output.init(),
            Counts(0, 0, 0, 0 if driver.spare_steps else None, 0, total(work, {EVALUATIONS: probes})),
            first_code(of_delays, driver.positivity.code(balance), code),
            driver.sensitivity.init(),
            driver.meter.init(),
        )
        return State(Point(t0, y0, memory, driver.integrals.init()), carry)

    @property
    def _most_attempts(self) -> int | None:
        driver = self.driver
        if driver.max_steps is None:
            return None
        spare = driver.breakpoints.most_empty_steps + driver.spare_steps + driver.delays.spare_steps
        return max(driver.max_steps, 1) + spare

    def _is_running(self, point: Point, carry: Carry) -> Scalar:
        running, counts = point.t < self.times.t1, carry.counts
        if self.driver.max_steps is not None:  # Dense output has `max_steps` rows, and one for each empty step.
            running &= (counts.attempts if self.problem.saveat.dense else counts.charged) < self.driver.max_steps
            running &= counts.attempts < self._most_attempts if self.driver.is_unbounded else True
        if self.times.may_be_empty:
            running |= self.times.empty & (counts.attempts == 0)
        return running & (carry.code == SUCCESS)

    def advance(self, state: State, pause: Pause | None = None) -> State:
        """Step to the end, or to a `pause`. Then the buffers begin empty, and their unused rows hold anything."""
        driver, (point, carry, _), output, switches = self.driver, state, self.driver.output, self.driver.switches
        if pause is not None:
            seen = carry.conditions and carry.conditions._replace(count=jnp.int32(0))
            carry = carry._replace(rows=output.init(), conditions=seen)

        def cond(point: Point, carry: Carry) -> Scalar:
            running = self._is_running(point, carry)
            if pause is None:
                return running
            return running & (carry.counts.attempts < pause.attempts) & output.has_room(carry.rows, pause.times)

        def decide(point: Point, carry: Carry, past: PyTree) -> Step:
            mode = switches.mode(carry.switches)
            return driver.holding(mode, carry.delays, past, point, lambda: driver.step(point, carry, past))

        def as_recorded(fn: Callable[..., PyTree], point: Point, recalled: Recalled) -> PyTree:
            (record, aid, past), attempt = recalled, recalled.choice.attempt
            return driver.holding(attempt.mode, attempt.delays, past, point, lambda: fn(point, record, aid))

        loop = Loop(
            cond,
            decide,
            functools.partial(as_recorded, driver.replay),
            [x.buffer if pause is None else replace(x.buffer, is_padded=False) for x in output.recorders],
            output.require_memory,
            driver.sensitivity.heeding(driver.replay_attempt),
            None if self._display is None else Meter(self._display, lambda point, _: driver.progress(point.t)),
            functools.partial(as_recorded, driver.renew),
            driver.delays.past_avals,
        )
        limits = Limits(self._most_attempts, self._checkpoints, output.rows_follow_steps)
        point, rows, carry = run_loop(loop, point, carry, limits)
        point, rows = switches.with_caveat(self._bound.with_caveat((point, rows), self.problem), carry.switches)
        return State(point, carry, dict(zip(output.recorders, rows, strict=True)))

    def _result(self, point: Point, carry: Carry) -> tuple[Scalar, Scalar]:
        """The `RESULTS` code, and whether the solve ran out of steps because it is stiff."""
        limit = RESULTS.past_too_long if self._is_bounded_by_past else RESULTS.max_steps_reached
        code = first_failure(carry.code, point.t < self.times.t1, limit)
        looks_stiff = (code == code_of(RESULTS.max_steps_reached)) & (2 * carry.counts.near_stability_limit > VOTERS)
        if carry.standing is not None:
            is_blamed = carry.standing.is_to_blame(code, carry.counts.attempts) & ~looks_stiff
            code = jnp.where(is_blamed, code_of(RESULTS.sensitivity_unresolved), code)
        return code, looks_stiff

    def finish(self, state: State) -> Outcome:
        driver, (point, carry, rows), saveat = self.driver, state, self.problem.saveat
        driver.meter.close(carry.meter)
        filled = {recorder: (rows[recorder], n) for recorder, n in zip(rows or {}, carry.rows, strict=True)}  # type: ignore[index]
        (code, looks_stiff), last = self._result(point, carry), carry.pending.event
        ending = Ending(self.y0, self._settled(point, last), carry.counts.accepted, filled)
        is_noisy = self._has_noisy_event(ending, last)
        code = select(is_noisy, jnp.asarray(code_of(RESULTS.event_driven_by_noise)), code)
        fired, memory = False if last is None else last >= 0, point.memory
        if saveat.solver_state and last is not None:
            memory = select(fired, driver.method.restart(*point[:3]), memory)
        resume = Resume(
            driver.method.solver_state(point.t, point.y, memory) if saveat.solver_state else None,
            driver.controller.public_state(carry.controller) if saveat.controller_state else None,
            jnp.logical_or(carry.pending.after_jump, fired) if saveat.made_jump else None,
        )
        outcome = Outcome(
            *driver.output.saved(ending),
            driver.output.interpolation(ending, self.problem.solver.interpolation_cls),
            carry.counts,
            code,
            resume,
            directed(driver.events.equation.direction, point.t),
            looks_stiff,
            driver.output.events(ending, last, code == code_of(RESULTS.event_occurred)),
            self._stats(carry),
            driver.switches.gave_up(carry.switches),
            driver.output.integrals(ending),
        )
        if self.problem.is_checked:
            return outcome
        is_singular = False if carry.standing is None else carry.standing.is_singular
        return with_void_rows(outcome, is_noisy | is_singular, (self.problem, self._bound.equation.constants, point))

    def _settled(self, point: Point, last: Any) -> Point:
        conditions, dynamics = self.driver.events.conditions, self.driver.method.dynamics
        if not (isinstance(conditions, Conditions) and dynamics.equation.has_field) or self.driver.delays.are_tracked:
            return point
        is_steady = conditions.is_steady(last)
        return point if is_steady is False else point._replace(y=settled(dynamics, point, is_steady))

    def _has_noisy_event(self, ending: Ending, last: Any) -> Scalar:
        """Whether the time of an event is being differentiated, although it has no derivative."""
        conditions, t = self.driver.events.conditions, ending.point.t
        if not (isinstance(conditions, Conditions) and conditions.locates and brownian_paths(self.problem.terms)):
            return False
        return is_differentiated(t) & is_driven_by_noise(conditions, t, *self.driver.output.event_rows(ending, last))

    def _stats(self, carry: Carry) -> dict[str, PyTree]:
        stats = {} if carry.switches is None else {"num_located_switches": cast(carry.switches.count, int)}
        if self.problem.event is not None and self.problem.event._drops_overflow:
            stats["num_events"] = carry.conditions.count  # type: ignore[union-attr]
        if carry.balance is not None:
            stats[NEGATIVE] = self._bound.equation.layout.unpack(carry.balance.negative)
        return stats
