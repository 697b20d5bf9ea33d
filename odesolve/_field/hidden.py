"""Jumps that no comparison shows: that of `v / abs(v)`, the cut of an angle, and a repeated knot in the state.

The same operations are far more often continuous, as a unit vector or the sine of an angle is. So they are not
located. Each has *heights* that change by more than 1 in a step that may have jumped, and only such a step is searched.

A function here has its constants first, then the time, and then the state.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from .._core.kinds import is_traced
from .._core.trees import any_of, cast
from .._core.types import Leaves, PyTree, Scalar
from .._tracing.closure import Converted, closure_convert, hoisted
from .._tracing.jaxprs import apply_equation, called, callee, interpret, opened, walk
from .._tracing.primitives import PLAIN_CALLS, READS
from .degrees import Degrees, Fold, degrees_after
from .flatten import is_marked_continuous, is_transparent
from .stairs import Search, is_real, library_function, stairs_of


class Suspect(NamedTuple):
    """An operation where the field may jump."""

    equation: int  # Its identity.
    sources: frozenset[int]  # The inputs that move the jump.
    axes: tuple[int, ...] = ()  # Those of a vector that is divided by its norm.


class _Value(NamedTuple):
    number: Hashable  # Values with one number are equal.
    sources: frozenset[int] = frozenset()  # The inputs that it follows from, with no `stop_gradient` between.
    suspects: frozenset[Suspect] = frozenset()  # Likewise.
    degrees: Degrees | None = None
    known: Any = None  # The array itself, if it is a constant that is not traced.


def _is_searched_in(equation: JaxprEqn) -> bool:
    if library_function(equation) == "hypot":
        return False
    return equation.primitive.name in PLAIN_CALLS or equation.primitive.name in ("cond", "scan", "while")


def _may_repeat(knots: Any) -> bool:
    return knots is None or not np.all(np.diff(np.asarray(knots)) > 0)


class _Search:
    """For the suspects of a function whose input number `time` is the time."""

    def __init__(self, time: int) -> None:
        self._time, self._numbers = time, dict[Hashable, int]()
        self._moving = set[Hashable]()  # The numbers of the operands so far that follow from the time or the state.

    def _number(self, expression: Hashable) -> int:
        return self._numbers.setdefault(expression, len(self._numbers))

    def _value(self, x: Any) -> _Value:
        if isinstance(x, _Value):
            return x
        return _Value(self._number(("literal", str(x)) if np.ndim(x) == 0 else ("array", id(x))), known=x)

    def _fresh(self, like: _Value, count: int) -> list[_Value]:
        return [_Value(self._number(object()), like.sources, like.suspects) for _ in range(count)]

    def outputs(self, closed: Any, operands: Sequence[Any], is_opaque: bool) -> list[_Value]:
        """In a function that `is_opaque`, no comparison or search counts as a switch."""
        jaxpr, own = opened(closed)
        rule = functools.partial(self._apply, is_opaque)
        return list(map(self._value, interpret(jaxpr, [*own, *operands], rule)))

    def _apply(self, is_opaque: bool, equation: JaxprEqn, operands: Leaves) -> list[_Value]:
        values, name = list(map(self._value, operands)), equation.primitive.name
        is_opaque |= is_marked_continuous(equation)
        if name == "stop_gradient":
            return self._fresh(_joined([]), 1)
        if stairs_of(equation) or not _is_searched_in(equation):
            return self._results(equation, values, is_opaque)
        if name in PLAIN_CALLS:
            return self.outputs(callee(equation), values, is_opaque or not is_transparent(equation))
        if name == "cond":
            inner = [x for branch in equation.params["branches"] for x in self.outputs(branch, values[1:], is_opaque)]
        else:  # Any operand of a loop may reach any of a later turn's.
            body = equation.params["jaxpr" if name == "scan" else "body_jaxpr"]
            inner = self.outputs(body, self._fresh(_joined(values), len(opened(body)[0].invars)), is_opaque)
        return self._fresh(_joined([*values, *inner]), len(equation.outvars))

    def _results(self, equation: JaxprEqn, values: list[_Value], is_opaque: bool) -> list[_Value]:
        name, joined = equation.primitive.name, _joined(values)
        if len(equation.outvars) != 1:
            return self._fresh(joined, len(equation.outvars))
        options = tuple(map(id, jaxprs_in_params(equation.params))) or str(equation.params)
        joined = joined._replace(number=self._number((name, options, *(x.number for x in values))))
        latest = max(joined.sources, default=-1)
        if latest < self._time:
            return [joined._replace(known=values[0].known if name == "convert_element_type" else None)]
        self._moving.update(x.number for x in values if max(x.sources, default=-1) >= self._time)
        degrees, folds = degrees_after(equation, [x.degrees or {x.number: (1, frozenset())} for x in values])
        # A repeated knot in time ends a step: see `_events/repeats.py`.
        is_lookup = is_opaque and isinstance(stairs_of(equation), Search) and latest > self._time
        is_angle = name == "atan2" or (name == "atan" and self._has_pole(values[0]))
        if is_angle or (is_lookup and _may_repeat(values[0].known)):
            folds |= {Fold(id(equation))}
        suspects = joined.suspects | {Suspect(x.equation, joined.sources, x.axes) for x in folds}
        return [joined._replace(suspects=suspects, degrees={joined.number: (1, frozenset())} | degrees)]

    def _has_pole(self, value: _Value) -> bool:
        return any(degree < 0 and base in self._moving for base, (degree, _) in (value.degrees or {}).items())


def _joined(values: Sequence[_Value]) -> _Value:
    sources = frozenset().union(*(x.sources for x in values))
    return _Value(None, sources, frozenset().union(*(x.suspects for x in values)))


def find_suspects(jaxpr: Jaxpr, constants: Leaves) -> frozenset[Suspect]:
    names = {library_function(x) or x.primitive.name for x in walk(jaxpr.eqns)}
    if names.isdisjoint({"abs", "atan", "atan2", "pow", "rsqrt", "searchsorted", "sqrt"}):
        return frozenset()
    known = [None if is_traced(x) else x for x in constants] + [None] * len(jaxpr.invars)
    inputs = [_Value(("input", i), frozenset([i]), known=known[i]) for i in range(len(jaxpr.invars))]
    return _joined(_Search(len(constants)).outputs(jaxpr, inputs, False)).suspects


def _heights(equation: JaxprEqn, operands: Leaves, result: Array, axes: tuple[int, ...]) -> Array:
    if equation.primitive.name == "atan2":
        return result / np.pi
    if library_function(equation) == "hypot":
        return jnp.stack([jnp.broadcast_to(cast(jnp.sign(x), np.float32), result.shape) for x in operands])
    if stairs_of(equation):
        knots = jnp.asarray(operands[0])
        repeats = jnp.pad(jnp.cumsum(knots[1:] == knots[:-1], dtype=np.int32), (2, 0))
        return 2 * jnp.take(repeats, result, mode="clip")
    x = operands[0] if is_real(equation.invars[0]) else jnp.real(operands[0])
    if not (axes and max(axes) < np.ndim(x)):
        return lax.sign(x)
    return jnp.nan_to_num(x / jnp.max(abs(x), axes, keepdims=True, initial=0))


def crossing_test(
    function: Converted, constants: Leaves, suspects: frozenset[Suspect]
) -> Callable[[tuple[Array, PyTree], tuple[Array, PyTree]], Scalar]:
    """Whether any of the `suspects` may jump between two points `(t, y)`. One within a loop always may."""
    axes = {x.equation: x.axes for x in suspects}

    def heights(*point: PyTree) -> Leaves:
        found: Leaves = []

        def apply(equation: JaxprEqn, operands: Leaves) -> Sequence[Any]:
            name, holds_one = equation.primitive.name, any(id(x) in axes for x in walk([equation]))
            if id(equation) in axes:
                outputs = apply_equation(equation, operands)
                found.append(_heights(equation, operands, outputs[0], axes[id(equation)]))
                return outputs
            if holds_one and name in PLAIN_CALLS:
                return called(callee(equation), operands, apply)
            if holds_one and name == "cond" and not equation.effects:
                results = [called(branch, operands[1:], apply) for branch in equation.params["branches"]]
                return [lax.select_n(operands[0], *cases) for cases in zip(*results, strict=True)]
            if holds_one:
                found.append(np.float32(np.nan))
            return apply_equation(equation, operands)

        function.with_rule(apply, constants, *point)
        return [cast(jnp.asarray(x), np.float32) for x in found]

    traced = closure_convert(heights, *function.in_avals, hoist=False)
    measured, fixed = hoisted(*traced, lambda x: x.invars[:1] if x.primitive.name in READS else ())

    def may_jump(start: tuple[Array, PyTree], end: tuple[Array, PyTree]) -> Scalar:
        pairs = zip(measured(fixed, *start), measured(fixed, *end), strict=True)
        return any_of(~jnp.all(abs(a - b) <= 1) for a, b in pairs)

    return may_jump
