"""The tables that a solve is differentiated in, and whether its steps can afford to end at their knots."""

import warnings
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr

from .._core.raising import warn_if
from .._core.times import Times
from .._core.trees import cast, select
from .._core.types import Leaves, Scalar
from .._field.tables import Read, find_reads
from .._tracing.jaxprs import walk
from .direction import alternating, fractions, smooth

# Each entry of so short a table moves by itself, even though the state decides which is read.
_SHORT = 32
# How close the knots lie is judged at so many times.
_SAMPLES = 64


def uncontrolled(what: str, cure: str) -> str:
    return (
        f"The error of this derivative is not controlled {what}. {cure}. "
        "`RecursiveCheckpointAdjoint(control_sensitivities=False)` accepts that without a warning."
    )


def _only_as_a_whole(table: str, cure: str = "Raise `max_steps`") -> str:
    what = f"in single entries of {table}, only in a smooth change of the whole"
    return uncontrolled(what, f"{cure} if each entry matters")


class Tables:
    """Those among the `moved` constants of the field's `jaxpr`. The solve can afford a step for so many `knots`."""

    def __init__(self, jaxpr: Jaxpr, moved: Sequence[bool], knots: float) -> None:
        self.reads, self._knots = find_reads(jaxpr, len(moved)), knots
        reads = [(x, x.table) for x in self.reads if x.moves and x.table is not None]
        # The times of a table's rows are a table too, which also decides the place.
        self.axes = {table for _, table in reads if any(table in x.axes for x, _ in reads)}
        # Tables that are read at one place, as a spline's coefficients are, have the same knots and move together.
        self.groups: dict[Read, set[int]] = {}
        for read, table in reads:
            if moved[table] and table not in self.axes:
                self.groups.setdefault(read._replace(table=None, sources=frozenset()), set()).add(table)
        self.places = self.axes.union(*self.groups.values())
        self.followed = [x.moves and x.table is not None and moved[x.table] and not x.by_state for x in self.reads]
        self._are_long = sum(read.rows for read in self.groups if not read.by_state) > knots
        self._may_be_periodic = any(x.primitive.name == "rem" for x in walk(jaxpr.eqns))

    def _is_long(self, read: Read) -> bool:
        return read.rows > _SHORT if read.by_state else self._are_long

    def warn_if_long(self) -> None:
        for read in (x for x in self.groups if self._is_long(x) and not x.is_dense_output):
            cure = ["Bound the steps with `dtmax`"] if read.by_state else []
            return warnings.warn(_only_as_a_whole(f"a table of {read.rows:,} rows", *cure), stacklevel=1)

    def can_follow_knots(self, rows_at: Callable[[Array], Array], times: Times) -> Scalar:
        """A solve may cross only a part of a long table, or a periodic one many times."""
        if not (any(self.followed) and (self._are_long or self._may_be_periodic)):
            return any(self.followed)
        span = times.t1 - times.t0
        starts, gap = times.t0 + span * cast(fractions(_SAMPLES), span.dtype), span / (2 * self._knots)
        rows = lax.map(rows_at, jnp.concatenate([jnp.stack(times[:2]), starts, starts + gap]))
        (first, last), before, after = jnp.split(rows, [2, 2 + _SAMPLES])
        are_close = jnp.sum(jnp.any(before != after, axis=1)) > 0.6 * _SAMPLES
        are_many = are_close | (jnp.max(abs(last - first)) > self._knots)
        if not self._are_long:
            are_many &= warn_if(are_many, _only_as_a_whole("a table that is read so many times over"))
        return ~are_many

    def changes(self, read: Read, tables: Leaves, by_entry: Leaves, follows_knots: Scalar) -> Leaves:
        """How one of the `groups` moves: `by_entry`, unless it is too long for that."""
        if read.is_dense_output:  # Its entries are far from independent.
            return [smooth(x, False) for x in tables]
        whole = [smooth(x, len(tables) == 1) for x in tables]
        if read.by_state:
            return whole if self._is_long(read) else list(map(alternating, by_entry))
        return select(follows_knots, by_entry, whole)
