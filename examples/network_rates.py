"""Fit the 200 rates of a stiff mass-action network of 100 species to its concentrations over time.

One reverse sweep gives the gradient in all the rates. The Jacobian's pattern is found from the field's indexing.
The data are synthetic and free of noise, so the fit should recover the rates that made them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import minimize

from odesolve import BDF, ODETerm, PIDController, SaveAt, diffeqsolve

jax.config.update("jax_enable_x64", True)

SPECIES = 100
TIMES = np.geomspace(1e-4, 10, 20)

# Each species turns into the next, A → B, and reacts with a neighbour, A + C → D + E.
RANDOM = np.random.default_rng(0)
A = np.arange(SPECIES)
B, C, D, E = ((A + shift) % SPECIES for shift in (1, 2, 4, 7))
TRUTH = 10 ** RANDOM.uniform(0, 3, (2, SPECIES))
START = RANDOM.uniform(0.5, 1.5, SPECIES)


def mass_action(t: Array, y: Array, rates: Array) -> Array:
    first, second = rates[0] * y[A], rates[1] * y[A] * y[C]
    return (-first - second).at[B].add(first).at[C].add(-second).at[D].add(second).at[E].add(second)


def log_concentrations(log_rates: Array) -> Array:
    solution = diffeqsolve(
        ODETerm(mass_action),
        BDF(),
        t0=0,
        t1=TIMES[-1],
        dt0=None,
        y0=START,
        args=jnp.exp(log_rates).reshape(2, SPECIES),
        saveat=SaveAt(ts=TIMES),
        stepsize_controller=PIDController(rtol=1e-6, atol=1e-10),
    )
    return jnp.log(solution.ys)


def misfit(log_rates: Array, observed: Array) -> Array:
    return jnp.sum((log_concentrations(log_rates) - observed) ** 2)


def main() -> None:
    truth = np.log(TRUTH).ravel()
    guess = truth + np.random.default_rng(1).normal(0, 0.5, truth.shape)
    objective = jax.jit(jax.value_and_grad(misfit))
    observed = log_concentrations(truth)
    fit = minimize(objective, guess, (observed,), "L-BFGS-B", jac=True, options={"maxiter": 150})
    for name, log_rates in {"guess": guess, "fit": fit.x}.items():
        error = np.median(np.abs(np.expm1(log_rates - truth)))
        print(f"{name}: misfit {objective(log_rates, observed)[0]:.2e}, median error of the rates {error:.3%}")


if __name__ == "__main__":
    main()
