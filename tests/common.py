"""What many tests share. Functions live here so that their compiled solves are shared too."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import odesolve as ode

TIGHT = ode.PIDController(rtol=1e-9, atol=1e-9)

# Each method, its order, and the order of its dense output.
METHODS = [
    (ode.Euler(), 1, 1),
    (ode.Heun(), 2, 2),
    (ode.Midpoint(), 2, 2),
    (ode.Ralston(), 2, 2),
    (ode.SSPRK33(), 3, 2),
    (ode.Bosh3(), 3, 3),
    (ode.Dopri5(), 5, 4),
    (ode.Tsit5(), 5, 4),
    (ode.Vern7(), 7, 6),
    (ode.Dopri8(), 8, 5),
    (ode.DOP853(), 8, 7),
    (ode.Vern9(), 9, 9),
    (ode.HalfSolver(ode.Euler()), 1, 1),
    (ode.HalfSolver(ode.Bosh3()), 3, 3),
]


def name_of(value):
    if isinstance(value, ode.HalfSolver):
        return f"Half{name_of(value.solver)}"
    return type(value).__name__ if isinstance(value, ode.AbstractSolver) else None


def decay(t, y, rate):
    return -rate * y


def solve(field, t0, t1, y0, args=None, *, solver=ode.Tsit5(), dt0=None, controller=TIGHT, **options):
    term = ode.ODETerm(field)
    return ode.diffeqsolve(term, solver, t0, t1, dt0, y0, args, stepsize_controller=controller, **options)


def close(got, expected, tolerance=1e-7):
    """Within `tolerance`, relatively or absolutely. The default suits a solve at `TIGHT`."""
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def reached(solution):
    """The saved times that are not padding."""
    ts = np.asarray(solution.ts)
    return ts[np.isfinite(ts)]


def run_in_child(code, timeout=120):
    """Run `code` in a fresh process, for checks that could hang, abort, or need JAX's default settings."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=Path(__file__).parents[1],
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
