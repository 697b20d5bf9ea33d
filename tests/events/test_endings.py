"""Derivatives of solves that an event ends, or that have more events than there is room for."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
import scipy.optimize
from jax import grad, jacfwd, jit, vmap

import odesolve as ode
from tests.common import close, each, solve

slow = pytest.mark.slow
STEADY = ode.Event(ode.steady_state_event())


def exchange(t, y, k):
    flux = k * y[0] - 3 * y[1]
    return jnp.stack([-flux, flux])


@each(ode.Tsit5(), ode.BDF(), quick=["Tsit5"])
def test_a_start_that_is_steady_already(solver):
    def level(k, y0):
        return solve(exchange, 0, np.inf, y0, k, solver=solver, event=STEADY).ys[0, 0]

    gradient = jit(grad(level, (0, 1)))
    for start in (0.75, 0.75 + 1e-7, 0.2):
        close(np.hstack(gradient(1.0, np.array([start, 1 - start]))), [-3 / 16, 0.75, 0.75], 1e-6)


@slow
def test_the_second_derivative_of_a_steady_start():
    def level(k):
        return solve(exchange, 0, np.inf, np.array([0.75, 0.25]), k, event=STEADY).ys[0, 0]

    close([jacfwd(level)(1.0), jax.hessian(level)(1.0)], [-3 / 16, 6 / 64], 1e-6)


@slow
def test_a_steady_start_of_many_states():
    def mean(rate):
        return solve(lambda t, y, k: 1 - k * y * (1 + np.arange(100) / 50), 0, 99, y0, rate, event=STEADY).ys.mean()

    y0 = 1 / (1 + np.arange(100) / 50)
    close(grad(mean)(1.0), -y0.mean(), 1e-6)


@pytest.mark.xla
def test_a_steady_state_that_depends_on_the_way_there():
    """The final size of an epidemic."""

    def field(t, y, r):
        return jnp.stack([-r * y[0] * y[1], r * y[0] * y[1] - y[1]])

    gradient = grad(lambda r: solve(field, 0, np.inf, np.array([0.99, 0.01]), r, event=STEADY).ys[0, 0])(2.0)
    spared = scipy.optimize.brentq(lambda s: np.log(s / 0.99) + 2 * (1 - s), 0.01, 0.5, xtol=1e-14)
    close(gradient, -(1 - spared) / (1 / spared - 2), 1e-6)


@slow
def test_a_steady_start_of_a_very_stiff_system():
    def level(p):
        def field(t, y, p):
            return jnp.stack([1e9 * (p - y[0]), 0.01 * (y[0] - y[1])])

        return solve(field, 0, np.inf, np.ones(2), p, solver=ode.Rodas5P(), event=STEADY).ys[0, 1]

    close(grad(level)(1.0), 1)


@slow
def test_a_steady_state_that_only_the_time_brings_about():
    def level(a):
        return solve(lambda t, y, a: jnp.stack([a * jnp.exp(-t), -y[1]]), 0, 99, np.ones(2), a, event=STEADY).ys[0, 0]

    close(grad(level)(1.0), 1, 1e-6)


def passage(drift, noise, key, **options):
    """The time at which the first component reaches 1."""
    path = ode.VirtualBrownianTree(0, 20, 1e-3, (), key)
    terms = ode.MultiTerm(
        ode.ODETerm(lambda t, y, _: jnp.stack([drift, 0])), ode.ControlTerm(lambda t, y, _: jnp.array(noise), path)
    )
    event = ode.Event(lambda t, y, _: y[0] - 1, optx.Newton(1e-9, 1e-9))
    return ode.diffeqsolve(terms, ode.Euler(), 0, 20, 0.01, np.zeros(2), event=event, **options).ts[0]


def test_an_event_that_noise_drives_has_no_derivative():
    keys = jax.random.split(jax.random.key(0), 400)

    def mean(drift, **options):
        return vmap(lambda key: passage(drift, [0.5, 0], key, **options))(keys).mean()

    close(mean(2.0), 0.5, 0.1)
    with pytest.raises(Exception, match="Noise drives the condition"):
        grad(mean)(2.0)
    assert np.isnan(grad(mean)(2.0, throw=False))


def test_noise_in_another_component_leaves_an_event_its_derivative():
    close(grad(passage)(2.0, [0, 0.5], jax.random.key(0)), -0.25)


def swinging(p, **options):
    def field(t, y, p):
        return [y[1], -p * y[0]]

    return ode.solve_ivp(field, (0, 500), [1, 0], t_eval=[500], args=(p,), rtol=1e-8, atol=1e-10, **options)


@pytest.mark.filterwarnings("ignore:`t_events` and `y_events` lack")
def test_solve_ivp_goes_on_beyond_its_room_for_events():
    w = np.sqrt(0.7)
    found = jax.value_and_grad(lambda p: swinging(p, events=lambda t, y, p: y[0]).y[0, 0])(0.7)
    close(found, [np.cos(500 * w), -250 / w * np.sin(500 * w)], 1e-4)


@slow
def test_solve_ivp_says_how_many_events_it_dropped_and_keeps_the_last():
    def stop(t, y, p):
        return t - 400

    stop.terminal = True
    with pytest.warns(RuntimeWarning, match="lack the last 63 of the events"):
        zeros, stops = jit(lambda p: swinging(p, events=[lambda t, y, p: y[0], stop]).t_events)(1.0)
    close(zeros, np.pi * (0.5 + np.arange(64)), 1e-6)
    close(stops[0], 400)
