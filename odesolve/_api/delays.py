"""What a delay equation asks of the other arguments of a solve."""

from .._core.conditions import Condition
from .._core.errors import InputError
from .._core.results import RESULTS
from .._driver.problem import Problem
from .._terms.base import is_term, ode_terms
from .._terms.delay import delay_terms, with_past
from .._terms.directed import is_ode


def check_delays(problem: Problem) -> list[Condition]:
    """Raise for what cannot be solved, and return what must hold of the times and delays."""
    if not (found := delay_terms(problem.terms)):
        return []
    terms, name = with_past(problem.terms), type(problem.solver).__name__
    if len(found) > 1:
        raise InputError(f"A solve takes one `DelayTerm`, but got {len(found)}. Give one of them all the delays.")
    if not is_term(terms) or problem.solver.order(terms) is None:
        raise InputError(f"`{name}` cannot solve a `DelayTerm`. Use an explicit or stiff method, such as `Tsit5()`.")
    if not is_ode(terms) or any(term.mass_matrix is not None for term in ode_terms(terms)):
        raise InputError("Beside a `DelayTerm` there can be only `ODETerm`s, and no `mass_matrix`.")
    forwards = Condition(RESULTS.delay_backwards, lambda xp, t0, t1: ~(t1 < t0), {"t0": problem.t0, "t1": problem.t1})
    if callable(delays := found[0].delays):
        return [forwards]
    return [forwards, Condition(RESULTS.invalid_delays, lambda xp, delays: xp.all(delays >= 0), {"delays": delays})]
