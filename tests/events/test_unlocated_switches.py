"""A derivative that would leave out a moving switch is an error, and no other is."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

import odesolve as ode
from tests.common import close, paired, solve

pytestmark = pytest.mark.filterwarnings("error")
LOOSE = ode.PIDController(1e-3, 1e-3)
NOISY = {"solver": ode.HalfSolver(ode.ItoMilstein()), "controller": LOOSE, "dt0": 0.1}
BACKSOLVE = {"adjoint": ode.BacksolveAdjoint()}


def end(field, y0, args, **options):
    return solve(field, 0, 1, y0, args, **options).ys[-1]


def dosed(t, y, s):
    return jnp.where(t < s, 1.0, 0.0) - y


def valve(t, y, s):
    return jnp.where(y < s, 1.0, 2.0)


def noisy(drift):
    path = ode.VirtualBrownianTree(0, 1, 1e-3, (), jax.random.key(0))
    return ode.MultiTerm(ode.ODETerm(drift), ode.ControlTerm(lambda t, y, s: 0.1, path))


def in_a_loop(t, y, s):
    return jax.lax.while_loop(lambda x: x[0] < 1, lambda x: (x[0] + 1, valve(t, y + x[1], s)), (0, 0.0))[1]


IN_TIME = {
    "in an SDE": lambda s, **k: end(noisy(dosed), 0.0, s, **NOISY, **k),
    "by `BacksolveAdjoint`": lambda s, **k: end(dosed, 0.0, s, **BACKSOLVE, **k),
}


@pytest.mark.parametrize("reason", IN_TIME)
def test_a_switch_in_time_is_refused_while_tracing(reason):
    with pytest.raises(ValueError, match=f"test_unlocated_switches.py.*{reason}.*locate_switches=False"):
        jax.eval_shape(jax.grad(IN_TIME[reason]), 0.5)
    jax.eval_shape(IN_TIME[reason], 0.5)
    jax.eval_shape(jax.grad(lambda s: IN_TIME[reason](s, locate_switches=False)), 0.5)


# The field and the options.
IN_STATE = {
    "sliding": (lambda t, y, s: jnp.where(y < s, 2.0, 0.0) - y, {"controller": LOOSE}),
    "argmax": (lambda t, y, s: 1.0 + jnp.argmax(jnp.stack([s, y])), {}),
    "argsort": (lambda t, y, s: 1.0 + jnp.argsort(jnp.stack([y, s]))[0], {}),
    "while_loop": (in_a_loop, {}),
    "SDE": (noisy(valve), NOISY),
    "BacksolveAdjoint": (valve, BACKSOLVE),
}


@paired(quick=2, name=list(IN_STATE))
def test_a_jump_that_is_stepped_across_fails_the_derivative(name):
    field, options = IN_STATE[name]

    def last(s, **others):
        solution = solve(field, 0, 1, 0.0, s, **options, **others)
        return solution.ys[0], solution.result

    derivative = jax.jacfwd if name == "while_loop" else jax.grad
    unchecked = jax.jit(derivative(lambda s: last(s, throw=False), has_aux=True))
    slope, result = unchecked(0.5)
    assert np.isnan(slope) and result == ode.RESULTS.switch_not_located
    slope, result = unchecked(5.0)  # It is never reached.
    assert slope == 0 and result == ode.RESULTS.successful
    assert last(0.5)[1] == ode.RESULTS.successful


def test_the_error_names_the_cure():
    field, options = IN_STATE["sliding"]
    with pytest.raises(RuntimeError, match=r"slides.*sigmoid.*locate_switches=False"):
        jax.grad(lambda s: end(field, 0.0, s, **options))(0.5)


# Each is continuous, though nothing shows that. The field, and the derivative of its end in the parameter at 0.5.
KINKS = {
    "argmax": (lambda t, y, s: (x := jnp.stack([s, y]))[jnp.argmax(x)], {}, 1),
    "BacksolveAdjoint": (lambda t, y, s: jnp.where(2 * y < 2 * s, s, y), BACKSOLVE, 1),
}


@paired(name=list(KINKS))
def test_a_kink_is_no_error(name):
    field, options, slope = KINKS[name]
    close(jax.grad(lambda s: solve(field, 0, 2, 0.0, s, **options).ys[0])(0.5), slope * np.e, 1e-5)


def test_a_ramp_and_a_wrapped_angle_by_the_backward_solve():
    close(jax.grad(lambda s: end(lambda t, y, s: jnp.where(t < s, t / s, 1.0), 0.0, s, **BACKSOLVE))(0.5), -0.5)
    close(jax.grad(lambda y0: end(lambda t, y, _: y % 7.0, y0, None, **BACKSOLVE))(1.0), np.e)


def test_a_jump_far_below_the_tolerance_is_no_error():
    def tidy(x):
        return x * (abs(x) > 1e-14)

    def total(rate):
        field = lambda t, y, rate: tidy(-rate * y) + tidy(1e-14 * jnp.sin(40 * t + y))  # noqa: E731
        return solve(field, 0, 1, np.linspace(0, 1, 200) ** 20, rate).ys.sum()

    close(jax.grad(total)(1.0), -np.exp(-1) * np.sum(np.linspace(0, 1, 200) ** 20))


def test_a_derivative_that_cannot_move_the_switch_is_no_error():
    close(jax.grad(lambda y0: end(dosed, y0, 0.55, **BACKSOLVE))(1.0), np.exp(-1), 1e-6)


def test_with_constant_steps_the_derivative_is_that_of_the_steps():
    options = {"solver": ode.Euler(), "controller": ode.ConstantStepSize(), "dt0": 0.125}
    close(jax.grad(lambda y0, s: end(dosed, y0, s, **options), (0, 1))(1.0, 0.55), (0.875**8, 0))


KNOTS, STAIR = np.array([-9.0, 0, 0, 9]), np.array([1.0, 1, 2, 2])


def mean_direction(parts):
    length = jnp.sqrt(functools.reduce(jnp.add, [x * x for x in parts]))
    return sum(x / length for x in parts) / len(parts)


# Each jumps as x passes zero, with no comparison.
HIDDEN = {
    "abs": lambda x: 2 + 0.5 * x / abs(x),
    "a repeated knot": lambda x: jnp.interp(x, KNOTS, STAIR),
    "arctan2": lambda x: 4 + jnp.arctan2(x, -1.0),
    "upside down": lambda x: 2 + abs(x + 0) / (x + 0) / 2,
    "a root": lambda x: 2 + x * (x**2) ** -0.5 / 2,
    "a norm": lambda x: 2 + ((v := x * np.array([3.0, 4])) / jnp.linalg.norm(v))[0],
    "a dot product": lambda x: 2 + ((v := x * np.array([3.0, 4])) / jnp.sqrt(v @ v))[0],
    "hypot": lambda x: 2 + (u := 3 * x + 0) / jnp.hypot(4 * x + 0, u),
    "a sum of squares": lambda x: 2 + (u := 3 * x + 0) / jnp.sqrt((4 * x + 0) ** 2 + u * u + (x + 0) ** 2),
    "a sum of sizes": lambda x: 2 + (u := 3 * x + 0) / (abs(4 * x + 0) + abs(u)),
    "a norm of components": lambda x: 2 + (u := 3 * x + 0) / jnp.linalg.norm(jnp.array([4 * x + 0, u])),
    "one component": lambda x: 2 + (v := x * np.array([3.0, 4]))[0] / jnp.linalg.norm(v),
    "a guarded quotient": lambda x: 2 + x / jnp.where(x == 0, 1.0, abs(x)) / 2,
    "a floor": lambda x: 2 + x / jnp.maximum(abs(x), 1e-30) / 2,
    "a long vector": lambda x: 2 + ((v := x * np.ones(9)) / jnp.linalg.norm(v))[0],
    "a long sum": lambda x: 2 + mean_direction([k * x + 0 for k in range(1, 50)]),
    "a stack": lambda x: 2 + (u := 3 * x + 0) / jnp.linalg.norm(jnp.stack([4 * x + 0, u])),
    "the arctan of a quotient": lambda x: 3 + jnp.arctan(0.5 / x),
    "traced knots": lambda x: jnp.interp(x, jnp.sort(KNOTS), STAIR),
    "LinearInterpolation": lambda x: ode.LinearInterpolation(KNOTS, STAIR).evaluate(x),
    "a branch": lambda x: jax.lax.cond(x < 7, lambda: 2 + x / abs(x) / 2, lambda: 2.5),
    "a loop": lambda x: jax.lax.fori_loop(0, 2, lambda i, total: total + x / abs(x) / 4, 2.0),
}


@paired(quick=3, name=list(HIDDEN))
def test_a_jump_with_no_comparison_fails_the_derivative(name):
    def last(s):
        solution = solve(lambda t, y, s: HIDDEN[name](y - s) + s / 9, 0, 1, 0.0, s, throw=False)
        return solution.ys[0], solution.result

    unchecked = jax.jit(jax.grad(last, has_aux=True))
    slope, result = unchecked(0.5)
    assert np.isnan(slope) and result == ode.RESULTS.switch_not_located
    slope, result = unchecked(6.0)  # It is never reached.
    assert np.isfinite(slope) and result == ode.RESULTS.successful


def test_such_a_jump_in_time_fails_only_a_derivative_that_moves_it():
    total = lambda s, k: end(lambda t, y, p: p[1] * HIDDEN["abs"](t - p[0]) + p[0], 0.0, (s, k))  # noqa: E731
    close(jax.grad(total, 1)(0.4, 1.0), 2.1, 1e-6)
    with pytest.raises(RuntimeError, match=r"v / abs\(v\).*jnp.sign"):
        jax.grad(total)(0.4, 1.0)


@pytest.mark.slow
def test_such_a_jump_in_a_python_function():
    def friction(t, y, mu):
        return [y[1], -y[0] - mu * y[1] / np.abs(y[1])]

    def last(mu):
        solution = ode.solve_ivp(friction, (0, 3), [0, 1], "RK45", [3], args=(mu,))
        return solution.y[0, 0], solution.success

    slope, success = jax.grad(last, has_aux=True)(0.1)
    assert np.isnan(slope) and not success


SPEEDS = {
    "hypot": lambda y: np.hypot(y[2], y[3]),
    "a sum of squares": lambda y: (y[2] * y[2] + y[3] * y[3]) ** 0.5,
    "the norm of a list": lambda y: np.linalg.norm([y[2], y[3]]),
    "the norm of a slice": lambda y: np.linalg.norm(y[2:]),
    "a dot product": lambda y: np.sqrt(y[2:] @ y[2:]),
}


@paired(quick=1, name=list(SPEEDS))
def test_friction_in_the_plane_fails_the_derivative_only_on_a_path_that_reverses(name):
    def friction(t, y, mu):
        speed = SPEEDS[name](y)
        return [y[2], y[3], -y[0] - mu * y[2] / speed, -y[1] - mu * y[3] / speed]

    def last(solve_ivp, x0, mu):
        solution = solve_ivp(friction, (0, 3), [x0, 0, 0.6, 0.8], "RK45", [3], args=(mu,), rtol=1e-10, atol=1e-12)
        return solution.y[0, 0], solution.success

    slope = jax.jit(jax.grad(functools.partial(last, ode.solve_ivp), 1, has_aux=True))
    on_a_line, success = slope(0.0, 0.1)
    assert np.isnan(on_a_line) and not success
    above, below = (last(scipy.integrate.solve_ivp, 0.5, mu)[0] for mu in (0.1001, 0.0999))
    close(slope(0.5, 0.1)[0], (above - below) / 2e-4, 1e-6)


# Each holds such an operation, and equals x or has its derivative.
SOUND = {
    "an angle": lambda x: jnp.tan(jnp.arctan2(x, -1.0)) * -1,
    "a signed square": lambda x: x / abs(x) * abs(x),
    "a component": lambda x: x / (length := jnp.hypot(x, 1 + x * x)) * length,
    "a length": lambda x: x / (length := jnp.sqrt(x**2 + (1 + x * x) ** 2)) * length,
    "a slope": lambda x: jnp.tan(jnp.arctan(x / (2 + x * x))) * (2 + x * x),
    "a repeated point": lambda x: jnp.interp(x, KNOTS, KNOTS),
    "straight through": lambda x: x + 1e-3 * jax.lax.stop_gradient(x / abs(x) - jnp.tanh(1e30 * x)),
}


@paired(quick=1, name=list(SOUND))
def test_such_an_operation_that_does_not_jump_is_no_error(name):
    """y = (s − 2) (1 − eᵗ)."""
    close(jax.grad(lambda s: end(lambda t, y, s: 2 + SOUND[name](y - s), 0.0, s))(0.5), 1 - np.e, 1e-6)
