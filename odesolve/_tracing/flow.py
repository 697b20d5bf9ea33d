"""Control flow within a step. Its carries also type-check inside `jax.shard_map`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._core.avals import in_shard_map, vary, varying_axes, zeros_of
from .._core.kinds import is_traced
from .._core.trees import stop_gradient
from .._core.types import PyTree, Scalar
from .closure import closure_convert, with_invariants_hoisted

Carry = TypeVar("Carry")


def repeat(cond: Callable[[Carry], Scalar], body: Callable[[Carry], Carry], init: Carry) -> Carry:
    """`lax.while_loop`. Some leaf of `init` must vary over every mesh axis that the body's results do."""
    axes = varying_axes(init)
    return lax.while_loop(lambda carry: cond(carry), lambda carry: vary(body(carry), axes), vary(init, axes))


def count(length: int, body: Callable[[Scalar, Carry], Carry], init: Carry) -> Carry:
    """Fold `body(i, carry)` over `range(length)`, in a loop that reverse mode cannot differentiate."""
    return repeat(lambda c: c[0] < length, lambda c: (c[0] + 1, body(*c)), (jnp.int32(0), init))[1]


def fold(body: Callable[[Carry, PyTree], Carry], init: Carry, rows: PyTree) -> Carry:
    """Fold `body(carry, row)` over the leading axis of `rows`, differentiably."""
    axes = varying_axes((init, rows))
    return lax.scan(lambda carry, row: (vary(body(carry, row), axes), None), vary(init, axes), rows)[0]


def when(wanted: Scalar, update: Callable[[Carry], Carry], value: Carry) -> Carry:
    """`update(value)` if `wanted`, and otherwise `value`. It is not for differentiated code.

    As a loop of at most one pass it does not copy `value`, and a batch skips it unless some member wants it.
    `lax.cond` would do neither.
    """
    if isinstance(wanted, bool):
        return update(value) if wanted else value
    return repeat(lambda carry: carry[0], lambda carry: (jnp.array(False), update(carry[1])), (wanted, value))[1]


def switch(index: Scalar, branches: Sequence[Callable[[], PyTree]]) -> PyTree:
    """`lax.switch`, or `lax.cond` for a boolean."""
    if in_shard_map():
        # Under `vmap`, JAX makes every operand of a branch varying, and then fails on any that the branch casts itself.
        hoisted = [with_invariants_hoisted(fn) for fn in branches]
        axes = varying_axes((index, [x.args for x in hoisted]))
        branches = [lambda fn=fn: vary(fn(), axes) for fn in hoisted]
    return lax.cond(index, *branches[::-1]) if jnp.result_type(index) == np.bool_ else lax.switch(index, branches)


def branch(predicate: Scalar, on_true: Callable[[], PyTree], on_false: Callable[[], PyTree]) -> PyTree:
    """`lax.cond`, without compiling anything when the predicate is already known."""
    if is_traced(predicate):
        return switch(predicate, [on_false, on_true])
    return on_true() if predicate else on_false()


def zeros_unless(wanted: Scalar, fn: Callable[[], PyTree]) -> PyTree:
    """`fn()` or zeros like it, differentiably."""
    converted, constants = closure_convert(fn)
    return branch(wanted, lambda: converted(constants), lambda: zeros_of(converted.out_avals))


def frozen(fn: Callable[[], Any]) -> Any:
    """`fn()`, with no derivative taken of it or of anything inside it."""
    converted, constants = closure_convert(fn)
    return converted(stop_gradient(constants))
