"""The names that a Python function reads, from its bytecode."""

import dis
import functools
import itertools
import operator
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

# The methods that Python calls for an operator, and so without their names.
SPECIAL = frozenset(
    {name for name in (*dir(operator), *dir(int), *dir(dict)) if name.startswith("__")} - set(dir(object))
    | {"__array__", "__call__", "__getattr__", "__jax_array__", "__missing__", "__rmatmul__"}
    | {"__eq__", "__ge__", "__gt__", "__le__", "__lt__", "__ne__"}
)
_ENDS = ("POP_TOP", "RETURN_VALUE")
_STORES = frozenset({"STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SLICE", "STORE_SUBSCR"})


class Names(NamedTuple):
    attributes: frozenset[str]  # With all the other names.
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    cells: tuple[int, ...]  # Places in its closure.


def codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """It and those nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)


def _start(x: Any) -> tuple[int, int] | None:
    return None if x.positions.col_offset is None else (x.positions.lineno, x.positions.col_offset)


def _without_writes(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    """Less the loads that only reach what is written to, as in `self.calls[0] += 1` or a bare `log.append(t)`.

    Those start at the same place in the source as the write does.
    """
    pairs = itertools.pairwise(instructions)
    bare_calls = {_start(x) for x, after in pairs if x.opname == "CALL" and x.arg == 1 and after.opname in _ENDS}
    appends = {_start(x) for x in instructions if x.argval == "append"} & bare_calls
    stores = {_start(x) for x in instructions if x.opname in _STORES}
    writes = (appends | stores) - {None}
    reads = [x for x in instructions if not x.opname.startswith("STORE")]
    return [x for x in reads if not (x.opname.startswith("LOAD") and _start(x) in writes)]


# A walk of an installed library can meet thousands of functions, and must not push out its own first ones.
@functools.lru_cache(maxsize=8192)
def names_in(code: types.CodeType, with_writes: bool) -> Names:
    parts = [list(dis.get_instructions(part)) for part in codes(code)]
    used = [x for part in parts for x in (part if with_writes else _without_writes(part))]
    names = {x.argval for x in used if x.opcode in dis.hasname}
    outer = {x.argval for x in used if x.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL")}
    if "globals" in outer:  # As in `globals()["rate"]`.
        outer |= {x for part in codes(code) for x in part.co_consts if isinstance(x, str)}
    imports = {x.argval for x in used if x.opname == "IMPORT_NAME"}
    free = {x.argval for x in used if x.opname.endswith("DEREF")}
    cells = tuple(i for i, name in enumerate(code.co_freevars) if name in free)
    return Names(frozenset(names), tuple(sorted(outer)), tuple(sorted(imports)), cells)
