"""`solve_bvp` beside SciPy's on Cash's problems, and the cost of its gradient and of its nodes."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
from jax import Array

import odesolve

from .perturbed import PROBLEMS, Problem
from .timing import Row, costing, growth, race, times

_SETTINGS = {"its defaults": {"tol": 1e-3, "max_nodes": 1000}, "`tol=1e-6`": {"tol": 1e-6, "max_nodes": 10_000}}


def _speedup(problem: Problem, e: float, theirs: Any, options: dict[str, Any]) -> float:
    """Ours has the loosest tolerance, from SciPy's down, at which its largest error is no more than SciPy's."""
    ours = functools.partial(problem.solve, odesolve.solve_bvp, e, max_nodes=10_000)
    x = np.r_[theirs.x, (theirs.x[1:] + theirs.x[:-1]) / 2]
    exact = ours(tol=1e-9).sol(x)[0] if problem.exact is None else problem.exact(x, e)

    def error(result: Any) -> float:
        return abs(result.sol(x)[0] - exact).max()

    tolerances = options["tol"] * 10 ** -np.arange(0, 5, 0.5)
    tol = next((float(x) for x in tolerances if error(ours(tol=x)) <= max(error(theirs), 1e-12)), tolerances[-1])
    calls = {"ours": lambda: ours(tol=tol).x, "SciPy": lambda: problem.solve(scipy.integrate.solve_bvp, e, **options).x}
    seconds = race(calls, 0.05, 2)
    return seconds["SciPy"] / seconds["ours"]


def _against_scipy(name: str, options: dict[str, Any]) -> Iterator[Row]:
    cases = [(problem, e) for problem in PROBLEMS for e in problem.epsilons]
    with np.errstate(all="ignore"):
        theirs = [problem.solve(scipy.integrate.solve_bvp, e, **options) for problem, e in cases]
        speedups = [_speedup(*case, x, options) for case, x in zip(cases, theirs, strict=True) if x.success]
    solved = np.array([problem.solve(odesolve.solve_bvp, e, **options).success for problem, e in cases])
    lost = sum(x.success and not is_solved for x, is_solved in zip(theirs, solved, strict=True))
    figure = f"{solved.sum()} / {len(speedups)}, and {lost} by SciPy alone"
    yield Row(f"Of Cash's {len(cases)} cases, those solved with {name}", figure, "All that SciPy solves", lost > 0)
    for what, speedup, target in ("median", statistics.median(speedups), 5), ("least", min(speedups), 1):
        yield Row(f"Their {what} speed-up with {name}", times(speedup), f"≥ {target}×", speedup < target, speedup)


def _pellet(profile: Callable[[Any, Any], Any], c: Array, nodes: int = 11, most: int = 1000) -> Array:
    """The uptake of a slab whose activity has this `profile`."""

    def fun(x: Any, y: Any) -> Any:
        return jnp.stack([y[1], 100 * profile(x, c) * y[0] / (1 + y[0])])

    guess = np.linspace(0, 1, nodes), np.zeros((2, nodes))
    return odesolve.solve_bvp(fun, lambda a, b: [a[1], b[0] - 1], *guess, tol=1e-6, max_nodes=most).sol(1.0)[1]


def _series(x: Any, c: Array) -> Array:
    return jnp.exp(c @ jnp.cos(np.pi * np.arange(len(c))[:, None] * x[None]))


def _table(x: Any, c: Array) -> Array:
    return jnp.exp(jnp.interp(x, np.linspace(0, 1, len(c)), c))


def _gradients() -> Iterator[Row]:
    c = jnp.cos(jnp.arange(100.0) ** 2) / (1 + jnp.arange(100)) ** 2
    for name, profile, nodes in ("a series", _series, 11), ("a table", _table, 100):
        solve = functools.partial(_pellet, profile, nodes=nodes)
        calls = {"gradient": jax.jit(jax.grad(solve)), "solve": jax.jit(solve)}
        seconds = race({way: functools.partial(fn, c) for way, fn in calls.items()}, 2)
        yield costing(f"A gradient in the 100 parameters of {name}, against the solve", *seconds.values(), 2)


def _nodes() -> Iterator[Row]:
    c, sizes = jnp.array([0.1, 0.2]), {"few": (2000, 2000), "many": (20_000, 20_000), "roomy": (2000, 20_000)}
    gradients = {
        name: jax.jit(jax.grad(functools.partial(_pellet, _series, nodes=n, most=most))).lower(c).compile()
        for name, (n, most) in sizes.items()
    }
    seconds = race({name: functools.partial(fn, c) for name, fn in gradients.items()}, 2)
    yield growth("A gradient, from 2,000 to 20,000 nodes", seconds["few"], seconds["many"])
    memory = (gradients[name].memory_analysis().temp_size_in_bytes for name in ("few", "many"))
    yield growth("Its memory", *memory, lambda x: f"{x / 1e6:.1f} MB")  # type: ignore[call-arg]
    yield costing("2,000 nodes with `max_nodes=20_000`, against no room to spare", seconds["roomy"], seconds["few"])


def boundary() -> Iterator[Row]:
    for name, options in _SETTINGS.items():
        yield from _against_scipy(name, options)
    yield from _gradients()
    yield from _nodes()
