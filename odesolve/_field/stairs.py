"""The operations that jump, each as a staircase: an integer level that rises with a continuous position."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from .._core.trees import cast
from .._core.types import Leaves
from .._tracing.jaxprs import apply_equation, opened, walk

_JAX = jax.__path__[0]


class Stairs(abc.ABC):
    """Level k lies between `edge(k)` and `edge(k + 1)`. Levels are floats, and a position of NaN has the level NaN."""

    fixed: tuple[int, ...] = ()  # The operands that place the edges.
    has_one_edge = False

    def position(self, *operands: Array) -> Array:
        return operands[0]

    @abc.abstractmethod
    def level(self, x: Array, operands: Leaves) -> Array: ...

    @abc.abstractmethod
    def edge(self, k: Array, operands: Leaves) -> Array: ...

    def value(self, k: Array, operands: Leaves) -> Array:
        """The operation's result on level `k`, continued smoothly beyond its edges."""
        return k


@dataclass(frozen=True)
class Comparison(Stairs):
    """Level 1 is where the first operand is the larger."""

    ties_rise: bool
    has_one_edge = True

    def position(self, *operands: Array) -> Array:
        return operands[0] - operands[1]

    def level(self, x: Array, operands: Leaves) -> Array:
        return jnp.where(x == x, cast(x >= 0 if self.ties_rise else x > 0, x.dtype), np.nan)

    def edge(self, k: Array, operands: Leaves) -> Array:
        return cast(jnp.where(k == 1, 0, jnp.where(k > 1, np.inf, -np.inf)), k.dtype)


class Sign(Stairs):
    has_one_edge = True

    def level(self, x: Array, operands: Leaves) -> Array:
        return jnp.sign(x)

    def edge(self, k: Array, operands: Leaves) -> Array:
        return cast(jnp.where(k < 0, -np.inf, jnp.where(k > 1, np.inf, 0)), k.dtype)


@dataclass(frozen=True)
class Rounding(Stairs):
    rounded: Callable[[Array], Array]
    lag: tuple[float, float]  # How far the edge of a level lies below it: up to level 0, and above.

    def level(self, x: Array, operands: Leaves) -> Array:
        return self.rounded(x)

    def edge(self, k: Array, operands: Leaves) -> Array:
        return k - cast(jnp.where(k > 0, *self.lag[::-1]), k.dtype)


@dataclass(frozen=True)
class Division(Stairs):
    """The level is the whole quotient."""

    truncates: bool
    gives_remainder: bool
    fixed = (1,)

    def position(self, *operands: Array) -> Array:
        return jnp.where(operands[1] < 0, -operands[0], operands[0])

    def level(self, x: Array, operands: Leaves) -> Array:
        divisor = abs(cast(operands[1], x.dtype))
        return jnp.round((x - (jnp.fmod if self.truncates else jnp.remainder)(x, divisor)) / divisor)

    def edge(self, k: Array, operands: Leaves) -> Array:
        return (jnp.where(k > 0, k, k - 1) if self.truncates else k) * abs(cast(operands[1], k.dtype))

    def value(self, k: Array, operands: Leaves) -> Array:
        return cast(operands[0], k.dtype) - k * cast(operands[1], k.dtype) if self.gives_remainder else k


@dataclass(frozen=True, eq=False)
class Search(Stairs):
    """`jnp.searchsorted`."""

    equation: JaxprEqn
    fixed = (0,)

    def position(self, *operands: Array) -> Array:
        return operands[1]

    def level(self, x: Array, operands: Leaves) -> Array:
        # A float beside a knot might round onto it in a narrower dtype, and so on to the wrong side.
        if x.dtype != jnp.result_type(operands[1]):
            return cast(jnp.searchsorted(cast(operands[0], x.dtype), x, "right"), x.dtype)
        return cast(apply_equation(self.equation, [operands[0], x])[0], x.dtype)

    def edge(self, k: Array, operands: Leaves) -> Array:
        knots = jnp.asarray(operands[0])
        knot = cast(knots[jnp.clip(cast(k, np.int32) - 1, 0, len(knots) - 1)], k.dtype)
        return jnp.where(k < 1, -np.inf, jnp.where(k > len(knots), np.inf, knot))


_PRIMITIVES: dict[str, Stairs] = {
    "gt": Comparison(False),
    "le": Comparison(False),
    "ge": Comparison(True),
    "lt": Comparison(True),
    "sign": Sign(),
    "floor": Rounding(jnp.floor, (0, 0)),
    "ceil": Rounding(jnp.ceil, (1, 1)),
    "round": Rounding(jnp.round, (0.5, 0.5)),
    "rem": Division(True, True),
}
_TRUNCATION = Rounding(jnp.trunc, (1, 0))
_FUNCTIONS: dict[str | None, Stairs] = {"remainder": Division(False, True), "floor_divide": Division(False, False)}


def library_function(equation: JaxprEqn) -> str | None:
    """The name of the jitted function that `equation` calls, if that is one of JAX's own."""
    if equation.primitive.name != "jit":
        return None
    source = opened(equation.params["jaxpr"])[0].debug_info.func_src_info or ""
    return equation.params["name"] if _JAX in source else None


def is_real(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)


def stairs_of(equation: JaxprEqn) -> Stairs | None:
    name, function, operands = equation.primitive.name, library_function(equation), equation.invars
    if not (any(map(is_real, operands)) and len(equation.outvars) == 1 and equation.outvars[0].aval.size):  # type: ignore[attr-defined]
        return None
    if name == "convert_element_type" and jnp.issubdtype(equation.params["new_dtype"], jnp.integer):
        return _TRUNCATION
    if name == "round" and equation.params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO:
        return Rounding(lax.round, (0.5, 0.5))
    if function == "searchsorted" and len(operands) == 2 and operands[0].aval.size:  # type: ignore[attr-defined]
        return Search(equation) if operands[0].aval.ndim == 1 else None  # type: ignore[attr-defined]
    if function in _FUNCTIONS:  # The parts into which a derivative cuts a function keep its name.
        has_division = any(x.primitive.name == "rem" for x in walk([equation]))
        return _FUNCTIONS[function] if len(operands) == 2 and has_division and is_real(equation.outvars[0]) else None
    return _PRIMITIVES.get(name)


def held_value(equation: JaxprEqn, stairs: Stairs, k: Array, operands: Leaves) -> Array:
    """What `equation` gives on level `k`."""
    if isinstance(stairs, Comparison):
        return k == int(equation.primitive.name in ("gt", "ge"))
    return cast(stairs.value(k, operands), equation.outvars[0].aval.dtype)  # type: ignore[attr-defined]
