"""Learn the delay and the growth rate of Hutchinson's equation, N′ = r N (1 − N(t − τ)), from noisy counts.

A wrong delay gives a wrong period, so the misfit of a long record has many minima. Short records are fitted first.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax import Array

from odesolve import DelayTerm, PIDController, SaveAt, Tsit5, diffeqsolve

jax.config.update("jax_enable_x64", True)

TS, START = np.linspace(0, 40, 81), 0.2
TRUE = {"rate": 0.9, "delay": 2.0}


def growth(t: Array, y: Array, delayed: Array, rate: Array) -> Array:
    return rate * y * (1 - delayed[0])


def population(rate: Array, delay: Array) -> Array:
    term, controller = DelayTerm(growth, [delay], lambda t, rate: START), PIDController(rtol=1e-7, atol=1e-9)
    return diffeqsolve(term, Tsit5(), 0, 40, None, START, rate, saveat=SaveAt(ts=TS), stepsize_controller=controller).ys


def misfits(logarithms: dict[str, Array], record: tuple[Array, Array]) -> Array:
    """In their logarithms, the rate and the delay stay positive."""
    counts, end = record
    return jnp.where(end >= TS, population(**jax.tree.map(jnp.exp, logarithms)) - counts, 0)


def main() -> None:
    counts = population(**TRUE) + 0.03 * np.random.default_rng(0).standard_normal(len(TS))
    fit, solver = {"rate": jnp.log(0.5), "delay": jnp.log(1.2)}, optx.LevenbergMarquardt(rtol=1e-6, atol=1e-6)
    for end in (5.0, 15.0, 40.0):
        fit = optx.least_squares(misfits, solver, fit, (counts, jnp.asarray(end))).value
    for name, value in TRUE.items():
        print(f"{name}: fitted {jnp.exp(fit[name]):.4f}, true {value}")


if __name__ == "__main__":
    main()
