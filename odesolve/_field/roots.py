"""Roots of a value that is held at zero, as in `sqrt(maximum(x, 0))`.

Where the floor holds, the root does not change. The chain rule has infinity times zero there, which is NaN.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from .._core.kinds import is_traced
from .._core.trees import stop_gradient
from .._core.types import Leaves, PyTree
from .._tracing.closure import Converted, closure_convert
from .._tracing.jaxprs import CONTINUOUS, apply_equation, inlining, walk
from .._tracing.jit import split_arrays

_ROOTS = frozenset({"cbrt", "pow", "sqrt"})
_FLOORS = frozenset({"clamp", "cond", "max", "min", "select_n"})


def flat_root(x: Array, root: Any = jnp.sqrt, is_steep: Any = True) -> Array:
    """`root(x)`, with no derivative at zero if it `is_steep` there."""
    with jax.named_scope(CONTINUOUS):
        is_flat = (x == 0) & is_steep
        return jnp.where(is_flat, stop_gradient(root(x)), root(jnp.where(is_flat, jnp.ones_like(x), x)))


def _flattened(equation: JaxprEqn, operands: Leaves) -> Array:
    base, *others = operands
    is_steep = lax.lt(others[0], lax.full_like(others[0], 1)) if others else True
    return flat_root(jnp.asarray(base), lambda x: apply_equation(equation, [x, *others])[0], is_steep)


def has_floored_roots(function: Converted) -> bool:
    """Whether it may have one."""
    names = {equation.primitive.name for equation in walk(function.jaxpr.eqns)}
    return bool(names & _ROOTS and names & _FLOORS)


def with_flat_roots(function: Converted, constants: Leaves) -> tuple[Converted, Leaves]:
    """Each root whose operand comes from a floor."""
    if not has_floored_roots(function):
        return function, constants
    floored: dict[int, Any] = {}  # By identity. It keeps the values, so that none is taken for another.

    def apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
        name, is_floored = equation.primitive.name, any(id(x) in floored for x in operands)
        if name in _ROOTS and id(operands[0]) in floored and not jnp.iscomplexobj(operands[0]):
            outputs: Sequence[Any] = [_flattened(equation, operands)]
        else:
            outputs = apply_equation(equation, operands)
        if is_floored or any(x.primitive.name in _FLOORS for x in walk([equation])):
            floored.update({id(x): x for x in outputs})
        return outputs

    return closure_convert(lambda *args: function.with_rule(inlining(apply), constants, *args), *function.in_avals)


def traced_call(fn: Any, *args: PyTree) -> tuple[Converted, Leaves, Any]:
    """`fn(*args)` as a function that gives the traced leaves of the result, its constants, and the rest of that."""
    skeletons = []

    def arrays() -> Leaves:
        leaves, skeleton = split_arrays(fn(*args), is_traced)
        skeletons.append(skeleton)
        return leaves

    return *closure_convert(arrays), skeletons[0]


def call_with_flat_roots(fn: Any, *args: PyTree) -> PyTree:
    converted, constants, skeleton = traced_call(fn, *args)
    converted, constants = with_flat_roots(converted, constants)
    return skeleton.fill(converted(constants))
