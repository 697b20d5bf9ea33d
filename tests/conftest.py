import contextlib
import gc
import os

import jax
import pytest

from odesolve._loop import lowering
from odesolve._native.target import host
from tests.loop.lockstep import as_on_an_accelerator

# Otherwise each worker and child process would claim three quarters of a GPU's memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# A kernel from an earlier run would hide what a test has patched.
os.environ["ODESOLVE_CACHE"] = "off"
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
# Collecting garbage during traces, and writing tracebacks into lowered programs, would take a fifth of the time.
gc.set_threshold(100_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"


def pytest_addoption(parser):
    parser.addoption("--lockstep", action="store_true", help="lower every solve as for a GPU or a TPU")
    parser.addoption("--optimised", action="store_true", help="compile every test as if it were marked `optimised`")


@pytest.fixture(autouse=True, scope="session")
def _lowering(request):
    with as_on_an_accelerator() if request.config.getoption("--lockstep") else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True, scope="session")
def _full_precision():
    """An accelerator would round the products in the tests' own fields, here and in child processes."""
    if jax.default_backend() != "cpu":
        os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
        jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """Much of the suite's time is LLVM's. Only tests marked `optimised` let it optimise."""
    is_optimised = request.config.getoption("--optimised") or request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", not is_optimised)


@pytest.fixture(autouse=True)
def _stay_native(request, monkeypatch):
    """A test marked `native` fails if a loop falls back to XLA.

    `backend("native")` would not do: it overrules the default's choice of back end, which may be what is wrong.
    """
    in_xla_kernels = lowering._in_xla_kernels

    def only_if_asked(*operands, op, **params):
        if op.program.backend != "xla":
            pytest.fail('A loop fell back to XLA. `odesolve.backend("native")` may say why.')
        return in_xla_kernels(*operands, op=op, **params)

    if request.node.get_closest_marker("native") and host().vector_bytes:
        monkeypatch.setattr(lowering, "_in_xla_kernels", only_if_asked)


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
