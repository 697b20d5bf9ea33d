"""Print the seconds that one library takes to trace, compile and run one workload in a fresh process."""

import importlib
import sys
import time

import jax

from .workloads import DRIVEN_FIRST_CALLS, FIRST_CALLS, STIFF_FIRST_CALLS


def main(library: str, name: str) -> None:
    jax.config.update("jax_enable_x64", True)
    lib, workload = importlib.import_module(library), (FIRST_CALLS | DRIVEN_FIRST_CALLS | STIFF_FIRST_CALLS)[name]()
    jax.block_until_ready(jax.jit(lambda x: x + 1)(1.0))  # Starting the compiler is neither library's cost.
    start = time.perf_counter()
    jax.block_until_ready(jax.jit(lambda x: workload.run(lib, x))(workload.x))
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
