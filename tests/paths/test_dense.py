import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import close, decay, solve

DENSE = ode.SaveAt(dense=True)


@pytest.mark.parametrize(("t0", "t1"), [(1.0, 3.0), (3.0, 1.0)])
def test_evaluate_and_derivative(t0, t1):
    sol = solve(decay, t0, t1, np.exp(-t0), 1.0, saveat=DENSE)
    ts = np.linspace(1, 3, 12).reshape(3, 4)
    close(sol.evaluate(ts), np.exp(-ts))
    close(sol.derivative(ts), -np.exp(-ts), 1e-6)
    close(sol.evaluate(2, 3), np.exp(-3) - np.exp(-2))
    close(jax.jit(jax.vmap(jax.grad(sol.evaluate)))(ts[0]), -np.exp(-ts[0]), 1e-6)
    assert np.isnan(sol.evaluate(np.array([0.99, 3.01, np.nan]))).all()
    assert (sol.interpolation.t0, sol.interpolation.t1) == (t0, t1)


def test_left_picks_the_side_of_a_kink():
    steps = ode.StepTo([0, 1, 2])
    sol = solve(lambda t, y, args: t, 0, 2, 0.0, solver=ode.Euler(), controller=steps, saveat=DENSE)
    assert (sol.derivative(1), sol.derivative(1, left=False), sol.derivative(0), sol.derivative(2, left=False)) == (
        0,
        1,
        0,
        1,
    )


def test_a_failed_solve_is_nan_beyond_its_end():
    sol = solve(decay, 0, 30, 1.0, 1.0, saveat=DENSE, max_steps=5, throw=False)
    close(sol.evaluate(sol.t_reached), np.exp(-sol.t_reached))
    assert np.isnan(sol.evaluate(1.01 * sol.t_reached))
    unstarted = solve(decay, 0, 30, 1.0, 1.0, saveat=DENSE, max_steps=0, throw=False)
    assert unstarted.evaluate(0) == 1
    assert np.isnan(unstarted.evaluate(1))


def test_no_span():
    assert solve(decay, 2, 2, 5.0, 1.0, saveat=DENSE).evaluate(2) == 5


def test_a_batch_of_solutions_passes_through_jit():
    rates = jnp.array([0.5, 2.0])
    sols = jax.jit(jax.vmap(lambda rate: solve(decay, 0, 1, 1.0, rate, saveat=DENSE, max_steps=64)))(rates)
    close(jax.vmap(lambda sol: sol.evaluate(0.3))(sols), np.exp(-0.3 * rates))
    with pytest.raises(ValueError, match="batch"):
        sols.evaluate(0.3)


def test_without_dense_output():
    with pytest.raises(ValueError, match=r"SaveAt\(dense=True\)"):
        solve(decay, 0, 1, 1.0, 1.0).evaluate(0.5)
