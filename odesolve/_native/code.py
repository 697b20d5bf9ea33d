"""The text of one LLVM function, as it is being written."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Mask:
    """The lanes that take part in a branch or a loop."""

    flags: Any


@dataclass(eq=False)
class Extent:
    """The lines of a loop."""

    start: int
    end: int = 0


class Code:
    """SIMD registers hold either `lanes` members of a batch, or `width` elements of an array. The other number is 1.

    Attributes:
        limit: The most elements of an array that is held in registers.
        known: What has been computed at a place that every path to the present one passes.
        mask: `None` while all lanes take part.
    """

    def __init__(self, lanes: int, width: int, limit: int) -> None:
        self.lanes, self.width, self.limit = lanes, width, limit
        self.lines: list[str] = []
        self.prelude: list[str] = []
        self.declarations: dict[str, None] = {}
        self.constants: dict[Hashable, Any] = {}
        self.known: dict[Hashable, Any] = {}
        self.storages: list[Any] = []
        self.loops: list[Extent] = []
        self.mask: Mask | None = None
        self.block = "start"
        self._numbers = itertools.count()

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def define(self, instruction: str) -> str:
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
        self.block = label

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
    def masked(self, flags: Any) -> Iterator[None]:
        outer, self.mask = self.mask, Mask(flags)
        yield
        self.mask = outer
