"""What the solvers share that are written directly on the public protocol."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from .._core.results import RESULTS
from .._core.trees import zeros_like
from .._core.types import PyTree, Scalar
from .._paths.local import LocalLinearInterpolation
from .._terms.control import as_change_of
from .base import AbstractSolver

Stepped = tuple[PyTree, PyTree | None, dict[str, PyTree], PyTree, Any]


class AbstractSimpleSolver(AbstractSolver):
    """It has linear dense output and, unless it overrides `init`, no state."""

    interpolation_cls: ClassVar[Callable[..., Any]] = LocalLinearInterpolation

    def init(self, terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        return None

    def func(self, terms: PyTree, t0: Scalar, y0: PyTree, args: PyTree) -> PyTree:
        return terms.vf(t0, y0, args)


def stepped(y0: PyTree, y1: PyTree, error: PyTree = None, state: PyTree = None) -> Stepped:
    return y1, error, {"y0": y0, "y1": y1}, state, RESULTS.successful


def combined(like: PyTree, *pairs: tuple[float, PyTree]) -> PyTree:
    """Σ weight × change, as a pytree `like` the state. A change whose weight is zero is not read."""
    used = [(float(weight), as_change_of(like, change)) for weight, change in pairs if weight != 0]
    scaled = [change if weight == 1 else jax.tree.map(lambda x, w=weight: w * x, change) for weight, change in used]
    return jax.tree.map(lambda *parts: functools.reduce(jnp.add, parts), *(scaled or [zeros_like(like)]))


def moved(y: PyTree, *pairs: tuple[float, PyTree]) -> PyTree:
    """y + Σ weight × change. The changes are summed first, which rounds least."""
    if all(weight == 0 for weight, _ in pairs):
        return y
    return jax.tree.map(jnp.add, y, combined(y, *pairs))
