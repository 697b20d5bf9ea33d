"""Running a loop forwards, with or without a tape."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from .._core.avals import zeros_of
from .._core.trees import cast, read_row, select, write_row
from .._core.types import PyTree, Scalar
from .._native.hints import unset
from .batch import Batch
from .program import UNSET, Decision, Operands, Outputs, Program, Span, Step, Stream
from .reporting import reporting_loop
from .tape import Plan, Tape, empty_tape, load, read_control, record_step

Log = TypeVar("Log")


def advance(program: Program, members: Batch, fixed: PyTree, state: PyTree, control: PyTree, past: PyTree) -> Step:
    """Attempt one step. A member that is done stays as it is."""
    step = program.decide(fixed, state, control, past)
    if not members:
        return step
    active = program.cond(fixed, state, control)
    state, control = select(active, (step.state, step.control), (state, control))
    return step._replace(state=state, control=control, decision=_only_if(active, step.decision))


def _only_if(active: Scalar, decision: Decision) -> Decision:
    spans = tuple(Span(start, jnp.where(active, stop, start)) for start, stop in decision.spans)
    return decision._replace(moved=decision.moved & active, spans=spans)


def for_rows(
    program: Program, members: Batch, span: Span, body: Callable[[Scalar, Scalar, Any], Any], init: Any
) -> Any:
    """Fold `body(index, wanted, carry)` over a span. `wanted` is false for a member that has no more rows."""

    def next_row(carry: tuple[Scalar, Any]) -> tuple[Scalar, Any]:
        index, value = carry
        return index + 1, body(index, index < span.stop if members else True, value)

    return program.loop(lambda carry: members.any(carry[0] < span.stop), next_row, (span.start, init))[1]


def write_if(wanted: Scalar, buffer: PyTree, index: Scalar, row: PyTree) -> PyTree:
    if wanted is not True:
        row = select(wanted, row, read_row(buffer, index))
    return write_row(buffer, index, row)


def _write_rows(program: Program, members: Batch, operands: Operands, step: Step, rows: PyTree) -> PyTree:
    def write_stream(stream: Stream, params: PyTree, inputs: PyTree, feed: PyTree, span: Span, buffer: PyTree) -> Any:
        def write(index: Scalar, wanted: Scalar, buffer: PyTree) -> PyTree:
            return write_if(wanted, buffer, index, stream.row(params, feed, read_row(inputs, index)))

        return for_rows(program, members, span, write, buffer)

    _, _, params, inputs = operands.inputs
    return tuple(map(write_stream, program.streams, params, inputs, step.feeds, step.decision.spans, rows))


def _until_done(
    program: Program,
    members: Batch,
    running: Callable[[Log], Scalar],
    body: Callable[[Log], Log],
    init: Log,
    progress: Callable[[Log], Scalar] | None = None,
) -> Log:
    def any_running(carry: Log) -> Scalar:
        return members.any(running(carry))

    if program.meter is not None and progress is not None and not members.is_worker:

        def slowest(carry: Log) -> Scalar:
            return members.least(jnp.where(running(carry), progress(carry), 1))

        return reporting_loop(program, program.meter.display, any_running, body, init, slowest)
    return program.loop(any_running, body, init)


def _run(
    program: Program, members: Batch, operands: Operands, observe: Callable[[Log, Outputs, Step], Log], log: Log
) -> tuple[Outputs, Log]:
    def running(carry: tuple[Outputs, Log]) -> Scalar:
        return program.cond(operands.fixed, carry[0].state, carry[0].control)

    def progress(carry: tuple[Outputs, Log]) -> Scalar:
        return program.meter.progress(operands.fixed, carry[0].state, carry[0].control)  # type: ignore[union-attr]

    def body(carry: tuple[Outputs, Log]) -> tuple[Outputs, Log]:
        before, log = carry
        step = advance(program, members, operands.fixed, before.state, before.control, program.past_in(before.rows))
        rows = _write_rows(program, members, operands, step, before.rows)
        return Outputs(step.state, rows, step.control), observe(log, before, step)

    def pad(zeros: Any, value: Any) -> Any:
        return unset(zeros) if value is UNSET else jnp.full_like(zeros, value) if value else zeros

    rows = jax.tree.map(pad, zeros_of(program.out_avals.rows), tuple(s.padding for s in program.streams))
    init = Outputs(operands.inputs.state, rows, operands.control), log
    return _until_done(program, members, running, body, init, progress)


def run(program: Program, members: Batch, operands: Operands) -> Outputs:
    return _run(program, members, operands, lambda *_: None, None)[0]


def run_and_count(program: Program, members: Batch, operands: Operands) -> tuple[Outputs, Scalar]:
    """Also the member's steps that moved."""
    return _run(program, members, operands, lambda n, _, step: n + cast(step.decision.moved, int), cast(0, int))


def side_by_side(program: Program, plan: Plan, members: Batch, given: Tape, steps: Scalar) -> Tape:
    """The tape of members in lockstep, from so many `steps` of the tapes that they each have."""

    def copy(tape: Tape) -> Tape:
        row = jnp.minimum(tape.count, steps - 1)
        state, decision = load(program, plan, given, row, row)
        decision = _only_if(tape.count < steps, decision)
        return record_step(plan, tape, state, read_control(program, given, row), decision, jnp.array(True))

    return program.loop(lambda tape: members.any(tape.count < steps), copy, empty_tape(program, plan))


def record_again(program: Program, plan: Plan, members: Batch, operands: Operands, tape: Tape) -> Tape:
    """Only the tape."""
    if program.reads_past:
        return record(program, plan, members, operands)[1]

    def body(carry: tuple[PyTree, PyTree, Tape]) -> tuple[PyTree, PyTree, Tape]:
        state, control, tape = carry
        step = advance(program, members, operands.fixed, state, control, None)
        tape = record_step(plan, tape, state, control, step.decision, members.any(step.decision.moved))
        return step.state, step.control, tape

    init = operands.inputs.state, operands.control, tape
    return _until_done(program, members, lambda carry: program.cond(operands.fixed, *carry[:2]), body, init)[2]


def record(program: Program, plan: Plan, members: Batch, operands: Operands) -> tuple[Outputs, Tape]:
    """Run the loop, and keep what the reverse sweep needs."""

    def observe(tape: Tape, before: Outputs, step: Step) -> Tape:
        moved = members.any(step.decision.moved)
        return record_step(plan, tape, before.state, before.control, step.decision, moved)

    outputs, tape = _run(program, members, operands, observe, empty_tape(program, plan)._replace(past=None))
    return outputs, tape._replace(past=program.past_in(outputs.rows))
