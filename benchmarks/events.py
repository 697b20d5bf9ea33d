"""Events, and the continuous adjoint."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax import Array, lax

import odesolve

from . import workloads as work
from .compare import LIBRARIES, against_diffrax, check, compiled
from .timing import Row, costing, race, versus
from .workloads import Workload

_BOUNCES, _NEWTON = 100, optx.Newton(1e-9, 1e-9)


def _watched_lorenz(t1: float) -> Workload:
    def run(lib: Any, y0: Array) -> Array:
        event = lib.Event(lambda t, y, args, **_: y[2] - 100, _NEWTON)
        return work.solve(lib, work.lorenz_field, t1, y0, None, 1e-8, max_steps=100_000, event=event)[0]

    return Workload(run, jnp.ones(3), work.lorenz(t1).reference)


def _ball() -> Workload:
    """The time of the last bounce, from the height of the drop and the restitution."""

    def solve(lib: Any, t0: Any, y0: Array, event: Any) -> Any:
        term, controller = lib.ODETerm(lambda t, y, args: jnp.stack([y[1], -10])), lib.PIDController(1e-8, 1e-8)
        t1 = 174.5 if lib is odesolve else 200  # Just after the last bounce; a restart stops at its own.
        return lib.diffeqsolve(term, lib.Tsit5(), t0, t1, None, y0, stepsize_controller=controller, event=event)

    def height(t: Any, y: Array, args: None, **_: Any) -> Array:
        return y[0]

    def run(lib: Any, p: Array) -> Array:
        y0, flip = jnp.stack([p[0], 0]), jnp.stack([1, -p[1]])
        if lib is odesolve:
            event = lib.Event(height, effect=lambda t, y, args: flip * y, max_events=_BOUNCES + 1)
            return solve(lib, 0, y0, event).event_ts[_BOUNCES - 1]

        def restart(start: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            sol = solve(lib, *start, lib.Event(height, optx.Bisection(1e-9, 1e-9), False))
            return (sol.ts[0], flip * sol.ys[0]), None

        return lax.scan(restart, (jnp.zeros(()), y0), length=_BOUNCES)[0][0]

    def exact(p: Array) -> Array:
        return jnp.sqrt(p[0] / 5) * (1 + 2 * jnp.sum(p[1] ** np.arange(1, _BOUNCES)))

    return Workload(run, jnp.array([5.0, 0.9973]), exact)


def events() -> Iterator[Row]:
    short = _watched_lorenz(10)
    check({name: compiled(short, lib) for name, lib in LIBRARIES.items()}, short.reference(short.x))
    calls = {name: compiled(_watched_lorenz(100), lib) for name, lib in LIBRARIES.items()}
    ours, theirs, plain = race(calls | {"plain": compiled(work.lorenz(), odesolve)}).values()
    yield costing("Lorenz with a condition that never fires, against none", ours, plain, 1.5)
    yield versus("Lorenz with a condition that never fires", ours, theirs, 2)
    yield against_diffrax("100 bounces and their gradient, against restarts in a `scan`", work.gradient(_ball()), 5)


def backsolve() -> Iterator[Row]:
    def backwards(make: Any, *arguments: Any, **options: Any) -> Workload:
        def run(lib: Any, x: Any) -> Any:
            return make(*arguments, **options, adjoint=lib.BacksolveAdjoint()).run(lib, x)

        plain = make(*arguments, **options)
        return work.gradient(Workload(run, plain.x, plain.reference))

    yield against_diffrax("Backsolve: Lotka–Volterra, 10 save times", backwards(work.lotka_volterra, saves=10), 1)
    yield against_diffrax("Backsolve: neural ODE, width 32", backwards(work.neural_ode, 32), 1)
    yield against_diffrax("Backsolve: width 64, 64 in one state", backwards(work.neural_ode, 64, 64, one_solve=True), 1)
