"""Fit a drug's absorption, clearance and volume, and the time of a dose that was taken late, to blood samples.

Each dose enters the gut as an impulse. The samples are synthetic: the closed-form solution, with 1% of noise.
"""

import jax
import jax.numpy as jnp
import optimistix as optx
from jax import Array

from odesolve import Impulses, ODETerm, PIDController, SaveAt, Tsit5, diffeqsolve

jax.config.update("jax_enable_x64", True)

HOURS = jnp.arange(1.0, 72, 2)
MILLIGRAMS = jnp.array([400.0, 200, 200, 200, 200, 200])
TRUTH = {"absorption": 0.6, "clearance": 3.0, "volume": 25.0, "delay": 2.2}


def dose_times(delay: Array) -> Array:
    return (12.0 * jnp.arange(6)).at[3].add(delay)


def kinetics(t: Array, amounts: Array, p: dict[str, Array]) -> Array:
    gut, blood = amounts
    return jnp.stack([-p["absorption"] * gut, p["absorption"] * gut - p["clearance"] / p["volume"] * blood])


def concentrations(p: dict[str, Array]) -> Array:
    solution = diffeqsolve(
        ODETerm(kinetics),
        Tsit5(),
        t0=0,
        t1=72,
        dt0=None,
        y0=jnp.zeros(2),
        args=p,
        saveat=SaveAt(ts=HOURS),
        stepsize_controller=PIDController(rtol=1e-9, atol=1e-9),
        impulses=Impulses(dose_times(p["delay"]), lambda i, t, amounts, p: amounts.at[0].add(MILLIGRAMS[i])),
    )
    return solution.ys[:, 1] / p["volume"]


def samples() -> Array:
    """Bateman's function, summed over the doses."""
    absorption, elimination = TRUTH["absorption"], TRUTH["clearance"] / TRUTH["volume"]
    ages = jnp.maximum(HOURS[:, None] - dose_times(TRUTH["delay"]), 0)
    left = (jnp.exp(-elimination * ages) - jnp.exp(-absorption * ages)) * absorption / (absorption - elimination)
    return left @ MILLIGRAMS / TRUTH["volume"] * jnp.exp(0.01 * jax.random.normal(jax.random.key(0), HOURS.shape))


def main() -> None:
    def residuals(log_p: dict[str, Array], observed: Array) -> Array:
        return jnp.log(concentrations(jax.tree.map(jnp.exp, log_p)) / observed)

    guess = jax.tree.map(jnp.log, {"absorption": 1.0, "clearance": 2.0, "volume": 40.0, "delay": 1.5})
    fit = optx.least_squares(residuals, optx.LevenbergMarquardt(rtol=1e-7, atol=1e-7), guess, samples())
    for name, truth in TRUTH.items():
        print(f"{name}: fitted {jnp.exp(fit.value[name]):.3f}, true {truth}")


if __name__ == "__main__":
    main()
