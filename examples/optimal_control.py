"""Swing a pendulum up with the least effort, and find how much effort a second more or a weaker gravity would save.

Pontryagin's principle makes this a boundary value problem in the state and its costate. A fifth component adds up the
cost, so the cost's gradient is a derivative of the solution.
"""

import jax
import numpy as np
from jax import Array

from odesolve import solve_bvp

jax.config.update("jax_enable_x64", True)


def extremal(t: np.ndarray, y: np.ndarray, gravity: float) -> np.ndarray:
    angle, speed, angle_costate, speed_costate, _ = y
    torque = -speed_costate
    acceleration = torque - gravity * np.sin(angle)
    return np.vstack([speed, acceleration, gravity * np.cos(angle) * speed_costate, -angle_costate, torque**2 / 2])


def from_rest_to_rest(start: np.ndarray, end: np.ndarray, gravity: float) -> list[float]:
    return [start[0], start[1], start[4], end[0] - np.pi, end[1]]


def effort(duration: Array, gravity: Array) -> Array:
    fractions, guess = np.linspace(0, 1, 9), np.zeros((5, 9))
    guess[0] = np.pi * fractions
    result = solve_bvp(extremal, from_rest_to_rest, duration * fractions, guess, args=(gravity,), tol=1e-7)
    return result.sol(duration)[4]


def main() -> None:
    cost, (per_second, per_gravity) = jax.value_and_grad(effort, (0, 1))(3.0, 1.0)
    print(f"cost {cost:.6f}, per second {per_second:.6f}, per unit of gravity {per_gravity:.6f}")


if __name__ == "__main__":
    main()
