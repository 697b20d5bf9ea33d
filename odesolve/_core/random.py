"""Counter-based random numbers that fuse into the code around them.

`jax.random` runs Threefry as a loop on CPU, and a Brownian tree needs dozens of numbers in every step.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .avals import vary, varying_axes
from .materialise import materialise
from .trees import horner

Words = tuple[Any, Any]
"""64 bits, as two arrays of `uint32`."""

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_GOLDEN = (5**0.5 - 1) / 2
# Threefry-2×32 passes the BigCrush tests from 13 rounds. A key that the user chose, such as 0 or 1, gets the usual 20.
_KEY_ROUNDS, _SAMPLE_ROUNDS = 20, 13
# A minimax fit of √2 erf⁻¹(u) / u in w = −log(1 − u²) on [0, 16.1], with a relative error of 1.4e-8.
_NUMERATOR = (1.25331415, 0.433732816, 0.0843282398, 0.0109897807, 0.000911092261, 3.42750945e-05)
_DENOMINATOR = (1.0, 0.0842697191, 0.0321886827, 0.0018811048, 0.000179240527, 1.28508737e-06)


def threefry(k0: Any, k1: Any, x0: Any, x1: Any, *, rounds: int, word: int) -> Any:
    """Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", SC11. On arrays or registers."""
    schedule = k0, k1, k0 ^ k1 ^ _PARITY
    x0, x1 = x0 + k0, x1 + k1
    for i in range(rounds):
        x0, turn = x0 + x1, _ROTATIONS[i % 8]
        x1 = x0 ^ ((x1 << np.uint32(turn)) | (x1 >> np.uint32(32 - turn)))
        if i % 4 == 3:
            n = i // 4 + 1
            x0, x1 = x0 + schedule[n % 3], x1 + schedule[(n + 1) % 3] + np.uint32(n)
    return (x0, x1)[word]


def _hashed(key: Words, counter: Words, rounds: int, word: int) -> Array:
    shape = jnp.broadcast_shapes(*map(np.shape, (*key, *counter)))
    operands = [jnp.broadcast_to(x, shape) for x in (*key, *counter)]
    return materialise(_threefry_p.bind(*vary(operands, varying_axes(operands)), rounds=rounds, word=word))


def derive(key: Words, counter: Words) -> Words:
    """An independent key for each counter. All words broadcast together."""
    return _hashed(key, counter, _KEY_ROUNDS, 0), _hashed(key, counter, _KEY_ROUNDS, 1)


def quantile(u: Any, log: Callable[[Any], Any] = jnp.log) -> Any:
    """√2 erf⁻¹(u) for `float32`, in half the time of `lax.erf_inv`."""
    w = -log((1 - u) * (1 + u))
    return u * horner(_NUMERATOR, w) / horner(_DENOMINATOR, w)


def normal(key: Words, counter: Words) -> Array:
    """A standard normal number in single precision for each derived key and counter."""
    bits = lax.bitcast_convert_type(_hashed(key, counter, _SAMPLE_ROUNDS, 0), np.int32)
    odd = lax.shift_right_arithmetic(bits, np.int32(7)) | np.int32(1)  # Symmetric about 0, and exact as a float.
    return materialise(_quantile_p.bind(odd.astype(np.float32) * np.float32(2.0**-24)))


def _batch(operands: Any, dims: Any, **params: int) -> tuple[Array, int]:
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    mapped = next(jax.typeof(x).sharding.spec[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    fronted = [batching.bdim_at_front(x, dim, size, mapped) for x, dim in zip(operands, dims, strict=True)]
    return _threefry_p.bind(*fronted, **params), 0


# As single operations they are traced quickly, and a kernel keeps their intermediate values in registers.
_threefry_p = Primitive("odesolve_threefry")
_threefry_p.def_impl(lambda *operands, **params: functools.partial(threefry, **params)(*map(jnp.asarray, operands)))
_threefry_p.def_abstract_eval(lambda *avals, **_: avals[0])
batching.primitive_batchers[_threefry_p] = _batch
mlir.register_lowering(_threefry_p, mlir.lower_fun(threefry, multiple_results=False))

_quantile_p = Primitive("odesolve_quantile")
_quantile_p.def_impl(quantile)
_quantile_p.def_abstract_eval(lambda aval: aval)
batching.defvectorized(_quantile_p)
mlir.register_lowering(_quantile_p, mlir.lower_fun(quantile, multiple_results=False))


def scattered(like: Array, salt: float) -> Array:
    """Fixed real numbers of either sign, from 0.5 to 1.5 in size, with the shape, dtype and sharding of `like`."""
    xp = np if like.size <= 4096 else jnp  # A small one is best a constant, which takes no time to compile.
    wave = xp.sin((xp.arange(like.size, dtype=np.float32) % 1009 + np.float32(salt)) ** 2).reshape(like.shape)
    return jnp.zeros_like(like) + (wave + 0.5 * xp.sign(wave)).astype(like.dtype)


def fractions(count: int) -> np.ndarray:
    """They fall evenly between 0 and 1, and in step with no period."""
    return np.arange(1, count + 1) * _GOLDEN % 1
