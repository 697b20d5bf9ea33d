"""SDEs with a Brownian tree, and neural controlled equations."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from . import workloads as work
from .compare import LIBRARIES, against_diffrax, compiled
from .timing import Row, first_calls, race, versus

_PATHS = 4096
_NAMES = {"Euler": "Euler–Maruyama", "ShARK": "ShARK"}


def paths(method: str, count: int, target: float | None = None) -> Row:
    """The libraries draw other samples, so the answers are checked by their law: to five standard errors."""
    member, keys = work.sde(method), jax.random.split(jax.random.key(0), count)
    calls = {
        name: functools.partial(jax.jit(jax.vmap(functools.partial(member.run, lib))), keys)
        for name, lib in LIBRARIES.items()
    }
    mean, deviation = member.reference(None)
    for call in calls.values():
        scores: Any = (np.asarray(call()) - mean) / deviation
        np.testing.assert_array_less([abs(scores.mean()), abs(scores.var() - 1) / 2**0.5], 5 / count**0.5)
    return versus(f"{_NAMES[method]}, {count:,} paths under `vmap`", *race(calls, burst=1).values(), target)


def driven() -> Iterator[Row]:
    for method, name in _NAMES.items():
        yield paths(method, _PATHS, 3)
        for size, label in (((), "1 path"), ((32,), "1 path with 32 components")):
            calls = {library: compiled(work.sde(method, size), lib) for library, lib in LIBRARIES.items()}
            yield versus(f"{name}, {label}", *race(calls).values(), 2)
    for adaptive, label in ((False, "steps between the observations"), (True, "adaptive steps")):
        yield against_diffrax(f"Neural CDE gradient, {label}", work.gradient(work.neural_cde(adaptive)), 1.2)


def first() -> Iterator[Row]:
    for name in work.DRIVEN_FIRST_CALLS:
        yield versus(f"First call: {name}", *first_calls([(lib, name) for lib in LIBRARIES]))
