"""Failures, raised at once for values that are known and from the compiled program for those that are not."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .avals import flat_mesh, placed, vary, varying_axes
from .errors import InputError
from .kinds import is_array, is_traced
from .platform import is_exported
from .trees import read_row, stop_gradient
from .types import PyTree, Scalar

Describe = Callable[..., str]

# The `vmap` over a chunk of an ensemble. A place in it would mean nothing to the user, so no message gives one.
CHUNK_AXIS = "odesolve_chunk"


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
            _raise_now(failed, *stop_gradient(details), describe=describe)
            return tree
        failed = raise_p.bind(failed, *stop_gradient(details), describe=describe, warns=False)
        if not is_traced(failed):
            return tree
    poison = functools.partial(_poison, failed, mode == "nan")
    return jax.tree.map(lambda x: poison(x) if is_array(x) else x, tree)


def warn_if(flag: Array, message: str, *details: Scalar) -> Array:
    """Whether `flag` is set for any member of a batch. If that is used and true, the program warns as it runs.

    Any `details` fill the braces of `message`.
    """
    return raise_p.bind(flag, *details, describe=functools.partial(_filled, message), warns=True)


def _filled(message: str, *details: Any) -> str:
    return message.format(*details) if details else message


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


def _warn(describe: Describe, *operands: Any) -> np.bool_:
    warnings.warn(_message(describe, *operands), RuntimeWarning, stacklevel=1)
    return np.True_


def _raise_now(failed: Any, *details: Any, describe: Describe, warns: bool = False) -> np.bool_:
    if not np.asarray(failed).any():
        return np.False_
    if warns:
        return _warn(describe, failed, *details)
    raise eqx.EquinoxRuntimeError(_message(describe, failed, *details))


def _raise_from_runtime(describe: Describe, *operands: Any) -> np.bool_:
    message = _message(describe, *operands)
    # Should Equinox move this, the caller gets the same text inside the runtime's own exception.
    equinox_jit = sys.modules.get("equinox._jit")
    if equinox_jit is not None:
        setattr(equinox_jit, "last_error_info", (message, []))  # noqa: B010
    raise _EquinoxRuntimeError(message)


def on_failure(describe: Describe, warns: bool, *operands: Any) -> np.bool_:
    """What a compiled program calls."""
    return (_warn if warns else _raise_from_runtime)(describe, *operands)


def _raise_staged(failed: Array, *details: Array, describe: Describe, warns: bool, devices: int) -> Array:
    def call_host(*operands: Array) -> Array:
        callback = functools.partial(on_failure, describe, warns)
        raised = jax.pure_callback(callback, jax.ShapeDtypeStruct((), bool), *operands)
        # A runtime that cannot raise goes on, and the outputs become NaN.
        return vary(raised, varying_axes(operands[0])) | jnp.any(operands[0])

    def on_every_device(*operands: Array) -> Array:
        """If only one raised, the others would wait for it in their next collective."""
        mesh = flat_mesh(devices, operands)
        operands = placed(operands, mesh)
        return jax.shard_map(call_host, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(*operands)

    report = functools.partial(on_every_device if devices > 1 else call_host, failed, *details)
    return lax.cond(jnp.any(failed), report, lambda: vary(np.False_, varying_axes(failed)))


def _lower(context: Any, *operands: Any, **params: Any) -> Any:
    if is_exported(context, if_unknown=False):
        raise InputError("`jax.export` cannot hold a check that raises from Python. Pass `throw=False` to each solve.")
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    return mlir.lower_fun(functools.partial(_raise_staged, devices=devices, **params), multiple_results=False)(
        context, *operands
    )


def _abstract(failed: Any, *details: Any, **_: Any) -> Any:
    return failed.update(shape=(), sharding=failed.sharding.update(spec=jax.P()))


def _batch(axis: Any, operands: Any, dims: Any, **params: Any) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return raise_p.bind(*operands, **params), None
    front = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for x, dim in zip(operands, dims, strict=True)
    ]
    if axis.name != CHUNK_AXIS or params["warns"]:
        return raise_p.bind(*front, **params), None
    # The other devices do not know of the failure, and would wait for this one forever if it raised.
    failed, describe = front[0].reshape(axis.size, -1).any(axis=1), params["describe"]
    if jax.sharding.get_abstract_mesh().size > 1:
        params = {"warns": True, "describe": lambda *details: f"{describe(*details)} Members that failed give NaN."}
    return raise_p.bind(*read_row(front, jnp.argmax(failed)), **params) & failed, 0


raise_p = Primitive("odesolve_raise")
raise_p.def_impl(lambda *operands, **params: jnp.asarray(_raise_now(*operands, **params)))
raise_p.def_abstract_eval(_abstract)
batching.fancy_primitive_batchers[raise_p] = _batch
mlir.register_lowering(raise_p, _lower)
