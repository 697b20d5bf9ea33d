"""The text of one LLVM function, as it is being written."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from .target import Target

# LLVM's time to select and schedule instructions grows as the square of a block's length.
_LONGEST_BLOCK = 500
UNLIKELY = '!prof !{!"branch_weights", i32 1, i32 2000}'


@dataclass(frozen=True, eq=False)
class Mask:
    """The lanes that take part in a branch or a loop."""

    flags: Any


@dataclass(eq=False)
class Extent:
    """The lines of a loop."""

    start: int
    end: int = 0


def table_text(name: str, data: bytes) -> str:
    escaped = "\\" + data.hex("\\")
    return f'{name} = private constant [{len(data)} x i8] c"{escaped}", align 64'


class Code:
    """SIMD registers hold either `lanes` members of a batch, or `width` elements of an array. The other number is 1.

    Attributes:
        limit: The most elements of an array that is held in registers.
        known: What has been computed at a place that every path to the present one passes.
        mask: `None` while all lanes take part.
    """

    def __init__(self, lanes: int, width: int, limit: int, target: Target, has_doubles: bool = True) -> None:
        self.lanes, self.width, self.limit, self.target, self.has_doubles = lanes, width, limit, target, has_doubles
        self.lines: list[str] = []
        self.prelude: list[str] = []
        self.preparations: list[str] = []  # They run first, once the scratch is laid out.
        self.declarations: dict[str, None] = {}
        self.functions: dict[str, str] = {}
        self.inlined = 0  # Elementary functions.
        self.is_in_array = False  # Whether the present loop goes through the elements of one.
        self.constants: dict[Hashable, Any] = {}
        self.known: dict[Hashable, Any] = {}
        self.storages: list[Any] = []
        self.loops: list[Extent] = []
        self.mask: Mask | None = None
        # The outermost loops over arrays that leave no value in a register: their lines, and the blocks around each.
        self.array_loops: list[tuple[int, int, str, str]] = []
        self.outlined: dict[str, str] = {}  # The names of the functions that those became, by their text.
        self.block, self._began = "start", 0
        self._numbers = itertools.count()

    def for_function(self) -> "Code":
        """For another function of the same module."""
        code = Code(self.lanes, self.width, self.limit, self.target, self.has_doubles)
        code.declarations, code.functions, code._numbers = self.declarations, self.functions, self._numbers
        code.outlined = self.outlined
        return code

    def width_of(self, dtype: Any) -> int:
        return self.width * 2 if self.width > 1 and self.has_doubles and dtype.itemsize == 4 else self.width

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def define(self, instruction: str) -> str:
        if len(self.lines) - self._began > _LONGEST_BLOCK:
            self._split()
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def shared(self, instruction: str) -> str:
        """`define`, for an instruction that gives the same result each time."""
        if (name := self.known.get(instruction)) is None:
            name = self.known[instruction] = self.define(instruction)
        return name

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block, self._began = label, len(self.lines)

    def _split(self) -> None:
        """By a branch that is never taken, which LLVM cannot know."""
        name, never, onward = f"%{self.name()}", self.name(), self.name()
        self.declare("@zero = internal constant i1 false")
        self.lines += [
            f"{name} = load volatile i1, ptr @zero",
            f"br i1 {name}, label %{never}, label %{onward}, {UNLIKELY}",
        ]
        self.lines += [f"{never}:", "call void @llvm.trap()", "unreachable"]
        self.declare("declare void @llvm.trap()")
        self.begin(onward)

    def phi(self, text: str) -> str:
        """These must stand together at the start of a block."""
        self._began = len(self.lines)
        return self.define(f"phi {text}")

    def declare(self, text: str) -> None:
        self.declarations[text] = None

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Code that may be skipped, and whose results are therefore forgotten."""
        size = len(self.known)
        yield
        while len(self.known) > size:
            self.known.popitem()

    @contextlib.contextmanager
    def repeated(self) -> Iterator[None]:
        self.loops.append(Extent(len(self.lines)))
        yield
        self.loops.pop().end = len(self.lines)

    @contextlib.contextmanager
    def array_loop(self) -> Iterator[None]:
        """Around one loop, and nothing else."""
        start, before, count = len(self.lines), self.block, len(self.array_loops)
        yield
        self.array_loops[count:] = [(start, len(self.lines) - 1, before, self.block)]

    @contextlib.contextmanager
    def in_scalars(self) -> Iterator[None]:
        """For values that are needed one by one, which is quicker from memory than from a vector."""
        width, self.width = self.width, 1
        yield
        self.width = width

    @contextlib.contextmanager
    def masked(self, flags: Any) -> Iterator[None]:
        outer, self.mask = self.mask, Mask(flags)
        yield
        self.mask = outer
