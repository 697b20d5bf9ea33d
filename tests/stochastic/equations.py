"""SDEs with each kind of noise, for either library."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np

import odesolve as ode

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 256)
Y0 = np.array([1.0, 0.5])
MIXING = np.array([[0.5, -0.3], [0.2, 0.6]])


def drift(t, y, args):
    return jnp.sin(2 * y[::-1] + t) - y


DIFFUSIONS = {
    "additive": lambda t, y, args: MIXING * (1 + jnp.sin(2 * t)),
    "commutative": lambda t, y, args: lx.DiagonalLinearOperator(0.7 * jnp.cos(y) + 0.2 * t),
    "general": lambda t, y, args: jnp.array([[jnp.cos(2 * y[1]), 0.3], [0.1 * t, jnp.sin(2 * y[0])]]),
}


def tree(key=KEY, shape=(2,), area=ode.SpaceTimeTimeLevyArea):
    return ode.VirtualBrownianTree(0, 1, 2**-7, shape, key, area)


def equation(noise, path, lib=ode):
    """The terms and the initial state."""
    if noise != "langevin":
        return lib.MultiTerm(lib.ODETerm(drift), lib.ControlTerm(DIFFUSIONS[noise], path)), jnp.asarray(Y0)
    gamma, u = jnp.array([0.4, 3.0]), 1.5
    pull = lib.UnderdampedLangevinDriftTerm(gamma, u, lambda x, args: x + jnp.sin(2 * x[::-1]))
    return lib.MultiTerm(pull, lib.UnderdampedLangevinDiffusionTerm(gamma, u, path)), (
        jnp.asarray(Y0),
        -jnp.asarray(Y0),
    )


def growth(path, rate=0.3, volatility=0.8):
    """Geometric Brownian motion."""
    return ode.MultiTerm(ode.ODETerm(lambda t, y, _: rate * y), ode.ControlTerm(lambda t, y, _: volatility * y, path))
