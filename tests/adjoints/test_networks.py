"""Neural ODEs as people train them: in float32, at loose tolerances, with `vmap` inside `grad`.

The reference is Diffrax at tight tolerances, or on the same constant steps.
"""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import odesolve as ode
from odesolve._loop import native
from tests.common import close
from tests.native.harness import needs_native

slow = pytest.mark.slow
KEY = jax.random.key(0)
STARTS = np.random.default_rng(0).uniform(-1, 1, (21, 3)).astype(np.float32)
TS = np.linspace(0, 2, 5, dtype=np.float32)


@pytest.fixture(autouse=True)
def _single_precision():
    with jax.enable_x64(False):
        yield


def mlp(activation=jnp.tanh, **options):
    return eqx.nn.MLP(3, 3, 24, 2, activation, **options, key=KEY)


def saved(lib, field, y0, args=None, rtol=1e-3, **options):
    """With constant steps if there is no `rtol`."""
    steps = lib.PIDController(rtol=rtol, atol=1e-3 * rtol) if rtol else lib.ConstantStepSize()
    term, saveat = lib.ODETerm(field), lib.SaveAt(ts=TS)
    return lib.diffeqsolve(
        term, lib.Tsit5(), 0, 2, 0.125, y0, args, saveat=saveat, stepsize_controller=steps, **options
    ).ys


def batch_loss(model, lib, starts=STARTS, **options):
    return jnp.mean(jax.vmap(lambda y0: saved(lib, lambda t, y, _: model(y), y0, **options))(starts) ** 2)


def gradient(loss, *arguments, **options):
    return eqx.filter_jit(eqx.filter_grad(loss))(*arguments, **options)


def agree(found, expected, tolerance):
    """Each array, relative to its largest entry."""
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        x, y = np.asarray(x, float), np.asarray(y, float)
        close(x, y, 0, atol=tolerance * abs(y).max())


@pytest.fixture
def pooled(monkeypatch):
    """For each batch that workers take, whether its lanes share a gradient."""
    flags, run = [], native.call_members
    monkeypatch.setattr(native, "call_members", lambda *x: flags.append(any(x[5].pooled)) or run(*x))
    with ode.backend("native"):
        yield flags


@pytest.mark.optimised
def test_adaptive_steps():
    model = mlp(jax.nn.softplus)
    agree(gradient(batch_loss, model, ode), gradient(batch_loss, model, diffrax, rtol=1e-6), 1e-3)


@slow
def test_adaptive_steps_across_the_kinks_of_a_relu():
    """The gradient's integrand jumps there, so it has about half the digits of the tolerance in either library."""

    def of(lib, rtol):
        return ravel_pytree(gradient(batch_loss, mlp(jax.nn.relu), lib, rtol=rtol))[0]

    exact = of(diffrax, 3e-7)
    ours, theirs = (np.linalg.norm(of(lib, 1e-3) - exact) for lib in (ode, diffrax))
    assert ours < min(2 * theirs, 1e-3**0.5 * np.linalg.norm(exact))


@pytest.mark.parametrize("activation", [jax.nn.relu, pytest.param(jax.nn.gelu, marks=slow)])
def test_constant_steps(activation):
    agree(*(gradient(batch_loss, mlp(activation), lib, rtol=None) for lib in (ode, diffrax)), 1e-5)


@slow
def test_dropout_keys_in_args():
    def loss(layers, lib):
        def field(t, y, key):
            return layers[1](eqx.nn.Dropout(0.3)(jnp.tanh(layers[0](y)), key=key))

        keys = jax.random.split(KEY, len(STARTS))
        return jnp.mean(jax.vmap(lambda y0, key: saved(lib, field, y0, key, 1e-5))(STARTS, keys) ** 2)

    layers = eqx.nn.Linear(3, 200, key=KEY), eqx.nn.Linear(200, 3, key=KEY)
    agree(*(gradient(loss, layers, lib) for lib in (ode, diffrax)), 1e-4)


def in_dtype(model, dtype):
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_array(x) else x, model)


@slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@needs_native
def test_half_precision_weights_run_natively(dtype, pooled):
    model = in_dtype(mlp(), dtype)
    found = gradient(batch_loss, model, ode, rtol=None)
    assert {x.dtype for x in jax.tree.leaves(found)} == {np.dtype(dtype)}
    assert any(pooled)
    agree(found, gradient(batch_loss, in_dtype(model, np.float32), diffrax, rtol=None), float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("adjoint", [ode.RecursiveCheckpointAdjoint(), ode.BacksolveAdjoint()], ids=type)
@pytest.mark.parametrize("is_controlled", [False, True], ids=["ODETerm", "ControlTerm"])
def test_a_gradient_in_bfloat16_is_summed_in_float32(is_controlled, adjoint):
    """In bfloat16 itself, the sum of these 2,048 equal terms would stop at an eighth."""

    def final(w):
        def field(t, y, _):
            return (w * w)[0] + jnp.zeros_like(y)

        term = ode.ControlTerm(field, lambda t0, t1: t1 - t0) if is_controlled else ode.ODETerm(field)
        return ode.diffeqsolve(term, ode.Euler(), 0, 1, 2**-11, jnp.float32(0), adjoint=adjoint).ys[0]

    close(np.float32(jax.grad(final)(jnp.full(1, 1.5, jnp.bfloat16))), 3, 0)


def test_arithmetic_in_bfloat16_keeps_its_rounding():
    w = jnp.array([1.0078125, 3.015625], jnp.bfloat16)
    found = saved(ode, lambda t, y, w: (w @ w + w[::-1] * w).astype(y.dtype), np.zeros(2), w, None)
    close(found[-1], 2 * jax.jit(lambda w: (w @ w + w[::-1] * w).astype(np.float32))(w), 1e-6)


@pytest.mark.parametrize("place", ["closure", pytest.param("args", marks=slow)])
def test_a_flax_model(place):
    nnx = pytest.importorskip("flax.nnx", reason="Flax may lag behind the newest JAX.", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 200, rngs=rngs), nnx.LayerNorm(200, rngs=rngs), nnx.silu, nnx.Linear(200, 3, rngs=rngs)

    def of(lib):
        def loss(model):
            if place == "closure":
                return batch_loss(model, lib, rtol=1e-5)
            return jnp.sum(saved(lib, lambda t, y, model: model(y), STARTS, model, 1e-5) ** 2)

        return nnx.jit(nnx.grad(loss))(nnx.Sequential(*layers))

    agree(of(ode), of(diffrax), 1e-3)


@slow
def test_a_convolutional_field():
    layers = [eqx.nn.Conv2d(4, 4, 3, padding=1, key=key) for key in jax.random.split(KEY)]
    model = eqx.nn.Sequential([layers[0], eqx.nn.Lambda(jnp.tanh), layers[1]])
    images = jax.random.normal(KEY, (5, 4, 6, 7))
    agree(gradient(batch_loss, model, ode, images), gradient(batch_loss, model, diffrax, images, rtol=1e-6), 1e-3)


@slow
def test_a_learned_stencil_takes_work_in_proportion_to_the_batch():
    def loss(params, starts, lib=ode, rtol=1e-5):
        return batch_loss(lambda y: jnp.convolve(y, params[0], "same") - params[1] * y**3, lib, starts, rtol=rtol)

    params, starts = (jnp.array([1.0, -2, 1]), jnp.array(0.5)), jax.random.normal(KEY, (160, 8))
    few, many = (jax.jit(jax.grad(loss)).lower(params, x).compile() for x in (starts[:16], starts))
    assert many.cost_analysis()["flops"] < 12 * few.cost_analysis()["flops"]
    agree(many(params, starts), gradient(loss, params, starts, diffrax, rtol=1e-6), 1e-3)


@needs_native
class TestOneGradientForAllLanes:
    def test_a_member_that_fails_and_is_left_out_adds_nothing(self, pooled):
        def loss(model, starts):
            ys = jax.vmap(lambda y0: saved(ode, lambda t, y, _: model(y) + y**3 / 99, y0, throw=False))(starts)
            return jnp.sum(jnp.where(jnp.isfinite(ys).all((1, 2), keepdims=True), ys, 0) ** 2)

        spoilt = np.vstack([STARTS[:4], np.full((1, 3), np.nan), STARTS[4:], np.full((1, 3), 50)], dtype=np.float32)
        agree(gradient(loss, mlp(), spoilt), gradient(loss, mlp(), STARTS), 1e-5)
        assert any(pooled)

    @pytest.mark.parametrize("checkpoints", [None, pytest.param(3, marks=slow)])
    def test_members_that_take_very_different_steps(self, pooled, checkpoints):
        def loss(model, mapped):
            def final(w):
                adjoint = ode.RecursiveCheckpointAdjoint(checkpoints)
                return saved(ode, lambda t, y, _: model(y) + jnp.cos(w * t), STARTS[0], rtol=1e-5, adjoint=adjoint)

            return jnp.sum(mapped(final)(np.geomspace(0.1, 100, 37, dtype=np.float32)) ** 2)

        in_turn = gradient(loss, mlp(), lambda fn: lambda x: jax.lax.map(fn, x))
        agree(gradient(loss, mlp(), jax.vmap), in_turn, 1e-4)
        assert any(pooled)

    @slow
    def test_members_that_take_different_branches(self, pooled):
        def loss(model, lib):
            def final(y0):
                return saved(
                    lib,
                    lambda t, y, _: jax.lax.cond(y0[0] > 0, lambda y: model(y), lambda y: -model(2 * y), y),
                    y0,
                    rtol=0,
                )

            return jnp.sum(jax.vmap(final)(STARTS) ** 2)

        agree(*(gradient(loss, mlp(), lib) for lib in (ode, diffrax)), 1e-5)

    @slow
    @pytest.mark.parametrize(
        "derivative",
        [
            lambda f: jax.jacrev(lambda p: jax.vmap(f, (None, 0))(p, STARTS).sum(0)),
            lambda f: lambda p: jax.vmap(jax.grad(lambda *x: f(*x).sum()), (None, 0))(p, STARTS),
            lambda f: (
                lambda p: jax.vmap(jax.grad(lambda p: jax.vmap(f, (None, 0))(p, STARTS).sum()))(jnp.stack([p, -p]))
            ),
            lambda f: lambda p: jax.jvp(jax.grad(lambda p: jax.vmap(f, (None, 0))(p, STARTS).sum()), (p,), (p,)),
        ],
        ids=["jacrev", "each member's own", "several models", "second order"],
    )
    def test_under_other_transformations(self, pooled, derivative):
        arrays, rest = eqx.partition(mlp(), eqx.is_array)
        flat, unravel = ravel_pytree(arrays)

        def final(p, y0):
            model = eqx.combine(unravel(p), rest)
            return saved(ode, lambda t, y, _: model(y), y0, rtol=None)[-1]

        found = jax.jit(derivative(final))(flat)
        with ode.backend("xla"):
            agree(found, jax.jit(derivative(final))(flat), 1e-5)


class TestSparingControl:
    """The network's last layer is zero, so the solution is constant and says nothing of the gradient's error."""

    @staticmethod
    def error(forcing, integral, **options):
        first = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32) / 2

        def final(last):
            return saved(ode, lambda t, y, _: forcing(t) * last @ jnp.tanh(first @ y), STARTS[0], **options)[-1, 0]

        found = jax.grad(final)(np.zeros((3, 200), np.float32))[0]
        return abs(found - integral * np.tanh(first @ STARTS[0])).max()

    def test_a_fast_forcing(self):
        def error(**options):
            return self.error(lambda t: jnp.cos(40 * t), np.sin(80) / 40, rtol=1e-5, **options)

        assert error() < 1e-4
        assert error(adjoint=ode.RecursiveCheckpointAdjoint(control_sensitivities=False)) > 0.05

    def test_a_forcing_that_speeds_up(self):
        assert self.error(lambda t: t**3 * jnp.cos(5 * t**4) / 8, np.sin(80) / 160, rtol=1e-5) < 1e-4

    def test_no_step_changes_where_the_gradient_follows_the_solution(self):
        def steps(model):
            term, steps = ode.ODETerm(lambda t, y, _: model(y)), ode.PIDController(1e-3, 1e-6)
            sol = ode.diffeqsolve(term, ode.Tsit5(), 0, 2, None, STARTS[0], stepsize_controller=steps)
            return sol.ys.sum(), sol.stats["num_steps"]

        assert eqx.filter_grad(steps, has_aux=True)(mlp())[1] == steps(mlp())[1]
