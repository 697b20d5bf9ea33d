"""The function `kernel` around a program's code: where it finds its buffers and its scratch."""

from .code import Code
from .graph import Unsupported
from .memory import place_in_scratch

# Where `xla/ffi/api/c_api.h` puts the lists of arguments and results in a call frame, and the data in a buffer.
_LISTS, _DATA = {"arguments": 72, "results": 112}, 24
_FOR_CPU = 'nounwind "denormal-fp-math"="preserve-sign" "min-legal-vector-width"="512" "prefer-vector-width"="512"'
# A GPU interleaves its threads' stacks, so a warp reads them in one piece. But it reserves one for every thread
# that it could hold, outside XLA's memory.
_MOST_ON_STACK = 2**13
# CUDA passes 4 KiB of parameters.
_MOST_BUFFERS = 512


def buffer(code: Code, side: str, place: int, name: str | None = None) -> str:
    """A pointer to one of the "arguments" or "results"."""
    name = name or f"%{code.name()}"
    code.prelude.append(f"{name} = getelementptr i8, ptr %{side}.{place}, i64 0")
    return name


def _from_frame(counts: dict[str, int]) -> list[str]:
    lines = []
    for side, count in counts.items():
        lines += [
            f"%{side}.at = getelementptr i8, ptr %frame, i64 {_LISTS[side]}",
            f"%{side} = load ptr, ptr %{side}.at",
        ]
        for name, place in ((f"%{side}.{i}", i) for i in range(count)):
            lines += [
                f"{name}.entry = getelementptr ptr, ptr %{side}, i64 {place}",
                f"{name}.buffer = load ptr, ptr {name}.entry",
                f"{name}.data = getelementptr i8, ptr {name}.buffer, i64 {_DATA}",
                f"{name} = load ptr, ptr {name}.data",
            ]
    return [
        f"attributes #0 = {{ {_FOR_CPU} }}",
        "define ptr @kernel(ptr %frame, ptr %python, ptr %calls, ptr %counter, i64 %worker, ptr %divide) #0 {",
        "start:",
        *lines,
    ]


def _from_parameters(counts: dict[str, int]) -> list[str]:
    """Each thread has a counter of its own, which begins at its number."""
    if sum(counts.values()) > _MOST_BUFFERS:
        raise Unsupported(f"on a GPU it takes at most {_MOST_BUFFERS} arrays")
    parameters = ", ".join(f"ptr noalias %{side}.{i}" for side, count in counts.items() for i in range(count))
    registers = {name: f"i32 @llvm.nvvm.read.ptx.sreg.{name}.x()" for name in ("tid", "ntid", "ctaid", "nctaid")}
    return [
        *(f"declare {function}" for function in registers.values()),
        "attributes #0 = { nounwind noinline }",
        f"define ptx_kernel void @kernel({parameters}) #0 {{",
        "start:",
        "%counter = alloca i64",
        *(f"%{x}.short = call {function}\n%{x} = zext i32 %{x}.short to i64" for x, function in registers.items()),
        "%workers = mul i64 %ntid, %nctaid",
        "%earlier = mul i64 %ntid, %ctaid",
        "%worker = add i64 %earlier, %tid",
        "store i64 %worker, ptr %counter",
    ]


def _on_stack(code: Code) -> list[str]:
    """Take as many of the smaller storages out of the scratch as fit."""
    largest = _MOST_ON_STACK
    while True:
        small = [x for x in code.storages if x.size * x.dtype.itemsize <= largest]
        pointers, size = place_in_scratch(code, small, "%stack")
        if size <= _MOST_ON_STACK:
            code.storages = [x for x in code.storages if x not in small]
            return [f"%stack = alloca [{size} x i8], align 16", *pointers]
        largest //= 2


def module(code: Code, arguments: int, outputs: int) -> tuple[str, int]:
    """Its text, and the bytes for each worker in the result that follows the `outputs`."""
    counts, is_gpu = {"arguments": arguments, "results": outputs + 1}, code.target.is_gpu
    head = [*_from_parameters(counts), *_on_stack(code)] if is_gpu else _from_frame(counts)
    pointers, size = place_in_scratch(code, code.storages, "%scratch")
    own = f"%scratch = getelementptr [{size} x i8], ptr %results.{outputs}, i64 %worker"
    body = [*code.prelude, own, *pointers, *code.preparations, *code.lines, "ret void" if is_gpu else "ret ptr null"]
    return "\n".join([*code.declarations, *code.functions.values(), *head, *body, "}"]), size
