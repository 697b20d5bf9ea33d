"""Derivatives of solves through the default adjoint, against closed forms."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, jacfwd, jacrev, jit, vmap
from jax.scipy.linalg import expm

import odesolve as ode
from tests.common import close, decay, solve

E = np.exp(-1.4)
RATES = np.array([0.7, 0.1, 3.0])


def final(k, **options):
    return solve(decay, 0, 2, 3.0, k, **options).ys[0]


def total(fn):
    return lambda k: fn(k).sum()


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (grad, -6 * E),
        (jacfwd, -6 * E),
        (jax.hessian, 12 * E),
        (lambda f: grad(grad(f)), 12 * E),
        (lambda f: grad(jacfwd(f)), 12 * E),
        (lambda f: grad(jax.checkpoint(f)), -6 * E),
        (lambda f: lambda k: jax.linearize(f, k)[1](1.0), -6 * E),
    ],
    ids=["grad", "jacfwd", "hessian", "grad of grad", "grad of jacfwd", "checkpoint", "linearize"],
)
def test_rate_of_decay(transform, expected):
    close(transform(final)(0.7), expected)


@pytest.mark.xla
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: vmap(grad(f)),
        lambda f: vmap(jacfwd(f)),
        lambda f: grad(total(vmap(f))),
        lambda f: grad(total(lambda k: jax.lax.map(jax.checkpoint(f), k))),
        lambda f: lambda k: jnp.diag(jacrev(vmap(f))(k)),
    ],
    ids=["vmap of grad", "vmap of jacfwd", "grad of vmap", "scan of checkpoint", "jacrev of vmap"],
)
def test_batches(transform):
    close(jit(transform(final))(RATES), -6 * np.exp(-2 * RATES))


@pytest.mark.parametrize("adjoint", [ode.ForwardMode(), ode.DirectAdjoint()])
def test_other_adjoints_serve_both_modes(adjoint):
    close(jit(lambda k: [d(final)(k, adjoint=adjoint) for d in (grad, jacfwd)])(0.7), [-6 * E] * 2)


@pytest.mark.parametrize("jacobian", [jacfwd, jacrev])
def test_every_input_in_both_directions_of_time(jacobian):
    def saved(y0, k, closed_over, t0, t1, ts):
        saveat = ode.SaveAt(t0=True, ts=ts, t1=True, dense=True, fn=lambda t, y, k: closed_over * y + k * t)
        sol = solve(lambda t, y, k: -k * closed_over * t * y, t0, t1, y0, k, saveat=saveat, max_steps=128)
        return jnp.concatenate([sol.ys, sol.ts, sol.evaluate(ts)])

    def exact(y0, k, closed_over, t0, t1, ts):
        t = jnp.concatenate([t0[None], ts, t1[None]])
        y = y0 * jnp.exp(-k * closed_over * (t**2 - t0**2) / 2)
        return jnp.concatenate([closed_over * y + k * t, t, y[1:-1]])

    ours, theirs = (jit(jacobian(f, range(6))) for f in (saved, exact))
    for t0, t1 in [(0.5, 1.5), (1.5, 0.5)]:
        point = (2.0, 0.7, 1.3, t0, t1, np.array([t0, 1.0, 1.0, t1]))
        for got, expected in zip(ours(*point), theirs(*point), strict=True):
            close(got, expected, 2e-6)  # The interpolant's derivative is two orders below the step.


def test_second_derivatives_through_saved_times():
    def value(x):
        return solve(decay, 0, 2, 1.0, x[0], solver=ode.DOP853(), saveat=ode.SaveAt(ts=x[1:])).ys[0]

    x = np.array([0.7, 1.2])
    close(jit(jax.hessian(value))(x), jax.hessian(lambda x: jnp.exp(-x[0] * x[1]))(x), 1e-6)


@pytest.mark.xla
@pytest.mark.parametrize("derivative", [grad, jacfwd])
def test_a_nan_in_a_rejected_step_does_not_reach_the_gradient(derivative):
    close(derivative(lambda k: solve(lambda t, y, k: -k * y**1.5, 0, 4, 1.0, k, dt0=4).ys[0])(2.0), -4 / 125)


@pytest.mark.parametrize("derivative", [grad, jacfwd])
@pytest.mark.parametrize(
    "saveat", [lambda t1: ode.SaveAt(t1=True), lambda t1: ode.SaveAt(ts=t1[None])], ids=["t1", "ts"]
)
def test_end_time_at_the_start_time(saveat, derivative):
    close(derivative(lambda t1: solve(decay, 0, t1, 1.0, 1.0, saveat=saveat(t1)).ys[0])(0.0), -1, 1e-14)


@pytest.mark.parametrize("derivative", [grad, jacfwd])
def test_time_has_no_tangent_unless_it_is_differentiated(derivative):
    close(derivative(lambda k: solve(lambda t, y, k: k * jnp.sqrt(t), 0, 1, 0.0, k).ys[0])(1.0), 2 / 3, 1e-6)


@pytest.mark.xla
@pytest.mark.parametrize("size", [1, 9], ids=["summed at the end", "pooled"])
@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
def test_a_masked_member_that_blows_up(order, size):
    """y′ = k y² blows up before t = 1 from y(0) = 5, and at once from NaN."""
    starts = np.array([0.5, 5.0, 0.25, np.nan])

    def loss(matrix, y0):
        sol = solve(
            lambda t, y, a: a @ y**2, 0, 1, y0 * jnp.ones(size), matrix, throw=False, saveat=ode.SaveAt(ts=[1.0])
        )
        return jnp.where(ode.is_successful(sol.result), sol.ys[0, 0], 0)

    if order == "grad of vmap":
        gradient = jit(grad(lambda a: vmap(loss, (None, 0))(a, starts).sum()))(np.eye(size))
    else:
        gradient = jit(vmap(grad(loss), (None, 0)))(np.eye(size), starts).sum(axis=0)
    close(gradient[0], sum((y0 / (1 - y0)) ** 2 for y0 in (0.5, 0.25)))


def test_rows_saved_before_a_blow_up_keep_their_gradient():
    def early(k):
        sol = solve(lambda t, y, k: k * jnp.exp(y), 0, 2, 0.0, k, saveat=ode.SaveAt(ts=[0.5, 2]), throw=False)
        return sol.ys[0]

    close(grad(early)(1.0), 1.0)  # y = −log(1 − k t)


def van_der_pol_loss(x, **options):
    field = lambda t, y, mu: jnp.array([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])  # noqa: E731
    controller = ode.PIDController(1e-4, 1e-4, jump_ts=[1.0])
    sol = solve(
        field,
        0,
        x[3],
        x[:2],
        x[2],
        controller=controller,
        saveat=ode.SaveAt(ts=x[3] * jnp.linspace(0, 1, 7)),
        **options,
    )
    return jnp.sum(sol.ys**2)


with_every_step_kept = jit(vmap(grad(van_der_pol_loss)))


@pytest.mark.optimised
@pytest.mark.parametrize(("checkpoints", "max_steps"), [(1, 200), (4, 200), (2, None), (7, None)])
def test_any_slot_count_gives_the_same_gradient(checkpoints, max_steps):
    """With `max_steps` the sweep follows a log. Without, it decides the steps again."""

    adjoint = ode.RecursiveCheckpointAdjoint(checkpoints)
    few = jit(vmap(grad(lambda x: van_der_pol_loss(x, adjoint=adjoint, max_steps=max_steps))))
    for seed in range(10):
        xs = np.random.default_rng(seed).uniform(0.1, [2, 2, 4, 12], (3, 4))
        close(few(xs), with_every_step_kept(xs), 1e-9)


def _linearize(f, has_aux):
    return lambda k: (lambda _, linear, aux: (linear(1.0), aux))(*jax.linearize(f, k, has_aux=has_aux))


@pytest.mark.xla
@pytest.mark.parametrize("derivative", [jacrev, _linearize], ids=["reverse", "linearize"])
def test_rows_of_steps_follow_the_log(derivative):
    adjoint = ode.RecursiveCheckpointAdjoint(2)

    def steps(k):
        sol = solve(decay, 0, 2, 1.0, k, saveat=ode.SaveAt(steps=True), max_steps=32, adjoint=adjoint)
        return sol.ys, sol.ts

    found, ts = derivative(steps, has_aux=True)(0.7)
    ts = np.nan_to_num(ts, posinf=0)
    close(found, -ts * np.exp(-0.7 * ts))


def test_constant_steps_give_the_derivative_of_what_is_computed():
    def euler(t1):
        return solve(decay, 0, t1, 1.0, 1.0, solver=ode.Euler(), dt0=t1 / 4, controller=ode.ConstantStepSize()).ys[0]

    close(grad(euler)(1.0), grad(lambda t1: (1 - t1 / 4) ** 4)(1.0), 1e-14)


@pytest.mark.xla
def test_complex_state():
    def real_part(z):
        return solve(decay, 0, 1, 1 + 0j, z).ys[0].real

    close(grad(real_part)(0.3 + 2j), grad(lambda z: jnp.exp(-z).real)(0.3 + 2j))


def test_module_as_field_shared_by_a_batch():
    layer = eqx.nn.Linear(10, 10, use_bias=False, key=jax.random.key(0))
    starts = jax.random.normal(jax.random.key(1), (5, 10))

    class Field(eqx.Module):
        layer: eqx.nn.Linear

        def __call__(self, t, y, args):
            return self.layer(y)

    def ours(field):
        saveat = ode.SaveAt(ts=[0.5, 1.0], fn=lambda t, y, args: field.layer(y))
        return jnp.sum(vmap(lambda y0: solve(field, 0, 1, y0, saveat=saveat).ys)(starts) ** 2)

    def exact(a):
        return sum(jnp.sum((a @ expm(t * a) @ starts.T) ** 2) for t in (0.5, 1.0))

    close(eqx.filter_jit(eqx.filter_grad(ours))(Field(layer)).layer.weight, grad(exact)(layer.weight), 1e-6)


@pytest.mark.xla
def test_custom_vjp_field():
    scaled = jax.custom_vjp(jnp.multiply)
    scaled.defvjp(lambda k, y: (k * y, (k, y)), lambda saved, g: (g * saved[1], g * saved[0]))
    close(grad(lambda k: solve(lambda t, y, k: -scaled(k, y), 0, 2, 3.0, k).ys[0])(0.7), -6 * E)


def test_gradient_memory_grows_like_the_root_of_max_steps():
    def memory(size, max_steps):
        loss = grad(lambda y0: solve(decay, 0, 1, y0, 1.0, max_steps=max_steps).ys.sum())
        return jit(loss).lower(jnp.ones(size)).compile().memory_analysis().temp_size_in_bytes

    assert 3 < memory(10_000, 10**6) / memory(10_000, 10**4) < 10.5
    assert memory(2, 10**10) / memory(2, 10**8) < 10.5
