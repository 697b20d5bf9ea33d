"""From Python functions with closures to a bound loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import mapped_aval

from .._core.avals import Axes, avals_of, vary, varying_axes
from .._core.trees import cast
from .._core.types import PyTree, Scalar
from .._native.choice import chosen_backend
from .._tracing.closure import closure_convert
from .._tracing.widening import with_constants_widened
from .ops import Run
from .program import (
    UNSET,
    BoundRevision,
    Constants,
    Inputs,
    Limits,
    Meter,
    Operands,
    Outputs,
    Program,
    Recalled,
    Step,
    Stream,
)
from .revising import Reviser, pass_values, without_marks


@dataclass(frozen=True)
class Buffer:
    """`length` rows, each written at most once as `row(feed, inputs[i])`. If padded, the others hold infinity."""

    length: int
    row: Callable[[PyTree, PyTree], PyTree]
    inputs: PyTree = None
    is_padded: bool = True


@dataclass(frozen=True)
class Revision:
    """How a loop's decisions change when it is differentiated: see `revising.py`.

    Attributes:
        functions: `(state, recalled)` to a named tuple. The reviser gets a function for each of its entries.
        operands: Arrays for the reviser's `start`.
        plan: `(the functions, flags on the inputs that are differentiated, flags on those that have a tangent at some
            step, whether the loop holds a collective)` to a `Reviser`, or `None`. It must hold no tracers.
    """

    functions: Callable[[PyTree, PyTree], Any]
    operands: PyTree
    plan: Callable[..., Reviser | None]


@dataclass(frozen=True)
class Loop:
    """A loop that makes decisions. Its functions may close over tracers.

    `replay(state, recalled)` must give the state and feeds that `decide(state, control, past)` gave when it made
    that choice, to within rounding. Derivatives come from `replay` and the buffers' `row` alone.
    """

    cond: Callable[[PyTree, PyTree], Scalar]
    decide: Callable[[PyTree, PyTree, PyTree], Step]
    replay: Callable[[PyTree, PyTree], tuple[PyTree, tuple[PyTree, ...]]]
    buffers: Sequence[Buffer] = ()
    # It sees the rows' types before anything is allocated.
    check_rows: Callable[[Sequence[PyTree]], None] = lambda _: None
    revision: Revision | None = None
    meter: Meter | None = None
    renew: Callable[[PyTree, PyTree], PyTree] = lambda *_: None  # It takes what `replay` does.
    past_avals: PyTree = None  # Those of the last buffer, if steps read it.


def padding(aval: Any) -> Any:
    """What fills a row that is never written: infinity, or the nearest thing that the dtype has."""
    if jnp.issubdtype(aval.dtype, jnp.inexact):
        return np.inf
    if jnp.issubdtype(aval.dtype, jnp.integer):
        return np.iinfo(aval.dtype).max
    return bool(aval.dtype == jnp.bool_)


def strong(tree: PyTree) -> PyTree:
    """Every leaf as an array whose dtype is not weak."""
    return jax.tree.map(lambda x: cast(x, jax.typeof(x).dtype) if jax.typeof(x).weak_type else jnp.asarray(x), tree)


def run_loop(loop: Loop, state: PyTree, control: PyTree, limits: Limits) -> Outputs:
    state, control = strong((state, control))
    axes = varying_axes((state, control, [buffer.inputs for buffer in loop.buffers]))
    program, operands = _trace(loop, state, control, limits, axes)
    if varying_axes(operands) != axes:  # A closure varies over more devices than the carry does.
        program, operands = _trace(loop, state, control, limits, varying_axes(operands))
    loop.check_rows([stream.row_avals for stream in program.streams])
    return jax.tree.unflatten(jax.tree.structure(program.out_avals), Run(program)(*jax.tree.leaves(operands)))


def _trace(loop: Loop, state: PyTree, control: PyTree, limits: Limits, axes: Axes) -> tuple[Program, Operands]:
    def convert(fn: Callable[..., PyTree], *args: PyTree) -> Any:
        return with_constants_widened(*closure_convert(lambda *args: vary(strong(fn(*args)), axes), *args))

    state, control, row_inputs = vary((state, control, tuple(buffer.inputs for buffer in loop.buffers)), axes)
    cond, cond_constants = convert(loop.cond, state, control)
    decide, decide_constants = convert(loop.decide, state, control, loop.past_avals)
    step, plain, revision = decide.out_avals, without_marks(decide), None
    # Traced together they share their constants, so a reviser knows which of them are differentiated.
    together = loop.replay, loop.renew, *([] if loop.revision is None else [loop.revision.functions])
    recalled = Recalled(step.decision.choice, step.reused, loop.past_avals)
    joint, params = convert(lambda *x: [fn(*x) for fn in together], state, recalled)
    replay = joint.part(0)
    if loop.revision is not None:
        rest = joint.part(2)
        parts = type(rest.out_avals)(*map(rest.part, range(len(rest.out_avals))))
        revision = BoundRevision(decide, parts, loop.revision.plan)
    first_inputs = jax.tree.map(lambda aval: mapped_aval(aval.shape[0], 0, aval), avals_of(row_inputs))
    rows = [convert(b.row, feed, x) for b, feed, x in zip(loop.buffers, step.feeds, first_inputs, strict=True)]

    meter, meter_constants = None, ()
    if loop.meter is not None:
        progress, meter_constants = convert(loop.meter.progress, state, control)
        meter = Meter(loop.meter.display, lambda fixed, *carry: progress(fixed.meter, *carry))

    inputs = Inputs(params, state, tuple(constants for _, constants in rows), row_inputs)
    of_revision = None if loop.revision is None else vary(strong(loop.revision.operands), axes)
    operands = Operands(inputs, Constants(cond_constants, decide_constants, meter_constants, of_revision), control)
    functions = (cond, plain, replay, *(row for row, _ in rows))
    program = Program(
        cond=lambda fixed, *carry: cond(fixed.cond, *carry),
        decide=lambda fixed, *carry: plain.with_rule(pass_values, fixed.decide, *carry),
        replay=replay,
        renew=joint.part(1) if jax.tree.leaves(step.reused) else lambda *_: step.reused,
        streams=tuple(
            Stream(
                buffer.length,
                row,
                row.out_avals,
                jax.tree.map(padding if buffer.is_padded else lambda _: UNSET, row.out_avals),
            )
            for buffer, (row, _) in zip(loop.buffers, rows, strict=True)
        ),
        avals=avals_of(operands),
        decision_avals=step.decision,
        reused_avals=step.reused,
        reads_past=loop.past_avals is not None,
        limits=limits,
        effects=frozenset().union(*(fn.jaxpr.effects for fn in functions)),
        varying=axes,
        jaxprs=tuple(fn.jaxpr for fn in functions),
        backend=chosen_backend(),
        revision=revision,
        meter=meter,
    )
    return program, operands
