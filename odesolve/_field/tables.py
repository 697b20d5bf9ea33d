"""Tables: arrays that a field reads at a place that depends on the time or the state.

A function here has its constants first, then the time, and then the state.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from .._core.kinds import is_traced
from .._core.types import Leaves
from .._tracing.closure import Converted, hoisted
from .._tracing.jaxprs import interpret, opened
from .._tracing.primitives import READS

_DENSE_OUTPUT = "dense_output"  # The name of the jitted function that evaluates one.


class Read(NamedTuple):
    table: int | None  # Its place among the constants; `None` if it is computed.
    sources: frozenset[int]  # The inputs that it is computed from.
    is_invariant: bool  # Whether the table is the same throughout a solve.
    rows: int
    by_time: bool
    by_state: bool
    axes: frozenset[int]  # The constants that decide the place, such as the times of the rows.
    is_dense_output: bool

    @property
    def moves(self) -> bool:
        return self.is_invariant and (self.by_time or self.by_state)


class _Value(NamedTuple):
    sources: frozenset[int] = frozenset()  # The inputs that it depends on.
    place: int | None = None  # If it is an input itself.


def _rows(equation: JaxprEqn, indices: Sequence[frozenset[int]], time: int) -> int:
    shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
    if equation.primitive.name == "gather":
        return max((shape[axis] for axis in equation.params["dimension_numbers"].start_index_map), default=1)
    return max((n for n, sources in zip(shape, indices, strict=True) if max(sources, default=-1) >= time), default=1)


def find_reads(jaxpr: Jaxpr, constants: int) -> list[Read]:
    """Every indexing operation, in order. Those within a branch or an inner loop are not seen."""
    reads = []

    def follow(jaxpr: Jaxpr, operands: Leaves, is_dense: bool) -> Leaves:
        def apply(equation: JaxprEqn, operands: Leaves) -> Leaves:
            values = [x if isinstance(x, _Value) else _Value() for x in operands]
            if equation.primitive.name == "jit":
                inner, own = opened(equation.params["jaxpr"])
                return follow(inner, [*own, *values], is_dense or equation.params["name"] == _DENSE_OUTPUT)
            if equation.primitive.name in READS:
                table, indices = values[0], [x.sources for x in values[1:]]
                used, is_invariant = frozenset().union(*indices), max(table.sources, default=-1) < constants
                by = constants in used, max(used, default=-1) > constants
                rows = _rows(equation, indices, constants)
                reads.append(Read(table.place, table.sources, is_invariant, rows, *by, used, is_dense))
            return [_Value(frozenset().union(*(x.sources for x in values)))] * len(equation.outvars)

        return interpret(jaxpr, operands, apply)

    follow(jaxpr, [_Value(frozenset([i]), i) for i in range(len(jaxpr.invars))], False)
    return reads


def with_tables_hoisted(field: Converted, constants: Leaves) -> tuple[Converted, Leaves]:
    """Compute now any table that the field derives from a traced array, as `u[:, 0]` or `scale * u` is derived.

    Known data times a traced number stay in the field, so that sensitivity control sees that only the number can move.
    """

    def is_derived(read: Read) -> bool:
        return (
            read.moves
            and read.table is None
            and any(is_traced(constants[i]) and constants[i].size >= read.rows for i in read.sources)
        )

    if not any(map(is_derived, find_reads(field.jaxpr, len(constants)))):
        return field, constants
    return hoisted(field, constants, lambda equation: equation.invars[:1] if equation.primitive.name in READS else ())
