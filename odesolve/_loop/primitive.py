"""The rules of the one JAX primitive behind every loop. An `Op` says what it computes, so they are generic."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, set_current_trace
from jax.interpreters import ad, batching, mlir, partial_eval

from .._core.avals import flat_mesh, on_mesh_of
from .._core.memory import require_memory
from .._core.trees import nbytes, pick, planned, spread
from .._core.types import Leaves, Mask
from .batch import Batch, Level, Out
from .lockstep import in_lockstep
from .lowering import lower_elsewhere, lower_on_cpu
from .op import Op, batched_out_avals, loop_p


def _abstract(*operands: Any, op: Op, levels: tuple[Level, ...], keep: Mask) -> tuple[Leaves, set[Any]]:
    bound = [level.name for level in levels]
    effects = {effect for effect in op.program.effects if getattr(effect, "name", None) not in bound}
    return on_mesh_of(operands, pick(batched_out_avals(op, levels), keep)), effects


def _jvp(primals: Leaves, tangents: Leaves, *, op: Op, levels: tuple[Level, ...], keep: Mask) -> tuple[Leaves, Leaves]:
    given = [None if isinstance(t, ad.Zero) or t.dtype == jax.dtypes.float0 else t for t in tangents]
    outputs, out_tangents = Batch(levels).lift(op.jvp)(list(primals), given)
    pairs = [
        (x, ad.Zero(jax.typeof(x).to_tangent_aval()) if t is None else t)
        for x, t, flag in zip(outputs, out_tangents, keep, strict=True)
        if flag
    ]
    return [x for x, _ in pairs], [t for _, t in pairs]


def _batch(
    axis: Any, operands: Leaves, dims: Sequence[int | None], *, op: Op, levels: tuple[Level, ...], keep: Mask
) -> tuple[Leaves, list[int | None]]:
    mapped = tuple(dim is not None for dim in dims)
    coupled = axis.name in op.program.axis_names and all(axis.name != level.name for level in levels)
    if not (coupled or any(mapped)):
        outputs = loop_p.bind(*operands, op=op, levels=levels, keep=keep)
        return outputs, [None] * len(outputs)

    op, kinds = op.batched(mapped, Batch(levels).size * planned(axis.size))
    name = axis.name if coupled else f"odesolve_members_{len(levels)}"
    sharded = (tuple(axis.explicit_mesh_axis), flat_mesh(1, list(operands))) if axis.explicit_mesh_axis else ()
    front = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True)]
    levels = (
        *levels,
        Level(axis.size, name, coupled, axis.spmd_name, mapped, kinds, *sharded),
    )
    require_memory(
        nbytes(batched_out_avals(op, levels)),
        f"The outputs and checkpoints of a batch of {Batch(levels).size:,} loops",
        "Use smaller batches, save less, or lower `max_steps`.",
    )
    outputs = loop_p.bind(*front, op=op, levels=levels, keep=keep)
    return outputs, [0 if how is Out.MAPPED else None for how in pick(list(kinds), keep)]


def _splits(op: Op, unknown: Sequence[bool]) -> bool:
    count = op.num_loop_operands
    return op.primal() is not None and not any(unknown[:count]) and any(unknown[count:])


def _partial_eval(trace: Any, *tracers: Any, **params: Any) -> Leaves:
    """Reverse mode starts here: known primals and unknown tangents part a fused forward-mode loop."""
    op, members = params["op"], Batch(params["levels"])
    if not _splits(op, [not tracer.is_known() for tracer in tracers]):
        return trace.default_process_primitive(loop_p, tracers, params)
    with set_current_trace(trace):
        (outputs,) = members.lift(lambda leaves: [op.split(leaves, members.size)])(list(tracers))
    return pick(outputs, params["keep"])


def _primal_equation(equation: JaxprEqn) -> JaxprEqn:
    op, levels, keep = (equation.params[key] for key in ("op", "levels", "keep"))
    primal = op.primal()
    inputs, outputs = op.num_loop_operands, len(primal.out_avals)
    levels = tuple(replace(level, mapped=level.mapped[:inputs], outputs=level.outputs[:outputs]) for level in levels)
    return equation.replace(
        invars=equation.invars[:inputs],
        outvars=equation.outvars[: sum(keep[:outputs])],
        params={"op": primal, "levels": levels, "keep": keep[:outputs]},
    )


def _partial_eval_under_checkpoint(
    saveable: Any, unknown: Sequence[bool], instantiated: Sequence[bool], equation: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn, list[bool], list[bool], Leaves]:
    """A loop is always recomputed under `jax.checkpoint`, as `lax.while_loop` is."""
    residuals = [v for v, flag in zip(equation.invars, instantiated, strict=True) if not flag]
    known = None
    if not any(unknown):
        known = equation
    elif _splits(equation.params["op"], unknown):
        known = _primal_equation(equation)
    count, total = len(known.outvars) if known else 0, len(equation.outvars)
    return known, equation, [i >= count for i in range(total)], [True] * total, residuals


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation = rest[-1]  # Newer JAX puts an argument before it.
    if not any(used) and all(hasattr(effect, "name") for effect in equation.effects):
        return [False] * len(equation.invars), None
    keep = tuple(bool(flag) for flag in spread(equation.params["keep"], used))
    pruned = equation.replace(outvars=pick(list(equation.outvars), used), params={**equation.params, "keep": keep})
    primal = equation.params["op"].primal()
    if primal is not None and not any(keep[len(primal.out_avals) :]):
        pruned = _primal_equation(pruned)
    return [i < len(pruned.invars) for i in range(len(equation.invars))], pruned


def _transpose(cotangents: Leaves, *operands: Any, op: Op, levels: tuple[Level, ...], keep: Mask) -> Leaves:
    given = [None if isinstance(x, ad.Zero) else x for x in spread(keep, cotangents)]
    results: Leaves = [None] * len(operands)
    if all(x is None for x in given):
        return results
    linear = tuple(map(ad.is_undefined_primal, operands))
    transposed, sources, targets = op.transpose(tuple(x is not None for x in given), linear)

    def transpose_level(level: Level) -> Level:
        mapped = (*level.mapped, *(how is Out.MAPPED for how in level.outputs))
        outputs = tuple(Out.MAPPED if level.mapped[i] else Out.SUMMED for i in targets)
        return replace(level, mapped=tuple(mapped[i] for i in sources), outputs=outputs)

    values = [*operands, *given]
    outputs = transposed(*(values[i] for i in sources), levels=tuple(map(transpose_level, levels)))
    for i, output in zip(targets, outputs, strict=True):
        results[i] = output
    return results


loop_p.def_impl(in_lockstep)
loop_p.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(loop_p, lower_elsewhere)
mlir.register_lowering(loop_p, lower_on_cpu, platform="cpu")
ad.primitive_jvps[loop_p] = _jvp
ad.primitive_transposes[loop_p] = _transpose
batching.fancy_primitive_batchers[loop_p] = _batch
partial_eval.custom_partial_eval_rules[loop_p] = _partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[loop_p] = _partial_eval_under_checkpoint
partial_eval.dce_rules[loop_p] = _drop_unused
