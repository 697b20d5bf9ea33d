"""How often each loop and branch of a program runs, under names that also show in the program compiled for a GPU."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from odesolve._loop.lowering import on_accelerator
from odesolve._loop.op import loop_p
from odesolve._tracing.jaxprs import apply_equation, called, callee, solver_of, with_params
from odesolve._tracing.primitives import CALLS

Turns = collections.Counter[tuple[int, int]]
"""By the number of a loop or a branching, and that of its body or branch."""


class _Marker:
    """It runs a jaxpr with each operation in a scope of its own. With `turns`, their bodies count there."""

    def __init__(self, turns: Turns | None) -> None:
        self._turns, self._sites = turns, itertools.count()

    def _marked(self, closed: Any, key: tuple[int, int] | None = None) -> Any:
        def run(*operands: Any) -> Sequence[Any]:
            if key is not None and self._turns is not None:
                jax.debug.callback(functools.partial(self._turns.update, [key]))
            return called(closed, operands, self)

        return jax.make_jaxpr(run)(*closed.in_avals)

    def __call__(self, equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
        primitive, params = equation.primitive, equation.params
        if primitive is loop_p:
            return called(jax.make_jaxpr(functools.partial(on_accelerator, **params))(*operands), operands, self)
        if primitive.name in CALLS:
            return called(callee(equation), operands, self)
        if primitive is lax.linear_solve_p:
            return called(*solver_of(equation, operands), self)
        site = next(self._sites)
        if primitive is lax.scan_p:
            equation = with_params(equation, jaxpr=self._marked(params["jaxpr"]))
        if primitive is lax.while_p:
            equation = with_params(equation, body_jaxpr=self._marked(params["body_jaxpr"], (site, 0)))
        if primitive is lax.cond_p:
            branches = tuple(self._marked(x, (site, i)) for i, x in enumerate(params["branches"]))
            equation = with_params(equation, branches=branches)
        with jax.named_scope(f"site{site}"):
            return apply_equation(equation, list(operands))


def marked(closed: Any) -> Callable[..., Any]:
    return lambda *operands: called(closed, operands, _Marker(None))


def turns_of(closed: Any, *operands: Any) -> Turns:
    """By running it on the CPU."""
    turns: Turns = collections.Counter()
    jax.block_until_ready(jax.jit(lambda *x: called(closed, x, _Marker(turns)))(*operands))
    jax.effects_barrier()
    return turns
