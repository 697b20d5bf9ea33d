import jax
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """Much of the suite's time is LLVM's. Only tests marked `optimised` let it optimise."""
    jax.config.update("jax_disable_most_optimizations", request.node.get_closest_marker("optimised") is None)


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
