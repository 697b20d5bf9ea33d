"""The native back end against XLA on problems of growing size, which shows where `"auto"` should change over."""

from collections.abc import Iterator

import odesolve

from . import workloads as work
from .compare import compiled
from .timing import Row, race, versus


def backends() -> Iterator[Row]:
    for name, workload in {
        **{f"{2 * n:,} states of oscillators": work.oscillators(n) for n in (30, 1000, 8000, 50_000)},
        **{f"Neural ODE gradient at width {n}": work.gradient(work.neural_ode(n)) for n in (64, 128)},
    }.items():
        calls = {}
        for backend in ("native", "xla"):
            with odesolve.backend(backend):
                calls[backend] = compiled(workload, odesolve).func.lower(workload.x).compile()  # type: ignore[attr-defined]
        times = race({backend: lambda call=call, x=workload.x: call(x) for backend, call in calls.items()}, 2)  # type: ignore[misc]
        yield versus(name, *times.values())._replace(speedup=None)
