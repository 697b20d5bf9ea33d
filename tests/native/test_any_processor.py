"""A solve of each main kind, natively and against its closed form. They are few, so that an emulator can run them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import close, decay, solve
from tests.native.harness import needs_native

pytestmark = [needs_native, pytest.mark.native, pytest.mark.optimised, pytest.mark.slow]


def test_a_solve():
    close(solve(decay, 0, 1, 1.0, 2.0).ys[0], np.exp(-2))


def test_a_batch_of_gradients_through_a_table():
    def final(k):
        return solve(lambda t, y, k: -jnp.interp(t, np.array([0.0, 1]), k * np.array([0, 2])) * y, 0, 1, 1.0, k).ys[0]

    rates = np.linspace(1, 2, 9)
    close(jax.jit(jax.vmap(jax.value_and_grad(final)))(rates), [np.exp(-rates), -np.exp(-rates)], 1e-7)


def test_a_stiff_solve_ivp():
    result = ode.solve_ivp(lambda t, y: [1e6 * (y[1] - y[0]), -y[1]], (0, 1), [0, 1], "BDF", rtol=1e-9, atol=1e-12)
    close(result.y[:, -1], np.exp(-1) * np.array([1 / (1 - 1e-6), 1]), 1e-7)
