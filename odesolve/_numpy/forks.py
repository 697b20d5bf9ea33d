"""The tree of ways through a function, as one graph."""

import math
from collections.abc import Sequence

import numpy as np

from .graph import GUARD, NUMBER, PICK, SEARCH, TIME, WHOLE, Node, as_double, kind, literal
from .merging import branch, chosen, looked_up, merged, stack_of, taken
from .questions import Test, just_above


class Fork:
    """Its `sides` are for a subject that is above the edge and one that is below. A side that raises is `None`."""

    def __init__(self, test: Test, parent: "Fork | None") -> None:
        self.test, self.parent = test, parent
        self.sides: list[Fork | Node | None] = [None, None]
        self.node: Node | None = None  # Of both sides together.

    @property
    def is_scheduled(self) -> bool:
        return self.test.subject.is_schedule


Piece = tuple[float, Node]
"""The least value of a subject at which it begins, and the index of the way that it leads to."""


def _node(side: Fork | Node | None) -> Node | None:
    return side.node if isinstance(side, Fork) else side


def _nan_like(node: Node) -> Node:
    shape, dtype = kind(node)
    nan = literal(np.full(shape, np.nan, dtype))
    return Node(GUARD, (nan, literal(True)), node.like) if node.op is GUARD else nan


def _either(fork: Fork) -> Node | None:
    otherwise, then = map(_node, fork.sides[:: -1 if fork.test.is_opposite else 1])
    if then is not None and otherwise is not None:
        return merged(fork.test.condition, then, otherwise)
    if (some := then or otherwise) is None:
        return None
    return branch(fork.test.condition, then or _nan_like(some), otherwise or _nan_like(some))


def _without_instants(pieces: list[Piece]) -> list[Piece]:
    """The time spends no time in a piece of one float, such as that between `t < 5` and `t > 5`."""
    kept = pieces[:1]
    for edge, index in pieces[1:]:
        kept.append((kept.pop()[0] if edge <= just_above(kept[-1][0]) else edge, index))
    return kept


def _index(test: Test, pieces: list[Piece]) -> Node:
    """Of the way that is taken, among the pieces of one subject."""
    subject = test.subject.node
    if len(pieces) == 2:
        return Node(PICK, (test.condition, *(x for _, x in pieces[:: -1 if test.is_opposite else 1])), WHOLE)
    edges, indices = zip(*(_without_instants(pieces) if subject.op is TIME else pieces), strict=True)
    place = Node(SEARCH, (Node(NUMBER, (), np.array(edges[1:])), as_double(subject)), WHOLE)
    if all(x.is_known for x in indices):
        return looked_up(place, [x.like for x in indices])
    return taken(place, stack_of(indices))


def _schedule(root: Fork) -> Node | None:
    """All the forks on schedules that follow from `root`, as one choice."""
    forks, ways = [root], list[Node | None]()
    for fork in forks:
        forks += [x for x in fork.sides if isinstance(x, Fork) and x.is_scheduled]
    found: dict[Fork, list[Piece]] = {}

    def pieces(fork: Fork, side: Fork | Node | None, edge: float) -> list[Piece]:
        if not (isinstance(side, Fork) and side.is_scheduled):
            ways.append(_node(side))
            return [(edge, literal(len(ways) - 1))]
        own = found.pop(side)
        if side.test.subject is not fork.test.subject:
            return [(edge, _index(side.test, own))]
        return [(edge, own[0][1]), *own[1:]]

    for fork in reversed(forks):
        found[fork] = pieces(fork, fork.sides[1], -math.inf) + pieces(fork, fork.sides[0], fork.test.edge)
    if (some := next(filter(None, ways), None)) is None:
        return None
    nan = _nan_like(some)
    return chosen(_index(root.test, found[root]), tuple(x or nan for x in ways))


def joined(forks: Sequence[Fork]) -> Node | None:
    """Each fork comes after its parent. It is `None` if every way raises."""
    for fork in reversed(forks):
        if not fork.is_scheduled:
            fork.node = _either(fork)
        elif fork.parent is None or not fork.parent.is_scheduled:
            fork.node = _schedule(fork)
    return forks[0].node
