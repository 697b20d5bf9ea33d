"""Checking the arguments of `solve_ivp`, other than its functions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._api.nonnegative import as_mask
from .._core.checks import optional_count, require_flag, require_instance, show
from .._core.conditions import as_times, require_real_scalar, rounding_slack
from .._core.errors import InputError, warn
from .._core.trees import broadcasts_to, is_traced
from .._linalg.pattern import Pattern, sparse
from .._solvers import explicit_methods
from .._solvers.base import AbstractAdaptiveSolver, AbstractSolver
from .._solvers.half import HalfSolver
from .._solvers.stiff import diagonal_methods, methods
from .._solvers.stiff.switch import AutoSwitch, UntilStiff
from .._terms.options import as_mass_matrix, as_sparsity

DEFAULT_SOLVER, UNTIL_STIFF, _WITH_MASS = AutoSwitch(), UntilStiff(), methods.BySize()
_SCIPY: dict[str, AbstractSolver] = {
    "RK45": explicit_methods.Dopri5(),
    "RK23": explicit_methods.Bosh3(),
    "DOP853": explicit_methods.DOP853(),
    "Radau": methods.Radau5(),
    "BDF": methods.BDF(),
    "LSODA": DEFAULT_SOLVER,
}
NAMED_SOLVERS = (*_SCIPY.values(), UNTIL_STIFF, _WITH_MASS)
_OURS = {
    name: kind
    for module in (explicit_methods, diagonal_methods, methods)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and kind.__module__ == module.__name__ and issubclass(kind, AbstractSolver)
    if not name.startswith(("_", "Abstract", "BySize"))
} | {"AutoSwitch": AutoSwitch}
_DEFAULTS: dict[str, Any] = {"rtol": 1e-3, "atol": 1e-6, "first_step": None, "max_step": np.inf, "min_step": None}
_DEFAULTS |= {"jac": None, "jac_sparsity": None, "lband": None, "uband": None, "max_steps": None, "max_events": None}
_DEFAULTS |= {"locate_switches": True, "nonnegative": False, "mass_matrix": None, "jump_ts": None, "progress": False}
_DEFAULTS |= {"estimate_error": False}


class Arguments(NamedTuple):
    """NumPy values where they are known. The tolerances have the shape of `y0`."""

    t0: Any
    t1: Any
    y0: Any
    t_eval: Any
    solver: AbstractSolver
    rtol: Any
    atol: Any
    first_step: Any
    max_step: Any
    min_step: Any
    sparsity: Pattern | str | None
    max_steps: int | None
    max_events: int | None
    locates_switches: bool
    nonnegative: Any  # A mask, or `None`.
    mass_matrix: Any
    jump_ts: Any
    progress: bool
    estimates_error: bool
    keeps_steps: bool = False


def _solver(method: Any) -> AbstractSolver:
    name = "LSODA" if method is None else method.__name__ if isinstance(method, type) else method
    if isinstance(name, str) and name in _SCIPY:
        return _SCIPY[name]
    if isinstance(method, str) and method not in _OURS:
        raise InputError(f"`method` must be one of {list(_SCIPY)}, or a solver such as `Tsit5()`, but got {method!r}.")
    solver = _OURS[name]() if isinstance(name, str) and name in _OURS else method
    require_instance("method", solver, AbstractSolver, "Tsit5()")
    has_estimate = getattr(getattr(solver, "tableau", None), "b_error", True) is not None
    return solver if isinstance(solver, AbstractAdaptiveSolver) and has_estimate else HalfSolver(solver)


def as_numbers(name: str, value: Any) -> Any:
    """In JAX's default precision, unless it is traced or a JAX array that has another."""
    if type(value) is np.ndarray and value.dtype == np.float64 and jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return value.copy()
    try:
        x = jnp.asarray(value) if is_traced(*jax.tree.leaves(value)) else np.asarray(value)
        x = np.array([1.0 * y for y in x.ravel()]).reshape(x.shape) if x.dtype == object else x
    except (TypeError, ValueError):
        x = np.asarray(None)
    if not (x.dtype.kind in "biufc" or jnp.issubdtype(x.dtype, jnp.floating)):
        raise InputError(f"`{name}` must hold numbers, but got {show(value)}.")
    if is_traced(x) and jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return x.astype(jax.dtypes.canonicalize_dtype(complex if x.dtype.kind == "c" else float))


def _require(holds: Any, name: str, expected: str, value: Any) -> None:
    """What is traced is checked by the solve."""
    if not (holds is True or holds is np.True_ or is_traced(holds) or np.count_nonzero(holds) == np.size(holds)):
        raise InputError(f"`{name}` must {expected}, but got {show(value)}.")


def _tolerance(name: str, value: Any, y0: Any) -> Any:
    if type(value) is float and value >= 0 and y0.dtype == np.float64:
        return np.full(y0.shape, value)
    x = as_numbers(name, value)
    _require(
        broadcasts_to(x.shape, y0.shape) and x.dtype.kind != "c", name, f"be real, of shape () or {y0.shape}", value
    )
    _require(x >= 0, name, "not be negative", value)
    return x + np.zeros(y0.shape, x.dtype)


def _step(name: str, value: Any) -> Any:
    if value is None:
        return None
    require_real_scalar(name, value)
    _require(value >= 0 if name == "min_step" else value > 0, name, "be positive", value)
    return float(value) if type(value) in (float, int) else as_numbers(name, value)


def _times(t_eval: Any, t0: Any, t1: Any) -> Any:
    ts = as_numbers("t_eval", as_times("t_eval", t_eval))
    if len(ts) and not is_traced(ts, t0, t1):
        rising, low, high = (ts[::-1], t1, t0) if t1 < t0 else (ts, t0, t1)
        is_sorted = not np.count_nonzero(~(rising[1:] >= rising[:-1]))
        if not (is_sorted and low <= rising[0] and rising[-1] <= high):
            slack = rounding_slack(np, t0, t1, np.asarray(t_eval) * 1.0)
            _require((ts >= low - slack) & (ts <= high + slack), "t_eval", "lie within `t_span`", ts)
            _require(is_sorted, "t_eval", "be sorted from the start of `t_span` to its end", ts)
    return ts


def _sparsity(options: dict[str, Any], size: int) -> Pattern | str | None:
    lower, upper = (optional_count(name, options[name], 0) for name in ("lband", "uband"))
    if lower is not None or upper is not None:
        offsets = range(-min(lower or 0, size - 1), min(upper or 0, size - 1) + 1)
        return Pattern(sparse().diags([1.0] * len(offsets), offsets, (size, size)))
    pattern = as_sparsity(options["jac_sparsity"])
    if isinstance(pattern, Pattern):
        _require(
            pattern.matrix.shape == (size, size), "jac_sparsity", f"have shape {(size, size)}", pattern.matrix.shape
        )
    return pattern


def checked(t_span: Any, y0: Any, method: Any, t_eval: Any, options: dict[str, Any]) -> Arguments:
    if unknown := sorted(options.keys() - _DEFAULTS.keys()):
        warn(f"`solve_ivp` ignores {unknown}. Its options are {list(_DEFAULTS)}.")
    options = _DEFAULTS | {name: value for name, value in options.items() if value is not None}
    span, y0 = as_numbers("t_span", t_span), as_numbers("y0", y0)
    _require(span.shape == (2,) and span.dtype.kind != "c", "t_span", "be two real times, `(t0, t1)`", t_span)
    _require((abs(span[0]) < np.inf) & (span[1] == span[1]), "t_span", "have a finite start and no NaN", span)
    _require(y0.ndim == 1, "y0", "be one-dimensional, as in `[1.0]`", y0)
    _require(abs(y0) < np.inf, "y0", "be finite", y0)
    rtol, atol = (_tolerance(name, options[name], y0) for name in ("rtol", "atol"))
    _require((rtol > 0) | (atol > 0), "atol", "be positive wherever `rtol` is zero", options["atol"])
    first, longest, shortest = (_step(name, options[name]) for name in ("first_step", "max_step", "min_step"))
    if first is not None:
        _require(first <= abs(span[1] - span[0]), "first_step", "not exceed the length of `t_span`", first)
    solver, mass_matrix, jump_ts = _solver(method), as_mass_matrix(options["mass_matrix"]), options["jump_ts"]
    if mass_matrix is not None:
        _require(len(mass_matrix) == len(y0), "mass_matrix", f"have {len(y0)} rows, as `y0` has", mass_matrix)
    if jump_ts is not None:
        jump_ts = as_numbers("jump_ts", jump_ts).reshape(-1)
        _require((jump_ts == jump_ts) & (jump_ts.dtype.kind == "f"), "jump_ts", "be real times", jump_ts)
    return Arguments(
        span[0],
        span[1],
        y0,
        None if t_eval is None else _times(t_eval, span[0], span[1]),
        _WITH_MASS if mass_matrix is not None and solver is DEFAULT_SOLVER else solver,
        rtol,
        atol,
        first,
        longest,
        shortest,
        _sparsity(options, len(y0)),
        optional_count("max_steps", options["max_steps"], 0),
        optional_count("max_events", options["max_events"], 1),
        require_flag("locate_switches", options["locate_switches"]),
        None if options["nonnegative"] is False else as_mask(options["nonnegative"], y0),
        mass_matrix,
        jump_ts if jump_ts is not None and len(jump_ts) else None,
        require_flag("progress", options["progress"]),
        require_flag("estimate_error", options["estimate_error"]),
    )
