"""The error of a solve's answer, from a second solve with steps of about half the length.

The error of a method of order p then falls 2ᵖ-fold: Hairer, Nørsett and Wanner, Solving ODEs I, II.3 and II.4.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._control.base import AbstractAdaptiveStepSizeController, AbstractStepSizeController
from .._control.clip import ClipStepSizeController
from .._control.fixed import ConstantStepSize, StepTo
from .._core.errors import InputError
from .._core.kinds import real_dtype
from .._core.overrides import keeps, replace_fields
from .._core.results import RESULTS, SUCCESS, code_of
from .._core.trees import cast, stop_gradient
from .._core.types import PyTree, Scalar
from .._driver.problem import Outcome, Problem, Resume
from .._driver.saveat import SubSaveAt, is_sub
from .._solvers.base import AbstractSolver
from .._solvers.stiff.methods import is_stiff
from .._terms.base import brownian_paths
from .._terms.delay import with_past

# The second solve may take so many times `max_steps`. Its `rtol` stays above so many floats, if it can.
MORE_STEPS, _FLOATS = 4, 8
_STIFF_ORDER = 4


def gain(solver: AbstractSolver, terms: PyTree) -> float:
    """How many times smaller the second solve's error is. On a stiff problem, a high order is seldom reached."""
    order = solver.order(with_past(terms)) or 1
    return 2.0 ** (min(order, _STIFF_ORDER) if is_stiff(solver) else order)


def tighter_rtol(rtol: Any, gain: float, eps: float, xp: Any = jnp) -> Any:
    return xp.maximum(rtol / gain, xp.minimum(rtol / 2, _FLOATS * eps))


def halved(step: Any) -> Any:
    return None if step is None else step / 2


def check_estimate(problem: Problem) -> None:
    controller = problem.controller
    while isinstance(controller, ClipStepSizeController):
        controller = controller.controller
    is_fixed = any(keeps(controller, kind, "init", "adapt_step_size") for kind in (ConstantStepSize, StepTo))
    if not (is_fixed or {"rtol", "atol"} <= vars(controller).keys()):
        raise InputError(
            f"`estimate_error` cannot shorten the steps of `{type(controller).__name__}`: it has no `rtol`."
        )
    if brownian_paths(problem.terms):
        raise InputError(
            "`estimate_error` cannot be used with an SDE. Compare the statistics of two step sizes instead."
        )
    if not jax.tree.leaves(problem.saveat.subs, is_leaf=is_sub):
        raise InputError("`estimate_error` gives the error of `ys`, but `saveat` has no times. Add `ts` or `t1=True`.")


def midpoints(ts: Array) -> Array:
    return (ts[1:] + ts[:-1]) / 2


def _tighter(controller: Any, gain: float, eps: float) -> AbstractStepSizeController:
    if isinstance(controller, ClipStepSizeController):
        return replace_fields(controller, controller=_tighter(controller.controller, gain, eps))
    steps = {name: halved(vars(controller)[name]) for name in ("dtmin", "dtmax") if name in vars(controller)}
    rtol = jax.tree.map(lambda x: tighter_rtol(x, gain, eps), controller.rtol)
    return replace_fields(controller, rtol=rtol, atol=jax.tree.map(lambda x: x / gain, controller.atol), **steps)


def _finer_controller(problem: Problem) -> AbstractStepSizeController:
    """Steps that run from one given time to the next would stay as they are, whatever the tolerance."""
    controller: Any = problem.controller
    if isinstance(controller, StepTo):
        ts = jnp.asarray(controller.ts)
        return replace_fields(controller, ts=jnp.append(jnp.stack([ts[:-1], midpoints(ts)], 1).ravel(), ts[-1]))
    if not isinstance(controller, AbstractAdaptiveStepSizeController):
        return controller
    eps = max(float(jnp.finfo(real_dtype(jnp.result_type(x, 1.0))).eps) for x in jax.tree.leaves(problem.y0) or [1.0])
    finer, given = (
        _tighter(controller, gain(problem.solver, problem.terms), eps),
        [problem.impulses and problem.impulses.ts],
    )
    while isinstance(controller, ClipStepSizeController):
        given, controller = [*given, controller.step_ts, controller.jump_ts], controller.controller
    if not (times := [cast(x, problem.t0.dtype) for x in given if x is not None]):
        return finer
    ts = stop_gradient(jnp.sort(jnp.concatenate([*times, jnp.stack([problem.t0, problem.t1])])))
    return ClipStepSizeController(finer, jnp.where(ts[1:] > ts[:-1], midpoints(ts), np.inf))  # type: ignore[arg-type]


def _has_own_rows(sub: SubSaveAt, problem: Problem) -> bool:
    """Whether the second solve would fill the rows of `sub` at other times."""
    return bool(sub.steps) or (problem.event is not None and sub.ts is not None and sub.t1)


def _finer(problem: Problem, first: Outcome) -> Problem:
    def matching(sub: SubSaveAt, ts: Array) -> PyTree:
        if not _has_own_rows(sub, problem):
            return sub
        ts = jnp.where(jnp.isfinite(ts), ts, jnp.where(problem.t1 < problem.t0, -np.inf, np.inf))
        return SubSaveAt(ts=ts, fn=sub.fn), SubSaveAt(t1=True, fn=sub.fn)

    subs = jax.tree.map(matching, problem.saveat.subs, first.ts, is_leaf=is_sub)
    unsaved = dict.fromkeys(("dense", "solver_state", "controller_state", "made_jump"), False)
    return problem._replace(
        dt0=halved(problem.dt0),
        saveat=replace_fields(problem.saveat, subs=subs, **unsaved),
        controller=_finer_controller(problem),
        max_steps=problem.max_steps and MORE_STEPS * problem.max_steps,
        resume=Resume(None, None, None),
        progress_meter=None,
    )


def _by_row(flags: Array, then: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(flags.reshape(-1, *[1] * (x.ndim - 1)), x, y), then, otherwise)


def _as_inexact(x: Array) -> Array:
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else cast(x, jnp.result_type(float))


def estimated(problem: Problem, first: Outcome, solve: Callable[[Problem], Outcome]) -> tuple[PyTree, Scalar]:
    """The error of `first.ys`, and the second solve's `RESULTS` code. A row that either solve lacks has infinity.

    The state at which an event stops the first solve is compared with that at which it stops the second.
    """
    second, factor = solve(_finer(problem, first)), 1 / (1 - 1 / gain(problem.solver, problem.terms))
    stopped = (first.code == code_of(RESULTS.event_occurred)) & (second.code == first.code)
    is_finished = stopped | ((first.code == SUCCESS) & (second.code == SUCCESS))

    def error(sub: SubSaveAt, ts: Array, ys: PyTree, finer_ts: Any, finer_ys: PyTree) -> PyTree:
        is_final = (ts == first.t_reached) & is_finished & bool(sub.t1 or sub.steps)
        if _has_own_rows(sub, problem):
            finer_ts, finer_ys = finer_ts[0], _by_row(is_final, finer_ys[1], finer_ys[0])
        is_known = jnp.isfinite(ts) & (is_final | (finer_ts == ts))
        errors = jax.tree.map(lambda x, y: factor * (_as_inexact(x) - _as_inexact(y)), ys, finer_ys)
        return _by_row(is_known, errors, jax.tree.map(lambda _: np.inf, errors))

    return jax.tree.map(
        error, problem.saveat.subs, first.ts, first.ys, second.ts, second.ys, is_leaf=is_sub
    ), second.code
