"""A jaxpr without its calls, in few operations on arrays of real numbers."""

import contextlib
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend import source_info_util

from .._tracing.jaxprs import walk
from .code import Code
from .tiles import Shape


class Unsupported(Exception):
    """It holds the reason, as the end of a sentence."""


def place_of(equations: Iterable[Any]) -> str:
    """The user's line, from the first that has one."""
    return next((f", at {place}" for x in equations if (place := source_info_util.summarize(x.source_info))), "")


def require_no_effects(closed: Any) -> None:
    for effect in closed.effects:
        place = place_of(x for x in list(walk(closed.eqns))[::-1] if x.effects)
        raise Unsupported(f"it cannot have the effect {type(effect).__name__}, as a print or a collective has{place}")


@dataclass(eq=False, slots=True)
class Var:
    shape: Shape
    dtype: np.dtype
    depth: int = 0  # Of the branches and loops in which it is defined.
    is_static: bool = False  # Whether it follows from constants alone.
    is_sparse: bool = False  # Whether it may hold structural zeros.
    is_varying: bool = False  # Whether it may differ between lanes.
    is_indexed: bool = False  # Whether it is read or written at many places that are not static.
    bounds: tuple[int, int] | None = (
        None  # The least and the greatest value that it can hold, if it is a known index or flag.
    )
    uses: int = 0
    origin: "tuple[str, Var] | None" = None  # The function of one array that gave it, and that array.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def argument_of(self, *names: str) -> "Var | None":
        """That of which it is these functions, the outermost first."""
        if not names:
            return self
        return self.origin[1].argument_of(*names[1:]) if self.origin and self.origin[0] == names[0] else None

    def fits_registers(self, code: Code) -> bool:
        """A loop over long rows is as fast, and far shorter. But it cannot skip zeros."""
        return self.size <= code.limit and (
            code.lanes > 1 or self.is_sparse or max(self.shape, default=0) <= 8 * code.width or not self.size
        )


@dataclass(eq=False, slots=True)
class Node:
    """The blocks of a `cond` are its branches. Those of a `while` are its test and its body, which see the carry as
    the node's own outputs. A block may read any variable that is defined before it.
    """

    name: str
    inputs: Sequence[Var]
    outputs: Sequence[Var]
    params: dict[str, Any]
    blocks: Sequence["Block"] = ()
    equations: Sequence[Any] = ()  # The one that it came from, and the calls around that.
    live: frozenset[Var] = frozenset()  # The arrays that are read after it begins, if it may write in place.


@dataclass(eq=False, slots=True)
class Block:
    nodes: list[Node] = field(default_factory=list)
    results: Sequence[Var] = ()


# Each call of these has its own effect or result.
IMPURE = frozenset(
    {"odesolve_claim", "odesolve_count_lanes", "odesolve_host", "odesolve_put", "odesolve_sum_lanes", "unsupported"}
)


def all_nodes(block: Block) -> Iterator[Node]:
    for node in block.nodes:
        yield node
        for inner in node.blocks:
            yield from all_nodes(inner)


def bounds_of(numbers: Any) -> tuple[int, int] | None:
    numbers = np.asarray(numbers)
    return (int(numbers.min()), int(numbers.max())) if numbers.dtype.kind in "bi" and numbers.size else None


def _following_bounds(name: str, inputs: Sequence[Var], dtype: np.dtype) -> tuple[int, int] | None:
    if name == "lt" and inputs[0].bounds and inputs[1].bounds:  # JAX asks whether an index counts from the end.
        return (0, 0) if inputs[0].bounds[0] >= inputs[1].bounds[1] else None
    is_widened = name == "convert_element_type" and dtype.kind == "i" and dtype.itemsize >= 4
    if is_widened and inputs[0].bounds and max(map(abs, inputs[0].bounds)) < 2**31:
        return inputs[0].bounds
    return inputs[0].bounds if name in ("broadcast", "dynamic_slice", "reshape", "slice", "transpose") else None


class Builder:
    """It drops a node that repeats an earlier one, and moves one out of all loops if it reads nothing from them."""

    def __init__(self) -> None:
        self.blocks = [Block()]
        self.equations: Sequence[Any] = ()
        self._outermost: dict[Hashable, Sequence[Var]] = {}
        self._inner: dict[Hashable, Sequence[Var]] = {}

    def variable(self, shape: Shape, dtype: np.dtype) -> Var:
        return Var(tuple(shape), dtype, len(self.blocks) - 1)

    def append(
        self, name: str, inputs: Sequence[Var], outputs: Sequence[Var], blocks: Sequence[Block] = (), **params: Any
    ) -> None:
        for x in outputs:
            x.depth = len(self.blocks) - 1
        self.blocks[-1].nodes.append(Node(name, inputs, outputs, params, blocks, self.equations))

    def add(self, name: str, inputs: Sequence[Var], shape: Shape, dtype: np.dtype, /, **params: Any) -> Var:
        if not math.prod(shape):
            name, inputs, params = "nothing", (), {}
        if name == "select_n" and inputs[0].bounds == (0, 0):
            return self.broadcast(inputs[1], shape)
        depth = (len(self.blocks) - 1) * any(x.depth for x in inputs)
        seen, key = self._inner if depth else self._outermost, (name, shape, dtype, *inputs, *params.items())
        if (outputs := seen.get(key)) is None:
            outputs = seen[key] = [Var(shape, dtype, depth, name != "input" and all(x.is_static for x in inputs))]
            outputs[0].is_sparse = name == "odesolve_seeds" or any(x.is_sparse for x in inputs)
            outputs[0].bounds = _following_bounds(name, inputs, dtype)
            outputs[0].origin = (name, inputs[0]) if len(inputs) == 1 else None
            self.blocks[depth].nodes.append(Node(name, inputs, outputs, params, (), self.equations))
        return outputs[0]

    def constant(self, numbers: np.ndarray) -> Var:
        x = self.add("constant", (), numbers.shape, numbers.dtype, data=numbers.tobytes())
        x.bounds = bounds_of(numbers)
        return x

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        size = len(self._inner)
        yield
        while len(self._inner) > size:
            self._inner.popitem()

    @contextlib.contextmanager
    def block(self) -> Iterator[Block]:
        self.blocks.append(Block())
        yield self.blocks[-1]
        self.blocks.pop()

    def reshaped(self, x: Var, shape: Shape) -> Var:
        return x if x.shape == shape else self.add("reshape", [x], shape, x.dtype)

    def broadcast(self, x: Var, shape: Shape, axes: Sequence[int] = ()) -> Var:
        return x if x.shape == shape else self.add("broadcast", [x], shape, x.dtype, axes=tuple(axes))

    def part(self, x: Var, axis: int, start: int, size: int) -> Var:
        shape, ndim = (*x.shape[:axis], size, *x.shape[axis + 1 :]), len(x.shape)
        starts = tuple(start * (i == axis) for i in range(ndim))
        return self.add("slice", [x], shape, x.dtype, starts=starts, steps=(1,) * ndim)

    def row(self, x: Var, axis: int, position: int) -> Var:
        return self.reshaped(self.part(x, axis, position, 1), (*x.shape[:axis], *x.shape[axis + 1 :]))

    def stacked(self, rows: Sequence[Var], axis: int) -> Var:
        before, after = rows[0].shape[:axis], rows[0].shape[axis:]
        rows = [self.reshaped(x, (*before, 1, *after)) for x in rows]
        return self.add("concatenate", rows, (*before, len(rows), *after), rows[0].dtype, axis=axis)
