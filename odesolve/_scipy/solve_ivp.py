"""`solve_ivp`, and its form under a transform."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from .._api.diffeqsolve import diffeqsolve
from .._api.precision import attainable_rtol
from .._core.checks import show
from .._core.errors import InputError
from .._core.results import is_event, is_okay
from .._driver.positivity import NEGATIVE
from .._driver.saveat import SaveAt
from .arguments import Arguments, checked
from .eager import has_doubles, solve_eagerly
from .functions import Binder, Functions, setting
from .result import OdeResult, TracedSolution

# Under a transform, the default room for the steps of dense output and for events.
_DENSE_STEPS, _EVENTS = 4096, 64


def _is_eager() -> bool:
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state == get_opaque_trace_state()


def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    method: Any = None,
    t_eval: Any = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: Any = None,
    **options: Any,
) -> OdeResult:
    """Solve dy/dt = `fun(t, y, *args)`, with the arguments and results of `scipy.integrate.solve_ivp`.

    Choose it for a first solve or a SciPy program, and `diffeqsolve` for pytrees, DAEs, SDEs and finer control. It
    computes in float64 and compiles on its first call. New numbers do not compile it again. Under `jit`, `vmap` and
    `grad` it needs `t_eval`, uses JAX's precision, and returns JAX arrays that are padded with infinity.

    Args:
        fun: Write it with `jax.numpy`. One that JAX cannot trace is called back, slowly and with a warning.
        t_span: The start and the end, in either order.
        y0: A vector of real or complex numbers.
        method: "RK45", "RK23", "DOP853", "Radau", "BDF", "LSODA", or a solver such as `Tsit5()`. The default is
            "LSODA", which means `AutoSwitch()` and suits stiff and non-stiff problems alike.
        t_eval: The times at which to return the solution. By default, the end of every step.
        dense_output: Whether to return `sol`, the solution as a function of time.
        events: A function of `(t, y, *args)` whose zeros are found, or a list of them. Each may have the attributes
            `terminal`, true or a number of occurrences, and `direction`, positive for rising or negative for falling.
        vectorized: Whether `fun` takes `y` of shape `(n, k)`.
        args: A tuple that is passed on to `fun`, `jac` and `events`.
        **options: `rtol` (1e-3) and `atol` (1e-6), each a number or one per component; `first_step`, `max_step` and
            `min_step`; `jac`, which is used if `fun` cannot be traced and so has no exact Jacobian; `jac_sparsity`, or
            `lband` and `uband`; `max_steps`, by default unlimited; `nonnegative` and `locate_switches`, as in
            `diffeqsolve`; and under a transform, `max_events` (64).

    Returns:
        An object with `t`, `y` of shape `(n, len(t))`, `sol`, `t_events`, `y_events`, `nfev`, `njev`, `nlu`, `success`,
        `message` and `status`: 0 at the end, 1 at a terminal event, and -1 after a failure, with the solution so far.

    Example:
        >>> from odesolve import solve_ivp
        >>> result = solve_ivp(lambda t, y, rate: -rate * y, (0, 2), [1, 4], t_eval=[1, 2], args=(0.5,), rtol=1e-8)
        >>> print(result.y.round(4))
        [[0.6065 0.3679]
         [2.4261 1.4715]]
    """
    if not (args is None or hasattr(args, "__iter__")) or getattr(args, "shape", None) == ():
        raise ArgsError(f"`args` must be a tuple, but got {show(args)}. Write `args=(value,)`.")
    listed = None if events is None else list(events) if isinstance(events, list | tuple) else [events]
    is_eager = _is_eager()
    with jax.enable_x64((is_eager and has_doubles()) or jax.config.jax_enable_x64):  # type: ignore[attr-defined]
        given = checked(t_span, y0, method, t_eval, options)
        if is_eager:
            given = given._replace(rtol=attainable_rtol(given.rtol))
        binder = Binder(given, () if args is None else tuple(args), is_eager)
        # With a band, LSODA's `jac` is packed. Differences over the band take few calls.
        jac = options.get("jac") if options.get("lband") is options.get("uband") is None else None
        functions = binder.functions(fun, vectorized, jac, listed or [])
        if is_eager:
            return solve_eagerly(binder, functions, listed, bool(dense_output))
        return _solve_traced(given, functions, bool(dense_output))


class ArgsError(InputError, TypeError):
    """SciPy raises `TypeError` for this one."""


def _solve_traced(given: Arguments, functions: Functions, is_dense: bool) -> OdeResult:
    if given.t_eval is None:
        raise InputError("Under `jit`, `vmap` or `grad`, `solve_ivp` needs `t_eval`, which fixes the result's shape.")
    if any(stop.after > 1 for stop in functions.stops):
        raise InputError("Under `jit`, `vmap` or `grad`, an event's `terminal` must be True or False, not a count.")
    dt0 = None if given.first_step is None else jnp.where(given.t1 < given.t0, -1, 1) * given.first_step
    solution = diffeqsolve(
        **setting(functions, given, 1, given.max_events or _EVENTS),
        t0=given.t0,
        t1=given.t1,
        dt0=dt0,
        y0=given.y0,
        saveat=SaveAt(ts=given.t_eval, dense=is_dense),
        max_steps=_DENSE_STEPS if is_dense and given.max_steps is None else given.max_steps,
        throw=False,
        locate_switches=given.locates_switches,
        nonnegative=False if given.nonnegative is None else given.nonnegative,
    )
    occurrences = [_of_event(solution, index) for index in range(len(functions.events))]
    return OdeResult(
        success=is_okay(solution.result),
        status=jnp.where(is_event(solution.result), 1, jnp.where(is_okay(solution.result), 0, -1)),
        t=solution.ts,
        y=solution.ys.T,
        sol=None if solution.interpolation is None else TracedSolution(solution.interpolation),
        t_events=[ts for ts, _ in occurrences] or None,
        y_events=[ys for _, ys in occurrences] or None,
        nfev=solution.stats["num_vf_evals"],
        njev=solution.stats.get("num_jacobian_evals", 0),
        nlu=solution.stats.get("num_factorisations", 0),
        result=solution.result,
        t_reached=solution.t_reached,
        **{name: flags for name, flags in solution.stats.items() if name == NEGATIVE},
    )


def _of_event(solution: Any, index: int) -> tuple[jax.Array, jax.Array]:
    """One event's own times and states first, and then padding."""
    is_other = solution.event_indices != index
    order = jnp.argsort(is_other, stable=True)
    ts, ys = jnp.where(is_other, np.inf, solution.event_ts), jnp.where(is_other[:, None], np.inf, solution.event_ys)
    return ts[order], ys[order]
