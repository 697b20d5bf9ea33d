"""What the adjoints share that differentiate the equation rather than the steps."""

from typing import Any

from jax import Array
from jax.tree_util import Partial

from .._core.dtypes import promote_state
from .._core.errors import InputError
from .._core.types import PyTree
from .._driver.problem import Problem
from .._terms.base import ode_terms
from .._terms.delay import delay_terms
from .._terms.equation import Equation
from .._tracing.closure import closure_convert


class UnsupportedError(InputError, NotImplementedError):
    """A combination of arguments that cannot be right. Diffrax raises `NotImplementedError` for some."""


def refuse(adjoint: str, combinations: dict[str, Any]) -> None:
    for name, given in combinations.items():
        if given:
            raise UnsupportedError(f"`{adjoint}` cannot be used with {name}. The default adjoint can.")


def refuse_memory(adjoint: str, problem: Problem) -> None:
    """The adjoint equation knows only the present state."""
    refuse(adjoint, {"a `DelayTerm`": delay_terms(problem.terms), "an `integrand`": problem.saveat.integrand})


def closed_field(adjoint: str, problem: Problem) -> tuple[Partial, PyTree]:
    """dy/dt as a function of `(t, y)` whose leaves are all that it reads, and `y0` as the solve has it."""
    refuse_memory(adjoint, problem)
    y0 = promote_state(problem.y0, problem.t0.dtype)
    equation = Equation(problem.terms, problem.args, 1, problem.t0, y0)
    has_mass = any(term.mass_matrix is not None for term in ode_terms(problem.terms))
    refuse(adjoint, {"a term that is not an `ODETerm`": not equation.has_field, "a `mass_matrix`": has_mass})

    def field(t: Array, y: PyTree) -> PyTree:
        return equation.layout.unpack(equation.field(t, equation.layout.pack(y)))

    return Partial(*closure_convert(field, problem.t0, y0)), y0
