"""Finding quotients such as `v / abs(v)` and `v / norm(v)`, which jump as `v` passes through zero.

A value has the degree d in `v` if multiplying `v` by a positive c multiplies it by c^d. Such a quotient has degree 0,
and holds a *fold*: an operation that drops the sign, as `abs` and a square do.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from .._tracing.primitives import REARRANGING

_KEEPING = REARRANGING | {"abs", "broadcast_in_dim", "convert_element_type", "neg", "pvary", "reduce_sum"}
_EXPONENTS = dict.fromkeys(_KEEPING, 1.0) | {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5}


class Fold(NamedTuple):
    equation: int  # Its identity.
    axes: tuple[int, ...] = ()  # Those along which its result is summed.


Degrees = dict[Hashable, tuple[float, frozenset[Fold]]]
"""Of one value: its degree in each of some others, with the folds between them."""


def _exponents(equation: JaxprEqn) -> Sequence[float]:
    """The power of each operand, if the operation is such a product, or a sum of the elements of one."""
    name, last = equation.primitive.name, equation.invars[-1]
    if name == "integer_pow":
        return [equation.params["y"]]
    if name == "pow":
        return [float(np.real(last.val))] if isinstance(last, Literal) and np.ndim(last.val) == 0 else []
    if name == "dot_general":
        return [1, 1] if equation.invars[0] is last else []
    return {"mul": [1, 1], "div": [1, -1]}.get(name, [_EXPONENTS[name]] if name in _EXPONENTS else [])


def _own_folds(equation: JaxprEqn, exponents: Sequence[float], operands: Sequence[Degrees]) -> frozenset[Fold]:
    is_square = list(exponents) == [2] or (list(exponents) == [1, 1] and operands[0] == operands[1])
    if not (is_square or equation.primitive.name == "abs"):
        return frozenset()
    is_dot = equation.primitive.name == "dot_general"
    return frozenset([Fold(id(equation), tuple(equation.params["dimension_numbers"][0][0]) if is_dot else ())])


def degrees_after(equation: JaxprEqn, operands: Sequence[Degrees]) -> tuple[Degrees, frozenset[Fold]]:
    """Those of its result, and the folds of any that come to zero."""
    exponents = _exponents(equation)
    own, found = _own_folds(equation, exponents, operands), Degrees()
    for exponent, degrees in zip(exponents, operands, strict=False):
        for base, (degree, folds) in degrees.items():
            before, others = found.get(base, (0, own))
            found[base] = before + exponent * degree, folds | others
    if equation.primitive.name == "reduce_sum":
        found = {base: (degree, _summed(folds, equation)) for base, (degree, folds) in found.items()}
    cancelled = frozenset().union(*(folds for degree, folds in found.values() if degree == 0))
    return {base: x for base, x in found.items() if x[0] != 0}, cancelled


def _summed(folds: frozenset[Fold], equation: JaxprEqn) -> frozenset[Fold]:
    return frozenset(x._replace(axes=x.axes or tuple(equation.params["axes"])) for x in folds)
