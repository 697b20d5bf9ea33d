"""Holding a function's half-precision constants in float32.

A gradient has the dtype of its variable. Summed in bfloat16, it stops growing after a few hundred steps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from .._core.types import Leaves, PyTree
from .closure import Converted, closure_convert
from .jaxprs import apply_equation, inlining, interpret
from .primitives import PRODUCTS, SELECTING


class _Widened(NamedTuple):
    value: Array  # In float32, which holds it exactly.
    dtype: np.dtype


def _is_narrow(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4


def _narrowed(x: Any) -> Any:
    return lax.convert_element_type(x.value, x.dtype) if isinstance(x, _Widened) else x


def _apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    """An operand is narrowed only for an operation that would otherwise give another result."""
    name, wide = equation.primitive.name, [x.value if isinstance(x, _Widened) else x for x in operands]
    if name in SELECTING and isinstance(operands[0], _Widened):
        return [operands[0]._replace(value=apply_equation(equation, wide)[0])]
    widens = name in (*PRODUCTS, "convert_element_type") and not _is_narrow(equation.outvars[0].aval)
    is_exact = widens and not any(_is_narrow(jax.typeof(x)) for x in wide)
    return apply_equation(equation, wide if is_exact else list(map(_narrowed, operands)))


def with_constants_widened(converted: Converted, constants: Leaves) -> tuple[Converted, Leaves]:
    types = list(map(jax.typeof, constants))
    if not any(map(_is_narrow, types)):
        return converted, constants
    held = [
        _Widened(lax.convert_element_type(x, np.float32), aval.dtype) if _is_narrow(aval) else x
        for x, aval in zip(constants, types, strict=True)
    ]

    def function(*args: PyTree) -> PyTree:
        outputs = interpret(converted.jaxpr, [*held, *jax.tree.leaves(args)], inlining(_apply))
        return jax.tree.unflatten(jax.tree.structure(converted.out_avals), list(map(_narrowed, outputs)))

    return closure_convert(function, *converted.in_avals)
