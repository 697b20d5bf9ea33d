"""A sparse Jacobian's typical entries, found while tracing, and the rows on which they suggest to pivot."""

import enum
import functools
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from .._core.kinds import is_traced
from .._core.types import PyTree
from .._linalg.jacobian import sparse_jacobian
from .._linalg.ordering import Pivots, matched_rows
from .._linalg.pattern import Pattern
from .._tracing.jaxprs import walk
from .._tracing.primitives import UNSAFE_TO_PROBE

# The sizes by which pivots are chosen, beside 1 for an entry of M or the largest of a constraint.
_BESIDE_MASS, _NEGLIGIBLE = 1e-6, 1e-12


class Role(enum.IntEnum):
    """Of an unknown, and of the row in its place."""

    UNIT = 0  # Its diagonal entry is 1.
    MATCHED = 1  # The row is a constraint as it was written.
    FORCE = 2  # The row is a constraint's last derivative.
    MULTIPLIER = 3


def typical_jacobian(function: Partial, control: PyTree, t: Any, pattern: Pattern) -> np.ndarray:
    """That of `function(control, t, y)` if all that is traced were near 1; ones if that could call out or not end."""
    converted: Any = function.func
    if {x.primitive.name for x in walk(converted.jaxpr.eqns)} & (UNSAFE_TO_PROBE | {"custom_vjp_call"}):
        return np.ones(len(pattern.rows))
    function, control, t = jax.tree.map(
        lambda x: np.ones(x.shape, x.dtype) if is_traced(x) else x, (function, control, t)
    )
    y = np.asarray(0.6 + 0.1 * np.cos(np.arange(pattern.size) ** 2.0), converted.in_avals[-1].dtype)
    field = functools.partial(function, control, t)
    with jax.core.eval_context():
        entries = jax.jit(lambda y: sparse_jacobian("forward", field, y, y, pattern, True))(y)
        return np.nan_to_num(np.asarray(entries, float), nan=1, posinf=1, neginf=1)


def _relative(pattern: Pattern, entries: np.ndarray) -> np.ndarray:
    largest = np.maximum.reduceat(abs(entries), pattern.matrix.indptr[:-1])
    return abs(entries) / np.maximum(largest, np.finfo(float).tiny)[pattern.rows]


def pivots_with_mass(pattern: Pattern, entries: np.ndarray, mass: Pattern) -> Pivots:
    """A differential equation pivots on an entry of M, and a constraint on a large one of J's `entries`."""
    sizes = _relative(pattern, entries)
    sizes[np.diff(mass.matrix.indptr)[pattern.rows] > 0] *= _BESIDE_MASS
    sizes[pattern.places_of(mass.rows, mass.columns)] = 1
    return Pivots(matched_rows(pattern, np.maximum(sizes, _NEGLIGIBLE)))


def pivots_by_role(pattern: Pattern, entries: np.ndarray, roles: np.ndarray) -> Pivots:
    """Each row pivots in a column with its own `Role`.

    An entry of a constraint's gradient passes through zero as a mechanism turns, and so is no pivot. A late row waits
    for the product of that gradient with itself, which lies on the diagonal.
    """
    role, is_diagonal = roles[pattern.rows], pattern.rows == pattern.columns
    sizes = _relative(pattern, np.where((role == roles[pattern.columns]) & (role != Role.UNIT), entries, 0))
    sizes[is_diagonal & (role != Role.MATCHED) & (sizes == 0)] = 1
    return Pivots(matched_rows(pattern, np.maximum(sizes, _NEGLIGIBLE)), roles >= Role.FORCE)
