"""Setting up a built-in `Method` for a call of the public `init` or `step`."""

import jax
import jax.numpy as jnp

from .._core.dtypes import time_dtype
from .._core.errors import InputError
from .._core.trees import cast, widest_dtype
from .._core.types import Packed, PyTree, Scalar
from .._terms.directed import undirect
from .._terms.equation import Equation
from .._terms.lifting import is_implicit
from .base import AbstractSolver, require_mass_support
from .method import Interval


def bind_by_hand(
    solver: AbstractSolver, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree, made_jump: Scalar
) -> tuple[Equation, Interval, Packed]:
    """The state keeps its dtype if that is inexact, so that it can be a loop's carry."""
    require_mass_support(solver, terms)
    if is_implicit(terms):
        raise InputError("A `ResidualTerm` or a varying `mass_matrix` cannot be stepped by hand. Use `diffeqsolve`.")
    dtype = time_dtype([t0, t1])

    def as_state(leaf: Scalar) -> jax.Array:
        keeps_dtype = jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) and not jax.typeof(leaf).weak_type
        return jnp.asarray(leaf) if keeps_dtype else cast(leaf, widest_dtype([leaf, dtype]))

    y0 = jax.tree.map(as_state, y0)
    terms, direction, tally = undirect(terms)
    equation = Equation(terms, args, direction, cast(t0, dtype), y0, tally)
    return equation, Interval(equation.t0, cast(t1, dtype), made_jump), equation.y0
