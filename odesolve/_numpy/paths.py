"""Running a function once for each way through its `if`s."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

from .forks import Fork, joined
from .graph import FLAG, GUARD, TIME, Node, literal
from .questions import Questions, Subject, Test, below
from .ranges import EVERYTHING, Range
from .refusals import SideEffectError, TooManyPathsError, UntraceableError, refusal

# There may be so many ways, and so many more for each edge of a schedule.
MOST_PATHS, _PATHS_FOR_AN_EDGE = 128, 16
# The most edges of one schedule. Each costs a run of the function.
MOST_EDGES = 8192
# Once the time has so many edges, those beyond its span are passed over, which ends `while t > 24: t -= 24`.
_EDGES_ANYWHERE = 64
_TOO_MANY = (
    f"has more than {MOST_PATHS} ways through its `if`s and loops",
    "Put the numbers in arrays, and use `np.where` or `max`.",
)


class _Untried(NamedTuple):
    """A side of a fork."""

    fork: Fork
    is_below: bool
    bounds: dict[Subject, Range]
    nodes: int  # How many there were at the fork.


class Paths:
    """Each run repeats an earlier one up to a fork, and shares its nodes that far.

    Attributes:
        span: The least and the greatest time.
        refusal: Why it cannot be recorded. The function may have caught the exception.
        may_raise: Whether some point makes the function raise. The graph gives NaN there.
    """

    def __init__(self, span: Range = EVERYTHING) -> None:
        self.span, self.may_raise = span, False
        self.refusal: UntraceableError | None = None
        self._questions, self._nodes, self._count = Questions(), list[Node](), 0
        self._forks, self._untried, self._most_paths = list[Fork](), list[_Untried](), MOST_PATHS
        self._bounds: dict[Subject, Range] = {}  # Each holds its lower end.
        self._side: tuple[Fork, bool] | None = None  # The last that this run has taken.
        self._guards: list[Node] = []
        self._doubt: UntraceableError | None = None
        self._errors: list[Exception] = []

    def refuse(self, reason: str, cure: str = "", error: type[UntraceableError] = UntraceableError) -> NoReturn:
        if self.refusal is None or (error is SideEffectError and type(self.refusal) is not SideEffectError):
            self.refusal = refusal(error, reason, cure)
        raise self.refusal

    def refuse_unless_raising(self, reason: str) -> None:
        """For what can do no harm in the message of an exception."""
        self._doubt = self._doubt or refusal(UntraceableError, reason)

    def add(self, op: str, args: tuple[Node, ...], like: Any, options: Hashable = None) -> Node:
        nodes, place = self._nodes, self._count
        self._count = place + 1
        if place == len(nodes):
            nodes.append(Node(op, args, like, options))
        elif nodes[place].op != op:
            self.refuse("does other things when it is run again", error=SideEffectError)
        return nodes[place]

    def guard(self, condition: Node) -> None:
        """The function's result is to be NaN wherever `condition` is false."""
        self._guards.append(condition)
        self.may_raise = True

    def decide(self, condition: Node) -> bool:
        tests, is_negated = self._questions(condition)
        for test in tests:
            low, high = self._bounds.get(test.subject, EVERYTHING)
            is_below = high <= test.edge or (low < test.edge and self._forked(test, low, high))
            if is_below == test.is_opposite:
                return is_negated
        return not is_negated

    def bisected(self, node: Node, low: int, high: int) -> int:
        """The value of a whole number that lies between these two. Each is a way of its own."""
        subject = self._questions.subject_of(node)
        while low < high:
            edge, bounds = (low + high + 1) // 2, self._bounds.get(subject, EVERYTHING)
            is_below = bounds[1] <= edge or (bounds[0] < edge and self._forked(below(subject, float(edge)), *bounds))
            low, high = (low, edge - 1) if is_below else (edge, high)
        return low

    def _forked(self, test: Test, low: float, high: float) -> bool:
        """Whether the subject is to be below the edge in this run. The condition is first taken to be true."""
        subject, edge, is_below = test.subject, test.edge, not test.is_opposite
        if subject.node.op is TIME and len(subject.edges) > _EDGES_ANYWHERE and not self.span[0] < edge <= self.span[1]:
            return edge > self.span[1]
        self._count_edge(subject, edge)
        fork, ranges = Fork(test, self._side[0] if self._side else None), ((edge, high), (low, edge))
        self._forks.append(fork)
        self._untried.append(_Untried(fork, not is_below, self._bounds | {subject: ranges[not is_below]}, self._count))
        self._arrive(fork)
        self._side, self._bounds[subject] = (fork, is_below), ranges[is_below]
        return is_below

    def _count_edge(self, subject: Subject, edge: float) -> None:
        if edge not in subject.edges:
            subject.edges.add(edge)
            self._most_paths += _PATHS_FOR_AN_EDGE * subject.is_schedule
        if len(subject.edges) > MOST_EDGES:
            reason = f"compares one value with more than {MOST_EDGES} numbers"
            self.refuse(reason, "Look them up with `np.searchsorted`.", TooManyPathsError)
        if len(self._forks) + 1 >= self._most_paths:
            self.refuse(*_TOO_MANY, TooManyPathsError)

    def _arrive(self, end: Fork | Node | None) -> None:
        if self._side is not None:
            self._side[0].sides[self._side[1]] = end

    def _run(self, fn: Callable[[], Node]) -> Node | None:
        """`None` if it raises. A `TypeError` or an `AttributeError` is more likely to be the fault of a placeholder."""
        self._count, self._guards, self._doubt = 0, [], None
        try:
            result = fn()
        except Exception as error:
            if self.refusal is None and (isinstance(error, TypeError | AttributeError) or not self._forks):
                raise
            self._errors.append(error)
            result, self.may_raise, self._doubt = None, True, None
        self.refusal = self.refusal or self._doubt
        if self.refusal is not None:
            raise self.refusal
        return result and Node(GUARD, (result, _all(self._guards)), result.like)

    def result(self, fn: Callable[[], Node]) -> Node:
        """That of `fn`, on all its paths."""
        self._arrive(result := self._run(fn))
        while self._untried:
            fork, is_below, self._bounds, nodes = self._untried.pop()
            self._questions.forget(self._nodes[nodes:])
            del self._nodes[nodes:]
            self._side = fork, is_below
            self._arrive(self._run(fn))
        if (result := joined(self._forks) if self._forks else result) is None:
            raise self._errors[0]
        return result


def _all(conditions: list[Node]) -> Node:
    return functools.reduce(lambda a, b: Node("logical_and", (a, b), FLAG), conditions or [literal(True)])
