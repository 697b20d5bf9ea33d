"""The workloads. Each is one program, run with either library as `lib`, and an independent reference."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import Array
from jax.experimental.ode import odeint

from .published import HIRES, PLEIADES, POLLU, Problem


@dataclass(frozen=True)
class Workload:
    run: Callable[[Any, Any], Any]  # (lib, x) -> the answer
    x: Any
    reference: Callable[[Any], Any]


def solve(lib: Any, f: Callable[..., Any], t1: Any, y0: Any, args: Any, tolerance: float, **options: Any) -> Any:
    controller = lib.PIDController(rtol=tolerance, atol=tolerance)
    return lib.diffeqsolve(
        lib.ODETerm(f), lib.Tsit5(), 0, t1, None, y0, args, stepsize_controller=controller, **options
    ).ys


def accurate(f: Callable[..., Any], ts: Any, y0: Any, args: Any) -> Any:
    """JAX's own solver, whose gradient comes from the continuous adjoint."""
    return odeint(lambda y, t, args: f(t, y, args), y0, jnp.asarray(ts, float), args, rtol=1e-12, atol=1e-12)


def _squares(ys: Any) -> Array:
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(ys))  # type: ignore[return-value]


def lorenz_field(t: Any, y: Array, args: None) -> Array:
    return jnp.stack([10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])


def lorenz(t1: float = 100) -> Workload:
    return Workload(
        lambda lib, y0: solve(lib, lorenz_field, t1, y0, None, 1e-8, max_steps=100_000)[0],
        jnp.ones(3),
        lambda y0: accurate(lorenz_field, [0, t1], y0, None)[1],
    )


def saved_lorenz(saves: int) -> Workload:
    ts = np.linspace(0, 10, saves)
    return Workload(
        lambda lib, y0: solve(lib, lorenz_field, 10, y0, None, 1e-8, saveat=lib.SaveAt(ts=ts)),
        jnp.ones(3),
        lambda y0: accurate(lorenz_field, ts, y0, None),
    )


def lotka_volterra_field(t: Any, y: dict[str, Array], rates: Array) -> dict[str, Array]:
    meetings = y["prey"] * y["predator"]
    return {
        "prey": rates[0] * y["prey"] - rates[1] * meetings,
        "predator": rates[3] * meetings - rates[2] * y["predator"],
    }


def lotka_volterra(t1: float = 10, saves: int = 1000, **options: Any) -> Workload:
    ts, y0 = np.linspace(0, t1, saves), {"prey": 1.0, "predator": 1.0}
    return Workload(
        lambda lib, rates: solve(lib, lotka_volterra_field, t1, y0, rates, 1e-8, saveat=lib.SaveAt(ts=ts), **options),
        jnp.array([1.5, 1.0, 3.0, 1.0]),
        lambda rates: accurate(lotka_volterra_field, ts, y0, rates),
    )


def gradient(of: Workload) -> Workload:
    """The gradient of the sum of squares of a workload's answer."""
    return Workload(
        lambda lib, x: jax.grad(lambda x: _squares(of.run(lib, x)))(x),
        of.x,
        jax.grad(lambda x: _squares(of.reference(x))),
    )


def pleiades() -> Workload:
    problem = PLEIADES
    return Workload(
        lambda lib, y0: solve(lib, problem.f, problem.t1, y0, problem.args, 1e-10)[0],
        jnp.asarray(problem.y0),
        lambda _: problem.reference,
    )


def neural_ode(width: int, batch: int | None = None, *, one_solve: bool = False, **options: Any) -> Workload:
    """A tanh network with two hidden layers on 4 states. A batch is `vmap`ped, or is the state of `one_solve`."""
    weights, static = eqx.partition(eqx.nn.MLP(4, 4, width, 2, jnp.tanh, key=jax.random.key(0)), eqx.is_array)
    ts, y0 = np.linspace(0, 10, 20), jax.random.normal(jax.random.key(1), (4,) if batch is None else (batch, 4))

    def field(t: Any, y: Array, weights: Any) -> Array:
        network = eqx.combine(weights, static)
        return (network if y.ndim == 1 else jax.vmap(network))(y) - 0.1 * y

    def run(lib: Any, weights: Any) -> Array:
        def member(y0: Array) -> Array:
            return solve(lib, field, 10, y0, weights, 1e-8, saveat=lib.SaveAt(ts=ts), **options)

        return member(y0) if batch is None or one_solve else jax.vmap(member, out_axes=1)(y0)

    # Doubled from their initial values, the weights give dynamics as lively as a trained model's.
    return Workload(run, jax.tree.map(lambda w: 2 * w, weights), lambda weights: accurate(field, ts, y0, weights))


def oscillators(count: int) -> Workload:
    def field(t: Any, y: Array, args: None) -> Array:
        return jnp.stack([y[1], -y[0]])

    return Workload(
        lambda lib, y0: solve(lib, field, 10, y0, None, 1e-8)[0],
        jnp.stack([jnp.ones(count), jnp.zeros(count)]),
        lambda y0: np.outer([np.cos(10), -np.sin(10)], np.ones(count)),
    )


def sde(method: str, shape: tuple[int, ...] = ()) -> Workload:
    """1,000 steps with diagonal noise. The reference is the mean and deviation of the answer, which is normal.

    Euler solves geometric Brownian motion, and ShARK an Ornstein–Uhlenbeck process.
    """

    def run(lib: Any, key: Array) -> Array:
        area = lib.BrownianIncrement if method == "Euler" else lib.SpaceTimeLevyArea
        path = lib.VirtualBrownianTree(0, 1, 1e-3, shape, key, area)

        def noise(t: Any, y: Array, args: None) -> Any:
            size = 0.4 * (y if method == "Euler" else jnp.ones(shape))
            return lx.DiagonalLinearOperator(size) if shape else size

        terms = lib.MultiTerm(lib.ODETerm(lambda t, y, args: -y), lib.ControlTerm(noise, path))
        final = lib.diffeqsolve(terms, getattr(lib, method)(), 0, 1, 1e-3, jnp.ones(shape)).ys[0]
        return jnp.log(final) if method == "Euler" else final

    law = (-1.08, 0.4) if method == "Euler" else (np.exp(-1), 0.4 * np.sqrt(-np.expm1(-2) / 2))
    return Workload(run, jax.random.key(0), lambda _: law)


def neural_cde(adaptive: bool, batch: int = 32) -> Workload:
    """8 hidden states and a network of width 32, driven by series of 3 channels at 100 irregular times each."""
    network = eqx.nn.MLP(8, 24, 32, 1, jnp.tanh, jnp.tanh, key=jax.random.key(0))
    (weights, static), random = eqx.partition(network, eqx.is_array), np.random.default_rng(0)
    times = np.cumsum(random.uniform(0.01, 0.07, (batch, 100)), axis=1)
    angles = times * random.uniform(1, 2, (batch, 1))
    series = jnp.asarray(times), jnp.stack([times, np.cos(angles), np.sin(angles)], axis=-1)

    def field(t: Any, y: Array, weights: Any) -> Array:
        return eqx.combine(weights, static)(y).reshape(8, 3)

    def term_of(lib: Any, ts: Array, xs: Array) -> Any:
        return lib.ControlTerm(field, lib.CubicInterpolation(ts, lib.backward_hermite_coefficients(ts, xs))).to_ode()

    def member(lib: Any, weights: Any, ts: Array, xs: Array) -> Array:
        steps = lib.PIDController(1e-8, 1e-8, step_ts=ts) if adaptive else lib.StepTo(ts)
        solver, y0 = lib.Tsit5(), jnp.ones(8)
        return lib.diffeqsolve(
            term_of(lib, ts, xs), solver, ts[0], ts[-1], None, y0, weights, stepsize_controller=steps
        ).ys[0]

    def exact(weights: Any, ts: Array, xs: Array) -> Array:
        def piece(y: Array, row: Any) -> tuple[Array, None]:
            def rate(s: Any, y: Array, args: Any) -> Array:
                weights, (d, c, b, _) = args
                return field(s, y, weights) @ (b + s * (2 * c + 3 * s * d))

            return accurate(rate, jnp.stack([0, row[0]]), y, (weights, row[1]))[1], None

        cubics = importlib.import_module("diffrax").backward_hermite_coefficients(ts, xs)
        return jax.lax.scan(piece, jnp.ones(8), (jnp.diff(ts), cubics))[0]

    return Workload(
        lambda lib, weights: jax.vmap(functools.partial(member, lib, weights))(*series),
        weights,
        lambda weights: jax.vmap(functools.partial(exact, weights))(*series),
    )


def published_solve(lib: Any, method: str, problem: Problem, y0: Any, args: Any, rtol: Any) -> Array:
    """On a stiff problem, Diffrax gets the controller gains that serve it best, and odesolve the plain controller."""
    gains = {"pcoeff": 0.3, "icoeff": 0.4} if lib.__name__ == "diffrax" and problem.stiff else {}
    controller = lib.PIDController(rtol, rtol * problem.atol_over_rtol, **gains)
    term, solver = lib.ODETerm(problem.f), getattr(lib, method)()
    return lib.diffeqsolve(
        term, solver, 0, problem.t1, None, y0, args, stepsize_controller=controller, max_steps=50_000
    ).ys[0]


def _stiff(method: str, problem: Problem) -> Workload:
    def run(lib: Any, args: Any) -> Array:
        return published_solve(lib, method, problem, problem.y0, args, 1e-6)

    return Workload(run, jnp.asarray(problem.args), lambda _: problem.reference)


def reactions(count: int = 200, species: int = 50) -> Workload:
    """Mass-action kinetics that are written line by line, as a modelling tool exports them."""
    random = np.random.default_rng(0)
    partners = [random.choice(species, 4, replace=False).tolist() for _ in range(count)]

    def field(t: Any, y: Array, rates: Array) -> Array:
        change = jnp.zeros(species)
        for i, (a, b, c, d) in enumerate(partners):
            flux = rates[i] * y[a] * y[b]
            change = change.at[a].add(-flux).at[b].add(-flux).at[c].add(flux).at[d].add(flux)
        return change

    def run(lib: Any, rates: Array) -> Array:
        solver, controller = getattr(lib, "Rodas5P", lib.Kvaerno5)(), lib.PIDController(1e-6, 1e-9)
        return lib.diffeqsolve(lib.ODETerm(field), solver, 0, 10, None, y0, rates, stepsize_controller=controller).ys[0]

    y0 = np.ones(species)
    return Workload(run, jnp.asarray(10 ** random.uniform(-2, 2, count)), lambda x: accurate(field, [0, 10], y0, x)[1])


FIRST_CALLS = {
    "Lorenz": lorenz,
    "Lotka–Volterra": lotka_volterra,
    "Lotka–Volterra gradient": lambda: gradient(lotka_volterra()),
    "Pleiades": pleiades,
    "neural ODE gradient": lambda: gradient(neural_ode(32)),
}
DRIVEN_FIRST_CALLS = {
    "Euler–Maruyama": lambda: sde("Euler"),
    "ShARK": lambda: sde("ShARK"),
    "neural CDE gradient": lambda: gradient(neural_cde(True)),
}
STIFF_METHODS = ("Rodas5P", "Radau5", "BDF", "Kvaerno5", "AutoSwitch")
STIFF_FIRST_CALLS = {
    f"{problem.name}_{method}": functools.partial(_stiff, method, problem)
    for problem in (HIRES, POLLU)
    for method in STIFF_METHODS
} | {"reactions": reactions}
