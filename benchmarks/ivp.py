"""`solve_ivp` and `odeint` beside SciPy's. Run as a module, it prints the seconds of one library's first call."""

import functools
import importlib
import itertools
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.integrate

from . import scripts
from .scripts import SCRIPTS, Script, Solve
from .timing import Row, costing, first_calls, race, times, versus

_WITH_DEFAULT_METHOD = ("SIR", "Duffing", "Hodgkin–Huxley, with an `if`", "A projectile with an event")


def solve_ivp_of(module: str) -> Solve:
    solve = importlib.import_module(module).solve_ivp
    return lambda *args, **options: solve(*args, **options).y


def _odeint(module: str) -> Solve:
    """The same problem at `odeint`'s own tolerances. SciPy's needs more steps than it allows by default."""
    odeint = importlib.import_module(module).odeint

    def solve(fun: Any, span: Any, y0: Any, t_eval: Any, args: tuple[Any, ...] = (), **_: Any) -> Any:
        ts = t_eval if t_eval[0] == span[0] else np.r_[span[0], t_eval]
        return odeint(fun, y0, ts, args, tfirst=True, mxstep=10**5)[-len(t_eval) :].T

    return solve


def _logging(solve: Solve) -> Solve:
    """With a function that notes its last time, and so must be called back."""

    def logged(fun: Any, *args: Any, **options: Any) -> Any:
        last = [0.0]

        def noting(t: float, *rest: Any) -> Any:
            last[0] = t
            return fun(t, *rest)

        return solve(noting, *args, **options)

    return logged


def _exactly(fun: Any, span: Any, y0: Any, **options: Any) -> Any:
    tight = {"method": "LSODA", "rtol": 1e-13, "atol": 1e-14, "max_step": (span[1] - span[0]) / 500}
    return scipy.integrate.solve_ivp(fun, span, y0, **options | tight).y


def raced(name: str, script: Script, ours: Solve, theirs: Solve, target: float | None = None) -> Row:
    """Each call has another parameter. Our error may be at most half a digit above SciPy's."""
    with warnings.catch_warnings(action="ignore"):
        exact, numbers = script(_exactly, 1.0), itertools.cycle([1.01, 0.99, 1.02])
        errors = [abs(script(solve, 1.0) - exact).max() / abs(exact).max() for solve in (ours, theirs)]
        if not errors[0] <= 10**0.5 * errors[1] + 1e-9:
            raise SystemExit(f"{name}: a relative error of {errors[0]:.1e}, where SciPy has {errors[1]:.1e}.")
        calls = {
            i: lambda solve=solve: script(solve, next(numbers)) for i, solve in (("ours", ours), ("theirs", theirs))
        }
        return versus(name, *race(calls, 2, 3).values(), target)


def _with_median(rows: Iterator[Row], work: str, target: float) -> Iterator[Row]:
    speedups = []
    for row in rows:
        speedups.append(row.speedup or 0)
        yield row
    median = statistics.median(speedups)
    yield Row(work, times(median), f"≥ {target}×", median < target, median)


def ivp() -> Iterator[Row]:
    ours, theirs = map(solve_ivp_of, ("odesolve", "scipy.integrate"))
    with warnings.catch_warnings(action="error"):  # One that is called back would warn.
        for script in SCRIPTS.values():
            script(ours, 1.0)
    rows = (raced(name, script, ours, theirs, 2) for name, script in SCRIPTS.items())
    yield from _with_median(rows, "Median of the scripts", 20)
    for name in ("SIR", "Duffing", "Robertson, by BDF"):
        yield raced(f"Called back: {name}", SCRIPTS[name], _logging(ours), _logging(theirs), 0.5)


def odeint() -> Iterator[Row]:
    both = list(map(_odeint, ("odesolve", "scipy.integrate")))
    chosen = {name.partition(", by")[0]: script for name, script in SCRIPTS.items() if script is not scripts.projectile}
    rows = (raced(f"`odeint`: {name}", script, *both) for name, script in chosen.items())
    yield from _with_median(rows, "Median of the scripts with `odeint`", 3)


def _gradient(library: str, name: str) -> Any:
    """Of SIR, by `solve_ivp`'s default method or by `diffeqsolve` with Tsit5."""
    jax, lib, ts = importlib.import_module("jax"), importlib.import_module(library), np.linspace(0, 160, 161)

    def field(t: Any, y: Any, beta: Any) -> Any:
        return jax.numpy.stack([-beta * y[0] * y[1], beta * y[0] * y[1] - 0.1 * y[1], 0.1 * y[1]])

    def infected(beta: Any) -> Any:
        if name.endswith("solve_ivp"):
            return lib.solve_ivp(field, (0, 160), y0, t_eval=ts, args=(beta,)).y[1].sum()
        options = {"saveat": lib.SaveAt(ts=ts), "stepsize_controller": lib.PIDController(1e-3, 1e-6)}
        return lib.diffeqsolve(lib.ODETerm(field), lib.Tsit5(), 0, 160, None, y0, beta, **options).ys[:, 1].sum()

    y0 = np.array([0.999, 0.001, 0])
    fn = jax.grad(infected)
    return (jax.jit(fn) if name.startswith("jit") else fn)(0.3).block_until_ready()


def first() -> Iterator[Row]:
    for name in _WITH_DEFAULT_METHOD:
        ours, theirs = first_calls([("odesolve", name), ("scipy.integrate", name)], "ivp")
        yield versus(f"First call, against SciPy: {name}", ours, theirs)
    for way in ("grad", "jit(grad)"):
        both = first_calls([("odesolve", f"{way} {name}") for name in ("solve_ivp", "diffeqsolve")], "ivp")
        yield costing(f"First `{way}` with the default method, against `diffeqsolve` with Tsit5", *both, 3)


def _first_call(library: str, name: str) -> Callable[[], Any]:
    solve = solve_ivp_of(library)
    return (
        functools.partial(SCRIPTS[name], solve, 1.0) if name in SCRIPTS else functools.partial(_gradient, library, name)
    )


if __name__ == "__main__":
    call, start = _first_call(*sys.argv[1:]), time.perf_counter()
    call()
    print(time.perf_counter() - start)
