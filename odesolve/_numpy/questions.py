"""What a condition asks, in the form `subject < edge`. Answers about one subject then imply others."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from .graph import DOUBLE, FLAG, INTEGER, NUMBER, TIME, Node, as_double, kind, literal

# Each comparison as a `<`: the order of its operands, and whether it is the opposite of that.
_AS_LESS = {"less": (1, False), "greater": (-1, False), "greater_equal": (1, True), "less_equal": (-1, True)}
# Two expressions are taken for the same if they agree to this depth, and are the very same below it.
_DEEPEST = 8
# A subject that is compared with more than so many numbers is a schedule, and is looked up in a table of them.
_FEW_EDGES = 8


class Subject:
    """A number that conditions compare with known ones, its `edges`."""

    def __init__(self, node: Node) -> None:
        self.node, self.edges = node, set[float]()

    @property
    def is_schedule(self) -> bool:
        return len(self.edges) > _FEW_EDGES


class Test(NamedTuple):
    """`condition` is true just where `subject < edge`, or where that is false if it `is_opposite`."""

    subject: Subject
    edge: float
    is_opposite: bool
    condition: Node


class Question(NamedTuple):
    """Whether all the `tests` are true, or not all if it `is_negated`."""

    tests: tuple[Test, ...]
    is_negated: bool = False


class _Sum(NamedTuple):
    """A constant and multiples of some nodes, by their forms."""

    terms: dict[Hashable, tuple[float, Node]]
    constant: float

    def plus(self, other: "_Sum") -> "_Sum":
        terms = dict(self.terms)
        for form, (factor, node) in other.terms.items():
            terms[form] = factor + terms.get(form, (0, node))[0], node
        return _Sum({form: x for form, x in terms.items() if x[0]}, self.constant + other.constant)

    def times(self, x: float) -> "_Sum":
        return _Sum({form: (x * factor, node) for form, (factor, node) in self.terms.items()}, x * self.constant)


def _number(node: Node) -> float | None:
    is_number = node.is_known and not np.ndim(node.like) and kind(node)[1].kind in "biuf"
    return float(node.like) if is_number and not math.isnan(node.like) else None


def _comparison(op: str, node: Node, x: float) -> Node:
    return Node(op, (node, Node(NUMBER, (), x)), FLAG)


def below(subject: Subject, edge: float) -> Test:
    return Test(subject, edge, False, _comparison("less", as_double(subject.node), edge))


def form(node: Node, depth: int = _DEEPEST) -> Hashable:
    """Equal only for nodes of equal value."""
    if node.is_known:
        return node if np.ndim(node.like) else (kind(node)[1], node.like)
    if not (node.args and depth) or len(node.args) > 3:
        return node.op if node.op is TIME else node
    return node.op, node.options, *[form(x, depth - 1) for x in node.args]


class Questions:
    """Those of one recording. Call it with a condition."""

    def __init__(self) -> None:
        self._asked: dict[Node, Question] = {}
        self._subjects: dict[Hashable, Subject] = {}
        self._sums: dict[Node, _Sum] = {}

    def __call__(self, condition: Node) -> Question:
        return self._asked.get(condition) or self._asked.setdefault(condition, self._question(condition))

    def _question(self, condition: Node) -> Question:
        op, args = condition.op, condition.args
        if kind(condition)[1].kind != "b":
            return self._question(Node("not_equal", (condition, literal(0)), FLAG))
        if op in ("invert", "logical_not"):
            return Question((inner := self(args[0])).tests, not inner.is_negated)
        if op in _AS_LESS and all(kind(x)[1].kind != "c" for x in args):
            way, is_opposite = _AS_LESS[op]
            return self._order(args[way < 0], args[way > 0], is_opposite, condition)
        if op in ("equal", "not_equal") and (tests := self._equality(*args) or self._equality(*args[::-1])):
            return Question(tests, op == "not_equal")
        key = ("equal", *map(form, args)) if op in ("equal", "not_equal") else form(condition)
        return Question((Test(self._subject(key, condition), 0.5, op == "not_equal", condition),))

    def _subject(self, key: Hashable, node: Node) -> Subject:
        return self._subjects.get(key) or self._subjects.setdefault(key, Subject(node))

    def subject_of(self, node: Node) -> Subject:
        return self._subject(form(node), node)

    def _equality(self, a: Node, b: Node) -> tuple[Test, ...]:
        """An integer equals a number if it lies between two edges."""
        if (x := _number(b)) is None or not (a.op is INTEGER or kind(a)[1].kind in "iu"):
            return ()
        return tuple(self(_comparison(op, a, x)).tests[0] for op in ("greater_equal", "less_equal"))

    def _order(self, a: Node, b: Node, is_opposite: bool, condition: Node) -> Question:
        """Of `a < b`. The size of a number is small if the number lies between two edges."""
        for size, other, is_small in (a, b, True), (b, a, False):
            is_real = size.op in ("absolute", "fabs") and kind(size.args[0])[1].kind != "c"
            if is_real and (x := _number(other)) is not None and x > 0:
                ops = ("greater", "less") if is_small else ("greater_equal", "less_equal")
                tests = (self(_comparison(op, size.args[0], y)).tests[0] for op, y in zip(ops, (-x, x), strict=True))
                return Question(tuple(tests), is_small == is_opposite)
        subject, edge, is_above = self._in_time(a, b) or self._plainly(a, b)
        if not is_above:
            edge = float(math.ceil(edge)) if _is_whole(subject.node, edge) else edge
        else:
            edge = math.floor(edge) + 1.0 if _is_whole(subject.node, edge) else math.nextafter(edge, math.inf)
        return Question((Test(subject, edge, is_opposite != is_above, condition),))

    def _plainly(self, a: Node, b: Node) -> tuple[Subject, float, bool]:
        """`a < b` as a subject, a number, and whether the subject is to be above it rather than below."""
        for own, other, is_above in (a, b, False), (b, a, True):
            if (x := _number(other)) is not None:
                return self.subject_of(own), x, is_above
        if (reverse := ("difference", form(b), form(a))) in self._subjects:
            return self._subjects[reverse], 0.0, True
        return self._subject(("difference", form(a), form(b)), Node("subtract", (a, b), DOUBLE)), 0.0, False

    def _in_time(self, a: Node, b: Node) -> tuple[Subject, float, bool] | None:
        """The same if it is linear in the time, so that `t - d < 1` and `d + lag <= t` have subjects free of `d`.

        That moves an edge by a rounding error, which is harmless only because the time never rests on one.
        """
        difference = self._sum(a).plus(self._sum(b).times(-1))
        if TIME not in difference.terms or not math.isfinite(difference.constant):
            return None
        slope, node = difference.terms[TIME]
        others = {key: (factor / slope, x) for key, (factor, x) in difference.terms.items() if key is not TIME}
        for factor, x in others.values():
            node = Node("add", (node, Node("multiply", (Node(NUMBER, (), factor), x), DOUBLE)), DOUBLE)
        key = frozenset((key, factor) for key, (factor, _) in others.items()) or TIME
        return self._subject(key, node), -difference.constant / slope, slope < 0

    def _sum(self, node: Node, depth: int = _DEEPEST) -> _Sum:
        if (x := _number(node)) is not None:
            return _Sum({}, x)
        if (found := self._sums.get(node)) is None:
            found = self._opened(node, depth - 1) if depth and node.like is DOUBLE else None
            found = self._sums[node] = found or _Sum({form(node): (1.0, as_double(node))}, 0.0)
        return found

    def _opened(self, node: Node, depth: int) -> _Sum | None:
        op, args = node.op, node.args
        if op in ("add", "subtract"):
            return self._sum(args[0], depth).plus(self._sum(args[1], depth).times(1 if op == "add" else -1))
        if op == "negative":
            return self._sum(args[0], depth).times(-1)
        for own, other in (args, args[::-1]) if op == "multiply" else (args,) if op == "divide" else ():
            if (x := _number(other)) and math.isfinite(x):
                return self._sum(own, depth).times(x if op == "multiply" else 1 / x)
        return None


def _is_whole(node: Node, edge: float) -> bool:
    return kind(node)[1].kind in "iu" and abs(edge) < 2**53
