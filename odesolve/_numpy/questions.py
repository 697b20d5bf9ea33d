"""What a condition asks, in the form `subject < edge`. Answers about one subject then imply others."""

import math
import sys
from collections.abc import Hashable
from typing import NamedTuple

from .graph import DOUBLE, FLAG, INTEGER, NUMBER, ROUNDINGS, TIME, Node, as_double, kind, literal
from .linear import Sums, Terms, form, number_in

# Each comparison as a `<`: the order of its operands, and whether it is the opposite of that.
_AS_LESS = {"less": (1, False), "greater": (-1, False), "greater_equal": (1, True), "less_equal": (-1, True)}
# Whether each is the opposite of a conjunction, by De Morgan's law.
_JOINS = {"bitwise_and": False, "logical_and": False, "bitwise_or": True, "logical_or": True}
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


def _comparison(op: str, node: Node, x: float) -> Node:
    return Node(op, (node, Node(NUMBER, (), x)), FLAG)


def below(subject: Subject, edge: float) -> Test:
    return Test(subject, edge, False, _comparison("less", as_double(subject.node), edge))


def _opposite(test: Test) -> Test:
    return Test(test.subject, test.edge, not test.is_opposite, Node("logical_not", (test.condition,), FLAG))


class Questions:
    """Those of one recording. Call it with a condition."""

    def __init__(self) -> None:
        self._asked: dict[Node, Question] = {}
        self._subjects: dict[Hashable, Subject] = {}
        self._sums, self._timed = Sums(), dict[Terms, tuple[Subject | None, float]]()

    def __call__(self, condition: Node) -> Question:
        return self._asked.get(condition) or self._asked.setdefault(condition, self._question(condition))

    def forget(self, nodes: list[Node]) -> None:
        """No later run has them."""
        for node in nodes:
            self._asked.pop(node, None)
            self._sums.forget(node)

    def _question(self, condition: Node) -> Question:
        op, args = condition.op, condition.args
        if condition.like is not FLAG and kind(condition)[1].kind != "b":
            return self._question(Node("not_equal", (condition, literal(0)), FLAG))
        if op in ("invert", "logical_not"):
            return Question((inner := self(args[0])).tests, not inner.is_negated)
        if op in _JOINS and (found := self._joined(args, _JOINS[op])) is not None:
            return found
        if op in _AS_LESS and _is_real(args[0]) and _is_real(args[1]):
            way, is_opposite = _AS_LESS[op]
            return self._order(args[way < 0], args[way > 0], is_opposite, condition)
        if op in ("equal", "not_equal") and (tests := self._equality(*args) or self._equality(*args[::-1])):
            return Question(tests, op == "not_equal")
        key = ("equal", *map(form, args)) if op in ("equal", "not_equal") else form(condition)
        return Question((Test(self._subject(key, condition), 0.5, op == "not_equal", condition),))

    def _joined(self, args: tuple[Node, ...], is_negated: bool) -> Question | None:
        """`a & b` or `a | b` as the tests of both, if those are on one subject or on the time. Others only add ways."""
        if any(x.is_known or x.like is not FLAG for x in args):
            return None
        tests: list[Test] = []
        for part in map(self, args):
            if part.is_negated != is_negated and len(part.tests) > 1:
                return None
            tests += part.tests if part.is_negated == is_negated else map(_opposite, part.tests)
        subjects = {x.subject for x in tests}
        is_interval = len(subjects) == 1 or subjects <= {subject for subject, _ in self._timed.values()}
        return Question(tuple(tests), is_negated) if is_interval else None

    def _subject(self, key: Hashable, node: Node) -> Subject:
        return self._subjects.get(key) or self._subjects.setdefault(key, Subject(node))

    def subject_of(self, node: Node) -> Subject:
        return self._subject(form(node), node)

    def _equality(self, a: Node, b: Node) -> tuple[Test, ...]:
        """A whole number equals a number if it lies between two edges."""
        if (x := number_in(b)) is None or not (a.op is INTEGER or a.op in ROUNDINGS or kind(a)[1].kind in "iu"):
            return ()
        return tuple(self(_comparison(op, a, x)).tests[0] for op in ("greater_equal", "less_equal"))

    def _order(self, a: Node, b: Node, is_opposite: bool, condition: Node) -> Question:
        """Of `a < b`. The size of a number is small if the number lies between two edges."""
        for size, other, is_small in (a, b, True), (b, a, False):
            is_size = size.op in ("absolute", "fabs") and _is_real(size.args[0])
            if is_size and (x := number_in(other)) is not None and x > 0:
                ops = ("greater", "less") if is_small else ("greater_equal", "less_equal")
                tests = (self(_comparison(op, size.args[0], y)).tests[0] for op, y in zip(ops, (-x, x), strict=True))
                return Question(tuple(tests), is_small == is_opposite)
        subject, edge, is_above = self._in_time(a, b) or self._plainly(a, b)
        if not is_above:
            edge = float(math.ceil(edge)) if _is_whole(subject.node, edge) else edge
        else:
            edge = math.floor(edge) + 1.0 if _is_whole(subject.node, edge) else just_above(edge)
        return Question((Test(subject, edge, is_opposite != is_above, condition),))

    def _plainly(self, a: Node, b: Node) -> tuple[Subject, float, bool]:
        """`a < b` as a subject, a number, and whether the subject is to be above it rather than below."""
        for own, other, is_above in (a, b, False), (b, a, True):
            if (x := number_in(other)) is not None:
                return self.subject_of(own), x, is_above
        if (reverse := ("difference", form(b), form(a))) in self._subjects:
            return self._subjects[reverse], 0.0, True
        return self._subject(("difference", form(a), form(b)), Node("subtract", (a, b), DOUBLE)), 0.0, False

    def _in_time(self, a: Node, b: Node) -> tuple[Subject, float, bool] | None:
        """The same if it is linear in the time, so that `t - d < 1` and `d + lag <= t` have subjects free of `d`.

        That moves an edge by a rounding error, which is harmless only because the time never rests on one.
        """
        terms, constant = self._sums.combined(a, -1, b)
        if terms not in self._timed:
            self._timed[terms] = self._timed_subject(dict(terms))
        subject, slope = self._timed[terms]
        return (subject, -constant / slope, slope < 0) if subject and math.isfinite(constant) else None

    def _timed_subject(self, factors: dict[Hashable, float]) -> tuple[Subject | None, float]:
        """The time plus the other terms, and the multiple of that which the `factors` make."""
        if (slope := factors.pop(TIME, None)) is None:
            return None, 0
        node, others = self._sums.nodes[TIME], [(key, x / slope) for key, x in factors.items()]
        for key, x in sorted(others, key=lambda pair: list(self._sums.nodes).index(pair[0])):
            node = Node("add", (node, Node("multiply", (Node(NUMBER, (), x), self._sums.nodes[key]), DOUBLE)), DOUBLE)
        return self._subject(frozenset(others) or TIME, node), slope


def _is_whole(node: Node, edge: float) -> bool:
    is_integer = node.like is not DOUBLE and kind(node)[1].kind in "iu"
    return (is_integer or node.op in ROUNDINGS) and abs(edge) < 2**53


def just_above(edge: float) -> float:
    """The next float. XLA would take a subnormal one for zero."""
    return math.nextafter(edge, math.inf) if edge else sys.float_info.min


def _is_real(node: Node) -> bool:
    return node.like is DOUBLE or type(node.like) is float or kind(node)[1].kind != "c"
