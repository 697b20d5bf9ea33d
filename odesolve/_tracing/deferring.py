"""Taking the checks of `raise_if` out of a jaxpr, so that they can be made after it has run."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from .._core.avals import vary, varying_axes
from .._core.raising import Describe, raise_p
from .._core.types import Leaves
from .jaxprs import apply_equation, inlining, interpret


def _raises(equation: JaxprEqn) -> bool:
    return equation.primitive is raise_p and not equation.params["warns"]


def deferring_errors(jaxpr: Jaxpr) -> tuple[Callable[[Leaves], tuple[Leaves, list[Leaves]]], tuple[Describe, ...]]:
    """A function that runs `jaxpr` and also returns the flag and details of each check, and the checks' messages.

    Checks within a loop or a branch stay where they are.
    """

    def describers(jaxpr: Jaxpr) -> Iterator[Describe]:
        for equation in jaxpr.eqns:
            if _raises(equation):
                yield equation.params["describe"]
            elif equation.primitive.name == "jit":
                yield from describers(equation.params["jaxpr"].jaxpr)

    def run(operands: Leaves) -> tuple[Leaves, list[Leaves]]:
        checks = []

        def apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
            if not _raises(equation):
                return apply_equation(equation, operands)
            checks.append([jnp.asarray(x) for x in operands])
            return [vary(jnp.array(False), varying_axes(operands[0]))]

        return interpret(jaxpr, operands, inlining(apply)), checks

    return run, tuple(describers(jaxpr))
