"""Checking the arguments of `solve_ivp`, other than its functions."""

import enum
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import optional_count, require_flag, show
from .._core.errors import InputError, warn
from .._core.kinds import broadcasts_to, dtypes, holds_tracers, is_traced
from .._core.lazy import has_jax, jax, jnp
from .._core.time_checks import as_times, require_real_scalar, rounding_slack
from .._linalg.pattern import Pattern, as_sparsity, sparse
from .late import with_jax


class Method(enum.Enum):
    """A solver that is known by its name, and so needs no JAX until it is compiled."""

    RK45, RK23, DOP853, Radau, BDF, LSODA = range(6)
    UNTIL_STIFF = 6  # The explicit half of the default.
    WITH_MASS = 7  # Its stiff half.


SCIPY_METHODS = {x.name: x for x in Method if x not in (Method.UNTIL_STIFF, Method.WITH_MASS)}
_DEFAULTS: dict[str, Any] = {"rtol": 1e-3, "atol": 1e-6, "first_step": None, "max_step": np.inf, "min_step": None}
_DEFAULTS |= {"jac": None, "jac_sparsity": None, "lband": None, "uband": None, "max_steps": None, "max_events": None}
_DEFAULTS |= {"locate_switches": True, "nonnegative": False, "mass_matrix": None, "jump_ts": None, "progress": False}
_DEFAULTS |= {"estimate_error": False}
_PLAIN = frozenset({float, int, np.float64})


class Arguments(NamedTuple):
    """NumPy values where they are known. The tolerances have the shape of `y0`."""

    t0: Any
    t1: Any
    y0: Any
    t_eval: Any
    solver: Any  # A `Method`, or a solver.
    rtol: Any
    atol: Any
    first_step: Any
    max_step: Any
    min_step: Any
    sparsity: Any  # As `jacobian_sparsity` of an `ODETerm`.
    max_steps: int | None
    max_events: int | None
    locates_switches: bool
    nonnegative: Any  # A mask, or `None`.
    mass_matrix: Any
    jump_ts: Any
    progress: bool
    estimates_error: bool
    keeps_steps: bool = False


def _solver(method: Any) -> Any:
    name = "LSODA" if method is None else method.__name__ if isinstance(method, type) else method
    return SCIPY_METHODS[name] if isinstance(name, str) and name in SCIPY_METHODS else with_jax.as_solver(method)


def _is_double() -> bool:
    return not has_jax() or jax.config.jax_enable_x64  # type: ignore[attr-defined]


def as_numbers(name: str, value: Any) -> Any:
    """In JAX's default precision, unless it is traced or a JAX array that has another."""
    is_plain = type(value) in (tuple, list) and _PLAIN.issuperset(map(type, value))
    if (is_plain or (type(value) is np.ndarray and value.dtype == np.float64)) and _is_double():
        return np.array(value, np.float64)
    try:
        x = jnp.asarray(value) if holds_tracers(value) else np.asarray(value)
        x = np.array([1.0 * y for y in x.ravel()]).reshape(x.shape) if x.dtype == object else x
    except (TypeError, ValueError):
        x = np.asarray(None)
    if not (x.dtype.kind in "biufc" or dtypes().issubdtype(x.dtype, np.floating)):
        raise InputError(f"`{name}` must hold numbers, but got {show(value)}.")
    if is_traced(x) and jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    real = np.float64 if _is_double() else np.float32
    return x.astype(np.result_type(real, 1j) if x.dtype.kind == "c" else real)


def attainable_rtol(rtol: np.ndarray) -> np.ndarray:
    """Like SciPy, it raises a tolerance that the precision cannot meet."""
    if min(rtol.tolist(), default=1) >= (least := 10 * np.finfo(rtol.dtype).eps):
        return rtol
    if (tolerance := np.min(rtol, where=rtol > 0, initial=np.inf)) < least:
        warn(f"`rtol` = {tolerance:.1e} is beyond the precision of {rtol.dtype}. Using {least:.1e}.")
    return np.maximum(rtol, least)


def require(holds: Any, name: str, expected: str, value: Any) -> None:
    """What is traced is checked by the solve."""
    if not (holds is True or holds is np.True_ or is_traced(holds) or np.count_nonzero(holds) == np.size(holds)):
        raise InputError(f"`{name}` must {expected}, but got {show(value)}.")


def _tolerance(name: str, value: Any, y0: Any) -> Any:
    if type(value) is float and value >= 0 and y0.dtype == np.float64:
        return np.full(y0.shape, value)
    x = as_numbers(name, value)
    require(
        broadcasts_to(x.shape, y0.shape) and x.dtype.kind != "c", name, f"be real, of shape () or {y0.shape}", value
    )
    require(x >= 0, name, "not be negative", value)
    return x + np.zeros(y0.shape, x.dtype)


def _step(name: str, value: Any) -> Any:
    if value is None:
        return None
    require_real_scalar(name, value)
    require(value >= 0 if name == "min_step" else value > 0, name, "be positive", value)
    return float(value) if type(value) in (float, int) else as_numbers(name, value)


def _times(t_eval: Any, t0: Any, t1: Any) -> Any:
    ts = as_numbers("t_eval", as_times("t_eval", t_eval))
    if len(ts) and not is_traced(ts, t0, t1):
        rising, low, high = (ts[::-1], t1, t0) if t1 < t0 else (ts, t0, t1)
        is_sorted = not np.count_nonzero(~(rising[1:] >= rising[:-1]))
        if not (is_sorted and low <= rising[0] and rising[-1] <= high):
            slack = rounding_slack(np, t0, t1, np.asarray(t_eval) * 1.0)
            require((ts >= low - slack) & (ts <= high + slack), "t_eval", "lie within `t_span`", ts)
            require(is_sorted, "t_eval", "be sorted from the start of `t_span` to its end", ts)
    return ts


def _sparsity(options: dict[str, Any], size: int) -> Pattern | str | None:
    lower, upper = (optional_count(name, options[name], 0) for name in ("lband", "uband"))
    if lower is not None or upper is not None:
        offsets = range(-min(lower or 0, size - 1), min(upper or 0, size - 1) + 1)
        return Pattern(sparse().diags([1.0] * len(offsets), offsets, (size, size)))
    pattern = as_sparsity(options["jac_sparsity"])
    if isinstance(pattern, Pattern):
        require(
            pattern.matrix.shape == (size, size), "jac_sparsity", f"have shape {(size, size)}", pattern.matrix.shape
        )
    return pattern


def _mask(nonnegative: Any, y0: Any) -> Any:
    if nonnegative is False:
        return None
    is_plain = nonnegative is True and type(y0) is np.ndarray and y0.dtype.kind == "f" and np.all(y0 >= 0)
    return np.ones(y0.shape, bool) if is_plain else with_jax.as_mask(nonnegative, y0)


def checked(t_span: Any, y0: Any, method: Any, t_eval: Any, options: dict[str, Any]) -> Arguments:
    if unknown := sorted(options.keys() - _DEFAULTS.keys()):
        warn(f"`solve_ivp` ignores {unknown}. Its options are {list(_DEFAULTS)}.")
    options = _DEFAULTS | {name: value for name, value in options.items() if value is not None}
    span, y0 = as_numbers("t_span", t_span), as_numbers("y0", y0)
    require(span.shape == (2,) and span.dtype.kind != "c", "t_span", "be two real times, `(t0, t1)`", t_span)
    t0, t1 = span[0], span[1]
    require((abs(t0) < np.inf) & (t1 == t1), "t_span", "have a finite start and no NaN", span)
    require(y0.ndim == 1, "y0", "be one-dimensional, as in `[1.0]`", y0)
    require(abs(y0) < np.inf, "y0", "be finite", y0)
    rtol, atol = (_tolerance(name, options[name], y0) for name in ("rtol", "atol"))
    require((rtol > 0) | (atol > 0), "atol", "be positive wherever `rtol` is zero", options["atol"])
    first, longest, shortest = (_step(name, options[name]) for name in ("first_step", "max_step", "min_step"))
    if first is not None:
        require(first <= abs(t1 - t0), "first_step", "not exceed the length of `t_span`", first)
    solver, mass_matrix, jump_ts = _solver(method), options["mass_matrix"], options["jump_ts"]
    if mass_matrix is not None and not callable(mass_matrix):
        mass_matrix = with_jax.as_mass_matrix(mass_matrix)
        require(len(mass_matrix) == len(y0), "mass_matrix", f"have {len(y0)} rows, as `y0` has", mass_matrix)
    if jump_ts is not None:
        jump_ts = as_numbers("jump_ts", jump_ts).reshape(-1)
        require((jump_ts == jump_ts) & (jump_ts.dtype.kind == "f"), "jump_ts", "be real times", jump_ts)
    return Arguments(
        t0,
        t1,
        y0,
        None if t_eval is None else _times(t_eval, t0, t1),
        Method.WITH_MASS if mass_matrix is not None and solver is Method.LSODA else solver,
        rtol,
        atol,
        first,
        longest,
        shortest,
        _sparsity(options, len(y0)),
        optional_count("max_steps", options["max_steps"], 0),
        optional_count("max_events", options["max_events"], 1),
        require_flag("locate_switches", options["locate_switches"]),
        _mask(options["nonnegative"], y0),
        mass_matrix,
        jump_ts if jump_ts is not None and len(jump_ts) else None,
        require_flag("progress", options["progress"]),
        require_flag("estimate_error", options["estimate_error"]),
    )
