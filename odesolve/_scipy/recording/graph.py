"""What a function computed, as a graph, and how the graphs of two ways through it become one."""

from collections.abc import Hashable
from typing import Any

import numpy as np

# The operations that are no call. A number may change from solve to solve, and a literal is part of the program.
TIME, STATE, NUMBER, LITERAL, TRACER, BRANCH = "time", "state", "number", "literal", "tracer", "branch"
DOUBLE, FLAG = np.float64(1), np.True_


class UntraceableError(Exception):
    """Its text is the reason, as what the function does."""


class SideEffectError(UntraceableError):
    """The function does more than return a value."""


class Node:
    """`op(*args)`, or `op(options, *args)` if it has options.

    `like` has the result's shape and dtype. For a number or a literal it is the value, and for a tracer that.
    """

    __slots__ = ("args", "like", "op", "options")

    def __init__(self, op: Any, args: tuple["Node", ...], like: Any, options: Hashable = None) -> None:
        self.op, self.args, self.like, self.options = op, args, like, options

    @property
    def is_known(self) -> bool:
        return self.op is NUMBER or self.op is LITERAL


def kind(node: Node) -> tuple[tuple[int, ...], np.dtype]:
    like = DOUBLE if type(node.like) is float else node.like if hasattr(node.like, "dtype") else np.asarray(node.like)
    return like.shape, like.dtype


def _are_equal(a: Node, b: Node) -> bool:
    """Of two that have no arguments."""
    if not (a.is_known and b.is_known) or a.like is b.like:
        return a.like is b.like and (a.op is b.op or a.is_known)
    return a.like == b.like if type(a.like) is type(b.like) is float else np.array_equal(a.like, b.like)


def _correspond(a: Node, b: Node) -> bool:
    if not a.args or a.op is not b.op or a.options != b.options or len(a.args) != len(b.args):
        return False
    return all(x.like is y.like or kind(x) == kind(y) for x, y in zip(a.args, b.args, strict=True))


def branch(condition: Node, a: Node, b: Node) -> Node:
    shape, dtype = kind(a)
    return Node(BRANCH, (condition, a, b), DOUBLE if (shape, dtype) == ((), float) else np.zeros(shape, dtype)[()])


def merged(condition: Node, first: Node, second: Node) -> Node:
    """`first if condition else second`. What the two do alike is done once, after a choice between its operands."""
    done: dict[tuple[Node, Node], Node] = {}
    waiting = [(first, second)]
    while waiting:
        a, b = pair = waiting[-1]
        if a is b or (not a.args and not b.args and _are_equal(a, b)):
            done[pair] = a
        elif pair in done:
            pass
        elif not _correspond(a, b):
            done[pair] = branch(condition, a, b)
        elif missing := [x for x in zip(a.args, b.args, strict=True) if x[0] is not x[1] and x not in done]:
            waiting += missing
            continue
        else:
            args = tuple([done.get(x, x[0]) for x in zip(a.args, b.args, strict=True)])
            done[pair] = a if args == a.args else Node(a.op, args, a.like, a.options)
        waiting.pop()
    return done[first, second]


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
