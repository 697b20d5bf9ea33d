"""Arrays that decide which states are coupled. A stiff solve of many states is compiled for their values."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from .._core.overrides import replace_fields
from .._core.platform import default_platform
from .._core.trees import is_array, is_traced
from .._core.types import PyTree
from .._driver.problem import Problem
from .._linalg.choice import LARGEST_ALWAYS_DENSE
from .._linalg.products import is_mostly_zero
from .._solvers.stiff.methods import AbstractBuiltInStiff
from .._terms.base import ODETerm
from .._terms.sparsity import WithMass, given_sparsity, pattern_of_mass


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
    """A long array of indices, or a matrix of few nonzeros that are all whole numbers. Other arrays are parameters."""
    if (
        not is_array(x)
        or is_traced(x)
        or x.size <= LARGEST_ALWAYS_DENSE
        or getattr(x.dtype, "kind", "") not in ("i", "f")
    ):
        return x
    if x.dtype.kind == "f" and (x.ndim != 2 or default_platform() != "cpu" or not is_mostly_zero(np.asarray(x))):
        return x
    places = np.flatnonzero(np.asarray(x) != 0)
    values = np.asarray(x).flat[places]
    return x if np.any(values % 1) else _Fixed(x.shape, values.dtype, places.tobytes(), values.tobytes())


def _with_mass_pattern(term: Any, size: int) -> Any:
    mass = term.mass_matrix if isinstance(term, ODETerm) else None
    if mass is None or is_traced(mass) or len(mass) != size:
        return term
    return replace_fields(term, jacobian_sparsity=WithMass(given_sparsity(term), pattern_of_mass(mass)))


def _is_ode_term(x: Any) -> bool:
    return isinstance(x, ODETerm)


def with_structure_fixed(problem: Problem) -> Problem:
    """For the cache of compiled solves. `with_arrays_back` undoes it, once tracing has begun."""
    if AbstractBuiltInStiff not in type(problem.solver).__mro__:
        return problem
    if (size := sum([x.size for x in jax.tree.leaves(problem.y0)])) <= LARGEST_ALWAYS_DENSE:
        return problem

    def of_term(term: Any) -> Any:
        term = _with_mass_pattern(term, size)
        return (
            replace_fields(term, vector_field=jax.tree.map(_fixed, term.vector_field)) if _is_ode_term(term) else term
        )

    terms = jax.tree.map(of_term, problem.terms, is_leaf=_is_ode_term)
    return problem._replace(terms=terms, args=jax.tree.map(_fixed, problem.args))


def with_arrays_back(problem: Problem) -> Problem:
    def restored(tree: PyTree) -> PyTree:
        if not any(isinstance(x, _Fixed) for x in jax.tree.leaves(tree)):
            return tree
        with jax.core.eval_context():
            return jax.tree.map(lambda x: jax.device_put(x.array()) if isinstance(x, _Fixed) else x, tree)

    return problem._replace(terms=restored(problem.terms), args=restored(problem.args))
