"""SciPy programs in everyday style. Each takes a library's `solve_ivp`, and a number near 1 that varies a parameter."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from scipy.interpolate import interp1d

Solve = Callable[..., Any]
Script = Callable[[Solve, float], Any]


def sir(solve_ivp: Solve, x: float) -> Any:
    def deriv(t: float, y: Any, population: float, beta: float, gamma: float) -> Any:
        s, i, _ = y
        return np.array([-beta * s * i / population, beta * s * i / population - gamma * i, gamma * i])

    return solve_ivp(deriv, (0, 160), [999, 1, 0], args=(1000, 0.3 * x, 0.1), t_eval=np.linspace(0, 160, 161))


def pendulum(solve_ivp: Solve, x: float) -> Any:
    def swing(t: float, y: Any, b: float, c: float) -> Any:
        theta, omega = y
        return [omega, -b * omega - c * np.sin(theta)]

    return solve_ivp(swing, (0, 10), [np.pi - 0.1, 0], args=(0.25 * x, 5.0), t_eval=np.linspace(0, 10, 101))


def duffing(solve_ivp: Solve, x: float) -> Any:
    delta, gamma, omega = 0.3, 0.2 * x, 1.2

    def oscillator(t: float, y: Any) -> Any:
        return [y[1], -delta * y[1] + y[0] - y[0] ** 3 + gamma * math.cos(omega * t)]

    return solve_ivp(oscillator, (0, 200), [1, 0], t_eval=np.linspace(0, 200, 2000), rtol=1e-6, atol=1e-9)


def lorenz(solve_ivp: Solve, x: float) -> Any:
    def flow(t: float, state: Any, p: dict[str, float]) -> Any:
        u, v, w = state
        return np.array([p["sigma"] * (v - u), u * (p["rho"] - w) - v, u * v - p["beta"] * w])

    parameters = {"sigma": 10, "rho": 28 * x, "beta": 8 / 3}
    return solve_ivp(
        flow, (0, 10), [1, 1, 1], args=(parameters,), t_eval=np.linspace(0, 10, 1000), rtol=1e-8, atol=1e-8
    )


def robertson(solve_ivp: Solve, x: float) -> Any:
    def kinetics(t: float, y: Any) -> Any:
        dydt = np.zeros(3)
        dydt[0] = -0.04 * x * y[0] + 1e4 * y[1] * y[2]
        dydt[2] = 3e7 * y[1] ** 2
        dydt[1] = -dydt[0] - dydt[2]
        return dydt

    return solve_ivp(kinetics, (0, 1e5), [1, 0, 0], method="BDF", t_eval=np.logspace(-5, 5, 100), rtol=1e-6, atol=1e-10)


def van_der_pol(solve_ivp: Solve, x: float) -> Any:
    def relaxation(t: float, y: Any, mu: float) -> Any:
        return np.array([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    return solve_ivp(relaxation, (0, 300), [2, 0], method="Radau", args=(100 * x,), t_eval=np.linspace(0, 300, 31))


def hodgkin_huxley(solve_ivp: Solve, x: float) -> Any:
    def current(t: float) -> float:
        if 10 < t < 60:
            return 10 * x
        return 0

    def neuron(t: float, y: Any) -> Any:
        v, m, h, n = y
        ionic = 120 * m**3 * h * (v - 50) + 36 * n**4 * (v + 77) + 0.3 * (v + 54.387)
        dm = 0.1 * (v + 40) / (1 - np.exp(-(v + 40) / 10)) * (1 - m) - 4 * np.exp(-(v + 65) / 18) * m
        dh = 0.07 * np.exp(-(v + 65) / 20) * (1 - h) - h / (1 + np.exp(-(v + 35) / 10))
        dn = 0.01 * (v + 55) / (1 - np.exp(-(v + 55) / 10)) * (1 - n) - 0.125 * np.exp(-(v + 65) / 80) * n
        return [current(t) - ionic, dm, dh, dn]

    return solve_ivp(neuron, (0, 100), [-65, 0.05, 0.6, 0.32], t_eval=np.linspace(0, 100, 1000), rtol=1e-6, atol=1e-8)


_HOURS = np.arange(97.0)
_OUTSIDE = interp1d(_HOURS, 8 + 6 * np.sin(2 * np.pi * (_HOURS - 9) / 24) + np.random.default_rng(0).normal(size=97))


@dataclass
class _Room:
    loss: float
    gain: float = 3.0

    def rates(self, t: float, y: Any) -> Any:
        air, wall = y
        heating = self.gain * max(21 - air, 0)
        return [heating + 2 * (wall - air), 0.2 * (air - wall) + self.loss * (_OUTSIDE(t) - wall)]


def room(solve_ivp: Solve, x: float) -> Any:
    return solve_ivp(_Room(0.1 * x).rates, (0, 72), [15, 15], t_eval=np.linspace(0, 72, 289), rtol=1e-5)


def kepler(solve_ivp: Solve, x: float) -> Any:
    def orbit(t: float, y: Any, mu: float) -> Any:
        r, v = y[:3], y[3:]
        return np.concatenate([v, -mu * r / np.linalg.norm(r) ** 3])

    y0, ts = [7000, 0, 0, 0, 8 * x, 1], np.linspace(0, 86400, 1000)
    return solve_ivp(orbit, (0, 86400), y0, method="DOP853", args=(398600.4,), t_eval=ts, rtol=1e-9, atol=1e-9)


def projectile(solve_ivp: Solve, x: float) -> Any:
    def flight(t: float, y: Any) -> Any:
        speed = math.hypot(y[2], y[3])
        return [y[2], y[3], -0.01 * speed * y[2], -9.81 - 0.01 * speed * y[3]]

    def ground(t: float, y: Any) -> Any:
        return y[1]

    vars(ground).update(terminal=True, direction=-1)
    return solve_ivp(flight, (0, 20), [0, 1, 30 * x, 30], events=ground, t_eval=np.arange(0, 20, 0.1), max_step=0.1)


def heat_by_slices(solve_ivp: Solve, x: float) -> Any:
    grid = np.linspace(0, 1, 51)

    def diffusion(t: float, u: Any, alpha: float, dx: float) -> Any:
        dudt = np.zeros_like(u)
        dudt[1:-1] = alpha * (u[2:] - 2 * u[1:-1] + u[:-2]) / dx**2
        return dudt

    return solve_ivp(diffusion, (0, 5), np.sin(np.pi * grid), args=(0.01 * x, 0.02), t_eval=np.linspace(0, 5, 11))


_LAPLACIAN = scipy.sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], (100, 100), format="csr") * 101**2


def heat_by_matrix(solve_ivp: Solve, x: float) -> Any:
    u0 = np.exp(-100 * (np.linspace(0, 1, 100) - 0.5) ** 2)
    return solve_ivp(lambda t, u: 0.01 * x * (_LAPLACIAN @ u), (0, 2), u0, t_eval=np.linspace(0, 2, 11))


SCRIPTS: dict[str, Script] = {
    "SIR": sir,
    "Pendulum": pendulum,
    "Duffing": duffing,
    "Lorenz, with a `dict`": lorenz,
    "Robertson, by BDF": robertson,
    "Van der Pol, by Radau": van_der_pol,
    "Hodgkin–Huxley, with an `if`": hodgkin_huxley,
    "A room driven by `interp1d`": room,
    "Kepler, by DOP853": kepler,
    "A projectile with an event": projectile,
    "Heat by slices": heat_by_slices,
    "Heat by a sparse matrix": heat_by_matrix,
}
