"""Switches that depend on the state, those that are not located, and operations that only look like one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import FAMILIES, close, each, paired, solve


def end(field, t0, t1, y0, args=None, **options):
    return solve(field, t0, t1, y0, args, **options).ys[-1]


def valve(t, y, p):
    return jnp.where(y < p[1], p[0], 0.5) - p[2] * y


def filled(p):
    rate, level, leak = p
    when = -jnp.log(1 - leak * level / rate) / leak
    return 0.5 / leak + (level - 0.5 / leak) * jnp.exp(leak * (when - 3))


P = np.array([2.0, 1.0, 0.1])
LOOSE = ode.PIDController(1e-5, 1e-5)


@pytest.mark.native
def test_a_rate_that_ends_at_a_level():
    close(jax.grad(lambda k: end(lambda t, y, k: jnp.where(y < 1, k, 0.5), 0, 3, 0.0, k))(2.0), 0.125)


@pytest.mark.native
@paired(quick=2, solver=[*FAMILIES, ode.HalfSolver(ode.Bosh3()), ode.Vern9()], mode=[jax.jacfwd, jax.grad])
def test_a_valve(solver, mode):
    close(mode(lambda p: end(valve, 0, 3, 0.0, p, solver=solver))(P), jax.grad(filled)(P), 1e-5)


@pytest.mark.slow
def test_second_derivatives():
    close(jax.hessian(lambda p: end(valve, 0, 3, 0.0, p))(P), jax.hessian(filled)(P), 1e-5)


@pytest.mark.native
@pytest.mark.parametrize("members", [3, pytest.param(70, marks=pytest.mark.slow)])
def test_each_member_has_its_own_switch(members):
    ps = P * np.linspace(0.7, 1.5, members)[:, None]
    close(jax.vmap(jax.grad(lambda p: end(valve, 0, 3, 0.0, p)))(ps), jax.vmap(jax.grad(filled))(ps), 1e-6)


def test_backwards_in_time():
    """The way back from where the solve ended is the inverse map."""
    forwards = jax.grad(lambda y0: end(valve, 0, 3, y0, P))(0.0)
    close(forwards, np.exp(-0.3) * 0.4 / 1.9, 1e-6)
    close(jax.grad(lambda y1: end(valve, 3, 0, y1, P))(filled(P)), 1 / forwards, 1e-6)


@pytest.mark.xla
def test_an_oscillator_that_switches_many_times():
    """x″ = −k sign x has the quarter period √(2/k), and passes through 0 at the speed √(2k)."""

    def exact(k):
        late = 20 - 13 * jnp.sqrt(2 / k)
        return -jnp.sqrt(2 * k) * late + k * late**2 / 2

    def position(k):
        solution = solve(lambda t, y, k: {"x": y["v"], "v": -k * jnp.sign(y["x"])}, 0, 20, {"x": 1.0, "v": 0.0}, k)
        return solution.ys["x"][0], solution.stats["num_located_switches"]

    (value, count), slope = jax.value_and_grad(position, has_aux=True)(1.0)
    close((value, slope), jax.value_and_grad(exact)(1.0), 1e-6)
    assert count == 7


def test_switches_at_one_moment_have_their_own_derivatives():
    def ends(rates):
        return end(lambda t, y, k: jnp.where(y < 1, k, 0.5), 0, 3, np.zeros(64), rates)

    close(jax.grad(lambda k: ends(k) @ np.arange(64.0))(np.full(64, 2.0)), 0.125 * np.arange(64), 1e-6)


@pytest.mark.native
def test_a_switch_that_an_effect_jumps_over():
    def last(k):
        event = ode.Event(lambda t, y, args, **_: y - 2, effect=lambda t, y, args: 0 * y, max_events=5)
        return end(lambda t, y, k: jnp.where(y < 1, k, 0.5), 0, 3.5, 0.0, k, event=event)

    close(jax.value_and_grad(last)(2.0), (1.25, 0.25), 1e-6)


def test_a_level_that_moves_with_time():
    def last(a):
        return end(lambda t, y, a: jnp.where(y < a - t, 1.0, 3.0), 0, 2, 0.0, a)

    close(jax.value_and_grad(last)(1.0), (5, -1))


@pytest.mark.native
@each(ode.Rodas5P(), ode.BDF(), quick=["Rodas5P"])
def test_a_constraint_that_jumps(solver):
    def field(t, y, k):
        return jnp.stack([y[1], y[1] - jnp.where(y[0] < 1, k, 0.5)])

    def last(k):
        return end(ode.ODETerm(field, mass_matrix=np.diag([1.0, 0])), 0, 3, np.r_[0.0, 2], k, solver=solver)[0]

    close(jax.value_and_grad(last)(2.0), (2.25, 0.125), 1e-6)


def test_a_branch_that_is_nan_beyond_its_switch():
    def field(t, y, args):
        return jnp.where(y > 0, -1 - jnp.sqrt(y), -1.0)

    close(end(field, 0, 2, 1.0), -2 * np.log(2), 1e-6)


SLIDING = {
    "thermostat": (lambda t, y, args: jnp.where(y < 1, 2.0, 0.0) - y, 0.0, 1),
    "friction": (lambda t, y, args: -jnp.sign(y) + 0.3 * jnp.sin(t), 1.0, 0),
}


@pytest.mark.parametrize("name", SLIDING)
def test_a_solution_that_slides_still_ends(name):
    field, y0, y1 = SLIDING[name]
    options = {"controller": ode.PIDController(1e-3, 1e-3), "max_steps": 100_000}
    located, plain = (solve(field, 0, 4, y0, locate_switches=flag, **options) for flag in (True, False))
    close(located.ys[0], y1, 0.05)
    assert located.stats["num_steps"] <= 2 * plain.stats["num_steps"]


ACTIVATIONS = """
    celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax mish relu relu6 selu sigmoid silu
    soft_sign softmax softplus sparse_plus sparse_sigmoid squareplus standardize
""".split()  # noqa: SIM905
CONTINUOUS = {name: getattr(jax.nn, name) for name in ACTIVATIONS} | {
    "abs": abs,
    "clip": lambda y: jnp.clip(y, 0, 1),
    "interp": lambda y: jnp.interp(y, np.r_[0.0, 1], np.r_[1.0, 0]),
    "sinc": jnp.sinc,
    "own relu": lambda y: jnp.where(y > 0, y, 0.1 * y),
    "own elu": lambda y: jnp.where(y > 0, y, jnp.exp(y) - 1),
    "drag": lambda y: jnp.sign(y) * y**2,
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_continuous_field_has_no_switch(name):
    shapes = jax.eval_shape(lambda y: solve(lambda t, y, args: CONTINUOUS[name](y), 0, 1, y).stats, np.ones(3))
    assert "num_located_switches" not in shapes


def test_a_continuous_field_has_the_trace_that_it_has_with_no_search():
    def field(t, y, args):
        return jax.nn.relu(y) + jax.nn.leaky_relu(y * t)

    located, plain = (
        jax.jit(lambda y, flag=flag: end(field, 0, 1, y, locate_switches=flag, throw=False)).lower(np.ones(3)).as_text()
        for flag in (True, False)
    )
    assert located == plain


@pytest.mark.parametrize("size", [129, pytest.param(1000, marks=pytest.mark.slow)])
def test_no_count_of_switches_changes_the_answer(size):
    starts = np.linspace(-0.5, 0, size)

    def mean(level):
        solution = solve(lambda t, y, c: jnp.where(y < c, 1, 3), 0, 2, starts, level, max_steps=100)
        return solution.ys.mean(), solution.stats["num_located_switches"]

    (value, count), slope = jax.value_and_grad(mean, has_aux=True)(1.0)
    close((value, slope), (1 + 3 * (1 + starts.mean()), -2))
    assert count == mean(1.0)[1] == size


def test_a_switch_of_many_elements_that_is_only_a_kink_is_let_go():
    """y′ = max(y, c), in a form that does not show that it is continuous."""
    starts = np.linspace(0, 0.9, 5000)

    def mean(c):
        solution = solve(lambda t, y, c: jnp.where(2 * y < 2 * c, c, y), 0, 2, starts, c, controller=LOOSE)
        return solution.ys.mean(), solution.stats["num_steps"]

    (value, steps), slope = jax.value_and_grad(mean, has_aux=True)(1.0)
    close((value, slope), jax.value_and_grad(lambda c: jnp.mean(c * jnp.exp(1 + starts / c)))(1.0), 1e-3)
    assert steps < len(starts) / 10


QUOTIENTS = {
    "div": lambda x, k: x / (x + k),
    "reciprocal": lambda x, k: x * (1 / (x + k)),
    "negative power": lambda x, k: x * (x + k) ** -1,
    "power": lambda x, k: abs(x) ** k,
}


@paired(name=list(QUOTIENTS))
def test_a_jump_that_only_looks_continuous(name):
    def last(x0):
        field = lambda t, y, k: jnp.stack([1, jnp.where(y[0] > 0, QUOTIENTS[name](y[0], k), 0)])  # noqa: E731
        return end(field, 0, 2, jnp.stack([x0, 0]), jnp.array(0.0))[1]

    close(jax.value_and_grad(last)(-1.0), (1, 1), 1e-6)


def straight_through(x):
    soft = jax.nn.sigmoid(10 * x)
    return soft + jax.lax.stop_gradient((x > 0) - soft)


def half_stopped(x):
    hard = 1.0 * (x > 0)
    return (hard + jax.jit(lambda x: jax.lax.stop_gradient(x))(hard)) / 2


# Each is a step from 0 to 1, with the derivative of its area.
STOPPED = {
    "straight through": (straight_through, -np.tanh(5)),
    "half of it": (half_stopped, -0.5),
    "before it": (lambda x: jax.lax.stop_gradient(x) > 0, 0),
}


@pytest.mark.parametrize("reads", ["state", pytest.param("time", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", STOPPED)
def test_a_switch_behind_stop_gradient_does_not_move(name, reads):
    step, slope = STOPPED[name]

    def area(p, t0):
        field = lambda t, y, p: jnp.stack([1.0, step((y[0] if reads == "state" else t) - p)])  # noqa: E731
        return end(field, t0, 2, jnp.stack([t0, 0]), p)[1]

    close(jax.value_and_grad(area)(1.0, 0.0), (1, slope), 1e-6)
    if name != "straight through":  # Its slope in time is made up too.
        close(jax.grad(area, 1)(1.0, 0.0), 0)


@pytest.mark.parametrize("choose", [jnp.where, lambda flag, a, b: jax.lax.cond(flag, lambda: a, lambda: b)])
def test_strict_promotion(choose):
    def last(s):
        return end(lambda t, y, s: choose(t < s, 1.0, 2.0) + choose(y < 3.0, 0.0, 1.0), 0, 10, 0.0, s)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        close(jax.value_and_grad(last)(7.5), (19.5, -1))


def test_a_gradient_can_be_exported():
    gradient = jax.jit(jax.grad(lambda k: end(lambda t, y, k: jnp.where(y < 1, k, 0.5), 0, 3, 0.0, k, throw=False)))
    with ode.backend("xla"):
        close(jax.export.export(gradient)(2.0).call(2.0), 0.125)


def test_a_failure_is_reported_from_a_gradient_outside_jit():
    with pytest.raises(RuntimeError, match="t = "):
        jax.grad(lambda p: solve(lambda t, y, p: jnp.where(y > 1, p * y * y, 1), 0, 10, 0.0, p).ys[0])(2.0)
