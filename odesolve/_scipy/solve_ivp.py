"""`solve_ivp`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._core.checks import show
from .._core.errors import InputError
from .._core.lazy import doubles_once_imported, has_jax, jax
from . import callers
from .arguments import checked
from .late import is_eager, with_jax
from .result import OdeResult
from .solving import solved

Fn = TypeVar("Fn", bound=Callable[..., Any])


def with_precision(fn: Fn) -> Fn:
    """Outside a transform, it computes in float64."""

    @functools.wraps(fn)
    def call(*args: Any, **options: Any) -> Any:
        if not has_jax():
            with doubles_once_imported():
                return fn(*args, **options)
        if jax.config.jax_enable_x64 or not is_eager() or not with_jax.has_doubles():  # type: ignore[attr-defined]
            return fn(*args, **options)
        with jax.enable_x64(True):
            return fn(*args, **options)

    return call  # type: ignore[return-value]


@with_precision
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
        fun: It may use NumPy, `math`, `if` and JAX. One that cannot be traced is called back, with a warning.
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
            `diffeqsolve`; `mass_matrix`, as in `ODETerm`, or a function of `(t, y, *args)`; `jump_ts`, as in
            `PIDController`; `progress=True` for a bar on standard error; `estimate_error=True` for `y_error`, an
            estimate of `y` minus the true solution; and under a transform, `max_events` (64).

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
    args = as_tuple(args)
    listed = None if events is None else list(events) if np.iterable(events) and not callable(events) else [events]
    is_lsoda = getattr(method, "__name__", method if isinstance(method, str) else None) == "LSODA"
    field = "fun", callers.vectorized if vectorized else callers.lsoda_field if is_lsoda else callers.field, fun
    # With a band, LSODA's `jac` is packed. Differences over the band take few calls.
    jac = "jac", callers.jacobian, options.get("jac") if options.get("lband") is options.get("uband") is None else None
    return solved(checked(t_span, y0, method, t_eval, options), field, jac, listed, args, bool(dense_output))[0]


def as_tuple(args: Any) -> tuple[Any, ...]:
    if not (args is None or hasattr(args, "__iter__")) or getattr(args, "shape", None) == ():
        raise ArgsError(f"`args` must be a tuple, but got {show(args)}. Write `args=(value,)`.")
    return () if args is None else tuple(args)


class ArgsError(InputError, TypeError):
    """SciPy raises `TypeError` for this one."""
