"""Cutting a graph into formulas, and ordering those in batches of one form.

A formula is a tree of steps whose results are each read once, or a sum of any length.
"""

import collections
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..._tracing.primitives import LOGICAL, ROUNDING
from .graph import Graph, Step, Value

_FEWEST_MEMBERS = 3
_SIGNS = {"add": 1, "add_any": 1, "sub": -1}
_WITHOUT_DERIVATIVE = LOGICAL | ROUNDING | {"sign", "stop_gradient"}
# In units of one equation: what a read takes to compile with its derivatives, and what moving an element costs to run.
_SLICE, _GATHER, _ELEMENT = 2, 12, 1 / 64
_LEAST_GAIN = 4

Tree = tuple[Step, list[Any]]
"""Each operand is a tree, or the place of a leaf."""


@dataclass(eq=False)
class Formula:
    """It is a `tree`, or else the sum of its leaves with these `signs`."""

    root: Step
    leaves: list[Value] = field(default_factory=list)
    tree: Tree | None = None
    signs: list[int] = field(default_factory=list)
    steps: int = 0
    form: Hashable = None


Batch = list[Formula]


class _Cut(NamedTuple):
    """A way to cut a graph."""

    most_steps: int  # In a tree.
    fewest_terms: float  # In a sum that is no part of a tree.


_CUTS = _Cut(64, math.inf), _Cut(64, 5), _Cut(64, 2), _Cut(1, 2)


class _Uses:
    """How the results of the steps are used.

    A zero times an infinite slope is NaN, unless JAX knows the zero. It knows that only of a whole array. So a batch
    must not mix what has a tangent with what has none before a steep step, nor what has a cotangent with what has none.
    """

    def __init__(self, graph: Graph) -> None:
        self.readers = collections.Counter[int]()  # A read of a part counts twice.
        self.with_cotangent, self.before_steep = set[int](), set[int]()
        self._note(graph.outputs, True, False)
        self._note(graph.outputs, True, False)
        self.steps = []
        for step in reversed(graph.steps):
            numbers = [x.number for x in step.results]
            if any(map(self.readers.get, numbers)):
                self.steps.append(step)
                passes = step.name not in _WITHOUT_DERIVATIVE and not self.with_cotangent.isdisjoint(numbers)
                self._note(step.operands, passes, step.is_steep or not self.before_steep.isdisjoint(numbers))

    def _note(self, values: Sequence[Value], has_cotangent: bool, is_before_steep: bool) -> None:
        for value in values:
            for number in value.owners:
                self.readers[number] += 1 if value.step else 2
            self.with_cotangent.update(value.owners if has_cotangent else ())
            self.before_steep.update(value.owners if is_before_steep else ())

    def only_step(self, value: Value) -> Step | None:
        """The step of a value that nothing else reads, if it can be part of a formula."""
        step = value.step
        return step if step and step.key and self.readers[step.results[0].number] == 1 else None


def _is_sum(step: Step | None) -> bool:
    if step is None or step.name not in _SIGNS or step.key is None:
        return False
    return step.results[0].dtype.kind in "fc" and step.operands[0].shape == step.operands[1].shape


class _Cutter:
    def __init__(self, graph: Graph, uses: _Uses, cut: _Cut) -> None:
        self._graph, self._uses, self._cut, self._absorbed = graph, uses, cut, set[Step]()

    def formulas(self) -> list[Formula]:
        """Each comes after those that it reads."""
        return [self._formula(x) for x in self._uses.steps if x not in self._absorbed][::-1]

    def _formula(self, root: Step) -> Formula:
        formula = Formula(root)
        if root.key is None:
            formula.leaves, formula.tree = root.operands, (root, list(range(len(root.operands))))
            formula.steps, formula.form = 1, root
            return formula
        if spine := self._spine(root):
            self._add_terms(formula, spine)
            form: Hashable = len(formula.leaves) > 2, self._kind(root.results[0], root)
        else:
            formula.tree, form = self._tree(formula, root)
        formula.form = form, root.results[0].number in self._uses.with_cotangent
        return formula

    def _spine(self, step: Step) -> list[Step]:
        """The additions of a long sum, from the last. Brackets on the right stay, as they decide the rounding."""
        spine, last = [], step if self._cut.fewest_terms < math.inf else None
        while last is not None and _is_sum(last):
            spine.append(last)
            last = self._uses.only_step(last.operands[0])
        return spine if len(spine) + 1 >= self._cut.fewest_terms else []

    def _add_terms(self, formula: Formula, spine: list[Step]) -> None:
        self._absorbed.update(spine)
        for sign, term in [(1, spine[-1].operands[0]), *((_SIGNS[x.name], x.operands[1]) for x in spine[::-1])]:
            if (step := self._uses.only_step(term)) and step.name == "neg":
                self._absorbed.add(step)
                sign, term = -sign, step.operands[0]
            formula.leaves.append(term)
            formula.signs.append(sign)
        formula.steps = len(spine)

    def _kind(self, value: Value, reader: Step) -> Hashable:
        """Its type, and as much of what it depends on as a batch must have in common."""
        inputs, moving = self._graph.inputs_of([value]), self._graph.moving
        is_exact = reader.is_steep or reader.results[0].number in self._uses.before_steep
        has_state = self._graph.state_in(inputs)
        exact = inputs & moving if has_state else inputs
        return value.shape, value.dtype, exact if is_exact else has_state or (inputs & moving, bool(inputs))

    def _tree(self, formula: Formula, step: Step) -> tuple[Tree, Hashable]:
        formula.steps += 1
        children, forms = list[Any](), [step.key]
        for i, value in enumerate(step.operands):
            inner = self._uses.only_step(value) if formula.steps < self._cut.most_steps else None
            if inner is not None and not self._spine(inner):
                self._absorbed.add(inner)
                child, form = self._tree(formula, inner)
            else:
                is_exponent = step.name == "pow" and i == 1 and value.known is not None  # Much can be told from one.
                child, form = len(formula.leaves), value if is_exponent else self._kind(value, step)  # type: ignore[assignment]
                formula.leaves.append(value)
            children.append(child)
            forms.append(form)
        return (step, children), tuple(forms)


def _scheduled(formulas: list[Formula]) -> list[Batch]:
    """A form waits until all its members are ready. If none is, the one that has most of them ready goes first."""
    makers = {x.number: formula for formula in formulas for x in formula.root.results}
    forms: dict[Hashable, int] = {}
    form_of, place = {x: forms.setdefault(x.form, len(forms)) for x in formulas}, {x: i for i, x in enumerate(formulas)}
    left, waits, readers = collections.Counter(form_of.values()), {}, collections.defaultdict(list)
    ready, complete, batches = collections.defaultdict[int, Batch](list), [], []

    def arrive(formula: Formula) -> None:
        ready[form := form_of[formula]].append(formula)
        if len(ready[form]) == left[form]:
            complete.append(form)

    for formula in formulas:
        needed = {makers[i] for leaf in formula.leaves for i in leaf.owners if i in makers}
        waits[formula] = len(needed)
        for maker in needed:
            readers[maker].append(formula)
        if not needed:
            arrive(formula)
    while ready:
        form = complete.pop() if complete else max(ready, key=lambda x: len(ready[x]) / left[x])
        batches.append(sorted(ready.pop(form), key=place.__getitem__))
        left[form] -= len(batches[-1])
        for reader in (x for formula in batches[-1] for x in readers[formula]):
            waits[reader] -= 1
            if not waits[reader]:
                arrive(reader)
    return batches


def is_together(batch: Batch) -> bool:
    """Otherwise it is computed one formula at a time."""
    return len(batch) >= _FEWEST_MEMBERS or len(batch[0].signs) > 4 * _FEWEST_MEMBERS


def _cost_to_read(leaves: Sequence[Value]) -> float:
    """Of one leaf of each member."""
    if leaves[0].known is not None or all(x is leaves[0] for x in leaves):
        return 0
    is_even = len(set(np.diff([x.elements.flat[0] for x in leaves]).tolist())) == 1
    return (_SLICE if is_even else _GATHER) + _ELEMENT * len(leaves) * math.prod(leaves[0].shape)


def _cost(batch: Batch) -> float:
    if not is_together(batch):
        return sum(x.steps + sum(leaf.known is None for leaf in x.leaves) for x in batch)
    if batch[0].tree is None:
        return 2 * _GATHER + _ELEMENT * sum(len(x.leaves) for x in batch) * math.prod(batch[0].leaves[0].shape)
    return batch[0].steps + sum(map(_cost_to_read, zip(*(x.leaves for x in batch), strict=True)))


def best_schedule(graph: Graph) -> list[Batch] | None:
    """It is `None` unless the gain is worth the gathers."""
    uses = _Uses(graph)
    schedules = [_scheduled(_Cutter(graph, uses, cut).formulas()) for cut in _CUTS]
    costs = [sum(map(_cost, x)) for x in schedules]
    return schedules[costs.index(min(costs))] if _LEAST_GAIN * min(costs) <= graph.equations else None
