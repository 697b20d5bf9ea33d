"""Noticing that a solve in float32 has left that range, as one that was written for float64 may.

An overflow can vanish again: a force over the cube of a distance becomes zero. Often that is right, as in a sigmoid. So
the field is compared with one in which each overflow and underflow is held at the edge of the range.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ..._core.trees import cast, stop_gradient
from ..._core.types import Leaves
from ..._numpy.form import Function
from ..._tracing.closure import closure_convert
from ..._tracing.jaxprs import apply_equation, called, inlining
from ..arguments import Arguments

_SINGLE = np.finfo(np.float32)
_TINY, _HUGE = float(_SINGLE.tiny), float(_SINGLE.max)
# These give zero or infinity, from operands that are neither, only by leaving the range.
_SCALING = frozenset({"div", "exp", "integer_pow", "mul", "pow", "square"})
_SUMMING = frozenset({"cosh", "dot_general", "expm1", "reduce_prod", "sinh"})
_ROWS = 8  # So many of the saved rows are looked at, beside the start.


def held_in_range(x: np.ndarray) -> np.ndarray:
    size = abs(x)
    return np.where((size > 0) & (size < np.inf), np.sign(x) * np.clip(size, _TINY, _HUGE), x)


def _holding(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    name = equation.primitive.name
    if name == "cond":
        branches = [lambda x=x: called(x, operands[1:], inlining(_holding)) for x in equation.params["branches"]]
        return lax.switch(operands[0], branches)
    outputs = apply_equation(equation, operands)
    if name not in _SCALING | _SUMMING or (value := outputs[0]).dtype != np.float32:
        return outputs
    if name in _SUMMING:
        return [jnp.clip(value, -_HUGE, _HUGE)]
    is_regular = jnp.all(jnp.array(jnp.broadcast_arrays(*[(x != 0) & jnp.isfinite(x) for x in operands])), 0)
    return [jnp.where(is_regular, jnp.copysign(jnp.clip(abs(value), _TINY, _HUGE), value), value)]


def leaves_range(field: Function, held_numbers: Array, given: Arguments, ts: Array, ys: Array) -> Array:
    """Whether that would change the solution by its tolerance, at the start or at some of the rows that it reached."""
    field, (t0, t1, y0, rtol, atol), ts, ys = stop_gradient((field, (*given[:3], given.rtol, given.atol), ts, ys))
    rows = np.unique(np.linspace(0, len(ts) - 1, min(len(ts), _ROWS)).astype(int))
    ts, ys = jnp.append(t0, ts[rows]), jnp.concatenate([y0[None], ys[rows]])
    converted, constants = closure_convert(
        lambda x, t, y: field._replace(numbers=x).bound()(t, y), field.numbers, t0, y0
    )
    span = jnp.where(abs(t1) < np.inf, abs(t1 - t0), 1)

    def differs(point: tuple[Array, Array]) -> Array:
        plain = converted(constants, cast(field.numbers, np.float32), *point)
        held = converted.with_rule(inlining(_holding), constants, held_numbers, *point)
        is_close = (held == plain) | (abs(held - plain) * span <= atol + rtol * (abs(point[1]) + abs(plain) * span))
        return jnp.isfinite(point[0]) & jnp.any(~is_close & (held == held))

    return jnp.any(jax.lax.map(differs, (ts, ys)))
