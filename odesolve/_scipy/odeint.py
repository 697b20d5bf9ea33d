"""`odeint`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.checks import optional_count, show
from .._core.errors import InputError, warn
from .._core.kinds import is_traced
from .._core.lazy import jnp
from . import callers
from .arguments import as_numbers, checked
from .result import Outcome
from .solve_ivp import with_precision
from .solving import solved

_TOLERANCE, _SUCCESS = 1.49012e-8, "Integration successful."


@with_precision
def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    args: tuple[Any, ...] = (),
    Dfun: Callable[..., Any] | None = None,
    col_deriv: bool | int = 0,
    full_output: bool | int = 0,
    ml: int | None = None,
    mu: int | None = None,
    rtol: Any = None,
    atol: Any = None,
    tcrit: Any = None,
    h0: float = 0.0,
    hmax: float = 0.0,
    hmin: float = 0.0,
    ixpr: bool | int = 0,
    mxstep: int = 0,
    mxhnil: int = 0,
    mxordn: int = 12,
    mxords: int = 5,
    printmessg: bool | int = 0,
    tfirst: bool = False,
) -> Any:
    """Solve dy/dt = `func(y, t, *args)`, with the arguments and results of `scipy.integrate.odeint`.

    Choose it for a program that was written for that, and `solve_ivp` for events or a choice of method. It runs
    `solve_ivp`'s default method, and works under `jit`, `vmap` and `grad`. After a failure, the rows that were not
    reached hold NaN, and outside a transform there is an `ODEintWarning`.

    Args:
        func: The right-hand side, as for `solve_ivp` but with `y` first.
        y0: A number or a vector.
        t: The start, and the further times at which to return the solution. They rise or fall, and may repeat.
        args: A tuple that is passed on to `func` and `Dfun`.
        Dfun: The Jacobian. It is used only if `func` cannot be traced, and so has no exact one.
        col_deriv: Whether `Dfun` gives the transpose.
        full_output: Whether to return a dictionary about the solve too.
        ml: With `mu`, how many diagonals of the Jacobian below and above the main one are not zero.
        mu: See `ml`.
        rtol: A number, or one for each component. The default is 1.49e-8.
        atol: The same.
        tcrit: Times that no step may cross.
        h0: The first step, or 0 to have it chosen.
        hmax: The longest step, or 0 for no limit.
        hmin: The shortest.
        ixpr: Has no effect, like `mxhnil`, `mxordn` and `mxords`. They are settings of LSODA.
        mxstep: The most steps for each interval of `t`, on average. 0 sets no limit.
        mxhnil: See `ixpr`.
        mxordn: See `ixpr`.
        mxords: See `ixpr`.
        printmessg: Whether to give the message of a success as a warning too.
        tfirst: Whether the functions take `(t, y, *args)`.

    Returns:
        An array of shape `(len(t), len(y0))`, and with `full_output` a dictionary with SciPy's keys.

    Example:
        >>> from odesolve import odeint
        >>> print(odeint(lambda y, t, rate: -rate * y, [1, 4], [0, 1, 2], args=(0.5,)).round(4))
        [[1.     4.    ]
         [0.6065 2.4261]
         [0.3679 1.4715]]
    """
    y0, ts = as_numbers("y0", y0), as_numbers("t", t)
    _check(y0, ts, args)
    if not len(ts):
        return (np.zeros((0, y0.size)), {"message": _SUCCESS}) if full_output else np.zeros((0, y0.size))
    y0, is_banded = y0.reshape(-1), max(-1 if ml is None else ml, -1 if mu is None else mu) >= 0
    options = {"rtol": _TOLERANCE if rtol is None else rtol, "atol": _TOLERANCE if atol is None else atol}
    options |= {"first_step": _first_step(h0, ts), "max_step": hmax or None, "min_step": hmin or None, "jump_ts": tcrit}
    options |= {"max_steps": optional_count("mxstep", mxstep, 0) * max(len(ts) - 1, 1) or None}  # type: ignore[operator]
    options |= {"lband": max(ml or 0, 0), "uband": max(mu or 0, 0)} if is_banded else {}
    field = "func", functools.partial(callers.odeint_field, tfirst), func
    jacobian = "Dfun", functools.partial(callers.odeint_jacobian, tfirst, bool(col_deriv)), None if is_banded else Dfun
    given = checked((ts[0], ts[-1]), y0, None, ts, options)._replace(keeps_steps=bool(full_output))
    result, outcome = solved(given, field, jacobian, None, args, False)
    if "result" in result:
        rows = jnp.where(jnp.isinf(result.t)[:, None], np.nan, result.y.T)
        return (rows, {"nfe": result.nfev, "nje": result.njev, "success": result.success}) if full_output else rows
    ys, has_failed = outcome.y.T, not result["success"]
    message = result.message if has_failed else _SUCCESS
    if has_failed:
        ys = np.concatenate([ys, np.full((len(ts) - len(ys), len(y0)), np.nan, ys.dtype)])
    if printmessg or has_failed:
        from scipy.integrate import ODEintWarning  # It takes long to import.

        warn(message, ODEintWarning)
    return (ys, _report(ts, result, outcome) | {"message": message}) if full_output else ys


def _check(y0: Any, ts: Any, args: Any) -> None:
    if y0.ndim > 1:
        raise InputError(f"`y0` must be a number or a vector, but it has shape {y0.shape}.")
    if ts.ndim != 1 or ts.dtype.kind == "c":
        raise InputError(f"`t` must be a vector of real times that begins with the start, but got {show(ts)}.")
    if len(ts) and not is_traced(ts) and not (ts[1:] >= ts[:-1] if ts[-1] >= ts[0] else ts[1:] <= ts[:-1]).all():
        raise InputError(f"The times in `t` must all rise or all fall, and may repeat, but got {show(ts)}.")
    if not isinstance(args, tuple):
        raise InputError(f"`args` must be a tuple, but got {show(args)}. Write `args=(value,)`.")


def _first_step(h0: float, ts: Any) -> Any:
    """LSODA may step beyond the last time."""
    if not h0 or is_traced(ts):
        return abs(h0) or None
    return min(abs(h0), abs(ts[-1] - ts[0])) or None


def _report(ts: np.ndarray, result: Any, outcome: Outcome) -> dict[str, Any]:
    """An entry for each time but the first. Evaluations are counted in all, and shared out by the steps."""
    sign = -1.0 if ts[-1] < ts[0] else 1.0
    ends = sign * np.r_[ts[0], outcome.steps]
    steps = np.minimum(np.searchsorted(ends, sign * ts[1:]), len(ends) - 1).astype(np.int32)
    shares, turned = steps / max(len(ends) - 1, 1), ts[0] if outcome.t_stiff is None else outcome.t_stiff
    is_later = (ends[steps] > sign * turned) & (result.njev > 0)
    return {
        "hu": sign * np.diff(ends, prepend=ends[0])[steps],
        "tcur": sign * ends[steps],
        "tolsf": np.zeros(len(steps)),
        "tsw": np.where(is_later, turned, ts[0]),
        "nst": steps,
        "nfe": np.rint(result.nfev * shares).astype(np.int32),
        "nje": np.rint(result.njev * shares).astype(np.int32),
        "nqu": np.full(len(steps), 5, np.int32),
        "imxer": -1,
        "lenrw": 0,
        "leniw": 0,
        "mused": (1 + is_later).astype(np.int32),
    }
