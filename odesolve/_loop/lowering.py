"""How an op runs: in lockstep, in lanes on CPU, or divided among devices."""

import functools
from dataclasses import replace
from typing import Any

from jax.interpreters import mlir

from .._core.avals import flat_mesh, zeros_of
from .._core.materialise import materialise
from .._core.trees import pick
from .._core.types import Leaves, Mask
from .batch import Batch, Level, steps_apart
from .devices import as_traced, divisible_level, is_partitioned, on_devices
from .kernel import with_kernels
from .lanes.chunks import in_lanes, suits_lanes
from .op import Op, batched_out_avals


def evaluate(*operands: Any, op: Op, levels: tuple[Level, ...], keep: Mask) -> Leaves:
    op, members = op.for_lowering(Batch(levels))
    (outputs,) = members.lift(lambda leaves: [op.evaluate(members, leaves)])(list(operands))
    return pick(outputs, keep)


def _with_by_products(outputs: Leaves, op: Op, levels: tuple[Level, ...], keep: Mask) -> Leaves:
    return pick([*outputs, *(zeros + 1 for zeros in zeros_of(batched_out_avals(op, levels)[len(outputs) :]))], keep)


def evaluate_on_cpu(*operands: Any, op: Op, levels: tuple[Level, ...], keep: Mask) -> Leaves:
    # XLA would move a table that is an `arange` into the loop, and fill it anew in each step.
    operands = tuple(materialise(x) if x.shape in op.program.table_shapes else x for x in operands)
    if (apart := op.apart()) is not None and suits_lanes(op.program, levels):
        if not apart.nests_loops:
            return _with_by_products(in_lanes(apart, levels, list(operands)), op, levels, keep)
        op = apart
    return with_kernels(functools.partial(evaluate, op=op, levels=levels, keep=keep), *operands)


def _evaluate_on_devices(*operands: Any, op: Op, levels: tuple[Level, ...], keep: Mask, devices: int) -> Leaves:
    apart, candidates = op.apart(), [level for level in levels if steps_apart(op.program, level)]
    chosen = apart if apart is not None and candidates else op
    count, mesh = len(chosen.out_avals), flat_mesh(devices, list(operands))
    if any(level.mesh_axes for level in levels):  # An op that cannot be divided is repeated on each device.
        axes = [() if apart is None and candidates else level.mesh_axes for level in levels]
    elif (
        apart is not None
        and not op.program.effects
        and (divided := divisible_level(levels, candidates, mesh, list(operands)))
    ):
        axes = [mesh.axis_names if level is divided else () for level in levels]
    else:
        return evaluate(*operands, op=chosen if count == len(keep) else op, levels=levels, keep=keep)

    def bind(operands: Leaves, local: tuple[Level, ...]) -> Leaves:
        return chosen(*operands, levels=tuple(replace(level, outputs=level.outputs[:count]) for level in local))

    outputs = on_devices(bind, list(operands), levels, batched_out_avals(op, levels)[:count], mesh, axes)
    return _with_by_products(outputs, op, levels, keep)


def lower(on_one_device: Any, context: Any, *operands: Any, **params: Any) -> Any:
    chosen, axis_context = on_one_device, context.module_context.axis_context
    if is_partitioned(axis_context) or any(level.mesh_axes for level in params["levels"]):
        chosen = functools.partial(_evaluate_on_devices, devices=getattr(axis_context, "num_devices", 1))
    rule = mlir.lower_fun(functools.partial(chosen, **params))
    if not any(level.on_device for level in params["levels"]):
        return rule(context, *operands)
    with as_traced(context, next((level.mesh for level in params["levels"] if level.mesh), None)) as local:
        return rule(local, *operands)
