"""Running a workload with both libraries, and checking the answers before the times."""

import functools
from collections.abc import Callable
from typing import Any

import diffrax
import jax
from jax.flatten_util import ravel_pytree

import odesolve

from .timing import Row, race, versus
from .workloads import Workload

LIBRARIES = {"odesolve": odesolve, "diffrax": diffrax}


def compiled(workload: Workload, lib: Any) -> Callable[[], Any]:
    return functools.partial(jax.jit(functools.partial(workload.run, lib)), workload.x)


def check(calls: dict[str, Callable[[], Any]], reference: Any) -> None:
    """Every answer must be right, and ours within half a digit of each peer's."""
    exact = ravel_pytree(reference)[0]
    errors = {
        name: float(abs(ravel_pytree(call())[0] - exact).max() / abs(exact).max()) for name, call in calls.items()
    }
    if not (max(errors.values()) < 1e-4 and errors["odesolve"] <= 10**0.5 * min(errors.values()) + 1e-12):
        raise SystemExit(f"The answers are wrong, or not equally accurate. Relative errors: {errors}")


def against_diffrax(name: str, workload: Workload, target: float | None = None) -> Row:
    calls = {library: compiled(workload, lib) for library, lib in LIBRARIES.items()}
    check(calls, workload.reference(workload.x))
    return versus(name, *race(calls).values(), target)
