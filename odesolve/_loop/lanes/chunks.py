"""Which batches run in lanes, and cutting them into chunks."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import mapped_aval

from ..._core.avals import avals_of, on_mesh_of, stacked, zeros_of
from ..._core.closure import Converted, closure_convert
from ..._core.jaxprs import walk
from ..._core.types import Leaves, PyTree
from ..batch import LANES, Batch, Level, Out, Patience, steps_apart
from ..kernel import operation_sizes, with_kernels
from ..program import Program
from ..reporting import reporting_loop
from .arrays import Laned, widened
from .interpreter import Chunk

# LLVM unrolls a loop over fewer before it would vectorise it. More wait longer for their slowest member.
_LANES = 64
# A smaller batch runs in lockstep, which compiles sooner.
_FEWEST_MEMBERS = 16
# Larger operations fill the SIMD registers by themselves.
_LARGEST_OPERATION = 800
# A library multiplies larger matrices faster, which decides once they are a third of the work, as in a network.
_LARGEST_PRODUCT = 100
_LEFT_TO_LOCKSTEP = frozenset({"ffi_call", "odesolve_callback", "odesolve_loop", "odesolve_raise", "pure_callback"})


class Work(Protocol):
    """See `Op`."""

    @property
    def program(self) -> Program: ...

    def evaluate(self, members: Batch, operands: Leaves) -> Leaves: ...

    def scratch_avals(self, members: Batch) -> PyTree: ...

    def prepared(self, members: Batch, operands: Leaves, scratch: PyTree) -> tuple["Work", PyTree]: ...


def _is_small(program: Program) -> bool:
    equations = [equation for jaxpr in program.jaxprs for equation in walk(jaxpr.eqns)]
    if any(equation.primitive.name in _LEFT_TO_LOCKSTEP for equation in equations):
        return False
    sizes = operation_sizes(equations)
    products = sum(size for name, size in sizes if name == "dot_general" and size > _LARGEST_PRODUCT)
    return all(size <= _LARGEST_OPERATION for _, size in sizes) and 3 * products <= sum(size for _, size in sizes)


def suits_lanes(program: Program, levels: Sequence[Level]) -> bool:
    """It stays true under a further `vmap`, so a sweep can tell whether its run may have been in lanes."""
    members = math.prod(level.size for level in levels if steps_apart(program, level))
    return members >= _FEWEST_MEMBERS and not program.effects and _is_small(program)


class _Batch:
    """The levels that step apart, as one flat list of members. Here the outermost level comes first."""

    def __init__(self, program: Program, levels: Sequence[Level]) -> None:
        self._all = [(level, steps_apart(program, level)) for level in reversed(levels)]
        self.levels = [level for level, apart in self._all if apart]
        self.others = Batch(tuple(level for level, apart in reversed(self._all) if not apart))
        self.shape = tuple(level.size for level in self.levels)

    def _axes(self, has_axis: Callable[[Level], bool]) -> list[int]:
        return [i for i, apart in enumerate(apart for level, apart in self._all if has_axis(level)) if apart]

    def fronted(self, i: int, x: Any) -> tuple[Any, list[bool]]:
        """Operand `i` with the axes of these levels in front, and which of them it has."""
        axes = self._axes(lambda level: level.mapped[i])
        return jnp.moveaxis(x, axes, range(len(axes))) if axes else x, [level.mapped[i] for level in self.levels]

    def collected(self, i: int, x: Array) -> Array:
        """Output `i`, from a row for each member."""
        x = x.reshape(*self.shape, *x.shape[1:])
        if summed := [axis for axis, level in enumerate(self.levels) if level.outputs[i] is Out.SUMMED]:
            x = x.sum(summed, x.dtype)
        axes = self._axes(lambda level: level.outputs[i] is Out.MAPPED)
        return jnp.moveaxis(x, range(len(axes)), axes)


def _one_chunk(work: Work, others: Batch, lanes: Level, avals: Leaves, impatient: bool) -> tuple[Converted, Leaves]:
    """One member's program, from its operands, scratch and patience to its outputs, scratch and whether it was left."""
    scratch, structure = jax.tree.flatten(work.scratch_avals(Batch((lanes,))))

    def member(leaves: Leaves, scratch: Leaves, endless: Array) -> tuple[Leaves, Leaves, Array]:
        patience = Patience(endless)
        alone = Batch((lanes,), patience if impatient else None)
        ready, kept = work.prepared(alone, leaves, structure.unflatten(scratch))
        members = Batch((*others.levels, lanes)) if others or ready is not work else alone
        outputs = others.lift(lambda leaves: [ready.evaluate(members, leaves)])(leaves)[0]
        return outputs, jax.tree.leaves(kept), jnp.array(False) if patience.abandoned is None else patience.abandoned

    return closure_convert(member, avals, on_mesh_of(avals, scratch), np.False_)


def in_lanes(work: Work, levels: Sequence[Level], operands: Leaves) -> Leaves:
    """The outputs of `work` for all members. They wait in a queue, which the stragglers join again."""
    batch = _Batch(work.program, levels)
    total, fronted = math.prod(batch.shape), [batch.fronted(i, x) for i, x in enumerate(operands)]
    lanes = Level(min(_LANES, total), LANES, False, None, (), ())
    avals = [_one_of(avals_of(x), sum(flags)) for x, flags in fronted]
    member, constants = _one_chunk(work, batch.others, lanes, avals, total > 2 * lanes.size)
    laned = [*(any(flags) for _, flags in fronted), *[True] * len(member.out_avals[1]), False]

    def solve(*arrays: Array) -> Leaves:
        given = [Laned(x) if flag else x for x, flag in zip(arrays, laned, strict=True)]
        return [widened(x, lanes.size) for x in Chunk(lanes).run(member.jaxpr, [*constants, *given])]

    def chunk(carry: tuple[_Queue, Leaves, Leaves]) -> tuple[_Queue, Leaves, Leaves]:
        queue, outputs, scratch = carry
        numbers, again = queue.front(lanes.size, total), queue.start >= total
        taken = [_taken(*operand, _unravelled(numbers, batch.shape)) for operand in fronted]
        *found, abandoned = with_kernels(solve, *taken, *scratch, again, lanes=lanes.size)
        written = [
            old.at[numbers].set(jnp.moveaxis(new, -1, 0), mode="promise_in_bounds", wrap_negative_indices=False)
            for old, new in zip(outputs, found, strict=False)
        ]
        return queue.advanced(numbers, abandoned, total), written, found[len(outputs) :]

    empty = stacked(member.out_avals[0], total), [stacked(x, lanes.size, x.ndim) for x in member.out_avals[1]]
    start = _Queue(jnp.arange(2 * total + lanes.size, dtype=np.int32), jnp.int32(0), jnp.int32(total)), *zeros_of(empty)
    _, outputs, _ = _until_empty(work.program, chunk, start)
    return [batch.collected(i, x) for i, x in enumerate(outputs)]


def _until_empty(program: Program, chunk: Callable[[Any], Any], start: Any) -> Any:
    def waiting(carry: Any) -> Array:
        return carry[0].start < carry[0].stop

    if program.meter is None:
        return program.loop(waiting, chunk, start)
    return reporting_loop(program, program.meter.display, waiting, chunk, start, lambda x: x[0].start / x[0].stop)


class _Queue(NamedTuple):
    """All `total` members, and then those that were abandoned. No chunk mixes the two."""

    numbers: Array
    start: Array
    stop: Array

    def _end(self, total: int) -> Array:
        return jnp.where(self.start < total, total, self.stop)

    def front(self, lanes: int, total: int) -> Array:
        """Spare lanes repeat the last member."""
        return self.numbers[jnp.minimum(self.start + np.arange(lanes, dtype=np.int32), self._end(total) - 1)]

    def advanced(self, front: Array, abandoned: Array, total: int) -> "_Queue":
        abandoned &= self.start + np.arange(len(front), dtype=np.int32) < total
        ranks = jnp.cumsum(abandoned, dtype=np.int32)
        numbers = self.numbers.at[jnp.where(abandoned, self.stop + ranks - 1, len(self.numbers) - 1)].set(front)
        return _Queue(numbers, jnp.minimum(self.start + len(front), self._end(total)), self.stop + ranks[-1])


def _one_of(aval: Any, axes: int) -> Any:
    for _ in range(axes):
        aval = mapped_aval(aval.shape[0], 0, aval)
    return aval


def _unravelled(numbers: Array, shape: Sequence[int]) -> list[Array]:
    places: list[Array] = []
    for size in (np.array(x, numbers.dtype) for x in shape[:0:-1]):
        numbers, places = lax.div(numbers, size), [lax.rem(numbers, size), *places]
    return [numbers, *places]


def _taken(x: Array, flags: Sequence[bool], places: Sequence[Array]) -> Array:
    index = tuple(place for place, flag in zip(places, flags, strict=True) if flag)
    return jnp.moveaxis(x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False), 0, -1) if index else x
