"""Checking and normalising the arguments of `diffeqsolve`, once, before anything is compiled."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._control.base import AbstractStepSizeController
from .._control.fixed import StepTo
from .._core.checks import optional_count, require_flag, require_instance, show
from .._core.conditions import Condition, enforce
from .._core.dtypes import time_dtype
from .._core.errors import InputError
from .._core.kinds import is_array, is_numeric, is_traced
from .._core.results import RESULTS
from .._core.time_checks import require_real_scalar, rounding_slack
from .._core.trees import cast
from .._core.types import PyTree, Scalar
from .._driver.problem import Problem
from .._driver.saveat import SaveAt, is_sub
from .._events.event import Event, Impulses
from .._solvers.base import AbstractSolver
from .._terms.base import ODETerm
from .._terms.delay import with_past
from .._terms.structure import check_terms
from .delays import check_delays
from .noise import check_noise, summed_if_paired
from .nonnegative import as_mask, require_field
from .precision import check_precision


def normalise(given: Problem) -> Problem:
    """Raise for what is wrong and known now. Traced values are checked at run time, through `refusal`.

    This runs on every call outside `jit`. Reading a field of a module is slow, so it reads each one once.
    """
    if type(given.terms) is tuple:
        given = given._replace(terms=summed_if_paired(given.terms, given.solver))
    _check_kinds(given)
    terms, _, t0, t1, dt0, y0, _, saveat, controller, max_steps, resume, _, _, _, impulses, *_ = given
    subs = saveat.subs
    subs = [subs] if is_sub(subs) else jax.tree.leaves(subs, is_leaf=is_sub)
    max_steps = optional_count("max_steps", max_steps, 0)
    if max_steps is None and (saveat.dense or any(sub.steps for sub in subs)):
        raise InputError(
            "`max_steps` must not be None with `SaveAt(steps=...)` or `dense=True`: it sizes their buffers."
        )
    save_ts = [ts for sub in subs if (ts := sub.ts) is not None]
    step_ts = controller.ts if StepTo in type(controller).__mro__ else None  # type: ignore[attr-defined]
    dtype = time_dtype([t0, t1, dt0, step_ts, impulses and impulses.ts, *save_ts])
    t0, t1, dt0 = _as_time(t0, dtype), _as_time(t1, dtype), _as_time(dt0, dtype)
    y0, direction = _as_state(y0, dtype), _direction(given, t0, t1)
    if isinstance(resume.made_jump, bool):
        resume = resume._replace(made_jump=np.bool_(resume.made_jump))
    problem = given._replace(t0=t0, t1=t1, dt0=dt0, y0=y0, max_steps=max_steps, resume=resume, direction=direction)
    if given.nonnegative is not None:
        require_field(with_past(terms))
        problem = problem._replace(nonnegative=as_mask(given.nonnegative, y0))
    if given.locates_switches is not True:
        problem = problem._replace(locates_switches=require_flag("locate_switches", given.locates_switches))
    check_precision(problem)
    of_noise = [] if type(terms) is ODETerm else [*check_delays(problem), *check_noise(problem)]
    refusal = enforce([*_conditions(problem, save_ts), *of_noise])
    return problem if refusal is None else problem._replace(refusal=refusal)


def _direction(given: Problem, t0: Any, t1: Any) -> int | None:
    if is_traced(t0, t1):
        return None
    start, end = float(t0), float(t1)
    if start == end and float(given.t0) != float(given.t1):
        raise InputError(
            f"`t0` = {given.t0} and `t1` = {given.t1} are the same number in {t0.dtype}. Shift the time towards zero, "
            'or use float64: `jax.config.update("jax_enable_x64", True)`.'
        )
    return 1 if start < end else -1 if start > end else None


def _check_kinds(given: Problem) -> None:
    require_instance("solver", given.solver, AbstractSolver, "Tsit5()")
    check_terms(given.terms, given.solver.term_structure, type(given.solver).__name__)
    require_instance("saveat", given.saveat, SaveAt, "SaveAt(ts=times)")
    require_instance("stepsize_controller", given.controller, AbstractStepSizeController, "PIDController(rtol, atol)")
    if given.event is not None:
        require_instance("event", given.event, Event, "Event(cond_fn)")
    if given.impulses is not None:
        require_instance("impulses", given.impulses, Impulses, "Impulses(ts, effect)")
    require_real_scalar("t0", given.t0)
    require_real_scalar("t1", given.t1)
    if given.dt0 is not None:
        require_real_scalar("dt0", given.dt0)
    made_jump = given.resume.made_jump
    if made_jump is not None and not (is_numeric(made_jump) and np.ndim(made_jump) == 0):
        raise InputError(f"`made_jump` must be None or a boolean scalar, but got {show(made_jump)}.")


def _as_time(t: Scalar | None, dtype: np.dtype) -> Any:
    if t is None:
        return None
    return cast(t, dtype) if is_traced(t) else np.asarray(t, dtype)


def _as_state(y0: PyTree, dtype: np.dtype) -> PyTree:
    """Python numbers become arrays, so that new values do not recompile."""

    def as_array(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, bool | int | float | complex) and not is_array(leaf):
            return np.asarray(leaf, np.result_type(dtype, leaf))
        if not is_array(leaf) or not (
            getattr(leaf.dtype, "kind", "") in tuple("biufc") or jnp.issubdtype(leaf.dtype, jnp.number)
        ):
            name = f"y0{jax.tree_util.keystr(path)}"
            raise InputError(
                f"`{name}` must be a number or an array of numbers, but got {show(leaf)}. Pass anything else in `args`."
            )
        if is_traced(leaf) and jax.export.is_symbolic_dim(leaf.size):
            raise InputError(f"`y0` has the symbolic shape {leaf.shape}. To export a batch of any size, use `vmap`.")
        return leaf

    return as_array((), y0) if is_array(y0) else jax.tree.map_with_path(as_array, y0)


def _points_at_t1(xp: Any, t0: Any, t1: Any, dt0: Any) -> Scalar:
    return xp.where(t0 < t1, dt0 > 0, xp.where(t0 > t1, dt0 < 0, True))


def _plainly_points_at_t1(problem: Problem) -> bool:
    return bool(problem.direction) and not is_traced(problem.dt0) and float(problem.dt0) * problem.direction > 0  # type: ignore[arg-type, operator]


def _sorted_within(xp: Any, t0: Any, t1: Any, ts: Any) -> Scalar:
    slack = rounding_slack(xp, t0, t1, ts)
    sign = xp.where(t0 > t1, -1, 1).astype(t0.dtype)
    ts = sign * ts.astype(t0.dtype)
    # A NaN `t0` or `t1` passes here, and is reported under its own name.
    return xp.all(ts[1:] >= ts[:-1]) & ~(ts[0] < sign * t0 - slack) & ~(ts[-1] > sign * t1 + slack) & ~xp.isnan(ts[0])


def _conditions(problem: Problem, save_ts: list[Any]) -> Iterable[Condition]:
    ends = {"t0": problem.t0, "t1": problem.t1}
    if problem.impulses is not None:
        yield Condition(RESULTS.invalid_impulse_ts, lambda xp, ts: ~xp.any(xp.isnan(ts)), {"ts": problem.impulses.ts})
    if problem.max_steps is None and problem.event is None:
        yield Condition(RESULTS.invalid_t1, lambda xp, t1: ~xp.isinf(t1), {"t1": problem.t1})
    if problem.dt0 is not None and not _plainly_points_at_t1(problem):
        yield Condition(RESULTS.invalid_dt0, _points_at_t1, {**ends, "dt0": problem.dt0})
    for ts in save_ts:
        yield Condition(RESULTS.invalid_ts, _sorted_within, {**ends, "ts": ts})
    # Through the class, as Equinox takes longer to bind a method than all these checks take.
    yield from type(problem.controller)._conditions(problem.controller, problem.t0, problem.t1, problem.y0)
