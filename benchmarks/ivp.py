"""`solve_ivp` beside SciPy's. Run as a module, it prints the seconds of one library's first call."""

import functools
import importlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .published import HIRES, correct_digits, without_jax
from .timing import Row, first_calls, race, versus

_MODULES = ("odesolve", "scipy.integrate")
_HIRES_IN_NUMPY = without_jax(HIRES.f)


def _lorenz(t: float, y: Any, sigma: float, rho: float, beta: float) -> list[Any]:
    return [sigma * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - beta * y[2]]


class _Model:
    """What a method reads cannot be known to be unchanged, so it is traced on every call."""

    def field(self, t: float, y: Any, *args: float) -> list[Any]:
        return _lorenz(t, y, *args)


def _solve_lorenz(module: str, method: str | None, fun: Any = _lorenz, t1: float = 100, tolerance: float = 1e-8) -> Any:
    options = {"args": (10, 28, 8 / 3), "rtol": tolerance, "atol": tolerance} | ({"method": method} if method else {})
    return importlib.import_module(module).solve_ivp(fun, (0, t1), [1, 1, 1], **options).y[:, -1]


def _solve_hires(module: str, fun: Any = None) -> Any:
    fun = fun or (HIRES.f if module == "odesolve" else _HIRES_IN_NUMPY)
    options = {"args": (HIRES.args,), "rtol": 1e-8, "atol": 1e-8 * HIRES.atol_over_rtol}
    return importlib.import_module(module).solve_ivp(fun, (0, HIRES.t1), HIRES.y0, "LSODA", **options).y[:, -1]


def _raced(work: str, solve: Callable[[str], Any], digits: Callable[[str], float], target: float | None = None) -> Row:
    ours, theirs = map(digits, _MODULES)
    if ours < theirs - 0.5:
        raise SystemExit(f"{work}: {ours:.1f} correct digits, where SciPy has {theirs:.1f}.")
    return versus(work, *race({x: functools.partial(solve, x) for x in _MODULES}, 6).values(), target)


def ivp() -> Iterator[Row]:
    exact = _solve_lorenz("scipy.integrate", "DOP853", t1=10, tolerance=1e-13)  # By t = 100, no digit is left.
    for label, method, fun, target in [
        ("with RK45", "RK45", _lorenz, 150),
        ("with each library's default method", None, _lorenz, None),
        ("with RK45, traced again on each call", "RK45", _Model().field, 150),
    ]:
        solve = functools.partial(_solve_lorenz, method=method, fun=fun)
        yield _raced(
            f"Lorenz to t = 100 {label}", solve, lambda x, f=solve: -np.log10(abs(f(x, t1=10) - exact).max()), target
        )
    for label, fun, target in [("", None, 5), (", calling back into the NumPy function", _HIRES_IN_NUMPY, None)]:
        solve = functools.partial(_solve_hires, fun=fun)
        with warnings.catch_warnings(action="ignore"):
            row = _raced(f"`hires` with LSODA{label}", solve, lambda x, f=solve: correct_digits(HIRES, f(x)), target)
        yield row


_FIRST_CALLS = {"Lorenz": functools.partial(_solve_lorenz, method="RK45"), "`hires`": _solve_hires}


def first() -> Iterator[Row]:
    for name in _FIRST_CALLS:
        both = first_calls([(module, name) for module in _MODULES], "ivp")
        yield versus(f"First call: `solve_ivp` on {name}, against SciPy", *both)


if __name__ == "__main__":
    importlib.import_module(sys.argv[1])
    start = time.perf_counter()
    _FIRST_CALLS[sys.argv[2]](sys.argv[1])
    print(time.perf_counter() - start)
