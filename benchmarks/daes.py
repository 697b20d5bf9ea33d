"""DAEs as they are written, beside IDA on a compiled residual; and steady states, beside a solve that runs to one."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import odesolve

from .constrained import ANDREWS, CHANNELS, NAND, PENDULUM, SQUEEZER, TRANSISTORS, Problem, correct_digits
from .stiff import matched
from .sundials import Solve, compiled_ida, declarations
from .timing import Row, costing, race, versus

_METHODS, _DIGITS = ("Radau5", "BDF"), 6
_TOLERANCES = 10.0 ** -np.arange(3, 11.1, 0.25)


def _ida(problem: Problem) -> Solve:
    """It is given a consistent start, which it cannot find for index 2."""
    if problem is PENDULUM:
        header, y0, yp0 = declarations({"PENDULUM": 1}, {}), np.r_[problem.y0, 0], np.r_[0, 0, 0, -9.81, 0, 0]
    elif problem is ANDREWS:
        header = declarations({"SQUEEZER": 1} | {name.upper(): x for name, x in SQUEEZER.items()}, {})
        y0 = np.r_[problem.y0[:14], 98.56687039624109, -6.122688344255663, np.zeros(10)]
        yp0 = np.r_[np.zeros(7), 14222.443919954114, -10666.832939965585, np.zeros(17)]
    else:
        header = declarations({"NAND": 1}, {"TRANSISTORS": TRANSISTORS, "CHANNELS": CHANNELS})
        y0, yp0 = problem.y0, 0 * problem.y0
    solve = compiled_ida(f'{header}#include "constrained.h"\n', y0, yp0, problem.args, problem.t1)
    return lambda tolerance: solve(tolerance)[: len(problem.y0)]


def _final(problem: Problem, method: str, args: Array, tolerance: Array) -> Array:
    return odesolve.diffeqsolve(
        problem.term, getattr(odesolve, method)(), 0, problem.t1, None, problem.y0, args,
        stepsize_controller=odesolve.PIDController(tolerance, tolerance), max_steps=20_000,
    ).ys[0]  # fmt: skip


def _rows(problem: Problem) -> Iterator[Row]:
    score, args = functools.partial(correct_digits, problem), jnp.asarray(problem.args)
    ours = {x: functools.partial(jax.jit(functools.partial(_final, problem, x)), args) for x in _METHODS}
    calls = {name: matched(solve, score, _DIGITS, True, _TOLERANCES) for name, solve in ours.items()}
    seconds = race({**calls, "IDA": matched(_ida(problem), score, _DIGITS, False, _TOLERANCES)}, 2)  # type: ignore[dict-item]
    best = min(_METHODS, key=seconds.__getitem__)
    yield versus(f"{problem.name}: `{best}` against IDA", seconds[best], seconds["IDA"], 2)

    solve: Any = calls[best]
    gradient = jax.jit(jax.grad(lambda *given: _final(problem, best, *given)[problem.scored].sum()))
    seconds = race({"gradient": lambda: gradient(args, solve.args[-1]), "solve": solve}, 2)
    yield costing(f"{problem.name}: its gradient, against that solve", *seconds.values(), 6)


def daes() -> Iterator[Row]:
    for problem in (PENDULUM, ANDREWS, NAND):
        yield from _rows(problem)


def _steady_row(name: str, experiment: Any) -> Row:
    """The solve to the event runs at the loosest tolerance that gives the gradient's digits, by its quicker method."""
    term, theta = odesolve.ODETerm(experiment.model.field), jnp.asarray(experiment.nominal)

    def loss(solution: odesolve.Solution) -> Array:
        return jnp.sum(jnp.cos(np.arange(solution.ys.size)) * jnp.log(solution.ys[0] + 1e-6 * solution.ys.max()))

    def direct(theta: Array, rtol: Array) -> Array:
        return loss(odesolve.steady_state(term, *experiment.start(theta), rtol=rtol, atol=1e-4 * rtol))

    def by_event(method: str, theta: Array, rtol: Array) -> Array:
        solution = odesolve.diffeqsolve(
            term, getattr(odesolve, method)(), 0, np.inf, None, *experiment.start(theta),
            stepsize_controller=odesolve.PIDController(rtol, 1e-4 * rtol), max_steps=20_000,
            event=odesolve.Event(odesolve.steady_state_event()),
        )  # fmt: skip
        return loss(solution)

    ways = {"direct": direct} | {x: functools.partial(by_event, x) for x in ("Rodas5P", "BDF")}
    gradients = {way: functools.partial(jax.jit(jax.grad(fn)), theta) for way, fn in ways.items()}
    exact = gradients["Rodas5P"](jnp.asarray(1e-12))

    def score(found: Array) -> float:
        return -np.log10(abs(found - exact).max() / abs(exact).max() + 1e-17)

    calls = {way: matched(fn, score, _DIGITS, True, _TOLERANCES) for way, fn in gradients.items()}
    seconds = race({way: call for way, call in calls.items() if call is not None}, 2)
    return versus(f"{name}: `steady_state` with its gradient", seconds.pop("direct"), min(seconds.values()), 2)


def steady() -> Iterator[Row]:
    from .petab import Experiment

    for name in ("Blasi", "Weber"):
        yield _steady_row(name, Experiment(next(Path(os.environ["PETAB_MODELS"]).glob(f"{name}*"))))
