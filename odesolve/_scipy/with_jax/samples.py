"""Points that a stretch has passed, with what the compiled functions give there."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.trees import cast, read_row, select, write_row
from ..._native.hints import unset
from ..._numpy.form import Function
from ..plan import TIME, VALUES

# So many are spread evenly over the steps, up to the end. Before them is one for each way through the functions.
_SPREAD = 3
# The ways that have been sampled are kept in a hash table of this size. One that it loses is sampled again.
_SLOTS = 251


class Samples(NamedTuple):
    rows: Array
    count: Any

    def added(self, mark: Any, t: Array, y: Array) -> "Samples":
        row = jnp.concatenate([jnp.stack([cast(mark, y.dtype), cast(t, y.dtype)]), y])
        return Samples(lax.dynamic_update_slice(self.rows, row[None], (self.count, np.int32(0))), self.count + 1)


def _with_each_way(samples: Samples, functions: Sequence[Function], point: Callable[..., Any], steps: Array) -> Samples:
    """A step may end on a switch, so its middle is taken."""

    def visit(i: Array, carry: tuple[Array, Samples]) -> tuple[Array, Samples]:
        (marks, samples), (t, y) = carry, point(i, 0.5)
        mark = sum((2 * j + 1) * x.program.lowered.way(x.numbers, x.arrays, t, y) for j, x in enumerate(functions))
        mark = jnp.maximum(cast(mark, np.uint32) + 1, 1)
        slot = cast(mark % _SLOTS, np.int32)
        is_new = read_row(marks, slot) != mark
        return lax.cond(is_new, lambda: (write_row(marks, slot, mark), samples.added(mark, t, y)), lambda: carry)

    return lax.fori_loop(0, steps, visit, (jnp.zeros(_SLOTS, np.uint32), samples))[1]


def sampled(functions: Sequence[Function], sign: Array, ends: Any, rows: Any, steps: Array) -> Samples:
    """Of a stretch with these two `ends`, which has saved so many `steps` in its `rows`."""

    def point(i: Array, fraction: float = 1) -> tuple[Array, Array]:
        before, after = select(i > 0, read_row(rows, i - 1), ends[0]), select(i < steps, read_row(rows, i), ends[1])
        t, y = after if fraction == 1 else (a + fraction * (b - a) for a, b in zip(before, after, strict=True))
        return sign * t, y

    def complete(i: Array, rows: Array) -> Array:
        row = read_row(rows, i)
        values = [cast(fn(row[TIME].real, row[VALUES:first]), dtype).ravel() for fn in bound]
        return lax.dynamic_update_slice(rows, jnp.concatenate(values)[None], (i, np.int32(first)))

    bound, first, dtype = [x.bound() for x in functions], VALUES + len(ends[0][1]), ends[0][1].dtype
    branching = [x for x in functions if x.program.has_ways]
    shape = _SPREAD + len(rows[0]) * bool(branching), first + sum(x.program.size for x in functions)
    samples = Samples(unset(jnp.zeros(shape, dtype)), np.int32(0))
    samples = _with_each_way(samples, branching, point, steps) if branching else samples
    samples = lax.fori_loop(1, _SPREAD + 1, lambda i, x: x.added(0, *point(steps * i // _SPREAD)), samples)
    return samples._replace(rows=lax.fori_loop(jnp.int32(0), samples.count, complete, samples.rows))
