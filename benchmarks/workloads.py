"""The workloads. Each is one program, run with either library as `lib`, and an independent reference."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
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


def _accurate(f: Callable[..., Any], ts: Any, y0: Any, args: Any) -> Any:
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
        lambda y0: _accurate(lorenz_field, [0, t1], y0, None)[1],
    )


def saved_lorenz(saves: int) -> Workload:
    ts = np.linspace(0, 10, saves)
    return Workload(
        lambda lib, y0: solve(lib, lorenz_field, 10, y0, None, 1e-8, saveat=lib.SaveAt(ts=ts)),
        jnp.ones(3),
        lambda y0: _accurate(lorenz_field, ts, y0, None),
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
        lambda rates: _accurate(lotka_volterra_field, ts, y0, rates),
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
    return Workload(run, jax.tree.map(lambda w: 2 * w, weights), lambda weights: _accurate(field, ts, y0, weights))


def oscillators(count: int) -> Workload:
    def field(t: Any, y: Array, args: None) -> Array:
        return jnp.stack([y[1], -y[0]])

    return Workload(
        lambda lib, y0: solve(lib, field, 10, y0, None, 1e-8)[0],
        jnp.stack([jnp.ones(count), jnp.zeros(count)]),
        lambda y0: np.outer([np.cos(10), -np.sin(10)], np.ones(count)),
    )


def stiff_solve(lib: Any, method: str, problem: Problem, y0: Any, args: Any, rtol: Any) -> Array:
    """Diffrax gets the controller gains that serve it best, and odesolve the plain controller."""
    gains = {"pcoeff": 0.3, "icoeff": 0.4} if lib.__name__ == "diffrax" else {}
    controller = lib.PIDController(rtol, rtol * problem.atol_over_rtol, **gains)
    term, solver = lib.ODETerm(problem.f), getattr(lib, method)()
    return lib.diffeqsolve(
        term, solver, 0, problem.t1, None, y0, args, stepsize_controller=controller, max_steps=50_000
    ).ys[0]


def _stiff(method: str, problem: Problem) -> Workload:
    def run(lib: Any, args: Any) -> Array:
        return stiff_solve(lib, method, problem, problem.y0, args, 1e-6)

    return Workload(run, jnp.asarray(problem.args), lambda _: problem.reference)


FIRST_CALLS = {
    "lorenz": lorenz,
    "lotka_volterra": lotka_volterra,
    "lotka_volterra_gradient": lambda: gradient(lotka_volterra()),
    "pleiades": pleiades,
    "neural_gradient": lambda: gradient(neural_ode(32)),
}
STIFF_METHODS = ("Rodas5P", "Radau5", "BDF", "Kvaerno5", "AutoSwitch")
STIFF_FIRST_CALLS = {
    f"{problem.name}_{method}": functools.partial(_stiff, method, problem)
    for problem in (HIRES, POLLU)
    for method in STIFF_METHODS
}
