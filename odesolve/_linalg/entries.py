"""The entries of an array that are known while tracing, such as the zeros of a matrix that is put together from parts.

An entry that is not known is NaN here, and an array of which nothing is known is `None`.
"""

import string
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from .._core.experimental import origin_of
from .._core.kinds import is_traced
from .._core.trees import stop_gradient
from .._tracing.jaxprs import called, callee, interpret, walk
from .._tracing.primitives import CALLS, IDENTITIES, MOVING, UNSAFE_TO_PROBE
from .evaluate import evaluate

Entries = np.ndarray | None

# A NaN in an operand of these reaches just the entries that depend on it.
_PASSING = MOVING | {"add", "add_any", "convert_element_type", "neg", "reduce_sum", "scatter-add", "select_n", "sub"}
_PRODUCTS = frozenset({"div", "dot_general", "mul"})
# An array that takes more operations to make is not traced back to them.
_MOST_FOLLOWED = 4000


def _is_real(atom: Any) -> bool:
    return isinstance(atom.aval.dtype, np.dtype) and atom.aval.dtype.kind == "f"


def _contraction(equation: JaxprEqn) -> str:
    """The subscripts of a `dot_general`, for `einsum`."""
    letters, (contracted, batch) = iter(string.ascii_letters), equation.params["dimension_numbers"]
    left, right = ([next(letters) for _ in x.aval.shape] for x in equation.invars)  # type: ignore[attr-defined]
    for i, j in [*zip(*contracted, strict=True), *zip(*batch, strict=True)]:
        right[j] = left[i]
    free = [x for x in left + right if (x in left) != (x in right)]
    return f"{''.join(left)},{''.join(right)}->{''.join([left[i] for i in batch[0]] + free)}"


def _product(equation: JaxprEqn, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A zero hides an unknown factor."""
    if equation.primitive.name == "div":
        return np.where(a == 0, a, a / b)
    if equation.primitive.name == "mul":
        return np.where((a == 0) | (b == 0), np.zeros_like(a), a * b)

    def dot(*factors: np.ndarray) -> np.ndarray:
        return np.einsum(_contraction(equation), *(x.astype(a.dtype) for x in factors), optimize=True)

    is_unknown = dot(np.isnan(a), b != 0) + dot(a != 0, np.isnan(b)) > 0
    return np.where(is_unknown, np.nan, dot(np.nan_to_num(a), np.nan_to_num(b)))


def passes_entries(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _PASSING | _PRODUCTS | IDENTITIES and all(map(_is_real, equation.outvars))


def partly_evaluated(equation: JaxprEqn, operands: Sequence[Entries]) -> list[Entries]:
    """For an equation that `passes_entries`."""
    name, pairs = equation.primitive.name, list(zip(operands, equation.invars, strict=True))
    if name in IDENTITIES:
        return list(operands)
    if any(x is None and not _is_real(atom) for x, atom in pairs) or all(x is None for x in operands):
        return [None] * len(equation.outvars)
    filled = [np.full(atom.aval.shape, np.nan, atom.aval.dtype) if x is None else np.asarray(x) for x, atom in pairs]  # type: ignore[attr-defined]
    with np.errstate(all="ignore"), jax.debug_nans(False):
        results = [_product(equation, *filled)] if name in _PRODUCTS else evaluate(equation, filled)
    return [None if np.isnan(x).all() else x for x in map(np.asarray, results)]


def _is_whole(x: Entries) -> bool:
    return x is not None and not (getattr(getattr(x, "dtype", None), "kind", "") == "f" and np.isnan(x).any())


def _apply(equation: JaxprEqn, operands: Sequence[Entries]) -> Sequence[Any]:
    if equation.primitive.name in CALLS and any(x is not None for x in operands):
        return called(callee(equation), operands, _apply)
    is_safe = not equation.effects and UNSAFE_TO_PROBE.isdisjoint(x.primitive.name for x in walk([equation]))
    if is_safe and all(map(_is_whole, operands)):
        return evaluate(equation, operands)
    return partly_evaluated(equation, operands) if passes_entries(equation) else [None] * len(equation.outvars)


def _filled(x: Entries, like: Any) -> np.ndarray:
    return np.full(like.shape, np.nan) if x is None else np.asarray(x)


def known_results(jaxpr: Jaxpr, operands: Sequence[Any]) -> list[np.ndarray]:
    """Any of the `operands` may be traced, or `None`."""
    given = [traced_entries(x) if is_traced(x) else x for x in operands]
    with jax.core.eval_context():
        results = interpret(jaxpr, given, _apply)
    return [_filled(x, atom.aval) for x, atom in zip(results, jaxpr.outvars, strict=True)]


def known_entries(array: Any) -> np.ndarray:
    """Whether or not they are differentiated."""
    fixed = stop_gradient(array)
    return _filled(traced_entries(fixed) if is_traced(fixed) else fixed, array)


def traced_entries(root: Any) -> Entries:
    """Under `jit`, even an array that is made of constants is traced. This follows it back to them."""
    found = dict[int, Entries]()
    with jax.core.eval_context():
        for x, (equation, operands, place) in _ancestry(root):
            if equation is not None:
                found[id(x)] = _apply(equation, [found[id(y)] for y in operands])[place]
            elif operands:
                found[id(x)] = found[id(operands[0])] if place is None else _shared(found[id(operands[0])], place)
            else:
                found[id(x)] = None if is_traced(x) else x
    return found.get(id(root))


def _shared(members: Entries, axis: int) -> Entries:
    """The entries on which all the members of a batch agree."""
    if members is None or np.asarray(members).dtype.kind != "f":
        return None
    least, most = np.min(members, axis), np.max(members, axis)
    return np.where(least == most, least, np.nan)


def _ancestry(array: Any) -> list[tuple[Any, Any]]:
    """The arrays that it is made from with their origins, each after its own operands. It is empty if they are many."""
    origins, order, stack = dict[int, Any](), dict[int, Any](), [array]
    while stack and len(origins) <= _MOST_FOLLOWED:
        x = stack[-1]
        if id(x) not in origins:
            origins[id(x)] = origin_of(x)
            stack += [y for y in origins[id(x)][1] if id(y) not in order]
        else:
            order.setdefault(id(stack.pop()), (x, origins[id(x)]))
    return [] if stack else list(order.values())
