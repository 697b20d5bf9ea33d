"""A whole solve: assemble the driver and flatten once, loop, unflatten once."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._control.adapter import bind_controller
from .._control.breakpoints import Breakpoints
from .._core.avals import in_shard_map
from .._core.direction import directed
from .._core.dtypes import promote_state
from .._core.results import RESULTS, SUCCESS, code_of, first_code, first_failure
from .._core.times import Times
from .._core.trees import all_finite, cast, select
from .._core.types import PyTree, Scalar
from .._events.conditions import Conditions, NoConditions
from .._events.event import locates_roots
from .._events.events import Events, Pending
from .._loop.build import Loop, run_loop, strong
from .._loop.program import Limits, Meter
from .._solvers.base import require_mass_support
from .._solvers.method import EVALUATIONS, Interval, Method, Point, total
from .._terms.equation import Equation
from .carry import Carry, Counts
from .output import Ending, Output
from .problem import Outcome, Problem, Resume, varying_alike
from .progress import NoProgressMeter
from .saveat import interpolates
from .step import VOTERS, Driver


class State(NamedTuple):
    point: Point
    carry: Carry
    rows: dict[Any, PyTree] | None = None  # Each recorder's buffer, as the last `advance` filled it.


def integrate(problem: Problem, checkpoints: int | None) -> Outcome:
    integrator = Integrator(problem, checkpoints)
    return integrator.finish(integrator.advance(integrator.init()))


class Integrator:
    """Its methods are traced. `room` sizes the buffers of a solve that has no `max_steps` and runs in stretches."""

    def __init__(self, problem: Problem, checkpoints: int | None = None, room: int | None = None) -> None:
        require_mass_support(problem.solver, problem.terms)
        problem = problem._replace(y0=promote_state(problem.y0, problem.t0.dtype))
        self.problem = problem = varying_alike(problem) if in_shard_map() else problem
        direction = problem.direction or jnp.where(problem.t0 > problem.t1, -1, 1)
        ends: Any = (None if t is None else directed(direction, t) for t in (problem.t0, problem.t1, problem.dt0))
        self.times = times = Times(*ends, problem.direction is None)  # type: ignore[call-arg]
        equation = Equation(problem.terms, problem.args, direction, times.t0, problem.y0)
        equation.trace_field()

        public = problem.controller.wrap(direction)
        controller = bind_controller(public, problem.solver, equation, times)
        accuracy = controller.accuracy(interpolates(problem.saveat) or locates_roots(problem.event))
        method = problem.solver._bind(equation, accuracy)
        conditions = NoConditions() if problem.event is None else Conditions(problem.event, method, problem.keywords)
        events = Events(equation, conditions, problem.impulses)
        meter = problem.progress_meter or NoProgressMeter()
        self._checkpoints, self._display = checkpoints, meter._display()
        is_countable = problem.max_steps is not None and problem.max_steps < np.iinfo(jnp.result_type(int)).max // 2
        self.y0, self._code = self._checked_start(method)
        self.driver = Driver(
            method,
            controller,
            Breakpoints(times, public, events.impulse_ts, controller.lands_exactly),
            events,
            problem.sensitivity(problem, method, controller, accuracy),
            Output(problem.saveat, method, times, room or problem.max_steps or 0, conditions),
            meter if self._display is None else NoProgressMeter(),  # The loop itself reports for a built-in one.
            problem.max_steps if is_countable else None,
        )

    def _checked_start(self, method: Method) -> tuple[Any, Scalar]:
        (t0, t1, *_), dynamics, refusal = self.times, method.dynamics, self.problem.refusal
        code = SUCCESS if refusal is None else refusal
        code = first_failure(code, ~jnp.isfinite(t0) | jnp.isnan(t1), RESULTS.nonfinite_time)
        code = first_failure(code, ~all_finite(dynamics.equation.y0), RESULTS.nonfinite_input)
        y0, corrected = dynamics.consistent(t0, dynamics.equation.y0)
        return list(y0), first_code(code, dynamics.inspect(t0, dynamics.equation.y0), corrected)

    def init(self) -> State:
        driver, (t0, t1, *_), y0, resume = self.driver, self.times, self.y0, self.problem.resume
        t_end, controller, probes = driver.controller.init(y0, driver.method.dynamics.rate, resume.controller_state)
        first = Interval(t0, jnp.minimum(t_end, t1))
        memory, cache, work = driver.method.init(first, y0, resume.solver_state)
        seen, fired = driver.events.conditions.init(first, y0)
        code = self._code if fired is None else first_failure(self._code, fired >= 0, RESULTS.event_occurred)
        code = first_failure(code, (t0 < t1) & ~(t_end > t0), RESULTS.step_size_collapsed)
        may_jump = driver.may_jump or driver.events.change_state or resume.made_jump is not None
        jumped = cast(False if resume.made_jump is None else resume.made_jump, bool) if may_jump else None
        carry = Carry(
            driver.breakpoints.stretched(t0, t_end),
            False if driver.events.change_state else None,
            Pending(jumped, fired, np.int32(-1) if driver.events.impulse_ts else None),
            cache,
            controller,
            driver.breakpoints.init(),
            seen,
            driver.output.init(),
            Counts(0, 0, 0, 0, total(work, {EVALUATIONS: probes})),
            code,
            driver.sensitivity.first_blame,
            driver.meter.init(),
        )
        return strong(State(Point(t0, y0, memory), carry))

    def _is_running(self, point: Point, carry: Carry) -> Scalar:
        running, counts = point.t < self.times.t1, carry.counts
        if self.driver.max_steps is not None:  # Dense output has `max_steps` rows, and one for each empty step.
            running &= (counts.attempts if self.problem.saveat.dense else counts.steps) < self.driver.max_steps
        if self.times.may_be_empty:
            running |= self.times.empty & (counts.attempts == 0)
        return running & (carry.code == SUCCESS)

    def advance(self, state: State, limit: Scalar | None = None) -> State:
        """Step to the end. With a `limit`, empty the buffers and pause after so many attempts, or when one is full."""
        driver, (point, carry, _), output = self.driver, state, self.driver.output
        if limit is not None:
            seen = carry.conditions and carry.conditions._replace(count=jnp.int32(0))
            carry = carry._replace(rows=output.emptied(carry.rows), conditions=seen)

        def cond(point: Point, carry: Carry) -> Scalar:
            running = self._is_running(point, carry)
            return running if limit is None else running & (carry.counts.attempts < limit) & output.has_room(carry.rows)

        loop = Loop(
            cond,
            driver.step,
            driver.replay,
            [recorder.buffer for recorder in output.recorders],
            output.require_memory,
            driver.sensitivity.heeding(driver.replay_attempt),
            None if self._display is None else Meter(self._display, lambda point, _: driver.progress(point.t)),
        )
        bound = None if driver.max_steps is None else max(driver.max_steps, 1) + driver.breakpoints.most_empty_steps
        point, rows, carry = run_loop(loop, point, carry, Limits(bound, self._checkpoints, output.rows_follow_steps))
        return State(point, carry, dict(zip(output.recorders, rows, strict=True)))

    def _result(self, point: Point, carry: Carry) -> tuple[Scalar, Scalar]:
        """The `RESULTS` code, and whether the solve ran out of steps because it is stiff."""
        code = first_failure(carry.code, point.t < self.times.t1, RESULTS.max_steps_reached)
        looks_stiff = (code == code_of(RESULTS.max_steps_reached)) & (2 * carry.counts.near_stability_limit > VOTERS)
        if carry.blame is not None:
            is_blamed = jnp.where(code == code_of(RESULTS.event_occurred), SUCCESS, code) == carry.blame
            code = jnp.where(is_blamed & ~looks_stiff, code_of(RESULTS.sensitivity_unresolved), code)
        return code, looks_stiff

    def finish(self, state: State) -> Outcome:
        driver, (point, carry, rows), saveat = self.driver, state, self.problem.saveat
        driver.meter.close(carry.meter)
        filled = {recorder: (rows[recorder], n) for recorder, n in zip(rows or {}, carry.rows, strict=True)}  # type: ignore[index]
        ending, (code, looks_stiff) = Ending(self.y0, point, carry.counts.accepted, filled), self._result(point, carry)
        last = carry.pending.event
        fired, memory = False if last is None else last >= 0, point.memory
        if saveat.solver_state and last is not None:
            memory = select(fired, driver.method.restart(*point), memory)
        resume = Resume(
            driver.method.solver_state(point.t, point.y, memory) if saveat.solver_state else None,
            driver.controller.public_state(carry.controller) if saveat.controller_state else None,
            jnp.logical_or(carry.pending.after_jump, fired) if saveat.made_jump else None,
        )
        return Outcome(
            *driver.output.saved(ending),
            driver.output.interpolation(ending, self.problem.solver.interpolation_cls),
            carry.counts,
            code,
            resume,
            directed(driver.events.equation.direction, point.t),
            looks_stiff,
            driver.output.events(ending, last, code == code_of(RESULTS.event_occurred)),
        )
