"""The step of an additive Runge–Kutta method whose tableaus are all explicit."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._core.errors import InputError
from .._core.results import RESULTS
from .._core.types import PyTree, Scalar
from .._terms.base import MultiTerm
from .._terms.conform import conform
from .simple import Stepped, combined, moved
from .tableau import ButcherTableau


def _node_time(t0: Scalar, t1: Scalar, c: float) -> Scalar:
    """Exact at the end, so that no stage is evaluated past a jump."""
    return t1 if c == 1 else t0 + float(c) * (t1 - t0)


def _weighted(weights: Sequence[np.ndarray], stages: list[list[PyTree]]) -> list[tuple[float, PyTree]]:
    """Every term's stages, each with its weight."""
    return [pair for row, own in zip(weights, stages, strict=True) for pair in zip(row, own, strict=True)]


def additive_step(
    name: str, tableaus: Sequence[ButcherTableau], terms: PyTree, t0: Scalar, t1: Scalar, y0: PyTree, args: PyTree
) -> Stepped:
    """The terms share each stage's state, and each has its own nodes. No stage is kept for the next step."""
    if not (isinstance(terms, MultiTerm) and len(terms.terms) == len(tableaus)):
        raise InputError(f"`{name}` needs a `MultiTerm` of {len(tableaus)} terms.")
    controls = terms.contr(t0, t1)
    stages: list[list[PyTree]] = [[] for _ in tableaus]
    for i in range(tableaus[0].num_stages):
        y = moved(y0, *_weighted([x.a_lower[i - 1] for x in tableaus], stages)) if i else y0
        for term, control, tableau, own in zip(terms.terms, controls, tableaus, stages, strict=True):
            t = _node_time(t0, t1, tableau.c[i - 1] if i else tableau.c1)
            own.append(conform(term.vf_prod(t, y, args, control), y, "A term's product"))
    y1 = moved(y0, *_weighted([x.b_sol for x in tableaus], stages))
    estimates = [x.b_error for x in tableaus if x.b_error is not None]
    error = combined(y0, *_weighted(estimates, stages)) if len(estimates) == len(tableaus) else None
    k = tuple(jax.tree.map(lambda *rows: jnp.stack(rows), *own) for own in stages)
    return y1, error, {"y0": y0, "y1": y1, "k": k}, None, RESULTS.successful
