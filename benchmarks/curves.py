"""Time against correct digits, over a range of tolerances."""

import contextlib
import functools
import time
import warnings
from collections.abc import Iterator
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate

import odesolve

from .published import ARENSTORF, HIRES, PLEIADES, POLLU, ROBER, VDPOL, Problem, correct_digits, without_jax
from .stiff import Solve, jitted

_TOLERANCES, _ROUNDS = 10.0 ** -np.arange(3, 14), 3
# Each library's methods, for problems that are not stiff and for those that are.
_METHODS = {
    "odesolve": (("Tsit5", "DOP853", "Vern9"), ("Rodas5P", "Radau5", "BDF", "AutoSwitch")),
    "Diffrax": (("Tsit5", "Dopri8"), ("Kvaerno5",)),
    "SciPy": (("RK45", "DOP853"), ("LSODA", "Radau")),
}


def _with_scipy(method: str, problem: Problem, rtol: float) -> np.ndarray:
    options = {"args": (problem.args,), "rtol": rtol, "atol": rtol * problem.atol_over_rtol}
    with warnings.catch_warnings(action="ignore"):
        result = scipy.integrate.solve_ivp(without_jax(problem.f), (0, problem.t1), problem.y0, method, **options)
    return result.y[:, -1] * (1 if result.success else np.nan)


def _solves(problem: Problem) -> Iterator[tuple[str, Solve, bool]]:
    """Each solver's name, its function of the tolerance, and whether that goes on the device."""
    from . import native

    for name, lib in (("odesolve", odesolve), ("Diffrax", diffrax)):
        for method in _METHODS[name][problem.stiff]:
            yield f"{name} {method}", jitted(lib, method, problem), True
    for method in _METHODS["SciPy"][problem.stiff]:
        yield f"SciPy {method}", functools.partial(_with_scipy, method, problem), False
    for name, build in (native.PEERS if problem.stiff else native.NONSTIFF_PEERS).items():
        yield name, build(problem), False


def _best_time(call: Any) -> float:
    best, deadline = np.inf, time.perf_counter() + 0.02
    while (start := time.perf_counter()) < deadline:
        jax.block_until_ready(call())
        best = min(best, time.perf_counter() - start)
    return best


def _points(problem: Problem, solve: Solve, on_device: bool) -> Iterator[tuple[float, Any]]:
    """The digits and the call at each tolerance that works, until they are off the plot."""
    for tolerance in _TOLERANCES:
        call, digits = functools.partial(solve, jnp.asarray(tolerance) if on_device else float(tolerance)), -np.inf
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            digits = correct_digits(problem, call())
        if digits > 0:
            yield digits, call
        if digits > 10:
            return


def curves() -> Iterator[tuple[str, str, list[tuple[float, float]]]]:
    for problem in (ARENSTORF, PLEIADES, ROBER, HIRES, VDPOL, POLLU):
        points = {name: list(_points(problem, *solve)) for name, *solve in _solves(problem)}
        rounds = [{name: [_best_time(call) for _, call in own] for name, own in points.items()} for _ in range(_ROUNDS)]
        for name, own in points.items():
            best = np.min([x[name] for x in rounds], axis=0)
            yield problem.name, name, [(round(x, 2), float(f"{t:.3g}")) for (x, _), t in zip(own, best, strict=True)]
