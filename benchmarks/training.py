"""A whole step of training against Diffrax: its time, error control's share, and the first step's time and memory."""

import functools
import importlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from .networks import TASKS, Task, first_state, sampling, solver, training_step
from .timing import Row, duration, peak_memory, race, versus

_LIBRARIES = ("odesolve", "diffrax")


def _warmed(task: Task, step: Callable[..., Any]) -> tuple[Any, Any]:
    model, state = task.model, first_state(task)
    for _ in range(task.warm_up):
        model, state, _ = step(model, state, *task.data)
    return model, state


def _check(task: Task, model: Any, ours: Any, theirs: Any) -> None:
    """Our gradient is within half a digit of Diffrax's, as judged by Diffrax at a thousandth of the tolerance."""

    def gradient(lib: Any, rtol: float = 1e-3) -> np.ndarray:
        loss = functools.partial(task.loss, lib, solver(lib, rtol))
        return ravel_pytree(eqx.filter_jit(eqx.filter_grad(loss))(model, *task.data))[0]

    exact = gradient(theirs, 1e-6)
    errors = [np.linalg.norm(gradient(lib) - exact) / np.linalg.norm(exact) for lib in (ours, theirs)]
    assert errors[0] <= max(10**0.5 * errors[1], 1e-4), errors


def _under_plain_jit(step: Any, *arguments: Any) -> Callable[[], Any]:
    """Without the Python of `eqx.filter_jit`, which takes longer than a small solve."""
    arrays, rest = eqx.partition(arguments, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)

    def flat(*leaves: Any) -> Any:
        return jax.tree.leaves(eqx.filter(step(*eqx.combine(structure.unflatten(leaves), rest)), eqx.is_array))

    return functools.partial(jax.jit(flat), *leaves)


def _rows(name: str, task: Task, target: float) -> Iterator[Row]:
    ours, theirs = map(importlib.import_module, _LIBRARIES)
    uncontrolled = ours.RecursiveCheckpointAdjoint(control_sensitivities=False)
    steps = {"ours": training_step(task, ours), "theirs": training_step(task, theirs)}
    steps["uncontrolled"] = training_step(task, ours, adjoint=uncontrolled)
    arguments = (*_warmed(task, steps["theirs"]), *task.data)
    _check(task, arguments[0], ours, theirs)
    times = race({key: functools.partial(step, *arguments) for key, step in steps.items()}, 5, burst=3)
    yield versus(name, times["ours"], times["theirs"], target)
    if name.startswith("One sample"):
        plain = race({key: _under_plain_jit(steps[key], *arguments) for key in ("ours", "theirs")})
        yield versus(f"{name}, under `jax.jit`", *plain.values())
    elif "constant steps" not in name:
        losses = [steps[key](*arguments)[2] for key in ("ours", "uncontrolled")]
        yield _share(times["ours"], times["uncontrolled"], name, not np.isclose(*losses, rtol=1e-6, atol=0))


def _share(with_it: float, without: float, name: str, changes_steps: bool) -> Row:
    share = 1 - without / with_it
    figure = f"{duration(with_it)} / {duration(without)}, {share:.0%}" + (", with more steps" if changes_steps else "")
    return Row(f"Error control's share: {name}", figure, "" if changes_steps else "≤ 8%", share > 0.08)


def _sampling() -> Row:
    calls = {name: sampling(importlib.import_module(name)) for name in _LIBRARIES}
    np.testing.assert_allclose(*(call() for call in calls.values()), atol=1e-4)
    return versus("20 Euler steps of SiLU 512 × 3, a batch of 512 as one state", *race(calls, burst=2).values(), 1)


def training() -> Iterator[Row]:
    with jax.enable_x64(False):
        rows = [row for name, (make, target) in TASKS.items() for row in _rows(name, make(), target)]
        rows.append(_sampling())
    yield from sorted(rows, key=lambda row: row.speedup is None)


def first_steps() -> Iterator[Row]:
    def in_child(library: str, name: str) -> list[float]:
        command = [sys.executable, "-m", "benchmarks.training", library, name]
        return list(map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()))

    excess = []
    for name in [x for x in TASKS if "10 save times" not in x and "24 × 2" not in x]:
        seconds, peaks = np.min([[in_child(library, name) for library in _LIBRARIES] for _ in range(2)], 0).T.tolist()
        excess.append((peaks[0] - peaks[1]) / 2**20)
        yield versus(f"First step: {name}", *seconds, 1.2 if "transformer" in name else 1.5)
    figure = f"{min(excess):+.0f} to {max(excess):+.0f} MiB"
    yield Row("Peak memory of these processes, less Diffrax's", figure, "≤ +64 MB", max(excess) > 64)


def _first_step(library: str, name: str) -> None:
    """Print its seconds, and then the process's peak bytes."""
    lib, task = importlib.import_module(library), TASKS[name][0]()
    step, state = training_step(task, lib), jax.block_until_ready(first_state(task))
    start = time.perf_counter()
    jax.block_until_ready(step(task.model, state, *task.data))
    print(time.perf_counter() - start, peak_memory())


if __name__ == "__main__":
    _first_step(*sys.argv[1:])
