"""The checkpoints of a run: how many there are, and which step goes in which slot.

Checkpointing is online. The tape keeps every `stride`-th state, and doubles the stride when it is full.
With an odd number of slots, state `p` always lives in slot `p % slots`: each new checkpoint then lands
exactly on one that the doubling made redundant, and nothing is ever moved.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._core.avals import stacked, zeros_of
from .._core.layout import Layout
from .._core.memory import available_memory
from .._core.platform import default_platform
from .._core.trees import cast, nbytes, read_row, write_row
from .._core.types import Packed, PyTree, Scalar
from .._native.hints import first_rows, unset
from .._native.readiness import may_be_native
from .._tracing.closure import closure_convert
from .._tracing.flow import when
from .program import Decision, Program

# XLA clears the tape on every call, which for a larger one costs more than recomputing each step once.
TAPE_BYTES = 4 * 2**20
MAX_DEFAULT_SLOTS = 4096
# An accelerator clears these in the time of a few launches, and takes dozens to recompute a step.
_ACCELERATOR_SLOTS, _ACCELERATOR_BYTES = 512, 2**26
# The bound that sizes the tape of a loop without `max_steps`. Longer loops work, and recompute more.
ASSUMED_STEPS = 4096
# This holds about 50,000 decisions. If there may be more, a sweep over a thinned tape makes them again.
LOG_BYTES = 2**20
# A control is heavy from this size, as one that holds factors is. Deciding again is then dear, so a log may be so
# many times the size of the tape: a kernel touches only the rows that it uses.
_HEAVY_BYTES, _LONGER_LOG = 2**14, 8


@dataclass(frozen=True)
class Plan:
    """The shape of a tape.

    Attributes:
        slots: How many states it holds.
        complete: Whether that is every state that the loop can reach.
        log: The length of the log of all decisions. `None` if that would be too long: each checkpoint then
            holds its own decision and the control, from which the later ones are made again.
        is_heavy: Whether that control is so large that it is copied only if a later step will start from it.
    """

    slots: int
    complete: bool
    log: int | None
    is_heavy: bool = False

    @property
    def scratch(self) -> int:
        """The slot after the last checkpoint. One more follows it, for writes that are not wanted."""
        return self.slots


def make_plan(program: Program, members: int = 1) -> Plan:
    limits = program.limits
    bound = None if limits.max_steps is None else max(limits.max_steps, 1)
    members = max(members, 1)
    state_bytes = members * nbytes(program.avals.inputs.state)
    decision_bytes = members * nbytes(program.decision_avals)
    slots = limits.checkpoints
    if slots is None:
        # Spare steps, such as those that only the derivative needs, are no reason to give up a complete tape.
        most = bound if bound and bound <= 2.5 * MAX_DEFAULT_SLOTS else MAX_DEFAULT_SLOTS
        fit = min(TAPE_BYTES // (state_bytes + decision_bytes), most)
        slots = max(fit, math.isqrt(2 * (limits.usual_steps or bound or ASSUMED_STEPS)) + 1)
        if default_platform() != "cpu":
            slots = max(slots, min(_ACCELERATOR_BYTES // (state_bytes + decision_bytes), _ACCELERATOR_SLOTS))
    if bound is not None and slots >= bound:
        return Plan(bound, complete=True, log=bound)
    # Without a log, each checkpoint also holds the control, which can be as large as a Jacobian.
    control_bytes = members * nbytes(program.avals.control)
    is_heavy = program.decides and control_bytes >= max(members * _HEAVY_BYTES, 2 * state_bytes)
    room: float = max(LOG_BYTES, slots * (state_bytes + control_bytes))
    if is_heavy and members == 1 and may_be_native():
        room = max(room, min(_LONGER_LOG * room, room_for_tape()))
    if bound and (limits.rows_follow_steps or bound * decision_bytes <= room):
        return Plan(slots | 1, complete=False, log=bound)
    return Plan(slots | 1, complete=False, log=None, is_heavy=is_heavy)


def room_for_tape() -> float:
    """The most bytes in which a batch keeps its tape from the run to the sweep."""
    return available_memory() / 16


def room_for_sweep() -> float:
    """The most in which a sweep records its own. A CPU gains nothing from more members at once."""
    return 2**26 if default_platform() == "cpu" else room_for_tape() / jax.device_count()


class Tape(NamedTuple):
    """Each buffer holds `_packed` rows."""

    effort: Scalar  # This member's own steps, or 0. A sweep in lanes puts like members together by it.
    own: Scalar  # The same if a worker has left every one of them in the buffers, and otherwise 0.
    states: Packed
    controls: Packed | None
    decisions: Packed
    past: PyTree  # The final buffer of the stream that steps read, as it is.
    count: Scalar  # Steps that moved any member.
    stride: Scalar

    @property
    def buffers(self) -> tuple[Packed, Packed | None, Packed, PyTree]:
        return self.states, self.controls, self.decisions, self.past

    def with_buffers(self, buffers: PyTree) -> "Tape":
        return Tape(self.effort, self.own, *buffers, self.count, self.stride)  # type: ignore[call-arg]


def _widened(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: cast(x, jnp.int32) if jnp.result_type(x) == np.bool_ else jnp.asarray(x), tree)


def _packed(tree: PyTree) -> Packed:
    """Small leaves side by side, so that a checkpoint takes few operations to write and read."""
    tree = _widened(tree)
    return Layout.of(tree).pack(tree)


def _buffers(avals: PyTree, rows: int) -> Packed:
    return stacked(closure_convert(_packed, avals)[0].out_avals, rows)


def _read(avals: PyTree, buffers: Packed, row: Scalar) -> PyTree:
    widened = jax.tree.map(lambda aval: aval.update(dtype=np.dtype(np.int32)) if aval.dtype == bool else aval, avals)
    tree = Layout.of(widened).unpack(read_row(buffers, row))
    return jax.tree.map(lambda x, aval: x != 0 if aval.dtype == bool else x, tree, avals)


def read_state(program: Program, tape: Tape, slot: Scalar) -> PyTree:
    return _read(program.avals.inputs.state, tape.states, slot)


def read_control(program: Program, tape: Tape, slot: Scalar) -> PyTree:
    return None if tape.controls is None else _read(program.avals.control, tape.controls, slot)


def read_decision(program: Program, decisions: Packed, row: Scalar) -> Decision:
    return _read(program.decision_avals, decisions, row)


def tape_avals(program: Program, plan: Plan) -> Tape:
    if plan not in program.memo:
        counter = program.decision_avals.moved.update(dtype=jnp.result_type(int))
        rows = plan.slots if plan.complete else plan.slots + 2
        states, decisions = (
            _buffers(program.avals.inputs.state, rows),
            _buffers(program.decision_avals, plan.log or rows),
        )
        controls = _buffers(program.avals.control, rows) if plan.log is None else None
        past = program.past_in(program.out_avals.rows)
        program.memo[plan] = Tape(counter, counter, states, controls, decisions, past, counter, counter)
    return program.memo[plan]


def empty_tape(program: Program, plan: Plan) -> Tape:
    tape = zeros_of(tape_avals(program, plan))
    return tape.with_buffers(jax.tree.map(unset, tape.buffers))._replace(stride=tape.stride + 1)


def writable(plan: Plan, tape: Tape) -> Tape:
    """For a sweep that may fill in checkpoints. It writes no log."""
    states, decisions = jax.tree.map(lambda x: first_rows(x, tape.count), (tape.states, tape.decisions))
    starts = jnp.minimum(tape.count, 1) if plan.is_heavy else tape.count
    controls = jax.tree.map(lambda x: first_rows(x, starts), tape.controls)
    buffers = states, controls, tape.decisions if plan.log else decisions, tape.past
    return tape if plan.complete else tape.with_buffers(buffers)


def store(
    plan: Plan, tape: Tape, slot: Scalar, state: PyTree, control: PyTree, decision: Decision | None, is_start: Scalar
) -> Tape:
    """Write a checkpoint: the carry before a step and, if there is no log, the step's decision.

    It `is_start` if the sweep may run on from it.
    """
    tape = tape._replace(states=write_row(tape.states, slot, _packed(state)))
    if plan.log is not None:
        return tape
    controls = when(is_start if plan.is_heavy else True, lambda x: write_row(x, slot, _packed(control)), tape.controls)
    return tape._replace(controls=controls, decisions=write_row(tape.decisions, slot, _packed(decision)))


def load(program: Program, plan: Plan, tape: Tape, slot: Scalar, position: Scalar) -> tuple[PyTree, Decision]:
    row = slot if plan.log is None else position
    return read_state(program, tape, slot), read_decision(program, tape.decisions, row)


def slot_of(plan: Plan, position: Scalar) -> Scalar:
    return lax.rem(position, lax.full_like(position, plan.slots))


def record_step(plan: Plan, tape: Tape, state: PyTree, control: PyTree, decision: Decision, moved: Scalar) -> Tape:
    position, stride = tape.count, tape.stride
    slot = position
    if not plan.complete:
        stride = jnp.where(moved & (position == plan.slots * stride), 2 * stride, stride)
        slot = jnp.where(moved & (position & (stride - 1) == 0), slot_of(plan, position), plan.scratch)
    tape = store(plan, tape, slot, state, control, decision, position == 0)
    if plan.log is not None:
        tape = tape._replace(decisions=write_row(tape.decisions, position, _packed(decision)))
    return tape._replace(count=position + moved.astype(position.dtype), stride=stride)
