"""Arrays that decide which states are coupled.

A stiff solve of many states is compiled for their values, and any DAE for the zeros of its mass matrix.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.tree_util import Partial

from .._core.density import is_mostly_zero
from .._core.dtypes import promote_state
from .._core.kinds import is_array, is_traced
from .._core.overrides import replace_fields
from .._core.platform import default_platform
from .._core.trees import pick, put
from .._core.types import Leaves, PyTree
from .._driver.problem import Problem
from .._linalg.choice import LARGEST_ALWAYS_DENSE
from .._linalg.mass import sparse_mass
from .._linalg.zeros import zeros_of_mass
from .._solvers.stiff.methods import is_stiff
from .._terms.base import ODETerm
from .._terms.implicit import ResidualTerm
from .._terms.sparsity import WithMass
from .._tracing.closure import closure_convert
from .._tracing.jaxprs import apply_equation, inlining
from .._tracing.jit import cached_jit
from .._tracing.primitives import CALLS, READS, WRITES

# Up to so many states, indices and matrices stay operands, so that all structures share one dense solve. At this size
# that takes about ten times as long as a sparse solve, and a tenth as long as compiling one.
_LARGEST_SHARED = 128
# Operations whose later operands may give places.
_PLACING = READS | WRITES | CALLS | {"bcoo_dot_general", "bcoo_extract", "bcoo_todense", "cond", "custom_linear_solve"}


@dataclass(frozen=True)
class _Fixed:
    """An array that `jit` takes for a constant. It holds the places and values of what is not zero."""

    shape: tuple[int, ...]
    dtype: np.dtype
    places: bytes = field(repr=False)
    values: bytes = field(repr=False)

    def array(self) -> np.ndarray:
        flat = np.zeros(math.prod(self.shape), self.dtype)
        flat[np.frombuffer(self.places, np.intp)] = np.frombuffer(self.values, self.dtype)
        return flat.reshape(self.shape)


def _fixed(x: Any) -> Any:
    """Numbers that are not whole are parameters."""
    places = np.flatnonzero(np.asarray(x) != 0)
    values = np.asarray(x).flat[places]
    return x if np.any(values % 1) else _Fixed(x.shape, values.dtype, places.tobytes(), values.tobytes())


def _is_known_and_long(x: Any, kinds: str) -> bool:
    is_long = is_array(x) and not is_traced(x) and x.size > LARGEST_ALWAYS_DENSE
    return is_long and getattr(x.dtype, "kind", "?") in kinds


def _is_sparse_matrix(x: Any) -> bool:
    is_matrix = _is_known_and_long(x, "if") and x.ndim == 2
    return is_matrix and (x.dtype.kind == "i" or default_platform() == "cpu") and is_mostly_zero(np.asarray(x))


@cached_jit
def _are_indices(parts: PyTree, candidates: tuple[bool, ...], t0: Any, y0: PyTree) -> list[bool]:
    """Flags those of the `candidates`, among the leaves of some fields and their `args`, that give places."""
    leaves, structure = jax.tree.flatten(parts)

    def fields(chosen: Leaves) -> Leaves:
        functions, args = structure.unflatten(put(leaves, candidates, chosen))
        values = [fn(t0, promote_state(y0, t0.dtype), args) for fn in functions.values()]
        return list(filter(is_array, jax.tree.leaves(values)))

    def indices(chosen: Leaves) -> Leaves:
        def apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
            name = equation.primitive.name
            found.extend(operands[name in READS :] if name in _PLACING else ())
            return apply_equation(equation, operands)

        found: Leaves = []
        traced, constants = closure_convert(fields, chosen)
        traced.with_rule(inlining(apply), constants, chosen)
        return found

    if not any(candidates):
        return list(candidates)
    (are_read,) = closure_convert(indices, pick(leaves, candidates))[0].reads_arguments()
    return put(list(candidates), candidates, are_read)


def _with_indices_fixed(parts: PyTree, problem: Problem) -> PyTree:
    """`parts` are the vector fields and `args`."""
    leaves, structure = jax.tree.flatten(parts)
    matrices, integers = list(map(_is_sparse_matrix, leaves)), tuple(_is_known_and_long(x, "i") for x in leaves)
    if not any(matrices) and not any(integers):
        return parts
    indices = _are_indices(parts, integers, problem.t0, problem.y0)
    return structure.unflatten([_fixed(x) if a or b else x for x, a, b in zip(leaves, matrices, indices, strict=True)])


def with_mass_zeros(term: Any, size: int) -> Any:
    """A large mass matrix that is mostly zero becomes sparse."""
    mass: Any = term.mass_matrix if isinstance(term, ODETerm) else None
    if not is_array(mass) or len(mass) != size or isinstance(term.jacobian_sparsity, WithMass):
        return term
    may_be_sparse = size > LARGEST_ALWAYS_DENSE and mass.ndim == 2 and not is_traced(mass)
    if may_be_sparse and (compact := sparse_mass(np.asarray(mass))) is not None:
        return replace_fields(term, mass_matrix=compact)
    return replace_fields(term, jacobian_sparsity=WithMass(term.jacobian_sparsity, zeros_of_mass(mass)))


def _is_plain(x: Any) -> bool:
    return isinstance(x, ODETerm | ResidualTerm)


def _has_function(term: Any) -> bool:
    return isinstance(term, ResidualTerm) or (isinstance(term, ODETerm) and type(term).vf is ODETerm.vf)


def _function_of(term: Any) -> Any:
    """A pytree, and a function of `(t, y, args)`."""
    return Partial(_at_any_rate, term.residual) if isinstance(term, ResidualTerm) else term.vector_field


def _at_any_rate(residual: Any, t: Any, y: PyTree, args: PyTree) -> PyTree:
    return residual(t, y, y, args)


def _with_function(term: Any, function: Any) -> Any:
    is_residual = isinstance(term, ResidualTerm)
    return replace_fields(term, **({"residual": function.args[0]} if is_residual else {"vector_field": function}))


def _size(problem: Problem) -> int:
    return sum([x.size for x in jax.tree.leaves(problem.y0)])


def with_structure_fixed(problem: Problem) -> Problem:
    """For the cache of compiled solves. `with_arrays_back` undoes it, once tracing has begun."""
    solver, terms = problem.solver, problem.terms
    is_small = not is_stiff(solver) or _size(problem) <= LARGEST_ALWAYS_DENSE
    if is_small and (terms.mass_matrix is None if type(terms) is ODETerm else not solver._takes_mass_matrix()):
        return problem
    size, (terms, structure) = _size(problem), jax.tree.flatten(terms, is_leaf=_is_plain)
    parts = {i: _function_of(x) for i, x in enumerate(terms) if _has_function(x)}, problem.args
    functions, args = _with_indices_fixed(parts, problem) if size > _LARGEST_SHARED else parts
    terms = [_with_function(x, functions[i]) if i in functions else x for i, x in enumerate(terms)]
    return problem._replace(terms=structure.unflatten([with_mass_zeros(x, size) for x in terms]), args=args)


def with_arrays_back(problem: Problem) -> Problem:
    def restored(tree: PyTree) -> PyTree:
        if not any(isinstance(x, _Fixed) for x in jax.tree.leaves(tree)):
            return tree
        with jax.core.eval_context():
            return jax.tree.map(lambda x: jax.device_put(x.array()) if isinstance(x, _Fixed) else x, tree)

    return problem._replace(terms=restored(problem.terms), args=restored(problem.args))
