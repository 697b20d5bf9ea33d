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
from ..graph import DOUBLE, LITERAL, NUMBER, STATE, TIME, TRACER, Node, in_order, kind
from .arrays import typed
from .lines import Line, Lines, Values

_DOUBLE = (), np.dtype(float)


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


class Program:
    """Its numbers are its scalars, and then the elements of its arrays."""

    is_on_host, is_recorded = False, True

    def __init__(self, form: Sequence[Any]) -> None:
        self._lines = Lines(lines := [Line(*x) for x in form])
        self.size, self._has_rules = math.prod(lines[-1].kind[0]), False
        self._conditions = [i for i, x in enumerate(lines) if x.args and not x.kind[0] and x.kind[1].kind in "biu"]
        self._traces: dict[Hashable, tuple[Converted, Leaves]] = {}
        self.has_ways, self.is_checked = bool(self._conditions), False

    def _given(self, numbers: Array, tracers: Leaves) -> Values:
        scalars = [i for i, x in enumerate(self._lines.all) if x.op is NUMBER and not x.options]
        values = dict(zip(scalars, jnp.unstack(numbers[: len(scalars)]) if scalars else (), strict=True))
        start, remaining = len(scalars), iter(tracers)
        for i, (op, options, (shape, dtype), _) in enumerate(self._lines.all):
            if op is NUMBER and options:
                size, count = math.prod(shape), 1 + (dtype.kind == "c")
                parts = [numbers[start + j * size : start + (j + 1) * size].reshape(shape) for j in range(count)]
                values[i], start = typed(dtype, lax.complex(*parts) if count == 2 else parts[0]), start + count * size
            elif op is TRACER:
                values[i] = next(remaining)
        return values

    def _with_point(self, given: Values, t: Array, y: Array) -> Values:
        values = dict(given)
        for i, (op, options, (shape, dtype), _) in enumerate(self._lines.all):
            if op is TIME or op is STATE:
                values[i] = typed(dtype, t if op is TIME else y)
            elif op is LITERAL:
                literal = np.frombuffer(options, dtype).reshape(shape)  # type: ignore[call-overload]
                values[i] = literal if shape else literal.item()
        return values

    def _traced(self, given: Values, t: Array, y: Array) -> tuple[Converted, Leaves]:
        """JAX traces it once for all the programs that call it."""

        def result(*arguments: Any) -> Array:
            return self._lines.value(len(self._lines.all) - 1, self._with_point(*arguments))

        avals = avals_of((given, t, y))
        if (key := (*jax.tree.leaves(avals), jax.config.jax_enable_x64)) not in self._traces:  # type: ignore[attr-defined]
            self._traces[key] = closure_convert(result, *avals, hoist=False)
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

    def way(self, numbers: Array, tracers: Leaves, t: Array, y: Array) -> Array:
        """A number that tells apart the ways through the function, and the values of its integers."""
        values = self._with_point(self._given(numbers, tracers), t, y)
        flags = jnp.stack([cast(self._lines.value(i, values), np.uint32) for i in self._conditions])
        return jnp.sum(flags * (np.random.default_rng(0).integers(2**32, size=len(flags), dtype=np.uint32) | 1))


_program = functools.lru_cache(128)(Program)
