"""A whole solve: assemble the driver and flatten once, loop, unflatten once."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._control.adapter import bind_controller
from .._control.subfloat import SubFloatSteps
from .._core.avals import in_shard_map
from .._core.derivatives import is_differentiated
from .._core.direction import directed
from .._core.dtypes import promote_state
from .._core.results import RESULTS, SUCCESS, code_of, first_code, first_failure, is_okay, result_of
from .._core.times import Times
from .._core.trees import all_finite, cast, either, read_row, select
from .._core.types import Packed, PyTree, Scalar
from .._delays.setup import bind_delays
from .._events.event import locates_roots
from .._events.locator import Locator, Pending
from .._events.noise import is_driven_by_noise
from .._events.source import Room
from .._events.switches.missed import MissedSwitches
from .._loop.build import Loop, run_loop, strong
from .._loop.program import Limits, Meter, Recalled, Step
from .._solvers.base import require_mass_support
from .._solvers.method import EVALUATIONS, Interval, Method, Point, total
from .._system.steady.derivative import Path, Settling, settled
from .._terms.base import brownian_paths
from .._terms.flat import Flat
from .._tracing.closure import closure_convert, with_replaced
from .._tracing.flow import frozen, zeros_unless
from .binding import bind_equation, obstacle
from .carry import Carry
from .counts import Counter, Counts
from .integrals import Integrals, NoIntegrals
from .norms import Norms
from .output import Ending, Output
from .pace import Pace
from .parts import Parts
from .positivity import NEGATIVE, Positivity
from .problem import Outcome, Problem, Resume, varying_alike, with_void_rows
from .progress import NoProgressMeter
from .replay import renewed_factors, replay_attempt
from .saveat import SaveAt, interpolates, is_sub
from .step import Driver
from .systems import system_of
from .view import lifted_problem

# The tape is planned for no more than so many times `max_steps`, however many spare steps there may be.
_USUAL_ATTEMPTS = 4


class State(NamedTuple):
    point: Point
    carry: Carry
    rows: dict[Any, PyTree] | None = None  # Each recorder's buffer, as the last `advance` filled it.


class Pause(NamedTuple):
    """A stretch ends after so many attempts in all, or so many rows at given times, or when a buffer is full."""

    attempts: Scalar
    times: Scalar
    until: Scalar = np.inf  # It also ends with the step that passes this time.


def integrate(problem: Problem, checkpoints: int | None) -> Outcome:
    integrator = Integrator(problem, checkpoints)
    return integrator.finish(integrator.advance(integrator.init()))


def _fills_rows(problem: Problem) -> bool:
    """Whether each step fills one of `max_steps` rows of the output."""
    subs = jax.tree.leaves(problem.saveat.subs, is_leaf=is_sub)
    return problem.max_steps is not None and (problem.saveat.dense or any(x.steps for x in subs))


class Integrator:
    """Its methods are traced. `room` sizes the buffers of a solve that has no `max_steps` and runs in stretches."""

    def __init__(self, problem: Problem, checkpoints: int | None = None, room: int | None = None) -> None:
        require_mass_support(problem.solver, problem.terms)
        problem = problem._replace(y0=promote_state(problem.y0, problem.t0.dtype))
        problem, self.view = lifted_problem(problem)
        self._lifted = problem
        given = varying_alike(problem) if in_shard_map() else problem
        terms, delays, most = bind_delays(*given[:3], given.y0, given.args, given.max_steps)
        self._is_bounded_by_past = most != given.max_steps
        self.problem = problem = given._replace(terms=terms, max_steps=most)
        is_countable = most is not None and most < np.iinfo(jnp.result_type(int)).max // 32
        self._max_steps, self._checkpoints = most if is_countable else None, checkpoints

        direction = problem.direction or jnp.where(problem.t0 > problem.t1, -1, 1)
        ends: Any = (None if t is None else directed(direction, t) for t in (problem.t0, problem.t1, problem.dt0))
        self.times = times = Times(*ends, problem.direction is None)  # type: ignore[call-arg]
        self._bound = bound = bind_equation(problem, direction, times, delays and delays.function)
        self.equation, public = bound.equation, problem.controller.wrap(direction)
        controller = bind_controller(public, problem.solver, self.equation, times)

        saveat, has_rows = problem.saveat, _fills_rows(problem) or delays is not None
        is_searched = locates_roots(problem.event) or bool(bound.field and bound.field.watched) or delays is not None
        # A relay between methods would show in the solution, and stored ones must keep their form.
        allows_relay = not (has_rows or saveat.dense or saveat.solver_state)
        accuracy = controller.accuracy(interpolates(saveat) or is_searched)
        self.accuracy = accuracy = accuracy._replace(t1=times.t1, max_steps=most, allows_relay=allows_relay)
        method = problem.solver._bind(self.equation, accuracy)
        method = method if delays is None else delays.bound(method, accuracy, bound.delays)

        written, limit = problem._replace(terms=given.terms), Room(self._max_steps, has_rows)
        self._parts = parts = Parts(written, bound, method, controller, accuracy, limit, public, delays)
        locator, norms = Locator(parts.sources(), controller.may_jump), Norms(controller, parts.norms())
        integrals = NoIntegrals()
        if bound.integrand is not None:
            integrals = Integrals(bound.integrand, method, problem.solver.order(terms) or 1)
        has_subfloats = controller.resolves_lengths and method.takes_lag and self.equation.has_field
        pace = Pace(controller, SubFloatSteps(times) if has_subfloats else None, parts.finish, method.dynamics)
        output = Output(saveat, method, times, room or most or 0, locator, integrals)
        self.driver = Driver(method, pace, locator, norms, integrals, output, self._counter(method, controller))

        self._past_avals = delays and delays.past_avals
        self._each = {x.name: x for x in (*locator.sources, *norms.norms)}
        self._spare_steps = method.spare_steps + sum(x.spare_steps for x in self._each.values())
        context = None if parts.switches is None else parts.switches.first_context
        self.y0, self._code = with_replaced([context], lambda: self._checked_start(method))

    def _counter(self, method: Method, controller: Any) -> Counter:
        """The loop itself reports for a built-in meter."""
        meter = self.problem.progress_meter or NoProgressMeter()
        self._display = meter._display()
        meter = meter if self._display is None else NoProgressMeter()
        return Counter(self.times, meter, method.dense.evaluations, self._max_steps if controller.is_adaptive else None)

    def _checked_start(self, method: Method) -> tuple[Packed, Scalar]:
        (t0, t1, *_), dynamics, refusal = self.times, method.dynamics, self.problem.refusal
        code = SUCCESS if refusal is None else refusal
        code = first_failure(code, ~jnp.isfinite(t0) | jnp.isnan(t1), RESULTS.nonfinite_time)
        code = first_failure(code, ~all_finite(dynamics.equation.y0), RESULTS.nonfinite_input)
        y0, corrected = dynamics.consistent(t0, dynamics.equation.y0)
        return list(y0), first_code(code, dynamics.inspect(t0, dynamics.equation.y0), corrected)

    def init(self) -> State:
        locator, start = self.driver.locator, Point(self.times.t0, self.y0, None)
        states = {name: part.init(self.y0) for name, part in self._each.items()}
        return strong(locator.in_context(locator.modes(states), start, None, lambda: self._first_state(states)))

    def _first_state(self, states: dict[str, PyTree]) -> State:
        driver, (t0, t1, *_), y0, resume = self.driver, self.times, self.y0, self.problem.resume
        locator = driver.locator
        pacing, evaluations = driver.pace.init(y0, resume.controller_state, locator.changes_state)
        first = Interval(t0, jnp.minimum(pacing.t_end, t1))
        memory, cache, work = driver.method.init(first, y0, resume.solver_state)
        states, of_sources = locator.begin(states, first, y0)
        code = first_code(driver.norms.result(states), self._code, of_sources)
        code = first_failure(code, (t0 < t1) & ~(pacing.t_end > t0), RESULTS.step_size_collapsed)
        jumped: Any = False if locator.may_jump else None
        jumped = jumped if resume.made_jump is None else cast(resume.made_jump, bool)
        carry = Carry(
            pacing=pacing,
            pending=Pending(jumped, False if locator.changes_state else None),
            cache=cache,
            states=states,
            rows=driver.output.init(),
            counts=Counts(0, 0, 0, 0 if self._spare_steps else None, 0, total(work, {EVALUATIONS: evaluations})),
            code=code,
            meter=driver.counter.meter.init(),
        )
        return State(Point(t0, y0, memory, driver.integrals.init()), carry)

    @property
    def _most_attempts(self) -> int | None:
        if self._max_steps is None:
            return None
        return max(self._max_steps, 1) + self._spare_steps + sum(x.empty_steps for x in self.driver.locator.sources)

    def is_running(self, point: Point, carry: Carry) -> Scalar:
        running, counts = either(point.t < self.times.t1, self.driver.locator.goes_on(carry.states)), carry.counts
        if self._max_steps is not None:  # Dense output has `max_steps` rows, and one for each empty step.
            running &= (counts.attempts if self.problem.saveat.dense else counts.charged) < self._max_steps
            running &= counts.attempts < self._most_attempts
        if self.times.may_be_empty:
            running |= self.times.empty & (counts.attempts == 0)
        return running & (carry.code == SUCCESS)

    def advance(self, state: State, pause: Pause | None = None) -> State:
        """Step to the end, or to a `pause`. Then the buffers begin empty, and their unused rows hold anything."""
        (point, carry, _), output = state, self.driver.output
        if pause is not None:
            events = {"events": carry.states["events"]._replace(count=jnp.int32(0))} if self._parts.conditions else {}
            carry = carry._replace(rows=output.init(), states=carry.states | events)
        most = self._most_attempts
        usual = most and min(most, _USUAL_ATTEMPTS * max(self._max_steps or 0, 4096))
        limits = Limits(most, self._checkpoints, output.rows_follow_steps, usual)
        point, rows, carry = run_loop(self._loop(pause), point, carry, limits)
        if self._bound.survey is not None and (reason := obstacle(self.problem)) is not None:
            point, rows = self._bound.survey.refusing_derivative((point, rows), *reason, self.times.t0)
        return State(point, carry, dict(zip(output.recorders, rows, strict=True)))

    def _loop(self, pause: Pause | None) -> Loop:
        driver, sensitivity = self.driver, self._parts.sensitivity
        locator, output = driver.locator, driver.output

        def cond(point: Point, carry: Carry) -> Scalar:
            running = self.is_running(point, carry)
            if pause is None:
                return running
            running &= (carry.counts.attempts < pause.attempts) & (point.t < pause.until)
            return running & output.has_room(carry.rows, pause.times)

        def decide(point: Point, carry: Carry, past: PyTree) -> Step:
            return locator.in_context(locator.modes(carry.states), point, past, lambda: driver.step(point, carry, past))

        def as_recorded(fn: Callable[..., PyTree], point: Point, recalled: Recalled) -> PyTree:
            record, reused, past = recalled
            return locator.in_context(record.attempt.modes, point, past, lambda: fn(driver, point, record, reused))

        return Loop(
            cond,
            decide,
            functools.partial(as_recorded, Driver.replay),
            [x.buffer if pause is None else replace(x.buffer, is_padded=False) for x in output.recorders],
            output.require_memory,
            None if sensitivity is None else sensitivity.revision(functools.partial(replay_attempt, driver)),
            None if self._display is None else Meter(self._display, lambda point, _: driver.counter.progress(point.t)),
            functools.partial(as_recorded, renewed_factors),
            self._past_avals,
        )

    def observed(self, y: Packed) -> PyTree:
        """The state as the user sees it."""
        return self.view.state(self.equation.state(y))

    def fired(self, carry: Carry) -> Scalar | None:
        """The element of the event that ended the last step, or -1."""
        return carry.states["events"].fired if self._parts.conditions else None

    def negative(self, carry: Carry) -> Packed:
        """With `nonnegative`, flags on the components that went below zero."""
        return carry.states[Positivity.name].negative if Positivity.name in carry.states else []

    def _result(self, point: Point, carry: Carry, is_noisy: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """The `RESULTS` code, whether the solve ran out of steps as it is stiff, and whether it has no derivative."""
        limit = RESULTS.past_too_long if self._is_bounded_by_past else RESULTS.max_steps_reached
        code = first_failure(carry.code, point.t < self.times.t1, limit)
        looks_stiff = (code == code_of(RESULTS.max_steps_reached)) & carry.counts.looks_stiff
        is_singular, has_missed = False, carry.states.get(MissedSwitches.name, False)
        if sensitivity := self._parts.sensitivity:
            ran_out, is_singular = sensitivity.blame(carry.states[sensitivity.name], code, carry.counts.attempts)
            is_blamed = (ran_out & ~looks_stiff) | (is_singular & is_okay(result_of(code)))
            code = jnp.where(is_blamed, code_of(RESULTS.sensitivity_unresolved), code)
        for flag, result in (has_missed, RESULTS.switch_not_located), (is_noisy, RESULTS.event_driven_by_noise):
            code = code if flag is False else jnp.where(flag, code_of(result), code)
        return code, looks_stiff, either(is_noisy, is_singular, has_missed)

    def finish(self, state: State, is_settled: bool = False) -> Outcome:
        """The state `is_settled` if it has the derivative of a steady state already."""
        driver, (point, carry, rows), last = self.driver, state, self.fired(state.carry)
        driver.counter.meter.close(carry.meter)
        filled = {recorder: (rows[recorder], n) for recorder, n in zip(rows or {}, carry.rows, strict=True)}  # type: ignore[index]
        ending = Ending(self.y0, point if is_settled else self._settled(point, last), carry.counts.accepted, filled)
        code, looks_stiff, is_void = self._result(point, carry, self._has_noisy_event(ending, last))
        outcome = Outcome(
            *driver.output.saved(ending),
            driver.output.interpolation(ending, self.problem.solver.interpolation_cls),
            carry.counts,
            code,
            self._resume(point, carry),
            directed(self.equation.direction, point.t),
            looks_stiff,
            driver.output.events(ending, last, code == code_of(RESULTS.event_occurred)),
            self.stats(carry),
            driver.output.integrals(ending),
            self.faulty_equations(point, code),
        )
        outcome = self.view.outcome(outcome)
        if self.problem.is_checked:
            return outcome
        return with_void_rows(outcome, is_void, (self.problem, self.equation.constants, point))

    def faulty_equations(self, point: Point, code: Scalar) -> Array | None:
        """For a DAE, flags on the equations for which no consistent state was found."""
        dynamics = self.driver.method.dynamics
        if not dynamics.is_constrained:
            return None
        has_failed = code == code_of(RESULTS.inconsistent_constraints)
        return frozen(lambda: zeros_unless(has_failed, lambda: dynamics.faulty_equations(point.t, point.y)))

    def _resume(self, point: Point, carry: Carry) -> Resume:
        saveat, method, memory = self.problem.saveat, self.driver.method, point.memory
        fired = (last := self.fired(carry)) is not None and last >= 0
        if saveat.solver_state and last is not None:
            memory = select(fired, method.restart(*point[:3]), memory)
        return Resume(
            method.solver_state(point.t, point.y, memory) if saveat.solver_state else None,
            self.driver.pace.controller.public_state(carry.pacing.controller) if saveat.controller_state else None,
            jnp.logical_or(carry.pending.after_jump, fired) if saveat.made_jump else None,
        )

    def _settled(self, point: Point, last: Any) -> Point:
        conditions, dynamics = self._parts.conditions, self.driver.method.dynamics
        if not (conditions and self.equation.has_field) or self._past_avals is not None:
            return point
        is_steady = conditions.is_steady(last)
        if is_steady is False:
            return point
        flat, system = system_of(dynamics, self.accuracy)
        if not system.traits.has_both_modes:
            return point
        y = flat.ravel(point.y)
        return point._replace(y=list(flat.unravel(settled(y, Settling(system, point.t, y, is_steady)))))

    def _has_noisy_event(self, ending: Ending, last: Any) -> Scalar:
        """Whether the time of an event is being differentiated, although it has no derivative."""
        conditions, t = self._parts.conditions, ending.point.t
        if not (conditions and conditions.finds_roots and brownian_paths(self.problem.terms)):
            return False
        return is_differentiated(t) & is_driven_by_noise(conditions, t, *self.driver.output.event_rows(ending, last))

    def path(self, t1: Array, sensitivity: Callable[..., Any]) -> Path:
        """That of the same solve up to `t1`. Unless its end is wanted, no step is taken."""
        problem, flat = self._lifted, Flat(self.equation.layout, self.equation.y0)

        def end(is_wanted: Scalar) -> Array:
            own = problem._replace(t1=jnp.where(is_wanted, t1, problem.t0), direction=None, saveat=SaveAt(t1=True))
            ys = integrate(own._replace(sensitivity=sensitivity, is_checked=False), None).ys
            return flat.ravel_tree(read_row(ys, 0))

        def field(t: Array, y: Array) -> Array:
            return flat.ravel(self.equation.written_field(t, flat.unravel(y)))

        functions = closure_convert(end, jnp.array(False)), closure_convert(field, problem.t0, flat.ravel(self.y0))
        return Path(Partial(*functions[0]), Partial(*functions[1]), problem.impulses is not None)

    def stats(self, carry: Carry) -> dict[str, PyTree]:
        stats = {}
        if self._parts.switches:
            stats["num_located_switches"] = cast(carry.states["switches"].count, int)
        if self.problem.event is not None and self.problem.event._is_scipys:
            seen = carry.states["events"]
            stats |= {"num_events": seen.count, "fired_at_start": seen.start.has_fired}
        if Positivity.name in carry.states:
            stats[NEGATIVE] = self.equation.layout.unpack(self.negative(carry))
        return stats
