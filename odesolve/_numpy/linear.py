"""Telling that two expressions are the same, or differ by a known number."""

import math
from collections.abc import Hashable

import numpy as np

from .graph import DOUBLE, TIME, Node, as_double, kind

# Two expressions are taken for the same if they agree to this depth, and are the very same below it.
_DEEPEST = 8

Terms = frozenset[tuple[Hashable, float]]
"""Multiples of some nodes, by their forms."""
_NONE: Terms = frozenset()


def number_in(node: Node) -> float | None:
    """Its value, if that is one known real number."""
    if not node.is_known:
        return None
    if type(x := node.like) is not float and (kind(node)[0] or kind(node)[1].kind not in "biuf"):
        return None
    return float(x) if x == x else None


def form(node: Node, depth: int = _DEEPEST) -> Hashable:
    """Equal only for nodes of equal value."""
    if node.is_known:
        shape, dtype = kind(node)
        return node if shape else (dtype, np.asarray(node.like).item())
    if not (node.args and depth) or len(node.args) > 3:
        return node.op if node.op is TIME else node
    return node.op, node.options, *[form(x, depth - 1) for x in node.args]


class Sums:
    """The scalars of one recording, each as some terms and a constant. A schedule asks for the same few very often."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, Node] = {}  # By their forms.
        self._sums: dict[Node, tuple[Terms, float]] = {}
        self._combined: dict[tuple[Terms, float, Terms], Terms] = {}

    def forget(self, node: Node) -> None:
        self._sums.pop(node, None)

    def _plus(self, a: Terms, factor: float, b: Terms) -> Terms:
        if not b:
            return a
        if (found := self._combined.get((a, factor, b))) is None:
            totals = dict(a)
            totals |= {key: totals.get(key, 0) + factor * x for key, x in b}
            found = self._combined[a, factor, b] = frozenset(x for x in totals.items() if x[1])
        return found

    def combined(self, a: Node, factor: float, b: Node, depth: int = _DEEPEST) -> tuple[Terms, float]:
        """`a + factor * b`."""
        (first, x), (second, y) = self._of(a, depth), self._of(b, depth)
        return self._plus(first, factor, second), x + factor * y

    def _of(self, node: Node, depth: int) -> tuple[Terms, float]:
        if (x := number_in(node)) is not None:
            return _NONE, x
        if (found := self._sums.get(node)) is None:
            found = self._opened(node, depth - 1) if depth and node.like is DOUBLE else None
            if found is None:
                self.nodes.setdefault(key := form(node), as_double(node))
                found = frozenset([(key, 1.0)]), 0.0
            self._sums[node] = found
        return found

    def _scaled(self, factor: float, node: Node, depth: int) -> tuple[Terms, float]:
        terms, constant = self._of(node, depth)
        return self._plus(_NONE, factor, terms), factor * constant

    def _opened(self, node: Node, depth: int) -> tuple[Terms, float] | None:
        op, args = node.op, node.args
        if op in ("add", "subtract"):
            return self.combined(args[0], 1 if op == "add" else -1, args[1], depth)
        if op == "negative":
            return self._scaled(-1, args[0], depth)
        for own, other in (args, args[::-1]) if op == "multiply" else (args,) if op == "divide" else ():
            if (x := number_in(other)) and math.isfinite(x):
                return self._scaled(x if op == "multiply" else 1 / x, own, depth)
        return None
