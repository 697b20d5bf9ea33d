"""Running a loop on the native back end."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, mapped_aval

from .._core.avals import avals_of, mesh_of
from .._core.kinds import is_traced
from .._core.trees import pick
from .._core.types import Leaves, Mask, PyTree
from .._native.batches import Members, call_members
from .._native.call import call, image_of
from .._native.direct import Image
from .._native.fusing import fused
from .._native.graph import Unsupported
from .._native.readiness import may_be_native
from .._native.translate import INLINED, Piece
from .._native.workers import Rows
from .._tracing.jaxprs import walk
from .._tracing.jit import split_arrays
from .batch import Batch, Level, Out, steps_apart
from .lockstep import in_lockstep
from .op import Op, loop_p
from .program import Program
from .reporting import reporting_loop
from .survey import is_dense, is_wanted, lanes_for, require_room_for_sums, runs_apart

# A meter sees a batch in so many slabs, of at least so many members.
_SLABS, _SMALLEST_SLAB = 50, 32


def in_one_kernel(operands: Leaves, **params: Any) -> Leaves:
    return call(jax.make_jaxpr(functools.partial(in_lockstep, **params))(*avals_of(operands)), operands)


def _inlined(equation: JaxprEqn) -> Any:
    program, levels = equation.params["op"].program, equation.params["levels"]
    if runs_apart(program, levels) or not is_wanted(program, Batch(levels).size):
        raise Unsupported("it has a batch of solves inside it, or one that is left to XLA")
    return jax.make_jaxpr(functools.partial(in_lockstep, **equation.params))(*(x.aval for x in equation.invars))


INLINED[loop_p.name] = _inlined


class _Apart:
    """The levels that step apart, as one flat list of members. Here the outermost level comes first."""

    def __init__(self, program: Program, levels: Sequence[Level]) -> None:
        self._all = [(level, steps_apart(program, level)) for level in reversed(levels)]
        self.levels = [level for level, apart in self._all if apart]
        self.others = Batch(tuple(level for level, apart in reversed(self._all) if not apart))
        self.shape = tuple(level.size for level in self.levels)

    def _axes(self, has_axis: Callable[[Level], bool]) -> list[int]:
        return [i for i, apart in enumerate(apart for level, apart in self._all if has_axis(level)) if apart]

    def fronted(self, i: int, x: Any) -> Any:
        """Operand `i` with the axes of these levels in front."""
        axes = self._axes(lambda level: level.mapped[i])
        return jnp.moveaxis(x, axes, range(len(axes))) if axes else x

    def sums(self, i: int) -> bool:
        """Whether output `i` is one sum over all members."""
        return all(level.outputs[i] is Out.SUMMED for level in self.levels)

    def collected(self, i: int, x: Array) -> Array:
        """Output `i`, from a row for each member or, if it is a sum, for each group of them."""
        x = x.sum(0, x.dtype) if self.sums(i) else x.reshape(*self.shape, *x.shape[1:])
        if not self.sums(i) and (
            summed := [axis for axis, level in enumerate(self.levels) if level.outputs[i] is Out.SUMMED]
        ):
            x = x.sum(summed, x.dtype)
        axes = self._axes(lambda level: level.outputs[i] is Out.MAPPED)
        return jnp.moveaxis(x, range(len(axes)), axes)


def _one_of(aval: Any, axes: int) -> Any:
    return functools.reduce(lambda aval, _: mapped_aval(aval.shape[0], 0, aval), range(axes), aval)


def on_workers(op: Op, levels: tuple[Level, ...], operands: Leaves, keep: Mask) -> Leaves:
    """The kept outputs of an op whose members run apart."""
    batch, program = _Apart(op.program, levels), op.program
    members = Members(batch.shape, [[level.mapped[i] for level in batch.levels] for i in range(len(operands))])
    fronted, total = [batch.fronted(i, x) for i, x in enumerate(operands)], math.prod(batch.shape)
    lanes, pooled = lanes_for(program, levels), (False,) * len(keep)
    if lanes > 1 and is_dense(program) and program.meter is None:
        op, pooled = op.for_lanes(tuple(map(batch.sums, range(len(keep)))))
    require_room_for_sums(op, levels, pooled, lanes)

    def member(is_member: Array, *leaves: Any) -> Leaves:
        # Lanes that sweep a tape step together, so that each checkpoint is one contiguous read.
        together = Batch(batch.others.levels, lanes if op.keeps_tape else 1, True, is_member)
        return pick(batch.others.lift(lambda leaves: [op.evaluate(together, leaves)])(list(leaves))[0], keep)

    avals = (_one_of(jax.typeof(x), sum(f)) for x, f in zip(fronted, members.flags, strict=True))
    closed, kept = jax.make_jaxpr(member)(True, *avals), np.flatnonzero(keep).tolist()
    used = {kept.index(i): kept.index(count) for i, count in op.used_rows.items() if i in kept and count in kept}
    rows = Rows(tuple(pick(pooled, keep)), {} if batch.others else used)
    run = functools.partial(call_members, closed, fronted, members, lanes, not (op.keeps_tape or op.used_rows), rows)
    if program.meter is not None:
        found = _in_slabs(program, run, closed.out_avals, total)
    elif op.keeps_tape and 1 < lanes < total / 2 and (efforts := fronted[op.num_loop_operands]).shape == batch.shape:
        # Lanes wait for the slowest among them, so members of like effort go together.
        order = jnp.argsort(-efforts.ravel()).astype(np.int32)
        places = jnp.zeros_like(order).at[order].set(lax.iota(np.int32, total))
        found = [x if is_pooled else x[places] for x, is_pooled in zip(run(order), rows.pooled, strict=True)]
    else:
        found = run()
    return list(map(batch.collected, kept, found))


def _in_slabs(program: Program, run: Callable[[Array], Leaves], avals: Leaves, total: int) -> Leaves:
    """The last slab overlaps the one before it."""
    size = min(max(math.ceil(total / _SLABS), _SMALLEST_SLAB), total)

    def slab(carry: tuple[Array, Leaves]) -> tuple[Array, Leaves]:
        start = jnp.minimum(carry[0], total - size)
        rows = zip(carry[1], run(start + lax.iota(np.int32, size)), strict=True)
        return start + size, [lax.dynamic_update_slice_in_dim(x, new, start, 0) for x, new in rows]

    assert program.meter is not None
    init = jnp.int32(0), [jnp.zeros((total, *x.shape), x.dtype) for x in avals]
    return reporting_loop(program, program.meter.display, lambda x: x[0] < total, slab, init, lambda x: x[0] / total)[1]


def _has_only_wanted_loops(jaxpr: Jaxpr) -> bool:
    loops = [x.params for x in walk(jaxpr.eqns) if x.primitive is loop_p]
    return all(is_wanted(x["op"].program) and not x["levels"] for x in loops)


def as_image(jaxpr: Jaxpr, constants: Leaves) -> Image | None:
    """A function whose first inputs are `constants` as one kernel that Python can call, if its loops are native."""
    if jaxpr.effects or not (may_be_native() and _has_only_wanted_loops(jaxpr)):
        return None
    count = len(constants)
    try:
        return image_of(Piece(jaxpr.invars[count:], jaxpr.eqns, jaxpr.outvars, jaxpr.invars[:count], constants))
    except Unsupported:
        return None


def with_its_loops(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fn`, compiled in one kernel with its loops if they are native. It is to be called under `jax.jit`."""

    @functools.wraps(fn)
    def whole(*args: PyTree) -> PyTree:
        arrays, skeleton = split_arrays(args, is_traced)
        is_plain = jax.sharding.get_abstract_mesh().empty and mesh_of(arrays) is None and not jax.config.jax_disable_jit  # type: ignore[attr-defined]
        if not (may_be_native() and is_plain):
            return fn(*args)
        outputs, shape = fused(
            lambda x: split_arrays(fn(*skeleton.fill(x)), is_traced), arrays, only_if=_has_only_wanted_loops
        )
        return shape.fill([x if is_traced(x) else jnp.asarray(x) for x in outputs])

    return whole
