"""Errors, raised at once for values that are known and from the compiled program for those that are not."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .avals import vary, varying_axes
from .trees import is_array, is_traced, stop_gradient
from .types import PyTree, Scalar

Describe = Callable[..., str]


class InputError(ValueError, eqx.EquinoxRuntimeError):
    """A bad argument. Diffrax reports some as `ValueError` and some as `EquinoxRuntimeError`; this is both."""


class _EquinoxRuntimeError(RuntimeError):
    """`eqx.filter_jit` looks for this name, and turns the runtime's error into an `EquinoxRuntimeError`."""


def raise_if(failed: Scalar, tree: PyTree, describe: Describe, *details: Scalar) -> PyTree:
    """Return `tree`, or raise `describe(*details)` if `failed`, for any member of a batch.

    Every array of the returned tree depends on the check, and so do its derivatives: the compiler cannot
    drop the check while any of them is used. Equinox's `EQX_ON_ERROR=nan` and `=off` are honoured.
    """
    mode = os.environ.get("EQX_ON_ERROR", "raise")
    if mode == "off":
        return tree
    if mode != "nan":
        if not is_traced(failed):
            _raise_now(failed, *details, describe=describe)
            return tree
        failed = _raise_p.bind(failed, *stop_gradient(details), describe=describe)
        if not is_traced(failed):
            return tree
    poison = functools.partial(_poison, failed, mode == "nan")
    return jax.tree.map(lambda x: poison(x) if is_array(x) else x, tree)


def _poison(failed: Array, floats_only: bool, x: Array) -> Array:
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.where(failed, np.array(np.nan, x.dtype), x)
    if floats_only or jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        return x
    return jnp.where(failed, ~x, x)


def _message(describe: Describe, failed: Any, *details: Any) -> str:
    failed = np.asarray(failed)
    first = tuple(int(i) for i in np.argwhere(failed)[0])
    message = describe(*(np.asarray(x)[first] for x in details))
    if failed.ndim:
        index = first[0] if failed.ndim == 1 else first
        message += f" This is batch member {index}; {failed.sum()} of {failed.size} failed."
    return message


def _raise_now(failed: Any, *details: Any, describe: Describe) -> np.bool_:
    if np.asarray(failed).any():
        raise eqx.EquinoxRuntimeError(_message(describe, failed, *details))
    return np.False_


def _raise_from_runtime(describe: Describe, *operands: Any) -> np.bool_:
    message = _message(describe, *operands)
    # Should Equinox move this, the caller gets the same text inside the runtime's own exception.
    equinox_jit = sys.modules.get("equinox._jit")
    if equinox_jit is not None:
        setattr(equinox_jit, "last_error_info", (message, []))  # noqa: B010
    raise _EquinoxRuntimeError(message)


def _raise_staged(failed: Array, *details: Array, describe: Describe) -> Array:
    def call_host() -> Array:
        callback = functools.partial(_raise_from_runtime, describe)
        raised = jax.pure_callback(callback, jax.ShapeDtypeStruct((), bool), failed, *details)
        # A runtime that cannot raise goes on, and the outputs become NaN.
        return vary(raised, varying_axes(failed)) | jnp.any(failed)

    return lax.cond(jnp.any(failed), call_host, lambda: vary(np.False_, varying_axes(failed)))


def _abstract(failed: Any, *details: Any, describe: Describe) -> Any:
    return failed.update(shape=(), sharding=failed.sharding.update(spec=jax.P()))


def _batch(operands: Any, axes: Any, *, describe: Describe) -> tuple[Array, None]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    front = [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True)]
    return _raise_p.bind(*front, describe=describe), None


_raise_p = Primitive("odesolve_raise")
_raise_p.def_impl(lambda *operands, describe: jnp.asarray(_raise_now(*operands, describe=describe)))
_raise_p.def_abstract_eval(_abstract)
batching.primitive_batchers[_raise_p] = _batch
mlir.register_lowering(_raise_p, mlir.lower_fun(_raise_staged, multiple_results=False))
