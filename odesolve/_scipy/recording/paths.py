"""Running a function once for each way through its `if`s."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .graph import FLAG, LITERAL, Node, SideEffectError, UntraceableError, branch, kind, merged
from .rules import ufunc_rule

MOST_PATHS = 128
# Each comparison as a `<` of its operands in this order, and whether it is the opposite of that.
_AS_LESS = {ufunc_rule(np.less): (1, False), ufunc_rule(np.greater): (-1, False)}
_AS_LESS |= {ufunc_rule(np.greater_equal): (1, True), ufunc_rule(np.less_equal): (-1, True)}


class TooManyPathsError(UntraceableError):
    """Another attempt would be as slow, and fail too."""


class _Fork(NamedTuple):
    condition: Node
    nodes: int  # How many there were.


def _identity(node: Node) -> Hashable:
    if not node.is_known or type(node.like) is float:
        return node.like if node.is_known else node
    return node if np.ndim(node.like) else np.asarray(node.like).item()


def question(node: Node) -> tuple[Hashable, bool]:
    """What a condition asks, and whether it is the opposite. So `t >= 1` needs no choice once `t < 1` has had one."""
    if node.op not in _AS_LESS:
        return node, False
    way, is_opposite = _AS_LESS[node.op]
    return tuple(map(_identity, node.args[::way])), is_opposite


class Recording:
    """Each run repeats an earlier one up to a fork, and shares its nodes that far.

    Attributes:
        refusal: Why it cannot be recorded. The function may have caught the exception.
        may_raise: Whether some point makes the function raise. The graph gives NaN there.
        catches: Whether its code has a `try`, so that an error of `math` or of an index must be a branch.
        literals: The numbers that are written in the function's code.
    """

    def __init__(self) -> None:
        self.refusal: UntraceableError | None = None
        self.may_raise = self.uses_jax = self.reads_outside = self.catches = False
        self.literals: set[Any] = set()
        self.tracers: dict[int, Node] = {}
        self._nodes: list[Node] = []
        self._forks: list[_Fork] = []
        self._choices: list[bool] = []
        self._answers: dict[Any, bool] = {}
        self._count = self._paths = 0
        self._errors: list[Exception] = []

    def refuse(self, reason: str, error: type[UntraceableError] = UntraceableError) -> NoReturn:
        if self.refusal is None or error is SideEffectError:
            self.refusal = error(reason)
        raise self.refusal

    def add(self, op: Any, args: tuple[Node, ...], like: Any, options: Hashable = None) -> Node:
        nodes, place = self._nodes, self._count
        self._count = place + 1
        if place == len(nodes):
            nodes.append(Node(op, args, like, options))
        elif nodes[place].op is not op:
            self.refuse("does other things when it is run again", SideEffectError)
        return nodes[place]

    def _implied(self, asked: Any) -> bool | None:
        """`t < 3` holds if `t < 2` does, and so on: a looser bound holds too, and a tighter one fails too."""
        if type(asked) is not tuple:
            return None
        for other, answer in self._answers.items():
            for i, sign in ((0, 1), (1, -1)) if type(other) is tuple else ():
                new, old = asked[1 - i], other[1 - i]
                if asked[i] is other[i] and type(new) is type(old) is float and (sign * (new - old) > 0) == answer:
                    return answer
        return None

    def decide(self, condition: Node) -> bool:
        if kind(condition)[1].kind != "b":
            condition = self.add(ufunc_rule(np.not_equal), (condition, Node(LITERAL, (), 0)), FLAG)
        asked, is_opposite = question(condition)
        if asked not in self._answers and (implied := self._implied(asked)) is not None:
            return implied != is_opposite
        if asked not in self._answers:
            if len(self._forks) == len(self._choices):
                self._choices.append(True)
                self._paths += 1
                if self._paths >= MOST_PATHS:
                    self.refuse(f"has more than {MOST_PATHS} ways through its `if`s and loops", TooManyPathsError)
            self._answers[asked] = self._choices[len(self._forks)] != is_opposite
            self._forks.append(_Fork(condition, self._count))
        return self._answers[asked] != is_opposite

    def _run(self, fn: Callable[[], Node], choices: list[bool]) -> Node | None:
        """`None` if it raises. A `TypeError` or an `AttributeError` is more likely to be the fault of a placeholder."""
        self._forks, self._choices, self._answers, self._count = [], choices, {}, 0
        try:
            result = fn()
        except Exception as error:
            if self.refusal is None and (isinstance(error, TypeError | AttributeError) or not self._forks):
                raise
            self._errors.append(error)
            result, self.may_raise = None, True
        if self.refusal is not None:
            raise self.refusal
        return result

    def _explore(self, fn: Callable[[], Node], given: list[bool]) -> Node | None:
        result, forks, choices = self._run(fn, list(given)), self._forks, self._choices
        for i in reversed(range(len(given), len(forks))):
            del self._nodes[forks[i].nodes :]
            other = self._explore(fn, [*choices[:i], False])
            if result is not None and other is not None:
                result = merged(forks[i].condition, result, other)
            elif (either := result or other) is not None:
                nan = Node(LITERAL, (), np.full(kind(either)[0], np.nan, kind(either)[1]))
                result = branch(forks[i].condition, result or nan, other or nan)
        return result

    def result(self, fn: Callable[[], Node]) -> Node:
        """That of `fn`, on all its paths."""
        if (result := self._explore(fn, [])) is None:
            raise self._errors[0]
        return result
