"""Fit the ten rates of a stiff signalling pathway, from 20 random starts that span four decades.

A ligand binds its receptor until it is washed out. The bound receptor activates a kinase, which activates a
transcription factor by way of a short-lived complex. That factor makes an inhibitor, which switches the receptor off.
The data are synthetic and free of noise, so the best fit should recover the rates that made them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import minimize

from odesolve import AutoSwitch, ODETerm, PIDController, SaveAt, diffeqsolve, is_okay

jax.config.update("jax_enable_x64", True)

TRUTH = np.array([2.0, 0.3, 5.0, 1.5, 0.8, 0.4, 0.2, 0.1, 0.05, 3.0])
TIMES = np.r_[0.25, 0.5, 1, 2, 4, 8, 15, 30, 31, 33, 40, 60]
WASHOUT, ASSOCIATION, DISSOCIATION = 30.0, 1e5, 2e5  # The complex forms and parts in milliseconds.
# Receptor and bound receptor, kinase and active kinase, factor, complex and active factor, transcript and inhibitor.
START = np.array([1.0, 0, 1, 0, 2, 0, 0, 0, 0])
OBSERVED = np.array([1, 3, 6, 7, 8])


def pathway(t: Array, y: Array, rates: Array) -> Array:
    receptor, bound, kinase, active, factor, complexed, nuclear, transcript, inhibitor = y
    on, off, activation, inactivation, catalysis, export, transcription, decay, turnover, inhibition = rates
    binding = on * jnp.where(t < WASHOUT, receptor, 0) - (off + inhibition * inhibitor) * bound
    switching = activation * bound * kinase - inactivation * active
    docking = ASSOCIATION * active * factor - DISSOCIATION * complexed
    release, recycling = catalysis * complexed, export * nuclear
    return jnp.stack(
        [
            *(-binding, binding),
            *(-switching, switching - docking + release),
            *(recycling - docking, docking - release, release - recycling),
            transcription * nuclear**2 / (0.25 + nuclear**2) - decay * transcript,
            0.1 * transcript - turnover * inhibitor,
        ]
    )


def simulate(log_rates: Array) -> tuple[Array, Array]:
    solution = diffeqsolve(
        ODETerm(pathway),
        AutoSwitch(),
        t0=0,
        t1=TIMES[-1],
        dt0=None,
        y0=START,
        args=jnp.exp(log_rates),
        saveat=SaveAt(ts=TIMES),
        stepsize_controller=PIDController(rtol=1e-6, atol=1e-9),
        throw=False,
    )
    return jnp.log(solution.ys[:, OBSERVED] + 0.01), is_okay(solution.result)


@jax.jit
def misfit_and_gradient(log_rates: Array, data: Array) -> tuple[tuple[Array, Array], Array]:
    def misfit(log_rates: Array) -> tuple[Array, Array]:
        simulated, succeeded = simulate(log_rates)
        return jnp.sum((simulated - data) ** 2), succeeded

    return jax.value_and_grad(misfit, has_aux=True)(log_rates)


def main() -> None:
    data, outcomes = simulate(np.log(TRUTH))[0], []

    def objective(log_rates: np.ndarray) -> tuple[Array, Array]:
        (value, succeeded), gradient = misfit_and_gradient(log_rates, data)
        outcomes.append(bool(succeeded) and np.isfinite(gradient).all())
        return value, gradient

    bounds = np.log([[1e-2, 1e2]] * len(TRUTH))
    starts = np.random.default_rng(0).uniform(*bounds.T, (20, len(TRUTH)))
    fits = [minimize(objective, start, method="L-BFGS-B", jac=True, bounds=bounds) for start in starts]
    best = min(fits, key=lambda fit: fit.fun)
    print(f"{sum(fit.fun < 1e-4 for fit in fits)} of {len(fits)} starts reach a misfit below 1e-4")
    print(f"{outcomes.count(False)} of {len(outcomes)} gradients failed")
    print(f"largest error of the best fit's rates: {np.abs(np.exp(best.x) / TRUTH - 1).max():.3%}")


if __name__ == "__main__":
    main()
