"""What a function computed, as a graph. An operation is a name: that of one of NumPy's ufuncs, or one of these."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

# The leaves. A number may change from solve to solve, and a literal is part of the program.
TIME, STATE, NUMBER, LITERAL, TRACER = "TIME", "STATE", "NUMBER", "LITERAL", "TRACER"
BRANCH = "BRANCH"  # `b if a else c`. What only one side needs is computed only on that side.
PICK = "PICK"  # The same, with both sides computed.
GUARD = "GUARD"  # Its first argument if the second is true, and otherwise NaN.
CALL = "CALL"  # One of NumPy's other functions. Its options are a `Call`.
CAST = "CAST"  # To the dtype in its options.
INTEGER = "INTEGER"  # A double that holds one of Python's integers, as NumPy's.
TRUNCATE = "TRUNCATE"  # A double without its fraction.
IS_EXACT = "IS_EXACT"  # Whether a double is so small that every integer up to it is one too.
EXTREME = "EXTREME"  # Python's `max` or `min` of two numbers, by the name in its options.
FIRST_EXTREME = "FIRST_EXTREME"  # The same of a vector.
ELEMENT = "ELEMENT"  # The one at the flat place in its options.
STACK = "STACK"  # An array of its arguments, with the shape in its options.
ASSEMBLE = "ASSEMBLE"  # An array with new elements at the flat places in its options.
READ, WRITE, ADD_AT = "READ", "WRITE", "ADD_AT"  # Their options are the template of an index.
TAKE = "TAKE"  # The row of a table at an index that is known to lie inside.
SEARCH = "SEARCH"  # How many of some sorted edges are not above a number.
GATE = "GATE"  # An array, with a derivative only where a mask is true.
SPARSE_PRODUCT, POLYNOMIALS = "SPARSE_PRODUCT", "POLYNOMIALS"
# These ufuncs give whole numbers, even as floats.
ROUNDINGS = frozenset({"ceil", "floor", "floor_divide", "rint", "trunc"})

DOUBLE, FLAG, WHOLE = np.float64(1), np.True_, np.int64(0)
Kind = tuple[tuple[int, ...], np.dtype]


class Node:
    """An operation on the nodes that are its `args`.

    `like` has the result's shape and dtype. For a number or a literal it is the value, and for a tracer that.
    """

    __slots__ = ("args", "like", "op", "options")

    def __init__(self, op: str, args: tuple["Node", ...], like: Any, options: Hashable = None) -> None:
        self.op, self.args, self.like, self.options = op, args, like, options

    @property
    def is_known(self) -> bool:
        return self.op is NUMBER or self.op is LITERAL


class Call(NamedTuple):
    """`output` picks one of several results."""

    function: Any  # The name of NumPy's, or one of JAX's own.
    arguments: Hashable  # A template.
    output: int | None


def kind(node: Node) -> Kind:
    like = DOUBLE if type(node.like) is float else node.like if hasattr(node.like, "dtype") else np.asarray(node.like)
    return like.shape, like.dtype


def blank(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """A placeholder. An integer's is zero, which can index anything."""
    if not shape and dtype in (float, bool):
        return DOUBLE if dtype.kind == "f" else FLAG
    return (np.zeros if dtype.kind in "iu" else np.ones)(shape, dtype)[()]


def literal(value: Any) -> Node:
    return Node(LITERAL, (), value)


def as_double(node: Node) -> Node:
    """One of Python's integers has no width, so it is kept as a double unless it has to be NumPy's."""
    return node.args[0] if node.op is INTEGER else node


def in_order(result: Node) -> dict[Node, int]:
    """The place of each node that `result` needs, with arguments first."""
    places: dict[Node, int] = {}
    waiting = [(result, iter(result.args))]
    while waiting:
        for x in waiting[-1][1]:
            if x not in places:
                if x.args:
                    waiting.append((x, iter(x.args)))
                    break
                places[x] = len(places)
        else:
            places[waiting.pop()[0]] = len(places)
    return places
