"""Array operations on values whose last axis holds the lanes.

JAX's own batching rules move that axis to the front, and turn indexing into gathers and scatters. These keep it last,
and write short reductions and small lookups as elementwise operations, which XLA fuses and vectorises.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ..._core.flow import count
from ..._core.jaxprs import apply_equation
from ..._core.trees import cast
from ..._core.types import Leaves
from ..kernel import ELEMENTWISE

# Reductions over up to this many entries are unrolled, and lookups among up to so many.
_UNROLLED, _CHOICES = 24, 8
# A value with several uses is stored once it has taken more operations than this.
_RECOMPUTED = 3


@dataclass(frozen=True)
class Laned:
    """A value that differs between members. Any other is a plain array, which they share."""

    array: Array
    cost: int = 0  # The arithmetic that it has taken since anything was in memory.


def is_laned(x: Any) -> bool:
    return isinstance(x, Laned)


def stored(x: Any) -> Any:
    """For a value with several uses. XLA would compute it again in each."""
    return Laned(lax.optimization_barrier(x.array)) if is_laned(x) and x.cost > _RECOMPUTED else x


def shape_of(x: Any) -> tuple[int, ...]:
    return x.array.shape[:-1] if is_laned(x) else np.shape(x)


def widened(x: Any, lanes: int, shape: Sequence[int] | None = None) -> Array:
    """`x` with an axis of lanes, and broadcast to `shape` as an elementwise operation would."""
    rank, shape = len(shape_of(x)), shape_of(x) if shape is None else shape
    if is_laned(x):
        return lax.broadcast_in_dim(x.array, (*shape, lanes), (*range(rank), len(shape)))
    return lax.broadcast_in_dim(x, (*shape, lanes), range(rank))


Rule = Callable[[JaxprEqn, Leaves, int], Sequence[Array]]


def _out_shape(equation: JaxprEqn) -> tuple[int, ...]:
    return equation.outvars[0].aval.shape  # type: ignore[attr-defined]


def _by_vmap(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
    axes = tuple(-1 if is_laned(x) else None for x in operands)
    arrays = [x.array if is_laned(x) else x for x in operands]
    return jax.vmap(lambda *xs: apply_equation(equation, list(xs)), axes, -1)(*arrays)


def _elementwise(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
    return apply_equation(equation, [widened(x, lanes, _out_shape(equation)) for x in operands])


def _on_leading_axes(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
    """For a primitive whose parameters name the axes on which it acts."""
    return apply_equation(equation, [widened(x, lanes) for x in operands])


def _broadcast(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
    shape, axes = _out_shape(equation), equation.params["broadcast_dimensions"]
    return [lax.broadcast_in_dim(operands[0].array, (*shape, lanes), (*axes, len(shape)))]


def _reshape(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
    order = equation.params.get("dimensions") if equation.primitive.name == "reshape" else None
    return [lax.reshape(operands[0].array, (*_out_shape(equation), lanes), order and (*order, len(order)))]


def _transpose(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
    order = equation.params["permutation"]
    return [lax.transpose(operands[0].array, (*order, len(order)))]


def _pad(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
    """The transpose of picking one entry is a selection, which unlike XLA's padding has no branch."""
    shape, config = (*_out_shape(equation), lanes), equation.params["padding_config"]
    padded = [(axis, low) for axis, (low, high, _) in enumerate(config) if low or high]
    if any(gaps or min(low, high) < 0 for low, high, gaps in config) or any(
        shape_of(operands[0])[i] != 1 for i, _ in padded
    ):
        return _by_vmap(equation, operands, lanes)
    x, blank = (widened(x, lanes, shape[:-1]) for x in operands)
    for axis, low in padded:
        x = lax.select(lax.broadcasted_iota(np.int32, shape, axis) == low, x, blank)
    return [x]


def _parts(x: Array, axes: Sequence[int]) -> list[Array]:
    front = jnp.moveaxis(x, tuple(axes), tuple(range(len(axes))))
    places = np.ndindex(front.shape[: len(axes)])
    return [functools.reduce(lambda a, i: lax.index_in_dim(a, i, keepdims=False), place, front) for place in places]


def _is_short(shape: Sequence[int], axes: Sequence[int]) -> bool:
    return 0 < math.prod(shape[axis] for axis in axes) <= _UNROLLED


def _reduction(combine: Callable[[Array, Array], Array]) -> Rule:
    def rule(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
        x, axes = operands[0].array, equation.params["axes"]
        return (
            [functools.reduce(combine, _parts(x, axes))] if _is_short(x.shape, axes) else apply_equation(equation, [x])
        )

    return rule


def _argmax(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
    x, axes = operands[0].array, equation.params["axes"]
    if not _is_short(x.shape, axes):
        return apply_equation(equation, [x])
    best, *others = _parts(x, axes)
    place = lax.full_like(best, 0, equation.params["index_dtype"])
    for i, other in enumerate(others, 1):
        better = (other > best) | ((other != other) & (best == best))  # The first NaN wins.
        best, place = lax.select(better, other, best), jnp.where(better, i, place)
    return [place]


def _dot(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
    (summed, batch), aval = equation.params["dimension_numbers"], equation.outvars[0].aval
    shape = (*(shape_of(operands[0])[axis] for axis in summed[0]), *_out_shape(equation), lanes)
    factors, first_free = [], len(summed[0]) + len(batch[0])
    for x, own_summed, own_batch in zip(operands, summed, batch, strict=True):
        free = [axis for axis in range(len(shape_of(x))) if axis not in (*own_summed, *own_batch)]
        ordered = lax.transpose(widened(x, lanes), (*own_summed, *own_batch, *free, len(shape_of(x))))
        places = (*range(len(own_summed) + len(own_batch)), *range(first_free, first_free + len(free)), len(shape) - 1)
        factors.append(lax.broadcast_in_dim(cast(ordered, aval.dtype), shape, places))  # type: ignore[attr-defined]
        first_free += len(free)
    terms, axes = factors[0] * factors[1], tuple(range(len(summed[0])))
    return [functools.reduce(jnp.add, _parts(terms, axes)) if _is_short(shape, axes) else terms.sum(axes, terms.dtype)]


def _single_choice(shape: Sequence[int], sizes: Sequence[int], starts: Leaves) -> int | None:
    """The axis of a lookup that picks one of a few entries along it, and all along the others."""
    axes = [axis for axis, (full, size) in enumerate(zip(shape, sizes, strict=True)) if size < full]
    return axes[0] if len(axes) == 1 and sizes[axes[0]] == 1 and shape[axes[0]] <= _CHOICES else None


def _in_lane(starts: Leaves, lane: Array) -> list[Array]:
    own = [
        lax.dynamic_index_in_dim(x.array, lane, keepdims=False, allow_negative_indices=False) if is_laned(x) else x
        for x in starts
    ]
    return [*own, cast(lane, jax.typeof(own[0]).dtype)]


def _dynamic_slice(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
    (x, *starts), sizes = operands, _out_shape(equation)
    if not any(map(is_laned, starts)):
        return [
            lax.dynamic_slice(
                x.array, [*starts, jnp.zeros_like(starts[0])], (*sizes, lanes), allow_negative_indices=False
            )
        ]
    axis = _single_choice(shape_of(x), sizes, starts)
    if not is_laned(x):
        return _by_vmap(equation, operands, lanes)
    if axis is None:  # As `vmap` would, but without transposing the whole array.
        axes, indices = tuple(range(len(sizes))), jnp.stack([widened(start, lanes) for start in starts], -1)
        numbers = lax.GatherDimensionNumbers(axes, (), axes, (len(sizes),), (0,))
        return [lax.gather(x.array, indices, numbers, (*sizes, 1), mode="clip")]
    index, (chosen, *others) = widened(starts[axis], lanes), _parts(x.array, [axis])
    for i, other in enumerate(others, 1):
        chosen = lax.select(jnp.broadcast_to(index >= i, other.shape), other, chosen)
    return [jnp.expand_dims(chosen, axis)]


def _dynamic_update_slice(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
    (x, update), starts = (widened(x, lanes) for x in operands[:2]), operands[2:]
    if not any(map(is_laned, starts)):
        return [lax.dynamic_update_slice(x, update, [*starts, jnp.zeros_like(starts[0])], allow_negative_indices=False)]
    axis = _single_choice(x.shape[:-1], update.shape[:-1], starts)
    if axis is not None:
        index = jnp.broadcast_to(jnp.clip(widened(starts[axis], lanes), 0, x.shape[axis] - 1), x.shape)
        return [
            lax.select(lax.broadcasted_iota(index.dtype, x.shape, axis) == index, jnp.broadcast_to(update, x.shape), x)
        ]

    def write(lane: Array, carry: tuple[Array]) -> tuple[Array]:
        own = lax.dynamic_index_in_dim(update, lane, x.ndim - 1, allow_negative_indices=False)
        return (lax.dynamic_update_slice(carry[0], own, _in_lane(starts, lane), allow_negative_indices=False),)

    return count(lanes, write, (x,))


def _scatter(combine: Callable[[Array, Array], Array]) -> Rule:
    def rule(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
        """A write to one place on a short axis, as `x.at[0].set(v)` makes, is a selection that XLA can fold."""
        shape, (axis, *others) = (
            _out_shape(equation),
            equation.params["dimension_numbers"].scatter_dims_to_operand_dims or (0, 0),
        )
        whole_row = shape_of(operands[1]) == (1,) and shape_of(operands[2]) == shape[:axis] + shape[axis + 1 :]
        if others or not whole_row or not _is_short(shape, [axis]):
            return _by_vmap(equation, operands, lanes)
        x, (index,), update = (widened(x, lanes) for x in operands)
        if equation.params["mode"] == lax.GatherScatterMode.CLIP:
            index = jnp.clip(index, 0, shape[axis] - 1)
        index = jnp.broadcast_to(index, update.shape)
        return [
            jnp.stack(
                [lax.select(index == i, combine(row, update), row) for i, row in enumerate(_parts(x, [axis]))], axis
            )
        ]

    return rule


def _power(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
    base, exponent = (widened(x, lanes) for x in operands)
    return [jnp.exp(exponent * jnp.log(base))]


def _bitcast(equation: JaxprEqn, operands: Leaves, lanes: int) -> Sequence[Array]:
    return (_elementwise if shape_of(operands[0]) == _out_shape(equation) else _by_vmap)(equation, operands, lanes)


_RULES: dict[str, Rule] = {
    **dict.fromkeys((*ELEMENTWISE, "odesolve_materialise", "stop_gradient"), _elementwise),
    **dict.fromkeys(("concatenate", "rev", "split", "stack", "unstack"), _on_leading_axes),
    "argmax": _argmax,
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "odesolve_power": _power,
    "pad": _pad,
    "reduce_and": _reduction(lax.bitwise_and),
    "reduce_max": _reduction(lax.max),
    "reduce_min": _reduction(lax.min),
    "reduce_or": _reduction(lax.bitwise_or),
    "reduce_sum": _reduction(lax.add),
    "reshape": _reshape,
    "scatter": _scatter(lambda _, new: new),
    "scatter-add": _scatter(jnp.add),
    "squeeze": _reshape,
    "transpose": _transpose,
}


def apply_in_lanes(equation: JaxprEqn, operands: Leaves, lanes: int) -> list[Laned]:
    """An equation without control flow, of whose operands at least one is `Laned`."""
    name = equation.primitive.name
    cost = sum(x.cost for x in operands if is_laned(x)) + (
        name in ELEMENTWISE or name.startswith(("reduce", "dot", "odesolve_power"))
    )
    outputs = _RULES.get(name, _by_vmap)(equation, operands, lanes)
    return [Laned(x, 0 if name == "odesolve_materialise" else cost) for x in outputs]
