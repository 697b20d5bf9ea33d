"""Single non-stiff solves and their gradients: their speed, first calls and scaling."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import odesolve

from . import workloads as work
from .bare_loop import bare_tsit5
from .compare import LIBRARIES, against_diffrax, check, compiled
from .timing import Row, first_calls, growth, race, versus
from .workloads import Workload, gradient


def _lorenz() -> Iterator[Row]:
    def calls(t1: float) -> dict[str, Callable[[], Any]]:
        workload = work.lorenz(t1)
        bare = jax.jit(lambda y0: bare_tsit5(work.lorenz_field, t1, y0, 1e-8))
        return {name: compiled(workload, lib) for name, lib in LIBRARIES.items()} | {"bare": lambda: bare(workload.x)}

    check(calls(10), work.lorenz(10).reference(jnp.ones(3)))  # By t = 100, chaos has erased every digit.
    times = race(calls(100))
    yield versus("Lorenz to t = 100", times["odesolve"], times["diffrax"], 3.5)
    yield versus("Lorenz, against a bare loop with no features", times["odesolve"], times["bare"], 0.8)


def speed() -> Iterator[Row]:
    yield from _lorenz()
    for name, workload, target in [
        ("Lotka–Volterra, dict state, 1,000 save times", work.lotka_volterra(), 3),
        ("Lotka–Volterra gradient", gradient(work.lotka_volterra()), 7),
        ("Pleiades at 1e-10", work.pleiades(), 1.8),
        ("Neural ODE gradient, width 32", gradient(work.neural_ode(32)), 1.8),
        ("Neural ODE gradient, width 64, `vmap` of 64", gradient(work.neural_ode(64, 64)), 1.1),
        ("Neural ODE gradient, width 64, 64 in one state", gradient(work.neural_ode(64, 64, one_solve=True)), 1.1),
    ]:
        yield against_diffrax(name, workload, target)
    yield _eager()


def first() -> Iterator[Row]:
    for name in work.FIRST_CALLS:
        yield versus(f"First call: {name}", *first_calls([(lib, name) for lib in LIBRARIES]), 2.5)


def _decay(t: Any, y: Any, args: None) -> Any:
    return -y


def _eager() -> Row:
    """The solve is a few steps on one state, so its time is all overhead. Its arguments are built beforehand."""

    def call(lib: Any) -> Callable[[], Any]:
        arguments = lib.ODETerm(_decay), lib.Tsit5(), 0, 0.1, None, jnp.ones(())
        controller = lib.PIDController(rtol=1e-6, atol=1e-6)
        return lambda: lib.diffeqsolve(*arguments, stepsize_controller=controller).ys

    calls = {name: call(lib) for name, lib in LIBRARIES.items()}
    check(calls, np.exp([-0.1]))
    return versus("A repeated call outside `jit`", *race(calls).values(), 2)


def scaling() -> Iterator[Row]:
    def long_run(t1: float) -> Workload:
        return work.lotka_volterra(t1, 2, max_steps=10**6)

    for name, make, size in [
        ("Steps, from 2,000", long_run, 100),
        ("Steps of a gradient, from 20,000", lambda t1: gradient(long_run(t1)), 1000),
        ("States, from 20,000", work.oscillators, 10_000),
        ("Save times, from 10,000", lambda n: work.lotka_volterra(saves=n), 10_000),
        ("Save times of a gradient, from 10,000", lambda n: gradient(work.lotka_volterra(saves=n)), 10_000),
    ]:
        small, large = race({str(n): compiled(make(n), odesolve) for n in (size, 10 * size)}).values()
        yield growth(name, small, large)

    def memory(max_steps: int) -> float:
        loss = jax.grad(lambda y0: work.solve(odesolve, _decay, 1, y0, None, 1e-8, max_steps=max_steps).sum())
        return jax.jit(loss).lower(jnp.ones(10_000)).compile().memory_analysis().temp_size_in_bytes / 2**20  # type: ignore[union-attr]

    name = "`max_steps`, from 100,000: the memory of a gradient of 10,000 states"
    yield growth(name, memory(10**5), memory(10**6), "{:.0f} MiB".format, 10**0.5)
