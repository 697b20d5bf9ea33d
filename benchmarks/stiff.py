"""Stiff solvers at matched correct digits, beside Diffrax and compiled peers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import odesolve

from . import diffusion
from .published import HIRES, POLLU, ROBER, VDPOL, Problem, correct_digits
from .timing import Row, costing, duration, first_calls, growth, race, times, versus
from .workloads import STIFF_METHODS, published_solve

Solve = Callable[[Any], Any]
Call = Callable[[], Any]

_TOLERANCES = 10.0 ** -np.arange(2, 11.1, 0.25)


def jitted(lib: Any, method: str, problem: Problem) -> Solve:
    run = jax.jit(functools.partial(published_solve, lib, method, problem))
    return functools.partial(run, jnp.asarray(problem.y0), jnp.asarray(problem.args))


def matched(
    solve: Solve, score: Callable[[Any], float], digits: float, on_device: bool, tried: Any = _TOLERANCES, more: int = 4
) -> Call | None:
    """The call at the loosest tolerance that gives the digits, as do so many `more`: luck does not count."""
    scores: list[float] = []
    tolerances = [jnp.asarray(x) if on_device else float(x) for x in tried]
    for i, tolerance in enumerate(tolerances):
        try:
            scores.append(score(solve(tolerance)))
        except jax.errors.JaxRuntimeError:
            scores.append(-np.inf)
        if i >= more and min(scores[i - more :]) >= digits:
            return functools.partial(solve, tolerances[i - more])
    return None


def _times(problem: Problem) -> dict[str, float]:
    from .native import PEERS

    in_jax = {name: jitted(odesolve, name, problem) for name in ("Rodas5P", "Kvaerno5")}
    if problem is not VDPOL:  # Diffrax does not finish it at these tolerances.
        in_jax["Diffrax"] = jitted(diffrax, "Kvaerno5", problem)
    solves = in_jax | {name: build(problem) for name, build in PEERS.items()}
    score = functools.partial(correct_digits, problem)
    calls = {name: matched(solve, score, 6, name in in_jax) for name, solve in solves.items()}
    return race({name: call for name, call in calls.items() if call is not None}, 6)


def _geometric_mean(work: str, ratios: list[float], target: float) -> Row:
    mean = float(np.exp(np.mean(np.log(ratios))))
    return Row(work, times(mean), f"≥ {target}×", mean < target, mean)


def stiff() -> Iterator[Row]:
    from .native import PEERS

    found = {problem.name: _times(problem) for problem in (ROBER, HIRES, POLLU, VDPOL)}
    shared = {name: x for name, x in found.items() if "Diffrax" in x}
    for name, x in shared.items():
        yield versus(f"`{name}`: Rodas5P against Diffrax's Kvaerno5", x["Rodas5P"], x["Diffrax"], 5)
    yield _geometric_mean("Geometric mean against Diffrax", [x["Diffrax"] / x["Rodas5P"] for x in shared.values()], 20)
    for name, x in shared.items():
        yield versus(f"`{name}`: Kvaerno5 against Diffrax's", x["Kvaerno5"], x["Diffrax"], 3)
    fastest = {name: min(x.get(peer, np.inf) for peer in PEERS) for name, x in found.items()}
    for name, x in found.items():
        yield versus(f"`{name}`: Rodas5P against the fastest compiled peer", x["Rodas5P"], fastest[name])
    ratios = [fastest[name] / x["Rodas5P"] for name, x in found.items()]
    yield _geometric_mean("Geometric mean against the fastest compiled peer", ratios, 3)
    yield _pollu_gradient()


def _pollu_gradient() -> Row:
    def ozone(rates: Any, tolerance: Any) -> Any:
        return published_solve(odesolve, "Rodas5P", POLLU, POLLU.y0, rates, tolerance)[3]

    solve, gradient = jax.jit(ozone), jax.jit(jax.grad(ozone))
    rates, tolerance, step = jnp.asarray(POLLU.args), jnp.asarray(1e-6), 1e-4 * POLLU.args * np.cos(np.arange(25))
    difference = (solve(rates + step, jnp.asarray(1e-12)) - solve(rates - step, jnp.asarray(1e-12))) / 2
    np.testing.assert_allclose(gradient(rates, tolerance) @ step, difference, rtol=1e-4)
    ours, plain = race(
        {"gradient": lambda: gradient(rates, tolerance), "solve": lambda: solve(rates, tolerance)}
    ).values()
    return costing("Gradient of `pollu`, against its solve", ours, plain, 6)


def _sparse_solve(field: Any, pattern: Any, end: float, y0: Any, tolerance: Any) -> Any:
    term, controller = odesolve.ODETerm(field, jacobian_sparsity=pattern), odesolve.PIDController(tolerance, tolerance)
    return odesolve.diffeqsolve(term, odesolve.BDF(), 0, end, None, y0, stepsize_controller=controller)


def banded() -> Iterator[Row]:
    run = jax.jit(lambda u0: _sparse_solve(diffusion.fisher, "auto", 5, u0, 1e-6))
    starts = [jnp.asarray(diffusion.fisher_start(size)) for size in (2000, 20_000)]
    programs = [run.lower(u0).compile() for u0 in starts]
    coarse, fine = solutions = [program(u0) for program, u0 in zip(programs, starts, strict=True)]
    np.testing.assert_allclose(coarse.ys[0], fine.ys[0].reshape(-1, 10).mean(axis=1), atol=1e-4)
    spans = race({str(len(u0)): functools.partial(p, u0) for p, u0 in zip(programs, starts, strict=True)}).values()
    per_step = [time / int(sol.stats["num_steps"]) for time, sol in zip(spans, solutions, strict=True)]
    memory = [program.memory_analysis().temp_size_in_bytes / 2**20 for program in programs]  # type: ignore[union-attr]
    yield growth("States of a banded BDF solve, from 2,000: the time of a step", *per_step)
    yield growth("States of a banded BDF solve: its memory", *memory, "{:.2f} MiB".format)


def stiff_first() -> Iterator[Row]:
    for name in ("hires", "pollu"):
        runs = [("odesolve", f"{name}_{method}") for method in STIFF_METHODS]
        theirs, *ours = first_calls([("diffrax", f"{name}_Kvaerno5"), *runs])
        for method, time in zip(STIFF_METHODS, ours, strict=True):
            yield versus(f"First call: `{name}` with {method}", time, theirs, 2.5)
    (time,) = first_calls([("odesolve", "reactions")])
    yield Row("First call: 200 reactions of 50 species, written line by line, with Rodas5P", duration(time))
