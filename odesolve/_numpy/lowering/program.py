"""A graph's form as a function that JAX can trace."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.avals import avals_of
from ..._core.kinds import real_dtype
from ..._core.trees import cast
from ..._core.types import Leaves
from ..._field.grouping import with_repeats_grouped
from ..._tracing.closure import Converted, closure_convert
from ..graph import LITERAL, NUMBER, STATE, TIME, TRACER
from .arrays import typed
from .lines import Line, Lines, Values

_MOST_UNSTACKED = 64  # More scalars stay one vector until they are read, so that they can be gathered.


class _Given(NamedTuple):
    """What is prepared outside the loop."""

    values: Values
    scalars: Array | None


class Lowered:
    """The `conditions` are places among the lines of its `form`."""

    def __init__(self, form: Sequence[Any], conditions: Sequence[int]) -> None:
        self._lines, self._conditions, self._has_rules = Lines([Line(*x) for x in form]), conditions, False
        self._scalars = [i for i, x in enumerate(self._lines.all) if x.op is NUMBER and not x.options]
        self._traces: dict[Hashable, tuple[Converted, Leaves]] = {}

    def _unstacked(self, scalars: Array) -> Values:
        return dict(zip(self._scalars, jnp.unstack(scalars) if self._scalars else (), strict=True))

    def _given(self, numbers: Array, tracers: Leaves) -> _Given:
        start, remaining = len(self._scalars), iter(tracers)
        values, scalars = (
            (self._unstacked(numbers[:start]), None) if start <= _MOST_UNSTACKED else ({}, numbers[:start])
        )
        for i, (op, options, (shape, dtype), _) in enumerate(self._lines.all):
            if op is NUMBER and options:
                size, count = math.prod(shape), 1 + (dtype.kind == "c")
                parts = [numbers[start + j * size : start + (j + 1) * size].reshape(shape) for j in range(count)]
                values[i], start = typed(dtype, lax.complex(*parts) if count == 2 else parts[0]), start + count * size
            elif op is TRACER:
                values[i] = next(remaining)
        return _Given(values, scalars)

    def _with_point(self, given: _Given, t: Array, y: Array) -> Values:
        values = given.values | ({} if given.scalars is None else self._unstacked(given.scalars))
        for i, (op, options, (shape, dtype), _) in enumerate(self._lines.all):
            if op is TIME or op is STATE:
                values[i] = typed(dtype, t if op is TIME else y)
            elif op is LITERAL:
                literal = np.frombuffer(options, dtype).reshape(shape)  # type: ignore[call-overload]
                values[i] = literal if shape else literal.item()
        return values

    def _called(self, fn: Callable[[Values], Array], given: _Given, t: Array, y: Array) -> Array:
        """JAX traces it once for all the programs that call it."""
        avals = avals_of((given, t, y))
        if (key := (fn, *jax.tree.leaves(avals), jax.config.jax_enable_x64)) not in self._traces:  # type: ignore[attr-defined]
            traced = closure_convert(lambda *x: fn(self._with_point(*x)), *avals, hoist=False)
            self._traces[key] = with_repeats_grouped(*traced)
        converted, constants = self._traces[key]
        return converted(constants, given, t, y)

    def _result(self, values: Values) -> Array:
        return self._lines.value(len(self._lines.all) - 1, values)

    def _flags(self, values: Values) -> Array:
        return jnp.stack([cast(self._lines.value(i, values), np.uint32) for i in self._conditions])

    def bound(self, numbers: Array, tracers: Leaves) -> Callable[[Array, Array], Array]:
        given = self._given(numbers, tracers)

        def evaluate(t: Array, y: Array) -> Array:
            value = self._called(self._result, given, t := cast(t, real_dtype(y.dtype)), y)
            return cast(value, y.dtype if jnp.iscomplexobj(value) else t.dtype)

        return evaluate

    def require_rules(self, numbers: np.ndarray, tracers: Leaves, y: Any) -> None:
        """It raises if JAX lacks some option of a function."""
        if not self._has_rules:
            jax.eval_shape(lambda *x: self.bound(*x[:2])(*x[2:]), numbers, tracers, 0.0, y)
            self._has_rules = True

    def way(self, numbers: Array, tracers: Leaves, t: Array, y: Array) -> Array:
        """A number that tells apart the ways through the function, and the values of its integers."""
        flags = self._called(self._flags, self._given(numbers, tracers), t, y)
        return jnp.sum(flags * (np.random.default_rng(0).integers(2**32, size=len(flags), dtype=np.uint32) | 1))
