"""What a compiled stretch of a solve depends on, and what it gives."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from .._native.default import Backend
from .functions import Stop

Result = TypeVar("Result")
# A row of samples has the mark of its way or 0, the true time, and then the values: the state's and the functions'.
TIME, VALUES = 1, 2


def padded_length(length: int) -> int:
    """Lengths are rounded up, so that few of them need compiling."""
    return max(64, 1 << (length - 1).bit_length())


class Options(NamedTuple):
    """Those arguments that shape the program, and may be objects or arrays."""

    solver: Any
    sparsity: Any
    mass_matrix: Any  # For a function, the bytes that mark the zeros and ones among its numbers.
    nonnegative: Any


class Plan(NamedTuple):
    """It holds none of the numbers that may change. Those come as one array, as each costs time to pass."""

    options: Options
    programs: tuple[Any, ...]  # Of the field, the events, any mass matrix, and any Jacobian.
    arrays: tuple[tuple[Hashable, ...], ...]  # The shape and the dtype of each that a program takes.
    stops: tuple[Stop, ...]
    sizes: tuple[int, ...]  # Of the parts of the numbers.
    dtype: np.dtype
    has_first_step: bool
    has_min_step: bool
    locates_switches: bool
    is_dense: bool
    backend: Backend
    is_accelerated: bool


class Labels(NamedTuple):
    """A stretch gives a summary of its end, its tallies, the buffers of its recorders, and then its state."""

    tallies: tuple[str, ...]
    buffers: dict[str, slice]  # Those of each recorder, among all the results.
    state: slice
    interpolants: Any  # What the dense output holds, or `None` if that is polynomials.


class Stepper(Protocol):
    """A compiled stretch."""

    labels: Labels
    pace: int  # How many steps a stretch should take.

    def advance(self, operands: Sequence[Any], read: Callable[[list[Any]], Result]) -> Result:
        """The operands are the numbers, the arrays, and the state unless the solve begins."""
