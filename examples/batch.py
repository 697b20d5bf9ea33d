"""Solve a batch with `jax.vmap`. Each member takes its own steps, and one that fails spoils no other."""

import jax
import jax.numpy as jnp
from jax import Array

from odesolve import ODETerm, PIDController, Solution, Tsit5, diffeqsolve, is_successful

jax.config.update("jax_enable_x64", True)


def solve(y0: Array) -> Solution:
    """y′ = y² has the solution y0 / (1 − y0 t), which blows up at t = 1 / y0."""
    term, controller = ODETerm(lambda t, y, args: y**2), PIDController(rtol=1e-8, atol=1e-8)
    return diffeqsolve(term, Tsit5(), 0, 1, None, y0, stepsize_controller=controller, throw=False)


def main() -> None:
    starts = jnp.array([-1.0, 0.5, 0.9, 2.0])
    batch = jax.jit(jax.vmap(solve))(starts)
    succeeded = is_successful(batch.result)
    for i, y0 in enumerate(starts):
        outcome = f"y(1) = {batch.ys[i, 0]:.5f}" if succeeded[i] else batch.message[i]
        print(f"y0 = {y0:4}: {batch.stats['num_steps'][i]:4} steps. {outcome}")


if __name__ == "__main__":
    main()
