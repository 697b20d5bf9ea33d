"""Primitives that the compiler knows by a definition in JAX, in terms of simpler ones."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry_prng_impl as _fry

from .._core.random import derive
from .._core.trees import horner
from .complexes import COMPLEX
from .convolution import convolution
from .factors import FACTORS

# A sort compares every pair.
_LONGEST_SORTED = 256


class _Declined(Exception):
    """A definition does not cover this case."""


def _position_of_extreme(extreme: Callable[..., Array], x: Array, *, axes: Sequence[int], index_dtype: Any) -> Array:
    (axis,) = axes
    is_chosen = (x == extreme(x, axis, keepdims=True)) | (x != x)
    return jnp.min(jnp.where(is_chosen, lax.broadcasted_iota(index_dtype, x.shape, axis), x.shape[axis] - 1), axis)


def _cumulative(combine: Callable[[Array, Array], Array], x: Array, *, axis: int, reverse: bool) -> Array:
    if x.shape[axis] < 2:
        return x
    rows = jnp.moveaxis(lax.rev(x, [axis]) if reverse else x, axis, 0)
    rest = lax.scan(lambda total, row: (combine(total, row),) * 2, rows[0], rows[1:])[1]
    totals = jnp.moveaxis(jnp.concatenate([rows[:1], rest]), 0, axis)
    return lax.rev(totals, [axis]) if reverse else totals


def _sort(*operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """An element's rank is the number of those before it. NaN comes last, and ties keep their order."""
    rows, size = [jnp.moveaxis(x, dimension, -1) for x in operands], operands[0].shape[dimension]
    if size > _LONGEST_SORTED or any(map(jnp.iscomplexobj, rows[:num_keys])):
        raise _Declined
    positions = lax.iota(np.int32, size)
    is_before = positions < positions[:, None]
    for key in rows[:num_keys][::-1]:
        a, b = key[..., None, :], key[..., None]
        is_before = (a < b) | ((a == a) & (b != b)) | (((a == b) | ((a != a) & (b != b))) & is_before)
    ranks = jnp.sum(is_before, -1, np.int32)
    order = jnp.sum(jnp.where(ranks[..., None, :] == positions[:, None], positions, 0), -1, np.int32)
    return [jnp.moveaxis(jnp.take_along_axis(x, order, -1, mode="promise_in_bounds"), -1, dimension) for x in rows]


def _bitcast(x: Array, *, new_dtype: Any) -> Array:
    """Between types of two sizes. The low bits come first."""
    old, new = (np.dtype(f"u{dtype.itemsize}") for dtype in (x.dtype, np.dtype(new_dtype)))
    wide, narrow = max(old, new), min(old, new)
    bits, shifts = lax.bitcast_convert_type(x, old), np.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize, dtype=wide)
    bits = (bits[..., None] >> shifts).astype(new) if old == wide else jnp.sum(bits.astype(new) << shifts, -1, new)
    return lax.bitcast_convert_type(bits, new_dtype)


def _inverse_erf(u: Array) -> Array:
    """Halley's iteration, from Winitzki's approximation (2008)."""
    x, logarithm = abs(u), jnp.log1p(-u * u)
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    z = jnp.where(x < 0.1, x * math.sqrt(math.pi) / 2, jnp.sqrt(jnp.sqrt(middle**2 - logarithm / 0.147) - middle))
    for _ in range(3 if u.dtype == np.float64 else 2):
        miss = jnp.where(x < 0.5, lax.erf(z) - x, (1 - x) - lax.erfc(z))
        z -= miss / (2 / math.sqrt(math.pi) * jnp.exp(-z * z) + z * miss)
    return jnp.where(x == 1, np.inf, z) * jnp.sign(u)


def _digamma(x: Array) -> Array:
    """Abramowitz and Stegun, 6.3.5, 6.3.7 and 6.3.18."""
    y = jnp.where(x < 0.5, 1 - x, x)
    z, series = y + 10, (0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
    value = jnp.log(z) - 0.5 / z - horner(series, 1 / (z * z)) - sum(1 / (y + k) for k in range(10))
    reflected = jnp.where(x == jnp.round(x), np.nan, value - math.pi / jnp.tan(math.pi * (x - jnp.round(x))))
    return jnp.where(x == 0, -1 / x, jnp.where(x < 0.5, reflected, value))


def _for_each_key(fn: Callable[..., Array], keys: Array) -> Array:
    if keys.dtype.name != "key<fry>":
        raise _Declined
    return functools.reduce(lambda fn, _: jax.vmap(fn), keys.shape, fn)(jax.random.key_data(keys))


def _as_keys(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _random_bits(
    keys: Array, *, bit_width: int, shape: Any, num_streams: int = 1, order: Any = None, **_: Any
) -> Array:
    if num_streams != 1 or order is not None:
        raise _Declined
    return _for_each_key(lambda key: _fry.random_bits(key, bit_width, shape), keys)


def _fold_in(keys: Array, data: Array, **_: Any) -> Array:
    if keys.dtype.name != "key<fry>":
        raise _Declined
    return _as_keys(jnp.vectorize(_fry.fold_in, signature="(2),()->(2)")(jax.random.key_data(keys), data))


def _counters(*, shape: tuple[int, ...], **_: Any) -> list[Array]:
    return [jnp.zeros(shape, np.uint32), lax.iota(np.uint32, math.prod(shape)).reshape(shape)]


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "argmax": functools.partial(_position_of_extreme, jnp.max),
    "argmin": functools.partial(_position_of_extreme, jnp.min),
    "call_hi_primitive": lambda *x, _prim: jax.tree.leaves(_prim.expand(*jax.tree.unflatten(_prim.in_tree, x))),
    "conv_general_dilated": convolution,
    "cumlogsumexp": functools.partial(_cumulative, jnp.logaddexp),
    "cummax": functools.partial(_cumulative, lax.max),
    "cummin": functools.partial(_cumulative, lax.min),
    "cumprod": functools.partial(_cumulative, lax.mul),
    "cumsum": functools.partial(_cumulative, lax.add),
    "digamma": _digamma,
    "erf_inv": _inverse_erf,
    "iota_2x32_shape": _counters,
    "polynomial": lambda x, *coefficients, **_: horner(jnp.broadcast_arrays(x, *coefficients)[1:], x),
    "random_bits": _random_bits,
    "random_clone": lambda keys: keys,
    "random_fold_in": _fold_in,
    "random_seed": lambda seeds, **_: _as_keys(jnp.vectorize(_fry.seed, signature="()->(2)")(seeds)),
    "random_split": lambda keys, *, shape, **_: _as_keys(_for_each_key(lambda key: _fry.split(key, shape), keys)),
    "sort": _sort,
    "threefry2x32": lambda *x: list(derive(x[:2], x[2:])),
    # Equinox's, in its errors and loops.
    "nonbatchable": lambda x, **_: x,
    "unvmap_all": jnp.all,
    "unvmap_any": jnp.any,
    "unvmap_max": jnp.max,
    **FACTORS,
}


def _definition(equation: JaxprEqn) -> Callable[..., Any] | None:
    name = equation.primitive.name
    if name in COMPLEX or name == "bitcast_convert_type":
        dtypes = [x.aval.dtype for x in (*equation.invars, *equation.outvars)]  # type: ignore[attr-defined]
        if name in COMPLEX and any(jnp.issubdtype(x, jnp.complexfloating) for x in dtypes):
            return COMPLEX[name]
        if name == "bitcast_convert_type" and dtypes[0].itemsize != dtypes[1].itemsize:
            return _bitcast
    return DEFINITIONS.get(name)


def _types(atoms: Sequence[Any]) -> tuple[tuple[Any, Any], ...]:
    return tuple((x.aval.shape, x.aval.dtype) for x in atoms)


@functools.lru_cache(1024)
def _traced(definition: Callable[..., Any], types: Any, params: Any, settings: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"), jax.disable_jit(False):
        return jax.make_jaxpr(lambda *x: definition(*x, **dict(params)))(*(jax.ShapeDtypeStruct(*x) for x in types))


def expansion_of(equation: JaxprEqn) -> Any:
    """A jaxpr that does the same, or `None`."""
    if (definition := _definition(equation)) is None:
        return None
    settings = jax.config.jax_enable_x64, jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    trace = _traced.__wrapped__ if equation.primitive.name == "call_hi_primitive" else _traced  # It holds functions.
    try:
        closed = trace(definition, _types(equation.invars), tuple(equation.params.items()), settings)
    except _Declined:
        return None
    return closed if _types(closed.jaxpr.outvars) == _types(equation.outvars) else None
