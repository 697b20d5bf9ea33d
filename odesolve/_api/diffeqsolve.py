"""The entry point."""

import functools
import warnings
from typing import Any

from .._adjoints.base import AbstractAdjoint, solve_with
from .._adjoints.discrete import RecursiveCheckpointAdjoint
from .._control.base import AbstractStepSizeController
from .._control.fixed import ConstantStepSize
from .._core.checks import require_flag, require_instance
from .._core.errors import InputError
from .._core.results import result_of
from .._core.types import PyTree, Scalar
from .._driver.integrator import integrate
from .._driver.problem import Problem, Resume
from .._driver.progress import AbstractProgressMeter, NoProgressMeter
from .._driver.saveat import SaveAt
from .._events.event import AbstractDiscreteTerminatingEvent, Event, Impulses, OnState
from .._loop.native import with_its_loops
from .._solvers.base import AbstractSolver
from .._tracing.jit import cached_jit, is_staged
from .conclusion import checked, concluded
from .global_error import check_estimate, estimated
from .inputs import normalise
from .solution import Solution
from .structure import with_arrays_back, with_structure_fixed

_FINAL_STATE = SaveAt(t1=True)
_DEFAULT_ADJOINT = RecursiveCheckpointAdjoint()


def diffeqsolve(
    terms: PyTree,
    solver: AbstractSolver,
    t0: Scalar,
    t1: Scalar,
    dt0: Scalar | None,
    y0: PyTree,
    args: PyTree = None,
    *,
    saveat: SaveAt = _FINAL_STATE,
    stepsize_controller: AbstractStepSizeController = ConstantStepSize(),
    adjoint: AbstractAdjoint = _DEFAULT_ADJOINT,
    event: Event | None = None,
    max_steps: int | None = 4096,
    throw: bool = True,
    progress_meter: AbstractProgressMeter = NoProgressMeter(),
    solver_state: PyTree = None,
    controller_state: PyTree = None,
    made_jump: Scalar | None = None,
    discrete_terminating_event: AbstractDiscreteTerminatingEvent | None = None,
    impulses: Impulses | None = None,
    locate_switches: bool = True,
    nonnegative: PyTree = False,
    estimate_error: bool = False,
) -> Solution:
    """Solve a differential equation from `t0` to `t1`.

    It compiles itself, and compiles again only for new shapes, new functions or new Python values in `args` and
    the other objects. It works under `jit`, `vmap`, `grad`, `jacfwd` and any nesting of them.

    Args:
        terms: The equation, such as `ODETerm(vector_field)`.
        solver: The method, such as `Tsit5()`.
        t0: The start time.
        t1: The end time. It may lie before `t0`.
        dt0: The first step, negative in a backward solve. With `None`, an adaptive controller chooses it.
        y0: The initial state: any pytree of real or complex arrays and numbers.
        args: Passed on to the vector field.
        saveat: What to return. By default, the final state.
        stepsize_controller: How to choose the steps. The default keeps `dt0`; `PIDController` controls the error.
        adjoint: How to differentiate the solve. The default serves every purpose.
        event: Conditions at which to stop, or to change the state and go on.
        max_steps: The most steps to attempt, or `None` for no limit.
        throw: Whether a failed solve raises. Otherwise check `result`; all that was saved is kept.
        progress_meter: `TextProgressMeter()` or `TqdmProgressMeter()`, to watch a long solve.
        solver_state: With the next two, the states of an earlier `Solution` from which to resume.
        controller_state: See `solver_state`.
        made_jump: See `solver_state`.
        discrete_terminating_event: Deprecated, for `event`.
        impulses: Changes of the state at known times.
        locate_switches: Whether adaptive steps end where the field jumps, as at a `jnp.where`, and at a spike in a
            table. No pulse is then missed, and derivatives include the moving switch.
        nonnegative: `True`, or a boolean mask like `y0`, for components that are never to be seen below zero.
        estimate_error: Whether to solve again with shorter steps, for `ys_error`: an estimate of `ys` minus the true
            solution. Tolerances bound only each step's error.

    Example:
        >>> from odesolve import Dopri5, ODETerm, PIDController, SaveAt, diffeqsolve
        >>> solution = diffeqsolve(
        ...     ODETerm(lambda t, y, args: -y), Dopri5(), t0=0, t1=3, dt0=0.1, y0=1,
        ...     saveat=SaveAt(ts=[0., 1., 2., 3.]), stepsize_controller=PIDController(rtol=1e-5, atol=1e-5),
        ... )
        >>> print(solution.ys.round(3))
        [1.    0.368 0.135 0.05 ]
    """
    require_instance("adjoint", adjoint, AbstractAdjoint, "RecursiveCheckpointAdjoint()")
    require_instance("progress_meter", progress_meter, AbstractProgressMeter, "TextProgressMeter()")
    if discrete_terminating_event is not None:
        event = _from_deprecated(discrete_terminating_event, event)
    resume = Resume(solver_state, controller_state, made_jump)
    given = Problem(
        terms,
        solver,
        t0,
        t1,
        dt0,
        y0,
        args,
        saveat,
        stepsize_controller,
        max_steps,
        resume,
        None,
        None,
        event,
        impulses,
        None if type(progress_meter) is NoProgressMeter else progress_meter,
        locates_switches=locate_switches,
        nonnegative=None if nonnegative is False else nonnegative,
    )
    problem = with_structure_fixed(normalise(given))
    if estimate_error := estimate_error is not False and require_flag("estimate_error", estimate_error):
        check_estimate(problem)
    # The defaults go as `None`, which saves flattening and hashing them on every call.
    checks = bool(throw) and is_staged()
    solution, failure = _diffeqsolve(
        problem._replace(saveat=None) if saveat is _FINAL_STATE else problem,  # type: ignore[arg-type]
        None if adjoint is _DEFAULT_ADJOINT else adjoint,
        adjoint is not _DEFAULT_ADJOINT and bool(throw),
        checks,
        estimate_error,
    )
    return solution if checks else checked(solution, failure, throw)


def _from_deprecated(old: AbstractDiscreteTerminatingEvent, event: Event | None) -> Event:
    require_instance("discrete_terminating_event", old, AbstractDiscreteTerminatingEvent, "SteadyStateEvent()")
    if event is not None:
        raise InputError("Pass `event` or `discrete_terminating_event`, not both.")
    warnings.warn(
        "`discrete_terminating_event` is deprecated. Use `event=Event(...)`.", DeprecationWarning, stacklevel=3
    )
    return Event(OnState(old))


@cached_jit
@with_its_loops
def _diffeqsolve(
    problem: Problem, adjoint: AbstractAdjoint | None, throw: bool, checks: bool, estimates_error: bool
) -> tuple[Solution, Any]:
    """Within another `jit` it `checks` the result itself, so that the check is part of its kernel."""
    problem = with_arrays_back(problem)._replace(saveat=problem.saveat or _FINAL_STATE, is_checked=checks)
    solve = functools.partial(solve_with, adjoint or _DEFAULT_ADJOINT, integrate)
    outcome, further_stats = solve(problem, throw)
    errors = None
    if estimates_error:
        errors, code = estimated(problem, outcome, lambda finer: solve(finer, throw)[0])
        further_stats = {**further_stats, "estimate_result": result_of(code)}
    return concluded(problem, outcome, further_stats, errors)
