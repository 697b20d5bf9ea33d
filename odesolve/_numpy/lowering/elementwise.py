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

# From here on `erfcx` is a continued fraction, of so many terms: Abramowitz and Stegun, 7.1.14.
_FRACTION_FROM, _FRACTION_TERMS = 8, 12


def _continuous(fn: Callable[..., Array]) -> Callable[..., Array]:
    """Its comparisons only piece it together, and are no switches."""

    def rule(*args: Any) -> Array:
        with jax.named_scope(CONTINUOUS):
            return fn(*map(jnp.asarray, args))

    return rule


def _exprel(x: Array) -> Array:
    is_small = abs(x) < 1e-4
    far = jnp.where(is_small, 1, x)
    return jnp.where(is_small, 1 + x * (1 / 2 + x * (1 / 6 + x / 24)), jnp.expm1(far) / far)


def _erfcx(x: Array) -> Array:
    is_near = x < _FRACTION_FROM
    near, far = jnp.where(is_near, x, 0), jnp.where(is_near, _FRACTION_FROM, x)
    fraction = far
    for k in range(_FRACTION_TERMS, 0, -1):
        fraction = far + k / 2 / fraction
    return jnp.where(is_near, jnp.exp(near * near) * special.erfc(near), 1 / (np.pi**0.5 * fraction))


def _rgamma(x: Array) -> Array:
    """By reflection below ½, where it is zero at each pole."""
    is_high, nearest = x > 0.5, jnp.round(x)
    size = special.gammaln(jnp.where(is_high, x, 1 - x))
    sine = jnp.sin(np.pi * (x - nearest)) * (1 - 2 * (nearest % 2))
    return jnp.where(is_high, 1, sine / np.pi) * jnp.exp(jnp.where(is_high, -size, size))


def _exact_at_integers(fn: Callable[..., Array]) -> Callable[..., Array]:
    """As NumPy's is, so that `floor(log10(1000.0))` is 3."""

    def rule(*args: Array) -> Array:
        if jnp.iscomplexobj(value := fn(*args)):
            return value
        nearest = jnp.round(value)
        is_near = abs(value - nearest) <= 4 * jnp.finfo(value.dtype).eps * abs(nearest)
        return jnp.where(is_near, with_tangent_of(value, nearest), value)

    return _continuous(rule)


def _power(x: Any, y: Any) -> Array:
    return lax.integer_pow(jnp.asarray(x), int(y)) if type(y) is float and y in range(-9, 10) else jnp.power(x, y)


def _power_of_floored(x: Any, y: Any) -> Array:
    is_flat = (x == 0) & (jnp.asarray(y) > 0) & (jnp.asarray(y) < 1)
    return jnp.where(is_flat, 0, _power(jnp.where(is_flat, 1, x), y))


_OWN: dict[str, Callable[..., Array]] = {
    **{name: _exact_at_integers(getattr(jnp, name)) for name in ("cbrt", "exp2", "log10", "log2")},
    "erfcx": _continuous(_erfcx),
    "exp10": _exact_at_integers(lambda x: 10.0**x),
    "exprel": _continuous(_exprel),
    "log_expit": jax.nn.log_sigmoid,
    "power": _power,
    "psi": special.digamma,
    "rgamma": _continuous(_rgamma),
}
ELEMENTWISE = {
    name: getattr(jnp if name in UFUNCS else special, name) for name in (UFUNCS | SPECIAL) - set(_OWN)
} | _OWN

# Where `max(y, 0)` is flat, so is its root. The chain rule would multiply zero by infinity.
OF_FLOORED: dict[str, Callable[..., Array]] = {"sqrt": flat_root}
OF_FLOORED |= dict.fromkeys(("float_power", "power"), _power_of_floored)
