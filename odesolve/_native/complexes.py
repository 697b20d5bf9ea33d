"""Complex arithmetic, in terms of the real and imaginary parts."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _product(times: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    return lax.complex(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


def _dot(a: Array, b: Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Array:
    a, b = (x.astype(preferred_element_type or jnp.result_type(a, b)) for x in (a, b))
    return _product(functools.partial(lax.dot_general, dimension_numbers=dimension_numbers), a, b)


def _divide(a: Array, b: Array) -> Array:
    """Smith, "Algorithm 116: complex division", CACM 5 (1962), which does not overflow on the way."""
    is_flat = abs(b.real) >= abs(b.imag)
    large, small = jnp.where(is_flat, b.real, b.imag), jnp.where(is_flat, b.imag, b.real)
    first, second = jnp.where(is_flat, a.real, a.imag), jnp.where(is_flat, a.imag, a.real)
    ratio = jnp.where((small == 0) | jnp.isinf(large), 0, small / large)
    scale, across = large + jnp.where(ratio == 0, 0 * (small == small), small * ratio), second - first * ratio
    return lax.complex((first + second * ratio) / scale, jnp.where(is_flat, across, -across) / scale)


def _modulus(z: Array) -> Array:
    x, y = abs(z.real), abs(z.imag)
    large, small = jnp.maximum(x, y), jnp.minimum(x, y)
    return large * jnp.sqrt(1 + jnp.square(jnp.where(small == large, 1, small / large)))


def _polar(size: Array, angle: Array) -> Array:
    return lax.complex(size * jnp.cos(angle), jnp.where(angle == 0, angle, size * jnp.sin(angle)))


def _expm1(z: Array) -> Array:
    x, y = z.real, z.imag
    return lax.complex(jnp.expm1(x) * jnp.cos(y) - 2 * jnp.sin(y / 2) ** 2, jnp.exp(z).imag)


def _log1p(z: Array) -> Array:
    x, y = z.real, z.imag
    size = jnp.where(abs(z) < 0.5, jnp.log1p(x * (2 + x) + y * y) / 2, jnp.log(abs(1 + z)))
    return lax.complex(size, jnp.arctan2(y, 1 + x))


def _sqrt(z: Array) -> Array:
    large = jnp.sqrt(abs(z.real) / 2 + abs(z) / 2)
    small = jnp.where(large == 0, 0, abs(z.imag) / (2 * large))
    imaginary = jnp.where(z.real < 0, large, small)
    return lax.complex(jnp.where(z.real < 0, small, large), jnp.where(z.imag < 0, -imaginary, imaginary))


def _turned(z: Array) -> Array:
    return lax.complex(-z.imag, z.real)


def _sinh(z: Array) -> Array:
    return lax.complex(jnp.sinh(z.real) * jnp.cos(z.imag), jnp.cosh(z.real) * jnp.sin(z.imag))


def _cosh(z: Array) -> Array:
    return lax.complex(jnp.cosh(z.real) * jnp.cos(z.imag), jnp.sinh(z.real) * jnp.sin(z.imag))


def _tanh(z: Array) -> Array:
    x, y = jnp.clip(z.real, -40, 40), z.imag
    scale = 2 * (jnp.sinh(x) ** 2 + jnp.cos(y) ** 2)
    return lax.complex(jnp.sinh(2 * x) / scale, jnp.sin(2 * y) / scale)


def _power(z: Array, exponent: Array) -> Array:
    exponent = exponent.astype(z.dtype)
    vanishes = (z == 0) & (exponent.real > 0) & (exponent.imag == 0)
    return jnp.where(exponent == 0, 1, jnp.where(vanishes, 0, jnp.exp(exponent * jnp.log(z))))


def _integer_power(z: Array, y: int) -> Array:
    if y <= 1:
        return z if y == 1 else 1 / _integer_power(z, -y) if y else jnp.ones_like(z)
    root = _integer_power(z * z, y // 2)
    return root * z if y % 2 else root


def _convert(x: Array, *, new_dtype: Any, **_: Any) -> Array:
    if not jnp.issubdtype(new_dtype, jnp.complexfloating):
        return x.real.astype(new_dtype)
    part = np.finfo(new_dtype).dtype
    return lax.complex(x.real.astype(part), x.imag.astype(part))


def _sign(z: Array) -> Array:
    size = jnp.where(z == 0, 1, abs(z))
    return lax.complex(z.real / size, z.imag / size)


_PLAIN: dict[str, Callable[..., Array]] = {
    "abs": _modulus,
    "conj": lambda z: lax.complex(z.real, -z.imag),
    "cos": lambda z: _cosh(_turned(z)),
    "cosh": _cosh,
    "div": _divide,
    "eq": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "exp": lambda z: _polar(jnp.exp(z.real), z.imag),
    "expm1": _expm1,
    "log": lambda z: lax.complex(jnp.log(abs(z)), jnp.arctan2(z.imag, z.real)),
    "log1p": _log1p,
    "mul": functools.partial(_product, jnp.multiply),
    "ne": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "one_minus_square": lambda z: (1 - z) * (1 + z),
    "pow": _power,
    "rsqrt": lambda z: 1 / _sqrt(z),
    "sign": _sign,
    "sin": lambda z: -_turned(_sinh(_turned(z))),
    "sinh": _sinh,
    "sqrt": _sqrt,
    "square": lambda z: z * z,
    "tan": lambda z: -_turned(_tanh(_turned(z))),
    "tanh": _tanh,
}
COMPLEX: dict[str, Callable[..., Array]] = {
    **{name: lambda *operands, fn=fn, **_: fn(*operands) for name, fn in _PLAIN.items()},
    "convert_element_type": _convert,
    "dot_general": _dot,
    "integer_pow": _integer_power,
}
