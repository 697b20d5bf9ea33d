"""Batches under plain `vmap`, on one core unless a row says otherwise, and `ensemble`."""

import functools
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate

import odesolve

from . import workloads as work
from .bare_loop import bare_lanes, lorenz_in_c
from .compare import LIBRARIES, compiled
from .published import ROBER
from .stiff import matched
from .timing import Row, growth, one_core, race, versus
from .workloads import Workload

_CHECKED = 32


def varied(x: Any, members: int, spread: float) -> Any:
    return jnp.asarray(np.asarray(x) * np.exp(np.random.default_rng(0).uniform(-spread, spread, (members, len(x)))))


def batch_of(member: Workload, x: Any) -> Workload:
    return Workload(lambda lib, x: jax.vmap(functools.partial(member.run, lib))(x), x, jax.vmap(member.reference))


def checked_race(batch: Workload, **others: Callable[[], Any]) -> list[float]:
    """The first members' answers must be right, and our median error within half a digit of each peer's."""
    calls = {name: compiled(batch, lib) for name, lib in LIBRARIES.items()} | others
    exact = np.reshape(batch.reference(batch.x[:_CHECKED]), (_CHECKED, -1))
    errors = {
        name: abs(np.reshape(call()[:_CHECKED], exact.shape) - exact).max(axis=1) / abs(exact).max(axis=1)
        for name, call in calls.items()
    }
    medians = {name: np.median(x) for name, x in errors.items()}
    if not (np.max(list(errors.values())) < 1e-3 and medians["odesolve"] <= 10**0.5 * min(medians.values())):
        raise SystemExit(f"The answers are wrong, or not equally accurate. Median relative errors: {medians}")
    with one_core():
        return list(race(calls, burst=2).values())


def _lorenz() -> Iterator[Row]:
    starts = varied(np.ones(3), 4096, 1)
    lanes = functools.partial(jax.jit(lambda y0s: bare_lanes(work.lorenz_field, 10, y0s, 1e-8)), starts)
    in_c = lorenz_in_c(10, np.asarray(starts), 1e-8)
    ours, theirs, bare, c = checked_race(batch_of(work.lorenz(10), starts), bare=lanes, c=in_c)
    yield versus("4,096 Lorenz to t = 10", ours, theirs, 35)
    both_cores = race({"": compiled(batch_of(work.lorenz(10), starts), odesolve)})[""]
    yield versus("4,096 Lorenz on 2 cores, against 1", both_cores, ours, 1.7)._replace(speedup=None)
    yield versus("4,096 Lorenz, against the bare loop in 32 lanes", ours, bare, 1)
    yield versus("4,096 Lorenz, against a scalar loop in C", ours, c)
    yield versus("4,096 Lorenz with 100 save times", *checked_race(batch_of(work.saved_lorenz(100), starts)), 7)


def _stragglers() -> Row:
    """Oscillators whose steps are in proportion to their frequency."""

    def run(lib: Any, rate: Any) -> Any:
        def field(t: Any, y: Any, rate: Any) -> Any:
            return rate * jnp.stack([y[1], -y[0]])

        return work.solve(lib, field, 5, jnp.array([0.0, 1]), rate, 1e-8)[0]

    rates = jnp.asarray(np.random.default_rng(0).permutation(np.where(np.arange(4000) % 100, 1.0, 50)))
    member = Workload(run, None, lambda rate: jnp.stack([jnp.sin(5 * rate), jnp.cos(5 * rate)]))
    return versus("4,000 oscillators, 1 in 100 with 50× the steps", *checked_race(batch_of(member, rates)), 20)


def rober(members: int, target: float | None = None) -> Row:
    rates = varied(ROBER.args, members, 0.5)

    def with_scipy(rates: np.ndarray) -> np.ndarray:
        field, options = jax.jit(ROBER.f), {"rtol": 1e-10, "atol": 1e-10 * ROBER.atol_over_rtol, "args": (rates,)}
        return scipy.integrate.solve_ivp(field, (0, ROBER.t1), ROBER.y0, "Radau", **options).y[:, -1]

    exact, calls = np.array([with_scipy(x) for x in rates[:8]]), {}

    def score(ys: Any) -> float:
        return -np.log10(np.max(abs(ys[:8] - exact) / (ROBER.atol_over_rtol + abs(exact))))

    for (name, lib), method in zip(LIBRARIES.items(), ("Rodas5P", "Kvaerno5"), strict=True):
        solve = jax.jit(jax.vmap(functools.partial(work.published_solve, lib, method, ROBER, ROBER.y0), (0, None)))
        tolerance = matched(functools.partial(solve, rates[:8]), score, 6, True).args[-1]  # type: ignore[attr-defined]
        calls[name] = functools.partial(solve, rates, tolerance)
    with one_core():
        ours, theirs = race(calls, burst=2).values()
    return versus(f"{members:,} `rober` at 6 digits, Rodas5P against Kvaerno5", ours, theirs, target)


def batches() -> Iterator[Row]:
    yield from _lorenz()
    for saves in (20, 1000):
        member = work.gradient(work.lotka_volterra(saves=saves))
        both = checked_race(batch_of(member, varied(member.x, 512, 0.2)))
        yield versus(f"512 Lotka–Volterra gradients, {saves:,} save times", *both, 10 if saves == 20 else 5)
    yield rober(1024, 30)
    yield _stragglers()


def ensemble() -> Iterator[Row]:
    done = subprocess.run([sys.executable, "-m", "benchmarks.ensemble"], stdout=subprocess.PIPE, check=True)
    one, two, million, peak = map(float, done.stdout.split())
    yield versus("100,000 members on 2 cores, against 1", two, one, 1.6)._replace(speedup=None)
    yield growth("From 100,000 members to 1,000,000", two, million)
    yield Row("Their process's peak memory", f"{peak / 1e9:.2f} GB", "< 2 GB", peak >= 2e9)
