"""Visiting the steps of a run in reverse, recomputing those that the tape does not hold.

The checkpoints form a stack. Gaps are refilled on the binomial schedule of Griewank and Walther,
"Algorithm 799: revolve", ACM TOMS 26 (2000), using the slots that the sweep has freed so far.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from .._core.trees import read_row, select, write_row
from .._core.types import PyTree, Scalar
from .._tracing.flow import when
from .batch import Batch
from .forward import advance
from .program import Decision, Operands, Program
from .tape import Plan, Tape, load, read_control, read_decision, read_state, slot_of, store

Visit = Callable[[PyTree, Decision, Any], Any]


def visit_backwards(
    program: Program, plan: Plan, members: Batch, operands: Operands, tape: Tape, visit: Visit, init: Any
) -> Any:
    """Fold `visit(state, decision, carry)` over the steps that moved, from the last to the first."""
    if not plan.complete:
        return _Revolve(program, plan, members, operands, tape.past).sweep(tape._replace(past=None), visit, init)

    def previous(carry: tuple[Scalar, Any]) -> tuple[Scalar, Any]:
        position = carry[0] - 1
        return position, visit(*load(program, plan, tape, position, position), carry[1])

    return program.loop(lambda carry: carry[0] > 0, previous, (tape.count, init))[1]


class _Stack(NamedTuple):
    tape: Tape
    positions: Scalar  # The step whose starting state each level holds.
    top: Scalar
    end: Scalar  # The steps before this one are still to be visited.


class _Refill(NamedTuple):
    stack: _Stack  # Its top level takes each step in turn, until the one at `mark` stays there.
    level: Scalar
    mark: Scalar
    position: Scalar
    state: PyTree
    control: PyTree


@dataclass(frozen=True)
class _Revolve:
    program: Program
    plan: Plan
    members: Batch
    operands: Operands
    past: PyTree  # A loop that has one also has a log.

    @property
    def _decides_again(self) -> bool:
        return self.plan.log is None and self.program.decides

    def sweep(self, tape: Tape, visit: Visit, init: Any) -> Any:
        def previous(carry: tuple[_Stack, Any]) -> tuple[_Stack, Any]:
            stack = when(self._has_gap(carry[0]) if self.plan.is_heavy else True, self._refill, carry[0])
            position = stack.end - 1
            state, decision = load(self.program, self.plan, stack.tape, self._slot(stack, stack.top), position)
            return stack._replace(top=stack.top - 1, end=position), visit(state, decision, carry[1])

        return self.program.loop(lambda carry: carry[0].end > 0, previous, (self._initial_stack(tape), init))[1]

    def _initial_stack(self, tape: Tape) -> _Stack:
        positions = jnp.arange(self.plan.slots + 1, dtype=tape.count.dtype) * tape.stride
        top, end = lax.div(tape.count - 1, tape.stride), tape.count
        if self._decides_again:
            # The gaps will be decided again, by code that is fused otherwise and may flip a close call.
            # So start over from the first state, and let that one piece of code make every decision.
            thinned = tape.stride > 1
            top, end = jnp.where(thinned, 0, top), jnp.where(thinned, jnp.iinfo(end.dtype).max, end)
        return _Stack(tape, positions, top, end)

    def _slot(self, stack: _Stack, level: Scalar) -> Scalar:
        return jnp.where(level < self.plan.slots, slot_of(self.plan, level * stack.tape.stride), self.plan.scratch)

    def _has_gap(self, stack: _Stack) -> Scalar:
        return read_row(stack.positions, stack.top) < stack.end - 1

    def _refill(self, stack: _Stack) -> _Stack:
        """Run on from the top checkpoint, so that the top level holds the last step not yet visited."""
        slot, start = self._slot(stack, stack.top), read_row(stack.positions, stack.top)
        state, control = read_state(self.program, stack.tape, slot), read_control(self.program, stack.tape, slot)
        has_gap = self._has_gap(stack)

        def unfinished(refill: _Refill) -> Scalar:
            more = has_gap & (refill.position < stack.end)
            if self._decides_again:
                more &= self.members.any(self.program.cond(self.operands.fixed, refill.state, refill.control))
            return more

        first = _Refill(stack, stack.top, start, start, state, control)
        last = self.program.loop(unfinished, self._refill_step, first)
        return last.stack._replace(end=jnp.where(has_gap, last.position, stack.end))

    def _refill_step(self, refill: _Refill) -> _Refill:
        stack, level, mark, position = refill[:4]
        state, control, decision, moved = self._take_step(refill)
        reached = moved & (position == mark) & (level < self.plan.slots)
        free = self.plan.slots - 1 - level
        remaining = jnp.where(reached & (free > 0), jnp.minimum(stack.end, stack.tape.count) - position, 0)
        mark = jnp.where(reached, position + self._gap(remaining, free), mark)

        slot = jnp.where(moved, self._slot(stack, level), self.plan.scratch + 1)
        is_start = reached & ((mark > position + 1) | (free == 0))
        tape = store(self.plan, stack.tape, slot, refill.state, refill.control, decision, is_start)
        positions = write_row(stack.positions, jnp.where(moved, level, self.plan.slots), position)
        stack = _Stack(tape, positions, jnp.where(moved, level, stack.top), stack.end)
        level, position = (x + flag.astype(x.dtype) for x, flag in ((level, reached), (position, moved)))
        return _Refill(stack, level, mark, position, state, control)

    def _take_step(self, refill: _Refill) -> tuple[PyTree, PyTree, Decision | None, Scalar]:
        if self.plan.log is None:
            step = advance(self.program, self.members, self.operands.fixed, refill.state, refill.control, None)
            moved = self.members.any(step.decision.moved) if self._decides_again else jnp.array(True)
            return step.state, step.control, step.decision, moved
        decision = read_decision(self.program, refill.stack.tape.decisions, refill.position)
        recalled = self.program.afresh(decision.choice, self.past)
        state, _ = self.program.replay(self.operands.inputs.params, refill.state, recalled)
        return select(decision.moved if self.members else True, state, refill.state), None, None, jnp.array(True)

    def _gap(self, steps: Scalar, free: Scalar) -> Scalar:
        """How far to go before the next checkpoint, to reverse `steps` steps with `free` more slots.

        With c checkpoints and r repetitions, C(c + r, r) steps can be reversed.
        """
        length, c = steps.astype(jnp.float32), free.astype(jnp.float32) + 1

        def repeat_once_more(carry: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
            r, _, previous, reach = carry
            return r + 1, previous, reach, reach * (c + r + 1) / (r + 1)

        start = tuple(jnp.float32(x) for x in (0, 0, 0, 1))
        _, two_back, previous, reach = self.program.loop(lambda carry: carry[3] < length, repeat_once_more, start)
        gap = jnp.maximum(two_back, length - (reach - previous))
        return jnp.maximum(jnp.round(gap).astype(steps.dtype), 1)
