"""SciPy programs that are typed one element at a time, or that make many short calls."""

import functools
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.integrate
from scipy.interpolate import CubicSpline

import odesolve

from .ivp import raced, solve_ivp_of
from .scripts import Script, Solve
from .timing import Row, growth, race, times, versus

_TIGHT = {"rtol": 1e-7, "atol": 1e-9}


def _bodies(solve_ivp: Solve, x: float) -> Any:
    masses = [1.0, 1e-3 * x, 3e-4, 5e-5]

    def gravity(t: float, y: Any) -> Any:
        r, pulls = y[:8].reshape(4, 2), np.zeros((4, 2))
        for i in range(4):
            for j in range(4):
                if i != j:
                    pulls[i] += masses[j] * (r[j] - r[i]) / np.linalg.norm(r[j] - r[i]) ** 3
        return np.concatenate([y[8:], pulls.ravel()])

    y0 = [0, 0, 1, 0, 0, 2, -3, 0, 0, 0, 0, 1, -0.7, 0, 0, -0.58]
    return solve_ivp(gravity, (0, 20), y0, t_eval=np.linspace(0, 20, 100), **_TIGHT)


def _tanks(solve_ivp: Solve, x: float) -> Any:
    def cascade(t: float, c: Any, k: float) -> Any:
        change = []
        for i in range(len(c)):
            inflow = 1.0 if i == 0 else c[i - 1]
            change.append(2 * (inflow - c[i]) - k * c[i] ** 2)
        return change

    return solve_ivp(cascade, (0, 20), np.zeros(20), args=(0.3 * x,), t_eval=np.linspace(0, 20, 50), **_TIGHT)


def _oscillators(solve_ivp: Solve, x: float) -> Any:
    omega = np.linspace(0.5, 1.5, 10)

    def kuramoto(t: float, theta: Any) -> Any:
        return [omega[i] + 0.08 * x * sum(np.sin(theta[j] - theta[i]) for j in range(10)) for i in range(10)]

    return solve_ivp(kuramoto, (0, 50), np.arange(10.0), t_eval=np.linspace(0, 50, 100), **_TIGHT)


_DAYS = np.arange(0, 201.0, 10)
_CONTACTS = CubicSpline(_DAYS, 0.25 + 0.1 * np.cos(_DAYS / 17))


def _epidemic(solve_ivp: Solve, x: float) -> Any:
    def seir(t: float, y: Any) -> Any:
        new = x * _CONTACTS(t) * y[0] * y[2]
        return [-new, new - y[1] / 4, y[1] / 4 - y[2] / 7, y[2] / 7]

    return solve_ivp(seir, (0, 200), [0.999, 0, 0.001, 0], t_eval=_DAYS, **_TIGHT)


def _ball(solve_ivp: Solve, x: float) -> Any:
    spin, gravity = np.array([0, 0.2 * x, 0.05]), np.array([0, 0, -9.81])

    def flight(t: float, y: Any) -> Any:
        v = y[3:]
        return np.concatenate([v, gravity - 0.005 * np.linalg.norm(v) * v + np.cross(spin, v)])

    return solve_ivp(flight, (0, 5), [0, 0, 0, 40, 0, 30], t_eval=np.linspace(0, 5, 50), **_TIGHT)


_SCRIPTS: dict[str, Script] = {
    "Four bodies, by loops and norms": _bodies,
    "Twenty tanks in a loop": _tanks,
    "Ten coupled phases, by `sum`": _oscillators,
    "An epidemic driven by a spline": _epidemic,
    "A spinning ball": _ball,
}


def _controlled(odeint: Any) -> Any:
    """A pendulum follows a moving target, with a new torque for each of 2,000 short solves."""

    def plant(x: Any, t: float, torque: float) -> Any:
        return [x[1], torque - 0.1 * x[1] - 9.81 * np.sin(x[0])]

    x = np.array([1.0, 0.0])
    for t in 0.05 * np.arange(2000):
        x = odeint(plant, x, [t, t + 0.05], args=(20 * (np.sin(t) - x[0]) - 5 * x[1],))[-1]
    return x


def _by_solve_ivp(plant: Any, y0: Any, ts: Any, args: Any) -> Any:
    options = {"args": args, "rtol": 1.49e-8, "atol": 1.49e-8}
    return scipy.integrate.solve_ivp(lambda t, y, *x: plant(y, t, *x), ts, y0, **options).y.T


def _short_calls() -> Iterator[Row]:
    solvers = {"ours": odesolve.odeint, "odeint": scipy.integrate.odeint, "solve_ivp": _by_solve_ivp}
    np.testing.assert_allclose(_controlled(solvers["ours"]), _controlled(solvers["odeint"]), 1e-5)
    ours, *theirs = race({name: functools.partial(_controlled, x) for name, x in solvers.items()}, 3, 1).values()
    for name, seconds, target in zip(list(solvers)[1:], theirs, (0.3, 3), strict=True):
        yield versus(f"2,000 short `odeint` calls, against SciPy's `{name}`", ours, seconds, target)


def _one_time() -> Row:
    def calls(library: Any) -> Any:
        sol = library.solve_ivp(lambda t, y: [y[1], -y[0]], (0, 10), [1, 0], dense_output=True, **_TIGHT).sol
        return lambda: sum(sol(i / 100)[0] for i in range(1000))

    ours, theirs = race({"ours": calls(odesolve), "theirs": calls(scipy.integrate)}, 1).values()
    return versus("`sol(t)` at one time", ours / 1000, theirs / 1000, 1)


def heat(size: int) -> Any:
    def diffusion(t: float, u: Any) -> Any:
        change = np.zeros_like(u)
        change[1:-1] = (u[2:] - 2 * u[1:-1] + u[:-2]) * (size - 1) ** 2
        return change

    u0 = np.sin(np.pi * np.linspace(0, 1, size))
    u = odesolve.solve_ivp(diffusion, (0, 0.1), u0, t_eval=[0.1]).y[:, 0]
    np.testing.assert_allclose(u, u0 * np.exp(-0.1 * np.pi**2), atol=3e-3)


def everyday() -> Iterator[Row]:
    both = list(map(solve_ivp_of, ("odesolve", "scipy.integrate")))
    rows = [raced(name, script, *both) for name, script in _SCRIPTS.items()]
    median = statistics.median(x.speedup or 0 for x in rows)
    yield from [
        *rows,
        Row("Median of those with loops, norms and splines", times(median), "≥ 15×", median < 15, median),
    ]
    yield from _short_calls()
    yield _one_time()
    sizes = race({str(n): functools.partial(heat, n) for n in (10**4, 10**5)}, 3, 1).values()
    yield growth("The heat equation by the default method, from 10,000 to 100,000 states", *sizes, about=12.5)
