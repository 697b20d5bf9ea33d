"""The equation that is stepped: a problem's terms, clipped for `nonnegative` and with their switches held."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._control.base import AbstractAdaptiveStepSizeController
from .._core.derivatives import is_differentiated
from .._core.times import Times
from .._core.types import PyTree, Scalar
from .._events.switches.survey import Hold, Survey, held_field, held_terms, released, survey
from .._field.roots import call_with_flat_roots, has_floored_roots, traced_call
from .._field.sites import Sites
from .._field.switched import SwitchedField
from .._terms.base import ODETerm, brownian_paths, is_term, ode_terms
from .._terms.control import ControlTerm
from .._terms.directed import is_ode
from .._terms.equation import Equation
from .._terms.nonnegative import Clipping, clipped_terms, probed_floors
from .._terms.replacing import with_fields
from .._tracing.flow import when
from .integrals import Integrand, as_integrand
from .problem import Problem

_SMOOTH = "smooth the switch, as with `jax.nn.sigmoid`"


class Bound(NamedTuple):
    equation: Equation
    clipping: Clipping | None
    survey: Survey | None  # If the field has a switch, and steps are adaptive.
    field: SwitchedField | None  # With the switches that are located.
    hold: Hold | None  # If there are any.
    integrand: Integrand | None
    delays: Any  # A function of `(t, y)`, if they vary.
    grouped: Any  # `Equation.grouped` of the terms as they were written.


def obstacle(problem: Problem) -> tuple[str, str] | None:
    """Why no switch can be located, and the cure."""
    if brownian_paths(problem.terms):
        return "in an SDE", f"Solve up to the switch and on from it, or {_SMOOTH}"
    return None if is_term(problem.terms) else ("in a pytree of terms", f"Use one `ODETerm`, or {_SMOOTH}")


def bind_equation(problem: Problem, direction: Scalar, times: Times, delays: Any) -> Bound:
    def traced(terms: PyTree, clipping: Clipping | None) -> Equation:
        equation = Equation(terms, problem.args, direction, times.t0, problem.y0, clipping=clipping)
        equation.trace_field()
        return equation

    equation, clipping = traced(_with_flat_roots(problem), None), None
    grouped = equation.grouped
    if problem.nonnegative is not None:
        clipping = Clipping(problem.nonnegative, _floors(problem, equation, times))
        equation = traced(clipped_terms(equation, clipping), clipping)
    integrand = problem.saveat.integrand and as_integrand(problem.saveat.integrand, problem.args, clipping)
    is_surveyed = problem.locates_switches and isinstance(problem.controller, AbstractAdaptiveStepSizeController)
    if not is_surveyed or (found := survey(equation, problem.solver.func, [integrand, delays])) is None:
        return Bound(equation, clipping, None, None, None, integrand, delays, grouped)
    sites = Sites([], []) if obstacle(problem) else found.sites
    field = SwitchedField(found.function, found.constants, sites)
    if not sites.located:
        return Bound(equation, clipping, found, field, None, integrand, delays, grouped)
    hold = released(field, times.t0)
    integrand, delays = (fn and held_field(equation, field, hold, i) for i, fn in ((-2, integrand), (-1, delays)))
    equation = traced(held_terms(equation, field, hold), clipping)
    return Bound(equation, clipping, found, field, hold, integrand, delays, grouped)


def _with_flat_roots(problem: Problem) -> PyTree:
    """The terms of an SDE or a controlled equation. An ODE's field gets the same as it is traced."""

    def field(_: int, term: Any) -> Any:
        if type(term) not in (ODETerm, ControlTerm):
            return None
        traced = traced_call(term.vector_field, problem.t0, problem.y0, problem.args)[0]
        return functools.partial(call_with_flat_roots, term.vector_field) if has_floored_roots(traced) else None

    if is_ode(problem.terms) or not is_term(problem.terms):
        return problem.terms
    return with_fields(problem.terms, field, lambda fn: fn)


def _floors(problem: Problem, equation: Equation, times: Times) -> PyTree:
    """A plain solve has no tangent, and Newton's iteration wants the true Jacobian. A DAE's would be singular."""
    if any(term.mass_matrix is not None for term in ode_terms(problem.terms)):
        return equation.layout.unpack([jnp.full_like(y.real, -np.inf) for y in equation.y0])
    zeros = [jnp.zeros_like(y.real) for y in equation.y0]
    wanted = is_differentiated((problem, equation.constants))
    return equation.layout.unpack(when(wanted, lambda _: probed_floors(equation, times), zeros))
