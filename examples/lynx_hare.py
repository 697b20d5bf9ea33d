"""Fit the Lotka–Volterra equations to the Hudson's Bay Company's pelt counts of 1900–1920.

The counts, in thousands, are as tabulated in Stan's Lotka–Volterra case study. Levenberg–Marquardt needs
forward-mode Jacobians, which the default adjoint gives.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax import Array

from odesolve import ODETerm, PIDController, SaveAt, Tsit5, diffeqsolve

jax.config.update("jax_enable_x64", True)


def lotka_volterra(t: Array, y: Array, rates: Array) -> Array:
    (hare, lynx), (alpha, beta, gamma, delta) = y, rates
    return jnp.stack([(alpha - beta * lynx) * hare, (delta * hare - gamma) * lynx])


def residuals(log_parameters: Array, data: tuple[Array, Array]) -> Array:
    """Fitting the logarithms keeps the four rates and the state of 1900 positive."""
    (years, pelts), parameters = data, jnp.exp(log_parameters)
    solution = diffeqsolve(
        ODETerm(lotka_volterra),
        Tsit5(),
        t0=years[0],
        t1=years[-1],
        dt0=None,
        y0=parameters[4:],
        args=parameters[:4],
        saveat=SaveAt(ts=years),
        stepsize_controller=PIDController(rtol=1e-10, atol=1e-10),
    )
    return jnp.log(solution.ys) - jnp.log(pelts)


def main() -> None:
    table = jnp.asarray(np.loadtxt(Path(__file__).with_suffix(".csv"), delimiter=",", skiprows=1))
    data = table[:, 0], table[:, 1:]
    guess = jnp.log(jnp.array([0.5, 0.025, 0.8, 0.025, *table[0, 1:]]))
    fit = optx.least_squares(residuals, optx.LevenbergMarquardt(rtol=1e-9, atol=1e-9), guess, data)
    alpha, beta, gamma, delta, hare, lynx = jnp.exp(fit.value)
    print(f"α = {alpha:.6f}, β = {beta:.6f}, γ = {gamma:.6f}, δ = {delta:.6f}, H = {hare:.4f}, L = {lynx:.4f}")
    print(f"sum of squares = {jnp.sum(residuals(fit.value, data) ** 2):.6f}")


if __name__ == "__main__":
    main()
