"""Published models of cell biology and epidemics: their solves beside libroadrunner's, and their gradients.

`PETAB_MODELS` names a folder with a subfolder for each, such as `Benchmark-Models` in a clone of the PEtab collection.
"""

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import odesolve

from .stiff import matched
from .timing import Row, duration, race, times, versus

NAMES = "Weber Boehm Fujita Giordano Blasi Bachmann Lucarelli Chen".split()  # noqa: SIM905
_METHODS = "Rodas5P", "BDF", "AutoSwitch"
_MOST_FOR_ROSENBROCK = 100  # States. Beyond, its gradient takes many seconds.
_RTOL, _ATOL_PER_RTOL, _SAMPLES, _MAX_STEPS = 1e-8, 1e-4, 50, 20_000


class Figures(NamedTuple):
    """Of one method on one model."""

    solve: float  # Seconds, at the published parameters.
    gradient: float
    steps: float  # Those of the differentiated solve, over the plain solve's.
    tried: int  # Parameter vectors at which the solve succeeds and the field's own derivative is finite.
    failed: int  # Those among them that have no gradient.


def _solve(experiment: Any, method: str, theta: Array, rtol: Array) -> odesolve.Solution:
    (y0, p), ts = experiment.start(theta), experiment.ts
    return odesolve.diffeqsolve(
        odesolve.ODETerm(experiment.model.field), getattr(odesolve, method)(), 0, ts[-1], None, y0, p,
        saveat=odesolve.SaveAt(ts=ts), stepsize_controller=odesolve.PIDController(rtol, _ATOL_PER_RTOL * rtol),
        max_steps=_MAX_STEPS, throw=False,
    )  # fmt: skip


def _sizes(ys: Any) -> Any:
    """Of each species. One that stays below a millionth of the largest counts for less."""
    return abs(ys).max(0) + 1e-6 * abs(ys).max()


def loss(experiment: Any, method: str, theta: Array, rtol: Array) -> tuple[Array, tuple[Array, Array]]:
    """Every species and save time has a like share in it."""
    solution = _solve(experiment, method, theta, rtol)
    weights = np.cos(np.arange(solution.ys.size)).reshape(solution.ys.shape) / _sizes(solution.ys)
    outcome = odesolve.is_okay(solution.result), solution.stats["num_steps"]
    return jnp.sum(jax.lax.stop_gradient(weights) * solution.ys), outcome


def _has_finite_slope(experiment: Any, theta: Array) -> Array:
    def rate(theta: Array) -> Array:
        return experiment.model.field(0.0, *experiment.start(theta)).sum()

    return jnp.isfinite(jax.grad(rate)(theta)).all()


def _figures(experiment: Any, method: str, thetas: list[Array]) -> Figures:
    own, rtol, published = functools.partial(loss, experiment, method), jnp.asarray(_RTOL), thetas[0]
    solve, gradient = jax.jit(own), jax.jit(jax.grad(own, has_aux=True))
    found, (_, steps) = gradient(published, rtol)
    exact = gradient(published, rtol / 100)[0]
    assert abs(found - exact).max() < 1e-4 * abs(exact).max(), method
    gradients = [gradient(theta, rtol) for theta in thetas if solve(theta, rtol)[1][0]]
    failed = sum(not (is_okay and np.isfinite(x).all()) for x, (is_okay, _) in gradients)
    seconds = race({"solve": lambda: solve(published, rtol), "gradient": lambda: gradient(published, rtol)}, 2)
    return Figures(*seconds.values(), float(steps / solve(published, rtol)[1][1]), len(gradients), failed)


def _roadrunner(experiment: Any) -> Callable[[float], np.ndarray]:
    """Its solve at a tolerance. It starts again from the stored state, which is quicker than its own `reset`."""
    import libsbml
    import roadrunner

    model, (y0, p) = experiment.model, experiment.start(experiment.nominal)
    peer = roadrunner.RoadRunner(libsbml.writeSBMLToString(experiment.document))
    names = {x: f"[{x}]" if x in model.concentrations else x for x in [*model.constants, *model.states]}
    for name, value in zip(names.values(), [*p.tolist(), *y0.tolist()], strict=True):
        peer[name] = value
    peer.timeCourseSelections, peer.integrator.maximum_num_steps = [names[x] for x in model.states], 10**6
    amounts, ts = peer.model.getFloatingSpeciesAmounts(), experiment.ts.tolist()

    @functools.lru_cache(1)
    def set_tolerance(rtol: float) -> None:
        peer.integrator.relative_tolerance, peer.integrator.absolute_tolerance = rtol, _ATOL_PER_RTOL * rtol

    def solve(rtol: float) -> np.ndarray:
        set_tolerance(rtol)
        peer.model.setFloatingSpeciesAmounts(amounts)
        return np.asarray(peer.simulate(times=ts))

    return solve


def _against_roadrunner(name: str, experiment: Any) -> Row:
    """Ours runs at the loosest tolerance that is as accurate as theirs at `_RTOL`."""
    theirs, theta = _roadrunner(experiment), jnp.asarray(experiment.nominal)
    exact = np.asarray(_solve(experiment, "BDF", theta, jnp.asarray(1e-13)).ys)

    def digits(ys: Any) -> float:
        return -np.log10(np.max(abs(ys - exact) / _sizes(exact)) + 1e-16)

    assert digits(theirs(1e-11)) > 5, name
    ours = functools.partial(jax.jit(lambda theta, rtol: _solve(experiment, "AutoSwitch", theta, rtol).ys), theta)
    call = matched(ours, digits, min(digits(theirs(_RTOL)), 10), True, 10.0 ** -np.arange(4, 13.1, 0.25), 2)
    assert call is not None, name
    seconds = race({"ours": call, "theirs": lambda: theirs(_RTOL)}, 2)
    return versus(f"{name}: `AutoSwitch()` against libroadrunner", *seconds.values(), 1.3)


def _gradient_rows(name: str, figures: dict[str, Figures]) -> tuple[list[Row], float]:
    """Also the ratio of the quickest gradient to its method's solve."""
    method, best = min(figures.items(), key=lambda x: x[1].gradient)
    cost, steps = best.gradient / best.solve, [x.steps for x in figures.values()]
    each = "; ".join(f"{duration(x.gradient)} / {duration(x.solve)}" for x in figures.values())
    return [
        Row(f"{name}: gradient / solve", f"{each}. By {method}, {times(cost)}", "≤ 6×", cost > 6),
        Row(f"{name}: steps of a gradient ÷ the solve's", "; ".join(map(times, steps)), "≤ 1.5×", max(steps) > 1.5),
    ], cost


def models() -> Iterator[Row]:
    from .petab import Experiment

    speedups, costs, everything = [], [], []
    for name in NAMES:
        (folder,) = Path(os.environ["PETAB_MODELS"]).glob(f"{name}_*")
        experiment = Experiment(folder)
        title = f"{name}, {len(experiment.model.states)} states"
        yield (row := _against_roadrunner(title, experiment))
        has_finite_slope = jax.jit(functools.partial(_has_finite_slope, experiment))
        thetas = [
            x for x in map(jnp.asarray, [experiment.nominal, *experiment.samples(_SAMPLES)]) if has_finite_slope(x)
        ]
        methods = _METHODS[len(experiment.model.states) > _MOST_FOR_ROSENBROCK :]
        figures = {method: _figures(experiment, method, thetas) for method in methods}
        rows, cost = _gradient_rows(title, figures)
        yield from rows
        speedups, costs, everything = [*speedups, row.speedup], [*costs, cost], [*everything, *figures.values()]
        jax.clear_caches()
    speedup, cost = float(np.median(speedups)), float(np.median(costs))
    tried, failed = sum(x.tried for x in everything), sum(x.failed for x in everything)
    yield Row("Median against libroadrunner", times(speedup), "≥ 2×", speedup < 2, speedup)
    yield Row("Median of the quickest gradient ÷ its solve", times(cost), "≤ 4×", cost > 4)
    yield Row("Gradients that fail or are NaN", f"{failed} of {tried:,}", "< 1 in 200", 200 * failed >= tried)
