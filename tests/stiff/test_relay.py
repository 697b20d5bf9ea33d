"""The default stiff method on a system of middling size, where `BDF` begins and `Rodas5P` may take over."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import odesolve as ode
from tests.common import close, solve

MASSES = 12
SPRINGS = np.diff(np.pad(np.eye(MASSES), ((1, 1), (0, 0))), 2, axis=0)
TIMES = np.array([0.5, 10.0])


def test_kinetics_seldom_factorise():
    rates = np.geomspace(1e5, 0.1, 30)

    def chain(t, y, _):
        return jnp.pad(rates * y, (1, 0))[:-1] - rates * y

    sol = solve(chain, 0, 10, np.eye(30)[0], solver=ode.AutoSwitch())
    close(sol.ys[0], scipy.linalg.expm(10 * (np.diag(rates[:-1], -1) - np.diag(rates)))[:, 0], 1e-6)
    assert sol.stats["num_factorisations"] < sol.stats["num_steps"] / 4


@pytest.mark.slow
def test_stiff_springs_solve_within_max_steps_and_have_a_gradient():
    """They follow their load closely. `BDF` alone takes tens of thousands of steps."""

    def displacements(load):
        def field(t, y, load):
            x, v = y.reshape(2, MASSES)
            return jnp.concatenate([v, 1e8 * (SPRINGS @ x + load * jnp.sin(t) ** 3) - 100 * v])

        controller, saveat = ode.PIDController(1e-5, 1e-5), ode.SaveAt(ts=TIMES)
        sol = solve(
            field, 0, 10, np.zeros(2 * MASSES), load, solver=ode.AutoSwitch(), controller=controller, saveat=saveat
        )
        return sol.ys[:, 0], sol.stats["num_stiff_steps"]

    expected = -np.linalg.solve(SPRINGS, np.ones(MASSES))[0] * np.sin(TIMES) ** 3
    (values, steps), slopes = displacements(1.0), jax.jacrev(displacements, has_aux=True)(1.0)[0]
    assert steps > 2048
    close([values, slopes], [expected] * 2, 1e-3)


def test_stored_interpolants_keep_their_form():
    def shapes(solver):
        saveat = ode.SaveAt(dense=True, solver_state=True)
        sol = jax.eval_shape(lambda: solve(lambda t, y, _: -y, 0, 1, np.ones(30), solver=solver, saveat=saveat))
        return [x.shape for x in jax.tree.leaves(sol)]

    assert shapes(ode.AutoSwitch()) == shapes(ode.AutoSwitch(stiff=ode.Rodas5P()))
