"""A power for step sizes, which need only single precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .avals import vary, varying_axes
from .trees import cast, stop_gradient
from .types import Scalar


def single_power(x: Array, exponent: Scalar) -> Array:
    """Of a scalar `x` ≥ 0, with no derivative. Lanes replace the primitive, as XLA:CPU does not vectorise `pow`."""
    operands = [cast(value, np.float32) for value in stop_gradient((x, exponent))]
    return cast(_power_p.bind(*vary(operands, varying_axes(operands))), x.dtype)


def _batch(operands: Any, dims: Any) -> tuple[Array, int]:
    base, exponent = (x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True))
    return jax.vmap(lax.pow, tuple(None if dim is None else 0 for dim in dims))(base, exponent), 0


_power_p = Primitive("odesolve_power")
_power_p.def_impl(lax.pow)
_power_p.def_abstract_eval(lambda base, exponent: base)
batching.primitive_batchers[_power_p] = _batch
mlir.register_lowering(_power_p, mlir.lower_fun(lax.pow, multiple_results=False))
