"""Running one member's program for a whole batch: on all cores, and in SIMD lanes if it is small."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from .._core.trees import read_row
from .._core.types import Leaves
from .._tracing.jaxprs import opened
from .call import call_workers
from .graph import require_no_effects
from .translate import INLINED, Piece, instructions
from .workers import NOBODY, Rows, claim, count_lanes, put

# What it costs to move one number of every lane between memory and registers, in instructions.
_GATHER_COST = 40


def _plain(aval: Any) -> Any:
    """Without its sharding, which means nothing inside a kernel."""
    return jax.core.ShapedArray(aval.shape, aval.dtype)


_inline_p = Primitive("odesolve_inline")
_inline_p.multiple_results = True
_inline_p.def_abstract_eval(lambda *_, piece: [_plain(x.aval) for x in opened(piece)[0].outvars])
INLINED[_inline_p.name] = lambda equation: equation.params["piece"]


def _inline(piece: Any, *operands: Any) -> Leaves:
    """Call a jaxpr without tracing it again."""
    return _inline_p.bind(*operands, piece=piece)


@dataclass(frozen=True)
class Members:
    """A batch with axes of this `shape`. Each operand leads with those of them that it is flagged for."""

    shape: tuple[int, ...]
    flags: Sequence[Sequence[bool]]

    def operands_of(self, arrays: Sequence[Array], number: Array) -> Leaves:
        positions: list[Array] = []
        for size in (np.int32(x) for x in self.shape[:0:-1]):
            number, positions = lax.div(number, size), [lax.rem(number, size), *positions]
        own = list(arrays)
        for axis, position in enumerate([number, *positions]):
            own = [read_row(x, position) if flags[axis] else x for x, flags in zip(own, self.flags, strict=True)]
        return own


@dataclass(frozen=True)
class _Worker:
    closed: Any
    total: int
    lanes: int
    operands_of: Callable[[Array], Leaves]
    rows: Rows

    def _is_anyone_left(self, state: tuple[Any, ...]) -> Array:
        return count_lanes(state[0] < self.total) > 0

    def _operands(self, place: Array) -> Leaves:
        """A lane with no member repeats the last."""
        return [place < self.total, *self.operands_of(jnp.minimum(place, np.int32(self.total - 1)))]

    def in_chunks(self) -> Array:
        """Lanes begin and end together."""

        def serve(state: tuple[Array]) -> tuple[Array]:
            (place,) = state
            return (claim(put(place < self.total, place, _inline(self.closed, *self._operands(place)), self.rows)),)

        return lax.while_loop(self._is_anyone_left, serve, (claim(jnp.array(True)),))[0]

    def refilling(self, position: int) -> Array:
        """The loop at `position` pauses for new members, once idle lanes have wasted as much as that costs."""
        jaxpr, constants = opened(self.closed)
        loop: Any = jaxpr.eqns[position]
        others = [x for i, x in enumerate(jaxpr.eqns) if i != position]
        before = Piece(jaxpr.invars, jaxpr.eqns[:position], loop.invars, jaxpr.constvars, constants)
        after = Piece([*jaxpr.invars, *loop.outvars], others, jaxpr.outvars, jaxpr.constvars, constants)
        params, moved = loop.params, sum(x.aval.size for x in loop.outvars)
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        steps = _GATHER_COST * moved / max(instructions(params["body_jaxpr"], 1), 1)
        allowance = np.int32(min(self.lanes * steps, 2**30) + 1)

        def serve(state: tuple[Array, Array, Leaves]) -> tuple[Array, Array, Leaves]:
            place, is_new, carry = state
            is_member, operands = place < self.total, self._operands(place)
            inputs, present = _inline(before, *operands), count_lanes(is_member)

            def is_running(carry: Leaves) -> Array:
                return is_member & _inline(params["cond_jaxpr"], *inputs[:first], *carry)[0]

            def step(pair: tuple[Leaves, Array]) -> tuple[Leaves, Array]:
                idle = present - count_lanes(jnp.array(True))
                return _inline(params["body_jaxpr"], *inputs[first:second], *pair[0]), pair[1] + idle

            start = lax.cond(is_new, lambda: inputs[second:], lambda: carry), jnp.int32(0)
            carry, _ = lax.while_loop(lambda pair: is_running(pair[0]) & (pair[1] < allowance), step, start)
            is_done = put(is_member & ~is_running(carry), place, _inline(after, *operands, *carry), self.rows)
            return jnp.where(is_done, claim(is_done), place), is_done, carry

        nothing = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in loop.outvars]
        return lax.while_loop(self._is_anyone_left, serve, (claim(jnp.array(True)), jnp.array(True), nothing))[0]


def call_members(
    closed: Any,
    operands: Leaves,
    members: Members,
    lanes: int,
    refills: bool,
    rows: Rows = Rows(),
    numbers: Array | None = None,
) -> Leaves:
    """The outputs of one member's jaxpr, with a row for each member, or for each of those with these `numbers`.

    Before the operands, the jaxpr takes whether its lane has a member.
    With `refills`, a lane that has finished the jaxpr's only loop takes a new member. The jaxpr must then not count
    lanes.
    """
    require_no_effects(closed)
    total = math.prod(members.shape) if numbers is None else len(numbers)
    assert 0 < total < NOBODY
    loops = [i for i, x in enumerate(closed.jaxpr.eqns) if x.primitive.name == "while"]

    def work(numbers: Array | None, *arrays: Array) -> Array:
        def operands_of(place: Array) -> Leaves:
            return members.operands_of(arrays, place if numbers is None else read_row(numbers, place))

        worker = _Worker(closed, total, lanes, operands_of, rows)
        return worker.refilling(*loops) if refills and len(loops) == 1 and 1 < lanes < total else worker.in_chunks()

    with jax.disable_jit(False):
        program = jax.make_jaxpr(work)(*jax.tree.map(lambda x: _plain(jax.typeof(x)), (numbers, *operands)))
    groups, outputs = math.ceil(total / lanes), itertools.zip_longest(closed.out_avals, rows.pooled)
    avals = [jax.core.ShapedArray((groups if is_pooled else total, *x.shape), x.dtype) for x, is_pooled in outputs]
    return call_workers(program, jax.tree.leaves((numbers, operands)), avals, lanes, groups)
