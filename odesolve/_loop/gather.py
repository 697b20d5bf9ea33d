"""Moving between one member's view and the whole of a `vmap` level, at no cost.

`lax.all_gather` would do, but inside `shard_map` it takes only mesh axes. These are bound while a loop is lowered,
under the `vmap` that they name, so they need no other rule.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, mapped_aval
from jax.interpreters import batching

from .._core.avals import stacked


def everyones(x: Any, level: Any) -> Array:
    """The values of all members of `level`, stacked. The result is the same for each."""
    return _everyones_p.bind(jnp.asarray(x), level=level, axis=0)


def mine(x: Array, level: Any) -> Array:
    """This member's row of an array that is the same for all members of `level`."""
    return _mine_p.bind(x, level=level, axis=0)


def _other_level(primitive: Primitive, x: Array, dim: int | None, level: Any, axis: int) -> tuple[Array, int | None]:
    if dim is None:
        return primitive.bind(x, level=level, axis=axis), None
    return primitive.bind(jnp.moveaxis(x, dim, 0), level=level, axis=axis + 1), 0


def _batch_everyones(data: Any, operands: Any, dims: Any, *, level: Any, axis: int) -> tuple[Array, int | None]:
    (x,), (dim,) = operands, dims
    if data.name != level.name:
        return _other_level(_everyones_p, x, dim, level, axis)
    if dim is None:
        x, dim = jnp.broadcast_to(x, (level.size, *x.shape)), 0
    return jnp.moveaxis(x, dim, axis), None


def _batch_mine(data: Any, operands: Any, dims: Any, *, level: Any, axis: int) -> tuple[Array, int | None]:
    (x,), (dim,) = operands, dims
    if data.name != level.name:
        return _other_level(_mine_p, x, dim, level, axis)
    assert dim is None
    return x, axis


def _with_axis(aval: Any, *, level: Any, axis: int) -> Any:
    return stacked(aval, level.size, axis)


_everyones_p, _mine_p = Primitive("odesolve_everyones"), Primitive("odesolve_mine")
_everyones_p.def_abstract_eval(_with_axis)
_mine_p.def_abstract_eval(lambda aval, *, level, axis: mapped_aval(level.size, axis, aval))
batching.fancy_primitive_batchers[_everyones_p] = _batch_everyones
batching.fancy_primitive_batchers[_mine_p] = _batch_mine
