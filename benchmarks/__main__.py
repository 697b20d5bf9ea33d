"""Print the tables of docs/benchmarks.md. Name sections to run only those."""

import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import odesolve

from . import batches, events, stiff
from . import workloads as work
from .bare_loop import bare_tsit5
from .compare import LIBRARIES, against_diffrax, check, compiled
from .timing import VERSUS, Row, duration, first_calls, race, verdict, versus
from .workloads import Workload, gradient


def _lorenz() -> Iterator[Row]:
    def calls(t1: float) -> dict[str, Callable[[], Any]]:
        workload = work.lorenz(t1)
        bare = jax.jit(lambda y0: bare_tsit5(work.lorenz_field, t1, y0, 1e-8))
        return {name: compiled(workload, lib) for name, lib in LIBRARIES.items()} | {"bare": lambda: bare(workload.x)}

    check(calls(10), work.lorenz(10).reference(jnp.ones(3)))  # By t = 100, chaos has erased every digit.
    times = race(calls(100))
    yield versus("Lorenz, against the bare loop", times["odesolve"], times["bare"], 0.8)
    yield versus("Lorenz", times["odesolve"], times["diffrax"], 2.4)


def speed() -> Iterator[Row]:
    yield VERSUS
    yield from _lorenz()
    for name, workload, target in [
        ("Lotka–Volterra", work.lotka_volterra(), 2),
        ("Lotka–Volterra gradient", gradient(work.lotka_volterra()), 4),
        ("Pleiades", work.pleiades(), 1.7),
        ("Neural gradient, width 32", gradient(work.neural_ode(32)), 1.8),
        ("Neural gradient, width 64, `vmap` of 64", gradient(work.neural_ode(64, 64)), 1.1),
        ("Neural gradient, width 64, 64 in one state", gradient(work.neural_ode(64, 64, one_solve=True)), 1.1),
    ]:
        yield against_diffrax(name, workload, target)


def first() -> Iterator[Row]:
    yield VERSUS
    for name in work.FIRST_CALLS:
        yield versus(f"First call: {name.replace('_', ' ')}", *first_calls([(lib, name) for lib in LIBRARIES]), 2)


def _decay(t: Any, y: Any, args: None) -> Any:
    return -y


def eager() -> Iterator[Row]:
    """The solve is a few steps on one state, so its time is all overhead. Its arguments are built beforehand."""

    def call(lib: Any) -> Callable[[], Any]:
        arguments = lib.ODETerm(_decay), lib.Tsit5(), 0, 0.1, None, jnp.ones(())
        controller = lib.PIDController(rtol=1e-6, atol=1e-6)
        return lambda: lib.diffeqsolve(*arguments, stepsize_controller=controller).ys

    calls = {name: call(lib) for name, lib in LIBRARIES.items()}
    check(calls, np.exp([-0.1]))
    yield VERSUS
    yield versus("A repeated call outside `jit`", *race(calls).values(), 2)


def scaling() -> Iterator[Row]:
    def long_run(t1: float) -> Workload:
        return work.lotka_volterra(t1, 2, max_steps=10**6)

    yield "Ten times the", "Smaller", "Larger", "Growth", "Target", ""
    for name, make, size in [
        ("steps (from 2,000)", long_run, 100),
        ("steps, gradient (from 20,000)", lambda t1: gradient(long_run(t1)), 1000),
        ("states (from 20,000)", work.oscillators, 10_000),
        ("save times (from 10,000)", lambda n: work.lotka_volterra(saves=n), 10_000),
        ("save times, gradient (from 10,000)", lambda n: gradient(work.lotka_volterra(saves=n)), 10_000),
    ]:
        small, large = race({str(n): compiled(make(n), odesolve) for n in (size, 10 * size)}).values()
        yield (
            name,
            duration(small),
            duration(large),
            f"{large / small:.1f}×",
            "about 10×",
            verdict(large < 12 * small),
        )

    def memory(max_steps: int) -> float:
        loss = jax.grad(lambda y0: work.solve(odesolve, _decay, 1, y0, None, 1e-8, max_steps=max_steps).sum())
        return jax.jit(loss).lower(jnp.ones(10_000)).compile().memory_analysis().temp_size_in_bytes / 2**20  # type: ignore[union-attr]

    small, large = memory(10**5), memory(10**6)
    growth = large / small
    yield (
        "`max_steps`, gradient memory",
        f"{small:.0f} MiB",
        f"{large:.0f} MiB",
        f"{growth:.1f}×",
        "about √10×",
        verdict(growth < 3.6),
    )


_SECTIONS = (
    speed,
    first,
    eager,
    scaling,
    events.events,
    events.backsolve,
    batches.batches,
    batches.ensemble,
    stiff.precision,
    stiff.stiff,
    stiff.brusselator,
    stiff.banded,
    stiff.stiff_first,
)


def main(names: list[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    sections = {section.__name__: section for section in _SECTIONS}
    if unknown := set(names) - set(sections):
        raise SystemExit(f"Unknown sections {sorted(unknown)}. Choose from {list(sections)}.")
    print(f"JAX {jax.__version__}, Diffrax {diffrax.__version__}, Python {platform.python_version()}")
    for name in names or sections:
        print()
        for i, row in enumerate(sections[name]()):
            print("| " + " | ".join(row) + " |" + ("\n|" + "---|" * len(row)) * (i == 0), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
