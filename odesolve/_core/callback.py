"""A pure callback that passes NumPy arrays. `jax.pure_callback` takes ten times as long to wrap them as JAX arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .avals import vary, varying_axes
from .experimental import direct_callback


def callback(fn: Callable[..., np.ndarray], size: int, *operands: Any) -> Array:
    """`fn(*operands)`, which returns `size` words of `uint32`. A batch calls it once for each member."""
    return _callback_p.bind(*vary(list(operands), varying_axes(operands)), fn=fn, size=size)


def _public(*operands: Array, fn: Callable[..., np.ndarray], size: int) -> Array:
    return vary(jax.pure_callback(fn, jax.ShapeDtypeStruct((size,), np.uint32), *operands), varying_axes(operands))


def _lower_on_cpu(context: Any, *operands: Any, fn: Callable[..., np.ndarray], size: int) -> Any:
    """Among several devices, the public form knows which should call."""
    is_alone = getattr(context.module_context.axis_context, "num_devices", None) == 1
    results = direct_callback(context, fn, operands) if is_alone else None
    return _lower(context, *operands, fn=fn, size=size) if results is None else results


def _batch(operands: Any, dims: Any, **params: Any) -> tuple[Array, int]:
    def member(rows: list[Any]) -> Array:
        return _callback_p.bind(*(x if row is None else row for x, row in zip(operands, rows, strict=True)), **params)

    mapped = [None if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True)]
    return lax.map(member, mapped), 0


_lower = mlir.lower_fun(_public, multiple_results=False)
_callback_p = Primitive("odesolve_callback")
_callback_p.def_impl(_public)
_callback_p.def_abstract_eval(lambda first, *_, fn, size: first.update(shape=(size,), dtype=np.dtype(np.uint32)))
batching.primitive_batchers[_callback_p] = _batch
mlir.register_lowering(_callback_p, _lower)
mlir.register_lowering(_callback_p, _lower_on_cpu, platform="cpu")
