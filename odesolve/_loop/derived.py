"""Programs made from programs: to carry tangents along, to skip a run, or to follow a log."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._core.avals import avals_of
from .._core.trees import pick, select
from .._core.types import Leaves, PyTree, Scalar
from .activity import Activity, restricted
from .program import Inputs, Operands, Program, Recalled, Step, Stream
from .tape import Tape, read_decision


def _jvp(fn: Callable[..., PyTree], pairs: tuple[PyTree, ...], in_mask: PyTree, out_mask: PyTree) -> PyTree:
    """Apply `fn` to `(value, active tangents)` pairs. Return the output and its active tangents."""
    args = tuple(value for value, _ in pairs)
    tangents = [leaf for _, leaves in pairs for leaf in leaves]
    of_active = restricted(fn, args, in_mask, out_mask)
    _, out_tangents, output = jax.jvp(of_active, (pick(args, in_mask),), (tangents,), has_aux=True)
    return output, out_tangents


def regroup(leaves: Leaves, masks: PyTree) -> list[Leaves]:
    """Cut a list of active leaves into one list for each of `masks`."""
    remaining = iter(leaves)
    return [[next(remaining) for flag in jax.tree.leaves(mask) if flag] for mask in masks]


def with_tangents(operands: Operands, tangents: Inputs, mask: Inputs) -> Operands:
    """The operands of `tangent_program`, given a tangent for at least each leaf that `mask` flags."""
    inputs = operands.inputs

    def pairs(values: PyTree, value_tangents: PyTree, masks: PyTree) -> tuple[PyTree, ...]:
        return tuple((x, pick(dx, m)) for x, dx, m in zip(values, value_tangents, masks, strict=True))

    params, state = pairs(inputs[:2], tangents[:2], mask[:2])
    paired = Inputs(params, state, pairs(inputs[2], tangents[2], mask[2]), pairs(inputs[3], tangents[3], mask[3]))
    return Operands(paired, (operands.fixed, params), operands.control)


def tangent_program(program: Program, activity: Activity) -> Program:
    """The program whose inputs, feeds and rows are pairs of a value and its active tangents."""
    mask = activity.inputs

    def replay(params: PyTree, state: PyTree, recalled: Recalled) -> tuple[PyTree, tuple[PyTree, ...]]:
        (new_state, feeds), tangents = _jvp(
            lambda p, x, past: program.replay(p, x, recalled._replace(past=past)),
            (params, state, recalled.past or (None, [])),
            (*mask[:2], program.past_in(activity.rows)),
            (mask.state, activity.feeds),
        )
        state_tangents, *feed_tangents = regroup(tangents, (mask.state, *activity.feeds))
        return (new_state, state_tangents), tuple(zip(feeds, feed_tangents, strict=True))

    def decide(fixed: PyTree, state: PyTree, control: PyTree, past: PyTree) -> Step:
        step = program.decide(fixed[0], state[0], control, past and past[0])
        (_, tangents), replayed = replay(fixed[1], state, Recalled(step.decision.choice, step.reused, past))
        feeds = tuple((feed, pair[1]) for feed, pair in zip(step.feeds, replayed, strict=True))
        return step._replace(state=(step.state, select(step.decision.moved, tangents, state[1])), feeds=feeds)

    def tangent_stream(i: int, stream: Stream) -> Stream:
        in_mask = (mask.row_params[i], activity.feeds[i], mask.row_inputs[i])
        avals = pick(stream.row_avals, activity.rows[i])
        return Stream(
            stream.length,
            lambda *pairs: _jvp(stream.row, pairs, in_mask, activity.rows[i]),
            (stream.row_avals, avals),
            (stream.padding, [0] * len(avals)),
        )

    return dataclasses.replace(
        program,
        **program.seen_through(lambda fixed, state, control: (fixed[0], state[0], control)),
        decide=decide,
        replay=replay,
        renew=lambda params, state, x: program.renew(params[0], state[0], x._replace(past=x.past and x.past[0])),
        streams=tuple(tangent_stream(i, stream) for i, stream in enumerate(program.streams)),
        avals=with_tangents(program.avals, program.avals.inputs, mask),
        revision=None,
    )


def only_if(program: Program, operands: Operands, wanted: Scalar) -> tuple[Program, Operands]:
    """The program that takes no step unless `wanted`, with its operands."""
    gated = operands._replace(fixed=(operands.fixed, wanted))
    replaced = dataclasses.replace(
        program,
        cond=lambda fixed, *carry: fixed[1] & program.cond(fixed[0], *carry),
        decide=lambda fixed, *carry: program.decide(fixed[0], *carry),
        avals=avals_of(gated),
        revision=None,
    )
    return replaced, gated


def follow_log(program: Program, operands: Operands, tape: Tape) -> tuple[Program, Operands]:
    """The program that repeats a recorded run and decides nothing, with its operands."""

    def decide(fixed: PyTree, state: PyTree, position: Scalar, past: PyTree) -> Step:
        params, _, decisions = fixed
        decision = read_decision(program, decisions, position)
        new_state, feeds = program.replay(params, state, recalled := program.afresh(decision.choice, past))
        return Step(select(decision.moved, new_state, state), position + 1, decision, feeds, recalled.reused)

    fixed = (operands.inputs.params, tape.count, tape.decisions)
    following = Operands(operands.inputs, fixed, jnp.zeros_like(tape.count))
    replaced = dataclasses.replace(
        program,
        cond=lambda fixed, _, position: position < fixed[1],
        decide=decide,
        avals=avals_of(following),
        revision=None,
    )
    return replaced, following
