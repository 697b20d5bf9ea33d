"""A loop's program with less control flow, for a GPU or a TPU.

There each turn of a loop launches kernels, copies some of its carry, and waits for the host to read its condition. All
that costs more than the arithmetic of a small system. So a light loop that runs at most once becomes a selection, and
one that runs a few times is written out.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from .._core.trees import planned
from .._core.types import Leaves
from .._tracing.jaxprs import apply_equation, called, callee, opened, solver_of, with_params
from .._tracing.primitives import CALLS, ELEMENTWISE, IDENTITIES, MOVING, REDUCTIONS, SUMS
from .survey import multiplications

_OTHERS = "argmax", "argmin", "bitcast_convert_type", "dot_general", "iota", "odesolve_seeds", "reduce_and", "reduce_or"
# These end, and have no effect, whatever they are given.
_HARMLESS = ELEMENTWISE.union(IDENTITIES, MOVING, REDUCTIONS, SUMS, _OTHERS)
# An operation on so many numbers takes about as long as its launch.
_MOST_NUMBERS = 2**21
# In a batch of so many, some member nearly always wants what each seldom does.
_FEWEST_MEMBERS = 32
# Otherwise only a body of up to so many operations, which fuse into few kernels, is run whether or not it is wanted.
_MOST_OPERATIONS = 64
_MOST_TURNS = 6


def _maker(atom: Any, jaxpr: Jaxpr) -> JaxprEqn | None:
    return next((x for x in jaxpr.eqns if any(atom is y for y in x.outvars)), None)


def _is_false(atom: Any, jaxpr: Jaxpr) -> bool:
    if (maker := _maker(atom, jaxpr)) is None:
        return isinstance(atom, Literal) and not np.any(atom.val)
    return maker.primitive.name in ("broadcast_in_dim", "convert_element_type") and _is_false(maker.invars[0], jaxpr)


class _While:
    def __init__(self, loop: JaxprEqn) -> None:
        (self.test, _), (self.body, _) = (opened(loop.params[x]) for x in ("cond_jaxpr", "body_jaxpr"))
        tested, read = loop.params["cond_nconsts"], loop.params["body_nconsts"]
        # The first part of the carry: before the loop, in its condition, and in its body.
        self.first = loop.invars[tested + read], self.test.invars[tested], self.body.invars[read]

    @property
    def runs_at_most_once(self) -> bool:
        """As that of `when` does."""
        return self.test.outvars[0] is self.first[1] and _is_false(self.body.outvars[0], self.body)

    @property
    def turns(self) -> float:
        """If it counts from 0 to a known end, as that of `count` does. Otherwise they are infinite."""
        test, step = _maker(self.test.outvars[0], self.test), _maker(self.body.outvars[0], self.body)
        if not (test and step and (test.primitive, step.primitive) == (lax.lt_p, lax.add_p)):
            return math.inf
        numbers = [x.val for x in (self.first[0], step.invars[1], test.invars[1]) if isinstance(x, Literal)]
        is_counter = test.invars[0] is self.first[1] and step.invars[0] is self.first[2]
        return numbers[2] if is_counter and len(numbers) == 3 and numbers[:2] == [0, 1] else math.inf


def _is_light(equation: JaxprEqn) -> bool:
    sizes = [multiplications(equation), *(x.aval.size for x in equation.outvars)]  # type: ignore[attr-defined]
    return equation.primitive.name in _HARMLESS and max(map(planned, sizes)) <= _MOST_NUMBERS


def _straight(closed: Any) -> Any:
    return jax.make_jaxpr(lambda *operands: called(closed, operands, _apply))(*closed.in_avals)


def _selected(wanted: Any, new: Any, old: Any) -> Any:
    """`vmap` leaves a flag for each member, whose axes lead every part of the carry."""
    return lax.select(lax.broadcast_in_dim(wanted, np.shape(old), range(np.ndim(wanted))), new, old)


def _while(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    loop, body, first = _While(equation), _straight(equation.params["body_jaxpr"]), equation.params["cond_nconsts"]
    constants, carry = operands[first : -len(equation.outvars)], operands[-len(equation.outvars) :]
    is_light = all(map(_is_light, body.eqns))
    is_worthwhile = planned(np.size(carry[0])) >= _FEWEST_MEMBERS or len(body.eqns) <= _MOST_OPERATIONS
    if is_light and is_worthwhile and loop.runs_at_most_once:
        new = called(body, [*constants, *carry], apply_equation)
        return [_selected(carry[0], *pair) for pair in zip(new, carry, strict=True)]
    if is_light and loop.turns <= _MOST_TURNS:
        for _ in range(math.ceil(loop.turns)):
            carry = called(body, [*constants, *carry], apply_equation)
        return carry
    return apply_equation(with_params(equation, body_jaxpr=body), operands)


def _apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params
    if name in CALLS:
        return called(callee(equation), operands, _apply)
    if name == "custom_linear_solve":
        return called(*solver_of(equation, operands), _apply)
    if name == "while" and equation.outvars:
        return _while(equation, operands)
    if name == "scan":
        equation = with_params(equation, jaxpr=_straight(params["jaxpr"]))
    if name == "cond":
        equation = with_params(equation, branches=tuple(map(_straight, params["branches"])))
    return apply_equation(equation, operands)


def straightened(fn: Callable[..., Leaves], *operands: Any) -> Leaves:
    """`fn(*operands)`, which is not to be differentiated."""
    return called(jax.make_jaxpr(fn)(*operands), operands, _apply)
