"""What a loop does, as functions that hold no arrays.

Each step is written twice. `decide` takes it for the first time, and is never differentiated. `replay`
takes it again from the recorded `choice`, and defines its derivative.

`replay` also gets something to reuse, such as the factors of a matrix, which only saves it work and is never recorded.
It comes from `decide` in forward mode, the sweep passes it from step to step through `renew`, and otherwise it is
zeros.

Both may read the past: the rows that earlier steps wrote to the last stream. As no row changes, the sweep reads them
from the final buffer and adds to its cotangent, and no checkpoint holds them.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Jaxpr

from .._core.avals import Axes, stacked, vary, zeros_of
from .._core.display import Display
from .._core.types import PyTree, Scalar
from .._native.choice import Backend
from .._tracing.closure import Converted
from .._tracing.jaxprs import walk
from .._tracing.primitives import READS

# To go through a whole array of so many entries costs no more than to pick a few of them.
_SHORT = 256
# The padding of rows that may hold anything.
UNSET = object()


def is_matrix(x: Any) -> bool:
    """Whether it is large enough for its gradient to be worth the care that a network's weights get."""
    return x.ndim > 1 and x.size >= 64


class Inputs(NamedTuple):
    """The operands that can be differentiated."""

    params: PyTree  # Constants of `replay`.
    state: PyTree
    row_params: tuple[PyTree, ...]  # Constants of each stream's `row`.
    row_inputs: tuple[PyTree, ...]  # For each stream, arrays of which `row` sees one row.


class Constants(NamedTuple):
    """Those of each function that is not differentiated."""

    cond: PyTree
    decide: PyTree
    meter: PyTree
    revision: PyTree


class Operands(NamedTuple):
    inputs: Inputs
    fixed: PyTree  # `Constants`, to which a derived program adds its own.
    control: PyTree  # The part of the carry that only decisions need.


class Outputs(NamedTuple):
    """The final carry and the streams' buffers. `control` is last, as it alone has no derivative."""

    state: PyTree
    rows: tuple[PyTree, ...]
    control: PyTree


class Span(NamedTuple):
    """The rows `start <= i < stop` of a stream. Each step's span begins where the last one ended."""

    start: Scalar
    stop: Scalar


class Decision(NamedTuple):
    choice: PyTree  # All that `replay` needs besides the state.
    moved: Scalar  # False for a rejected step, which leaves the state alone and is never replayed.
    spans: tuple[Span, ...]


class Recalled(NamedTuple):
    """What a replay gets besides the state."""

    choice: PyTree
    reused: PyTree
    past: PyTree


class Step(NamedTuple):
    state: PyTree
    control: PyTree
    decision: Decision
    feeds: tuple[PyTree, ...]  # For each stream, what its rows are computed from.
    reused: PyTree = None  # For a replay of this step.


@dataclass(frozen=True, eq=False)
class Stream:
    """A write-once buffer. It lies outside the carry, so no checkpoint holds it."""

    length: int
    row: Callable[[PyTree, PyTree, PyTree], PyTree]  # (row_params, feed, row_input) -> row
    row_avals: PyTree
    padding: PyTree  # For each leaf, the scalar in rows that are never written.


@dataclass(frozen=True, eq=False)
class Limits:
    max_steps: int | None  # A bound on the calls of `decide`, which `cond` enforces.
    checkpoints: int | None
    rows_follow_steps: bool = False  # Whether other decisions would change what a row means.
    usual_steps: int | None = None  # A lower bound for which to plan, if few runs come near `max_steps`.


@dataclass(frozen=True, eq=False)
class Meter:
    display: Display
    progress: Callable[..., Scalar]  # From 0 to 1. It takes what `cond` does.


@dataclass(frozen=True, eq=False)
class BoundRevision:
    """A `Revision` whose functions hold no arrays."""

    decide: Converted  # With its calls of `revisable`.
    functions: PyTree  # Each takes what `replay` does.
    plan: Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Program:
    cond: Callable[[PyTree, PyTree, PyTree], Scalar]  # (fixed, state, control)
    decide: Callable[[PyTree, PyTree, PyTree, PyTree], Step]  # (fixed, state, control, past)
    replay: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, tuple[PyTree, ...]]]  # (params, state, Recalled)
    renew: Callable[[PyTree, PyTree, PyTree], PyTree]  # The same arguments, to what that step reuses.
    streams: tuple[Stream, ...]
    avals: Operands
    decision_avals: Decision
    reused_avals: PyTree
    reads_past: bool
    limits: Limits
    effects: frozenset[Any]
    varying: Axes
    jaxprs: tuple[Jaxpr, ...]  # Of the functions as they were first traced.
    backend: Backend
    revision: BoundRevision | None = None
    meter: Meter | None = None
    is_revised: bool = False  # Whether it was made from another, to be differentiated.

    def seen_through(self, unwrap: Callable[..., tuple[PyTree, PyTree, PyTree]]) -> dict[str, Any]:
        """`cond` and `meter` for a derived program, from whose arguments `unwrap` takes this one's."""
        meter = self.meter
        return {
            "cond": lambda *arguments: self.cond(*unwrap(*arguments)),
            "meter": meter and Meter(meter.display, lambda *arguments: meter.progress(*unwrap(*arguments))),
        }

    def afresh(self, choice: PyTree, past: PyTree) -> Recalled:
        return Recalled(choice, zeros_of(self.reused_avals), past)

    def past_in(self, streams: Sequence[PyTree]) -> PyTree:
        """The entry of the stream that steps read, among one for each."""
        return streams[-1] if self.reads_past else None

    @cached_property
    def out_avals(self) -> Outputs:
        rows = tuple(stacked(stream.row_avals, stream.length) for stream in self.streams)
        return Outputs(self.avals.inputs.state, rows, self.avals.control)

    @cached_property
    def axis_names(self) -> frozenset[Any]:
        """The named axes over which the program communicates."""
        return frozenset(effect.name for effect in self.effects if hasattr(effect, "name"))

    @cached_property
    def table_shapes(self) -> frozenset[tuple[int, ...]]:
        """Those of the long arrays of which it reads a part, at a place that it computes."""
        equations = walk(equation for jaxpr in self.jaxprs for equation in jaxpr.eqns)
        tables: list[Any] = [x.invars[0].aval for x in equations if x.primitive.name in READS]
        return frozenset(x.shape for x in tables if x.size > _SHORT)

    @cached_property
    def memo(self) -> dict[Hashable, Any]:
        """What has been worked out about the program."""
        return {}

    @property
    def decides(self) -> bool:
        return bool(self.streams or jax.tree.leaves(self.decision_avals.choice))

    def loop(self, cond: Callable[[Any], Scalar], body: Callable[[Any], Any], init: PyTree) -> PyTree:
        """`lax.while_loop`, with a carry that varies over the program's manual axes."""
        return lax.while_loop(cond, lambda carry: vary(body(carry), self.varying), vary(init, self.varying))
