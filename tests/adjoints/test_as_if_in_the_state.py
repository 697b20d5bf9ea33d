"""A derivative is about as accurate as its sensitivity equation would be, and its control breaks no solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, jacfwd, jit, vmap

import odesolve as ode
from tests.common import close, each, solve

slow = pytest.mark.slow
UNCONTROLLED = ode.RecursiveCheckpointAdjoint(control_sensitivities=False)
FREQUENCIES = np.linspace(0.5, 20, 200)
WAVE = np.sin(50) / 5  # The integral of cos 5t over [0, 10].


@each(ode.Tsit5(), ode.Rodas5P(), ode.BDF(), quick=["Tsit5"])
def test_no_frequency_is_stepped_over(solver):
    @jit
    def errors(w, rtol, atol):
        def final(a):
            controller = ode.PIDController(rtol, atol)
            return solve(lambda t, y, a: a * jnp.cos(w * t), 0, 10, 1.0, a, solver=solver, controller=controller).ys[0]

        return abs(w * grad(final)(0.0) - jnp.sin(10 * w))  # In amplitudes.

    assert vmap(errors, (0, None, None))(FREQUENCIES, 1e-4, 1e-4).max() < 0.01
    # So loose a tolerance lets a step pass by chance, as it does if the sensitivity is part of the state.
    assert np.sum(vmap(errors, (0, None, None))(FREQUENCIES, 1e-3, 1e-6) > 0.05) <= 2


@pytest.mark.parametrize("derivative", [grad, pytest.param(jacfwd, marks=slow)])
def test_a_small_component_beside_a_large_one(derivative):
    @jit
    def slope(a, large):
        def final(p):
            def field(t, y, p):
                return jnp.stack([large * p[0] + p[1], p[0] * jnp.cos(5 * t)])

            return solve(field, 0, 10, np.ones(2), p, controller=ode.PIDController(1e-5, 1e-5)).ys[0, 1]

        return derivative(final)(jnp.stack([a, 0.0]))[0]

    close([slope(a, large) for a in (0.0, 1e-9) for large in (1.0, 1e4, 1e8)], WAVE, 1e-3)


def test_an_oscillation_beside_another_parameter_s_drift():
    @jit
    def gradient(p):
        def final(p):
            controller = ode.PIDController(1e-3, 1e-6)
            return solve(lambda t, y, p: 1 - p[0] * y + p[1] * jnp.sin(5 * t), 0, 33, 0.0, p, controller=controller).ys[
                0
            ]

        return grad(final)(p)[1]

    for k, a in [(0.01, 0), (0.01, 1e-3), (0.1, 0), (0.1, 1e-3), (1, 1e-3)]:
        exact = (k * np.sin(165) - 5 * np.cos(165) + 5 * np.exp(-33 * k)) / (k**2 + 25)
        close(gradient(np.array([k, a], float)), exact, 0, 2e-3)


def test_a_brief_pulse_in_the_derivative_while_the_solution_sets_the_steps():
    def final(a, centre):
        def field(t, y, a):
            return jnp.stack([y[1], -y[0], a * jnp.exp(-(((t - centre) / 0.05) ** 2))])

        return solve(field, 0, 20, np.array([1.0, 0, 0]), a, controller=ode.PIDController(1e-7, 1e-7)).ys[0, 2]

    close(vmap(grad(final), (None, 0))(0.0, np.linspace(5, 15, 16)), 0.05 * np.sqrt(np.pi), 1e-5)


def cascade(t, y, p):
    """Written as a code generator does: each flux is multiplied by a volume, and each rate divided by it again."""
    volume, (bind, activate, decay) = p[0], p[1:]
    fluxes = volume * jnp.stack([bind * y[0] * jnp.where(t > 4, 1, 0), activate * y[1] * y[2], decay * y[3]])
    return jnp.stack([-fluxes[0], fluxes[0], fluxes[2] - fluxes[1], fluxes[1] - fluxes[2]]) / volume


@each(ode.Rodas5P(), ode.BDF(), quick=["BDF"])
def test_a_parameter_that_cancels_costs_no_steps(solver):
    def final(p):
        controller = ode.PIDController(1e-8, 1e-12)
        sol = solve(cascade, 0, 20, np.array([1.0, 0, 50, 0]), p, solver=solver, controller=controller)
        return sol.ys[0, 3], sol.stats["num_steps"]

    p = np.array([0.7, 0.3, 2e3, 1e3])
    gradient, steps = grad(final, has_aux=True)(p)
    assert steps < 1.5 * final(p)[1]
    receptor = 1 - np.exp(-0.3 * 16)
    close(gradient[np.array([0, 2])], [0, 50e3 * receptor / (2e3 * receptor + 1e3) ** 2], 1e-4, 1e-9)


def test_steps_for_the_derivative_do_not_count_against_max_steps():
    def final(w, max_steps):
        def field(t, y, w):
            return jnp.stack([y[1], -y[0], (w - 1) * jnp.cos(6 * t)])

        sol = solve(field, 0, 30, np.array([1.0, 0, 0]), w, max_steps=max_steps)
        return sol.ys[0, 2], sol.stats["num_steps"]

    enough = int(final(1.0, 4096)[1])
    gradient, steps = grad(final, has_aux=True)(1.0, enough)
    assert steps > enough
    close(gradient, np.sin(180) / 6, 1e-5)


def at_rest_but_stiff(t, y, d):
    return [d - 1e6 * y[0], 1e6 * y[0] - y[1], -0.1 * y[2]]


@pytest.mark.parametrize("transform", [grad, pytest.param(lambda fn, **_: jit(jacfwd(fn, **_)), marks=slow)])
def test_a_stiff_derivative_turns_the_default_method_stiff(transform):
    def final(d):
        result = ode.solve_ivp(at_rest_but_stiff, (0, 100), [0, 0, 1], t_eval=[100], args=(d,), max_steps=100_000)
        return result.y[1, 0], result.nfev

    gradient, evaluations = transform(final, has_aux=True)(0.0)
    close(gradient, 1, 1e-3)
    assert evaluations < 2000


def blowing_up(rates, **options):
    """It fails at t = 1. The second rate would act only later."""

    def field(t, y, rates):
        return rates[0] * y**2 + jnp.where(t > 1.5, rates[1], 0)

    return solve(field, 0, 2, 1.0, rates, saveat=ode.SaveAt(ts=[0.5, 2]), throw=False, **options).ys


@pytest.mark.xla
def test_a_row_that_a_failed_solve_did_not_reach_has_no_derivative():
    rates = np.array([1.0, 1.0])
    for jacobian in (jacfwd(blowing_up)(rates), jax.jacrev(blowing_up)(rates)):
        close(jacobian[0], [2, 0], 1e-6)
        assert np.isnan(jacobian[1]).all()


@slow
def test_an_unreached_row_spoils_only_the_members_and_losses_that_use_it():
    def loss(shared, rates):
        ys = vmap(lambda rate: blowing_up(shared * rate, adjoint=UNCONTROLLED))(rates)
        return ys[:, 0].sum() + ys[0, 1]

    rates = np.array([[0.25, 0], [1, 0]])
    close(jit(grad(loss))(1.0, rates), 0.125 / 0.875**2 + 2 + 2, 1e-6)
    own = grad(loss, 1)(1.0, rates[::-1])
    assert np.isnan(own[0]).all()
    close(own[1], [0.5 / 0.875**2, 0], 1e-6)


def test_a_row_beyond_an_event_has_a_derivative_of_zero():
    def rows(rate):
        event = ode.Event(lambda t, y, _: t > 1)
        return solve(
            lambda t, y, k: k * y, 0, 9, 1.0, rate, saveat=ode.SaveAt(ts=[0.5, 9]), event=event, throw=False
        ).ys

    close(jacfwd(rows)(1.0), [0.5 * np.exp(0.5), 0])
