"""What is to happen only if a computation is differentiated, which is not yet known when it is traced."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from .avals import vary, varying_axes
from .errors import InputError
from .kinds import is_traced
from .trees import cast, with_tangent_of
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


def refusing_derivative(tree: PyTree, inputs: PyTree, message: str) -> PyTree:
    """`tree`. To differentiate it in any of the `inputs` raises an `InputError`."""

    @jax.custom_jvp
    def marked(values: Leaves, sources: Leaves) -> Leaves:
        return values

    @functools.partial(marked.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[Leaves, Leaves]:
        if _any_tangent(tangents[1]):
            raise InputError(message)
        return marked(*primals), tangents[0]

    if not (sources := _inexact(inputs)):
        return tree
    chosen = {id(x): x for x in _inexact(tree)}
    new = dict(zip(chosen, marked(list(chosen.values()), sources), strict=True))
    return jax.tree.map(lambda x: new.get(id(x), x), tree)


def with_no_derivative(rows: PyTree, is_void: Array, inputs: PyTree) -> PyTree:
    """`rows`, of which those that are flagged have a derivative of NaN in all the `inputs`.

    In reverse mode a row whose cotangent is zero adds nothing.
    """
    if not (sources := _inexact(inputs)):
        return rows
    # Only the tangent is used. The value is cheap, and has the same axes under `vmap`.
    whole, first = (
        sum(cast(jnp.sum(jnp.ravel(x)[part]).real, float) for x in sources) for part in (np.s_[:], np.s_[:1])
    )
    source = with_tangent_of(whole, first)

    def marked(x: Any) -> Any:
        if not _inexact(x):
            return x
        flags = jnp.broadcast_to(jnp.reshape(is_void, is_void.shape + (1,) * (x.ndim - is_void.ndim)), x.shape)
        return _voided(x, flags, cast(source, x.dtype))

    return jax.tree.map(marked, rows)


@jax.custom_jvp
def _voided(x: Array, flags: Array, source: Array) -> Array:
    return jnp.where(False, source, x)  # Under `vmap`, it must have an axis if its tangent has.


@_voided.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The way to give a linear map and its transpose separately is to call them the solvers of an equation."""
    x, flags, _ = primals
    nan = np.array(np.nan, x.dtype)
    spoilt = lax.custom_linear_solve(
        lambda v: v,
        vary(jnp.broadcast_to(tangents[2], x.shape), varying_axes(primals)),
        lambda _, v: lax.select(flags, lax.full_like(v, nan), v),
        lambda _, v: lax.select(flags & (v != lax.full_like(v, 0)), lax.full_like(v, nan), v),
    )
    return _voided(*primals), jnp.where(flags, spoilt, tangents[0])
