"""Calling a function that JAX cannot trace from inside a compiled solve.

A callback may run on a thread where float64 is not enabled, and its arguments would then be rounded. So they cross as
raw bits.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.callback import callback
from .._core.errors import InputError
from .._core.trees import real_dtype
from .._core.types import Leaves
from .tracing import Function


@jax.custom_jvp
def _without_derivative(x: Array) -> Array:
    """Its bits would otherwise have a derivative of zero."""
    return x


@_without_derivative.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise InputError("A function that JAX cannot trace has no derivative. Write it with `jax.numpy`.")


def _to_bits(x: Array) -> Array:
    x = jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x
    return lax.bitcast_convert_type(x, np.uint32).ravel()


def _from_bits(bits: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    real = real_dtype(dtype)
    x = lax.bitcast_convert_type(bits.reshape(-1, 2) if real.itemsize == 8 else bits, real)
    return (x if real == dtype else lax.complex(x[::2], x[1::2])).reshape(shape)


def call_on_host(
    fn: Callable[..., Any], shape: tuple[int, ...], dtype: np.dtype, t: Array, y: Array, *others: Any
) -> Array:
    """`fn(t, y, *others)` with a float and a NumPy array of its own, as an array of this shape and dtype."""
    time, state, words = t.dtype, y.dtype, t.dtype.itemsize // 4

    def on_host(bits: Any, *others: Any) -> np.ndarray:
        bits = np.array(bits)
        with jax.enable_x64(real_dtype(state) == np.float64):
            value = fn(float(bits[:words].view(time)[0]), bits[words:].view(state), *map(np.asarray, others))
        return np.full(shape, value, dtype).ravel().view(np.uint32)

    t, y, *operands = map(_without_derivative, (t, y, *others))
    size = int(np.prod(shape)) * dtype.itemsize // 4
    bits = callback(on_host, size, jnp.concatenate([_to_bits(t), _to_bits(y)]), *operands)
    return _from_bits(bits, shape, dtype)


class Guest:
    """A function that a compiled program knows only by its number, so that one program serves them all.

    After it has raised, it gives NaN, which ends the solve. The error is then raised again as it was.
    """

    def __init__(self, fn: Callable[[float, np.ndarray], Any], errors: list[BaseException]) -> None:
        self.fn, self.errors, self.number = fn, errors, next(_numbers) % 2**31
        _guests[self.number] = self

    def __call__(self, t: float, y: np.ndarray) -> Any:
        try:
            return np.nan if self.errors else self.fn(t, y)
        except BaseException as error:  # Ctrl-C too.
            self.errors.append(error)
            return np.nan

    def function(self, shape: tuple[int, ...], dtype: np.dtype) -> Function:
        return Function(_program(shape, dtype), np.zeros(0), [np.int32(self.number)])


@contextlib.contextmanager
def passing_on_interrupts() -> Iterator[None]:
    """Ctrl-C may strike a callback outside its `Guest`. The runtime then reports it as an error of its own."""
    try:
        yield
    except Exception as error:
        if "\nKeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise


_guests: weakref.WeakValueDictionary[int, Guest] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _call_guest(t: float, y: np.ndarray, number: np.ndarray) -> Any:
    guest = _guests.get(int(number))
    return np.nan if guest is None else guest(t, y)  # A solve that was interrupted may still be running.


@functools.lru_cache(64)
def _program(shape: tuple[int, ...], dtype: np.dtype) -> Callable[..., Array]:
    def program(numbers: Array, arrays: Leaves, t: Array, y: Array) -> Array:
        return call_on_host(_call_guest, shape, dtype, t, y, *arrays)

    return program
