"""Calls from a kernel to Python: checks that raise or warn, callbacks, and progress reports."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Primitive

from .._core.display import show_progress
from .._core.raising import on_failure
from . import arrays, flow
from .code import Code
from .graph import Node, Unsupported
from .memory import touch
from .tiles import tile_of
from .values import BOOL, Value, constant


class HostCall:
    """`fn` takes NumPy arrays of these types, and gives one of the last type."""

    def __init__(self, fn: Callable[..., Any], types: Sequence[tuple[tuple[int, ...], np.dtype]]) -> None:
        self._fn, self._types, self._pointers = fn, types, ctypes.c_char * (len(types) * np.dtype(np.uintp).itemsize)
        self._views = functools.lru_cache(4)(self._arrays_at)

    def _arrays_at(self, pointers: bytes) -> list[np.ndarray]:
        """They stay where they are while a kernel runs, and take long to make."""
        return list(map(_view, np.frombuffer(pointers, np.uintp).tolist(), self._types))

    def __call__(self, pointers: int) -> None:
        *operands, result = self._views(self._pointers.from_address(pointers).raw)
        result[...] = self._fn(*[x.copy() for x in operands])


def _view(address: int, kind: tuple[tuple[int, ...], np.dtype]) -> np.ndarray:
    shape, dtype = kind
    memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memory)


_host_p = Primitive("odesolve_host")
_host_p.def_abstract_eval(lambda wanted, *_, fn, result, raises: result)


def _check(failed: Array, *details: Array, describe: Any, warns: bool) -> Array:
    wanted, report = jnp.any(failed), functools.partial(on_failure, describe, warns)
    return _host_p.bind(wanted, failed, *details, fn=report, result=jax.typeof(wanted), raises=not warns)


def _call(equation: JaxprEqn, *operands: Array) -> Array:
    params = equation.params
    if equation.primitive.name == "odesolve_raise":
        return _check(*operands, **params)
    fn = params.get("fn") or functools.partial(show_progress, params["display"])
    return _host_p.bind(np.True_, *operands, fn=fn, result=equation.outvars[0].aval, raises=False)


def as_host_call(equation: JaxprEqn) -> Any:
    return jax.make_jaxpr(functools.partial(_call, equation))(*(x.aval for x in equation.invars))


HOST_PRIMITIVES = ("odesolve_callback", "odesolve_raise", "odesolve_report")


def _passed(code: Code, aval: Any, parts: Sequence[arrays.Array], dtype: np.dtype) -> arrays.Stored:
    stored = arrays.empty(code, (*aval.shape, len(parts)), dtype, False)
    for i, part in enumerate(parts):
        arrays.write(code, arrays.Stored(stored.storage, aval.shape, None, len(parts), i), part)
    return stored


def emit_host_call(
    code: Code, calls: list[HostCall], node: Node, wanted: np.ndarray, *parts: arrays.Array
) -> list[arrays.Array]:
    """The result is zero unless the call is `wanted`. If it raises, the kernel ends at once."""
    (out,), avals, remaining = node.outputs, node.params["avals"][1:], list(zip(parts, node.inputs[1:], strict=True))
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in avals):
        raise Unsupported("it passes a random key to Python")
    calls.append(HostCall(node.params["fn"], [(x.shape, np.dtype(x.dtype)) for x in (*avals, out)]))
    result = arrays.empty(code, out.shape, out.dtype, False)

    def call() -> list[Value]:
        passed = []
        for aval in avals:
            own, variables = zip(*(remaining.pop(0) for _ in range(1 + (aval.dtype.kind == "c"))), strict=True)
            passed.append(_passed(code, aval, own, variables[0].dtype))
        _invoke(code, len(calls) - 1, [*passed, result])
        return []

    if node.params["raises"]:
        flow.branch(wanted.item(), call, list)
        return [tile_of([constant(code, BOOL, False)], ())]
    arrays.write(code, result, arrays.filled(out.shape, tile_of([constant(code, out.dtype, 0)], ())))
    flow.branch(wanted.item(), call, list)
    return [result]


def _invoke(code: Code, number: int, buffers: Sequence[arrays.Stored]) -> None:
    pointers = f"%{code.name()}"
    code.prelude.append(f"{pointers} = alloca ptr, i32 {len(buffers)}")
    for i, buffer in enumerate(buffers):
        code.do(f"store ptr {buffer.storage.pointer}, ptr {code.define(f'getelementptr ptr, ptr {pointers}, i64 {i}')}")
        touch(code, buffer.storage)
    _return_if(code, flow.is_stopped(code).text, "null")
    error = code.define(f"call ptr %python(ptr %calls, ptr %frame, i64 {number}, ptr {pointers}) cold")
    _return_if(code, code.define(f"icmp ne ptr {error}, null"), error)


def _return_if(code: Code, flag: str, error: str) -> None:
    leaving, staying = code.name(), code.name()
    code.do(f"br i1 {flag}, label %{leaving}, label %{staying}")
    code.begin(leaving)
    code.do(f"ret ptr {error}")
    code.begin(staying)
