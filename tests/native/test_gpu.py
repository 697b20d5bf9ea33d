"""A GPU's kernels: on the GPU if there is one, and otherwise as `gpu.py` runs them. The reference is XLA on the CPU."""

import functools
import subprocess
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from odesolve._native import call, cuda, ptx, runtime
from odesolve._native.batches import Members, call_members
from tests.common import FAMILIES, close, decay, each, solve
from tests.native import gpu
from tests.native.harness import same
from tests.native.programs import program
from tests.native.test_elementwise import FLOATS, ROUNDED, WHOLE, awkward, pairs

pytestmark = gpu.needs_threads
slow = pytest.mark.slow
on_a_gpu = pytest.mark.skipif(not gpu.HAS_CUDA, reason="It needs NVIDIA's driver.")
RATES = np.random.default_rng(0).uniform(0.1, 3, 131)


@pytest.fixture(autouse=True, scope="module")
def _threads(tmp_path_factory):
    def assembled(text):
        (path := tmp_path_factory.mktemp("ptx") / "kernel.ptx").write_bytes(ptx.ptx(text))
        subprocess.run([ptx.libdevice().parents[2] / "bin/ptxas", "-O0", "-arch=sm_90", path, "-o", path], check=True)

    with gpu.threads(assembled):
        yield


def agree(fn, operands, names=None, **options):
    def run(*arrays):
        closed = jax.make_jaxpr(lambda _, *x: fn(*x))(True, *(x[0] for x in arrays))
        members = Members(arrays[0].shape[:1], [[True]] * len(arrays))
        return call_members(closed, list(arrays), members, 1, False, platform="cuda")

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(lambda *x: jax.lax.map(lambda x: fn(*x), x))(*operands)
    for i, pair in enumerate(zip(jax.jit(run)(*operands), expected, strict=True)):
        same(*pair, name=names and list(names)[i], **options)


@pytest.mark.parametrize(
    ("functions", "dtype", "ulps"),
    [
        pytest.param(functions, dtype, ulps, id=f"{dtype}-{ulps}", marks=() if dtype == "float32" else slow)
        for functions, dtypes, ulps in (
            (FLOATS, ["float32", "float64"], 0),
            (ROUNDED, ["float32", "float64"], 800),
            (WHOLE, ["int8", "uint8", "int16", "int32", "uint64"], 0),
        )
        for dtype in dtypes
    ],
)
def test_elementwise_operations(functions, dtype, ulps):
    """A GPU keeps the subnormal numbers that a CPU flushes."""

    def flushed(x):
        return jnp.where(abs(x) < jnp.finfo(x.dtype).tiny, 0 * x, x) if x.dtype.kind == "f" else x

    agree(lambda *x: [flushed(fn(*x)) for fn in functions.values()], pairs(awkward(dtype)), functions, ulps=ulps)


@pytest.mark.parametrize("seed", [0, *(pytest.param(i, marks=slow) for i in range(1, 16))])
def test_a_random_program(seed):
    agree(*program(seed))


def final(rate, field=decay, y0=1.0, **options):
    return solve(field, 0, 1, y0, rate, **options).ys[0]


def kernels(fn, *arguments):
    return jax.jit(lambda *x: fn(*x)).lower(*arguments).as_text().count(f"@{runtime.TARGET}")


def forced(t, y, k):
    """Solved by (exp(−k t), exp(−2 k t)) from ones."""
    return jnp.stack([-k * y[0], -30 * (y[1] - y[0] ** 2) - 2 * k * y[1]])


@each(*FAMILIES, quick=["Tsit5"])
def test_a_batch_and_its_gradient_take_a_kernel_each(solver):
    def batch(rates):
        return jax.vmap(jax.value_and_grad(lambda k: final(k, forced, np.ones(2), solver=solver)[1]))(rates)

    lowered = jax.jit(batch).lower(RATES)
    assert lowered.as_text().count(f"@{runtime.TARGET}") == 2
    close(lowered.compile()(RATES), np.exp(-2 * RATES) * [[1], [-2]], 1e-6)


@slow
def test_one_solve_takes_one_thread():
    assert kernels(final, 2.0) == 1
    close([jax.jit(fn)(2.0) for fn in (final, jax.grad(final), jax.hessian(final))], np.exp(-2) * np.r_[1, -1, 1], 1e-6)


@slow
def test_few_threads_take_the_members_in_turn():
    with mock.patch.object(call, "GPU_SCRATCH_BYTES", 1):
        close(jax.jit(jax.vmap(jax.grad(lambda k: final(k))))(RATES), -np.exp(-RATES))


@slow
def test_what_a_thread_cannot_do_falls_back_or_is_named():
    def with_fft(t, y, rate):
        return -rate * jnp.fft.ifft(jnp.fft.fft(y)).real

    def dense(t, y, rate):
        return -rate * np.eye(32) @ y

    for field, size in ((with_fft, 4), (dense, 32), (decay, 5000)):
        batch = jax.vmap(lambda k, field=field, size=size: final(k, field, np.ones(size))[0])
        assert kernels(batch, RATES) == 0
        close(jax.jit(batch)(RATES), np.exp(-RATES))
    with ode.backend("native"):
        close(jax.jit(jax.vmap(jax.grad(lambda k: final(k, dense, np.ones(32))[0])))(RATES), -np.exp(-RATES))
        with pytest.raises(ValueError, match="`fft`"):
            jax.jit(lambda k: final(k, with_fft, np.ones(4)))(1.0)


@slow
def test_without_libdevice_xla_takes_over():
    with mock.patch.object(call, "libdevice", lambda: None):
        assert kernels(jax.vmap(lambda k: final(k)), RATES) == 0
        with ode.backend("native"), pytest.raises(ValueError, match="CUDA_ROOT"):
            kernels(lambda k: final(k), 1.0)


@slow
def test_a_field_takes_its_branch_for_the_gpu():
    def field(t, y, rate):
        return jax.lax.platform_dependent(y, cuda=lambda y: -rate * y, default=lambda y: y)

    close(jax.jit(lambda k: final(k, field))(2.0), np.exp(-2))


def test_an_export_holds_no_kernel():
    batch = jax.jit(jax.vmap(functools.partial(final, throw=False)))
    assert runtime.TARGET not in jax.export.export(batch, platforms=["cuda"])(RATES).mlir_module()


@on_a_gpu
def test_inside_a_scan_and_shard_map():
    def twice(rate):
        return jax.lax.scan(jax.checkpoint(lambda y, _: (final(rate, y0=y), None)), 1.0, length=2)[0]

    mesh, rates = jax.make_mesh((jax.device_count(),), ("i",)), np.resize(RATES, 40 * jax.device_count())
    mapped = jax.shard_map(jax.vmap(jax.grad(twice)), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    close(jax.jit(mapped)(jax.device_put(rates, jax.NamedSharding(mesh, jax.P("i")))), -2 * np.exp(-2 * rates))


@on_a_gpu
def test_a_launch_that_the_driver_refuses_raises():
    def too_wide(*arguments, launch_of=cuda.launch_of):
        (launch := launch_of(*arguments)).threads = 2**20
        return launch

    with mock.patch.object(cuda, "launch_of", too_wide), pytest.raises(Exception, match="CUDA_ERROR_INVALID_VALUE"):
        jax.jit(lambda k: final(k, throw=False))(1.0).block_until_ready()
    close(jax.jit(lambda k: final(k))(1.0), np.exp(-1))
