"""The one JAX primitive behind every loop. An `Op` says what it computes; the rules here are generic."""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, set_current_trace
from jax.interpreters import ad, batching, mlir, partial_eval

from .._core.avals import flat_mesh, on_mesh_of, zeros_of
from .._core.jaxprs import walk
from .._core.memory import require_memory
from .._core.trees import nbytes, pick, spread
from .._core.types import Leaves, Mask, PyTree
from .devices import as_traced, divisible_level, is_partitioned, on_devices
from .kernel import with_kernels
from .lanes.chunks import in_lanes, suits_lanes
from .members import Level, Members, Out, steps_apart
from .program import Program


@dataclass(frozen=True, eq=False, repr=False)
class Op(abc.ABC):
    """A computation on one member, from a flat list of operands to a flat list of outputs."""

    program: Program

    def __repr__(self) -> str:
        return type(self).__name__

    @property
    @abc.abstractmethod
    def out_avals(self) -> Leaves: ...

    @abc.abstractmethod
    def evaluate(self, members: Members, operands: Leaves) -> Leaves:
        """Compute the outputs. `members` has been mapped over already."""

    @abc.abstractmethod
    def jvp(self, primals: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        """Bind ops for the outputs and their tangents. `None` is a symbolic zero."""

    def batched(self, mapped: Mask, members: int) -> tuple["Op", tuple[Out, ...]]:
        """The op to use once `mapped` operands gain an axis, for `members` in all, and its outputs' kinds."""
        return self, (Out.MAPPED,) * len(self.out_avals)

    def for_lowering(self, members: Members) -> tuple["Op", Members]:
        return self, members

    def apart(self) -> "Op | None":
        """The op for groups of members that run apart, in chunks or on devices, and so share no tape.

        It may give only the leading outputs; the others are then ones. `None` if the members must stay in lockstep.
        """
        return self

    @property
    def nests_loops(self) -> bool:
        """Whether it evaluates by binding other ops, which then choose for themselves how to run."""
        return False

    def scratch_avals(self, members: Members) -> PyTree:
        """Buffers that pass from one chunk of lanes to the next, so that they are cleared only once."""
        return None

    def prepared(self, members: Members, operands: Leaves, scratch: PyTree) -> tuple["Op", PyTree]:
        """The op to evaluate on a chunk, and the scratch after any work on it. Other levels are not yet mapped."""
        return self, scratch

    def primal(self) -> "Op | None":
        """The op that gives this one's leading outputs from its leading operands, if the rest are by-products."""
        return None

    def split(self, operands: Leaves, members: int) -> Leaves:
        """Bind `primal`'s part and then a part that is linear in the other operands."""
        raise NotImplementedError

    def transpose(self, cotangents: Mask, linear: Mask) -> tuple["Op", list[int], list[int]]:
        """The transposed op, where its operands are in `[*operands, *cotangents]`, and whose cotangents it gives."""
        raise NotImplementedError("A loop is not linear in its inputs. Use `jax.vjp`, not `jax.linear_transpose`.")

    @property
    def num_loop_operands(self) -> int:
        return len(jax.tree.leaves(self.program.avals))

    def __call__(self, *operands: Any, levels: tuple[Level, ...] = ()) -> Leaves:
        return loop_p.bind(*operands, op=self, levels=levels, keep=(True,) * len(self.out_avals))


loop_p = Primitive("odesolve_loop")
loop_p.multiple_results = True


def _out_avals(op: Op, levels: tuple[Level, ...]) -> Leaves:
    avals = op.out_avals
    for level in levels:
        avals = [
            level.stacked(aval) if how is Out.MAPPED else aval for aval, how in zip(avals, level.outputs, strict=True)
        ]
    return avals


def working_bytes(jaxpr: Jaxpr) -> int:
    """A bound on the memory that running `jaxpr` takes: that of all its values, and those of a step of each loop."""
    total = 0
    for equation in walk(jaxpr.eqns):
        total += nbytes([x.aval for x in equation.outvars if hasattr(x.aval, "shape")])
        if equation.primitive is loop_p:
            program, members = equation.params["op"].program, Members(equation.params["levels"])
            total += members.size * sum(map(working_bytes, program.jaxprs))
    return total


def _abstract(*operands: Any, op: Op, levels: tuple[Level, ...], keep: Mask) -> tuple[Leaves, set[Any]]:
    bound = [level.name for level in levels]
    effects = {effect for effect in op.program.effects if getattr(effect, "name", None) not in bound}
    return on_mesh_of(operands, pick(_out_avals(op, levels), keep)), effects


def _evaluate(*operands: Any, op: Op, levels: tuple[Level, ...], keep: Mask) -> Leaves:
    op, members = op.for_lowering(Members(levels))
    (outputs,) = members.lift(lambda leaves: [op.evaluate(members, leaves)])(list(operands))
    return pick(outputs, keep)


def _with_by_products(outputs: Leaves, op: Op, levels: tuple[Level, ...], keep: Mask) -> Leaves:
    return pick([*outputs, *(zeros + 1 for zeros in zeros_of(_out_avals(op, levels)[len(outputs) :]))], keep)


def _evaluate_on_cpu(*operands: Any, op: Op, levels: tuple[Level, ...], keep: Mask) -> Leaves:
    if (apart := op.apart()) is not None and suits_lanes(op.program, levels):
        if not apart.nests_loops:
            return _with_by_products(in_lanes(apart, levels, list(operands)), op, levels, keep)
        op = apart
    return with_kernels(functools.partial(_evaluate, op=op, levels=levels, keep=keep), *operands)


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
        return _evaluate(*operands, op=chosen if count == len(keep) else op, levels=levels, keep=keep)

    def bind(operands: Leaves, local: tuple[Level, ...]) -> Leaves:
        return chosen(*operands, levels=tuple(replace(level, outputs=level.outputs[:count]) for level in local))

    outputs = on_devices(bind, list(operands), levels, _out_avals(op, levels)[:count], mesh, axes)
    return _with_by_products(outputs, op, levels, keep)


def _lower(on_one_device: Any, context: Any, *operands: Any, **params: Any) -> Any:
    evaluate, axis_context = on_one_device, context.module_context.axis_context
    if is_partitioned(axis_context) or any(level.mesh_axes for level in params["levels"]):
        evaluate = functools.partial(_evaluate_on_devices, devices=getattr(axis_context, "num_devices", 1))
    lower = mlir.lower_fun(functools.partial(evaluate, **params))
    if not any(level.on_device for level in params["levels"]):
        return lower(context, *operands)
    with as_traced(context, next((level.mesh for level in params["levels"] if level.mesh), None)) as local:
        return lower(local, *operands)


def _jvp(primals: Leaves, tangents: Leaves, *, op: Op, levels: tuple[Level, ...], keep: Mask) -> tuple[Leaves, Leaves]:
    given = [None if isinstance(t, ad.Zero) or t.dtype == jax.dtypes.float0 else t for t in tangents]
    outputs, out_tangents = Members(levels).lift(op.jvp)(list(primals), given)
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

    op, kinds = op.batched(mapped, Members(levels).size * axis.size)
    name = axis.name if coupled else f"odesolve_members_{len(levels)}"
    sharded = (tuple(axis.explicit_mesh_axis), flat_mesh(1, list(operands))) if axis.explicit_mesh_axis else ()
    front = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True)]
    levels = (
        *levels,
        Level(axis.size, name, coupled, axis.spmd_name, mapped, kinds, *sharded),
    )
    require_memory(
        nbytes(_out_avals(op, levels)),
        f"The outputs and checkpoints of a batch of {Members(levels).size:,} loops",
        "Use smaller batches, save less, or lower `max_steps`.",
    )
    outputs = loop_p.bind(*front, op=op, levels=levels, keep=keep)
    return outputs, [0 if how is Out.MAPPED else None for how in pick(list(kinds), keep)]


def _splits(op: Op, unknown: Sequence[bool]) -> bool:
    count = op.num_loop_operands
    return op.primal() is not None and not any(unknown[:count]) and any(unknown[count:])


def _partial_eval(trace: Any, *tracers: Any, **params: Any) -> Leaves:
    """Reverse mode starts here: known primals and unknown tangents part a fused forward-mode loop."""
    op, members = params["op"], Members(params["levels"])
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


loop_p.def_impl(_evaluate)
loop_p.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(loop_p, functools.partial(_lower, _evaluate))
mlir.register_lowering(loop_p, functools.partial(_lower, _evaluate_on_cpu), platform="cpu")
ad.primitive_jvps[loop_p] = _jvp
ad.primitive_transposes[loop_p] = _transpose
batching.fancy_primitive_batchers[loop_p] = _batch
partial_eval.custom_partial_eval_rules[loop_p] = _partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[loop_p] = _partial_eval_under_checkpoint
partial_eval.dce_rules[loop_p] = _drop_unused
