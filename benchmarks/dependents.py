"""A library that is written on Diffrax, run unchanged on odesolve. Each side has a process of its own."""

import importlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .timing import Row, race, versus

_ROUNDS = 2


def _workloads(dq: Any) -> dict[str, Callable[[Array], Array]]:
    """A driven Kerr oscillator, as a function of the drive. The method and tolerances are dynamiqs' defaults."""
    times = jnp.linspace(0, 10, 101)

    def photons(drive: Array, levels: int, loss: float | None = None) -> Array:
        a, vacuum = dq.destroy(levels), dq.fock(levels, 0)
        hamiltonian = -0.05 * a.dag() @ a.dag() @ a @ a + dq.modulated(lambda t: drive * jnp.cos(t / 2), a + a.dag())
        options = {"exp_ops": [a.dag() @ a], "progress_meter": False}
        if loss is None:
            return dq.sesolve(hamiltonian, vacuum, times, **options).expects[0].real
        return dq.mesolve(hamiltonian, [loss**0.5 * a], vacuum, times, **options).expects[0].real

    return {
        "dynamiqs `sesolve`, 32 levels": lambda drive: photons(drive, 32),
        "dynamiqs `mesolve`, 16 levels": lambda drive: photons(drive, 16, 0.1),
        "dynamiqs `mesolve`, 16 levels, gradient": jax.grad(lambda drive: photons(drive, 16, 0.1).mean()),
    }


def _measure(library: str) -> dict[str, tuple[float, Any]]:
    """The best time and the answer of each workload."""
    if library == "odesolve":
        importlib.import_module("odesolve").replace_diffrax()
    dq = importlib.import_module("dynamiqs")
    dq.set_precision("double")

    def timed(run: Callable[[Array], Array]) -> tuple[float, Any]:
        drive = jnp.array(0.5)
        return race({library: lambda: run(drive)}, seconds=2)[library], run(drive).tolist()

    return {name: timed(jax.jit(run)) for name, run in _workloads(dq).items()}


def _in_child(library: str) -> dict[str, tuple[float, Any]]:
    command = [sys.executable, "-m", "benchmarks.dependents", library]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def dependents() -> Iterator[Row]:
    rounds = [(_in_child("odesolve"), _in_child("diffrax")) for _ in range(_ROUNDS)]
    for name in rounds[0][0]:
        ours, theirs = (min(run[name] for run in side) for side in zip(*rounds, strict=True))
        np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-4, atol=1e-4, err_msg=name)
        yield versus(name, ours[0], theirs[0])


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1])))
