"""One solve, from checked input to results: flatten once, loop, unflatten once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._control.base import AbstractStepSizeController
from .._control.pacer import Pacer, Times
from .._core.avals import in_shard_map, vary, varying_axes
from .._core.closure import closure_convert
from .._core.direction import directed
from .._core.dtypes import promote_state
from .._core.results import RESULTS, SUCCESS, code_of, first_code, first_failure
from .._core.trees import all_finite, cast, select
from .._core.types import Packed, PyTree, Scalar
from .._loop.build import Loop, run_loop
from .._loop.program import Limits, Meter
from .._paths.dense import DenseInterpolation
from .._solvers.base import AbstractSolver, require_mass_support
from .._solvers.stepper import Interval, Stepper
from .._terms.equation import Equation
from .driver import Driver
from .events import Event, Impulses, accepted_keywords, entries
from .interruptions import Interruptions, Schedule
from .recorders import first_cursor
from .saveat import SaveAt, interpolates, is_sub
from .saver import Ending, Saver
from .sensitivity import Sensitivity
from .state import Control, Counts, Point
from .triggers import Triggers


class Resume(NamedTuple):
    """The states of an earlier solve. Each may be `None`."""

    solver_state: PyTree
    controller_state: PyTree
    made_jump: Scalar | None


class Problem(NamedTuple):
    """The arguments of `diffeqsolve`, checked, with the times in one dtype."""

    terms: PyTree
    solver: AbstractSolver
    t0: Array
    t1: Array
    dt0: Array | None
    y0: PyTree
    args: PyTree
    saveat: SaveAt
    controller: AbstractStepSizeController
    max_steps: int | None
    resume: Resume
    direction: int | None  # 1 or -1 if it is known that t0 < t1 or t0 > t1.
    refusal: Scalar | None  # The `RESULTS` code of the checks that had to wait for run time, if any did.
    event: Event | None = None
    impulses: Impulses | None = None
    progress_meter: Any = None  # `None` stands for `NoProgressMeter()`.
    watches: bool = False  # Whether derivatives are under error control.


class Outcome(NamedTuple):
    ts: PyTree
    ys: PyTree
    interpolation: DenseInterpolation | None
    counts: Counts
    code: Scalar
    resume: Resume
    t_reached: Array
    looks_stiff: Scalar
    events: tuple[PyTree, ...]  # The mask, then the times, states and elements; each `None` without an `event`.


Integrate = Callable[[Problem, int | None], Outcome]


def integrate(problem: Problem, checkpoints: int | None) -> Outcome:
    problem, driver, point, control = begin(problem)
    bound = None if driver.max_steps is None else max(driver.max_steps, 1)
    limits = Limits(bound, checkpoints, driver.saver.rows_follow_steps)
    point, rows, control = run_loop(loop_of(problem, driver), point, control, limits)
    if driver.meter is not None:
        driver.meter.close(control.meter)
    return _finish(problem, driver, point, control, rows)


def begin(problem: Problem) -> tuple[Problem, Driver, Point, Control]:
    """The problem as it is solved, its driver, and the loop's first carry."""
    problem = problem._replace(y0=promote_state(problem.y0, problem.t0.dtype))
    if in_shard_map():
        problem = _varying_alike(problem)
    driver, y0, code = _assemble(problem)
    return problem, driver, *_start(problem, driver, y0, code)


def loop_of(problem: Problem, driver: Driver) -> Loop:
    buffers = [recorder.buffer for recorder in driver.saver.recorders]
    watches = problem.watches and driver.pacer.is_adaptive and driver.pacer.error_order is not None
    watch = Sensitivity(driver).watch if watches else None
    display = None if problem.progress_meter is None else problem.progress_meter._display()
    meter = None if display is None else Meter(display, lambda point, _: driver.progress(point.t))
    return Loop(driver.cond, driver.decide, driver.replay, buffers, driver.saver.require_memory, watch, meter)


def _varying_alike(problem: Problem) -> Problem:
    """Make every array vary over each mesh axis that any does, those in the user's closures included."""

    def user_functions(t: Array, y: PyTree) -> PyTree:
        saved = [sub.fn(t, y, problem.args) for sub in jax.tree.leaves(problem.saveat.subs, is_leaf=is_sub)]
        effects = [] if problem.event is None else [x for x in entries(problem.event.effect) if x is not None]
        changed = [effect(t, y, problem.args) for effect in effects]
        if problem.impulses is not None:
            changed.append(problem.impulses.effect(jnp.int32(0), t, y, problem.args))
        if problem.event is not None:
            changed += [
                fn(t, y, problem.args, **accepted_keywords(fn, _keywords(problem)))
                for fn in entries(problem.event.cond_fn)
            ]
        return problem.solver.func(problem.terms, t, y, problem.args), saved, changed

    _, constants = closure_convert(user_functions, problem.t0, problem.y0)
    return vary(problem, varying_axes((problem, constants)))


def _assemble(problem: Problem) -> tuple[Driver, Packed, Scalar]:
    """The driver, the state to start from, and a `RESULTS` code that says whether it can."""
    require_mass_support(problem.solver, problem.terms)
    direction = problem.direction or jnp.where(problem.t0 > problem.t1, -1, 1)
    t0, t1, dt0 = (None if t is None else directed(direction, t) for t in (problem.t0, problem.t1, problem.dt0))
    times = Times(t0, t1, dt0, may_be_empty=problem.direction is None)  # type: ignore[arg-type]
    equation = Equation(problem.terms, problem.args, direction, times.t0, problem.y0)
    equation.trace_field()
    pacer = Pacer(problem.controller, equation, times, problem.y0, problem.solver.error_order(equation.terms))
    stepper = problem.solver._stepper(equation, pacer.accuracy(interpolates(problem.saveat) or _locates(problem)))
    y0, code = _checked_start(problem, stepper, times)
    interruptions = _interruptions(problem, stepper, times)
    saver = Saver(problem.saveat, stepper, times, y0, problem.max_steps, interruptions and interruptions.triggers)  # type: ignore[arg-type]
    countable = problem.max_steps is not None and problem.max_steps <= jnp.iinfo(jnp.result_type(int)).max
    meter = problem.progress_meter
    meter = None if meter is None or meter._display() is not None else meter
    return (
        Driver(stepper, pacer, saver, times, problem.max_steps if countable else None, interruptions, meter),
        y0,
        code,
    )


def _locates(problem: Problem) -> bool:
    return problem.event is not None and (
        problem.event.root_finder is not None or bool(jax.tree.leaves(problem.event.effect))
    )


def _keywords(problem: Problem) -> dict[str, Any]:
    """What an event's condition may ask for."""
    names = "terms", "solver", "t0", "t1", "dt0", "saveat", "max_steps"
    return {name: getattr(problem, name) for name in names} | {"stepsize_controller": problem.controller}


def _interruptions(problem: Problem, stepper: Stepper, times: Times) -> Interruptions | None:
    triggers = None if problem.event is None else Triggers(problem.event, stepper, _keywords(problem))
    schedule = (
        None
        if problem.impulses is None or not len(problem.impulses.ts)
        else Schedule(problem.impulses, stepper.equation)
    )
    return Interruptions(triggers, schedule, times) if triggers or schedule else None


def _checked_start(problem: Problem, stepper: Stepper, times: Times) -> tuple[Packed, Scalar]:
    y0, code = stepper.equation.y0, SUCCESS if problem.refusal is None else problem.refusal
    code = first_failure(code, ~jnp.isfinite(times.t0) | jnp.isnan(times.t1), RESULTS.nonfinite_time)
    code = first_failure(code, ~all_finite(y0), RESULTS.nonfinite_input)
    if (inspected := stepper.inspect(times.t0, y0)) is not None:
        code = first_code(code, inspected)
    if stepper.is_constrained:
        y0, corrected = stepper.consistent(times.t0, y0)
        code = first_code(code, corrected)
    return y0, code


def _start(problem: Problem, driver: Driver, y0: Packed, code: Scalar) -> tuple[Point, Control]:
    times, resume = driver.times, problem.resume
    t_end, controller, probes = driver.pacer.start(
        y0, driver.stepper.rate, problem.solver.func, resume.controller_state
    )
    first, interruptions = Interval(times.t0, t_end, False), driver.interruptions
    memory, cache, evaluations = driver.stepper.start(first, y0, resume.solver_state)
    jumped = status = None
    if interruptions is not None:
        status, code = interruptions.start(first, y0, code)
    if driver.pacer.may_jump or (interruptions and interruptions.continues) or resume.made_jump is not None:
        jumped = cast(False if resume.made_jump is None else resume.made_jump, bool)
    code = first_failure(code, (times.t0 < times.t1) & ~(t_end > times.t0), RESULTS.step_size_collapsed)
    cursors = tuple(first_cursor() for _ in driver.saver.recorders)
    counts = Counts(0, 0, probes + evaluations, 0, dict.fromkeys(driver.stepper.counters, 0))
    meter = None if driver.meter is None else driver.meter.init()
    control = Control(t_end, jumped, cache, controller, cursors, counts, code, status, meter)
    return Point(times.t0, list(y0), memory), control


def _finish(problem: Problem, driver: Driver, point: Point, control: Control, rows: Any) -> Outcome:
    saveat, saver, counts = problem.saveat, driver.saver, control.counts
    filled = dict(zip(saver.recorders, zip(rows, control.cursors, strict=True), strict=True))
    ending = Ending(point.t, point.y, counts.accepted, filled)
    code = driver.final_code(point, control)
    events: Any = (None,) * 4
    triggers, fired = driver.interruptions and driver.interruptions.triggers, jnp.array(False)
    if triggers:
        last: Any = control.status.pending.event  # type: ignore[union-attr]
        fired = last >= 0
        events = (
            triggers.mask(jnp.where(code == code_of(RESULTS.event_occurred), last, -1)),
            *saver.events(ending, last),
        )
        if saveat.solver_state:
            point = point._replace(memory=select(fired, driver.stepper.restart(*point), point.memory))
    resume = Resume(
        driver.stepper.solver_state(*point) if saveat.solver_state else None,
        driver.pacer.public_state(control.controller) if saveat.controller_state else None,
        (fired if control.jumped is None else control.jumped | fired) if saveat.made_jump else None,
    )
    return Outcome(
        *saver.saved(ending),
        saver.interpolation(ending, problem.solver.interpolation_cls),
        counts._replace(attempts=jnp.where(driver.times.empty, 0, counts.attempts)),
        code,
        resume,
        directed(driver.stepper.equation.direction, point.t),
        driver.looks_stiff(counts, code),
        events,
    )
