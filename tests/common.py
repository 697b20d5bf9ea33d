"""What many tests share. Functions live here so that their compiled solves are shared too."""

import gc
import itertools
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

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


STIFF_METHODS = [
    (ode.Rosenbrock23(), 2, 2),
    (ode.Rodas4(), 4, 3),
    (ode.Rodas4P(), 4, 3),
    (ode.Rodas5P(), 5, 4),
    (ode.Radau5(), 5, 3),
    (ode.ImplicitEuler(), 1, 1),
    (ode.TRBDF2(), 2, 2),
    (ode.Kvaerno3(), 3, 3),
    (ode.Kvaerno4(), 4, 3),
    (ode.Kvaerno5(), 5, 3),
    (ode.Sil3(), 2, 2),
    (ode.KenCarp3(), 3, 2),
    (ode.KenCarp4(), 4, 3),
    (ode.KenCarp5(), 5, 3),
]


# One method of each adaptive family.
FAMILIES = (
    ode.Tsit5(),
    ode.Rodas5P(),
    ode.Radau5(),
    ode.BDF(),
    ode.Kvaerno5(),
    ode.AutoSwitch(),
)


def each(*solvers, quick=()):
    """Parametrise `solver`. Only those named in `quick` run in `make test`."""
    marked = [pytest.param(x, marks=() if name_of(x) in quick else pytest.mark.slow) for x in solvers]
    return pytest.mark.parametrize("solver", marked, ids=name_of)


def paired(quick=1, **axes):
    """Parametrise over each value of each axis, and not over their product: a shorter axis starts over.

    The first `quick` cases run in `make test`.
    """
    rows = itertools.islice(zip(*map(itertools.cycle, axes.values()), strict=True), max(map(len, axes.values())))
    cases = [pytest.param(*row, marks=() if i < quick else pytest.mark.slow) for i, row in enumerate(rows)]
    return pytest.mark.parametrize(list(axes), cases, ids=name_of)


def terms_for(solver, field, **options):
    """An implicit–explicit solver gets a sliver of the field as its explicit term."""
    if not isinstance(getattr(solver, "tableau", None), ode.MultiButcherTableau):
        return ode.ODETerm(field, **options)

    def part(weight):
        return lambda *arguments: jax.tree.map(lambda x: weight * x, field(*arguments))

    return ode.MultiTerm(ode.ODETerm(part(1e-3)), ode.ODETerm(part(1 - 1e-3), **options))


def name_of(value):
    if isinstance(value, ode.HalfSolver):
        return f"Half{name_of(value.solver)}"
    return type(value).__name__ if isinstance(value, ode.AbstractSolver) else None


def decay(t, y, rate):
    return -rate * y


def spiral(t, y, args):
    """Nonlinear, coupled and not autonomous."""
    radius = y[0] ** 2 + y[1] ** 2
    return jnp.array([-y[1], y[0]]) * (1 + t) * radius + y * (1 - radius) / 4


def spiral_solution(t):
    angle = t + t**2 / 2
    return jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=-1)


def leading_power(errors_on_circle, noise=1e-11):
    """The lowest power of h in an error's Taylor series, whose terms are the Fourier modes on a circle of h."""
    terms = np.linalg.norm(np.fft.fft(errors_on_circle, axis=0), axis=1) / len(errors_on_circle)
    return np.argmax(terms > noise)


def solve(field, t0, t1, y0, args=None, *, solver=ode.Tsit5(), dt0=None, controller=TIGHT, **options):
    term = field if isinstance(field, ode.AbstractTerm) else terms_for(solver, field)
    return ode.diffeqsolve(term, solver, t0, t1, dt0, y0, args, stepsize_controller=controller, **options)


def close(got, expected, tolerance=1e-7, atol=None):
    """Within `tolerance`, relatively or absolutely. The default suits a solve at `TIGHT`."""
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance if atol is None else atol, equal_nan=False)


def reached(solution):
    """The saved times that are not padding."""
    ts = np.asarray(solution.ts)
    return ts[np.isfinite(ts)]


needs_sound_shard_map = pytest.mark.skipif(
    jax.__version_info__[:2] == (0, 11), reason="This jaxlib crashes on an empty operand of `shard_map`."
)


def two_devices():
    return jax.devices()[:2] if jax.device_count() > 1 else jax.devices("cpu")[:2]


def mesh_of_two(name="members", axis_type=jax.sharding.AxisType.Auto):
    return jax.make_mesh((2,), (name,), (axis_type,), devices=two_devices())


def run_in_child(code, timeout=120):
    """Run `code` in a fresh process, for checks that could hang, abort, or need JAX's default settings."""
    done = subprocess.run(
        [sys.executable, "-c", f"import gc; gc.set_threshold{gc.get_threshold()}\n{textwrap.dedent(code)}"],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=Path(__file__).parents[1],
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
