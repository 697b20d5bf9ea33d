"""Print the seconds that an ensemble takes on one device, on two, and at ten times the size; then the peak memory."""

import functools
import resource

import jax
import numpy as np

import odesolve

from .timing import race
from .workloads import saved_lorenz


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    workload, starts = saved_lorenz(100), np.exp(np.random.default_rng(0).uniform(-1, 1, (10**6, 3)))
    mean = functools.partial(odesolve.ensemble, functools.partial(workload.run, odesolve), reduce="mean")
    np.testing.assert_allclose(mean(starts[:64]), jax.vmap(workload.reference)(starts[:64]).mean(0), atol=1e-3)
    calls = {
        "one": lambda: mean(starts[: 10**5], devices=jax.devices("cpu")[:1]),
        "two": lambda: mean(starts[: 10**5], devices=jax.devices("cpu")),
    }
    times = race(calls, 20, burst=1) | race({"million": lambda: mean(starts, devices=jax.devices("cpu"))}, burst=1)
    print(*times.values(), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


if __name__ == "__main__":
    main()
