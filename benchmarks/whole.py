"""Whole SciPy scripts as processes, from their first import to their last line, beside the same with SciPy."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np

from .timing import Row, times, versus

_HEAD = """
import sys
import numpy as np
from {library} import odeint, solve_ivp
x = float(sys.argv[1])
"""
# Each makes two solves, and prints a number from each.
_SCRIPTS = {
    "An epidemic and a pendulum, by `solve_ivp`": """
def sir(t, y, beta):
    return [-beta * y[0] * y[1], beta * y[0] * y[1] - 0.1 * y[1], 0.1 * y[1]]
def pendulum(t, y):
    return [y[1], -0.25 * x * y[1] - 5 * np.sin(y[0])]
a = solve_ivp(sir, (0, 160), [0.999, 0.001, 0], args=(0.3 * x,), t_eval=np.linspace(0, 160, 161), rtol=1e-6)
b = solve_ivp(pendulum, (0, 10), [2, 0], dense_output=True, rtol=1e-6)
print(a.y[1].max(), b.sol(5.0)[0])
""",
    "Predators and a driven tank, by `odeint`": """
def predators(y, t):
    return [x * y[0] - y[0] * y[1], y[0] * y[1] - 3 * y[1]]
def tank(y, t, inflow):
    return (inflow if t < 3 else 0.2) - np.sqrt(y)
t = np.linspace(0, 10, 200)
print(odeint(predators, [10, 5], t)[-1, 0], odeint(tank, 1, t, args=(2 * x,))[-1, 0])
""",
    "Two stiff solves, by BDF and by `odeint`": """
def kinetics(t, y):
    fast = 1e4 * y[1] * y[2] - 0.04 * x * y[0]
    return [fast, -fast - 3e7 * y[1] ** 2, 3e7 * y[1] ** 2]
def relaxation(y, t):
    return [y[1], 1000 * x * (1 - y[0] ** 2) * y[1] - y[0]]
a = solve_ivp(kinetics, (0, 1e5), [1, 0, 0], "BDF", rtol=1e-6, atol=1e-10)
print(a.y[0, -1], odeint(relaxation, [2, 0], np.linspace(0, 1000, 1001), mxstep=5000)[-1, 0])
""",
}


def _run(library: str, script: str, x: float, cache: str) -> tuple[float, np.ndarray]:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", _HEAD.format(library=library) + script, str(x)]
    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment | {"ODESOLVE_CACHE": cache})
    return time.perf_counter() - start, np.array(done.stdout.split(), float)


def _times(script: str, x: float) -> list[float]:
    """With an empty cache, then again with a new number, and with SciPy."""
    with tempfile.TemporaryDirectory() as cache:
        runs = ("odesolve", x), ("odesolve", x + 0.01), ("scipy.integrate", x + 0.01)
        seconds, answers = zip(*(_run(library, script, number, cache) for library, number in runs), strict=True)
    np.testing.assert_allclose(answers[1], answers[2], 1e-3)
    return list(seconds)


def whole() -> Iterator[Row]:
    best = {name: np.min([_times(x, 1 + i / 50) for i in range(4)], 0).tolist() for name, x in _SCRIPTS.items()}
    for title, target, place in ("Run again", 1, 1), ("With an empty cache", 0.3, 0):
        rows = [versus(f"{title}: {name}", x[place], x[2], target) for name, x in best.items()]
        median = statistics.median(x.speedup or 0 for x in rows)
        yield from [*rows, Row(f"{title}: the median", times(median), speedup=median)]
