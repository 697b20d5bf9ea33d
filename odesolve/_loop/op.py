"""What the loop's one JAX primitive can compute. Its rules are in `primitive.py`."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Jaxpr, Primitive

from .._core.trees import nbytes
from .._core.types import Leaves, Mask
from .._tracing.jaxprs import walk
from .batch import Batch, Level, Out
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
    def evaluate(self, members: Batch, operands: Leaves) -> Leaves:
        """Compute the outputs. `members` has been mapped over already."""

    @abc.abstractmethod
    def jvp(self, primals: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        """Bind ops for the outputs and their tangents. `None` is a symbolic zero."""

    def batched(self, mapped: Mask, members: int) -> tuple["Op", tuple[Out, ...]]:
        """The op to use once `mapped` operands gain an axis, for `members` in all, and its outputs' kinds."""
        return self, (Out.MAPPED,) * len(self.out_avals)

    def for_lowering(self, members: Batch) -> tuple["Op", Batch]:
        return self, members

    def for_lanes(self, summed: Mask) -> tuple["Op", Mask]:
        """The op for a worker, and those of the `summed` outputs that it gives once for all its lanes."""
        return self, (False,) * len(summed)

    @property
    def used_rows(self) -> Mapping[int, int]:
        """For an output of which only the first rows mean anything, the output that counts them."""
        return {}

    def apart(self) -> "Op | None":
        """The op for groups of members that run apart, on threads or on devices, and so share no tape.

        It may give only the leading outputs; the others are then ones. `None` if the members must stay in lockstep.
        """
        return self

    @property
    def nests_loops(self) -> bool:
        """Whether it evaluates by binding other ops, which then choose for themselves how to run."""
        return False

    @property
    def keeps_tape(self) -> bool:
        """If so, its operands go on with the `effort` of a tape."""
        return False

    def own_tape_bytes(self, members: int) -> int:
        """Of a tape that it records for itself, for so many members in lockstep."""
        return 0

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


def batched_out_avals(op: Op, levels: tuple[Level, ...]) -> Leaves:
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
            program, members = equation.params["op"].program, Batch(equation.params["levels"])
            total += members.size * sum(map(working_bytes, program.jaxprs))
    return total
