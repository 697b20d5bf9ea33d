"""`steady_state`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._control.pid import PIDController
from .._core.checks import require_instance, show
from .._core.conditions import Condition, enforce
from .._core.dtypes import time_dtype
from .._core.errors import InputError
from .._core.kinds import real_dtype
from .._core.overrides import replace_fields
from .._core.results import RESULTS, first_code
from .._core.time_checks import require_real_scalar
from .._core.types import PyTree, Scalar
from .._driver.problem import Problem, Resume
from .._driver.saveat import SaveAt
from .._events.event import Impulses
from .._loop.native import with_its_loops
from .._solvers.base import AbstractAdaptiveSolver, AbstractSolver
from .._solvers.stiff.methods import BySize
from .._solvers.stiff.switch import AutoSwitch
from .._steady.constant import steady_outcome
from .._steady.periodic import TIGHTER, periodic_outcome
from .._terms.base import is_term, term_with_mass
from .._terms.implicit import ResidualTerm
from .._terms.lifting import has_steady_states
from .._tracing.jit import cached_jit, is_staged
from .conclusion import checked, concluded
from .inputs import normalise
from .solution import Solution
from .structure import with_arrays_back, with_structure_fixed

_FINAL_STATE, _STIFF, _SWITCHING = SaveAt(t1=True), BySize(), AutoSwitch()


def steady_state(
    term: PyTree,
    y0: PyTree,
    args: PyTree = None,
    *,
    period: Scalar | None = None,
    impulses: Impulses | None = None,
    t0: Scalar = 0.0,
    rtol: PyTree = None,
    atol: PyTree = None,
    solver: AbstractSolver | None = None,
    max_steps: int = 100_000,
    throw: bool = True,
    nonnegative: PyTree = False,
) -> Solution:
    """The state that the solution from `y0` settles to, as `ys[0]` of a `Solution`.

    It integrates until Newton's method can finish, so it finds no other root, and keeps every conserved total. The
    derivative is implicit, and reaches `args`, `y0` and whatever the term closes over. If the solution does not settle,
    the result is `no_steady_state`.

    Args:
        term: An `ODETerm`, with or without a mass matrix, a `MultiTerm` of them, or a `ResidualTerm`.
        y0: The state at `t0`.
        args: Passed on to the term.
        period: That of a periodic input or of the `impulses`. The result is then the state that repeats, at the phase
            of `t0` and just before any impulse there.
        impulses: Changes of the state. With a `period` they are those of the first, and are repeated in each.
        t0: The start time, which matters only if the term reads the time or there are `impulses`.
        rtol: The relative tolerance of the integration: by default 1e-8, or 1e-4 in float32. An isolated steady state
            is then refined to the precision in use.
        atol: The absolute tolerance: by default 1e-12, or 1e-7 in float32.
        solver: An adaptive solver. The default suits stiff problems and DAEs of any size.
        max_steps: The most steps to take in all.
        throw: Whether a failure raises. Otherwise check `result`; `ys[0]` is then the last state.
        nonnegative: As in `diffeqsolve`.

    Example:
        >>> import jax.numpy as jnp
        >>> from odesolve import ODETerm, steady_state
        >>> binding = ODETerm(lambda t, y, k: (y[1] - k * y[0]) * jnp.array([1, -1]))
        >>> print(steady_state(binding, jnp.array([2.0, 0.0]), 3.0).ys[0].round(4))
        [0.5 1.5]
    """
    _require_suitable(term, solver, max_steps)
    require_real_scalar("t0", t0)
    if period is not None:
        require_real_scalar("period", period)
    is_double = _is_double(y0, t0)
    rtol, atol = (default if x is None else x for x, default in zip((rtol, atol), _TOLERANCES[is_double], strict=True))
    is_dae = isinstance(term, ResidualTerm) or term_with_mass(term) is not None
    solver = solver or (_STIFF if period is None or is_dae else _SWITCHING)
    t1: Any = np.inf if period is None else t0 + period
    given = Problem(
        term, solver, t0, t1, None, y0, args, _FINAL_STATE,
        _controller(rtol, atol), max_steps, Resume(None, None, None), None, None, None, impulses,
        nonnegative=None if nonnegative is False else nonnegative,
    )  # fmt: skip
    problem = with_structure_fixed(normalise(given))
    if period is not None and (refusal := enforce(_period_conditions(problem))) is not None:
        problem = problem._replace(refusal=refusal if problem.refusal is None else first_code(problem.refusal, refusal))
    checks = bool(throw) and is_staged()
    solution, failure = _steady_state(problem._replace(direction=1), period is not None, checks)
    return solution if checks else checked(solution, failure, throw)


_TOLERANCES = {True: (1e-8, 1e-12), False: (1e-4, 1e-7)}
_DEFAULT_CONTROLLERS = {pair: PIDController(*pair) for pair in _TOLERANCES.values()}  # type: ignore[call-arg]


def _controller(rtol: PyTree, atol: PyTree) -> PIDController:
    """Making one takes as long as a small solve."""
    is_plain = type(rtol) is type(atol) is float
    return (_DEFAULT_CONTROLLERS.get((rtol, atol)) if is_plain else None) or PIDController(rtol, atol)  # type: ignore[call-arg]


def _is_double(y0: PyTree, t0: Scalar) -> bool:
    dtypes = [time_dtype([t0]), *(x.dtype for x in jax.tree.leaves(y0) if hasattr(x, "dtype"))]
    return jax.config.jax_enable_x64 and any(x.kind in "fc" and real_dtype(x).itemsize == 8 for x in dtypes)  # type: ignore[attr-defined]


def _require_suitable(term: PyTree, solver: Any, max_steps: Any) -> None:
    if callable(term) and not is_term(term):
        raise InputError(f"`term` must be a term, but got the function {show(term)}. Write `ODETerm(vector_field)`.")
    if not has_steady_states(term):
        raise InputError(
            f"`term` must be an `ODETerm`, a `MultiTerm` of them or a `ResidualTerm`, but got {show(term)}."
        )
    if solver is not None:
        require_instance("solver", solver, AbstractAdaptiveSolver, "BDF()")
    if max_steps is None:
        raise InputError("`max_steps` must not be None, or a solution that does not settle would never end.")


def _period_conditions(problem: Problem) -> list[Condition]:
    def holds(xp: Any, t0: Any, t1: Any, ts: Any) -> Scalar:
        return (t0 < t1) & (t1 < np.inf) & xp.all((t0 <= ts) & (ts < t1))

    ts = np.zeros(0, problem.t0.dtype) if problem.impulses is None else problem.impulses.ts
    return [Condition(RESULTS.invalid_period, holds, {"t0": problem.t0, "t1": problem.t1, "ts": ts})]


@cached_jit
@with_its_loops
def _steady_state(problem: Problem, is_periodic: bool, checks: bool) -> tuple[Solution, Any]:
    problem = with_arrays_back(problem)._replace(is_checked=checks)
    if not is_periodic:
        return concluded(problem, steady_outcome(problem), {}, None)
    controller: Any = problem.controller
    least = 10 * float(jnp.finfo(problem.t0.dtype).eps)
    rtol = jax.tree.map(lambda x: jnp.maximum(x / TIGHTER, least), controller.rtol)
    tighter = replace_fields(controller, rtol=rtol, atol=jax.tree.map(lambda x: x / TIGHTER, controller.atol))
    outcome = periodic_outcome(problem._replace(controller=tighter), controller.rtol, controller.atol)
    return concluded(problem, outcome, {}, None)
