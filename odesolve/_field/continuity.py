"""Proving that a field does not jump at a comparison, as `where(y > 0, y, 0)` does not.

The field is simplified twice with the two sides of the comparison set equal, once for each outcome. If the results are
the same expressions, it is continuous there. Only elementwise operations are followed, so what holds for a whole
array holds for each element.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from .._tracing.primitives import ELEMENTWISE
from .flatten import is_gate
from .stairs import is_real

Term = Hashable
"""A float for an array that is known to hold only that, and otherwise a tuple with the number of an expression."""

_FOLDED: dict[str, Callable[..., Any]] = {
    name: getattr(np, name) for name in ("abs", "add", "cos", "exp", "expm1", "log", "log1p", "sin", "sqrt", "tanh")
} | {"square": np.square, "cbrt": np.cbrt, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power}
_FOLDED |= {"neg": np.negative, "max": np.maximum, "min": np.minimum, "not": np.logical_not}
_OUTCOMES = {name: (0.0, 1.0) for name in ("ge", "gt", "le", "lt")} | {"sign": (-1.0, 0.0, 1.0)}


def _passes_on(equation: JaxprEqn) -> bool:
    """Whether each element of the result is the number that the last operand has for it."""
    name, operand = equation.primitive.name, equation.invars[-1] if equation.invars else None
    if name == "convert_element_type":
        return is_real(equation.outvars[0]) or not is_real(operand)
    return name == "pvary" or is_gate(equation) or (name == "broadcast_in_dim" and operand.aval.size == 1)  # type: ignore[union-attr]


def _pole(equation: JaxprEqn) -> int | None:
    """The operand at whose zero the result may be infinite, or a quotient of zeros."""
    name, exponent = equation.primitive.name, equation.invars[-1] if equation.invars else None
    if name == "integer_pow":
        return 0 if equation.params["y"] < 0 else None
    if name == "pow":
        return None if isinstance(exponent, Literal) and np.all(exponent.val > 0) else 0
    return {"div": 1, "log": 0, "rsqrt": 0}.get(name)


def _simplified(equation: JaxprEqn, terms: list[Term]) -> Term | None:
    name, known = equation.primitive.name, [x for x in terms if isinstance(x, float)]
    if _passes_on(equation):
        return terms[-1]
    if name == "integer_pow":
        name, terms, known = "pow", [*terms, exponent := float(equation.params["y"])], [*known, exponent]
    if name in _FOLDED and len(known) == len(terms):
        with np.errstate(all="ignore"):
            return float(_FOLDED[name](*known))
    if name == "select_n":
        return terms[1 + int(terms[0])] if isinstance(terms[0], float) else terms[1] if len({*terms[1:]}) == 1 else None
    is_logic = name in ("and", "or") and equation.outvars[0].aval.dtype == bool  # type: ignore[attr-defined]
    if known and (is_logic or name in ("add", "mul")):
        other = terms[1] if terms[0] is known[0] else terms[0]
        if known[0] == (1.0 if name in ("mul", "and") else 0.0):
            return other
        return known[0] if is_logic or (name == "mul" and known[0] == 0) else None
    if name == "sub":
        return 0.0 if terms[0] == terms[1] else terms[0] if terms[1] == 0 else None
    if name == "div" and terms[0] == terms[1]:
        return 1.0
    if terms[:1] == [0] and (name == "div" or (name == "pow" and isinstance(terms[1], float))):
        return 0.0
    return terms[0] if name in ("max", "min") and terms[0] == terms[1] else None


class Continuity:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self._inputs, self._equations, self._outputs = jaxpr.invars, jaxpr.eqns, jaxpr.outvars
        self._numbers: dict[Hashable, Term] = {}
        self._terms: dict[Any, Term] = {}
        self._readers: dict[Term, list[int]] = defaultdict(list)
        self._singular: set[Term] = set()  # Those that may not be finite at a switch.

    def _read_field(self) -> None:
        self._terms = {x: self._number(x) for x in self._inputs}
        for i, equation in enumerate(self._equations):
            terms = list(map(self._term, equation.invars))
            for term in terms:
                self._readers[term].append(i)
            self._terms |= {x: self._result(equation, terms, j) for j, x in enumerate(equation.outvars)}

    def _number(self, expression: Hashable) -> Term:
        return self._numbers.setdefault(expression, (len(self._numbers),))

    def _term(self, atom: Any) -> Term:
        if not isinstance(atom, Literal):
            return self._terms[atom]
        return float(atom.val) if np.ndim(atom.val) == 0 and np.isrealobj(atom.val) else self._number(id(atom))

    def _result(self, equation: JaxprEqn, terms: list[Term], place: int = 0) -> Term:
        if (term := _simplified(equation, terms)) is not None:
            return term
        options = tuple(map(id, jaxprs_in_params(equation.params))) or str(equation.params)
        return self._number((equation.primitive, options, place, *terms))

    def _at_switch(self, equation: JaxprEqn, old: list[Term], terms: list[Term]) -> Term:
        """Zero times a term is zero only if that is finite. It may not be, if it divides by what the switch sets."""
        term, pole = self._result(equation, terms), _pole(equation)
        if all(isinstance(x, float) for x in terms) and isinstance(term, float):
            return term
        is_nonzero = pole is not None and isinstance(terms[pole], float) and terms[pole] != 0
        has_pole = pole is not None and terms[pole] != old[pole] and not is_nonzero
        is_infinite = any(x in self._singular or (isinstance(x, float) and not np.isfinite(x)) for x in terms)
        is_chosen = equation.primitive.name == "select_n" and isinstance(terms[0], float)
        if is_chosen or not (has_pole or is_infinite):
            return term
        self._singular.add(term := self._number((id(equation), *terms)))
        return term

    def holds_at(self, comparison: JaxprEqn) -> bool:
        if (outcomes := _OUTCOMES.get(comparison.primitive.name)) is None:
            return False
        if not self._terms:
            self._read_field()
        sides = [*map(self._term, comparison.invars), 0.0][:2]
        result = self._terms[comparison.outvars[0]]
        # Either side may be the one that the rest of the field reads.
        return any(
            self._agree([{a: b, result: outcome} for outcome in outcomes])
            for a, b in (sides, sides[::-1])
            if not isinstance(a, float)
        )

    def _agree(self, cases: list[dict[Term, Term]]) -> bool:
        """Each case gives some terms new values, and gains those that follow from them."""
        queue, last = sorted(i for term in cases[0] for i in self._readers[term]), -1
        while queue:
            if (i := heapq.heappop(queue)) == last:
                continue
            equation, last = self._equations[i], i
            old = list(map(self._term, equation.invars))
            operands = [[case.get(x, x) for x in old] for case in cases]
            if not (equation.primitive.name in ELEMENTWISE or _passes_on(equation)):
                if any(terms != operands[0] for terms in operands):
                    return False
            elif (result := self._terms[equation.outvars[0]]) not in cases[0] and not isinstance(result, float):
                for case, terms in zip(cases, operands, strict=True):
                    case[result] = self._at_switch(equation, old, terms)
                for reader in (j for j in self._readers[result] if j > i):
                    heapq.heappush(queue, reader)
        return all(len({case.get(x, x) for case in cases}) == 1 for x in map(self._term, self._outputs))
