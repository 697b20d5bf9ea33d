"""The state at earlier times.

The past is cut into pieces at its discontinuities. Within a step each delay is held in one piece, which is continued
beyond its ends, so that the method sees a smooth field.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.avals import avals_of, vary, varying_axes
from .._core.materialise import materialise
from .._core.times import beside
from .._core.trees import cast, horner, stop_gradient, with_tangent_of
from .._core.types import PyTree, Scalar
from .._native.hints import unset
from .._terms.delay import DelayTerm, delays_at, history_at
from .._terms.flat import Flat
from .._tracing.closure import closure_convert, with_replaced
from .._tracing.flow import branch, repeat
from .._tracing.jaxprs import CONTINUOUS

SMOOTH = OPEN = np.int32(np.iinfo(np.int32).max)
HISTORY = np.int32(-1)
# A quartic through five values before `t0`, as far apart as the time lies beyond it, continues the history.
_CONTINUATION = 5, -10, 10, -5, 1


class Row(NamedTuple):
    """A step of the past, or the stack of them all."""

    # Its start; where the solve went on from it, or −∞ if lookups pass it over; and the length and the start of the
    # span of its polynomial.
    times: Array
    order: Array  # Of the lowest derivative that jumps at its start, or `SMOOTH`.
    coefficients: Array
    tangent: Array  # The same for the tangent that stands in for the true one, in a solve that is differentiated.


class Pieces(NamedTuple):
    """Where each delay reads. Row `count` is the step that is being taken."""

    count: Scalar
    first: Array  # The first row of its piece, or `HISTORY`.
    stop: Array  # The first row of the next piece, or `OPEN`.
    cursor: Array  # A row near its time.


class View(NamedTuple):
    """All that a lookup reads."""

    past: Row
    pieces: Pieces
    current: Row

    def rows(self, places: Array) -> Row:
        """Those that are not stored are the current one."""
        is_stored = (places >= 0) & (places < self.pieces.count)

        def read(stack: Array, own: Array) -> Array:
            found = stack.at[places].get(mode="clip", wrap_negative_indices=False)
            return jnp.where(is_stored.reshape(-1, *[1] * own.ndim), found, own[None])

        return jax.tree.map(read, self.past, self.current)

    def places(self, times: Array) -> Array:
        """The rows that hold these `times`. They are found by a walk from the cursors, which keep up with the steps."""
        (view, times), (_, first, stop, cursor) = stop_gradient((self, times)), self.pieces
        last = jnp.minimum(stop - 1, self.pieces.count)

        def way(places: Array, before: Scalar) -> Array:
            """It never turns back, as it would from behind a row that it passes over."""
            ends = view.rows(places).times
            is_later, is_earlier = (times >= ends[:, 1]) & (places < last), (times < ends[:, 0]) & (places > first)
            return jnp.where(is_later, np.int32(1), -cast(is_earlier & (before <= 0), np.int32))

        def walk(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            places, ways = carry[0] + carry[1], jnp.maximum(carry[1], carry[2])
            return places, way(places, ways), ways

        return repeat(lambda x: jnp.any(x[1] != 0), walk, (cursor, way(cursor, 0), jnp.zeros_like(cursor)))[0]


def reached(t: Array, delays: Array) -> Array:
    """The times that they reach. A delay that is negative or NaN ends the solve, and until then counts as 0."""
    with jax.named_scope(CONTINUOUS):
        return t - jnp.where(delays >= 0, delays, 0)


def constant_row(t: Array, y: Array, degree: int, order: Scalar) -> Row:
    coefficients = jnp.pad(y[None], ((0, degree), (0, 0)))
    return Row(jnp.stack([t, t, jnp.zeros_like(t), t]), jnp.asarray(order), coefficients, jnp.zeros_like(coefficients))


class Lookup:
    """The field closes over a `View` of no past at all, for which each step's context puts in another.

    A solve `overshoots` if its stages can read beyond the end of their piece.
    """

    def __init__(
        self, term: DelayTerm, args: PyTree, t0: Array, y0: PyTree, degree: int, capacity: int, overshoots: bool
    ) -> None:
        self.term, self.args, self.t0, self.flat, self.degree = term, args, t0, Flat.of(y0), degree
        function, _ = closure_convert(functools.partial(delays_at, term, args=args), t0, y0)
        self.size, self.varies = function.out_avals.size, any(jax.tree.leaves(function.reads_arguments()))
        self.first_delays, self._overshoots = delays_at(term, t0, y0, args), overshoots or self.varies
        current = stop_gradient(constant_row(t0, self.flat.ravel_tree(y0), degree, np.int32(0)))
        past = jax.tree.map(lambda x: unset(jnp.zeros((capacity, *x.shape), x.dtype)), current)
        history = jnp.full(self.size, HISTORY)
        view = View(past, Pieces(jnp.zeros((), np.int32), history, history + 1, history), current)
        self.view: View = jax.tree.map(materialise, vary(view, varying_axes(t0)))
        self.past_avals = avals_of(self.view.past)

    def within(self, current: Row, fn: Callable[[], PyTree]) -> PyTree:
        """`fn()`, in which the field reads this row for the step that is being taken."""
        return with_replaced([(self.view.current, current)], fn)

    def delays(self, t: Array, y: PyTree) -> Array:
        return delays_at(self.term, t, y, self.args)

    def _from_history(self, times: Array, like: PyTree) -> Array:
        """It is asked only for times before `t0`."""

        def history(t: Array) -> Array:
            return self.flat.ravel_tree(history_at(self.term, t, like, self.args))

        def values(multiple: int) -> Array:
            with jax.named_scope(CONTINUOUS):
                known, last = stop_gradient(times), beside(self.t0, -1)
                shown = jnp.minimum(known, last) - multiple * jnp.where(is_history, jnp.maximum(known - last, 0), 0)
            return jax.vmap(history)(with_tangent_of(times, shown))

        is_history = self.view.pieces.first == HISTORY
        first = values(0)
        return first + sum(w * (values(k) - first) for k, w in enumerate(_CONTINUATION) if k and self._overshoots)

    def _places(self, times: Array) -> Array:
        """If a piece ends with a very short row, the one before it is the better to continue."""
        view, places = self.view, self.view.places(times)
        if not self._overshoots:
            return places
        _, end, length, _ = view.rows(places).times.T
        is_far = (times - end > length) & (places > view.pieces.first) & (places < view.pieces.count)
        return places - cast(is_far & (view.rows(places - 1).times[:, 2] > length), np.int32)

    def _from_rows(self, times: Array) -> Array:
        """Far beyond a short row, its polynomial would be rounding noise."""
        rows = self.view.rows(self._places(times))
        (*_, length, start), coefficients = rows.times.T, rows.coefficients
        x, reach = 2 * (times - start) / jnp.where(length > 0, length, 1) - 1, 1 + self.flat.eps ** (-0.4 / self.degree)
        x = cast(jnp.where(length > 0, jnp.clip(x, -reach, reach), -1), coefficients.dtype)
        return horner(list(jnp.moveaxis(coefficients, 1, 0)), x[:, None])

    def __call__(self, t: Array, y: PyTree) -> PyTree:
        times = reached(t := cast(t, self.t0.dtype), self.delays(t, y))
        with jax.named_scope(CONTINUOUS):
            stored, is_history = self._from_rows(times), self.view.pieces.first == HISTORY

        def mixed() -> Array:
            return jnp.where(is_history[:, None], self._from_history(times, y), stored)

        return jax.vmap(self.flat.unravel_tree)(branch(jnp.any(is_history), mixed, lambda: stored))
