"""The arithmetic of a function, with all that only moves elements left out.

Each element has a number: that of the array that first held it, times 2³², plus its place in that array.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

SHIFT = 32


class Whole:
    """An input, a literal, or a result of a step.

    Attributes:
        inputs: A bit for each input of the function that it depends on.
        known: Its value, if it follows from literals alone.
    """

    def __init__(self, number: int, aval: Any, inputs: int, step: "Step | None", known: Any = None) -> None:
        self.number, self.shape, self.dtype = number, aval.shape, aval.dtype
        self.inputs, self.step, self.known = inputs, step, known

    @functools.cached_property
    def elements(self) -> np.ndarray:
        return np.arange(first := self.number << SHIFT, first + int(np.prod(self.shape))).reshape(self.shape)

    @property
    def owners(self) -> Sequence[int]:
        return (self.number,)


class Moved:
    """An array whose elements come from others.

    Attributes:
        origin: If it is a part of one array: that, and a function of its value that gives this one's.
    """

    known = step = None

    def __init__(self, elements: np.ndarray, dtype: Any, origin: "tuple[Value, Callable[..., Any]] | None") -> None:
        self._elements, self.shape, self.dtype, self.origin = elements, elements.shape, dtype, origin
        self._change: tuple[Moved, Any, np.ndarray] | None = None

    @property
    def elements(self) -> np.ndarray:
        """They last only until the next write."""
        if self._change is not None:
            changes, last = [], self
            while last._change is not None:
                changes.append(last._change)
                last = last._change[0]
            self._elements, self._change = last._elements.copy(), None
            for _, index, old in reversed(changes):
                self._elements[index] = old
        return self._elements

    @functools.cached_property
    def owners(self) -> Sequence[int]:
        """The numbers of the arrays that its elements come from."""
        return self.origin[0].owners if self.origin else sorted(set((self.elements >> SHIFT).ravel().tolist()))

    def with_block(self, index: Any, block: np.ndarray) -> "Moved":
        """The new array takes over the memory, so that a loop of writes takes no time with the square of its length."""
        new = Moved(elements := self.elements, self.dtype, None)
        self._change = new, index, elements[index].copy()
        elements[index] = block
        return new


Value = Whole | Moved


@dataclass(eq=False)
class Step:
    """An operation.

    Attributes:
        key: Equal for steps that can be taken together. It is `None` for one that must be left alone.
        is_steep: Whether its derivative may be infinite where its value is not.
    """

    name: str
    apply: Callable[[list[Any]], Sequence[Any]]
    operands: list[Value]
    key: Hashable
    is_steep: bool = False
    results: list[Whole] = field(default_factory=list)


@dataclass(eq=False)
class Graph:
    """The first of its `wholes` are the function's inputs. `moving` has the bits of the time and the state."""

    moving: int
    wholes: list[Whole] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    equations: int = 0  # How many the function had.

    def add(self, aval: Any, inputs: int, step: Step | None, known: Any = None) -> Whole:
        self.wholes.append(Whole(len(self.wholes), aval, inputs, step, known))
        return self.wholes[-1]

    def state_in(self, inputs: int) -> int:
        """Those of these bits that are the state's. The lowest that moves is the time's."""
        return inputs & self.moving & (self.moving - 1)

    def inputs_of(self, values: Sequence[Value]) -> int:
        bits = 0
        for value in values:
            for number in value.owners:
                bits |= self.wholes[number].inputs
        return bits
