"""Roots of values that are held at zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import close, each, solve

ROOTS = {
    "maximum": lambda x: jnp.sqrt(jnp.maximum(x, 0)),
    "power": lambda x: (4 * jax.nn.relu(x)) ** 0.5 / 2,
    "where": lambda x: jnp.sqrt(jnp.where(x > 0, x, 0)),
    "clip": lambda x: jnp.sqrt(jnp.clip(x, 0, 9)),
}


@pytest.mark.parametrize("name", ["maximum", *(pytest.param(x, marks=pytest.mark.slow) for x in list(ROOTS)[1:])])
def test_a_tank_that_runs_dry(name):
    """The second component gathers what flows out."""

    def gathered(level):
        def field(t, y, _):
            return jnp.stack([-1.0, ROOTS[name](y[0])])

        return solve(field, 0, 2, jnp.stack([level, 0])).ys[0, 1]

    close(jax.grad(gathered)(0.81), 0.9, 1e-4)


def test_a_root_with_no_floor_keeps_its_infinite_slope():
    slope = jax.jacfwd(lambda k: solve(lambda t, y, k: jnp.sqrt(k) + jnp.maximum(y, 0), 0, 1, 1.0, k).ys[0])(0.0)
    assert not np.isfinite(slope)


@each(ode.Euler(), ode.ItoMilstein(), quick=["Euler", "ItoMilstein"])
def test_the_cox_ingersoll_ross_process(solver):
    """Most of its paths touch zero. Its mean is 0.1 − 0.05 exp(−kt)."""

    def final(k, key):
        drift = ode.ODETerm(lambda t, x, k: k * (0.1 - jnp.maximum(x, 0)))
        noise = ode.ControlTerm(lambda t, x, k: 0.5 * ROOTS["maximum"](x), ode.VirtualBrownianTree(0, 2, 1e-3, (), key))
        return ode.diffeqsolve(ode.MultiTerm(drift, noise), solver, 0, 2, 0.01, 0.05, k).ys[0]

    keys = jax.random.split(jax.random.key(0), 4000)
    values, slopes = jax.vmap(jax.value_and_grad(final), (None, 0))(0.5, keys)
    assert np.isfinite(slopes).all()
    close(values.mean(), 0.1 - 0.05 / np.e, 0, 4 * values.std() / len(keys) ** 0.5)
    close(slopes.mean(), 0.1 / np.e, 0, 4 * slopes.std() / len(keys) ** 0.5)
