"""Which values of a loop have a derivative. The others keep symbolic zeros, as 0 × ∞ would be NaN."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import partial_eval

from .._core.avals import varying_axes, zeros_of
from .._core.errors import InputError
from .._core.trees import pick, put, read_row
from .._core.types import Leaves, Mask, PyTree
from .._tracing.closure import closure_convert
from .program import Inputs, Program, Recalled


@dataclass(frozen=True, eq=False)
class Activity:
    """Pytrees of flags. `inputs.state` covers every leaf that any number of steps can perturb."""

    inputs: Inputs
    feeds: tuple[PyTree, ...]
    rows: tuple[PyTree, ...]

    @property
    def outputs(self) -> PyTree:
        return self.inputs.state, self.rows


def restricted(fn: Callable[..., PyTree], args: tuple[PyTree, ...], in_mask: PyTree, out_mask: PyTree) -> Any:
    """`fn` as a function from its flagged inputs to its flagged outputs, with the whole output as aux."""

    def of_active(active: Leaves) -> tuple[Leaves, PyTree]:
        output = fn(*put(args, in_mask, active))
        return pick(output, out_mask), output

    return of_active


def perturbed(fn: Callable[..., PyTree], args: tuple[PyTree, ...], mask: PyTree) -> tuple[PyTree, PyTree]:
    """`fn(*args)`, and which of its leaves get a tangent from the flagged inputs."""
    flags: list[bool] = []
    probe = jax.custom_jvp(lambda *leaves: leaves)

    def note_tangents(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        flags.extend(not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0 for t in tangents)
        return primals, tangents

    probe.defjvp(note_tangents, symbolic_zeros=True)

    def probed(active: Leaves) -> tuple[None, PyTree]:
        output = fn(*put(args, mask, active))
        probe(*jax.tree.leaves(output))
        return None, output

    active = pick(args, mask)
    output = jax.jvp(probed, (active,), (active,), has_aux=True)[2]
    structure = jax.tree.structure(output)
    return output, structure.unflatten(flags or [False] * structure.num_leaves)


def analyse(program: Program, mask: Mask) -> Activity:
    """Follow the flagged leaves of the inputs through the loop."""
    known = program.memo
    if mask not in known:
        given = jax.tree.unflatten(jax.tree.structure(program.avals.inputs), mask)
        _require_varying(program, given)
        jax.eval_shape(lambda: known.__setitem__(mask, _analyse(program, given)))
    return known[mask]


def _analyse(program: Program, given: Inputs) -> Activity:
    inputs, choice, past = zeros_of(
        (program.avals.inputs, program.decision_avals.choice, program.past_in(program.out_avals.rows))
    )

    def replay(params: PyTree, state: PyTree, past: PyTree) -> PyTree:
        return program.replay(params, state, program.afresh(choice, past))

    def row_mask(i: int) -> PyTree:
        args = inputs.row_params[i], feeds[i], read_row(inputs.row_inputs[i], 0)
        return perturbed(program.streams[i].row, args, (given.row_params[i], feed_masks[i], given.row_inputs[i]))[1]

    masks = given.state, jax.tree.map(lambda _: False, past)
    while True:
        (_, feeds), (reached, feed_masks) = perturbed(replay, (*inputs[:2], past), (given.params, *masks))
        widened = jax.tree.map(operator.or_, masks, (reached, row_mask(-1) if program.reads_past else None))
        if widened == masks:
            return Activity(given._replace(state=masks[0]), feed_masks, tuple(map(row_mask, range(len(feeds)))))
        masks = widened


def observed(program: Program, activity: Activity, outputs: PyTree) -> Activity:
    """`activity` without the state and rows on which none of the flagged `outputs` depends."""
    state, rows = jax.tree.map(operator.and_, activity.outputs, outputs)
    if program.reads_past:  # Through it, any of the state may reach any output.
        return Activity(activity.inputs, activity.feeds, (*rows[:-1], activity.rows[-1]))
    active = activity.inputs.state
    if state != active and sum(jax.tree.leaves(active)) > 1:
        avals = program.avals.inputs
        choice = Recalled(program.decision_avals.choice, program.reused_avals, None)
        replay, constants = closure_convert(program.replay, avals.params, avals.state, choice)
        feeds = [
            jax.tree.map(lambda _, r=r: any(jax.tree.leaves(r)), f) for f, r in zip(activity.feeds, rows, strict=True)
        ]
        while True:
            _, used = partial_eval.dce_jaxpr(replay.jaxpr, jax.tree.leaves((state, feeds)))
            read = jax.tree.unflatten(jax.tree.structure(replay.in_avals), used[len(constants) :])[1]
            state, before = jax.tree.map(lambda old, new, a: old or (new and a), state, read, active), state
            if state == before:
                break
        active = state
    return Activity(activity.inputs._replace(state=active), activity.feeds, rows)


def _require_varying(program: Program, given: Inputs) -> None:
    if any(varying_axes(aval) != program.varying for aval in pick(program.avals.inputs, given)):
        raise InputError(
            "Inside `shard_map`, a differentiated value that is the same on every device is used within control "
            "flow in the loop's body. Its gradient would need a collective in a loop whose length differs between "
            "devices. Mark it with `jax.lax.pcast(x, axes, to='varying')` before the call."
        )
