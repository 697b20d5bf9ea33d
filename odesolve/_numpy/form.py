"""A graph as its form, which is the key of a compiled program, and the numbers that may change without changing it."""

import functools
import math
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._core.lazy import Lazy
from .graph import DOUBLE, LITERAL, NUMBER, TRACER, Kind, Node, in_order, kind

if TYPE_CHECKING:
    from .lowering import program as lowering
else:
    lowering = Lazy("odesolve._numpy.lowering.program")

Form = tuple[tuple[str, Hashable, Kind, tuple[int, ...]], ...]
"""The operation, options and kind of each node, with its arguments as places in this list."""
_DOUBLE = (), np.dtype(float)


class Function(NamedTuple):
    """A pytree. `program` is the same object for every function of the same form."""

    program: Any
    numbers: Any
    arrays: list[Any]

    def bound(self) -> Callable[[Any, Any], Any]:
        """The function of `(t, y)`. It is to be made outside the loop."""
        return self.program.bound(self.numbers, self.arrays)


def function_of(result: Node) -> Function:
    places, lines, scalars, arrays, tracers = in_order(result), [], [], [], []
    place_of = places.__getitem__
    for node in places:
        op, like, options = node.op, node.like, node.options
        own = _DOUBLE if like is DOUBLE or type(like) is float else kind(node)
        if op is NUMBER and own is _DOUBLE:
            scalars.append(like)
        elif op is NUMBER:
            options = True
            arrays += [np.ravel(x) for x in ((like.real, like.imag) if own[1].kind == "c" else [like])]
        elif op is LITERAL:
            options = np.asarray(like).tobytes()
        elif op is TRACER:
            tracers.append(like)
        lines.append((op, options, own, tuple(map(place_of, node.args))))
    return Function(_program(tuple(lines)), np.concatenate([scalars, *arrays], dtype=float), tracers)


class Program:
    """Its numbers are its scalars, and then the elements of its arrays.

    Attributes:
        conditions: The places of the flags and integers that tell apart the ways through the function.
    """

    is_on_host, is_recorded = False, True

    def __init__(self, form: Form) -> None:
        self._form, self.size = form, math.prod(form[-1][2][0])
        self.conditions = [
            i for i, (_, _, (shape, dtype), args) in enumerate(form) if args and not shape and dtype.kind in "biu"
        ]
        self.has_ways, self.is_checked = bool(self.conditions), False

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._form,)

    @functools.cached_property
    def lowered(self) -> "lowering.Lowered":
        return lowering.Lowered(self._form, self.conditions)

    def bound(self, numbers: Any, tracers: list[Any]) -> Callable[[Any, Any], Any]:
        return self.lowered.bound(numbers, tracers)


_program = functools.lru_cache(128)(Program)


def _unpickled(form: Form) -> Program:
    """Operations are compared by identity."""
    return _program(tuple((sys.intern(line[0]), *line[1:]) for line in form))
