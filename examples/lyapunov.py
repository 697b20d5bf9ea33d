"""Estimate the Lyapunov exponents of the Lorenz system.

The derivative of a short solve carries three directions along the trajectory. A QR decomposition after each solve keeps
them apart, and its diagonal says how much each has grown.
"""

import jax
import jax.numpy as jnp
from jax import Array

from odesolve import ODETerm, PIDController, Tsit5, diffeqsolve

jax.config.update("jax_enable_x64", True)

SIGMA, RHO, BETA = 10.0, 28.0, 8 / 3
INTERVAL, INTERVALS, TRANSIENT = 0.5, 10_000, 100


def lorenz(t: Array, state: Array, args: None) -> Array:
    x, y, z = state
    return jnp.stack([SIGMA * (y - x), x * (RHO - z) - y, x * y - BETA * z])


def flow(state: Array) -> Array:
    controller = PIDController(rtol=1e-9, atol=1e-9)
    return diffeqsolve(ODETerm(lorenz), Tsit5(), 0, INTERVAL, None, state, stepsize_controller=controller).ys[0]


def advance(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
    state, directions = carry
    directions, growth = jnp.linalg.qr(jax.jacfwd(flow)(state) @ directions)
    return (flow(state), directions), jnp.log(jnp.abs(jnp.diag(growth))) / INTERVAL


def main() -> None:
    _, rates = jax.lax.scan(advance, (jnp.ones(3), jnp.eye(3)), length=TRANSIENT + INTERVALS)
    exponents = rates[TRANSIENT:].mean(axis=0)
    print("exponents:", *(f"{x:.4f}" for x in exponents))
    print(f"sum {exponents.sum():.6f}, divergence of the field {-(SIGMA + 1 + BETA):.6f}")


if __name__ == "__main__":
    main()
