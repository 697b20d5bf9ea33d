"""Arrays that decide which states are coupled. A stiff solve of many states is compiled for their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from .._core.density import is_mostly_zero
from .._core.dtypes import promote_state
from .._core.kinds import is_array, is_traced
from .._core.overrides import replace_fields
from .._core.platform import default_platform
from .._core.trees import pick, put
from .._core.types import Leaves, PyTree
from .._driver.problem import Problem
from .._linalg.choice import LARGEST_ALWAYS_DENSE
from .._linalg.mass import SparseMass, sparse_mass
from .._solvers.stiff.methods import is_stiff
from .._terms.base import ODETerm
from .._terms.sparsity import WithMass, given_sparsity, pattern_of_mass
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


def _with_mass_pattern(term: Any, size: int) -> Any:
    mass = term.mass_matrix if isinstance(term, ODETerm) else None
    if mass is None or isinstance(mass, SparseMass) or is_traced(mass) or len(mass) != size:
        return term
    if mass.ndim == 2 and (compact := sparse_mass(np.asarray(mass))) is not None:
        return replace_fields(term, mass_matrix=compact)
    return replace_fields(term, jacobian_sparsity=WithMass(given_sparsity(term), pattern_of_mass(mass)))


def _is_ode_term(x: Any) -> bool:
    return isinstance(x, ODETerm)


def with_structure_fixed(problem: Problem) -> Problem:
    """For the cache of compiled solves. `with_arrays_back` undoes it, once tracing has begun."""
    if not is_stiff(problem.solver):
        return problem
    if (size := sum([x.size for x in jax.tree.leaves(problem.y0)])) <= LARGEST_ALWAYS_DENSE:
        return problem
    terms, structure = jax.tree.flatten(problem.terms, is_leaf=_is_ode_term)
    plain = {i: x.vector_field for i, x in enumerate(terms) if _is_ode_term(x) and type(x).vf is ODETerm.vf}
    parts = plain, problem.args
    fields, args = _with_indices_fixed(parts, problem) if size > _LARGEST_SHARED else parts
    terms = [replace_fields(x, vector_field=fields[i]) if i in fields else x for i, x in enumerate(terms)]
    terms = [_with_mass_pattern(term, size) for term in terms]
    return problem._replace(terms=structure.unflatten(terms), args=args)


def with_arrays_back(problem: Problem) -> Problem:
    def restored(tree: PyTree) -> PyTree:
        if not any(isinstance(x, _Fixed) for x in jax.tree.leaves(tree)):
            return tree
        with jax.core.eval_context():
            return jax.tree.map(lambda x: jax.device_put(x.array()) if isinstance(x, _Fixed) else x, tree)

    return problem._replace(terms=restored(problem.terms), args=restored(problem.args))
