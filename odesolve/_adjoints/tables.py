"""How the stand-in tangent moves the tables that a solve is differentiated in."""

import warnings
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr

from .._core.trees import cast
from .._core.types import Leaves
from .._field.tables import Read, find_reads
from .direction import alternating, smooth

# Each entry of so short a table moves by itself, even though the state decides which is read.
_SHORT = 32


def uncontrolled(what: str, cure: str) -> str:
    return (
        f"The error of this derivative is not controlled {what}. {cure}. "
        "`RecursiveCheckpointAdjoint(control_sensitivities=False)` accepts that without a warning."
    )


class Tables:
    """Those among the `moved` constants of the field's `jaxpr`."""

    def __init__(self, jaxpr: Jaxpr, moved: Sequence[bool]) -> None:
        reads = [(x, x.table) for x in find_reads(jaxpr, len(moved)) if x.moves and x.table is not None]
        # The times of a table's rows are a table too, which also decides the place.
        self.axes = {table for _, table in reads if any(table in x.axes for x, _ in reads)}
        # Tables that are read at one place, as a spline's coefficients are, move together.
        self.groups: dict[Read, set[int]] = {}
        for read, table in reads:
            if moved[table] and table not in self.axes:
                self.groups.setdefault(read._replace(table=None, sources=frozenset()), set()).add(table)
        self.places = self.axes.union(*self.groups.values())

    def warn_if_long(self) -> None:
        for read in (x for x in self.groups if x.by_state and x.rows > _SHORT and not x.is_dense_output):
            what = f"in single entries of a table of {read.rows:,} rows, only in a smooth change of the whole"
            return warnings.warn(uncontrolled(what, "Bound the steps with `dtmax` if each entry matters"), stacklevel=1)


def change_of(read: Read, tables: Leaves, by_entry: Leaves) -> Leaves:
    """How a group moves. Steps end at the knots of one that is read by time alone, so each entry can move by itself."""
    if read.is_dense_output or (read.by_state and read.rows > _SHORT):
        return [smooth(x, len(tables) == 1 and not read.is_dense_output) for x in tables]
    return [alternating(_at_least_typical(x)) for x in by_entry]


def _at_least_typical(change: Array) -> Array:
    """The size of each entry. One matters no less where its table passes through zero."""
    return cast(jnp.maximum(abs(change), jnp.mean(abs(change))), change.dtype)
