import contextlib
import os

import jax
import pytest

from tests.loop.lockstep import as_on_an_accelerator

# Otherwise each worker and child process would claim three quarters of a GPU's memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)


def pytest_addoption(parser):
    parser.addoption("--lockstep", action="store_true", help="lower every solve as for a GPU or a TPU")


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
    jax.config.update("jax_disable_most_optimizations", request.node.get_closest_marker("optimised") is None)


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
