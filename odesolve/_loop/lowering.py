"""How an op runs: natively on CPU, in lockstep under XLA, or divided among devices."""

import functools
from dataclasses import replace
from typing import Any

from jax.interpreters import mlir

from .._core.avals import flat_mesh, zeros_of
from .._core.errors import InputError
from .._core.forking import history, require_xla
from .._core.materialise import materialise
from .._core.platform import is_exported
from .._core.trees import pick
from .._core.types import Leaves, Mask
from .._native.graph import Unsupported
from .batch import Batch, Level, steps_apart
from .devices import as_traced, divisible_level, is_partitioned, on_devices
from .kernel import with_kernels
from .lockstep import in_lockstep
from .native import in_one_kernel, on_workers
from .op import Op, batched_out_avals
from .straighten import straightened
from .survey import is_wanted, runs_apart


def _with_by_products(outputs: Leaves, op: Op, levels: tuple[Level, ...], keep: Mask, given: int) -> Leaves:
    """The kept ones of the first `given` outputs, and then ones for the others."""
    return [*outputs, *(zeros + 1 for zeros in zeros_of(pick(batched_out_avals(op, levels)[given:], keep[given:])))]


def _decline(op: Op, reason: str) -> None:
    if op.program.backend == "native":
        raise InputError(
            f'The native back end cannot compile this solve: {reason}. "auto" would use XLA for it.'
        ) from None


def _in_xla_kernels(*operands: Any, op: Op, levels: tuple[Level, ...], keep: Mask) -> Leaves:
    history.loops += 1
    if runs_apart(op.program, levels) and (apart := op.apart()) is not None and len(apart.out_avals) == len(keep):
        op = apart
    # XLA would move a table that is an `arange` into the loop, and fill it anew in each step.
    operands = tuple(materialise(x) if x.shape in op.program.table_shapes else x for x in operands)
    return with_kernels(functools.partial(in_lockstep, op=op, levels=levels, keep=keep), *operands)


def on_accelerator(*operands: Any, **params: Any) -> Leaves:
    return straightened(functools.partial(in_lockstep, **params), *operands)


def _on_cpu(*operands: Any, op: Op, levels: tuple[Level, ...], keep: Mask) -> Leaves:
    apart = op.apart() if runs_apart(op.program, levels) else None
    try:
        if apart is not None and not apart.nests_loops and Batch(levels).size:
            given = len(apart.out_avals)
            own = tuple(replace(level, outputs=level.outputs[:given]) for level in levels)
            return _with_by_products(on_workers(apart, own, list(operands), keep[:given]), op, levels, keep, given)
        if apart is None and is_wanted(op.program, Batch(levels).size):
            return in_one_kernel(list(operands), op=op, levels=levels, keep=keep)
    except Unsupported as refusal:
        _decline(op, str(refusal))
    return _in_xla_kernels(*operands, op=op, levels=levels, keep=keep)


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
        _decline(op, "XLA divides the program among devices, and the solve is no batch that divides evenly")
        return in_lockstep(*operands, op=chosen if count == len(keep) else op, levels=levels, keep=keep)

    def bind(operands: Leaves, local: tuple[Level, ...]) -> Leaves:
        return chosen(*operands, levels=tuple(replace(level, outputs=level.outputs[:count]) for level in local))

    outputs = on_devices(bind, list(operands), levels, batched_out_avals(op, levels)[:count], mesh, axes)
    return _with_by_products(pick(outputs, keep[:count]), op, levels, keep, count)


def lower_on_cpu(context: Any, *operands: Any, **params: Any) -> Any:
    if not is_exported(context, if_unknown=True):
        return _lower(_on_cpu, context, *operands, **params)
    _decline(params["op"], "`jax.export` cannot hold its code")
    return _lower(_in_xla_kernels, context, *operands, **params)


def lower_elsewhere(context: Any, *operands: Any, **params: Any) -> Any:
    _decline(params["op"], "it runs only on CPU")
    history.loops += 1
    return _lower(on_accelerator, context, *operands, **params)


def _lower(on_one_device: Any, context: Any, *operands: Any, **params: Any) -> Any:
    require_xla()
    chosen, axis_context = on_one_device, context.module_context.axis_context
    if is_partitioned(axis_context) or any(level.mesh_axes for level in params["levels"]):
        chosen = functools.partial(_evaluate_on_devices, devices=getattr(axis_context, "num_devices", 1))
    rule = mlir.lower_fun(functools.partial(chosen, **params))
    if not any(level.on_device for level in params["levels"]):
        return rule(context, *operands)
    with as_traced(context, next((level.mesh for level in params["levels"] if level.mesh), None)) as local:
        return rule(local, *operands)
