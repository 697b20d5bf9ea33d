"""Print the seconds that an ensemble takes on one core, on two, and at ten times the size; then the peak memory."""

import functools

import jax
import numpy as np

import odesolve

from .timing import one_core, peak_memory, race
from .workloads import saved_lorenz


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    workload, starts = saved_lorenz(100), np.exp(np.random.default_rng(0).uniform(-1, 1, (10**6, 3)))
    mean = functools.partial(odesolve.ensemble, functools.partial(workload.run, odesolve), reduce="mean")
    np.testing.assert_allclose(mean(starts[:64]), jax.vmap(workload.reference)(starts[:64]).mean(0), atol=1e-3)
    calls = {n: functools.partial(mean, starts[:n], devices=jax.devices("cpu")[:1]) for n in (10**5, 10**6)}
    with one_core():
        times = race({"one": calls[10**5]}, 6, burst=1)
    times |= race({"two": calls[10**5]}, 6, burst=1) | race({"million": calls[10**6]}, burst=1)
    print(*times.values(), peak_memory())


if __name__ == "__main__":
    main()
