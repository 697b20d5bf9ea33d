"""The first call of a field that is written one element at a time, against the same as array code.

Run as a module, it prints the seconds of one first call.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import odesolve

from . import models
from .timing import Row, costing, duration, first_calls

_SIDE = 20


def _line_by_loop(t: float, u: Any) -> Any:
    change = np.zeros(len(u))
    for i in range(1, len(u) - 1):
        change[i] = 40 * (u[i - 1] - 2 * u[i] + u[i + 1]) + u[i] * (1 - u[i])
    return change


def _line_by_slices(t: float, u: Any) -> Any:
    change = np.zeros(len(u))
    change[1:-1] = 40 * (u[:-2] - 2 * u[1:-1] + u[2:]) + u[1:-1] * (1 - u[1:-1])
    return change


def _square_by_loop(t: float, y: Any) -> Any:
    u, change = y.reshape(_SIDE, _SIDE), np.zeros((_SIDE, _SIDE))
    for i in range(1, _SIDE - 1):
        for j in range(1, _SIDE - 1):
            around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
            change[i, j] = 40 * (around - 4 * u[i, j]) + u[i, j] * (1 - u[i, j])
    return change.ravel()


def _square_by_slices(t: float, y: Any) -> Any:
    u, change = y.reshape(_SIDE, _SIDE), np.zeros((_SIDE, _SIDE))
    around, inner = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:], u[1:-1, 1:-1]
    change[1:-1, 1:-1] = 40 * (around - 4 * inner) + inner * (1 - inner)
    return change.ravel()


_GRIDS = {
    "A loop over 200 nodes": (200, _line_by_loop, _line_by_slices),
    "Two loops over 20 × 20": (_SIDE**2, _square_by_loop, _square_by_slices),
}


def _first_call(way: str, name: str) -> Callable[[], Any]:
    if name in _GRIDS:
        size, *fields = _GRIDS[name]
        return lambda: odesolve.solve_ivp(fields[way == "array"], (0, 5), np.random.default_rng(0).random(size))
    from .petab import Experiment

    (folder,) = Path(os.environ["PETAB_MODELS"]).glob(f"{name}_*")
    experiment = Experiment(folder, as_arrays=way == "array")
    theta, loss = jax.numpy.asarray(experiment.nominal), lambda x: models.loss(experiment, "BDF", x, 1e-8)[0]
    return lambda: jax.jit(jax.grad(loss) if way == "gradient" else loss)(theta).block_until_ready()


def scalar_code() -> Iterator[Row]:
    for name in (*_GRIDS, "Chen"):
        seconds = first_calls([("scalar", name), ("array", name)], "scalar_code")
        yield costing(f"First call, against array code: {name}", *seconds, 2)
    seconds = first_calls([("gradient", name) for name in models.NAMES[:-1]], "scalar_code")
    yield Row(
        "First gradient of the other published models, by BDF", f"{duration(min(seconds))} to {duration(max(seconds))}"
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    call, start = _first_call(*sys.argv[1:]), time.perf_counter()
    call()
    print(time.perf_counter() - start)
