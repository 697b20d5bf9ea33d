"""Finding quotients such as `v / abs(v)` and `v / norm(v)`, which jump as `v` passes through zero.

A value has the degree d in `v` if multiplying `v` by a positive c multiplies it by c^d. Such a quotient has degree 0,
and holds a *fold*: an operation that drops the sign, as `abs` and a square do.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from .._tracing.primitives import REARRANGING
from .stairs import library_function

_KEEPING = REARRANGING | {"abs", "broadcast_in_dim", "convert_element_type", "neg", "pvary", "reduce_sum"}
_EXPONENTS = dict.fromkeys(_KEEPING, 1.0) | {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5}
# A long vector passes through zero with all its parts at once, so its first ones show that. To follow every one would
# take time quadratic in the length of a sum that is written term by term.
_MOST_BASES = 32


class Fold(NamedTuple):
    equation: int  # Its identity.
    axes: tuple[int, ...] = ()  # Those along which its result is summed.


class _Elements(NamedTuple):
    """Some elements of a value. Two such need not be the same ones, so only a norm cancels a degree in them."""

    base: Hashable


Degrees = dict[Hashable, tuple[float, frozenset[Fold]]]
"""Of one value: its degree in each of some others, with the folds between them."""


def _exponents(equation: JaxprEqn, operands: Sequence[Degrees]) -> Sequence[float]:
    """The power of each operand, if the operation is such a product, or a sum of the elements of one."""
    name, last = equation.primitive.name, equation.invars[-1]
    if name == "integer_pow":
        return [equation.params["y"]]
    if name == "pow":
        return [float(np.real(last.val))] if isinstance(last, Literal) and np.ndim(last.val) == 0 else []
    if name == "dot_general":
        return [1, 1] if operands[0] == operands[1] else []
    return {"mul": [1, 1], "div": [1, -1]}.get(name, [_EXPONENTS[name]] if name in _EXPONENTS else [])


def _own_folds(equation: JaxprEqn, exponents: Sequence[float], operands: Sequence[Degrees]) -> frozenset[Fold]:
    is_square = list(exponents) == [2] or (list(exponents) == [1, 1] and operands[0] == operands[1])
    if not (is_square or equation.primitive.name == "abs"):
        return frozenset()
    is_dot = equation.primitive.name == "dot_general"
    return frozenset([Fold(id(equation), tuple(equation.params["dimension_numbers"][0][0]) if is_dot else ())])


def _of_parts(operands: Sequence[Degrees], own: frozenset[Fold] = frozenset()) -> Degrees:
    """Of a value that is made of several parts, or chosen among them. Any one of them may be what decides its size."""
    found = Degrees()
    for base, (degree, folds) in itertools.chain.from_iterable(x.items() for x in operands):
        if len(found) == _MOST_BASES:
            break
        first, others = found.get(base, (degree, own))
        found[base] = first, folds | others
    return found


def _of_sum(operands: Sequence[Degrees]) -> Degrees:
    """A sum of squares or of sizes is zero only where every term is. Other sums have no degree."""
    folded = [{base: x for base, x in degrees.items() if x[0] > 0 and x[1]} for degrees in operands]
    return _of_parts(folded) if all(folded) else {}


def _in_elements(degrees: Degrees) -> Degrees:
    return {base if isinstance(base, _Elements) else _Elements(base): x for base, x in degrees.items()}


def _cancelled(degrees: Degrees) -> frozenset[Fold]:
    at_zero = [(base, fold) for base, (degree, folds) in degrees.items() if degree == 0 for fold in folds]
    return frozenset(fold for base, fold in at_zero if fold.axes or not isinstance(base, _Elements))


def degrees_after(equation: JaxprEqn, operands: Sequence[Degrees]) -> tuple[Degrees, frozenset[Fold]]:
    """Those of its result, and the folds of any that come to zero."""
    if library_function(equation) == "hypot":
        return _of_parts(operands, frozenset([Fold(id(equation))])), frozenset()
    if equation.primitive.name in ("concatenate", "max", "select_n", "stack"):
        return _of_parts(operands), frozenset()
    if equation.primitive.name == "add":
        return _of_sum(operands), frozenset()
    if equation.primitive.name == "slice":
        return _in_elements(operands[0]), frozenset()
    return _of_product(equation, operands)


def _of_product(equation: JaxprEqn, operands: Sequence[Degrees]) -> tuple[Degrees, frozenset[Fold]]:
    exponents = _exponents(equation, operands)
    own, found = _own_folds(equation, exponents, operands), Degrees()
    for exponent, degrees in zip(exponents, operands, strict=False):
        for base, (degree, folds) in degrees.items():
            before, others = found.get(base, (0, own))
            found[base] = before + exponent * degree, folds | others
    if equation.primitive.name == "reduce_sum":
        found = {base: (degree, _summed(folds, equation)) for base, (degree, folds) in found.items()}
    if equation.primitive.name in ("dot_general", "reduce_sum"):
        found |= _in_elements(found)
    return {base: x for base, x in found.items() if x[0] != 0}, _cancelled(found)


def _summed(folds: frozenset[Fold], equation: JaxprEqn) -> frozenset[Fold]:
    return frozenset(x._replace(axes=x.axes or tuple(equation.params["axes"])) for x in folds)
