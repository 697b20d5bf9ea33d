"""Find the limit cycle of Van der Pol's oscillator by shooting, and its Floquet multipliers.

The unknowns are the amplitude and the period, so Newton's method differentiates the solve in `y0` and in `t1`.
"""

import jax
import jax.numpy as jnp
import optimistix as optx
from jax import Array

from odesolve import ODETerm, PIDController, Tsit5, diffeqsolve

jax.config.update("jax_enable_x64", True)

MU = 1.0


def van_der_pol(t: Array, y: Array, mu: float) -> Array:
    x, velocity = y
    return jnp.stack([velocity, mu * (1 - x**2) * velocity - x])


def flow(y0: Array, duration: Array, mu: float) -> Array:
    controller = PIDController(rtol=1e-12, atol=1e-12)
    return diffeqsolve(ODETerm(van_der_pol), Tsit5(), 0, duration, None, y0, mu, stepsize_controller=controller).ys[0]


def gap(unknowns: Array, mu: float) -> Array:
    """How far the orbit is from closing. Starting it at a turning point fixes its phase."""
    amplitude, period = unknowns
    start = jnp.array([amplitude, 0])
    return flow(start, period, mu) - start


def main() -> None:
    guess = jnp.array([2, 2 * jnp.pi])  # The cycle as mu tends to zero.
    amplitude, period = optx.root_find(gap, optx.Newton(rtol=1e-10, atol=1e-10), guess, MU).value
    print(f"amplitude {amplitude:.10f}, period {period:.10f}")
    monodromy = jax.jacfwd(flow)(jnp.array([amplitude, 0]), period, MU)
    # One multiplier is 1, for a shift along the cycle. The other is then the determinant, and below 1 if it attracts.
    across = jnp.linalg.det(monodromy)
    print(f"multipliers: along the cycle {jnp.trace(monodromy) - across:.8f}, across it {across:.8f}")


if __name__ == "__main__":
    main()
