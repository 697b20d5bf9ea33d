"""From the outcome of a solve to its `Solution`, or to the error that says why it failed."""

from typing import Any

import jax
import numpy as np

from .._core.kinds import is_traced
from .._core.raising import raise_if
from .._core.results import code_of, is_okay, result_of
from .._core.types import PyTree
from .._driver.positivity import NEGATIVE
from .._driver.problem import Outcome, Problem
from .solution import Describer, Solution


def checked(solution: Solution, failure: tuple[Any, Any], throw: bool) -> Solution:
    """The `failure` says whether it failed, and flags the equations of a DAE that have a fault."""
    failed, equations = failure
    if not throw or not (is_traced(failed) or np.asarray(failed)):
        return solution
    flags, structure = jax.tree.flatten((solution.stats.get(NEGATIVE), equations))
    details = code_of(solution.result), solution.t_reached, solution.looks_stiff, *flags
    return raise_if(failed, solution, Describer(structure), *details)


def concluded(
    problem: Problem, outcome: Outcome, further_stats: dict[str, Any], errors: PyTree
) -> tuple[Solution, Any]:
    """Also what `checked` needs, unless the `problem` is checked here, as part of its kernel."""
    counts, result = outcome.counts, result_of(outcome.code)
    stats = {
        "num_steps": counts.steps,
        "num_accepted_steps": counts.accepted,
        "num_rejected_steps": counts.steps - counts.accepted,
        **counts.work,
        **outcome.stats,
        **further_stats,
        "max_steps": problem.max_steps,
    }
    solution = Solution(
        problem.t0,
        problem.t1,
        outcome.ts,
        outcome.ys,
        outcome.interpolation,
        stats,
        result,
        *outcome.resume,
        event_mask=outcome.events[0],
        t_reached=outcome.t_reached,
        looks_stiff=outcome.looks_stiff,
        event_ts=outcome.events[1],
        event_ys=outcome.events[2],
        event_indices=outcome.events[3],
        integrals=outcome.integrals,
        ys_error=errors,
    )
    failure = ~is_okay(result), outcome.faulty_equations
    return (checked(solution, failure, True), None) if problem.is_checked else (solution, failure)
