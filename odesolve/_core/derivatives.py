"""Finding out whether a computation is being differentiated, which is not yet known when it is traced."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .avals import vary, varying_axes
from .raising import warn_if
from .trees import is_traced, scale
from .types import Leaves, PyTree


def _inexact(tree: PyTree) -> Leaves:
    return [x for x in jax.tree.leaves(tree) if is_traced(x) and jnp.issubdtype(x.dtype, jnp.inexact)]


def _any_tangent(tangents: PyTree) -> bool:
    return not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents))


def is_differentiated(tree: PyTree) -> Array:
    """Whether any leaf has a tangent. The compiler sees a constant."""
    return _flag(_inexact(tree))


@jax.custom_jvp
def _flag(leaves: Leaves) -> Array:
    return jnp.array(False)


@functools.partial(_flag.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[Array, Any]:
    return jnp.array(True) if _any_tangent(tangents) else _flag(*primals), np.zeros((), jax.dtypes.float0)


def with_caveat(tree: PyTree, inputs: PyTree, message: str, applies: Array | None = None) -> PyTree:
    """`tree`, with a warning if it is differentiated in any of `inputs`.

    That comes once, while tracing, unless it `applies` only if a flag is set as the program runs.
    """
    leaves, structure = jax.tree.flatten(tree)
    unsaid = [message]

    @jax.custom_jvp
    def marked(values: Leaves, sources: Leaves, applies: Array | None) -> Leaves:
        return values

    @functools.partial(marked.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[Leaves, Leaves]:
        (values, _, applies), changes = primals, tangents[0]
        if not _any_tangent(tangents[1]):
            return marked(*primals), changes
        if applies is None:
            while unsaid:
                warnings.warn(unsaid.pop(), stacklevel=1)
            return values, changes
        one = ~applies | warn_if(applies, message)  # The compiler would drop a warning whose result is not used.
        return values, [x if isinstance(x, SymbolicZero) else scale(vary(one, varying_axes(x)), x) for x in changes]

    chosen = {id(x): x for x in _inexact(leaves)}
    new = dict(zip(chosen, marked(list(chosen.values()), _inexact(inputs), applies), strict=True))
    return structure.unflatten([new.get(id(x), x) for x in leaves])
