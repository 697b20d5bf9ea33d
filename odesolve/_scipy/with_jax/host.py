"""Calling a function that JAX cannot trace from inside a compiled solve.

A callback may run on a thread where float64 is not enabled, and its arguments would then be rounded. So they cross as
raw bits.
"""

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.callback import callback
from ..._core.errors import InputError
from ..._core.kinds import is_traced, real_dtype
from ..._core.trees import cast
from ..._core.types import Leaves
from ..._numpy.form import Function
from ..._numpy.record import Caller
from ..._tracing.jit import split_arrays
from .keys import in_order

_AS_IT_IS = contextlib.nullcontext()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(why: str, x: Array) -> Array:
    """Its bits would otherwise have a derivative of zero."""
    return x


@_without_derivative.defjvp
def _(why: str, primals: Any, tangents: Any) -> Any:
    raise InputError(why)


def _to_bits(x: Array) -> Array:
    x = jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x
    return lax.bitcast_convert_type(x, np.uint32).ravel()


def _from_bits(bits: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    real = real_dtype(dtype)
    x = lax.bitcast_convert_type(bits.reshape(-1, 2) if real.itemsize == 8 else bits, real)
    return (x if real == dtype else lax.complex(x[::2], x[1::2])).reshape(shape)


class _OnHost:
    """A program that calls `fn(t, y, *arrays)` with NumPy's values, for an array of this shape and dtype.

    To differentiate it raises an error that says `why` it cannot be traced.
    """

    is_on_host, is_recorded = True, False

    def __init__(self, fn: Callable[..., Any], shape: tuple[int, ...], dtype: np.dtype, why: str = "") -> None:
        self._fn, self._shape, self._dtype, self._why = fn, shape, dtype, why

    def _call(self, time: np.dtype, state: np.dtype, bits: Any, *others: Any) -> np.ndarray:
        numbers, is_double = np.array(bits).view(time), time.itemsize == 8
        with _AS_IT_IS if jax.config.jax_enable_x64 == is_double else jax.enable_x64(is_double):  # type: ignore[attr-defined]
            value = self._fn(numbers[0], numbers[1:].view(state), *others)
        value = np.full(self._shape, value, self._dtype) if type(value) is float else value
        return np.asarray(value, self._dtype).ravel().view(np.uint32)

    def bound(self, _: Any, arrays: Leaves) -> Callable[[Array, Array], Array]:
        def evaluate(t: Array, y: Array) -> Array:
            t, y, *others = (_without_derivative(self._why, x) for x in (cast(t, real_dtype(y.dtype)), y, *arrays))
            size, call = (
                math.prod(self._shape) * self._dtype.itemsize // 4,
                functools.partial(self._call, t.dtype, y.dtype),
            )
            bits = callback(call, size, jnp.concatenate([_to_bits(t), _to_bits(y)]), *others)
            return _from_bits(bits, self._shape, self._dtype)

        return evaluate


def on_host_with_tracers(
    caller: Caller, fn: Any, args: Any, shape: tuple[int, ...], dtype: np.dtype, why: str
) -> Function:
    """Those among its `args` get their values as it runs."""
    operands, rest = split_arrays(in_order(args), is_traced)
    program = _OnHost(lambda t, y, *x: caller(fn, t, y, rest.fill([np.asarray(y)[()] for y in x])), shape, dtype, why)
    return Function(program, np.zeros(0), operands)


class HostFunction:
    """A function that a compiled program knows only by its number, so that one program serves them all.

    After it has raised, it gives NaN, which ends the solve. The error is then raised again as it was.
    """

    def __init__(self, caller: Caller, fn: Any, args: Any, errors: list[BaseException]) -> None:
        self.caller, self.fn, self.args, self.errors, self.number = caller, fn, args, errors, next(_numbers) % 2**31
        _host_functions[self.number] = self

    def function(self, shape: tuple[int, ...], dtype: np.dtype) -> Function:
        return Function(_program(shape, dtype), np.zeros(0), [np.int32(self.number)])


@contextlib.contextmanager
def passing_on_interrupts() -> Iterator[None]:
    """Ctrl-C may strike a callback outside its `HostFunction`. The runtime then reports it as an error of its own."""
    try:
        yield
    except Exception as error:
        if "\nKeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise


_host_functions: weakref.WeakValueDictionary[int, HostFunction] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _call_function(t: Any, y: np.ndarray, number: np.ndarray) -> Any:
    function = _host_functions.get(int(number))
    if function is None or function.errors:  # A solve that was interrupted may still be running.
        return np.nan
    try:
        return function.caller(function.fn, t, y, function.args)
    except BaseException as error:  # Ctrl-C too.
        function.errors.append(error)
        return np.nan


_program = functools.lru_cache(64)(functools.partial(_OnHost, _call_function))
