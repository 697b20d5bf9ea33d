"""One solve of `solve_ivp` under `jit`, `vmap` or `grad`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._api.diffeqsolve import diffeqsolve
from ..._core.errors import InputError
from ..._core.kinds import is_array, is_traced, real_dtype
from ..._core.raising import warn_if
from ..._core.results import RESULTS, code_of, is_event
from ..._core.trees import cast, stop_gradient
from ..._driver.positivity import NEGATIVE
from ..._driver.progress import BarMeter, NoProgressMeter
from ..._driver.saveat import SaveAt
from ..._linalg.zeros import zeros_of_mass
from ..._terms.sparsity import WithMass
from ..._tracing.jit import cached_jit, is_staged
from ..arguments import Arguments
from ..functions import Functions
from ..result import Outcome
from .dense import TracedSolution
from .overflow import held_in_range, leaves_range
from .setting import setting

# The default room for the steps of dense output and for events.
_DENSE_STEPS, _EVENTS = 4096, 64
_DROPPED = "`t_events` and `y_events` lack the last {} of the events that did not end the solve. Raise `max_events`."


def has_values(given: Arguments, functions: Functions) -> bool:
    """Whether a solve will run at once, as under `grad` alone."""
    tracers = [x for x in jax.tree.leaves((given, functions)) if is_traced(x)]
    return not is_staged() and not is_traced(*stop_gradient(tracers))


def solve_transformed(given: Arguments, functions: Functions, is_dense: bool) -> Outcome:
    if given.t_eval is None:
        raise InputError("Under `jit`, `vmap` or `grad`, `solve_ivp` needs `t_eval`, which fixes the result's shape.")
    if any(stop.after > 1 for stop in functions.stops):
        raise InputError("Under `jit`, `vmap` or `grad`, an event's `terminal` must be True or False, not a count.")
    names = "first_step", "max_step", "min_step"
    steps: dict[str, Any] = {name: np.asarray(x) for name in names if type(x := getattr(given, name)) is float}
    if is_array(given.mass_matrix):
        given = given._replace(sparsity=WithMass(given.sparsity, zeros_of_mass(given.mass_matrix)))
    may_overflow = real_dtype(given.y0.dtype) == np.float32 and not functions.is_on_host
    held_numbers = held_in_range(functions.field.numbers).astype(np.float32) if may_overflow else None
    with np.errstate(over="ignore"):
        return _solve(given._replace(**steps), functions, is_dense, held_numbers)


@cached_jit
def _solve(given: Arguments, functions: Functions, is_dense: bool, held_numbers: Array | None) -> Outcome:
    solution = diffeqsolve(
        **setting(functions, given, 1, (given.max_events or _EVENTS) + 1),
        t0=given.t0,
        t1=given.t1,
        dt0=None if given.first_step is None else jnp.where(given.t1 < given.t0, -1, 1) * given.first_step,
        y0=given.y0,
        saveat=SaveAt(ts=given.t_eval, dense=is_dense),
        max_steps=_DENSE_STEPS if is_dense and given.max_steps is None else given.max_steps,
        throw=False,
        progress_meter=BarMeter() if given.progress else NoProgressMeter(),
        locate_switches=given.locates_switches,
        nonnegative=False if given.nonnegative is None else given.nonnegative,
    )
    sol, stats = solution.interpolation and TracedSolution(solution.interpolation), solution.stats
    outcome = Outcome(
        code_of(solution.result), solution.t_reached, solution.ts, solution.ys.T, sol, stats, stats.get(NEGATIVE)
    )
    outcome = _with_events(outcome, solution, given, functions) if functions.events else outcome
    if held_numbers is None:
        return outcome
    is_void = leaves_range(functions.field, held_numbers, given, solution.ts, solution.ys)
    code = jnp.where(is_void, code_of(RESULTS.beyond_float32), outcome.code)
    return outcome._replace(code=code, y=outcome.y * jnp.where(is_void, np.nan, 1))


def _with_events(outcome: Outcome, solution: Any, given: Arguments, functions: Functions) -> Outcome:
    """Only the first step shows an event at the start. If that ends the solve, the step is dropped."""
    fired, room = solution.stats["fired_at_start"], given.max_events or _EVENTS
    ends = jnp.any(fired & np.array([stop.after == 1 for stop in functions.stops]))
    events = [_of_event(solution, given, index, x, ends) for index, x in enumerate(fired)]
    if any(stop.after != 1 for stop in functions.stops):
        events = _with_warning(events, solution, room)
    is_unreached = ends & (given.t_eval != given.t0)
    return outcome._replace(
        t_reached=jnp.where(ends, given.t0, outcome.t_reached),
        t=jnp.where(is_unreached, np.inf, outcome.t),
        y=jnp.where(is_unreached[None], np.inf, outcome.y),
        events=events,
    )


def _with_warning(events: Any, solution: Any, room: int) -> Any:
    """A program that reads them warns if there were more than `room`."""
    dropped = solution.stats["num_events"] - cast(is_event(solution.result), np.int32) - room
    is_said = (dropped <= 0) | warn_if(dropped > 0, _DROPPED, dropped)
    return jax.tree.map(lambda x: jnp.where(is_said, x, np.nan), events)


def _of_event(solution: Any, given: Arguments, index: int, at_start: Array, ends: Array) -> tuple[Array, Array]:
    """One event's own times and states first, and then padding."""
    is_other = jnp.append(~at_start, (solution.event_indices != index) | ends)
    ts, ys = jnp.append(given.t0, solution.event_ts), jnp.concatenate([given.y0[None], solution.event_ys])
    order = jnp.argsort(is_other, stable=True)[: min(len(ts) - 1, given.max_events or _EVENTS)]
    return jnp.where(is_other, np.inf, ts)[order], jnp.where(is_other[:, None], np.inf, ys)[order]
