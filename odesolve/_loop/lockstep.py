"""Running an op with all members of its batch in lockstep, or in as few parts as its tape allows."""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from .._core.avals import zeros_of
from .._core.trees import pick
from .._core.types import Leaves, Mask, Scalar
from .batch import Batch, Level, Out
from .op import Op, batched_out_avals
from .tape import room_for_sweep


def in_lockstep(*operands: Any, op: Op, levels: tuple[Level, ...], keep: Mask) -> Leaves:
    divisible = [x for x in levels if isinstance(x.size, int) and x.size > 1 and not (x.coupled or x.mesh_axes)]
    parts = math.ceil(op.own_tape_bytes(Batch(levels).size) / room_for_sweep()) if divisible else 1
    if parts > 1:
        return _in_parts(list(operands), op, levels, keep, max(divisible, key=lambda x: x.size), parts)
    op, members = op.for_lowering(Batch(levels))
    (outputs,) = members.lift(lambda leaves: [op.evaluate(members, leaves)])(list(operands))
    return pick(outputs, keep)


def _part_size(total: int, parts: int) -> int:
    """One that leaves no rest if possible, since a rest is compiled anew."""
    most = max(total // parts, 1)
    return next((size for size in range(most, most // 2, -1) if total % size == 0), most)


def _in_parts(operands: Leaves, op: Op, levels: tuple[Level, ...], keep: Mask, level: Level, parts: int) -> Leaves:
    """One part of the `level` after another."""
    outer = levels[next(i for i, x in enumerate(levels) if x is level) + 1 :]
    kept = pick(list(range(len(keep))), keep)

    def add(start: Scalar, size: int, totals: Leaves) -> Leaves:
        def own(i: int, x: Any) -> Any:
            return lax.dynamic_slice_in_dim(x, start, size, sum(y.mapped[i] for y in outer)) if level.mapped[i] else x

        def joined(i: int, total: Any, x: Any) -> Any:
            if level.outputs[i] is Out.MAPPED:
                return lax.dynamic_update_slice_in_dim(total, x, start, sum(y.outputs[i] is Out.MAPPED for y in outer))
            return total + x if level.outputs[i] is Out.SUMMED else x

        shorter = tuple(replace(x, size=size) if x is level else x for x in levels)
        found = in_lockstep(*map(own, range(len(operands)), operands), op=op, levels=shorter, keep=keep)
        return list(map(joined, kept, totals, found))

    size, init = _part_size(level.size, parts), (jnp.int32(0), zeros_of(pick(batched_out_avals(op, levels), keep)))
    _, totals = op.program.loop(
        lambda x: x[0] + size <= level.size, lambda x: (x[0] + size, add(x[0], size, x[1])), init
    )
    return add(level.size - rest, rest, totals) if (rest := level.size % size) else totals
