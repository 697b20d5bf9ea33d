"""From a jaxpr to a graph. A complex number or a random key becomes two parts, each an array of real numbers."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from .._tracing.jaxprs import callee, opened, scan_counts, solver_of, walk
from .._tracing.primitives import CALLS, CONTROL_FLOW, IDENTITIES, MOVING
from .expansions import expansion_of
from .graph import IMPURE, Block, Builder, Var, bounds_of
from .operations import OPERATIONS, Operation
from .values import BOOL, I64

Parts = Sequence[Var]
INLINED: dict[str, Callable[[JaxprEqn], Any]] = dict.fromkeys((*CALLS, "eval_jaxpr"), callee)
"""Primitives that stand for a jaxpr. Other layers add their own."""
SUBROUTINE = "odesolve_subroutine"
# These compute nothing themselves.
_FREE = IDENTITIES | MOVING | CONTROL_FLOW | {"call_hi_primitive", "scatter-add", "scatter-sub"}
_FREE |= {"empty2", "odesolve_unset", "odesolve_windows"}
# A larger constant is passed to the kernel, and is not part of its code.
_LARGEST_CONSTANT = 256
# In instructions. A longer `scan` stays a loop.
_MOST_UNROLLED = 1500


def part_dtypes(aval: Any) -> list[np.dtype]:
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
        return [np.dtype(np.uint32)] * 2 if aval.dtype.name == "key<fry>" else [np.dtype(object)]
    dtype = BOOL if aval.dtype == jax.dtypes.float0 else np.dtype(aval.dtype)
    return [np.finfo(dtype).dtype] * 2 if dtype.kind == "c" else [dtype]


@dataclass(frozen=True, eq=False, repr=False)
class Piece:
    """Equations that stand in for a closed jaxpr."""

    invars: Sequence[Any]
    eqns: Sequence[JaxprEqn]
    outvars: Sequence[Any]
    constvars: Sequence[Any]
    consts: Sequence[Any]
    effects: Sequence[Any] = ()


@dataclass(frozen=True, eq=False)
class Callee:
    graph: Block
    constants: Sequence[Any]


def computes(equation: JaxprEqn) -> bool:
    """Whether it does more than move elements about or call others."""
    name = equation.primitive.name
    return bool(equation.outvars) and name not in _FREE and name not in INLINED


def instructions(closed: Any, width: int) -> int:
    """Roughly, with `width` elements in a vector."""
    equations = filter(computes, walk(opened(closed)[0].eqns))
    return sum(math.ceil(max(x.aval.size for x in (*e.invars, *e.outvars)) / width) for e in equations)  # type: ignore[attr-defined]


class Translator:
    """`passed` gathers the constants that the kernel takes after its own operands."""

    def __init__(self, operands: int, width: int) -> None:
        self.builder, self._width, self._operands = Builder(), width, operands
        self.passed: list[Any] = []
        self._places: dict[int, int] = {}
        self._callees: dict[int, Callee] = {}

    def graph(self, closed: Any) -> Block:
        inputs = [self._input(i, x.aval) for i, x in enumerate(opened(closed)[0].invars)]
        self.builder.blocks[0].results = _flat(self._run(closed, inputs))
        return self.builder.blocks[0]

    def _input(self, place: int, aval: Any) -> Parts:
        dtypes = part_dtypes(aval)
        add = functools.partial(self.builder.add, "input", (), aval.shape)
        return [add(dtype, place=place, part=i, parts=len(dtypes)) for i, dtype in enumerate(dtypes)]

    def _constant(self, value: Any, aval: Any) -> Parts:
        if aval.dtype == jax.dtypes.float0:
            return [self.builder.broadcast(self.builder.constant(np.array(False)), aval.shape)]
        if aval.size > _LARGEST_CONSTANT or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
            if id(value) not in self._places:
                self._places[id(value)] = self._operands + len(self.passed)
                self.passed.append(value)
            parts = self._input(self._places[id(value)], aval)
            if parts[0].dtype.kind in "bi" and aval.dtype == parts[0].dtype and parts[0].bounds is None:
                parts[0].bounds = bounds_of(np.asarray(value).astype(parts[0].dtype, copy=False))
            return parts
        numbers = np.asarray(value, aval.dtype)
        return [
            self.builder.constant(x) for x in ((numbers.real, numbers.imag) if numbers.dtype.kind == "c" else [numbers])
        ]

    def _run(self, closed: Any, operands: Sequence[Parts]) -> list[Parts]:
        jaxpr, constants = opened(closed)
        values = {x: self._constant(value, x.aval) for x, value in zip(jaxpr.constvars, constants, strict=True)}
        values.update(zip(jaxpr.invars, operands, strict=True))

        def read(atoms: Sequence[Any]) -> list[Parts]:
            return [self._constant(x.val, x.aval) if isinstance(x, Literal) else values[x] for x in atoms]

        outer = self.builder.equations
        for equation in jaxpr.eqns:
            self.builder.equations = (equation, *outer)
            if equation.outvars or equation.effects:  # Unstacking an empty array has neither.
                values.update(zip(equation.outvars, self._apply(equation, read(equation.invars)), strict=True))
        self.builder.equations = outer
        return read(jaxpr.outvars)

    def _outputs(self, equation: JaxprEqn) -> list[Parts]:
        return [[self.builder.variable(x.aval.shape, dtype) for dtype in part_dtypes(x.aval)] for x in equation.outvars]  # type: ignore[attr-defined]

    def _apply(self, equation: JaxprEqn, operands: list[Parts]) -> Sequence[Parts]:
        name, params = equation.primitive.name, equation.params
        if name in IDENTITIES or (name == "device_put" and not any(params["devices"])):
            return operands
        if name in INLINED:
            return self._run(INLINED[name](equation), operands)
        if name == SUBROUTINE:
            return self._subroutine(equation, operands)
        if name in CONTROL_FLOW:
            return getattr(self, f"_{name}")(equation, operands)
        if (expansion := expansion_of(equation)) is not None:
            return self._run(expansion, operands)
        if (
            name in OPERATIONS
            and (results := Operation(self.builder, equation, part_dtypes).results(operands)) is not None
        ):
            return results
        outputs = self._outputs(equation)
        if name in IMPURE:
            self.builder.append(
                name, _flat(operands), _flat(outputs), avals=[x.aval for x in equation.invars], **params
            )
        else:
            self.builder.append("unsupported", (), _flat(outputs))
        return outputs

    def _subroutine(self, equation: JaxprEqn, operands: list[Parts]) -> Sequence[Parts]:
        """It takes its constants as further operands. Code in lanes, which has a `width` of 1, calls none."""
        closed = equation.params["body"].closed
        if self._width == 1:
            return self._run(closed, operands)
        if (callee := self._callees.get(id(closed))) is None:
            translator = Translator(len(operands), self._width)
            callee = self._callees[id(closed)] = Callee(translator.graph(closed), translator.passed)
        operands = [*operands, *(self._constant(x, jax.typeof(x)) for x in callee.constants)]
        counts, outputs = list(map(len, operands)), self._outputs(equation)
        self.builder.append(SUBROUTINE, _flat(operands), _flat(outputs), callee=callee, counts=counts)
        return outputs

    def _custom_linear_solve(self, equation: JaxprEqn, operands: list[Parts]) -> Sequence[Parts]:
        return self._run(*solver_of(equation, operands))

    def _cond(self, equation: JaxprEqn, operands: list[Parts]) -> Sequence[Parts]:
        branches, blocks = equation.params["branches"], []
        if (platforms := equation.params.get("branches_platforms")) is not None:
            chosen = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
            return self._run(branches[chosen], operands[1:])
        for branch in branches:
            with self.builder.scope(), self.builder.block() as block:
                block.results = _flat(self._run(branch, operands[1:]))
                blocks.append(block)
        self.builder.append("cond", operands[0], _flat(outputs := self._outputs(equation)), blocks)
        return outputs

    def _loop(
        self, init: list[Parts], test: Callable[[list[Parts]], Var], body: Callable[[list[Parts]], list[Parts]]
    ) -> list[Parts]:
        builder = self.builder
        with builder.scope():
            with builder.block() as head:
                carry: list[Parts] = [[builder.variable(x.shape, x.dtype) for x in parts] for parts in init]
                head.results = [test(carry)]
            with builder.block() as inside:
                inside.results = _flat(body(carry))
        builder.append("while", _flat(init), _flat(carry), [head, inside])
        return carry

    def _while(self, equation: JaxprEqn, operands: list[Parts]) -> Sequence[Parts]:
        """After `vmap` there is a condition for each member, whose axes lead every part of the carry."""
        params, builder, going = equation.params, self.builder, list[Var]()
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def test(carry: list[Parts]) -> Var:
            going.extend(self._run(params["cond_jaxpr"], operands[:first] + carry)[0])
            axes = tuple(range(len(going[0].shape)))
            return builder.add("reduce", going, (), BOOL, combine="or", axes=axes) if axes else going[0]

        def masked(new: Var, old: Var) -> Var:
            flags = builder.broadcast(going[0], old.shape, range(len(going[0].shape)))
            return builder.add("select_n", [flags, old, new], old.shape, old.dtype)

        def body(carry: list[Parts]) -> list[Parts]:
            new = self._run(params["body_jaxpr"], operands[first:second] + carry)
            return [list(map(masked, a, b)) for a, b in zip(new, carry, strict=True)] if going[0].shape else new

        return self._loop(operands[second:], test, body)

    def _scan(self, equation: JaxprEqn, operands: list[Parts]) -> Sequence[Parts]:
        builder, (fixed, carried), length = self.builder, scan_counts(equation), equation.params["length"]
        constants, carry, rows = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]

        def turn(carry: list[Parts], read: Callable[[Var], Var]) -> tuple[list[Parts], list[Parts]]:
            results = self._run(equation.params["jaxpr"], [*constants, *carry, *(list(map(read, x)) for x in rows)])
            return results[:carried], results[carried:]

        body = equation.params["jaxpr"]
        has_loop = any(x.primitive.name in ("scan", "while") for x in walk(opened(body)[0].eqns))
        if has_loop or not 0 < length * max(instructions(body, self._width), 8) <= _MOST_UNROLLED:
            return self._rolled(equation, carry, turn)
        found = {}
        for i in range(length)[:: -1 if equation.params["reverse"] else 1]:
            carry, found[i] = turn(carry, functools.partial(builder.row, axis=0, position=i))
        outputs = zip(*(found[i] for i in range(length)), strict=True)
        return [*carry, *([builder.stacked(part, 0) for part in zip(*x, strict=True)] for x in outputs)]

    def _rolled(self, equation: JaxprEqn, carry: list[Parts], turn: Callable[..., Any]) -> Sequence[Parts]:
        builder, length, is_reversed = self.builder, equation.params["length"], equation.params["reverse"]
        zero, one, last = (builder.constant(np.array(x, I64)) for x in (0, 1, length - 1))
        stacks = self._outputs(equation)[len(carry) :]

        def blank(x: Var) -> Var:
            zeros = builder.broadcast(builder.constant(np.zeros((), x.dtype)), x.shape)
            return builder.add("odesolve_unset", [zeros], x.shape, x.dtype)

        zeros = [list(map(blank, parts)) for parts in stacks]

        def body(state: list[Parts]) -> list[Parts]:
            (count,), *rest = state
            i = builder.add("sub", [last, count], (), I64) if is_reversed else count

            def read(x: Var) -> Var:
                sizes = (1, *x.shape[1:])
                operands = [x, i, *[zero] * len(sizes[1:])]
                row = builder.add("dynamic_slice", operands, sizes, x.dtype, slice_sizes=sizes, is_final=True)
                return builder.reshaped(row, sizes[1:])

            def write(x: Var, row: Var) -> Var:
                operands = [x, builder.reshaped(row, (1, *row.shape)), i, *[zero] * len(row.shape)]
                return builder.add("dynamic_update_slice", operands, x.shape, x.dtype)

            new, found = turn(rest[: len(carry)], read)
            written = [list(map(write, *pair)) for pair in zip(rest[len(carry) :], found, strict=True)]
            return [[builder.add("add", [count, one], (), I64)], *new, *written]

        if not length:
            return [*carry, *zeros]
        return self._loop([[zero], *carry, *zeros], lambda x: builder.add("le", [x[0][0], last], (), BOOL), body)[1:]


def _flat(values: Sequence[Parts]) -> list[Var]:
    return [x for parts in values for x in parts]
