"""From a jaxpr to the text of an LLVM module, whose function `kernel` reads XLA's call frame."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.garbage import without_collections
from .._tracing.jaxprs import opened
from . import analysis, arrays
from .code import Code
from .contracting import absorb
from .direct import ARGUMENTS, DATA, RESULTS
from .emitter import Emitter
from .graph import Block, Node, Unsupported, all_nodes, place_of, require_no_effects
from .host import HOST_PRIMITIVES, HostCall, as_host_call, emit_host_call
from .memory import Storage, allocate, place_in_scratch, pointer_to, touch
from .outlining import outline
from .target import Target
from .translate import INLINED, SUBROUTINE, Callee, Translator, part_dtypes
from .values import F64, I8, TYPES
from .workers import emit_claim, emit_count, emit_put

INLINED.update(dict.fromkeys(HOST_PRIMITIVES, as_host_call))
# The most elements of an array in registers, without lanes.
_MOST_WITHOUT_LANES = 128
_PARAMETERS = "ptr %frame, ptr %python, ptr %calls, ptr %counter, i64 %worker, ptr %divide, ptr %stop"
_ATTRIBUTES = 'nounwind "denormal-fp-math"="preserve-sign" "min-legal-vector-width"="512" "prefer-vector-width"="512"'


@dataclass(frozen=True, eq=False)
class Kernel:
    text: str
    scratch: int  # The bytes for each worker in its last result.
    constants: Sequence[Any]
    taken: Sequence[int]  # Its arguments, among the jaxpr's operands and then the constants.
    calls: Sequence[HostCall]


def _refusal(node: Node) -> str | None:
    if node.name == "unsupported":
        return f"it has no rule for this use of `{node.equations[0].primitive.name}`"
    return next(
        (f"it has no arithmetic in {x.dtype}" for x in (*node.inputs, *node.outputs) if x.dtype not in TYPES), None
    )


def checked_graph(closed: Any, width: int) -> tuple[Block, list[Any]]:
    """With the constants that it takes as operands."""
    require_no_effects(closed)
    translator = Translator(len(opened(closed)[0].invars), width)
    return _checked(translator.graph(closed)), translator.passed


def _checked(graph: Block) -> Block:
    analysis.prune(graph)
    for node in sorted(all_nodes(graph), key=lambda node: node.name == "input"):
        if (refusal := _refusal(node)) is not None:
            raise Unsupported(refusal + place_of(node.equations))
    return graph


def _prepare(graph: Block, lanes: int) -> None:
    absorb(graph)
    if lanes > 1:
        analysis.mark_varying(graph)
    analysis.mark_indexed(graph)
    analysis.mark_live(graph, set())


def _buffer(code: Code, side: str, place: int, name: str | None = None) -> str:
    name = name or f"%{code.name()}"
    code.prelude += [
        f"{name}.entry = getelementptr ptr, ptr %{side}, i64 {place}",
        f"{name}.buffer = load ptr, ptr {name}.entry",
        f"{name}.data = getelementptr i8, ptr {name}.buffer, i64 {DATA}",
        f"{name} = load ptr, ptr {name}.data",
    ]
    return name


def _input(code: Code, taken: dict[int, int], node: Node) -> list[arrays.Array]:
    (x,), params = node.outputs, node.params
    pointer = _buffer(code, "arguments", taken.setdefault(params["place"], len(taken)))
    storage = Storage(pointer, x.dtype, x.size * params["parts"], is_constant=True)
    return [arrays.Stored(storage, x.shape, None, params["parts"], params["part"])]


def _outputs(code: Code, avals: Sequence[Any]) -> tuple[list[arrays.Stored], list[int]]:
    """Each part of each, and the result that it belongs to."""
    outputs, places = [], []
    for place, aval in enumerate(avals):
        dtypes = part_dtypes(aval)
        storage = Storage(_buffer(code, "results", place), dtypes[0], aval.size * len(dtypes))
        outputs += [arrays.Stored(storage, aval.shape, None, len(dtypes), i) for i in range(len(dtypes))]
        places += [place] * len(dtypes)
    return outputs, places


def _deliver(
    code: Code, outputs: Sequence[arrays.Stored], places: Sequence[int], values: Sequence[arrays.Array]
) -> None:
    """An array that was built in scratch is built in its output instead."""
    for output, place, x in zip(outputs, places, values, strict=True):
        if isinstance(x, arrays.Stored) and x.storage in code.storages and output.stride == 1:
            code.storages.remove(x.storage)
            _buffer(code, "results", place, x.storage.pointer)
        else:
            arrays.write(code, output, x)


def _define(outer: Code, callee: Callee, node: Node) -> tuple[str, int]:
    """Its parameters are its results, operands, scratch and flag. Return its name, and the bytes of that scratch."""
    _prepare(graph := _checked(callee.graph), 1)
    code, firsts = outer.for_function(), np.cumsum([len(node.outputs), *node.params["counts"]])
    names = [f"%{code.name()}" for _ in range(firsts[-1])]

    def operand(node: Node) -> list[arrays.Array]:
        (x,), name = node.outputs, names[firsts[node.params["place"]] + node.params["part"]]
        return [arrays.Stored(Storage(name, x.dtype, x.size, is_constant=x.bounds is not None), x.shape)]

    results = Emitter(code, {"input": operand, SUBROUTINE: functools.partial(_call, code)}).run(graph)
    for i, (x, value) in enumerate(zip(node.outputs, results, strict=True)):
        if isinstance(value, arrays.Stored) and value.storage in code.storages:
            code.storages.remove(value.storage)
            names[i] = value.storage.pointer
        else:
            arrays.write(code, arrays.Stored(Storage(names[i], x.dtype, x.size), x.shape), value)
    size, name = place_in_scratch(code, code.storages), f"@subroutine.{code.name()}"
    head = f"define internal void {name}({''.join(f'ptr {x}, ' for x in names)}ptr %scratch, ptr %stop) #0 {{"
    outer.functions[name] = "\n".join([head, "start:", *code.prelude, *code.preparations, *code.lines, "ret void }"])
    return name, size


def _whole_in_memory(code: Code, x: arrays.Array) -> Storage:
    if (stored := arrays.in_memory(code, x)).stride > 1:
        arrays.write(code, stored := arrays.empty(code, x.shape, stored.storage.dtype, False), x)
    return stored.storage


def _call(code: Code, node: Node, *operands: arrays.Array) -> list[arrays.Array]:
    if (callee := node.params["callee"]) not in code.constants:
        code.constants[callee] = _define(code, callee, node)
    (name, size), given = code.constants[callee], [_whole_in_memory(code, x) for x in operands]
    results = [arrays.empty(code, x.shape, x.dtype, False) for x in node.outputs]
    storages = [*(x.storage for x in results), *given, allocate(code, I8, size, False)]
    code.do(f"call void {name}({', '.join(pointer_to(code, x, 0, None) for x in storages)}, ptr %stop)")
    for storage in storages:
        touch(code, storage)
    return list(results)


def out_avals(closed: Any) -> list[Any]:
    return [x.aval for x in opened(closed)[0].outvars]


def _most_in_registers(target: Target, lanes: int, itemsize: int) -> int:
    """Of an array's elements. Beyond that, allocating registers takes LLVM seconds."""
    if lanes == 1:
        return _MOST_WITHOUT_LANES
    each = lanes * itemsize // target.vector_bytes
    return target.registers if each <= 2 else target.registers // each


@without_collections()
def build(closed: Any, target: Target, lanes: int = 1, rows: Sequence[Any] | None = None) -> Kernel:
    """A worker's outputs are not its jaxpr's, but the `rows` that it puts."""
    width = target.vector_bytes // 8 if lanes == 1 else 1
    graph, constants = checked_graph(closed, width)
    _prepare(graph, lanes)
    has_doubles = any(x.dtype == F64 for node in all_nodes(graph) for x in node.outputs)
    width *= 2 if lanes == 1 and not has_doubles else 1
    limit = _most_in_registers(target, lanes, 8 if has_doubles else 4)
    code, calls, taken = Code(lanes, width, limit, target, has_doubles), list[HostCall](), dict[int, int]()
    outputs, places = _outputs(code, avals := out_avals(closed) if rows is None else rows)
    special = {
        "input": functools.partial(_input, code, taken),
        "odesolve_claim": functools.partial(emit_claim, code),
        "odesolve_count_lanes": functools.partial(emit_count, code),
        "odesolve_host": functools.partial(emit_host_call, code, calls),
        "odesolve_put": functools.partial(emit_put, code, outputs),
        SUBROUTINE: functools.partial(_call, code),
    }
    with np.errstate(all="ignore"):
        results = Emitter(code, special).run(graph)
        if rows is None:
            _deliver(code, outputs, places, results)
    return Kernel(*_module(code, len(avals)), constants, list(taken), calls)


def _module(code: Code, outputs: int) -> tuple[str, int]:
    pointers, code.prelude = code.prelude, []
    size = place_in_scratch(code, code.storages)
    places, code.prelude = code.prelude, []
    outline(code)
    lines = [
        *code.declarations,
        *code.functions.values(),
        f"attributes #0 = {{ {_ATTRIBUTES} }}",
        f"define ptr @kernel({_PARAMETERS}) #0 {{",
        "start:",
        f"%arguments.at = getelementptr i8, ptr %frame, i64 {ARGUMENTS}",
        "%arguments = load ptr, ptr %arguments.at",
        f"%results.at = getelementptr i8, ptr %frame, i64 {RESULTS}",
        "%results = load ptr, ptr %results.at",
    ]
    _buffer(code, "results", outputs, "%scratches")
    own = f"%scratch = getelementptr [{size} x i8], ptr %scratches, i64 %worker"
    body = [*pointers, *code.prelude, own, *places, *code.preparations, *code.lines]
    return "\n".join([*lines, *body, "ret ptr null", "}"]), size
