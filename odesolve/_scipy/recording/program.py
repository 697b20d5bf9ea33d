"""A graph's form, which JAX can run, and the numbers that may change without changing it."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.avals import avals_of
from ..._core.trees import cast, real_dtype
from ..._core.types import Leaves
from ..._tracing.closure import Converted, closure_convert
from .graph import BRANCH, DOUBLE, LITERAL, NUMBER, STATE, TIME, TRACER, Node, in_order, kind
from .rules import FLOORS, OF_FLOORED

_DOUBLE = (), np.dtype(float)


class Line(NamedTuple):
    """A node, with its arguments as places among the lines."""

    op: Any
    options: Hashable
    kind: tuple[tuple[int, ...], np.dtype]
    args: tuple[int, ...]


class Function(NamedTuple):
    """A pytree. `program` is the same object for every function of the same form."""

    program: Any
    numbers: Any
    arrays: Leaves

    def bound(self) -> Callable[[Array, Array], Array]:
        """The function of `(t, y)`. It is to be made outside the loop."""
        return self.program.bound(self.numbers, self.arrays)


def function_of(result: Node) -> Function:
    places, lines, scalars, arrays, tracers = in_order(result), [], [], [], []
    place_of = places.__getitem__
    for node in places:
        op, like, options = node.op, node.like, node.options
        own = _DOUBLE if like is DOUBLE or type(like) is float else kind(node)
        if op is NUMBER and own is _DOUBLE:
            scalars.append(like)
        elif op is NUMBER:
            options = True
            arrays += [np.ravel(x) for x in ((like.real, like.imag) if own[1].kind == "c" else [like])]
        elif op is LITERAL:
            options = np.asarray(like).tobytes()
        elif op is TRACER:
            tracers.append(like)
        lines.append((op, options, own, tuple(map(place_of, node.args))))
    return Function(_program(tuple(lines)), np.concatenate([scalars, *arrays], dtype=float), tracers)


def _with_flat_roots(lines: list[Line]) -> list[Line]:
    floored = set[int]()
    for i, line in enumerate(lines):
        if getattr(line.options, "rule", line.op) in (*FLOORS, BRANCH) or not floored.isdisjoint(line.args):
            floored.add(i)
        if line.op in OF_FLOORED and line.args[0] in floored and line.kind[1].kind == "f":
            lines[i] = line._replace(op=OF_FLOORED[line.op])
    return lines


class Program:
    """Its numbers are its scalars, and then the elements of its arrays."""

    is_on_host, is_recorded = False, True

    def __init__(self, lines: Sequence[Any]) -> None:
        self._lines = _with_flat_roots([Line(*x) for x in lines])
        self.size, self._has_rules = math.prod(self._lines[-1].kind[0]), False
        self._conditions = [i for i, x in enumerate(self._lines) if x.args and x.kind[1].kind in "biu"]
        self._traces: dict[Hashable, tuple[Converted, Leaves]] = {}
        self.has_switches, self.is_checked = bool(self._conditions), False

    def _given(self, numbers: Array, tracers: Leaves) -> dict[int, Any]:
        scalars = [i for i, x in enumerate(self._lines) if x.op is NUMBER and not x.options]
        values = dict(zip(scalars, jnp.unstack(numbers[: len(scalars)]) if scalars else (), strict=True))
        start, remaining = len(scalars), iter(tracers)
        for i, (op, options, (shape, dtype), _) in enumerate(self._lines):
            if op is NUMBER and options:
                size, count = math.prod(shape), 1 + (dtype.kind == "c")
                parts = [numbers[start + j * size : start + (j + 1) * size].reshape(shape) for j in range(count)]
                values[i], start = typed(dtype, lax.complex(*parts) if count == 2 else parts[0]), start + count * size
            elif op is TRACER:
                values[i] = next(remaining)
        return values

    def _with_point(self, given: dict[int, Any], t: Array, y: Array) -> dict[int, Any]:
        values = dict(given)
        for i, (op, options, (shape, dtype), _) in enumerate(self._lines):
            if op is TIME or op is STATE:
                values[i] = typed(dtype, t if op is TIME else y)
            elif op is LITERAL:
                literal = np.frombuffer(options, dtype).reshape(shape)  # type: ignore[call-overload]
                values[i] = literal if shape else literal.item()
        return values

    def _traced(self, given: dict[int, Array], t: Array, y: Array) -> tuple[Converted, Leaves]:
        """JAX traces it once for all the programs that call it."""
        avals = avals_of((given, t, y))
        if (key := (*jax.tree.leaves(avals), jax.config.jax_enable_x64)) not in self._traces:  # type: ignore[attr-defined]
            last = len(self._lines) - 1
            self._traces[key] = closure_convert(lambda *x: self._value(last, self._with_point(*x)), *avals, hoist=False)
        return self._traces[key]

    def bound(self, numbers: Array, tracers: Leaves) -> Callable[[Array, Array], Array]:
        given = self._given(numbers, tracers)

        def evaluate(t: Array, y: Array) -> Array:
            converted, constants = self._traced(given, t := cast(t, real_dtype(y.dtype)), y)
            value = converted(constants, given, t, y)
            return cast(value, y.dtype if jnp.iscomplexobj(value) else t.dtype)

        return evaluate

    def require_rules(self, numbers: np.ndarray, tracers: Leaves, y: Any) -> None:
        """It raises if JAX lacks some option of a function."""
        if not self._has_rules:
            jax.eval_shape(lambda *x: self.bound(*x[:2])(*x[2:]), numbers, tracers, 0.0, y)
            self._has_rules = True

    def sides(self, numbers: Array, tracers: Leaves, t: Array, y: Array) -> Array:
        """A number that tells apart the pieces between the function's switches."""
        values = self._with_point(self._given(numbers, tracers), t, y)
        flags = jnp.concatenate([cast(self._value(i, values), np.uint32).ravel() for i in self._conditions])
        return jnp.sum(flags * np.random.default_rng(0).integers(1, 2**32, len(flags), np.uint32), dtype=np.uint32)

    def _needed(self, place: int, values: dict[int, Any]) -> set[int]:
        """The lines that have no value yet, and that this one needs whichever branches are taken."""
        needed, waiting = set(), [place]
        while waiting:
            if (i := waiting.pop()) not in needed and i not in values:
                needed.add(i)
                line = self._lines[i]
                waiting += line.args[:1] if line.op is BRANCH else line.args
                if line.op is BRANCH:
                    waiting += self._needed(line.args[1], values) & self._needed(line.args[2], values)
        return needed

    def _value(self, place: int, values: dict[int, Any]) -> Any:
        for i in sorted(self._needed(place, values)):
            op, options, (shape, dtype), args = self._lines[i]
            if op is BRANCH:
                value = self._chosen(values, dtype, *args)
            else:
                value = op(*([] if options is None else [options]), *(values[j] for j in args))
            if jnp.shape(value) != shape:
                raise TypeError(f"JAX gives the shape {jnp.shape(value)} where NumPy gives {shape}.")
            values[i] = typed(dtype, value)
        return typed(self._lines[place].kind[1], values[place])

    def _chosen(self, values: dict[int, Any], dtype: np.dtype, condition: int, first: int, second: int) -> Array:
        """What only one side needs is computed inside a branch, so that its NaN reaches no derivative."""
        if first in values and second in values:
            return jnp.where(values[condition], values[first], values[second])
        return lax.cond(
            values[condition], *(lambda i=i: typed(dtype, self._value(i, dict(values))) for i in (first, second))
        )


def typed(dtype: np.dtype, value: Any) -> Array:
    return cast(value, jax.dtypes.canonicalize_dtype(dtype))


_program = functools.lru_cache(128)(Program)
