"""The functions of `scipy.special` that JAX lacks, or computes otherwise than SciPy for some arguments."""

from collections.abc import Callable

import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
from jax import Array, lax

from ..._core.trees import with_tangent_of
from ..signatures import DOMAINS

# From here on `erfcx` is a continued fraction, of so many terms: Abramowitz and Stegun, 7.1.14.
_FRACTION_FROM, _FRACTION_TERMS = 8, 12
# The exponential integral is a series between these, and each of its formulas takes so many terms.
_SERIES_FROM, _SERIES_TO, _INTEGRAL_TERMS = -2, 40, 110


def _exprel(x: Array) -> Array:
    is_small = abs(x) < 1e-4
    far = jnp.where(is_small, 1, x)
    return jnp.where(is_small, 1 + x * (1 / 2 + x * (1 / 6 + x / 24)), jnp.expm1(far) / jnp.where(x == np.inf, 1, far))


def _erfcx(x: Array) -> Array:
    is_near = x < _FRACTION_FROM
    near, far = jnp.where(is_near, x, 0), jnp.where(is_near, _FRACTION_FROM, x)
    fraction = far
    for k in range(_FRACTION_TERMS, 0, -1):
        fraction = far + k / 2 / fraction
    return jnp.where(is_near, jnp.exp(near * near) * special.erfc(near), 1 / (np.pi**0.5 * fraction))


def _gamma(x: Array) -> Array:
    """A factorial is a whole number."""
    value = special.gamma(x)
    return jnp.where(x == jnp.round(x), with_tangent_of(value, jnp.round(value)), value)


def _gammaln(x: Array) -> Array:
    value = jnp.where(x == -np.inf, x, special.gammaln(x))
    return jnp.where((x == 1) | (x == 2), with_tangent_of(value, jnp.zeros_like(value)), value)


def _psi(x: Array) -> Array:
    return jnp.where(x == 0, jnp.where(jnp.signbit(x), np.inf, -np.inf), special.digamma(x))


def _log_ndtr(x: Array) -> Array:
    """Above zero it is small, and is found from the upper tail."""
    is_high = x > 0
    return jnp.where(is_high, jnp.log1p(-special.ndtr(-jnp.where(is_high, x, 0))), special.log_ndtr(x))


def _rel_entr(x: Array, y: Array) -> Array:
    """`x log(x / y)`, with no quotient that could overflow, and no difference of logarithms that are close."""
    is_inside = (x > 0) & (y > 0)
    a, b = jnp.where(is_inside, x, 1), jnp.where(is_inside, y, 1)
    is_close = abs(a - b) < b / 2
    logarithm = jnp.where(is_close, jnp.log1p(jnp.where(is_close, a - b, 0) / b), jnp.log(a) - jnp.log(b))
    outside = jnp.where(jnp.isnan(x) | jnp.isnan(y), np.nan, jnp.where((x == 0) & (y >= 0), 0, np.inf))
    return jnp.where(is_inside, a * logarithm, outside)


def _rgamma(x: Array) -> Array:
    """By reflection below ½, where it is zero at each pole."""
    is_high, nearest = x > 0.5, jnp.round(x)
    size = special.gammaln(jnp.where(is_high, x, 1 - x))
    sine = jnp.sin(np.pi * (x - nearest)) * (1 - 2 * (nearest % 2))
    scale = jnp.exp(jnp.where(is_high, -size, size))
    return jnp.where((x == nearest) & jnp.isinf(scale), 0, jnp.where(is_high, 1, sine / np.pi) * scale)


def _expi(x: Array) -> Array:
    """Abramowitz and Stegun, 5.1.22, 5.1.10 and 5.1.51, from left to right. JAX's can loop for minutes."""
    is_low, is_high = x < _SERIES_FROM, x > _SERIES_TO
    low, high = jnp.where(is_low, -x, 2), jnp.where(is_high, jnp.minimum(x, 1e3), _SERIES_TO)
    near = jnp.where(is_low | is_high, 1, x)

    def with_term(i: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        k, (fraction, series, asymptotic) = (_INTEGRAL_TERMS - i).astype(near.dtype), sums
        asymptotic = jnp.where(k < _SERIES_TO, 1 + k / high * asymptotic, 1)
        return low + k / (1 + k / fraction), near / k * (1 / k + series), asymptotic

    start = jnp.ones_like(low), jnp.zeros_like(near), jnp.ones_like(high)
    fraction, series, asymptotic = lax.scan(lambda x, i: (with_term(i, x), None), start, jnp.arange(_INTEGRAL_TERMS))[0]
    far = jnp.where(is_low, -jnp.exp(-low) / fraction, jnp.exp(high / 2) * asymptotic / high * jnp.exp(high / 2))
    return jnp.where(is_low | is_high, far, np.euler_gamma + jnp.log(abs(near)) + series)


def _in_domain(name: str) -> Callable[..., Array]:
    """Outside it JAX's may never return."""

    def rule(*args: Array) -> Array:
        holds = DOMAINS[name](*args)
        return jnp.where(holds, getattr(special, name)(*(jnp.where(holds, x, 0.5) for x in args)), np.nan)

    return rule


PIECED: dict[str, Callable[..., Array]] = {
    **{name: _in_domain(name) for name in DOMAINS},
    "erfcx": _erfcx,
    "exp1": lambda x: jnp.where(x < 0, np.nan, -_expi(-x)),
    "expi": _expi,
    "exprel": _exprel,
    "gamma": _gamma,
    "gammaln": _gammaln,
    "log_ndtr": _log_ndtr,
    "psi": _psi,
    "rel_entr": _rel_entr,
    "rgamma": _rgamma,
}
