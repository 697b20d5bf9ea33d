"""The loop and its derivatives, as ops.

    Run --jvp--> RunWithTangents --partial evaluation--> Record + Derivative --transpose--> Derivative

Forward mode is one fused loop that keeps no tape. Only when JAX parts the primals from the tangents does
it become a taping run and a linear map. The derivative of that map is another `Derivative`, of one order more.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from .._core.avals import zeros_of
from .._core.memory import require_memory
from .._core.trees import nbytes, pick, planned, put, spread
from .._core.types import Leaves, Mask, PyTree
from .activity import Activity, analyse, observed
from .batch import Batch, Out
from .derived import follow_log, only_if, tangent_program, with_tangents
from .forward import record, record_again, run, run_and_count, side_by_side
from .op import Op
from .program import Operands, Outputs, Program, is_matrix
from .pullback import Pool
from .reverse import Sweep
from .revising import revised
from .survey import is_dense
from .tape import TAPE_BYTES, Plan, Tape, empty_tape, make_plan, room_for_tape, tape_avals, writable

# Below this size, a gradient for each member and one sum at the end is as fast as pooling.
_POOLED_SIZE = 64


def _unflatten(like: PyTree, leaves: Leaves) -> PyTree:
    """Rebuild `like` from the leading leaves."""
    structure = jax.tree.structure(like)
    return structure.unflatten(leaves[: structure.num_leaves])


def _perturbed_inputs(program: Program, tangents: Leaves) -> tuple[Mask, Leaves]:
    tangents = tangents[: len(jax.tree.leaves(program.avals.inputs))]
    return tuple(t is not None for t in tangents), [t for t in tangents if t is not None]


def _output_mask(activity: Activity) -> Mask:
    return tuple(jax.tree.leaves(activity.outputs))


def _pad(leaves: Leaves, length: int) -> Leaves:
    return leaves + [None] * (length - len(leaves))


def _all_mapped(avals: PyTree, kind: Out = Out.MAPPED) -> tuple[Out, ...]:
    return (kind,) * len(jax.tree.leaves(avals))


@dataclass(frozen=True, eq=False, repr=False)
class Run(Op):
    """`Operands` to `Outputs`."""

    @cached_property
    def out_avals(self) -> Leaves:
        return jax.tree.leaves(self.program.out_avals)

    def evaluate(self, members: Batch, operands: Leaves) -> Leaves:
        return jax.tree.leaves(run(self.program, members, _unflatten(self.program.avals, operands)))

    def jvp(self, primals: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        count = len(self.out_avals)
        mask, tangents = _perturbed_inputs(self.program, tangents)
        if not tangents:
            return self(*primals), [None] * count
        program, operands = revised(self.program, mask, _unflatten(self.program.avals, primals))
        fused = RunWithTangents(program, mask, analyse(self.program, mask))
        outputs = fused(*jax.tree.leaves(operands), *tangents)
        out_tangents = outputs[len(fused.primal().out_avals) :]
        return outputs[:count], _pad(spread(_output_mask(fused.activity), out_tangents), count)


@dataclass(frozen=True, eq=False, repr=False)
class Count(Run):
    """What is left of a `Record` whose members run apart: `Outputs`, and the two counts with which a tape begins."""

    @cached_property
    def out_avals(self) -> Leaves:
        counter = self.program.decision_avals.moved.update(dtype=jnp.result_type(int))
        return jax.tree.leaves((self.program.out_avals, counter, counter))

    def evaluate(self, members: Batch, operands: Leaves) -> Leaves:
        outputs, effort = run_and_count(self.program, members, _unflatten(self.program.avals, operands))
        return jax.tree.leaves((outputs, effort, jnp.zeros_like(effort)))


@dataclass(frozen=True, eq=False, repr=False)
class RecordOwn(Run):
    """The same where steps are too dear to take twice: `Outputs`, and each member's own tape up to its buffers."""

    plan: Plan

    @cached_property
    def out_avals(self) -> Leaves:
        return jax.tree.leaves((self.program.out_avals, tape_avals(self.program, self.plan)[:-2]))

    def evaluate(self, members: Batch, operands: Leaves) -> Leaves:
        outputs, tape = record(self.program, self.plan, members, _unflatten(self.program.avals, operands))
        own = jnp.where(tape.stride == 1, tape.count, 0)
        return jax.tree.leaves((outputs, tape.count, own, tape.buffers))

    @property
    def used_rows(self) -> Mapping[int, int]:
        own = len(jax.tree.leaves(self.program.out_avals)) + 1
        return dict.fromkeys(range(own + 1, len(self.out_avals)), own)


@dataclass(frozen=True, eq=False, repr=False)
class RunWithTangents(Op):
    """`Operands` and tangents of the inputs in `mask`, to `Outputs` and the tangents of the active ones."""

    mask: Mask
    activity: Activity

    @cached_property
    def out_avals(self) -> Leaves:
        outputs = self.program.out_avals
        return [*jax.tree.leaves(outputs), *pick(outputs[:2], self.activity.outputs)]

    @cached_property
    def _expanded(self) -> Run:
        return Run(tangent_program(self.program, self.activity))

    def _to_expanded(self, operands: Leaves, zero: Callable[[Any], Any]) -> Leaves:
        avals = jax.tree.leaves(self.program.avals.inputs)
        given = spread(self.mask, operands[self.num_loop_operands :])
        active = jax.tree.leaves(self.activity.inputs)
        tangents = [zero(a) if flag and t is None else t for a, t, flag in zip(avals, given, active, strict=True)]
        inputs = _unflatten(self.program.avals.inputs, [0 if t is None else t for t in tangents])
        return jax.tree.leaves(with_tangents(_unflatten(self.program.avals, operands), inputs, self.activity.inputs))

    def _from_expanded(self, outputs: Leaves) -> Leaves:
        paired = self._expanded.program.out_avals
        state, rows, control = _unflatten(paired, list(range(len(outputs))))
        order = (Outputs(state[0], tuple(x for x, _ in rows), control), state[1], [dx for _, dx in rows])
        return [outputs[i] for i in jax.tree.leaves(order)]

    def evaluate(self, members: Batch, operands: Leaves) -> Leaves:
        return self._from_expanded(self._expanded.evaluate(members, self._to_expanded(operands, zeros_of)))

    def jvp(self, primals: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        sources = self._to_expanded(list(range(len(primals))), lambda _: -1)
        expanded = [None if i < 0 else tangents[i] for i in sources]
        outputs, out_tangents = self._expanded.jvp(self._to_expanded(primals, zeros_of), expanded)
        return self._from_expanded(outputs), self._from_expanded(out_tangents)

    def batched(self, mapped: Mask, members: int) -> tuple[Op, tuple[Out, ...]]:
        shared = not (any(mapped[: self.num_loop_operands]) or self.program.axis_names)
        primal = _all_mapped(self.program.out_avals, Out.SHARED if shared else Out.MAPPED)
        return self, primal + _all_mapped(self.out_avals[len(primal) :])

    def primal(self) -> Op:
        return Run(self.program)

    def split(self, operands: Leaves, members: int) -> Leaves:
        primals, tangents = operands[: self.num_loop_operands], operands[self.num_loop_operands :]
        plan = make_plan(self.program, members)
        what = f"The {plan.slots:,} checkpoints of this gradient"
        require_memory(nbytes(tape_avals(self.program, plan)), what, "Lower `checkpoints` or `max_steps`.")
        taping = Record(self.program, plan)
        outputs, out_tangents = taping.linearised(primals, self.mask, tangents)
        return [*outputs[: len(self.primal().out_avals)], *out_tangents]


@dataclass(frozen=True, eq=False, repr=False)
class Record(Op):
    """`Operands` to `Outputs` and a `Tape`."""

    plan: Plan

    @cached_property
    def out_avals(self) -> Leaves:
        return jax.tree.leaves((self.program.out_avals, tape_avals(self.program, self.plan)))

    def evaluate(self, members: Batch, operands: Leaves) -> Leaves:
        return jax.tree.leaves(record(self.program, self.plan, members, _unflatten(self.program.avals, operands)))

    def linearised(self, primals: Leaves, mask: Mask, tangents: Leaves) -> tuple[Leaves, Leaves]:
        outputs = self(*primals)
        tape = outputs[len(self.primal().out_avals) :]
        linear = Derivative(self.program, self.plan, (_output_mask(analyse(self.program, mask)), mask), hole=0)
        return outputs, linear(*primals, *tape, *tangents)

    def jvp(self, primals: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        # The tape is a cache and has no tangent: higher derivatives start again from the operands.
        mask, tangents = _perturbed_inputs(self.program, tangents)
        if not tangents:
            return self(*primals), [None] * len(self.out_avals)
        outputs, out_tangents = self.linearised(primals, mask, tangents)
        return outputs, _pad(spread(_output_mask(analyse(self.program, mask)), out_tangents), len(outputs))

    def batched(self, mapped: Mask, members: int) -> tuple[Op, tuple[Out, ...]]:
        tape = tape_avals(self.program, self.plan)
        size, fitted_size = nbytes(tape), nbytes(tape_avals(self.program, make_plan(self.program, members)))
        too_large = members * (size - fitted_size) > 4 * TAPE_BYTES or members * size > room_for_tape()
        if too_large and not self.program.limits.rows_follow_steps:
            return RecordCounts(self.program, self.plan).batched(mapped, members)
        return self, self._kinds(buffers=Out.MAPPED, count=Out.SHARED)

    def _kinds(self, buffers: Out, count: Out) -> tuple[Out, ...]:
        tape = tape_avals(self.program, self.plan)
        kinds = jax.tree.map(lambda _: buffers, tape)
        kinds = kinds._replace(effort=Out.MAPPED, own=Out.MAPPED, count=count, stride=Out.SHARED)
        return *_all_mapped(self.program.out_avals), *jax.tree.leaves(kinds)

    def apart(self) -> Op | None:
        """The sweep may then record each group's tape anew, which needs rows that mean the same whatever the steps."""
        if self.program.limits.rows_follow_steps:
            return None
        return RecordOwn(self.program, self.plan) if is_dense(self.program) else Count(self.program)

    def primal(self) -> Op:
        return Run(self.program)


@dataclass(frozen=True, eq=False, repr=False)
class RecordCounts(Record):
    """For a batch that is too large for the device, or for a plan that was made before it arrived.

    The tape holds no checkpoints, and its count is each member's own number of steps.
    """

    def evaluate(self, members: Batch, operands: Leaves) -> Leaves:
        outputs, steps = run_and_count(self.program, members, _unflatten(self.program.avals, operands))
        return jax.tree.leaves((outputs, zeros_of(tape_avals(self.program, self.plan))._replace(count=steps)))

    def batched(self, mapped: Mask, members: int) -> tuple[Op, tuple[Out, ...]]:
        return self, self._kinds(buffers=Out.SHARED, count=Out.MAPPED)

    def apart(self) -> Op | None:
        return Count(self.program)


@dataclass(frozen=True, eq=False, repr=False)
class Derivative(Op):
    """The multilinear form w · DᵏF(operands)[v₁, …, vₖ] of a loop F, with one slot left open.

    Slot 0 is w and flags leaves of the outputs; the others flag leaves of the inputs. The operands are the
    loop's, its tape, and the flagged leaves of each slot but the hole. The outputs are those of the hole.
    Transposing moves the hole, and differentiating adds a slot, so this one op serves every order.
    """

    plan: Plan
    slots: tuple[Mask, ...]
    hole: int
    stale: bool = False  # Whether to ignore the tape that it is given.
    pool: Pool | None = None
    over_lanes: frozenset[int] = frozenset()  # The parameters of which a worker's lanes share one gradient.

    @cached_property
    def out_avals(self) -> Leaves:
        return pick(self.program.avals.inputs if self.hole else self.program.out_avals[:2], self.slots[self.hole])

    @cached_property
    def _places(self) -> list[range]:
        """Where each slot's leaves are among the operands."""
        first = self.num_loop_operands + len(jax.tree.leaves(tape_avals(self.program, self.plan)))
        sizes = [0 if i == self.hole else sum(mask) for i, mask in enumerate(self.slots)]
        return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=first))]

    def evaluate(self, members: Batch, operands: Leaves) -> Leaves:
        program, loop_operands = self.program, _unflatten(self.program.avals, operands)
        tape = _unflatten(tape_avals(program, self.plan), operands[self.num_loop_operands :])
        vectors = [[operands[i] for i in places] for places in self._places]
        if not self.nests_loops:
            return self._sweep(members, loop_operands, tape, vectors[0])
        if self.stale:
            program, loop_operands = only_if(program, loop_operands, tape.count > 0)
        elif self.plan.log is not None:
            program, loop_operands = follow_log(program, loop_operands, tape)
        return self._differentiate_again(program, loop_operands, vectors)

    def _renewed(self, members: Batch, operands: Operands, given: Tape) -> tuple[Plan, Tape]:
        """Under a batched `cond`, a member that took the other branch brings zeros, on which a loop may never end."""
        program, wanted = self.program, (given.count > 0) & members.is_member
        if members.is_worker and is_dense(program):
            plan, is_lost = self.plan, members.any(wanted & (given.own == 0))
            tape = side_by_side(program, plan, members, given, jnp.where(wanted & ~is_lost, given.own, 0))
            wanted &= is_lost
        else:
            tape = empty_tape(program, plan := make_plan(program, members.size))
        program, operands = only_if(program, operands, wanted)
        return plan, record_again(program, plan, members, operands, tape)

    def _sweep(self, members: Batch, operands: Operands, tape: Tape, cotangents: Leaves) -> Leaves:
        program, plan = self.program, self.plan
        if self.stale:
            program, gated = only_if(program, operands, (tape.count > 0) & members.is_member)
            (plan, tape), operands = self._renewed(members, operands, tape), gated
        else:
            tape = writable(plan, tape)
        outputs = program.out_avals[:2]
        activity = observed(program, analyse(program, self.slots[1]), _unflatten(outputs, list(self.slots[0])))
        state, rows = put(zeros_of(outputs), self.slots[0], cotangents)
        pooled = [i in self.over_lanes for i in range(len(jax.tree.leaves(program.avals.inputs.params)))]
        sweep = Sweep(program, activity, members, operands, self.pool, tuple(pick(pooled, activity.inputs.params)))
        gradients = sweep(plan, tape, pick(state, activity.inputs.state), list(map(pick, rows, activity.rows)))
        found = itertools.compress(spread(jax.tree.leaves(activity.inputs), gradients), self.slots[1])
        return [zeros_of(aval) if x is None else x for x, aval in zip(found, self.out_avals, strict=True)]

    def _differentiate_again(self, program: Program, operands: Operands, vectors: list[Leaves]) -> Leaves:
        program = program if program.meter is None else dataclasses.replace(program, meter=None)

        def loop(inputs: PyTree) -> Leaves:
            outputs = Run(program)(*jax.tree.leaves(operands._replace(inputs=inputs)))
            return pick(outputs[: len(self.slots[0])], self.slots[0])

        def along(fn: Callable[[PyTree], Leaves], mask: Mask, vector: Leaves) -> Callable[[PyTree], Leaves]:
            return lambda x: jax.jvp(lambda active: fn(put(x, mask, active)), (pick(x, mask),), (vector,))[1]

        fn: Callable[[PyTree], Leaves] = loop
        for i in range(1, len(self.slots)):
            if i != self.hole:
                fn = along(fn, self.slots[i], vectors[i])
        if self.hole == 0:
            return fn(operands.inputs)
        x, mask = operands.inputs, self.slots[self.hole]
        return jax.vjp(lambda active: fn(put(x, mask, active)), pick(x, mask))[1](vectors[0])[0]

    def _narrowed(self, slot: int, keep: list[bool]) -> tuple[Mask, ...]:
        mask = tuple(bool(flag) for flag in spread(self.slots[slot], keep))
        return (*self.slots[:slot], mask, *self.slots[slot + 1 :])

    def jvp(self, primals: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        terms = []
        mask, direction = _perturbed_inputs(self.program, tangents)
        if direction:
            terms.append(dataclasses.replace(self, slots=(*self.slots, mask))(*primals, *direction))
        for slot, places in enumerate(self._places):
            perturbed = [tangents[i] is not None for i in places]
            if any(perturbed):
                op = dataclasses.replace(self, slots=self._narrowed(slot, perturbed))
                vector = [tangents[i] for i in pick(list(places), perturbed)]
                terms.append(op(*primals[: places.start], *vector, *primals[places.stop :]))
        sums = [sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)]
        return self(*primals), _pad(sums, len(self.out_avals))

    def transpose(self, cotangents: Mask, linear: Mask) -> tuple[Op, list[int], list[int]]:
        holes = [slot for slot, places in enumerate(self._places) if any(linear[i] for i in places)]
        first = self._places[0].start
        if len(holes) != 1 or any(linear[:first]):
            return super().transpose(cotangents, linear)
        (hole,) = holes
        open_leaves = [linear[i] for i in self._places[hole]]
        op = dataclasses.replace(self, slots=self._narrowed(hole, open_leaves))
        op = dataclasses.replace(op, slots=op._narrowed(self.hole, list(cotangents)), hole=hole)
        sources = [list(places) for places in self._places]
        sources[hole], sources[self.hole] = [], [len(linear) + i for i, flag in enumerate(cotangents) if flag]
        return op, [*range(first), *itertools.chain(*sources)], pick(list(self._places[hole]), open_leaves)

    def batched(self, mapped: Mask, members: int) -> tuple[Op, tuple[Out, ...]]:
        """A sweep in lockstep needs one count for all members. Those that bring their own must be recorded anew.

        They do from `RecordCounts`, and from a batched `cond`, which selects each member's tape.
        """
        is_mapped = _unflatten(tape_avals(self.program, self.plan), list(mapped[self.num_loop_operands :]))
        return dataclasses.replace(self, stale=self.stale or is_mapped.count), _all_mapped(self.out_avals)

    def apart(self) -> Op | None:
        return None if self.program.limits.rows_follow_steps else dataclasses.replace(self, stale=True)

    @property
    def nests_loops(self) -> bool:
        return len(self.slots) != 2 or self.hole != 1

    @property
    def keeps_tape(self) -> bool:
        return True

    def own_tape_bytes(self, members: int) -> int:
        records = self.stale and not self.nests_loops
        return records * members * nbytes(tape_avals(self.program, make_plan(self.program, members)))

    def for_lanes(self, summed: Mask) -> tuple[Op, Mask]:
        inputs, tables = jax.tree.leaves(self.program.avals.inputs), self.program.table_shapes
        count, places = (
            len(jax.tree.leaves(self.program.avals.inputs.params)),
            pick(list(range(len(inputs))), self.slots[1]),
        )
        pooled = frozenset(
            i
            for i in pick(places, summed)
            if i < count and is_matrix(inputs[i]) and inputs[i].shape not in tables and inputs[i].dtype.kind == "f"
        )
        return dataclasses.replace(self, over_lanes=pooled), tuple(i in pooled for i in places)

    def for_lowering(self, members: Batch) -> tuple[Op, Batch]:
        """Pool the gradient of large shared parameters over the widest level that sums them."""
        if self.nests_loops or self.program.reads_past:
            return self, members
        avals = self.program.avals.inputs
        is_param = jax.tree.leaves([jax.tree.map(lambda _, i=i: i in (0, 2), part) for i, part in enumerate(avals)])
        for level in sorted(members.levels, key=lambda level: -planned(level.size)):
            kinds = spread(self.slots[1], level.outputs)
            shared = [
                p and not m and k is not Out.MAPPED for p, m, k in zip(is_param, level.mapped, kinds, strict=False)
            ]
            pooled = pick(shared, self.slots[1])
            if (
                planned(level.size) > 1
                and not level.coupled
                and sum(a.size for a in pick(self.out_avals, pooled)) >= _POOLED_SIZE
            ):
                summed = dataclasses.replace(level, outputs=put(level.outputs, pooled, itertools.repeat(Out.SHARED)))
                levels = tuple(summed if other is level else other for other in members.levels)
                return dataclasses.replace(self, pool=Pool(level, _unflatten(avals, shared))), Batch(levels)
        return self, members
