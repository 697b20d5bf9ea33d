"""A step costs the same however long the tables and lists of times are. The benchmarks time it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, vmap

import odesolve as ode
from odesolve._loop import kernel
from odesolve._native import blocks
from odesolve._tracing.jaxprs import walk
from tests.common import close, decay, solve

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The loops are seen as they become kernels.")
slow = pytest.mark.slow
N = 601
TS = np.arange(N, dtype=float)
DATA = np.sin(TS)
EULER = {"solver": ode.Euler(), "dt0": 1.0, "controller": ode.ConstantStepSize(), "max_steps": 1000}
# How much the last state of y′ = u[t] − y/N owes to each entry, after Euler steps of 1.
WEIGHTS = np.r_[(1 - 1 / N) ** np.arange(N - 1)[::-1], 0]


def _watch_xla(monkeypatch):
    loops, fits = [], kernel.fits_one_kernel
    monkeypatch.setenv("ODESOLVE_CPU_KERNEL", "1")
    monkeypatch.setattr(kernel, "fits_one_kernel", lambda loop: loops.append(loop) or fits(loop))
    yield
    in_place = {"cond", "dynamic_update_slice", "jit", "scan", "scatter", "scatter-add", "while"}
    whole = {x.primitive.name for x in walk(loops) if any({N, N + 1} & set(v.aval.shape) for v in x.outvars)}
    assert loops and whole <= in_place


def _watch_native(monkeypatch):
    passes, fold = [], blocks.fold_blocks

    def watched(code, shape, *rest):
        is_worker = any("atomicrmw" in line for line in code.lines)  # Its outermost loop is over members.
        passes.append(len(code.loops) > is_worker and bool({N, N + 1} & set(shape)))
        return fold(code, shape, *rest)

    monkeypatch.setattr(blocks, "fold_blocks", watched)
    yield
    assert not any(passes)


@pytest.fixture(autouse=True, params=["auto", pytest.param("xla", marks=slow)])
def _no_loop_goes_through_a_long_array(request, monkeypatch):
    with ode.backend(request.param):
        yield from (_watch_xla if request.param == "xla" else _watch_native)(monkeypatch)


READS = {
    "index": lambda t, u: u[jnp.round(t).astype(int)],
    "interp": lambda t, u: jnp.interp(t, TS, u),
    "LinearInterpolation": lambda t, u: ode.LinearInterpolation(TS, u).evaluate(t),
    "a column": lambda t, u: jnp.stack([u, 2 * u], axis=1)[:, 0][t.astype(int)],
    "several entries": lambda t, u: u[t.astype(int) * np.ones(2, int)].mean(),
    "in a branch": lambda t, u: jax.lax.cond(t < 0, lambda: 0.0, lambda: u[t.astype(int)]),
}


def driven(u, read=READS["index"], rate=1 / N, **options):
    return solve(lambda t, y, u: read(t, u) - rate * y, 0, N - 1, 0.0, u, **EULER | options).ys[0]


@pytest.mark.parametrize("name", READS)
def test_gradient_in_a_table(name):
    close(grad(driven)(DATA, READS[name]), WEIGHTS, 1e-12)


def test_with_few_checkpoints_and_an_implicit_method():
    found = grad(driven)(DATA, solver=ode.ImplicitEuler(), adjoint=ode.RecursiveCheckpointAdjoint(9))
    close(found, np.r_[0, (1 + 1 / N) ** -np.arange(1, N)[::-1]], 1e-9)


@pytest.mark.parametrize("members", [3, pytest.param(40, marks=slow)])
def test_a_batch_that_shares_the_table_or_does_not(members):
    scales = np.arange(1.0, members + 1)
    read = lambda scale: lambda t, u: scale * u[t.astype(int)]  # noqa: E731
    close(grad(lambda u: vmap(lambda scale: driven(u, read(scale)))(scales).sum())(DATA), scales.sum() * WEIGHTS, 1e-12)
    close(vmap(grad(lambda u, x: driven(u, read(x))))(np.outer(scales, DATA), scales), np.outer(scales, WEIGHTS), 1e-12)


def test_a_table_in_what_is_saved():
    def total(u):
        saveat = ode.SaveAt(ts=TS[:50] / 50, fn=lambda t, y, _: y * u[jnp.round(50 * t).astype(int)])
        return solve(decay, 0, 1, 1.0, 1.0, saveat=saveat).ys.sum()

    close(grad(total)(DATA), np.where(TS < 50, np.exp(-TS / 50), 0))


def test_doses_and_their_times():
    def final(doses, ts):
        impulses = ode.Impulses(ts, lambda i, t, y, _: y + doses[i])
        return solve(decay, 0, N, 0.0, 1 / N, impulses=impulses).ys[0]

    ts = np.random.default_rng(0).permutation(TS + 0.5)
    left = np.exp(ts / N - 1)
    close(grad(final, (0, 1))(DATA, ts), (left, DATA * left / N))


@pytest.mark.parametrize("span", [(0, 3.5), (3.5, 0)])
def test_jumps_that_differ_by_rounding(span):
    ts = [1, np.nextafter(1, 2), np.nextafter(2, 1), 2, np.nextafter(2, 3), 3, 3]
    sol = solve(
        lambda t, y, _: jnp.floor(t),
        *span,
        0.0,
        controller=ode.PIDController(1e-6, 1e-6, jump_ts=ts),
        dt0=span[1] - span[0],
    )
    close(abs(sol.ys), [4.5], 1e-13)
    assert sol.stats["num_steps"] == 4


def test_jumps_and_steps():
    def square_wave(t, y, _):
        return jnp.where(jnp.floor(t) % 2 == 0, 2.0, -1.0)

    controller = ode.PIDController(1e-9, 1e-9, jump_ts=TS, step_ts=TS + 0.5)
    sol = solve(square_wave, 0, 600, 0.0, controller=controller, dt0=0.5)
    close(sol.ys, [300], 1e-11)
    assert sol.stats["num_steps"] == 1200
