"""A power for step sizes, which need only single precision."""

from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .avals import vary, varying_axes
from .trees import cast, stop_gradient
from .types import Scalar


def single_power(x: Array, exponent: Scalar) -> Array:
    """Of a scalar `x` ≥ 0, with no derivative. The native back end has a quicker formula for it."""
    operands = [cast(value, x.dtype) for value in stop_gradient((x, exponent))]
    return _power_p.bind(*vary(operands, varying_axes(operands)))


def _power(base: Array, exponent: Array) -> Array:
    return cast(lax.pow(cast(base, np.float32), cast(exponent, np.float32)), base.dtype)


def _batch(operands: Any, dims: Any) -> tuple[Array, int]:
    return jax.vmap(_power, tuple(dims))(*operands), 0


_power_p = Primitive("odesolve_power")
_power_p.def_impl(_power)
_power_p.def_abstract_eval(lambda base, exponent: base)
batching.primitive_batchers[_power_p] = _batch
mlir.register_lowering(_power_p, mlir.lower_fun(_power, multiple_results=False))
