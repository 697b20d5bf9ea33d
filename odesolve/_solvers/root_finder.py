"""The default root finder of the implicit solvers, and root finders that take the controller's tolerances."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jax import Array

from .._core.errors import InputError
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


BY_FIELD = FromController("field")
"""Stands for whichever of the three its field is named after."""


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

    def filled(path: tuple[Any, ...], leaf: Any) -> Any:
        if not isinstance(leaf, FromController):
            return leaf
        name = getattr(path[-1], "name", None) if leaf == BY_FIELD else leaf.name
        if name not in values:
            raise InputError(
                f"`use_stepsize_tol` was given as `{jax.tree_util.keystr(path).lstrip('.')}`, but can only stand for "
                "a root finder's `rtol`, `atol` or `norm`. Give a value there."
            )
        return values[name]

    return jax.tree_util.tree_map_with_path(filled, tree)


class ChordState(eqx.Module):
    """The state of `VeryChord`. Subclasses written for Diffrax read and build it, so its fields have Diffrax's names.

    Attributes:
        linear_state: The Jacobian as a Lineax operator, and what the linear solver's `init` made of it.
        diff: The last correction, which was subtracted from the iterate.
        diffsize: Its norm, in units of the tolerances.
        diffsize_prev: The same for the correction before it.
        result: The outcome of the last linear solve.
        step: The number of corrections so far.
    """

    linear_state: tuple[lx.AbstractLinearOperator, PyTree]
    diff: PyTree
    diffsize: Array
    diffsize_prev: Array
    result: Any
    step: Array


class WithoutAux(eqx.Module):
    """The residual alone, from a function that returns it with auxiliary data."""

    fn: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]

    def __call__(self, y: PyTree, args: PyTree) -> PyTree:
        return self.fn(y, args)[0]


def _is_rounding(correction: PyTree, y: PyTree) -> Array:
    """Whether no component has moved by more than a few spacings of its floats."""
    within = jax.tree.map(lambda dy, y: jnp.all(abs(dy) <= 4 * jnp.finfo(y.dtype).eps * abs(y)), correction, y)
    return jnp.all(jnp.array(jax.tree.leaves(within)))


class VeryChord(optx.AbstractRootFinder):
    """Newton's iteration with one Jacobian, stopped when its rate of convergence says that the root is near.

    It is the default `root_finder`. There the solvers also keep the Jacobian and its factors from step to step.
    A subclass is run through its own methods, and pays for a new Jacobian in each step. To start from a state that an
    earlier `init` returned, and so use its Jacobian, pass it as the option `init_state`.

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
    ) -> ChordState:
        if options and "init_state" in options:
            return options["init_state"]
        jacobian = lx.linearise(lx.JacobianLinearOperator(WithoutAux(fn), y, args, tags=tags))
        linear_state = stop_gradient((jacobian, self.linear_solver.init(jacobian, {})))
        diff, size = jax.tree.map(lambda x: jnp.full_like(x, jnp.inf), y), jnp.full_like(rms_norm(y), jnp.inf)
        return ChordState(linear_state, diff, size, jnp.ones_like(size), optx.RESULTS.successful, jnp.array(0))

    def step(
        self, fn: Any, y: PyTree, args: PyTree, options: Any, state: ChordState, tags: Any
    ) -> tuple[PyTree, ChordState, PyTree]:
        residual, aux = fn(y, args)
        correction, outcome, _ = self.linear_solver.compute(state.linear_state[1], residual, {})
        y = jax.tree.map(jnp.subtract, y, correction)
        scaled = jax.tree.map(lambda dy, y: abs(dy) / (self.atol + self.rtol * abs(y)), correction, y)
        size, result = cast(self.norm(scaled), state.diffsize.dtype), optx.RESULTS.promote(outcome)
        return y, ChordState(state.linear_state, correction, size, state.diffsize, result, state.step + 1), aux

    def terminate(
        self, fn: Any, y: PyTree, args: PyTree, options: Any, state: ChordState, tags: Any
    ) -> tuple[Array, Any]:
        size = state.diffsize
        rate = jnp.where(state.step > 1, size / state.diffsize_prev, 0.5)  # It takes two corrections to measure one.
        near = (rate < 1) & (size * rate <= self.kappa * (1 - rate))
        converged = (size < jnp.inf) & (near | (size <= 0.01 * self.kappa) | _is_rounding(state.diff, y))
        diverged = ~converged & (~(rate < 2) | jnp.isnan(size))
        result = optx.RESULTS.where(diverged, optx.RESULTS.nonlinear_divergence, state.result)
        return converged | (result != optx.RESULTS.successful), result

    def postprocess(
        self, fn: Any, y: PyTree, aux: PyTree, args: PyTree, options: Any, state: Any, tags: Any, result: Any
    ) -> tuple[PyTree, PyTree, dict[str, Any]]:
        return y, aux, {}
