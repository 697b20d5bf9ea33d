"""A graph as its form, which is the key of a compiled program, and the numbers that may change without changing it."""

import functools
import itertools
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
    """It runs on every call. So the key is flat, and names no dtype for the commonest kind, a double."""
    places, key, scalars, arrays, tracers = in_order(result), list[Hashable](), [], [], []
    for node in places:
        op, like, options = node.op, node.like, node.options
        own = None if like is DOUBLE or type(like) is float or (own := kind(node)) == _DOUBLE else own
        if op is NUMBER and own is None:
            scalars.append(like)
        elif op is NUMBER:
            options = True
            arrays += [np.ravel(x) for x in ((like.real, like.imag) if np.iscomplexobj(like) else [like])]
        elif op is LITERAL:
            options = np.asarray(like).tobytes()
        elif op is TRACER:
            tracers.append(like)
        key += op, options, own, len(node.args)
        for x in node.args:
            key.append(places[x])
    return Function(_program(tuple(key)), np.concatenate([scalars, *arrays], dtype=float), tracers)


def _lines(key: tuple[Any, ...]) -> Form:
    lines, parts = [], iter(key)
    for op in parts:
        options, own, count = itertools.islice(parts, 3)
        # Operations are compared by identity, which a pickle loses.
        lines.append((sys.intern(op), options, own or _DOUBLE, tuple(itertools.islice(parts, count))))
    return tuple(lines)


class Program:
    """Its numbers are its scalars, and then the elements of its arrays.

    Attributes:
        conditions: The places of the flags and integers that tell apart the ways through the function.
    """

    is_on_host, is_recorded = False, True

    def __init__(self, key: tuple[Any, ...]) -> None:
        form = _lines(key)
        self._key, self._form, self.size = key, form, math.prod(form[-1][2][0])
        self.conditions = [
            i for i, (_, _, (shape, dtype), args) in enumerate(form) if args and not shape and dtype.kind in "biu"
        ]
        self.has_ways, self.is_checked = bool(self.conditions), False

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._key,)

    @functools.cached_property
    def lowered(self) -> "lowering.Lowered":
        return lowering.Lowered(self._form, self.conditions)

    def bound(self, numbers: Any, tracers: list[Any]) -> Callable[[Any, Any], Any]:
        return self.lowered.bound(numbers, tracers)


_program = functools.lru_cache(128)(Program)
