"""The time derivative of a constraint, in a form whose jumps the search for switches can see.

A constraint with a kink has a derivative that jumps. JAX's own derivative would hide that jump: inside `jnp.interp`,
which is known to be continuous, or behind the test for equality that it makes of `jnp.maximum`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from .._core.trees import pick, put
from .._core.types import Leaves
from .._field.stairs import Division, stairs_of
from .._tracing.closure import closure_convert
from .._tracing.jaxprs import apply_equation, called, callee, interpret
from .._tracing.primitives import PLAIN_CALLS


class _Moving(NamedTuple):
    value: Array
    rate: Array


def with_rate(fn: Callable[[Array, Array], Array], t: Array, u: Array, slope: Array) -> tuple[Array, Array]:
    """`fn(t, u)`, and its derivative in time while `u` has this `slope`."""
    function, constants = closure_convert(fn, t, u, hoist=False)
    (result,) = interpret(function.jaxpr, [*constants, _Moving(t, jnp.ones_like(t)), _Moving(u, slope)], _apply)
    return _value(result), _rate(result)


def _value(x: Any) -> Any:
    return x.value if isinstance(x, _Moving) else x


def _rate(x: Any) -> Array:
    return x.rate if isinstance(x, _Moving) else jnp.zeros_like(x)


def _apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    name, values, stairs = equation.primitive.name, list(map(_value, operands)), stairs_of(equation)
    moving = [isinstance(x, _Moving) for x in operands]
    inexact = [jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in equation.outvars]  # type: ignore[attr-defined]
    if name in PLAIN_CALLS and stairs is None:
        return called(callee(equation), operands, _apply)
    if isinstance(stairs, Division) and stairs.gives_remainder and moving == [True, False]:
        (value,) = apply_equation(equation, values)
        return [_Moving(value, jnp.broadcast_to(operands[0].rate, value.shape).astype(value.dtype))]
    if not (any(moving) and any(inexact)) or (stairs is not None and not isinstance(stairs, Division)):
        return apply_equation(equation, values)
    if name in ("max", "min"):
        return [_extreme(name == "max", *operands)]
    if name == "clamp":
        return [_extreme(False, _extreme(True, operands[1], operands[0]), operands[2])]

    def of_moving(*chosen: Array) -> Leaves:
        return list(apply_equation(equation, put(values, moving, chosen)))

    rates = [x.rate for x in operands if isinstance(x, _Moving)]
    results = zip(*jax.jvp(of_moving, pick(values, moving), rates), inexact, strict=True)
    return [_Moving(value, rate) if flag else value for value, rate, flag in results]


def _extreme(is_largest: bool, a: Any, b: Any) -> _Moving:
    takes_first = _value(a) > _value(b) if is_largest else _value(a) < _value(b)
    return _Moving(jnp.where(takes_first, _value(a), _value(b)), jnp.where(takes_first, _rate(a), _rate(b)))
