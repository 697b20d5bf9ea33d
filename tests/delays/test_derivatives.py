import functools

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest

import odesolve as ode
from tests.common import close, each, mesh_of_two, needs_sound_shard_map, paired, solve
from tests.delays.equations import feedback, feedback_solution
from tests.loop.lockstep import as_on_an_accelerator

slow = pytest.mark.slow
CASES = np.array([[1.3, 1.0, 1.0, 1.0], [0.8, 0.7, 0.5, -2.0], [1.0, 0.13, 1.0, 2.0], [0.0, 0.9, 0.0, 1.0]])


def final(parameters, **options):
    return feedback(*parameters, **options).ys[0]


def expected(parameters):
    return feedback_solution(*parameters)


def differences(fn, x, h=1e-5):
    return np.array([(fn(x + h * e) - fn(x - h * e)) / (2 * h) for e in np.eye(len(x))])


@pytest.mark.native
@paired(
    solver=[ode.Tsit5(), ode.Tsit5(), ode.Rodas5P(), ode.BDF(), ode.Radau5(), ode.Kvaerno5(), ode.AutoSwitch()],
    mode=[jax.grad, jax.jacfwd],
)
def test_in_the_rate_the_delay_the_history_and_the_start(solver, mode):
    gradient = jax.jit(mode(functools.partial(final, solver=solver)))
    for case in CASES:
        close(gradient(case), jax.grad(expected)(case), 2e-6)


@pytest.mark.xla
@pytest.mark.native
@slow
def test_the_gradient_of_a_sum_over_a_batch_of_delays():
    def total(cases):
        return (values := jax.vmap(final)(cases)).sum(), values

    gradients, values = jax.jit(jax.grad(total, has_aux=True))(CASES)
    close(values, jax.vmap(expected)(CASES))
    close(gradients, jax.vmap(jax.grad(expected))(CASES), 2e-6)


@slow
def test_a_batch_of_gradients_in_lockstep():
    with as_on_an_accelerator():
        values, gradients = jax.jit(jax.vmap(jax.value_and_grad(final)))(CASES)
    close(values, jax.vmap(expected)(CASES))
    close(gradients, jax.vmap(jax.grad(expected))(CASES), 2e-6)


@slow
@needs_sound_shard_map
def test_under_shard_map():
    spec = jax.P("members")
    run = jax.shard_map(jax.vmap(jax.grad(final)), mesh=mesh_of_two(), in_specs=spec, out_specs=spec)
    close(jax.jit(run)(CASES), jax.vmap(jax.grad(expected))(CASES), 2e-6)


@slow
def test_second_derivatives():
    close(jax.jit(jax.hessian(final))(CASES[1]), jax.hessian(expected)(CASES[1]), 1e-5)


@slow
@pytest.mark.parametrize("options", [{"adjoint": ode.RecursiveCheckpointAdjoint(3)}, {"max_steps": None}], ids=str)
def test_with_few_checkpoints_or_no_limit(options):
    close(jax.grad(functools.partial(final, **options))(CASES[2]), jax.grad(expected)(CASES[2]), 2e-6)


def test_checkpoints_do_not_hold_the_past():
    def size(checkpoints):
        options = {"adjoint": ode.RecursiveCheckpointAdjoint(checkpoints), "max_steps": 50_000}
        residuals = jax.eval_shape(lambda x: jax.vjp(functools.partial(final, **options), x)[1], CASES[0])
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(residuals))

    assert size(100) < 1.1 * size(10)


@slow
@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
def test_a_vanishing_delay(mode):
    """At a delay of τ = 0, y = exp(−t), and ∂y/∂τ = (1 − t) exp(−t) − exp(−t)."""
    close(mode(lambda delay: final([1.0, delay, 1.0, 1.0]))(0.0), -3.3 * np.exp(-3.3), 1e-6)


@slow
@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
def test_a_jump_that_comes_back_when_the_state_decides(mode):
    """y′ = −y(t − a − b y), from a history of 0. The state is y0 until T = a + b y0, and then falls at the rate y0."""

    def solved(x):
        term = ode.DelayTerm(lambda t, y, past, _: -past[0], lambda t, y, _: [x[0] + x[1] * y], lambda t, _: 0.0)
        return solve(term, 0, 2, x[2]).ys[0]

    x = np.array([1.0, 0.3, 1.5])
    close(mode(solved)(x), jax.grad(lambda x: x[2] * (1 - (2 - x[0] - x[1] * x[2])))(x))


@each(ode.Tsit5(), ode.BDF())
def test_a_nonlinear_system_with_a_history_that_varies(solver):
    @jax.jit
    def loss(x):
        term = ode.DelayTerm(
            lambda t, y, past, x: {"u": x[0] * y["u"] * (1 - past["v"][0]), "v": jnp.sin(past["u"][1]) - y["v"]},
            lambda t, y, x: jnp.stack([x[1], x[2] + 0.2 * jnp.sin(y["u"] + t)]),
            lambda t, x: {"u": jnp.cos(x[3] * t), "v": x[3] + t},
        )
        options = {"solver": solver, "controller": ode.PIDController(1e-11, 1e-11), "max_steps": 20_000}
        ys = solve(term, x[4], 6, {"u": 0.5, "v": 0.2}, x, saveat=ode.SaveAt(ts=[2, 4.5, 6]), **options).ys
        return jnp.sum(ys["u"] * ys["v"])

    x = np.array([0.9, 0.8, 0.6, 1.2, 0.1])
    close(jax.grad(loss)(x), differences(loss, x, 1e-4), 1e-5)


@slow
def test_an_impulse_comes_back():
    def solved(x):
        impulses = ode.Impulses(x[2:3], lambda i, t, y, args: y + x[3])
        return feedback(x[0], x[1], 1.0, 1.0, impulses=impulses).ys[0]

    def exact(x):
        return feedback_solution(x[0], x[1], 1.0, 1.0) + feedback_solution(x[0], x[1], 0.0, x[3], 3.3 - x[2])

    x = np.array([1.1, 0.8, 0.5, 2.0])
    value, gradient = jax.value_and_grad(solved)(x)
    close(value, exact(x))
    close(gradient, jax.grad(exact)(x), 1e-6)


@slow
def test_the_time_of_an_event():
    """With a history of 1, y = 1 − rate t + rate² (t − delay)² / 2 between one delay and two."""

    def found(x):
        return feedback(x[0], x[1], 1.0, 1.0, event=ode.Event(lambda t, y, args, **_: y, optx.Newton(1e-12, 1e-12))).ts[
            0
        ]

    def exact(x):
        return x[1] + (1 - jnp.sqrt(2 * x[0] * x[1] - 1)) / x[0]

    x = np.array([1.0, 0.8])
    value, gradient = jax.value_and_grad(found)(x)
    close(value, exact(x))
    close(gradient, jax.grad(exact)(x), 1e-6)


@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=slow)])
def test_a_delay_that_is_a_multiple_of_a_constant_step(dtype):
    def solved(x, dt0):
        return final(x, t1=1.55, dt0=dt0, controller=ode.ConstantStepSize())

    with jax.enable_x64(dtype == np.float64):
        gradient = jax.jit(jax.grad(solved))
        for delay, dt0, y0 in [(0.5, 0.1, 2), (0.5, 0.125, 2), (0.7, 0.1, 2), (0.3, 0.01, 2), (0.5, 0.1, 1)]:
            x = np.array([1, delay, 1, y0], dtype)
            close(
                gradient(x, dt0),
                jax.grad(lambda x: feedback_solution(*x, 1.55))(x),
                1e-7 if dtype == np.float64 else 1e-3,
            )


@slow
def test_a_delay_that_swings_quickly():
    """y′ = −1 while the history is read, and otherwise it reads the line 2 − s at s = t − delay."""

    def delay(t, mean):
        return mean + 0.5 * jnp.sin(20 * t)

    def solved(mean):
        term = ode.DelayTerm(lambda t, y, past, _: -past[0], lambda t, y, _: [delay(t, mean)], lambda t, _: 1.0)
        return solve(term, 0, 2.3, 2.0).ys[0]

    def by_quadrature(mean, ts=np.linspace(0, 2.3, 4_000_001)):
        s = ts[1:] - ts[1] / 2 - np.asarray(delay(ts[1:] - ts[1] / 2, mean))
        return 2 - ts[1] * np.where(s < 0, 1, 2 - s).sum()

    value, slope = jax.value_and_grad(solved)(1.7)
    close(value, by_quadrature(1.7), 1e-5)
    close(slope, (by_quadrature(1.701) - by_quadrature(1.699)) / 2e-3, 3e-3)


@slow
def test_the_time_at_which_a_delay_jumps():
    """After the jump the field reads the history again."""

    def solved(jump):
        delays = lambda t, y, _: [jnp.where(t < jump, 0.5, 1.6)]  # noqa: E731
        return solve(ode.DelayTerm(lambda t, y, past, _: -past[0], delays, lambda t, _: 1.0), 0, 1.5, 2.0).ys[0]

    def exact(jump):
        return 1.5 - 2 * (jump - 0.5) + (jump - 0.5) ** 2 / 2 - (1.5 - jump)

    close(jax.value_and_grad(solved)(0.8), jax.value_and_grad(exact)(0.8))


@slow
def test_a_piecewise_constant_argument():
    """y′ = −rate y(⌊t⌋), where y(0) is `y0` and not the history."""

    def solved(rate):
        term = ode.DelayTerm(
            lambda t, y, past, _: -rate * past[0], lambda t, y, _: [t - jnp.floor(t)], lambda t, _: 0.0
        )
        return solve(term, 0, 3.5, 2.0).ys[0]

    close(jax.value_and_grad(solved)(0.3), jax.value_and_grad(lambda rate: 2 * (1 - rate) ** 3 * (1 - rate / 2))(0.3))


def test_a_delay_near_the_precision_of_the_time():
    """To first order the delay raises the rate from 1 to 1 + τ."""
    gradient = jax.jit(jax.grad(lambda delay: solve(_lagging(delay), 0, 2.5, 1.0).ys[0]))
    close([gradient(delay) for delay in (1e-9, 1e-12, 1e-15, 1e-30)], -2.5 * np.exp(-2.5), 1e-6)


def _lagging(delay):
    return ode.DelayTerm(lambda t, y, delayed, _: -delayed[0], delay[None], lambda t, _: 1.0)
