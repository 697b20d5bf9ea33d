"""What a progress meter adds to a solve."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import odesolve

from . import workloads as work
from .batches import batch_of, varied
from .compare import compiled
from .timing import Row, costing, race
from .workloads import Workload


def _lorenz(t1: float, meter: Any) -> Workload:
    def run(lib: Any, y0: Any) -> Any:
        return work.solve(lib, work.lorenz_field, t1, y0, None, 1e-8, max_steps=None, progress_meter=meter)[0]

    return Workload(run, jnp.ones(3), work.lorenz(t1).reference)


_WORKLOADS = {
    "Lorenz to t = 100": lambda meter: _lorenz(100, meter),
    "Lorenz to t = 30,000": lambda meter: _lorenz(30_000, meter),
    "4,096 Lorenz to t = 50": lambda meter: batch_of(_lorenz(50, meter), varied(jnp.ones(3), 4096, 1)),
    "a neural ODE gradient": lambda meter: work.gradient(work.neural_ode(128, 128, progress_meter=meter)),
}


def meters() -> Iterator[Row]:
    kinds = odesolve.NoProgressMeter, odesolve.TextProgressMeter, odesolve.TqdmProgressMeter
    for name, make in _WORKLOADS.items():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            found = race({kind.__name__: compiled(make(kind()), odesolve) for kind in kinds}, 8, burst=1)
            jax.effects_barrier()
        without = found.pop("NoProgressMeter")
        for kind, time in found.items():
            yield costing(f"`{kind}` on {name}", time, without, 1.1)
