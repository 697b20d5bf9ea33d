"""JAX's counterparts of the ufuncs of NumPy and `scipy.special`, by name."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
from jax import Array, lax

from ..._core.trees import with_tangent_of
from ..._field.roots import flat_root
from ..._tracing.jaxprs import CONTINUOUS
from ..signatures import SPECIAL, UFUNCS
from .special import PIECED


def _continuous(fn: Callable[..., Array]) -> Callable[..., Array]:
    """Its comparisons only piece it together, and are no switches."""

    def rule(*args: Any) -> Array:
        with jax.named_scope(CONTINUOUS):
            return fn(*map(jnp.asarray, args))

    return rule


def _in_double(fn: Callable[..., Array]) -> Callable[..., Array]:
    """SciPy computes in double precision, and rounds only the result."""
    return lambda *args: fn(*(x.astype(float) if getattr(x, "dtype", None) == np.float32 else x for x in args))


def _zero_by_zero(fn: Callable[..., Array]) -> Callable[..., Array]:
    """NumPy's integers give zero when they are divided by it."""

    def rule(x: Any, y: Any) -> Array:
        if jnp.issubdtype(jnp.result_type(x, y), jnp.inexact) or (not isinstance(y, Array) and np.all(y)):
            return fn(x, y)
        return jnp.where(y == 0, 0, fn(x, y))

    return rule


def _by_side_of_cut(fn: Callable[..., Array], axis: complex = 1) -> Callable[..., Array]:
    """On a branch cut along this `axis` the sign of zero picks the side, which JAX ignores. The sides are mirrored."""

    def rule(z: Any) -> Array:
        if not jnp.iscomplexobj(z):
            return fn(z)
        with jax.named_scope(CONTINUOUS):
            is_beyond = jnp.signbit(z.imag if axis == 1 else z.real)
            value = fn(jnp.where(is_beyond, mirrored(z), z))
            return jnp.where(is_beyond, mirrored(value), value)

    def mirrored(z: Array) -> Array:
        return z.conj() if axis == 1 else -z.conj()

    return rule


def _sinh(z: Any) -> Array:
    """JAX's loses the digits of a small complex number."""
    if not jnp.iscomplexobj(z):
        return jnp.sinh(z)
    return lax.complex(jnp.sinh(z.real) * jnp.cos(z.imag), jnp.cosh(z.real) * jnp.sin(z.imag))


def _exact_at_integers(fn: Callable[..., Array]) -> Callable[..., Array]:
    """So that `floor(log10(1000.0))` is 3."""

    def rule(*args: Array) -> Array:
        if jnp.iscomplexobj(value := fn(*args)):
            return value
        nearest = jnp.round(value)
        is_near = abs(value - nearest) <= 4 * jnp.finfo(value.dtype).eps * abs(nearest)
        return jnp.where(is_near, with_tangent_of(value, nearest), value)

    return _continuous(rule)


def _whole_power(x: Any, y: Any) -> Array:
    """By squaring. JAX's reads only six bits of the exponent, so that 0⁶⁴ is 1."""

    def with_bit(_: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        product, square, bits = state
        return jnp.where(bits & 1, product * square, product), square * square, bits >> 1

    x, y = (part.astype(jnp.result_type(x, y, np.int8)) for part in jnp.broadcast_arrays(x, y))
    return lax.fori_loop(0, jnp.iinfo(y.dtype).bits, with_bit, (jnp.ones_like(x), x, y))[0]


def _power(x: Any, y: Any) -> Array:
    if type(y) is not int and jnp.issubdtype(jnp.result_type(x, y), jnp.integer):
        return _whole_power(x, y)
    if jnp.iscomplexobj(y):
        is_zero = (x == 0) & (jnp.real(y) > 0)
        return jnp.where(is_zero, 0, jnp.power(jnp.where(is_zero, 1, x), y))
    return lax.integer_pow(jnp.asarray(x), int(y)) if type(y) is float and y in range(-9, 10) else jnp.power(x, y)


def _power_of_floored(x: Any, y: Any) -> Array:
    is_flat = (x == 0) & (jnp.asarray(y) > 0) & (jnp.asarray(y) < 1)
    return jnp.where(is_flat, 0, _power(jnp.where(is_flat, 1, x), y))


_OWN: dict[str, Callable[..., Array]] = {
    **{name: _exact_at_integers(getattr(jnp, name)) for name in ("cbrt", "log10", "log2")},
    **{name: _by_side_of_cut(getattr(jnp, name)) for name in ("arccos", "arccosh", "arcsin", "sqrt")},
    **{name: _zero_by_zero(getattr(jnp, name)) for name in ("floor_divide", "fmod")},
    **{name: _continuous(fn) for name, fn in PIECED.items()},
    "arcsinh": _by_side_of_cut(jnp.arcsinh, 1j),
    "exp10": _exact_at_integers(lambda x: 10.0**x),
    "exp2": _exact_at_integers(lambda x: 2.0**x),
    "float_power": lambda x, y: _power(x, y) if jnp.iscomplexobj(y) else jnp.float_power(x, y),
    "log_expit": jax.nn.log_sigmoid,
    "power": _power,
    "sinh": _sinh,
}
ELEMENTWISE = {
    name: getattr(jnp if name in UFUNCS else special, name) for name in (UFUNCS | SPECIAL) - set(_OWN)
} | _OWN
ELEMENTWISE |= {name: _in_double(ELEMENTWISE[name]) for name in SPECIAL}

# Where `max(y, 0)` is flat, so is its root. The chain rule would multiply zero by infinity.
OF_FLOORED: dict[str, Callable[..., Array]] = {"sqrt": flat_root}
OF_FLOORED |= dict.fromkeys(("float_power", "power"), _power_of_floored)
