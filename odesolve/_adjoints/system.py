"""The adjoint system of an equation: its state, the state's cotangent, and the gradient of its parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from .._core.dtypes import promote_state
from .._core.trees import as_inexact, cast, pick, put
from .._core.types import Mask, PyTree, Scalar
from .._driver.problem import Problem
from .._paths.brownian import AbstractBrownianPath
from .._paths.levy import BrownianIncrement
from .._terms.base import AbstractTerm, ODETerm, is_term
from .._terms.conform import conform
from .._terms.control import FunctionPath
from .._terms.directed import is_ode
from .._terms.flat import Flat
from .._terms.implicit import ResidualTerm
from .._tracing.closure import closure_convert
from .._tracing.widening import with_constants_widened
from .field import closed_field, refuse


class Closed(NamedTuple):
    """An equation as functions whose leaves are all that they read."""

    field: Partial  # Of `(t, y)` for an ODE. Otherwise it also takes the control's increment, and gives the state's.
    control: Partial | None  # Of `(t0, t1)`.

    def rate(self, t: Array, y: PyTree) -> PyTree:
        """dy/dt, if the control is smooth."""
        if (control := self.control) is None:
            return self.field(t, y)
        return self.field(t, y, jax.jvp(lambda end: control(t, end), (t,), (jnp.ones_like(t),))[1])


def closed_equation(adjoint: str, problem: Problem) -> tuple[Closed, PyTree]:
    """The equation, and `y0` as the solve has it."""
    terms, t0 = problem.terms, problem.t0
    refuse(adjoint, {"a pytree of terms": not is_term(terms), "a `ResidualTerm`": isinstance(terms, ResidualTerm)})
    if is_ode(terms):
        field, y0 = closed_field(adjoint, problem)
        return Closed(field, None), y0
    y0 = promote_state(problem.y0, t0.dtype)
    control, constants = closure_convert(lambda a, b: jax.tree.map(as_inexact, terms.contr(a, b)), t0, t0)

    def increment(t: Array, y: PyTree, change: PyTree) -> PyTree:
        return conform(terms.vf_prod(t, y, problem.args, change), y, "A term's product")

    traced = with_constants_widened(*closure_convert(increment, t0, y0, control.out_avals))
    return Closed(Partial(*traced), Partial(control, constants)), y0


class _Noise(AbstractBrownianPath):
    """It marks the adjoint of an SDE as an SDE."""

    path: FunctionPath
    levy_area: type = eqx.field(static=True)
    t0: float = -jnp.inf
    t1: float = jnp.inf

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True, use_levy: bool = False) -> PyTree:
        return self.path.evaluate(t0, t1)


class _ControlledAdjoint(AbstractTerm):
    """Its field, which few solvers ask for, is the matrix of its products with each channel of the control."""

    increment: Callable[..., PyTree]
    control: Any

    def contr(self, t0: Scalar, t1: Scalar, **kwargs: Any) -> PyTree:
        return self.control.evaluate(t0, t1)

    def vf_prod(self, t: Scalar, y: PyTree, args: PyTree, control: PyTree) -> PyTree:
        return self.increment(t, y, control)

    def vf(self, t: Scalar, y: PyTree, args: PyTree) -> PyTree:
        flat = Flat.of(self.contr(t, t))
        units = jnp.eye(flat.size, dtype=flat.dtype)
        return jax.vmap(lambda unit: self.increment(t, y, flat.unravel_tree(unit)))(units)

    def prod(self, vf: PyTree, control: PyTree) -> PyTree:
        channels = Flat.of(control).ravel_tree(control)
        return jax.tree.map(lambda x: jnp.tensordot(cast(channels, x.dtype), x, 1, precision="highest"), vf)

    def is_vf_expensive(self, t0: Scalar, t1: Scalar, y: PyTree, args: PyTree) -> bool:
        return True


def adjoint_term(equation: Closed, flags: Mask, is_sde: bool) -> AbstractTerm:
    """For the state `(y, cotangent, gradients, None)`, with a gradient for each flagged constant of the field."""
    function, constants = equation.field.func, equation.field.args[0]

    def change(t: Array, state: PyTree, *control: PyTree) -> PyTree:
        own, pull = jax.vjp(
            lambda y, active: function(put(constants, flags, active), t, y, *control), state[0], pick(constants, flags)
        )
        return own, *pull(jax.tree.map(jnp.negative, state[1])), None

    if (control := equation.control) is None:
        return ODETerm(lambda t, state, _: change(t, state))
    path = FunctionPath(lambda t0, t1: control(t0, t1))
    return _ControlledAdjoint(change, _Noise(path=path, levy_area=BrownianIncrement) if is_sde else path)
