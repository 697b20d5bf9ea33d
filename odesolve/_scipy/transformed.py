"""`solve_ivp` under `jit`, `vmap` or `grad`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._api.diffeqsolve import diffeqsolve
from .._api.precision import check_range, check_rtol
from .._core.errors import InputError
from .._core.raising import warn_if
from .._core.results import RESULTS, SUCCESS, code_of, is_event, is_okay, result_of
from .._core.trees import cast, is_traced, stop_gradient
from .._driver.positivity import NEGATIVE
from .._driver.progress import BarMeter, NoProgressMeter
from .._driver.saveat import SaveAt
from .._tracing.jit import cached_jit, is_staged
from .arguments import DEFAULT_SOLVER, UNTIL_STIFF, Arguments
from .functions import Functions
from .result import OdeResult, TracedSolution
from .setting import setting

# The default room for the steps of dense output and for events.
_DENSE_STEPS, _EVENTS = 4096, 64
_DROPPED = "`t_events` and `y_events` lack the last {} of the events that did not end the solve. Raise `max_events`."


def solve_transformed(given: Arguments, functions: Functions, is_dense: bool) -> OdeResult:
    """Where the values are known, as under `grad` alone, the stiff half is compiled only if it is needed.

    That is when the explicit half turns stiff or fails, since `AutoSwitch` may still get through.
    """
    if given.t_eval is None:
        raise InputError("Under `jit`, `vmap` or `grad`, `solve_ivp` needs `t_eval`, which fixes the result's shape.")
    if any(stop.after > 1 for stop in functions.stops):
        raise InputError("Under `jit`, `vmap` or `grad`, an event's `terminal` must be True or False, not a count.")
    check_rtol(given.rtol, given.y0.dtype)
    check_range([given.y0, *(x.numbers for x in (functions.field, *functions.events))], given.y0.dtype)
    steps: dict[str, Any] = {
        name: np.asarray(x)
        for name in ("first_step", "max_step", "min_step")
        if type(x := getattr(given, name)) is float
    }
    given = given._replace(**steps)
    tracers = [x for x in jax.tree.leaves((given, functions)) if is_traced(x)]
    if given.solver is DEFAULT_SOLVER and not is_staged() and not is_traced(*stop_gradient(tracers)):
        result = _solve(given._replace(solver=UNTIL_STIFF), functions, is_dense)
        if np.asarray(stop_gradient(result["success"])) and is_okay(result.get("estimate_result", RESULTS.successful)):
            return result
    return _solve(given, functions, is_dense)


@cached_jit
def _solve(given: Arguments, functions: Functions, is_dense: bool) -> OdeResult:
    way = jnp.where(given.t1 < given.t0, -1, 1)
    solution = diffeqsolve(
        **setting(functions, given, 1, (given.max_events or _EVENTS) + 1),
        t0=given.t0,
        t1=given.t1,
        dt0=None if given.first_step is None else way * given.first_step,
        y0=given.y0,
        saveat=SaveAt(ts=given.t_eval, dense=is_dense),
        max_steps=_DENSE_STEPS if is_dense and given.max_steps is None else given.max_steps,
        throw=False,
        progress_meter=BarMeter() if given.progress else NoProgressMeter(),
        locate_switches=given.locates_switches,
        nonnegative=False if given.nonnegative is None else given.nonnegative,
        estimate_error=given.estimates_error,
    )
    return _result(solution, given, functions, way)


def _result(solution: Any, given: Arguments, functions: Functions, way: Array) -> OdeResult:
    ts, ys, result, t_reached, events = solution.ts, solution.ys, solution.result, solution.t_reached, []
    if functions.events:
        fired = _fired_at_start(given, functions, way)
        ends = jnp.any(fired & np.array([stop.after == 1 for stop in functions.stops]))
        events = [_of_event(solution, given, index, x, ends) for index, x in enumerate(fired)]
        if any(stop.after != 1 for stop in functions.stops):
            events = _with_warning(events, solution, given.max_events or _EVENTS)
        is_unreached = ends & (given.t_eval != given.t0)
        ts, ys = jnp.where(is_unreached, np.inf, ts), jnp.where(is_unreached[:, None], np.inf, ys)
        result = result_of(jnp.where(ends, code_of(RESULTS.event_occurred), code_of(result)))
        t_reached = jnp.where(ends, given.t0, t_reached)
    return OdeResult(
        success=is_okay(result),
        status=jnp.where(is_event(result), 1, jnp.where(code_of(result) == SUCCESS, 0, -1)),
        t=ts,
        y=ys.T,
        sol=None if solution.interpolation is None else TracedSolution(solution.interpolation),
        t_events=[ts for ts, _ in events] or None,
        y_events=[ys for _, ys in events] or None,
        nfev=solution.stats["num_vf_evals"],
        njev=solution.stats.get("num_jacobian_evals", 0),
        nlu=solution.stats.get("num_factorisations", 0),
        result=result,
        t_reached=t_reached,
        **{name: x for name, x in solution.stats.items() if name in (NEGATIVE, "estimate_result")},
        **({} if solution.ys_error is None else {"y_error": jnp.where(ts < np.inf, solution.ys_error.T, np.inf)}),
    )


def _with_warning(events: Any, solution: Any, room: int) -> Any:
    """A program that reads them warns if there were more than `room`."""
    dropped = solution.stats["num_events"] - cast(is_event(solution.result), np.int32) - room
    is_said = (dropped <= 0) | warn_if(dropped > 0, _DROPPED, dropped)
    return jax.tree.map(lambda x: jnp.where(is_said, x, np.nan), events)


def _fired_at_start(given: Arguments, functions: Functions, way: Array) -> Array:
    """As in SciPy, a function that starts at zero fires there, if a short step moves it in its direction."""
    (t0, t1, y0), functions = stop_gradient((given[:3], functions))
    field, h = functions.field.bound(), way * (jnp.minimum(abs(t1 - t0), 1 + abs(t0)) * jnp.finfo(y0.dtype).eps ** 0.4)
    later = t0 + h, y0 + h * field(t0 + h / 2, y0 + h / 2 * field(t0, y0))
    pairs = zip((x.bound() for x in functions.events), functions.stops, strict=True)
    return jnp.stack([(fn(t0, y0) == 0) & (fn(*later) * stop.direction >= 0) & (t1 != t0) for fn, stop in pairs])


def _of_event(solution: Any, given: Arguments, index: int, at_start: Array, ends: Array) -> tuple[Array, Array]:
    """One event's own times and states first, and then padding."""
    is_other = jnp.append(~at_start, (solution.event_indices != index) | ends)
    ts, ys = jnp.append(given.t0, solution.event_ts), jnp.concatenate([given.y0[None], solution.event_ys])
    order = jnp.argsort(is_other, stable=True)[: min(len(ts) - 1, given.max_events or _EVENTS)]
    return jnp.where(is_other, np.inf, ts)[order], jnp.where(is_other[:, None], np.inf, ys)[order]
