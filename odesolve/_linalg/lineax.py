"""A user's Lineax solver, through its `init` and `compute`: `lx.linear_solve` would keep our closures."""

from typing import Any

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import Array

from .._core.types import PyTree
from .._tracing.jit import Skeleton, split_arrays
from .dense import DirectSolver, product
from .krylov import Linear

Tags = frozenset[object]

# Choosing one of these solvers asserts that the matrix has the structure that it needs.
_TAGS = (
    (lx.Cholesky | lx.CG, lx.positive_semidefinite_tag),
    (lx.Tridiagonal, lx.tridiagonal_tag),
    (lx.Diagonal, lx.diagonal_tag),
    (lx.Triangular, lx.lower_triangular_tag),
)


def _tags(solver: lx.AbstractLinearSolver, given: Tags) -> tuple[Any, ...]:
    return tuple(given or (tag for kind, tag in _TAGS if isinstance(solver, kind)))


def is_iterative(solver: Any) -> bool:
    return isinstance(getattr(solver, "inner_solver", solver), lx.GMRES | lx.BiCGStab | lx.CG | lx.LSMR)


def _computed(solver: lx.AbstractLinearSolver, state: PyTree, b: Array, options: dict[str, Any]) -> Array:
    x, result, _ = solver.compute(state, b, options)
    return jnp.where(result == lx.RESULTS.successful, x, np.nan)


class LineaxDirect(DirectSolver):
    def __init__(self, solver: lx.AbstractLinearSolver, tags: Tags = frozenset()) -> None:
        self.solver, self.tags = solver, tags
        self._skeletons: dict[Any, Skeleton] = {}  # What is static in a state, which cannot be in a loop's carry.

    def factor(self, entries: Array) -> PyTree:
        tags = _tags(self.solver, self.tags)
        arrays, self._skeletons[entries.dtype] = split_arrays(
            self.solver.init(lx.MatrixLinearOperator(entries, tags), {})
        )
        return arrays, entries if tags else None

    def solve(self, factors: PyTree, b: Array, transposed: bool) -> Array:
        arrays, matrix = factors
        state = self._skeletons[b.dtype].fill(arrays)
        x = _computed(self.solver, self.solver.transpose(state, {})[0] if transposed else state, b, {})
        if matrix is None:
            return x
        matrix = matrix.T if transposed else matrix  # It may lack the structure that was asserted.
        allowed = float(jnp.finfo(b.dtype).eps) ** 0.5 * jnp.max(product(abs(matrix), abs(x)))
        return jnp.where(jnp.max(abs(product(matrix, x) - b)) <= allowed, x, np.nan)


def solve_iteratively(
    solver: Any, operator: Linear, precondition: Linear | None, b: Array, tags: Tags = frozenset()
) -> Array:
    """The right-hand side is scaled to 1, so that the solver's `atol` cannot swallow a small correction."""

    def wrapped(fn: Linear) -> lx.AbstractLinearOperator:
        return lx.FunctionLinearOperator(fn, jax.ShapeDtypeStruct(b.shape, b.dtype), _tags(solver, tags), False)

    options = {} if precondition is None else {"preconditioner": wrapped(precondition)}
    size = jnp.max(abs(b)).astype(b.dtype)
    x = _computed(solver, solver.init(wrapped(operator), options), b / jnp.where(size == 0, 1, size), options)
    return jnp.where(size == 0, 0, size * x)
