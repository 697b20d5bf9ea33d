"""The default root finder of the implicit solvers, and root finders that take the controller's tolerances."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jax import Array

from .._core.norms import rms_norm
from .._core.trees import cast, stop_gradient
from .._core.types import Norm, PyTree, Scalar
from .._terms.equation import Equation
from .method import Accuracy

Finder = TypeVar("Finder")


@dataclass(frozen=True)
class FromController:
    """Stands for the controller's `rtol`, `atol` or `norm` until a solve begins."""

    name: str


def with_stepsize_controller_tols(cls: Callable[..., Finder]) -> Callable[..., Finder]:
    """Make an Optimistix root finder take its `rtol`, `atol` and `norm` from the step size controller.

    Where nothing controls the error, it iterates nearly to the precision in use.

    Example:
        >>> import optimistix as optx
        >>> from odesolve import Kvaerno3, with_stepsize_controller_tols
        >>> solver = Kvaerno3(root_finder=with_stepsize_controller_tols(optx.Newton)())
    """
    return functools.partial(cls, **{name: FromController(name) for name in ("rtol", "atol", "norm")})


def tight_tolerance(eps: float) -> float:
    """For iterations in a solve without tolerances: far below a step's error, and clear of rounding."""
    return eps**0.65


def with_tolerances(tree: PyTree, accuracy: Accuracy, equation: Equation) -> PyTree:
    """Fill in each `FromController`. A root finder takes numbers, so it gets the tightest of several tolerances."""
    if not any(isinstance(leaf, FromController) for leaf in jax.tree.leaves(tree)):
        return tree
    tight = tight_tolerance(max((float(jnp.finfo(x.dtype).eps) for x in equation.y0), default=0.0))

    def tightest(tolerance: PyTree) -> Scalar:
        return (
            tolerance
            if isinstance(tolerance, int | float)
            else jnp.min(jnp.stack(jax.tree.leaves(jax.tree.map(jnp.min, tolerance))))
        )

    rtol, atol = (tight, tight) if accuracy.tolerances is None else map(tightest, accuracy.tolerances())
    values = {"rtol": rtol, "atol": atol, "norm": rms_norm}
    return jax.tree.map(lambda leaf: values[leaf.name] if isinstance(leaf, FromController) else leaf, tree)


class _ChordState(NamedTuple):
    factors: PyTree
    size: Array  # Of the last correction, in units of the tolerances.
    rate: Array
    result: Any


class VeryChord(optx.AbstractRootFinder):
    """Newton's iteration with one Jacobian, stopped when its rate of convergence says that the root is near.

    It is the default `root_finder`. There the solvers also keep the Jacobian and its factors from step to step.

    Args:
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        norm: Reduces a scaled correction to a scalar.
        kappa: The error that may remain, as a fraction of the tolerances.
        linear_solver: A Lineax solver. Within a solve, the default chooses by size and sparsity.

    Example:
        >>> import optimistix as optx
        >>> from odesolve import VeryChord
        >>> round(float(optx.root_find(lambda y, _: y**2 - 2, VeryChord(1e-5, 1e-5), 1.5).value), 4)
        1.4142
    """

    rtol: Scalar
    atol: Scalar
    norm: Norm = optx.max_norm
    kappa: Scalar = 1e-2
    linear_solver: lx.AbstractLinearSolver = lx.AutoLinearSolver(well_posed=None)

    def init(
        self, fn: Any, y: PyTree, args: PyTree, options: Any, f_struct: PyTree, aux_struct: PyTree, tags: Any
    ) -> _ChordState:
        jacobian = lx.linearise(lx.JacobianLinearOperator(lambda y, args: fn(y, args)[0], y, args, tags=tags))
        factors = stop_gradient(self.linear_solver.init(jacobian, {}))
        unknown = jnp.full_like(rms_norm(y), jnp.inf)
        return _ChordState(factors, unknown, jnp.zeros_like(unknown), optx.RESULTS.successful)

    def step(
        self, fn: Any, y: PyTree, args: PyTree, options: Any, state: _ChordState, tags: Any
    ) -> tuple[PyTree, _ChordState, PyTree]:
        residual, aux = fn(y, args)
        correction, result, _ = self.linear_solver.compute(state.factors, residual, {})
        y = jax.tree.map(jnp.subtract, y, correction)
        scaled = jax.tree.map(lambda dy, y: abs(dy) / (self.atol + self.rtol * abs(y)), correction, y)
        size = cast(self.norm(scaled), state.size.dtype)
        rate = jnp.where(state.size < jnp.inf, size / state.size, 0.5)
        return y, state._replace(size=size, rate=rate, result=optx.RESULTS.promote(result)), aux

    def terminate(
        self, fn: Any, y: PyTree, args: PyTree, options: Any, state: _ChordState, tags: Any
    ) -> tuple[Array, Any]:
        near = (state.rate < 1) & (state.size * state.rate <= self.kappa * (1 - state.rate)) & (state.size < jnp.inf)
        converged = near | (state.size <= 0.01 * self.kappa)
        diverged = ~converged & (~(state.rate < 2) | jnp.isnan(state.size))
        result = optx.RESULTS.where(diverged, optx.RESULTS.nonlinear_divergence, state.result)
        return converged | (result != optx.RESULTS.successful), result

    def postprocess(
        self, fn: Any, y: PyTree, aux: PyTree, args: PyTree, options: Any, state: Any, tags: Any, result: Any
    ) -> tuple[PyTree, PyTree, dict[str, Any]]:
        return y, aux, {}
