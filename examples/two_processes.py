"""One ensemble on two processes. On a cluster, run `work` on every machine after `jax.distributed.initialize()`."""

import socket
import subprocess
import sys

import jax
import numpy as np
from jax import Array

from odesolve import ODETerm, PIDController, Tsit5, diffeqsolve, ensemble

jax.config.update("jax_enable_x64", True)


def work() -> None:
    """Every process passes the same inputs, solves its own share of them, and gets the whole reduction."""

    def mean(y0: float) -> Array:
        def final(rate: Array) -> Array:
            term, controller = ODETerm(lambda t, y, rate: -rate * y), PIDController(rtol=1e-10, atol=1e-10)
            return diffeqsolve(term, Tsit5(), 0, 1, None, y0, rate, stepsize_controller=controller).ys[0]

        return ensemble(final, np.linspace(0, 2, 10_001), reduce="mean")

    value, gradient = jax.jit(jax.value_and_grad(mean))(3.0)
    if jax.process_index() == 0:
        print(f"{jax.process_count()} process(es): mean {float(value):.12f}, derivative {float(gradient):.12f}")


def worker(address: str, index: str) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, num_processes=2, process_id=int(index), coordinator_bind_address=address)
    work()


def main() -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, __file__, address, str(index)]) for index in range(2)]
    if any([process.wait() for process in workers]):
        raise SystemExit("A process failed.")
    work()


if __name__ == "__main__":
    worker(*sys.argv[1:]) if sys.argv[1:] else main()
