import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import odesolve as ode
from tests.common import FAMILIES, close, each, solve


@each(ode.Rodas5P(), ode.Radau5(), ode.BDF(), quick=["Rodas5P"])
def test_a_diode_starts_from_its_supply_voltage(solver):
    def current(v, supply):
        return (supply - v) / 200 - 1e-12 * jnp.expm1(v / 0.025)

    term = ode.ODETerm(lambda t, y, supply: jnp.stack([y[1], current(y[1], supply)]), mass_matrix=np.diag([1.0, 0]))
    voltage = jax.jit(lambda supply: solve(term, 0, 1, jnp.stack([0, supply]), supply, solver=solver).ys[0, 1])
    for supply in (5.0, 12.0):
        close(voltage(supply), scipy.optimize.brentq(current, 0, 1, (supply,)))


@each(*FAMILIES[1:], quick=["BDF"])
@pytest.mark.parametrize("jump_ts", [[3600.0], pytest.param(None, marks=pytest.mark.slow)])
def test_a_transient_after_a_jump_that_is_shorter_than_a_float(solver, jump_ts):
    with jax.enable_x64(False):
        controller = ode.PIDController(1e-3, 1e-3, jump_ts=jump_ts)
        field = lambda t, y, args: 2000 * (jnp.where(t < 3600, 1, 4) - y)  # noqa: E731
        if isinstance(solver, ode.KenCarp4):
            field = ode.MultiTerm(ode.ODETerm(lambda t, y, args: 0 * y), ode.ODETerm(field))
        close(solve(field, 0, 7200, 0.0, solver=solver, controller=controller).ys[0], 4, 1e-3)


@each(*FAMILIES, quick=["Tsit5"])
def test_a_first_step_that_is_shorter_than_a_float(solver):
    def last(k):
        return solve(lambda t, y, k: k / y, 5, 6, 300.0, k, solver=solver, controller=ode.PIDController(1e-6, 1e-6)).ys[
            0
        ]

    close(jax.value_and_grad(last)(2e30), (2e15, 5e-16), 1e-3, atol=0)


def test_the_same_in_solve_ivp():
    close(ode.solve_ivp(lambda t, y: 2e30 / y, (5, 6), [300], "LSODA", rtol=1e-6).y[0, -1], 2e15, 1e-4)


@pytest.mark.parametrize("method", ["BDF", *(pytest.param(x, marks=pytest.mark.slow) for x in ("Radau", "LSODA"))])
def test_a_prediction_outside_the_fields_domain(method):
    result = ode.solve_ivp(lambda t, x: 1.5 * x**2.7 / (6**2.7 + x**2.7) - 3.5 * x, (0, 40), [0.4], method)
    assert result.success
    close(result.y[0, -1], 0, 1e-6)


def test_a_blow_up_still_collapses():
    solution = solve(lambda t, y, args: y**2, 0, 2, 1.0, throw=False)
    assert solution.result == ode.RESULTS.step_size_collapsed
    close(solution.t_reached, 1, 1e-6)
