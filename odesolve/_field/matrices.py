"""Constant matrices of a field that are mostly zero. Their products are taken entry by entry."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from .._core.density import is_mostly_zero
from .._core.kinds import is_array, is_traced
from .._core.platform import default_platform
from .._core.trees import cast
from .._core.types import Leaves
from .._linalg.products import Places, sparse_product
from .._tracing.closure import Converted, closure_convert
from .._tracing.jaxprs import apply_equation, inlining, walk


def is_sparse(x: Any) -> bool:
    return is_array(x) and not is_traced(x) and x.ndim == 2 and is_mostly_zero(np.asarray(x))


def _dot(equation: JaxprEqn, operands: Leaves) -> Array | None:
    (contracted, batched), dtype = equation.params["dimension_numbers"], equation.outvars[0].aval.dtype  # type: ignore[attr-defined]
    side = next((i for i, x in enumerate(operands) if is_sparse(x)), None)
    if side is None or batched[0] or len(contracted[0]) != 1:
        return None
    matrix = np.moveaxis(np.asarray(operands[side]), contracted[side][0], 1)
    rows, columns = np.nonzero(matrix != 0)
    x = jnp.moveaxis(cast(operands[1 - side], dtype), contracted[1 - side][0], 0)
    product = sparse_product(Places(rows, columns, matrix.shape), matrix[rows, columns].astype(dtype), x)
    return jnp.moveaxis(product, 0, -side)


def _bcoo_dot(equation: JaxprEqn, operands: Leaves) -> Array | None:
    """One of JAX's `BCOO` matrices times an array. It may repeat a place, and pads with places that lie outside."""
    (entries, places, x), ((own, other), batched) = operands, equation.params["dimension_numbers"]
    shape, dtype = equation.params["lhs_spinfo"].shape, equation.outvars[0].aval.dtype  # type: ignore[attr-defined]
    if is_traced(places) or batched[0] or len(own) != 1 or len(shape) != 2 or places.shape != (entries.size, 2):
        return None
    (inside,) = np.nonzero(np.all(np.asarray(places) < shape, 1))
    rows, columns = np.asarray(places)[inside].T[:: 1 if own[0] else -1]
    entries = (entries if is_traced(entries) else np.asarray(entries))[inside].astype(dtype)
    x = jnp.moveaxis(cast(x, dtype), other[0], 0)
    return sparse_product(Places(rows, columns, (shape[1 - own[0]], len(x))), entries, x)


_PRODUCTS = {"dot_general": _dot, "bcoo_dot_general": _bcoo_dot}
KEEPING_ZEROS = {
    "convert_element_type": lambda x, params: x.astype(params["new_dtype"]),
    "neg": lambda x, _: -x,
    "transpose": lambda x, params: x.transpose(params["permutation"]),
}


def _apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    name = equation.primitive.name
    if name in KEEPING_ZEROS and is_sparse(operands[0]):
        return [KEEPING_ZEROS[name](np.asarray(operands[0]), equation.params)]
    product = _PRODUCTS[name](equation, operands) if name in _PRODUCTS else None
    return apply_equation(equation, operands) if product is None else [product]


def with_sparse_products(field: Converted, constants: Leaves) -> tuple[Converted, Leaves]:
    """An accelerator is quicker at the dense product."""
    names = {equation.primitive.name for equation in walk(field.jaxpr.eqns)}
    has_any = "bcoo_dot_general" in names or ("dot_general" in names and any(map(is_sparse, constants)))
    if not has_any or default_platform() != "cpu":
        return field, constants
    return closure_convert(lambda *args: field.with_rule(inlining(_apply), constants, *args), *field.in_avals)
