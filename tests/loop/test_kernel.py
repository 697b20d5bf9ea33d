"""Whatever a body does, XLA compiles the loop: as one CPU kernel if that is safe, and otherwise without."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from odesolve import SaveAt, backend, while_loop
from tests.common import close, solve

pytestmark = [pytest.mark.optimised, pytest.mark.skipif(jax.default_backend() != "cpu", reason="Kernels are for CPU.")]
ORDER = np.array([2, 0, 0, 3])


@pytest.fixture(autouse=True)
def _under_xla():
    with backend("xla"):
        yield


def matrix(x, rows):
    return np.sin(np.arange(rows * len(x))).reshape(rows, -1) / len(x)


# Each body, the size of its state, and whether the plain loop should fit one kernel.
BODIES = {
    "elementwise": (lambda x: jnp.tanh(x) + jax.nn.softplus(-x) * jnp.arctan2(x, 2) + abs(x) ** 1.5 / 9, 4, True),
    "special": (lambda x: jax.scipy.special.gammaln(x + 2) * jax.scipy.special.erf(x), 4, True),
    "complex": (lambda x: abs(jnp.exp(1j * x) / (x + 2j)), 4, True),
    "stencil": (lambda x: (jnp.roll(x, 1) + jnp.pad(x[1:], (0, 1))) / 2, 100, True),
    "static update": (lambda x: x.at[1].set(x[0] * x[2]), 4, None),
    "gather": (lambda x: jnp.sin(x[ORDER]), 4, True),
    "interp": (lambda x: jnp.interp(x, jnp.linspace(0, 1, 9), jnp.linspace(0, 1, 9) ** 2), 4, None),
    "cond": (lambda x: lax.cond(x[0] > 0.3, jnp.sin, jnp.cos, x) + x[jnp.argmax(x)] / 9, 4, True),
    "short sum": (lambda x: x / x.sum(), 32, True),
    "long sum": (lambda x: x / x.sum(), 200, None),
    "row sums": (lambda x: jnp.sin(x[:, None] - x).sum(axis=1) / 32, 32, None),
    "many row sums": (lambda x: jnp.tile(jnp.sin(x).reshape(-1, 4).sum(axis=1), 4) / 4, 4096, None),
    "most row sums": (lambda x: jnp.sin(x[:, None] - x).sum(axis=1) / 63, 63, None),
    "huge sum": (lambda x: x / x.sum(), 20_000, False),
    "matrix-vector": (lambda x: jnp.tanh(matrix(x, 32) @ x), 32, True),
    "vector-matrix": (lambda x: jnp.tanh(x @ matrix(x, 63)), 63, None),
    "inner product": (lambda x: x / jnp.sqrt(x @ x), 100, None),
    "complex matrix-vector": (lambda x: abs((1j + matrix(x, 8)) @ (x + 1j)) / 9, 8, None),
    "batched matrix-vector": (
        lambda x: jnp.einsum("bij,bj->bi", matrix(x, 4).reshape(2, 4, 4), x.reshape(2, 4)).ravel(),
        8,
        None,
    ),
    "outer product summed": (lambda x: jnp.outer(x, x).sum(axis=0) / 9, 16, None),
    "matrix-matrix": (lambda x: (x.reshape(8, 8) @ x.reshape(8, 8)).ravel() / 8, 64, False),
    "scatter": (lambda x: x.at[jnp.argsort(x)[:2]].add(0.1), 4, False),
    "cumsum": (lambda x: jnp.cumsum(x) / 9, 8, None),
    "fft": (lambda x: jnp.fft.fft(x).real / 8, 8, False),
    "solve": (lambda x: jnp.linalg.solve(jnp.eye(4) + jnp.outer(x, x), x), 4, False),
    "ignores its state": (lambda x: jnp.ones(4, x.dtype), 4, True),
}


QUICK = ("elementwise", "cond", "long sum", "matrix-vector", "matrix-matrix", "ignores its state")


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in BODIES])
def test_body(name):
    body, size, fits = BODIES[name]

    def ours(x):
        return while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, body(c[1])), (0, x), max_steps=8)[1][0]

    def everything(f):
        return jax.jit(lambda x: (jax.value_and_grad(f)(x), jax.vmap(f)(jnp.stack([x, x / 2]))))

    x = np.linspace(0.1, 0.9, size)
    for got, expected in zip(
        *(jax.tree.leaves(everything(f)(x)) for f in (ours, lambda x: body(body(body(x)))[0])), strict=True
    ):
        np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-14)
    if fits is not None and not (0, 12) <= jax.__version_info__ < (0, 12, 2):
        assert ("xla_cpu_small_call" in jax.jit(ours).lower(x).as_text()) == fits


def in_kernels(fn, *arguments, count):
    """`fn(*arguments)`, which must ask for so many kernels, and where XLA needs it for a call around each row."""
    lowered = jax.jit(fn).lower(*arguments)
    if not (0, 12) <= jax.__version_info__ < (0, 12, 2):
        assert lowered.as_text().count("xla_cpu_small_call") == count
        assert (lowered.as_text().count("inlineable") > count) == (jax.__version_info__ >= (0, 12, 2))
    return lowered.compile()(*arguments)


def test_rows_of_large_buffers_in_a_kernel():
    """A table, saved states and checkpoints, of which a step touches a few rows."""
    ts = np.linspace(0, 1, 5000)

    def total(scale, table):
        def field(t, y, _):
            return -scale * table[jnp.floor(4999 * t).astype(int)] * y

        return solve(field, 0, 1, 1.0, saveat=SaveAt(ts=ts), locate_switches=False).ys.sum()

    found = in_kernels(jax.value_and_grad(total), 1.0, np.full(5000, 2.0), count=2)
    close(found, (np.exp(-2 * ts).sum(), -2 * np.exp(-2 * ts) @ ts))


def test_a_batched_loop_over_a_large_table_in_a_kernel():
    """`vmap` gives the inner loop a condition for each member."""
    table = np.arange(50_000.0)

    def next_multiple(x, of):
        return lax.while_loop(lambda x: lax.dynamic_index_in_dim(table, x, keepdims=False) % of > 0, lambda x: x + 1, x)

    def body(x):
        return jax.vmap(next_multiple)(x + 1, np.array([2, 3, 7]))

    found = in_kernels(lambda x: while_loop(lambda x: x[0] < 10, body, x), np.zeros(3, int), count=1)
    np.testing.assert_array_equal(found, [10, 15, 35])


@pytest.mark.parametrize("setting", ["0", "1"])
def test_switch(setting, monkeypatch):
    monkeypatch.setenv("ODESOLVE_CPU_KERNEL", setting)
    run = jax.jit(lambda x: while_loop(lambda x: x < 9, lambda x: 2 * x, x))
    assert ("xla_cpu_small_call" in run.lower(1.0).as_text()) == (setting == "1")
    assert run(1.0) == 16
