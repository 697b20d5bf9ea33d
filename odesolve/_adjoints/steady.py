"""Derivatives of a steady state, by the implicit function theorem."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._core.checks import require_instance
from .._core.layout import Layout
from .._core.memory import require_memory
from .._core.norms import largest
from .._core.raising import raise_if
from .._core.trees import read_row, stop_gradient
from .._core.types import Scalar
from .._driver.problem import Integrate, Outcome, Problem
from .._driver.saveat import is_sub, save_y
from .._linalg.dense import product
from .._linalg.implicit import linear_solve, root_of
from .._linalg.lineax import LineaxDirect, is_iterative, solve_iteratively
from .._terms.flat import Flat
from .._tracing.flow import frozen
from .._tracing.jit import split_arrays
from .base import AbstractBuiltInAdjoint
from .field import closed_field, refuse

_SINGULAR = (
    "`ImplicitAdjoint` found a singular Jacobian: the steady state is not isolated, as when a quantity is conserved, "
    "so the equation alone does not give its derivative. Use the default adjoint."
)
_UNSTEADY = (
    "`ImplicitAdjoint` needs a steady state, but the solve ended far from one. End it with `steady_state_event` and "
    "`t1=inf`, or use the default adjoint."
)


def _as_set(tags: Any) -> frozenset[object]:
    return frozenset(tags) if isinstance(tags, Iterable) else frozenset([tags])


class ImplicitAdjoint(AbstractBuiltInAdjoint):
    """Differentiate the equation f(y) = 0 that the final state satisfies, and none of the steps that led there.

    Choose it for a solve that runs to an isolated steady state, saving only `t1`. The derivative in `y0` is zero.

    Args:
        linear_solver: The Lineax solver for ∂f/∂y. An iterative one needs no matrix.
        tags: Lineax tags that describe ∂f/∂y.

    Example:
        >>> import jax
        >>> from odesolve import Event, ImplicitAdjoint, ODETerm, Tsit5, diffeqsolve, steady_state_event
        >>> def level(rate):
        ...     term, event = ODETerm(lambda t, y, rate: 1 - rate * y), Event(steady_state_event(0, 1e-5))
        ...     return diffeqsolve(term, Tsit5(), 0, 100, 0.1, 0.0, rate, event=event, adjoint=ImplicitAdjoint()).ys[0]
        >>> round(float(jax.grad(level)(2.0)), 3)
        -0.25
    """

    linear_solver: lx.AbstractLinearSolver = lx.AutoLinearSolver(well_posed=None)
    tags: frozenset[object] = eqx.field(default=frozenset(), converter=_as_set, static=True)

    def __check_init__(self) -> None:
        require_instance("linear_solver", self.linear_solver, lx.AbstractLinearSolver, "lineax.LU()")

    def _solve(self, integrate: Integrate, problem: Problem, throw: bool) -> Outcome:
        saveat, sub = problem.saveat, problem.saveat.subs
        final_only = is_sub(sub) and sub.t1 and not (sub.t0 or sub.steps) and sub.ts is None and sub.fn is save_y
        refuse(
            "ImplicitAdjoint",
            {"any `saveat` but `SaveAt(t1=True)`": not final_only or saveat.dense or saveat.solver_state},
        )
        field, y0 = closed_field("ImplicitAdjoint", problem)
        outcome, layout = frozen(lambda: integrate(problem, None)), Layout.of(y0)
        flat, (arrays, skeleton) = Flat(layout, layout.pack(y0)), split_arrays(self.linear_solver)
        steady = _Steady(
            field, outcome.t_reached, stop_gradient(largest(y0)), Partial(skeleton.fill, stop_gradient(arrays))
        )
        rules = functools.partial(_residual, flat), functools.partial(_solve, flat, self.tags, throw)
        y = root_of(*rules, flat.ravel_tree(read_row(outcome.ys, 0)), steady)
        return outcome._replace(ys=flat.unravel_rows(y[None]))


class _Steady(NamedTuple):
    field: Partial
    t: Array
    start_size: Array
    solver: Partial


def _residual(flat: Flat, y: Array, steady: _Steady) -> Array:
    return flat.ravel_tree(steady.field(steady.t, flat.unravel_tree(y)))


def _solve(flat: Flat, tags: frozenset[object], throw: bool, y: Array, steady: _Steady, b: Array) -> Array:
    solver, singular = steady.solver(), jnp.array(False)
    value, pull = jax.vjp(lambda y: _residual(flat, y, steady), y)
    if is_iterative(solver):
        fixed = stop_gradient(pull)

        def times(pull: Any, v: Array) -> Array:
            return jax.vjp(pull, value)[1]((v,))[0]

        def solve(b: Array, transposed: bool) -> Array:
            return solve_iteratively(solver, lambda v: fixed(v)[0] if transposed else times(fixed, v), None, b, tags)

        operator = functools.partial(times, pull)
    else:
        what = f"The Jacobian of {len(y):,} states for `ImplicitAdjoint`"
        require_memory(4 * len(y) * y.nbytes, what, "Give it `linear_solver=lineax.GMRES(rtol, atol)`.")
        (jacobian,), direct = jax.vmap(pull)(jnp.eye(len(y), dtype=y.dtype)), LineaxDirect(solver, tags)
        operator, solve = (
            functools.partial(product, jacobian),
            functools.partial(direct.solve, direct.factor(stop_gradient(jacobian))),
        )
        if isinstance(solver, lx.AutoLinearSolver) and solver.well_posed is not False:
            singular = _is_singular(stop_gradient(jacobian))
    # Newton's correction says how far the steady state still is.
    failed = singular | ~(
        largest(solve(stop_gradient(value), False)) <= 0.1 * jnp.maximum(largest(y), steady.start_size)
    )
    weight = jnp.where(failed, np.nan, jnp.ones((), y.dtype))
    if throw:
        weight = raise_if(failed, weight, lambda singular: _SINGULAR if singular else _UNSTEADY, singular)
    return weight * linear_solve(operator, b, solve)


def _is_singular(matrix: Array) -> Scalar:
    for axis in (1, 0):
        scales = jnp.max(abs(matrix), axis=axis, keepdims=True)
        matrix = matrix / jnp.where(scales == 0, 1, scales)
    values = jnp.linalg.svd(matrix, compute_uv=False)
    return ~(values[-1] > 4 * len(matrix) * float(jnp.finfo(matrix.dtype).eps) * values[0])
