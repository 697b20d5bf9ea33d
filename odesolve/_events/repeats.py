"""Knots that a table repeats, which is how a jump is written for `interp`.

The method's error control gets a plain solve across one. A derivative also needs to know how it moves, and so a step of
a differentiated solve ends there.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.trees import cast, stop_gradient
from .._core.types import Scalar
from .._field.places import Place, Span, TimeTables
from .._solvers.method import Interval
from .._tracing.flow import branch, frozen, when
from .._tracing.jaxprs import apply_equation
from .crossings import first_index, moving_root


class Repeats:
    """Among the knots of the first search of a `place`. They are counted only if they are `wanted`."""

    def __init__(self, tables: TimeTables, place: Place, wanted: Scalar) -> None:
        self._tables, self._search = tables, place.searches[0]
        knots = tables.value(self._search.invars[0])

        def counted(_: Array) -> Array:
            return jnp.pad(jnp.cumsum(knots[1:] == knots[:-1], dtype=np.int32), (2, 0))

        self.are_any = wanted & jnp.any(knots[1:] == knots[:-1])
        self._before = when(self.are_any, counted, jnp.zeros(len(knots) + 1, np.int32))  # By a search's result.

    def lie_in(self, span: Span) -> Scalar:
        low, high = span.found[0]
        return jnp.any(self._before[low] != self._before[high])

    def moving_end(self, is_at_knot: Scalar, step: Interval, t: Array) -> Array:
        """An expression with the derivative of the knot that ends a `step` if it is repeated, and otherwise `t`."""

        def found(t: Array) -> Array:
            return jnp.ravel(apply_equation(self._search, self._tables.operands(self._search, t))[0])

        def at_knot() -> Array:
            before, after = frozen(lambda: (found(step.t1), found(step.t_next)))
            low, high = jnp.minimum(before, after), jnp.maximum(before, after) - 1
            index = first_index(high > low)
            return branch(
                index >= 0, lambda: moving_root(lambda t: margins(low, high, t), index, step.t1, t), lambda: t
            )

        def margins(low: Array, high: Array, t: Array) -> Array:
            """If only one of the two moves, a ramp opens, whose middle moves half as far."""
            knots, x = self._tables.operands(self._search, t)
            return cast(jnp.ravel(x) - (knots[low] + knots[high]) / 2, t.dtype)

        return branch(stop_gradient(is_at_knot), at_knot, lambda: t)
