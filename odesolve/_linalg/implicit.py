"""Derivatives of solutions, from the equations that they solve and never from the iterations that found them."""

import functools
from collections.abc import Callable
from operator import neg
from typing import Any

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from .._core.avals import avals_of, in_shard_map, zeros_of
from .._core.trees import pick, put
from .._core.types import PyTree
from .._tracing.closure import closure_convert
from .krylov import Linear

Residual = Callable[[PyTree, PyTree], PyTree]
Solve = Callable[[PyTree, PyTree, PyTree], PyTree]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def root_of(residual: Residual, solve: Solve, root: PyTree, params: PyTree) -> PyTree:
    """`root`, with the derivatives of any order that `residual(root, params) = 0` implies.

    `solve(root, params, b)` applies the inverse of ∂residual/∂root, differentiably. Both functions are traced only if a
    derivative is taken, so they must close over no tracer.
    """
    return root


def _root_jvp(residual: Residual, solve: Solve, primals: Any, tangents: Any) -> tuple[Array, Array]:
    root, params = root_of(residual, solve, *primals), primals[1]
    perturbed = jax.tree.map(lambda x: not isinstance(x, SymbolicZero), tangents[1])
    if not any(jax.tree.leaves(perturbed)):
        return root, zeros_of(avals_of(root))
    _, change = jax.jvp(
        lambda active: residual(root, put(params, perturbed, active)),
        (pick(params, perturbed),),
        (pick(tangents[1], perturbed),),
    )
    return root, solve(root, params, jax.tree.map(neg, change))


root_of.defjvp(_root_jvp, symbolic_zeros=True)


def linear_solve(operator: Linear, b: Array, solve: Callable[[Array, bool], Array]) -> Array:
    """`operator`⁻¹ b, differentiable in `b` and in what `operator` closes over. `solve(b, transposed)` is not."""

    def hoisted(fn: Linear) -> Linear:
        # Inside `shard_map`, JAX marks these functions' constants as varying, so they must not do that themselves.
        return Partial(*closure_convert(fn, b)) if in_shard_map() else fn

    plain, transposed = (hoisted(lambda b, flag=flag: solve(b, flag)) for flag in (False, True))  # type: ignore[misc]
    return lax.custom_linear_solve(hoisted(operator), b, lambda _, b: plain(b), lambda _, b: transposed(b))


def oriented(operator: Linear, like: Array, transposed: bool) -> Linear:
    return (lambda v: jax.linear_transpose(operator, like)(v)[0]) if transposed else operator
