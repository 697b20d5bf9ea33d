"""Arrays of exponents in a field, as in the law of mass action: `prod(y**orders, axis=1)`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from .._core.types import Leaves, PyTree
from .._linalg.products import taken
from .._tracing.closure import Converted, closure_convert
from .._tracing.jaxprs import apply_equation, inlining, walk
from .matrices import KEEPING_ZEROS, is_sparse

# Whole orders that add up to no more than this are taken as repeated factors.
_MOST_FACTORS = 8


class _Powers(NamedTuple):
    """Of a row or a column, by a matrix that is mostly zero. They are formed only if no product is taken of them."""

    base: Array
    orders: np.ndarray


def _power(base: Array, exponent: Any) -> Array:
    """At x = 0, JAX's derivative of x⁰ is NaN, and so is its second derivative of x¹."""
    is_plain = ((exponent == 0) | (exponent == 1)) & (base == 0)
    power = lax.pow(jnp.where(is_plain, jnp.ones((), base.dtype), base), exponent)
    return jnp.where(is_plain & (exponent == 1), base, power)


def _monomials(x: Array, orders: np.ndarray) -> Array:
    """One for each row of `orders`, from its nonzeros alone."""
    (rows, columns), exponents = np.nonzero(orders), orders[orders != 0]
    if are_whole := np.all((exponents % 1 == 0) & (exponents > 0)) and orders.sum(1).max() <= _MOST_FACTORS:
        rows, columns = (np.repeat(places, exponents.astype(int)) for places in (rows, columns))
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    places = np.full((ranks.max(initial=0) + 1, len(orders)), len(x))
    places[ranks, rows] = columns
    factors = taken(jnp.pad(x, (0, 1), constant_values=1), places)
    if not are_whole:
        table = np.ones(places.shape, x.dtype)
        table[ranks, rows] = exponents
        factors = _power(factors, table)
    return jnp.prod(factors, 0) if len(factors) > _MOST_FACTORS else jax.tree.reduce(jnp.multiply, list(factors))


def _formed(x: Any) -> Any:
    return _power(*x) if isinstance(x, _Powers) else x


def _is_array_power(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "pow" and equation.invars[1].aval.ndim > 0  # type: ignore[attr-defined]


def _apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    name = equation.primitive.name
    if name == "reduce_prod" and isinstance(powers := operands[0], _Powers):
        axis, *others = equation.params["axes"]
        if not others and powers.base.shape[axis] == powers.base.size > 1:
            return [_monomials(powers.base.ravel(), np.moveaxis(powers.orders, axis, 1))]
    operands = list(map(_formed, operands))
    if name in KEEPING_ZEROS and is_sparse(operands[0]):
        return [KEEPING_ZEROS[name](np.asarray(operands[0]), equation.params)]
    if not _is_array_power(equation):
        return apply_equation(equation, operands)
    base, exponent = operands
    is_lazy = is_sparse(exponent) and np.ndim(base) == 2 and np.isrealobj(exponent)
    return [_Powers(base, np.asarray(exponent)) if is_lazy else _power(jnp.asarray(base), exponent)]


def with_sound_powers(field: Converted, constants: Leaves) -> tuple[Converted, Leaves]:
    if not any(map(_is_array_power, walk(field.jaxpr.eqns))):
        return field, constants

    def function(*args: PyTree) -> PyTree:
        outputs = field.with_rule(inlining(_apply), constants, *args)
        return jax.tree.map(_formed, outputs, is_leaf=lambda x: isinstance(x, _Powers))

    return closure_convert(function, *field.in_avals)
