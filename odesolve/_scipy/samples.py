"""Points that a stretch has passed, with what the compiled functions give there."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.trees import cast, read_row, select, write_row
from .._native.hints import unset
from .recording import Function

# So many are spread evenly over the steps, up to the end. Then there is one for each piece between the switches.
_SPREAD, _ROWS = 3, 32
# A row has the mark of its piece or 0, the true time, and then the values: the state's, and those of the functions.
TIME, VALUES = 1, 2


class Samples(NamedTuple):
    rows: Array
    count: Any

    def added(self, mark: Any, t: Array, y: Array) -> "Samples":
        row = jnp.concatenate([jnp.stack([cast(mark, y.dtype), cast(t, y.dtype)]), y])
        return Samples(lax.dynamic_update_slice(self.rows, row[None], (self.count, np.int32(0))), self.count + 1)


def _with_each_piece(
    samples: Samples, functions: Sequence[Function], point: Callable[..., Any], steps: Array
) -> Samples:
    """A step may end on a switch, so its middle is taken. The first of the `marks` is the last step's."""

    def visit(i: Array, carry: tuple[Array, Samples]) -> tuple[Array, Samples]:
        (marks, samples), (t, y) = carry, point(i, 0.5)
        mark = sum((2 * j + 1) * x.program.sides(x.numbers, x.arrays, t, y) for j, x in enumerate(functions))
        mark = cast(mark, np.uint32) % 2**23 + 1
        is_new = lax.cond(mark == marks[0], lambda: False, lambda: (samples.count < _ROWS) & jnp.all(marks != mark))
        marks, samples = lax.cond(
            is_new, lambda: (write_row(marks, samples.count, mark), samples.added(mark, t, y)), lambda: carry
        )
        return write_row(marks, 0, mark), samples

    return lax.fori_loop(0, steps, visit, (jnp.zeros(_ROWS, np.uint32), samples))[1]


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
    samples = Samples(unset(jnp.zeros((_ROWS, first + sum(x.program.size for x in functions)), dtype)), np.int32(0))
    samples = lax.fori_loop(1, _SPREAD + 1, lambda i, x: x.added(0, *point(steps * i // _SPREAD)), samples)
    if switched := [x for x in functions if x.program.has_switches]:
        samples = _with_each_piece(samples, switched, point, steps)
    return samples._replace(rows=lax.fori_loop(jnp.int32(0), samples.count, complete, samples.rows))
